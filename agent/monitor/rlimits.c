// SPDX-License-Identifier: Apache-2.0
/* Resource limits that no cgroup sets: rlimits and node-wide kernel tables. */
#include <inttypes.h>
#include <limits.h>
#include <sched.h>
#include <stdlib.h>
#include <sys/resource.h>
#include <sys/stat.h>

#include "lib/fs/file.h"

#include "monitor.h"

#define PID_MAX_LIMIT (4 * 1024 * 1024)
#define SYSCTL_TEXT_MAX 64

/*
 * By default a few requests, each within its own limits, can fill these tables.
 * Their entries are charged to the memory cgroup, so with the tables at their
 * maximum sizes, memory is the only pool that requests compete for.
 */
static const struct {
	const char *path;
	uint64_t size;
} kernel_tables[] = {
	{ "/proc/sys/fs/file-max", LONG_MAX },
	{ "/proc/sys/kernel/pid_max", PID_MAX_LIMIT },
	{ "/proc/sys/kernel/threads-max", PID_MAX_LIMIT },
};

static int raise_sysctl(const char *path, uint64_t value)
{
	rg_autofree char *text = rg_asprintf("%" PRIu64, value);
	rg_autobuf struct rg_buf current = { 0 };
	const int ret = rg_file_read(path, SYSCTL_TEXT_MAX, &current);

	if (ret || strtoull(rg_buf_to_str(&current), NULL, 10) >= value)
		return ret;
	return rg_file_write_attribute(path, text);
}

int rlimits_apply(void)
{
	const struct rlimit file_limit = { PROCESS_MAX_FDS, PROCESS_MAX_FDS };
	/*
	 * Unlike 0, a limit of 1 also stops a dump that is piped to a program.
	 */
	const struct rlimit core_limit = { 1, 1 };
	const struct rlimit zero_limit = { 0, 0 };
	int ret = 0;

	umask(022);
	/*
	 * Real-time tasks ignore cpu.weight, so apps inherit neither the policy
	 * nor the permission from the caller of "relgatectl up".
	 */
	if (setrlimit(RLIMIT_NOFILE, &file_limit) ||
	    setrlimit(RLIMIT_CORE, &core_limit) ||
	    setrlimit(RLIMIT_RTPRIO, &zero_limit) ||
	    sched_setscheduler(0, SCHED_OTHER, &(struct sched_param){ 0 }))
		return rg_set_system_error("cannot set resource limits");
	for (size_t i = 0; !ret && i < ARRAY_SIZE(kernel_tables); i++)
		ret = raise_sysctl(kernel_tables[i].path,
				   kernel_tables[i].size);
	return ret;
}

// SPDX-License-Identifier: Apache-2.0
/* The cgroups of the agent's processes and sandboxes. */
#include <fcntl.h>
#include <inttypes.h>
#include <linux/sched.h>
#include <signal.h>
#include <stdio.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "lib/fs/file.h"
#include "lib/gate/cgroup.h"

#include "monitor.h"
#include "sandbox.h"

#define AGENT_CGROUP_PATH RG_CGROUP_MOUNT RG_CGROUP
#define SANDBOXES_CGROUP_PATH AGENT_CGROUP_PATH "/" RELGATE_CGROUP_SANDBOXES

/*
 * Each other process of the agent has the default weight of 100, as do all
 * sandboxes together. The monitor must run promptly to enforce memory limits.
 */
#define MONITOR_CPU_WEIGHT "1000"
#define SANDBOX_OOM_SCORE_ADJ "1000"

static int sandboxes_fd = -1;

static int write_attribute(const char *name, const char *file,
			   const char *value)
{
	rg_autofree char *path =
		rg_asprintf(AGENT_CGROUP_PATH "/%s/%s", name, file);

	return rg_file_write_attribute(path, value);
}

int cgroup_write_uint(int cgroup_fd, const char *file, uint64_t value)
{
	rg_autoclose int fd = openat(cgroup_fd, file, O_WRONLY | O_CLOEXEC);
	char text[24];

	snprintf(text, sizeof(text), "%" PRIu64, value);
	if (fd < 0 || rg_write_all(fd, rg_span_from_str(text)))
		return rg_set_system_error("cannot set a cgroup's %s to %s",
					   file, text);
	return 0;
}

/*
 * With the cpu controller, sibling cgroups get equal shares however many tasks
 * they have, and autogroup no longer gives each setsid() a share of its own.
 */
static int enable_controllers(const char *name)
{
	const int ret = write_attribute(name, "cgroup.subtree_control",
					"+cpu +memory +pids");

	if (ret == -EINVAL)
		return rg_prefix_error(
			ret,
			"cannot enable cgroup2's cpu controller: with CONFIG_RT_GROUP_SCHED, first move every real-time process to the root cgroup");
	return ret ? rg_prefix_error(
			     ret,
			     "sandboxes need cgroup2's cpu, memory and pids controllers") :
		     0;
}

/*
 * Emptying the cgroup is not enough: some kernels kill a process that is cloned
 * into a cgroup on which cgroup.kill was ever used.
 */
static int recreate_cgroup(const char *name)
{
	rg_autofree char *path = rg_asprintf(AGENT_CGROUP_PATH "/%s", name);

	return rg_cgroup_destroy(path) ?: rg_create_directory(path, 0755);
}

int cgroups_reset(void)
{
	int ret = enable_controllers("..") ?: enable_controllers(".");

	/* The file is absent on a kernel without swap support. */
	if (!ret && !access(AGENT_CGROUP_PATH "/memory.swap.max", F_OK))
		ret = write_attribute(".", "memory.swap.max", "0");
	ret = ret   ?:
		      write_attribute(process_names[PROCESS_MONITOR],
				      "cpu.weight", MONITOR_CPU_WEIGHT);
	for (int kind = 0; !ret && kind < PROCESS_MONITOR; kind++)
		ret = recreate_cgroup(process_names[kind]);
	ret = ret ?: recreate_cgroup(RELGATE_CGROUP_SANDBOXES);
	ret = ret ?: enable_controllers(RELGATE_CGROUP_SANDBOXES);
	if (ret)
		return ret;
	sandboxes_fd = cgroup_open(RELGATE_CGROUP_SANDBOXES);
	return sandboxes_fd < 0 ? sandboxes_fd : 0;
}

int cgroup_open(const char *name)
{
	rg_autofree char *path = rg_asprintf(AGENT_CGROUP_PATH "/%s", name);
	const int fd = open(path, O_RDONLY | O_DIRECTORY | O_CLOEXEC);

	return fd < 0 ? rg_set_system_error("cannot open %s", path) : fd;
}

int cgroup_create_sandbox(const char *name, const struct rg_app *limits)
{
	int cgroup_fd, ret;

	if (mkdirat(sandboxes_fd, name, 0755))
		return rg_set_system_error(
			"cannot create " SANDBOXES_CGROUP_PATH "/%s", name);
	cgroup_fd =
		openat(sandboxes_fd, name, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
	if (cgroup_fd < 0)
		return rg_set_system_error(
			"cannot open " SANDBOXES_CGROUP_PATH "/%s", name);
	ret = cgroup_write_uint(cgroup_fd, "memory.max", limits->memory_limit);
	/* Killing one process would not free the sandbox's tmpfs. */
	ret = ret ?: cgroup_write_uint(cgroup_fd, "memory.oom.group", 1);
	/* The extra pid is for the sandbox's first process. */
	ret = ret   ?:
		      cgroup_write_uint(cgroup_fd, "pids.max",
					limits->process_limit + 1ULL);
	if (ret)
		close(cgroup_fd);
	return ret ?: cgroup_fd;
}

void cgroup_remove_sandbox(const char *name)
{
	rg_autofree char *path = NULL;

	if (!unlinkat(sandboxes_fd, name, AT_REMOVEDIR))
		return;
	path = rg_asprintf(SANDBOXES_CGROUP_PATH "/%s", name);
	if (rg_cgroup_destroy(path))
		rg_warn("%s", rg_get_error());
}

pid_t cgroup_fork(int cgroup_fd, uint64_t namespaces, int *pidfd)
{
	struct clone_args arguments = {
		.flags = CLONE_PIDFD | CLONE_INTO_CGROUP | namespaces,
		.pidfd = (uintptr_t)pidfd,
		.exit_signal = SIGCHLD,
		.cgroup = cgroup_fd,
	};
	const pid_t pid =
		(pid_t)syscall(SYS_clone3, &arguments, sizeof(arguments));

	/*
	 * If other programs use up the host's memory, the kernel kills
	 * sandboxes before the agent. Written by root, the value is also the
	 * app's minimum.
	 */
	if (!pid && namespaces &&
	    rg_file_write_attribute("/proc/self/oom_score_adj",
				    SANDBOX_OOM_SCORE_ADJ)) {
		rg_warn("sandbox: %s", rg_get_error());
		_exit(SANDBOX_EXIT_SETUP_FAILED);
	}
	return pid < 0 ? rg_set_system_error(
				 "cannot start a process with clone3()") :
			 pid;
}

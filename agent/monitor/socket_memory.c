// SPDX-License-Identifier: Apache-2.0
/*
 * tcp_mem and udp_mem count the buffers of all network namespaces together, and
 * raise no event. The monitor does not raise them, because nothing else bounds
 * the buffers of connections that are not yet accepted.
 */
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>
#include <unistd.h>

#include "lib/fs/file.h"
#include "lib/gate/cgroup.h"

#include "common/process.h"
#include "listeners.h"
#include "socket_memory.h"

#define TEXT_SIZE_MAX 4096
#define USAGE_FIELD " mem "

static const struct {
	const char *sockstat_prefix;
	const char *limits_path;
} protocols[] = {
	{ "\nTCP:", "/proc/sys/net/ipv4/tcp_mem" },
	{ "\nUDP:", "/proc/sys/net/ipv4/udp_mem" },
};

static uint64_t parse_page_count(const char *sockstat, const char *prefix)
{
	const char *line = strstr(sockstat, prefix);
	const char *field = line ? strstr(line, USAGE_FIELD) : NULL;

	return field ? strtoull(field + strlen(USAGE_FIELD), NULL, 10) : 0;
}

uint64_t socket_memory_get_charged(int cgroup)
{
	rg_autobuf struct rg_buf stat = { 0 };

	if (rg_cgroup_read(cgroup, "memory.stat", &stat))
		return 0;
	return rg_cgroup_parse_key(&stat, "sock");
}

static uint64_t subtract_charged_bytes(uint64_t bytes)
{
	rg_autoclose int root =
		open(RG_CGROUP_MOUNT, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
	const uint64_t charged = socket_memory_get_charged(root);

	return bytes - MIN(bytes, charged);
}

/*
 * The kernel's memory pressure starts above a sysctl's second value, and lasts
 * until usage is below its first. The request limit is half of the second,
 * which by default is less than the first. A request that alone sustains the
 * pressure therefore exceeds the limit.
 */
bool socket_memory_get_pressure(struct socket_pressure *pressure)
{
	const uint64_t page_size = sysconf(_SC_PAGESIZE);
	rg_autobuf struct rg_buf sockstat = { 0 };
	uint64_t total_pages = 0, limit_pages = UINT64_MAX;

	if (rg_file_read("/proc/net/sockstat", TEXT_SIZE_MAX, &sockstat))
		return false;
	for (size_t i = 0; i < ARRAY_SIZE(protocols); i++) {
		const uint64_t pages = parse_page_count(
			rg_buf_to_str(&sockstat), protocols[i].sockstat_prefix);
		rg_autobuf struct rg_buf limits = { 0 };
		uint64_t pressure_pages;
		char *second_value;

		total_pages += pages;
		if (rg_file_read(protocols[i].limits_path, TEXT_SIZE_MAX,
				 &limits) ||
		    pages <=
			    strtoull(rg_buf_to_str(&limits), &second_value, 10))
			continue;
		pressure_pages = strtoull(second_value, NULL, 10);
		limit_pages = MIN(limit_pages, pressure_pages / 2);
	}
	if (limit_pages == UINT64_MAX)
		return false;
	pressure->request_limit = limit_pages * page_size;
	pressure->uncharged_bytes =
		subtract_charged_bytes(total_pages * page_size);
	return true;
}

uint64_t socket_memory_count_unaccepted(void)
{
	rg_autobuf struct rg_buf listeners = { 0 };
	struct listener listener;
	uint64_t count = 0;

	listeners_read(&listeners);
	for (size_t i = 0; i < listeners.len; i += sizeof(listener)) {
		memcpy(&listener, listeners.data + i, sizeof(listener));
		count += listener.unaccepted_count;
	}
	return count;
}

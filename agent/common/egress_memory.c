// SPDX-License-Identifier: Apache-2.0
/*
 * Charges the memory of callout or dispatch to the requests that cause it. Most
 * of it is inside TLS and HTTP/2 libraries and the kernel's sockets, so it is
 * measured for the whole process, and divided by connections and open calls.
 * Buffers that can be large are charged to their owner instead.
 */
#include <fcntl.h>
#include <malloc.h>
#include <stdlib.h>
#include <sys/param.h>

#include "lib/gate/cgroup.h"

#include "egress.h"

#define SAMPLE_INTERVAL_MS 50
/* A request up to this weight is charged only for its own buffers. */
#define UNCHARGED_WEIGHT 8
#define BYTES_PER_WEIGHT_MAX ((uint64_t)4 * 1024 * 1024)
/* A charge that grows by this much is sent without waiting for a sample. */
#define URGENT_GROWTH_BYTES ((uint64_t)1024 * 1024)

static LIST_HEAD(, egress_request) charged_requests;
static uint64_t total_weight;
static uint64_t total_buffer_bytes;
/*
 * This process's part of the agent's reserve, which no request is charged for.
 */
static uint64_t allowance;
static int stat_fd;
static struct event *sample_timer;

/* The usage that neither the allowance nor a request's buffers account for. */
static uint64_t get_excess_bytes(void)
{
	rg_autobuf struct rg_buf stat = { 0 };
	uint64_t usage;

	if (rg_cgroup_reread(stat_fd, &stat))
		rg_die("%s", rg_get_error());
	usage = rg_cgroup_parse_key(&stat, "anon") +
		rg_cgroup_parse_key(&stat, "sock");
	return usage - MIN(usage, allowance + total_buffer_bytes);
}

static uint64_t get_charge(const struct egress_request *request)
{
	return request->memory.buffer_bytes + request->memory.estimate;
}

static void send_charge(struct egress_request *request)
{
	const uint64_t bytes = get_charge(request);
	rg_autobuf struct rg_buf fields = { 0 };

	if (bytes == request->memory.charge)
		return;
	request->memory.charge = bytes;
	rg_cbor_put_uint(&fields, request->id);
	rg_cbor_put_uint(&fields, bytes);
	rg_ipc_send(current_process.monitor, RG_MSG_MEMORY_CHARGE,
		    rg_buf_to_span(&fields), NULL, 0);
}

/* Divides the excess bytes among requests by weight, and sends the charges. */
static void sample_usage(evutil_socket_t fd, short events, void *user_data)
{
	struct egress_request *request;
	uint64_t excess = get_excess_bytes();

	/*
	 * Memory that an earlier request freed must not be charged to others.
	 */
	if (excess && malloc_trim(0))
		excess = get_excess_bytes();
	LIST_FOREACH(request, &charged_requests, memory.entry) {
		if (request->memory.weight > UNCHARGED_WEIGHT)
			request->memory.estimate = request->memory.weight *
						   MIN(excess / total_weight,
						       BYTES_PER_WEIGHT_MAX);
		send_charge(request);
	}
	if (!LIST_EMPTY(&charged_requests))
		rg_timer_set(sample_timer, SAMPLE_INTERVAL_MS);
}

static bool is_charged(const struct egress_request *request)
{
	return request->memory.weight > UNCHARGED_WEIGHT ||
	       request->memory.buffer_bytes;
}

static void update_charged_list(struct egress_request *request,
				bool was_charged)
{
	if (was_charged == is_charged(request))
		return;
	if (was_charged) {
		LIST_REMOVE(request, memory.entry);
		send_charge(request);
		return;
	}
	LIST_INSERT_HEAD(&charged_requests, request, memory.entry);
	if (!evtimer_pending(sample_timer, NULL))
		rg_timer_set(sample_timer, SAMPLE_INTERVAL_MS);
}

void egress_memory_add_weight(struct egress_request *request, int change)
{
	const bool was_charged = is_charged(request);

	request->memory.weight += change;
	total_weight += change;
	if (request->memory.weight <= UNCHARGED_WEIGHT)
		request->memory.estimate = 0;
	update_charged_list(request, was_charged);
}

void egress_memory_add_buffers(struct egress_request *request, int64_t change)
{
	const bool was_charged = is_charged(request);

	request->memory.buffer_bytes += change;
	total_buffer_bytes += change;
	update_charged_list(request, was_charged);
	if (get_charge(request) >= request->memory.charge + URGENT_GROWTH_BYTES)
		send_charge(request);
}

void egress_memory_init(void)
{
	rg_autofree char *path =
		rg_asprintf(RG_CGROUP_MOUNT RG_CGROUP "/%s",
			    process_names[current_process.kind]);
	rg_autoclose int cgroup =
		open(path, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
	rg_autobuf struct rg_buf reserve = { 0 };

	stat_fd = openat(cgroup, "memory.stat", O_RDONLY | O_CLOEXEC);
	if (stat_fd < 0 || rg_cgroup_read(cgroup, "memory.min", &reserve))
		rg_die("cannot read the memory usage of %s: %m", path);
	allowance = strtoull(rg_buf_to_str(&reserve), NULL, 10) / 4;
	sample_timer = process_new_event(sample_usage, NULL);
}

// SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause
/*
 * The recorder. It writes each grant to the ring before the module activates
 * the grant: see kernel/grant.c.
 *
 * A sandbox's denied attempts are counted in maps, and enter the ring only when
 * the request closes, so a flood of them cannot fill the ring and block grants.
 */
#include <linux/in.h>

#include "shared.h"

#include <bpf/bpf_endian.h>

#define MAX_DENIALS_TOTAL 65536

struct denial_key {
	__u64 request;
	__u64 slot; /* below RELGATE_MAX_DENIALS */
};

struct denial {
	__u32 address[4];
	__u32 port;
	__u32 protocol;
	__u64 count;
};

struct {
	__uint(type, BPF_MAP_TYPE_HASH);
	__uint(map_flags, BPF_F_NO_PREALLOC);
	__uint(max_entries, MAX_DENIALS_TOTAL);
	__type(key, struct denial_key);
	__type(value, struct denial);
} denials SEC(".maps");

static __always_inline enum relgate_mark
emit_record(struct relgate_record *record)
{
	return bpf_ringbuf_output(&records, record, sizeof(*record), 0) ?
		       RELGATE_MARK_FULL :
		       RELGATE_MARK_DONE;
}

static __always_inline enum relgate_mark on_open(__u64 cgroup, __u64 request)
{
	const struct denial_totals none = { 0 };

	if (!cgroup)
		return RELGATE_MARK_DONE;
	if (bpf_map_lookup_elem(&sandboxes, &cgroup))
		return RELGATE_MARK_TAKEN;
	if (bpf_map_update_elem(&request_totals, &request, &none, BPF_ANY))
		return RELGATE_MARK_FULL;
	if (!bpf_map_update_elem(&sandboxes, &cgroup, &request, BPF_ANY))
		return RELGATE_MARK_DONE;
	bpf_map_delete_elem(&request_totals, &request);
	return RELGATE_MARK_FULL;
}

/* Tags the process first, so that it can no longer fork or exec the socket. */
static __always_inline enum relgate_mark on_grant(struct relgate_record *record)
{
	if (!add_tags(bpf_get_current_task_btf()->group_leader, TAG_GRANTED))
		return RELGATE_MARK_FULL;
	return emit_record(record);
}

/* Deletes each denial once it is written, so a retry writes none twice. */
static __always_inline enum relgate_mark emit_denials(__u64 request)
{
	struct relgate_record record = {
		.version = RELGATE_RECORD_VERSION,
		.kind = RELGATE_RECORD_DENIED,
		.request = request,
	};

	for (__u64 slot = 0; slot < RELGATE_MAX_DENIALS; slot++) {
		const struct denial_key key = { request, slot };
		const struct denial *denial =
			bpf_map_lookup_elem(&denials, &key);

		if (!denial)
			continue;
		__builtin_memcpy(record.address, denial->address,
				 sizeof(record.address));
		record.port = denial->port;
		record.protocol = denial->protocol;
		record.count = denial->count;
		if (emit_record(&record) != RELGATE_MARK_DONE)
			return RELGATE_MARK_FULL;
		bpf_map_delete_elem(&denials, &key);
	}
	return RELGATE_MARK_DONE;
}

static __always_inline enum relgate_mark
on_closed(struct relgate_record *record)
{
	const __u64 request = record->request;
	const struct denial_totals *totals =
		bpf_map_lookup_elem(&request_totals, &request);

	if (totals) {
		record->unrecorded = totals->unrecorded;
		if (totals->attempts &&
		    emit_denials(request) != RELGATE_MARK_DONE)
			return RELGATE_MARK_FULL;
	}
	if (emit_record(record) != RELGATE_MARK_DONE)
		return RELGATE_MARK_FULL;
	bpf_map_delete_elem(&request_totals, &request);
	return RELGATE_MARK_DONE;
}

static __always_inline enum relgate_mark on_state(__u32 state)
{
	return bpf_map_update_elem(&gate_state, &(__u32){ 0 }, &state,
				   BPF_ANY) ?
		       RELGATE_MARK_NONE :
		       RELGATE_MARK_DONE;
}

SEC("raw_tp.w/" RELGATE_TRACEPOINT)
int BPF_PROG(rg_record, struct relgate_event *event)
{
	/* BPF helpers accept no pointer into a tracepoint's buffer. */
	struct relgate_record record = event->record;
	const __u64 cgroup = event->cgroup;

	switch (event->kind) {
	case RELGATE_EVENT_OPEN:
		event->mark = on_open(cgroup, record.request);
		break;
	case RELGATE_EVENT_GRANT:
		event->mark = on_grant(&record);
		break;
	case RELGATE_EVENT_CLOSING:
		bpf_map_delete_elem(&sandboxes, &cgroup);
		event->mark = RELGATE_MARK_DONE;
		break;
	case RELGATE_EVENT_CLOSED:
		event->mark = on_closed(&record);
		break;
	case RELGATE_EVENT_STATE:
		event->mark = on_state(event->state);
		break;
	}
	return 0;
}

static __always_inline bool is_same_destination(const struct denial *a,
						const struct denial *b)
{
	return !((a->address[0] ^ b->address[0]) |
		 (a->address[1] ^ b->address[1]) |
		 (a->address[2] ^ b->address[2]) |
		 (a->address[3] ^ b->address[3]) | (a->port ^ b->port) |
		 (a->protocol ^ b->protocol));
}

/*
 * Returns false if the request has no free slot for a new destination. Slots
 * are filled in order and never change, so concurrent tasks need no lock.
 */
static __always_inline bool count_denial(__u64 request,
					 const struct denial *attempt)
{
	for (__u64 slot = 0; slot < RELGATE_MAX_DENIALS; slot++) {
		const struct denial_key key = { request, slot };
		struct denial *denial = bpf_map_lookup_elem(&denials, &key);

		if (!denial) {
			if (!bpf_map_update_elem(&denials, &key, attempt,
						 BPF_NOEXIST))
				return true;
			denial = bpf_map_lookup_elem(&denials, &key);
		}
		if (!denial)
			break;
		if (is_same_destination(denial, attempt)) {
			__sync_fetch_and_add(&denial->count, 1);
			return true;
		}
	}
	return false;
}

static __always_inline bool is_loopback(const __u32 address[4])
{
	const __u32 last = bpf_ntohl(address[3]);

	if (address[0] || address[1])
		return false;
	if (address[2] == bpf_htonl(0xffff))
		return !last || IN_LOOPBACK(last);
	return !address[2] && last <= 1;
}

#define SOCK_ADDR_DENY 0
#define SOCK_ADDR_ALLOW 1

/*
 * Denies and counts a sandbox's connect() or sendmsg() to a remote address. A
 * sandbox has no route, so these attempts never reach netfilter. Unlike the LSM
 * hooks, the cgroup hooks do not run for data on a connected socket.
 */
static __always_inline int check_destination(struct bpf_sock_addr *ctx,
					     bool is_ipv6)
{
	const __u64 *open_request = get_current_request();
	__u64 *backend_count = open_request ? NULL : find_backend_denials();
	const __u64 request = open_request ? *open_request : 0;
	struct denial attempt = { 0 };
	struct denial_totals *totals;

	if (!open_request && !backend_count)
		return SOCK_ADDR_ALLOW;
	if (is_ipv6) {
		attempt.address[0] = ctx->user_ip6[0];
		attempt.address[1] = ctx->user_ip6[1];
		attempt.address[2] = ctx->user_ip6[2];
		attempt.address[3] = ctx->user_ip6[3];
	} else {
		attempt.address[2] = bpf_htonl(0xffff);
		attempt.address[3] = ctx->user_ip4;
	}
	if (is_loopback(attempt.address))
		return SOCK_ADDR_ALLOW;
	/* Only counted: the call then fails because there is no route. */
	if (backend_count) {
		__sync_fetch_and_add(backend_count, 1);
		return SOCK_ADDR_ALLOW;
	}
	attempt.port = bpf_ntohs(ctx->user_port);
	attempt.protocol = ctx->protocol;
	attempt.count = 1;

	totals = bpf_map_lookup_elem(&request_totals, &request);
	if (totals) {
		__sync_fetch_and_add(&totals->attempts, 1);
		if (!count_denial(request, &attempt))
			__sync_fetch_and_add(&totals->unrecorded, 1);
	}
	bpf_set_retval(-ECONNREFUSED);
	return SOCK_ADDR_DENY;
}

SEC("cgroup/connect4")
int rg_connect4(struct bpf_sock_addr *ctx)
{
	return check_destination(ctx, false);
}

SEC("cgroup/connect6")
int rg_connect6(struct bpf_sock_addr *ctx)
{
	return check_destination(ctx, true);
}

SEC("cgroup/sendmsg4")
int rg_sendmsg4(struct bpf_sock_addr *ctx)
{
	return check_destination(ctx, false);
}

SEC("cgroup/sendmsg6")
int rg_sendmsg6(struct bpf_sock_addr *ctx)
{
	return check_destination(ctx, true);
}

char LICENSE[] SEC("license") = "Dual BSD/GPL";

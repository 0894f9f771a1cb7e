// SPDX-License-Identifier: Apache-2.0
/* front's state of the ensemble, and its IPC with dispatch. */
#include <inttypes.h>
#include <string.h>
#include <time.h>

#include "lib/base/text.h"

#include "common/process.h"
#include "connection.h"
#include "members.h"
#include "records.h"
#include "request.h"
#include "sandbox.h"

static struct rg_ipc *dispatch_ipc;
static bool is_formed;
static bool is_leader;

/* From RG_MSG_MEMBERS_VALID; 0 until it arrives. */
static uint64_t verified_log_size;
static uint64_t members_expiry;

/* Encoded, by rank. dispatch sends the bundles before it sends their expiry. */
static struct rg_buf member_events[RG_MEMBERS_MAX];

static uint64_t denial_count; /* of all followers, as they last sent it */
static uint64_t completed_poll_count;
static struct rg_buf polling_ids; /* a sandbox ID for each pending poll */

static int handle_members_valid(struct rg_cbor_reader *in)
{
	verified_log_size = rg_cbor_get_uint(in, UINT64_MAX);
	members_expiry = rg_cbor_get_uint(in, UINT64_MAX);
	return rg_cbor_get_end(in);
}

static int handle_member_bundle(struct rg_cbor_reader *in)
{
	struct rg_rel_event event = { .kind = RG_EVENT_MEMBER };

	event.member.rank = rg_cbor_get_uint(in, RG_MEMBERS_MAX - 1);
	event.member.bundle = rg_cbor_get_bytes(in);
	if (rg_cbor_get_end(in))
		return in->error;
	member_events[event.member.rank].len = 0;
	rg_rel_event_encode(&member_events[event.member.rank], &event);
	return 0;
}

static int handle_member_denials(struct rg_cbor_reader *in)
{
	const uint64_t reply_count = rg_cbor_get_uint(
		in, completed_poll_count + polling_ids.len / sizeof(uint64_t));

	denial_count = rg_cbor_get_uint(in, UINT64_MAX);
	if (rg_cbor_get_end(in))
		return in->error;
	for (; completed_poll_count < reply_count; completed_poll_count++) {
		struct sandbox *sandbox;
		uint64_t id;

		memcpy(&id, polling_ids.data, sizeof(id));
		rg_buf_consume(&polling_ids, sizeof(id));
		sandbox = sandbox_lookup(id);
		if (!sandbox)
			continue;
		sandbox->denials.state = DENIALS_COMPLETE;
		connection_wake(sandbox->request->connection);
	}
	return 0;
}

static int handle_dispatch_message(struct rg_ipc_message *message)
{
	switch (message->type) {
	case RG_MSG_MEMBERS_VALID:
		return handle_members_valid(&message->fields);
	case RG_MSG_MEMBER_BUNDLE:
		return handle_member_bundle(&message->fields);
	case RG_MSG_MEMBER_DENIALS:
		return handle_member_denials(&message->fields);
	default:
		return -EPROTO;
	}
}

void members_init(void)
{
	dispatch_ipc =
		process_open_ipc(PROCESS_DISPATCH, handle_dispatch_message);
}

uint64_t members_get_denial_count(void)
{
	return denial_count;
}

void members_poll_denials(const struct sandbox *sandbox)
{
	rg_buf_append(&polling_ids, RG_SPAN(&sandbox->id, sizeof(sandbox->id)));
	rg_ipc_send(dispatch_ipc, RG_MSG_MEMBER_DENIALS, RG_SPAN("", 0), NULL,
		    0);
}

void members_send_own_bundle(struct rg_span bundle)
{
	rg_autobuf struct rg_buf fields = { 0 };

	if (!current_process.policy->ensemble.size)
		return;
	rg_cbor_put_bytes(&fields, bundle);
	rg_ipc_send(dispatch_ipc, RG_MSG_OWN_BUNDLE, rg_buf_to_span(&fields),
		    NULL, 0);
}

void members_send_inbound_link(int fd)
{
	rg_ipc_send(dispatch_ipc, RG_MSG_INBOUND_LINK, RG_SPAN("", 0), &fd, 1);
}

int members_handle_joined(struct rg_cbor_reader *in)
{
	is_leader = rg_cbor_get_uint(in, RG_MEMBERS_MAX) == 0;
	is_formed = true;
	return rg_cbor_get_end(in);
}

bool members_is_formed(void)
{
	return is_formed;
}

enum refusal members_get_refusal(void)
{
	if (!current_process.policy->ensemble.size)
		return REFUSAL_NONE;
	/* RG_MSG_JOINED can be read before the first RG_MSG_MEMBERS_VALID. */
	if (!is_formed || (is_leader && !members_expiry))
		rg_set_error(-EAGAIN, "the node's ensemble is not formed");
	else if (!is_leader)
		rg_set_error(
			-EAGAIN,
			"the node is a follower, not its ensemble's leader");
	else if ((uint64_t)time(NULL) >= members_expiry)
		rg_set_error(-EKEYEXPIRED, "a member's bundle expired at %s",
			     RG_TIME_TEXT(members_expiry));
	else
		return REFUSAL_NONE;
	return REFUSAL_ENSEMBLE;
}

static int check_members_for_request(const struct request *request)
{
	if (request->time >= members_expiry)
		return rg_set_error(
			-EKEYEXPIRED,
			"a member's bundle has expired by the request's time");
	if (request->key.revision.size < verified_log_size)
		return rg_set_error(
			-ESTALE,
			"the members were verified at log size %" PRIu64
			", but the request key's log size is %" PRIu64,
			verified_log_size, request->key.revision.size);
	return 0;
}

bool members_admit_request(struct request *request)
{
	const size_t member_count = current_process.policy->ensemble.size;

	if (!member_count)
		return true;
	if (members_get_refusal() || check_members_for_request(request))
		return false;
	for (size_t rank = 1; rank < member_count; rank++)
		records_append(request, rg_buf_to_span(&member_events[rank]));
	return true;
}

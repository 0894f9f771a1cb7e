// SPDX-License-Identifier: Apache-2.0
/* Reports the followers' counts of backend denials to the leader's front. */
#include <sys/param.h>

#include "lib/gate/recorder.h"

#include "ensemble.h"

/* A member has one backend, so every slot's counter is that backend's. */
uint64_t denials_count_local(void)
{
	uint64_t count = 0;

	for (unsigned int slot = 0; slot < RELGATE_MAX_SANDBOXES; slot++)
		count += rg_backend_denials_read(slot);
	return count;
}

void denials_poll_followers(void)
{
	for (size_t rank = 1; rank < current_process.policy->ensemble.size;
	     rank++)
		outbound_link_send(&ensemble.members[rank],
				   &(struct member_message){
					   .type = MEMBER_MESSAGE_POLL });
}

/* A link is ordered, so a follower's Nth reply answers the Nth poll. */
static void notify_front(void)
{
	rg_autobuf struct rg_buf fields = { 0 };
	uint64_t reply_count = UINT64_MAX, denial_count = 0;

	for (size_t rank = 1; rank < current_process.policy->ensemble.size;
	     rank++) {
		reply_count =
			MIN(reply_count, ensemble.members[rank].reply_count);
		denial_count += ensemble.members[rank].denial_count;
	}
	rg_cbor_put_uint(&fields, reply_count);
	rg_cbor_put_uint(&fields, denial_count);
	rg_ipc_send(ensemble.front, RG_MSG_MEMBER_DENIALS,
		    rg_buf_to_span(&fields), NULL, 0);
}

void denials_handle_message(struct member *member,
			    const struct member_message *message)
{
	const bool is_reply = message->type == MEMBER_MESSAGE_POLL_REPLY;

	if (message->type == MEMBER_MESSAGE_POLL) {
		outbound_link_send(member,
				   &(struct member_message){
					   .type = MEMBER_MESSAGE_POLL_REPLY,
					   .id = denials_count_local() });
	} else if (is_reply || message->id != member->denial_count) {
		member->reply_count += is_reply;
		member->denial_count = message->id;
		if (!ensemble.local_member->rank)
			notify_front();
	}
}

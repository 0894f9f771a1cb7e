// SPDX-License-Identifier: Apache-2.0
/* Builds the REL events for calls and refusals. */
#include <string.h>

#include "call.h"

/*
 * Returns the reason for the last refusal that is recorded, for the caller to
 * free. The reason must state the limit even if rg_get_error() does not, as for
 * a malformed request or a tunnel, which are refused before call_admit().
 */
static char *format_last_reason(void)
{
	rg_autofree char *limit = rg_asprintf(CALL_LIMIT_FORMAT, MAX_CALLS);

	return strcmp(rg_get_error(), limit) != 0 ?
		       rg_asprintf("%s; %s", rg_get_error(), limit) :
		       rg_strdup(limit);
}

void record_refusal(struct egress_request *request, struct rg_span method,
		    struct rg_span url)
{
	const uint64_t index = get_request_state(request)->attempt_count++;
	rg_autofree char *reason = NULL;

	/* Only the first refusal beyond MAX_CALLS is recorded. */
	if (index > MAX_CALLS)
		return;
	reason = index == MAX_CALLS ? format_last_reason() :
				      rg_strdup(rg_get_error());
	egress_record_event(
		request,
		&(struct rg_rel_event){
			.kind = RG_EVENT_REFUSED,
			.refused = { method, url, rg_span_from_str(reason) },
		});
}

/* Records the server that gets @call, and a pushed secret's commitment. */
static void record_peer(const struct call *call, struct peer *peer)
{
	const struct certificate_digests *certificates =
		upstream_get_certificates(peer);
	struct rg_rel_event event = { .kind = RG_EVENT_PEER };

	event.peer.call = call->id;
	event.peer.endpoint = *upstream_get_endpoint(peer);
	if (certificates) {
		event.peer.leaf = RG_SPAN_OF(certificates->leaf);
		event.peer.root = RG_SPAN_OF(certificates->root);
	}
	if (call->secret && call->secret->is_pushed)
		event.peer.commitment = RG_SPAN_OF(call->secret->commitment);
	egress_record_event(call->request, &event);
}

void record_head(struct call *call)
{
	struct peer *peer = call->upstream ? call->upstream->peer : NULL;
	struct rg_rel_event event = { .kind = RG_EVENT_CALL };

	call->id = ++get_request_state(call->request)->last_call_id;
	event.call.id = call->id;
	event.call.tool = rg_span_from_str(call->origin.tool->rule->name);
	event.call.head = call->head;
	event.call.head.target = rg_buf_to_span(&call->url);
	if (peer)
		event.call.protocol = rg_span_from_str(peer->protocol->name);
	egress_record_event(call->request, &event);
	if (peer)
		record_peer(call, peer);
	observe_call(call->request, call->head.method, &call->origin,
		     peer ? &upstream_get_endpoint(peer)->address : NULL);
}

void record_part(const struct call *call, const struct rg_message_part *part)
{
	const char *dataset = call->origin.tool->rule->dataset;
	struct rg_rel_event event = { .kind = RG_EVENT_BODY };

	if (part->kind == RG_MESSAGE_PART_END) {
		if (!part->head->header_count)
			return;
		event.kind = RG_EVENT_TRAILERS;
		event.trailers.call = call->id;
		event.trailers.head = *part->head;
	} else if (dataset) {
		event.kind = RG_EVENT_QUERY;
		event.query.call = call->id;
		event.query.dataset = rg_span_from_str(dataset);
		event.query.size = part->bytes.len;
	} else {
		event.body.call = call->id;
		event.body.bytes = part->bytes;
	}
	egress_record_event(call->request, &event);
}

void record_outcome(const struct call *call, int error)
{
	const struct exchange *upstream = call->upstream;
	struct rg_rel_event event = { .kind = RG_EVENT_OUTCOME };

	event.outcome.call = call->id;
	event.outcome.status = call->status;
	event.outcome.is_request_complete =
		upstream && call->request_forwarded &&
		!upstream->peer->protocol->get_unsent_size(upstream);
	event.outcome.error = rg_span_from_str(error ? rg_get_error() : NULL);
	egress_record_event(call->request, &event);
}

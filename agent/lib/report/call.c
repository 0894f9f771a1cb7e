// SPDX-License-Identifier: Apache-2.0
/*
 * Builds "outboundCalls", with enough detail to reconstruct each byte that a
 * tool was sent. The keys and fixed values here are part of the stored format.
 */
#include <inttypes.h>
#include <string.h>
#include <sys/param.h>

#include "lib/base/lines.h"
#include "lib/base/text.h"

#include "private.h"

/*
 * A body above this size is stored as base64 if it has a NUL, because JSON
 * escapes each NUL as six bytes.
 */
#define TEXT_WITH_NUL_MAX (1024 * 1024)

/* A value that is not UTF-8 is escaped, and followed by its exact base64. */
static json_t *describe_headers(const struct rg_head *head)
{
	json_t *headers = json_array();

	for (size_t i = 0; i < head->header_count; i++) {
		const struct rg_header *header = &head->headers[i];
		json_t *pair = json_pack("[oo]",
					 report_new_string(header->name),
					 report_new_string(header->value));

		if (!rg_is_utf8(header->value))
			json_array_append_new(pair,
					      report_new_base64(header->value));
		json_array_append_new(headers, pair);
	}
	return headers;
}

static void set_framing_fields(json_t *json, int64_t length)
{
	const char *framing = "length";

	if (length == RG_LENGTH_NO_BODY)
		framing = "none";
	else if (length == RG_LENGTH_STREAMED)
		framing = "chunked";
	else if (length == RG_LENGTH_WEBSOCKET)
		framing = "websocket";
	report_set_field(json, "framing", json_string(framing));
	if (length >= 0)
		report_set_field(json, "contentLength", json_integer(length));
	if (length == RG_LENGTH_STREAMED)
		report_set_field(json, "chunks", json_array());
}

/*
 * Records what callout adds or withholds. The source is the policy, whose
 * digest the final entry signs.
 */
static void set_tool_fields(json_t *json, const struct rg_tool *tool)
{
	const struct rg_credential *credential = &tool->credential;

	if (credential->location != RG_CREDENTIAL_NONE)
		report_set_field(
			json, "credential",
			json_pack("{ssss}",
				  credential->location == RG_CREDENTIAL_HEADER ?
					  "header" :
					  "query",
				  credential->name, "secret",
				  credential->secret));
	if (tool->dataset)
		report_set_field(json, "dataset", json_string(tool->dataset));
}

void report_handle_call(struct rg_report *report,
			const struct rg_rel_event *event)
{
	rg_autofree char *key = rg_asprintf("%" PRIu64, event->call.id);
	rg_autofree char *name = rg_span_dup(event->call.tool);
	const struct rg_tool *tool =
		rg_policy_find_tool(report->rel.policy, name);
	const struct rg_head *head = &event->call.head;
	size_t index = report->call_count++;
	struct rg_span url = head->target;
	json_t *json;

	if (json_object_get(report->call_index, key))
		report_add_problem(report, "two calls have the id %s", key);
	json = json_pack("{so so so so si sb}", "tool",
			 report_new_string(event->call.tool), "method",
			 report_new_string(head->method), "url",
			 report_new_string(head->target), "headers",
			 describe_headers(head), "status", 0, "sentWhole",
			 false);
	set_framing_fields(json, head->length);
	if (event->call.protocol.len)
		report_set_field(json, "protocol",
				 report_new_string(event->call.protocol));
	if (tool)
		set_tool_fields(json, tool);

	report->calls =
		report_grow_array(report->calls, index, sizeof(*report->calls));
	report->calls[index] = (struct report_call){
		.json = report_append_item(report, "outboundCalls", json),
		.length = head->length,
		.dataset = tool ? tool->dataset : NULL,
		.open = true,
		.tls = rg_span_skip_prefix(&url, "https:"),
		.sent = event->call.protocol.len,
	};
	report_set_field(report->call_index, key,
			 json_integer((json_int_t)index));
}

/* Adds a problem and returns NULL unless call @id is open. */
static struct report_call *find_open_call(struct rg_report *report, uint64_t id)
{
	rg_autofree char *key = rg_asprintf("%" PRIu64, id);
	const json_t *index = json_object_get(report->call_index, key);

	if (index && report->calls[json_integer_value(index)].open)
		return &report->calls[json_integer_value(index)];
	report_add_problem(report, "entry %" PRIu64 " belongs to no open call",
			   report->rel.chain.entries - 1);
	return NULL;
}

/* NULL if @digest is empty. */
static json_t *describe_digest(struct rg_span digest)
{
	char hex[2 * RG_DIGEST_SIZE + 1];

	return digest.len ? json_string(rg_format_hex(hex, digest)) : NULL;
}

void report_handle_peer(struct rg_report *report,
			const struct rg_rel_event *event)
{
	struct report_call *call = find_open_call(report, event->peer.call);
	json_t *peer;
	bool tls;

	if (!call)
		return;
	tls = call->tls;
	if (json_object_get(call->json, "peer"))
		report_add_problem(report, "call %" PRIu64 " has two peers",
				   event->peer.call);
	if (tls != !!event->peer.leaf.len || tls != !!event->peer.root.len)
		report_add_problem(report,
				   "the certificates of call %" PRIu64
				   " do not fit its URL's scheme",
				   event->peer.call);
	peer = report_describe_endpoint(&event->peer.endpoint);
	json_object_update_new(
		peer, json_pack("{so*so*}", "leafSha256",
				describe_digest(event->peer.leaf), "rootSha256",
				describe_digest(event->peer.root)));
	report_set_field(call->json, "peer", peer);
	if (event->peer.commitment.len &&
	    json_object_set_new(json_object_get(call->json, "credential"),
				"commitment",
				describe_digest(event->peer.commitment)))
		report_add_problem(
			report,
			"call %" PRIu64
			" used a secret, but its tool has no credential",
			event->peer.call);
}

static void add_chunk(struct report_call *call, uint64_t size)
{
	if (call->length == RG_LENGTH_STREAMED)
		json_array_append_new(json_object_get(call->json, "chunks"),
				      json_integer((json_int_t)size));
}

void report_handle_body(struct rg_report *report,
			const struct rg_rel_event *event)
{
	struct report_call *call = find_open_call(report, event->body.call);

	if (!call)
		return;
	/* The entry is last in the spool, so refer to the bytes within it. */
	spool_string_extend(
		&call->body,
		spool_get_size(report->spool) -
			(report->entry_end - event->body.bytes.data),
		event->body.bytes.len);
	add_chunk(call, event->body.bytes.len);
}

void report_handle_query(struct rg_report *report,
			 const struct rg_rel_event *event)
{
	struct report_call *call = find_open_call(report, event->query.call);

	if (!call)
		return;
	if (!call->dataset ||
	    !rg_span_equal_str(event->query.dataset, call->dataset))
		report_add_problem(
			report,
			"call %" PRIu64
			" withholds its body, but not for its tool's data set",
			event->query.call);
	call->withheld_size =
		MIN(call->withheld_size + event->query.size, INT64_MAX / 2);
	add_chunk(call, event->query.size);
}

void report_handle_trailers(struct rg_report *report,
			    const struct rg_rel_event *event)
{
	struct report_call *call = find_open_call(report, event->trailers.call);

	if (call)
		report_set_field(call->json, "trailers",
				 describe_headers(&event->trailers.head));
}

static bool is_text(struct rg_report *report, const json_t *body, uint64_t size)
{
	spool_autoclose struct spool_reader reader =
		spool_open(report->spool, body);
	struct rg_span piece;

	while (spool_read(&reader, &piece))
		if (!rg_is_utf8(piece) || (size > TEXT_WITH_NUL_MAX &&
					   memchr(piece.data, '\0', piece.len)))
			return false;
	return !reader.error;
}

static void close_call(struct rg_report *report, struct report_call *call)
{
	const uint64_t size = call->body.len;
	json_t *body = spool_register_string(report->spool, &call->body);
	const bool text = is_text(report, body, size);

	if (!text)
		spool_set_base64(report->spool, body);
	report_set_field(call->json, "bodySize",
			 json_integer((json_int_t)size +
				      (json_int_t)call->withheld_size));
	if (call->dataset && !size)
		json_decref(body);
	else
		report_set_field(call->json, text ? "body" : "bodyBase64",
				 body);
	call->open = false;
}

static bool body_length_matches_head(const struct report_call *call,
				     bool is_request_complete)
{
	const uint64_t size = call->body.len + call->withheld_size;
	uint64_t declared = call->length > 0 ? (uint64_t)call->length : 0;

	/* A streamed or WebSocket body has no declared length. */
	if (call->length < RG_LENGTH_NO_BODY)
		return true;
	return is_request_complete ? size == declared : size <= declared;
}

void report_handle_outcome(struct rg_report *report,
			   const struct rg_rel_event *event)
{
	struct report_call *call = find_open_call(report, event->outcome.call);

	if (!call)
		return;
	if (!body_length_matches_head(call, event->outcome.is_request_complete))
		report_add_problem(report,
				   "call %" PRIu64
				   " has another body than its head states",
				   event->outcome.call);
	if (report->version > 1 && !json_object_get(call->json, "peer") &&
	    (call->sent || event->outcome.status ||
	     event->outcome.is_request_complete))
		report_add_problem(report,
				   "call %" PRIu64
				   " was sent, but its peer is not recorded",
				   event->outcome.call);
	report_set_field(call->json, "status",
			 json_integer(event->outcome.status));
	report_set_field(call->json, "sentWhole",
			 json_boolean(event->outcome.is_request_complete));
	if (event->outcome.error.len)
		report_set_field(call->json, "error",
				 report_new_string(event->outcome.error));
	close_call(report, call);
}

void report_close_open_calls(struct rg_report *report)
{
	size_t unfinished = 0;

	for (size_t i = 0; i < report->call_count; i++) {
		struct report_call *call = &report->calls[i];

		if (!call->open)
			continue;
		report_set_field(
			call->json, "error",
			json_string("the call's outcome is not recorded"));
		close_call(report, call);
		unfinished++;
	}
	if (unfinished && report->rel.finalized)
		report_add_problem(report, "calls without an outcome: %zu",
				   unfinished);
}

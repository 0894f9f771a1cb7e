// SPDX-License-Identifier: Apache-2.0
/*
 * Relays one request. The candidates receive only its hello, until one has
 * accepted and the others have declined or stalled. No node has the payload
 * before then, so trying another candidate cannot run the request twice.
 */
#include <limits.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>

#include "lib/base/text.h"

#include "gateway.h"

enum stage {
	STAGE_HELLO,
	STAGE_BUFFERING, /* only for a request that bypasses the proxy */
	STAGE_SELECTING,
	STAGE_DECLINING, /* collects the other candidates' NACKs */
	STAGE_STREAMING,
	STAGE_DONE,
};

/* How good a choice a node is; higher is better. */
enum rank {
	RANK_STALLED,
	RANK_EJECTED,
	RANK_WITHDRAWN,
	RANK_ADVERTISED,
};

struct candidate {
	struct rg_endpoint endpoint;
	struct attempt *attempt; /* pending accept, later pending NACK */
	bool tried;
	bool abandoned; /* no reply, so the node may have opened its wrap */
};

/* The state of choosing a node, which is freed when streaming starts. */
struct selection {
	struct candidate candidates[RG_MAX_CANDIDATES];
	size_t count;
	struct rg_buf initial_bytes; /* the hello, and any bytes after it */
	size_t hello_len;
	char *failure; /* the error of the last failed accept attempt */
	size_t failure_count;
	size_t busy_count; /* of those failures */
	struct event *stall_timer;
	struct rg_buf nack_frames;
	/* The response to send with the NACKs if no candidate accepts. */
	unsigned int refusal_status;
	char *refusal_text;
};

struct relay {
	enum stage stage;
	struct client *client;
	struct selection *selection;
	struct attempt *accepted; /* NULL again once its response has ended */
	unsigned int directions;
	struct bypass *bypass; /* NULL if @directions is 0 */
	bool request_ended;
	bool is_deferral_over; /* the output reached RG_STREAM_HIGH_WATER */
};

static int parse_candidates(struct selection *selection, struct rg_span value)
{
	rg_autofree char *list = rg_span_dup(value);
	char *token, *rest;

	for (char *next = list; (token = strtok_r(next, ", \t", &rest));
	     next = NULL) {
		if (selection->count == RG_MAX_CANDIDATES)
			return rg_set_error(-EINVAL,
					    "more than %d nodes are named",
					    RG_MAX_CANDIDATES);
		if (rg_endpoint_parse(token,
				      &selection->candidates[selection->count++]
					       .endpoint))
			return -EINVAL;
	}
	return selection->count ?
		       0 :
		       rg_set_error(-EINVAL, "the list of nodes is missing");
}

static void selection_free(struct selection *selection)
{
	if (!selection)
		return;
	for (size_t i = 0; i < selection->count; i++)
		attempt_release(selection->candidates[i].attempt);
	event_free(selection->stall_timer);
	rg_buf_free(&selection->initial_bytes);
	rg_buf_free(&selection->nack_frames);
	free(selection->failure);
	free(selection->refusal_text);
	free(selection);
}

static void on_stall(evutil_socket_t fd, short events, void *client)
{
	client_advance(client);
}

struct relay *relay_new(struct client *client, const struct rg_head *head)
{
	const struct rg_span bypass =
		rg_head_find_header(head, RG_HEADER_BYPASS);
	unsigned int directions = 0;
	struct selection *selection;
	struct relay *relay;

	if (bypass.data && rg_bypass_parse(bypass, &directions))
		return NULL;
	selection = rg_zalloc(sizeof(*selection));
	selection->stall_timer = evtimer_new(event_loop, on_stall, client);
	if (parse_candidates(selection,
			     rg_head_find_header(head, RG_HEADER_NODES))) {
		rg_prefix_error(-EINVAL, "the header " RG_HEADER_NODES);
		selection_free(selection);
		return NULL;
	}
	relay = rg_zalloc(sizeof(*relay));
	relay->client = client;
	relay->selection = selection;
	relay->directions = directions;
	relay->bypass = directions ? bypass_new(client) : NULL;
	return relay;
}

static void release_accepted(struct relay *relay)
{
	attempt_release(relay->accepted);
	relay->accepted = NULL;
}

void relay_free(struct relay *relay)
{
	if (!relay)
		return;
	release_accepted(relay);
	selection_free(relay->selection);
	bypass_free(relay->bypass);
	free(relay);
}

static enum stage refuse_request(struct relay *relay, unsigned int status)
{
	rg_http_refuse(relay->client->http, status, "%s", rg_get_error());
	return STAGE_DONE;
}

static int prefix_error_with_node(const struct candidate *candidate)
{
	return rg_prefix_error(-EIO, "node %s",
			       rg_endpoint_format(RG_ADDRESS_TEXT,
						  &candidate->endpoint));
}

/*
 * Returns 1 with a complete, valid hello, 0 for more input, or a negative
 * errno.
 */
static int read_hello(struct relay *relay)
{
	struct client *client = relay->client;
	struct selection *selection = relay->selection;
	struct rg_hello hello;
	struct rg_span frame;
	struct rg_message_part part;
	int ret;

	while (!(ret = rg_frame_peek(rg_buf_to_span(&selection->initial_bytes),
				     RG_HELLO_MAX, &frame))) {
		ret = read_http(client->http, &client->stream, &part);
		if (ret <= 0)
			return ret;
		if (part.kind != RG_MESSAGE_PART_BODY)
			return rg_set_error(
				-EBADMSG,
				"the body ended before the hello was complete");
		rg_buf_append(&selection->initial_bytes, part.bytes);
	}
	if (ret < 0 || rg_hello_decode(&hello, frame))
		return -EBADMSG;
	if (hello.count != selection->count)
		return rg_set_error(
			-EBADMSG,
			"the hello has %zu wraps, but " RG_HEADER_NODES
			" names %zu",
			hello.count, selection->count);
	selection->hello_len = sizeof(uint32_t) + frame.len;
	return 1;
}

static void send_hello(struct relay *relay, struct candidate *candidate,
		       enum operation operation)
{
	const struct selection *selection = relay->selection;
	struct node *node = nodes_find(&candidate->endpoint);

	if (node)
		candidate->attempt =
			attempt_start(node, operation,
				      RG_SPAN(selection->initial_bytes.data,
					      selection->hello_len),
				      relay->client);
}

static void release_attempt(struct candidate *candidate)
{
	attempt_release(candidate->attempt);
	candidate->attempt = NULL;
}

/* Requests a NACK from every candidate except @chosen, which may be NULL. */
static enum stage request_nacks(struct relay *relay,
				const struct candidate *chosen)
{
	struct selection *selection = relay->selection;

	for (size_t i = 0; i < selection->count; i++) {
		struct candidate *candidate = &selection->candidates[i];

		if (candidate->attempt)
			candidate->abandoned = true;
		release_attempt(candidate);
		if (candidate != chosen)
			send_hello(relay, candidate, OPERATION_NACK);
	}
	return STAGE_DECLINING;
}

/* Without the NACKs, a device cannot tell a refusal from a hidden execution. */
static enum stage start_refusal(struct relay *relay, unsigned int status)
{
	relay->selection->refusal_status = status;
	relay->selection->refusal_text = rg_strdup(rg_get_error());
	evtimer_del(relay->client->timer);
	return request_nacks(relay, NULL);
}

static enum stage finish_refusal(struct relay *relay)
{
	struct selection *selection = relay->selection;
	rg_autobuf struct rg_buf lines = {};
	struct rg_span frame;

	while (rg_frame_pop(&selection->nack_frames, &frame) > 0) {
		rg_buf_append_base64(&lines, frame);
		rg_buf_append_str(&lines, "\n");
	}
	rg_http_write_refusal(relay->client->http, selection->refusal_status,
			      selection->refusal_text, rg_buf_to_span(&lines));
	return STAGE_DONE;
}

static enum stage start_selection(struct relay *relay)
{
	evtimer_del(relay->client->timer);
	rg_tcp_enable_keepalive(relay->client->stream.fd);
	return STAGE_SELECTING;
}

/* Buffers the whole request first, so that an oversized one reaches no node. */
static enum stage buffer_request(struct relay *relay)
{
	struct client *client = relay->client;
	struct selection *selection = relay->selection;
	struct rg_message_part part = {
		.kind = RG_MESSAGE_PART_BODY,
		.bytes = RG_SPAN(
			selection->initial_bytes.data + selection->hello_len,
			selection->initial_bytes.len - selection->hello_len),
	};
	int ret = 1;

	selection->initial_bytes.len = selection->hello_len;
	while (ret > 0 && part.kind == RG_MESSAGE_PART_BODY) {
		const unsigned int status =
			bypass_buffer_request(relay->bypass, part.bytes);

		if (status)
			return start_refusal(relay, status);
		client_extend_timeout(client);
		ret = read_http(client->http, &client->stream, &part);
	}
	if (ret <= 0)
		return ret ? refuse_request(relay, 400) : STAGE_BUFFERING;
	bypass_move_proxy_frames(relay->bypass, &selection->initial_bytes);
	relay->request_ended = true;
	return start_selection(relay);
}

static enum stage await_hello(struct relay *relay)
{
	const int ret = read_hello(relay);

	if (ret < 0) {
		rg_prefix_error(ret, "the request's first frame");
		return refuse_request(relay, 400);
	}
	if (!ret)
		return STAGE_HELLO;
	return relay->directions & RG_BYPASS_REQUEST ? STAGE_BUFFERING :
						       start_selection(relay);
}

static enum rank get_rank(const struct node *node, uint64_t now_ms)
{
	if (attempts_get_stall_time(node, OPERATION_ACCEPT) <= now_ms ||
	    attempts_get_stall_time(node, OPERATION_NACK) <= now_ms)
		return RANK_STALLED;
	if (health_is_ejected(&node->health, now_ms))
		return RANK_EJECTED;
	return node->is_advertised ? RANK_ADVERTISED : RANK_WITHDRAWN;
}

/*
 * Returns the least loaded untried candidate of the best rank, or NULL if none
 * reaches @min_rank. Ties go by the device's order, which is random.
 */
static struct candidate *pick_candidate(struct selection *selection,
					enum rank min_rank)
{
	const uint64_t now_ms = get_monotonic_ms();
	unsigned int best_streams = UINT_MAX;
	enum rank best_rank = min_rank;
	struct candidate *best = NULL;

	for (size_t i = 0; i < selection->count; i++) {
		const struct node *node =
			nodes_find(&selection->candidates[i].endpoint);
		enum rank rank;

		if (!node || selection->candidates[i].tried)
			continue;
		rank = get_rank(node, now_ms);
		if (rank > best_rank ||
		    (rank == best_rank && node->stream_count < best_streams)) {
			best = &selection->candidates[i];
			best_rank = rank;
			best_streams = node->stream_count;
		}
	}
	return best;
}

/* When the last node with a pending attempt stalls; 0 if there is none. */
static uint64_t get_last_stall_time(const struct selection *selection)
{
	uint64_t last_ms = 0;

	for (size_t i = 0; i < selection->count; i++) {
		const struct attempt *attempt =
			selection->candidates[i].attempt;

		if (attempt)
			last_ms = MAX(last_ms, attempts_get_stall_time(
						       attempt->call.node,
						       attempt->operation));
	}
	return last_ms;
}

/*
 * Advances the client at @deadline_ms. Returns false if that time has passed.
 */
static bool schedule_wakeup(struct selection *selection, uint64_t deadline_ms)
{
	const uint64_t now_ms = get_monotonic_ms();

	if (deadline_ms <= now_ms)
		return false;
	rg_timer_set(selection->stall_timer, deadline_ms - now_ms);
	return true;
}

/* @chosen has accepted: keeps its call, and requests the others' NACKs. */
static enum stage commit_to_candidate(struct relay *relay,
				      struct candidate *chosen)
{
	relay->accepted = chosen->attempt;
	chosen->attempt = NULL;
	call_clear_timeout(&relay->accepted->call);
	rg_tcp_enable_keepalive(relay->accepted->call.stream.fd);
	return request_nacks(relay, chosen);
}

static void record_failure(struct selection *selection,
			   struct candidate *candidate)
{
	const struct attempt *attempt = candidate->attempt;

	prefix_error_with_node(candidate);
	free(selection->failure);
	selection->failure = rg_strdup(rg_get_error());
	selection->failure_count++;
	selection->busy_count += attempt && call_is_busy(&attempt->call);
	candidate->abandoned = attempt && !attempt->call.status;
	release_attempt(candidate);
}

static enum stage refuse_replay(struct relay *relay,
				const struct candidate *candidate)
{
	prefix_error_with_node(candidate);
	return refuse_request(relay, STATUS_CONFLICT);
}

static enum stage poll_accept_attempts(struct relay *relay)
{
	struct selection *selection = relay->selection;

	for (size_t i = 0; i < selection->count; i++) {
		struct candidate *candidate = &selection->candidates[i];
		const int ret = candidate->attempt ?
					attempt_poll(candidate->attempt) :
					0;

		if (ret > 0)
			return commit_to_candidate(relay, candidate);
		if (ret && candidate->attempt->call.status == STATUS_CONFLICT)
			return refuse_replay(relay, candidate);
		if (ret)
			record_failure(selection, candidate);
	}
	return STAGE_SELECTING;
}

static enum stage refuse_unaccepted(struct relay *relay)
{
	const struct selection *selection = relay->selection;

	if (selection->busy_count &&
	    selection->busy_count == selection->failure_count)
		rg_set_error(
			-EBUSY,
			"busy: every candidate (%zu) is at its limit; try again later: %s",
			selection->busy_count, selection->failure);
	else
		rg_set_error(-EHOSTUNREACH, "no candidate took the request: %s",
			     selection->failure ?:
				     "the gateway knows none of them");
	return start_refusal(relay, 503);
}

/*
 * A stalled candidate's attempt stays open while the next is tried, and the
 * first to accept is used. No second attempt goes to a node that is also
 * stalled.
 */
static enum stage try_candidates(struct relay *relay)
{
	struct selection *selection = relay->selection;
	enum stage stage;

	while ((stage = poll_accept_attempts(relay)) == STAGE_SELECTING) {
		const uint64_t stall_ms = get_last_stall_time(selection);
		struct candidate *next;

		if (schedule_wakeup(selection, stall_ms))
			break;
		next = pick_candidate(selection,
				      stall_ms ? RANK_EJECTED : RANK_STALLED);
		if (!next)
			return stall_ms ? stage : refuse_unaccepted(relay);
		next->tried = true;
		send_hello(relay, next, OPERATION_ACCEPT);
		if (!next->attempt)
			record_failure(selection, next);
	}
	return stage;
}

static enum stage start_streaming(struct relay *relay)
{
	struct selection *selection = relay->selection;

	client_start_response(relay->client, RG_CHANNEL_TYPE,
			      RG_LENGTH_STREAMED);
	write_body(relay->client->http,
		   rg_buf_to_span(&selection->nack_frames));
	rg_buf_consume(&selection->initial_bytes, selection->hello_len);
	write_body(relay->accepted->call.http,
		   rg_buf_to_span(&selection->initial_bytes));
	if (relay->request_ended)
		rg_http_write(relay->accepted->call.http,
			      &(struct rg_message_part){
				      .kind = RG_MESSAGE_PART_END });
	selection_free(selection);
	relay->selection = NULL;
	return STAGE_STREAMING;
}

/*
 * A stalled node's NACK is not waited for. The accept's latency is added,
 * because a NACK can wait for a TPM command, which is slow on some hardware.
 */
static enum stage collect_nacks(struct relay *relay)
{
	const struct attempt *accepted = relay->accepted;
	struct selection *selection = relay->selection;
	uint64_t stall_ms;

	for (size_t i = 0; i < selection->count; i++) {
		struct candidate *candidate = &selection->candidates[i];
		struct attempt *attempt = candidate->attempt;
		const int ret = attempt ? attempt_poll(attempt) : 0;

		/* A replay: a proxy in front of the gateway resent it. */
		if (ret < 0 && attempt->call.status == STATUS_CONFLICT &&
		    accepted && !candidate->abandoned)
			return refuse_replay(relay, candidate);
		if (ret > 0)
			rg_buf_append(&selection->nack_frames,
				      rg_buf_to_span(&attempt->call.body));
		if (ret)
			release_attempt(candidate);
	}
	stall_ms = get_last_stall_time(selection);
	if (stall_ms && accepted)
		stall_ms += accepted->reply_ms - accepted->start_ms;
	if (schedule_wakeup(selection, stall_ms))
		return STAGE_DECLINING;
	return accepted ? start_streaming(relay) : finish_refusal(relay);
}

static int forward_request(struct relay *relay)
{
	struct rg_stream *node = &relay->accepted->call.stream;
	struct client *client = relay->client;
	struct rg_message_part part;
	int ret = 0;

	while (!relay->request_ended && rg_stream_has_capacity(node)) {
		ret = read_http(client->http, &client->stream, &part);
		if (ret <= 0)
			break;
		rg_http_write(relay->accepted->call.http, &part);
		relay->request_ended = part.kind == RG_MESSAGE_PART_END;
	}
	rg_stream_flush(node);
	return ret;
}

/* Releases the accepted attempt at the end of the node's response. */
static int forward_response(struct relay *relay)
{
	struct client *client = relay->client;
	struct rg_message_part part;
	int ret;

	while (relay->accepted) {
		if (client->stream.out.len >= RG_STREAM_HIGH_WATER)
			relay->is_deferral_over = true;
		if (!rg_stream_has_capacity(&client->stream))
			return 0;
		ret = call_read(&relay->accepted->call, &part);
		if (ret < 0 || (ret && part.kind == RG_MESSAGE_PART_END))
			attempt_record_response(relay->accepted, MIN(ret, 0));
		if (ret <= 0)
			return ret;
		if (part.kind == RG_MESSAGE_PART_END)
			release_accepted(relay);
		else if (!relay->bypass)
			write_body(client->http, part.bytes);
		else if (bypass_from_proxy(relay->bypass, part.bytes))
			return -EBADMSG;
	}
	return 0;
}

/*
 * If the node truncates its response, the client's gets no end marker either.
 */
static enum stage stream_payload(struct relay *relay)
{
	bool bypassing;

	if ((relay->accepted && forward_request(relay) < 0) ||
	    forward_response(relay) < 0)
		return STAGE_DONE;
	if (relay->accepted)
		release_buffers(&relay->accepted->call.stream);
	bypassing = relay->bypass && bypass_advance(relay->bypass);
	if (relay->accepted || bypassing)
		return STAGE_STREAMING;
	rg_http_write(relay->client->http,
		      &(struct rg_message_part){ .kind = RG_MESSAGE_PART_END });
	return STAGE_DONE;
}

bool relay_defers_output(const struct relay *relay)
{
	return relay->stage == STAGE_STREAMING && !relay->request_ended &&
	       !relay->is_deferral_over && relay->accepted &&
	       relay->client->stream.out.len < RG_STREAM_HIGH_WATER;
}

bool relay_advance(struct relay *relay)
{
	if (relay->stage == STAGE_HELLO)
		relay->stage = await_hello(relay);
	if (relay->stage == STAGE_BUFFERING)
		relay->stage = buffer_request(relay);
	if (relay->stage == STAGE_SELECTING)
		relay->stage = try_candidates(relay);
	if (relay->stage == STAGE_DECLINING)
		relay->stage = collect_nacks(relay);
	if (relay->stage == STAGE_STREAMING)
		relay->stage = stream_payload(relay);
	return relay->stage == STAGE_DONE;
}

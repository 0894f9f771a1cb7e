// SPDX-License-Identifier: Apache-2.0
/*
 * A call's life cycle: streams the request to the tool and the response to the
 * app, and retries the call when that is safe.
 */
#include <stdlib.h>
#include <string.h>

#include "call.h"
#include "header_list.h"

#define REPLAY_BODY_MAX (512 * 1024)
#define MAX_RETRIES 3

static unsigned int get_http_status(int error)
{
	switch (error) {
	case -EINVAL:
	case -EBADMSG:
		return 400;
	case -EACCES:
	case -EPERM:
		return 403;
	case -EDQUOT:
		return 429;
	case -EMSGSIZE:
		return 431;
	case -ETIMEDOUT:
		return 504;
	default:
		return 502;
	}
}

void call_refuse(struct exchange *app, const struct rg_head *head,
		 const struct rg_url *tunnel, int error)
{
	rg_autobuf struct rg_buf url = { 0 };

	if (tunnel && (!head->target.len || head->target.data[0] == '/'))
		rg_url_format_origin(&url, tunnel);
	rg_buf_append(&url, head->target);
	record_refusal(app->peer->request, head->method, rg_buf_to_span(&url));
	exchange_refuse(app, get_http_status(error));
	exchange_close(app);
}

/* Records the outcome and closes the upstream exchange, allowing a retry. */
static void end_attempt(struct call *call, int error)
{
	record_outcome(call, error);
	if (call->upstream)
		exchange_close(call->upstream);
	call->upstream = NULL;
	call->request_forwarded = false;
	call->id = 0;
}

static void set_memory_charge(struct call *call, size_t bytes)
{
	if (bytes != call->charged_bytes)
		egress_memory_add_buffers(call->request,
					  (int64_t)bytes -
						  (int64_t)call->charged_bytes);
	call->charged_bytes = bytes;
}

static void free_call_memory(struct call *call)
{
	set_memory_charge(call, 0);
	filter_free(call->filter);
	secret_put(call->secret);
	rg_buf_free(&call->url);
	rg_buf_free(&call->replay_body);
	explicit_bzero(call->origin.url.host, sizeof(call->origin.url.host));
	free(call);
}

static void call_free(struct call *call)
{
	route_remove_waiter(&call->waiter);
	exchange_close(call->app);
	get_request_state(call->request)->open_call_count--;
	free_call_memory(call);
}

/*
 * Records the outcome and frees @call. On @error, the app gets an error
 * response with @status or, if its response has already started, a truncated
 * one.
 */
static void finish_call(struct call *call, int error, unsigned int status)
{
	if (!call->id)
		record_head(call);
	end_attempt(call, error);
	if (error && !call->status)
		exchange_refuse(call->app, status);
	call_free(call);
}

void call_fail(struct call *call, int error)
{
	if (error != -EACCES) {
		rg_prefix_error(error, "%s", call->origin.url.host);
		finish_call(call, error, error == -ETIMEDOUT ? 504 : 502);
		return;
	}
	/*
	 * The policy allows none of the host's addresses, so this is a refusal.
	 * record_refusal() counts the attempt again.
	 */
	get_request_state(call->request)->attempt_count--;
	record_refusal(call->request, call->head.method,
		       rg_buf_to_span(&call->url));
	exchange_refuse(call->app, get_http_status(error));
	call_free(call);
}

/*
 * WebSocket frames are not read before the tool's 101 response, because until
 * then the tool would parse them as another HTTP request.
 */
static bool may_read_request(const struct call *call)
{
	return !call->request_ended &&
	       (!is_websocket(call) || call->status == 101);
}

void call_abandon(struct call *call)
{
	struct rg_message_part part;

	/* Record what the app tried to send, although it is never sent. */
	if (!call->id) {
		record_head(call);
		while (!call->retry_count && may_read_request(call) &&
		       !exchange_read(call->app, &part) &&
		       part.kind == RG_MESSAGE_PART_BODY)
			record_part(call, &part);
	}
	/* Closing a WebSocket, or closing after the response, is no error. */
	if (call->status == 101 || call->response_ended)
		end_attempt(call, 0);
	else
		end_attempt(call,
			    rg_set_error(-ECANCELED,
					 "the app disconnected before %s",
					 call->upstream ? "the response ended" :
							  "anything was sent"));
	call_free(call);
}

/* Ends @call after an error in reading or forwarding the app's request. */
static void handle_request_error(struct call *call, int error)
{
	if (error == -ECONNRESET)
		call_abandon(call);
	else
		finish_call(call, rg_prefix_error(error, "the app's request"),
			    get_http_status(error));
}

bool call_test_and_clear_progress(struct call *call)
{
	const bool made_progress = call->made_progress || !call->upstream;

	call->made_progress = false;
	return made_progress;
}

/*
 * Saves the body so that the call can be retried. Only for HTTP/2, whose
 * servers routinely refuse streams while they shut a connection down.
 */
static void save_for_replay(struct call *call,
			    const struct rg_message_part *part)
{
	if (part->kind == RG_MESSAGE_PART_END)
		call->is_replayable &= !part->head->header_count;
	else if (call->upstream->peer->protocol != &http2 ||
		 call->replay_body.len + part->bytes.len > REPLAY_BODY_MAX)
		call->is_replayable = false;
	else if (call->is_replayable)
		rg_buf_append(&call->replay_body, part->bytes);
}

/* Records @part before buffering it: see peer_flush(). */
static int forward_request_part(struct call *call,
				const struct rg_message_part *part)
{
	int err;

	record_part(call, part);
	err = exchange_write(call->upstream, part);
	call->request_ended = part->kind == RG_MESSAGE_PART_END;
	call->request_forwarded = call->request_ended && !err;
	call->made_progress = true;
	return err;
}

/*
 * Forwards the request body while the upstream and the record channel have
 * capacity. A tool that stops reading is not an error, because it may still
 * respond.
 */
static int forward_request(struct call *call)
{
	struct rg_message_part part;
	int err;

	while (may_read_request(call) &&
	       !exchange_get_write_error(call->upstream) &&
	       exchange_has_capacity(call->upstream) &&
	       egress_has_capacity(call->request)) {
		err = exchange_read(call->app, &part);
		/* The read may have queued "100 Continue" for the app. */
		if (part.kind == RG_MESSAGE_PART_NONE && !err)
			peer_flush(call->app->peer);
		if (err || part.kind == RG_MESSAGE_PART_NONE)
			return err;
		/* HTTP/1.1 can carry trailers only after a chunked body. */
		if (call->head.length != RG_LENGTH_STREAMED)
			part.head = &no_trailers;
		save_for_replay(call, &part);
		err = forward_request_part(call, &part);
		if (err)
			return err;
	}
	return 0;
}

/* Reads through the filter, if any, and charges the request for its memory. */
static int read_response(struct call *call, struct rg_message_part *part)
{
	int err;

	if (!call->filter)
		return exchange_read(call->upstream, part);
	filter_set_sibling_memory(call->filter,
				  call->request->memory.buffer_bytes -
					  call->charged_bytes);
	err = filter_read(call->filter, call->upstream, part);
	if (!err)
		set_memory_charge(call, filter_get_memory_size(call->filter));
	return err;
}

static int forward_response(struct call *call)
{
	struct rg_message_part part;
	int err;

	while (!call->response_ended && exchange_has_capacity(call->app)) {
		err = read_response(call, &part);
		if (err || part.kind == RG_MESSAGE_PART_NONE)
			return err;
		err = exchange_write(call->app, &part);
		if (err)
			return err;
		if (part.kind == RG_MESSAGE_PART_HEAD) {
			call->status = part.head->status;
			/*
			 * A WebSocket request is complete without its frames.
			 */
			call->request_forwarded |= is_websocket(call);
		}
		call->response_ended = part.kind == RG_MESSAGE_PART_END;
		call->made_progress = true;
	}
	return 0;
}

/*
 * A call is retried, and recorded again, in two cases: the tool refused it
 * without processing it (-EAGAIN), or a GET or HEAD failed on a reused
 * connection, which the tool may have closed as idle just as the call was sent.
 */
static bool may_retry(const struct call *call, int error)
{
	const struct rg_span method = call->head.method;

	if (call->status || !call->is_replayable ||
	    call->retry_count == MAX_RETRIES)
		return false;
	return error == -EAGAIN ||
	       (error == -ECONNRESET && !call->retry_count &&
		call->upstream->peer->total_exchange_count > 1 &&
		(rg_span_equal_str(method, "GET") ||
		 rg_span_equal_str(method, "HEAD")));
}

static void retry_call(struct call *call, int error)
{
	end_attempt(call, error);
	call->retry_count++;
	route_assign_call(call->request, &call->origin, &call->waiter);
}

/*
 * A tool that responds early still gets the rest of the request, for as long as
 * it keeps reading.
 */
static bool is_complete(struct call *call)
{
	return call->response_ended &&
	       (is_websocket(call) || call->upstream->peer->is_closing ||
		exchange_get_write_error(call->upstream) ||
		(call->request_ended && exchange_is_flushed(call->upstream)));
}

/*
 * True once the app has disconnected and all that it sent has been delivered.
 * An app may send a request and exit without waiting for the response.
 */
static bool should_abandon(struct call *call)
{
	return (exchange_get_write_error(call->app) ||
		(call->request_ended && call->status == 101)) &&
	       (call->status || !may_read_request(call)) &&
	       exchange_is_flushed(call->upstream);
}

static void advance_call(struct call *call)
{
	int err = forward_response(call);

	if (err) {
		/* call_fail() would treat -EACCES as a policy refusal. */
		if (may_retry(call, err))
			retry_call(call, err);
		else
			call_fail(call, err == -EACCES ? -EIO : err);
		return;
	}
	err = forward_request(call);
	if (err)
		handle_request_error(call, err);
	else if (is_complete(call))
		finish_call(call, 0, 0);
	else if (should_abandon(call))
		call_abandon(call);
}

/* Only in HTTP/2 can an app cancel a call, as opposed to disconnecting. */
static bool is_cancelled(const struct call *call)
{
	return call->app->peer->protocol == &http2 &&
	       exchange_get_write_error(call->app);
}

void calls_advance(struct peer *peer)
{
	struct exchange *exchange, *next;

	for (exchange = LIST_FIRST(&peer->exchanges); exchange;
	     exchange = next) {
		next = LIST_NEXT(exchange, link);
		if (is_cancelled(exchange->call))
			call_abandon(exchange->call);
		else if (exchange->call->upstream)
			advance_call(exchange->call);
	}
}

/*
 * True if the call could affect the next user of its connection. NTLM and
 * Negotiate authenticate the connection instead of the call, and some servers
 * parse the body of a GET or HEAD as the start of the next request.
 */
static bool may_leave_connection_state(const struct rg_head *head)
{
	const struct rg_span authorization =
		rg_head_find_header(head, "authorization");

	return header_starts_with(authorization, "NTLM ") ||
	       header_starts_with(authorization, "Negotiate ") ||
	       ((head->length > 0 || head->length == RG_LENGTH_STREAMED) &&
		(rg_span_equal_str(head->method, "GET") ||
		 rg_span_equal_str(head->method, "HEAD")));
}

/* Records and forwards again what earlier attempts read from the app. */
static int replay_request(struct call *call)
{
	const struct rg_message_part body = { .kind = RG_MESSAGE_PART_BODY,
					      .bytes = rg_buf_to_span(
						      &call->replay_body) };
	const struct rg_message_part end = { .kind = RG_MESSAGE_PART_END,
					     .head = &no_trailers };
	const bool request_ended = call->request_ended;
	const int err = body.bytes.len ? forward_request_part(call, &body) : 0;

	return err || !request_ended ? err : forward_request_part(call, &end);
}

void call_attach(struct call *call, struct exchange *upstream)
{
	int err;

	call->upstream = upstream;
	upstream->call = call;
	if (may_leave_connection_state(&call->head))
		upstream_disable_pooling(upstream->peer);
	record_head(call);
	err = credential_write_request(call->origin.tool, call->secret,
				       upstream, &call->head);
	err = err ?: replay_request(call);
	err = err ?: forward_request(call);
	if (err)
		handle_request_error(call, err);
}

void call_start(struct exchange *app, const struct rg_head *head,
		const struct rg_url *tunnel)
{
	struct egress_request *request = app->peer->request;
	struct call *call =
		rg_zalloc(sizeof(*call) +
			  (head->header_count + 1) * sizeof(*call->headers));
	int err;

	call->request = request;
	call->app = app;
	call->waiter.call = call;
	call->is_replayable = true;
	err = call_admit(call, head, tunnel);
	if (err) {
		call_refuse(app, head, tunnel, err);
		free_call_memory(call);
		return;
	}
	app->call = call;
	get_request_state(request)->attempt_count++;
	get_request_state(request)->open_call_count++;
	if (request->closing)
		call_abandon(call);
	else
		route_assign_call(request, &call->origin, &call->waiter);
}

// SPDX-License-Identifier: Apache-2.0
/*
 * struct protocol for HTTP/2, on nghttp2. The nghttp2 callbacks only fill and
 * drain each stream's buffers and never run a call, so they are not re-entered.
 * A stream's flow-control window reopens only as its call reads body_in,
 * whereas the connection's reopens on receipt. A slow call therefore blocks no
 * other.
 */
#include <stdlib.h>
#include <string.h>

#include "callout.h"
#include "fields.h"

#define MAX_STREAMS 100
/* Flow-control windows. The app is on loopback; a tool may have a long RTT. */
#define APP_WINDOW (128 * 1024)
#define TOOL_WINDOW (1024 * 1024)
#define CONNECTION_WINDOW (16 * 1024 * 1024)
#define FRAME_HEADER_SIZE 9
/* nghttp2 queues an RST_STREAM for each refused stream, without limit. */
#define MAX_QUEUED_FRAMES 4096

/* One HTTP/2 stream. Freed once both @exchange_closed and @closed are true. */
struct http2_stream {
	struct exchange exchange; /* must be first */
	TAILQ_ENTRY(http2_stream) link;
	STAILQ_ENTRY(http2_stream) accept_link;
	int32_t id; /* 0 until a request is written */
	bool exchange_closed; /* by exchange_close() */
	bool closed; /* by nghttp2, with @close_code */
	uint32_t close_code;

	/* The incoming message. */
	struct fields head;
	struct rg_buf body_in;
	struct fields trailers;
	bool head_received;
	bool head_read;
	bool end_received;

	/* The outgoing message: written by the call, then sent by nghttp2. */
	struct rg_buf body_out;
	struct fields trailers_out;
	bool head_written;
	bool has_no_body;
	bool end_written;
	bool end_sent;
};

/* The state of one connection, stored in peer->state. */
struct http2 {
	nghttp2_session *session;
	TAILQ_HEAD(, http2_stream) h2_streams;
	unsigned int stream_count;
	STAILQ_HEAD(, http2_stream) accept_queue; /* for http2_accept() */
	bool paused; /* input is not read until @accept_queue is empty */
	bool has_reset_stream; /* that stream's frames may still arrive */
	const char *failure; /* why the session failed, or NULL */
};

static struct http2 *get_connection_state(const struct http2_stream *h2_stream)
{
	return h2_stream->exchange.peer->state;
}

static struct http2_stream *http2_stream_new(struct peer *peer)
{
	struct http2_stream *h2_stream = rg_zalloc(sizeof(*h2_stream));
	struct http2 *state = peer->state;

	h2_stream->exchange.peer = peer;
	TAILQ_INSERT_TAIL(&state->h2_streams, h2_stream, link);
	state->stream_count++;
	if (!peer->is_tool)
		get_request_state(peer->request)->app_stream_count++;
	return h2_stream;
}

static void http2_stream_free(struct http2 *state,
			      struct http2_stream *h2_stream)
{
	const struct peer *peer = h2_stream->exchange.peer;

	if (!peer->is_tool)
		get_request_state(peer->request)->app_stream_count--;
	TAILQ_REMOVE(&state->h2_streams, h2_stream, link);
	state->stream_count--;
	fields_free(&h2_stream->head);
	fields_free(&h2_stream->trailers);
	fields_free(&h2_stream->trailers_out);
	rg_buf_free(&h2_stream->body_in);
	rg_buf_free(&h2_stream->body_out);
	free(h2_stream);
}

static struct http2_stream *find_stream(nghttp2_session *session, int32_t id)
{
	return nghttp2_session_get_stream_user_data(session, id);
}

static bool ends_stream(const nghttp2_frame *frame)
{
	return (frame->hd.type == NGHTTP2_HEADERS ||
		frame->hd.type == NGHTTP2_DATA) &&
	       frame->hd.flags & NGHTTP2_FLAG_END_STREAM;
}

static int on_begin_headers(nghttp2_session *session,
			    const nghttp2_frame *frame, void *arg)
{
	struct peer *peer = arg;
	struct http2_stream *h2_stream;

	if (frame->hd.type != NGHTTP2_HEADERS ||
	    frame->headers.cat != NGHTTP2_HCAT_REQUEST)
		return 0;
	/*
	 * A stream outlives its call while the app leaves the response unread,
	 * so MAX_OPEN_CALLS does not bound the number of streams.
	 */
	if (get_request_state(peer->request)->app_stream_count >=
	    MAX_APP_STREAMS)
		return nghttp2_submit_rst_stream(session, NGHTTP2_FLAG_NONE,
						 frame->hd.stream_id,
						 NGHTTP2_REFUSED_STREAM);
	h2_stream = http2_stream_new(peer);
	h2_stream->id = frame->hd.stream_id;
	return nghttp2_session_set_stream_user_data(session, h2_stream->id,
						    h2_stream);
}

static int on_header(nghttp2_session *session, const nghttp2_frame *frame,
		     const uint8_t *name, size_t name_len, const uint8_t *value,
		     size_t value_len, uint8_t flags, void *peer)
{
	struct http2_stream *h2_stream =
		find_stream(session, frame->hd.stream_id);

	if (h2_stream && !h2_stream->exchange_closed &&
	    frame->hd.type == NGHTTP2_HEADERS)
		fields_add(h2_stream->head_received ? &h2_stream->trailers :
						      &h2_stream->head,
			   RG_SPAN(name, name_len), RG_SPAN(value, value_len));
	return 0;
}

/*
 * Completes a received head. Discards a 1xx response; queues an app's request.
 */
static void finish_head(struct http2_stream *h2_stream, bool is_last_frame)
{
	fields_finish(&h2_stream->head, is_last_frame);
	if (h2_stream->head.head.status / 100 == 1) {
		fields_free(&h2_stream->head);
		return;
	}
	h2_stream->head_received = true;
	if (!h2_stream->exchange.peer->is_tool)
		STAILQ_INSERT_TAIL(
			&get_connection_state(h2_stream)->accept_queue,
			h2_stream, accept_link);
}

static int on_frame_received(nghttp2_session *session,
			     const nghttp2_frame *frame, void *peer)
{
	struct http2_stream *h2_stream =
		find_stream(session, frame->hd.stream_id);

	if (!h2_stream)
		return 0;
	if (frame->hd.type == NGHTTP2_HEADERS && h2_stream->head_received)
		fields_finish(&h2_stream->trailers, true);
	else if (frame->hd.type == NGHTTP2_HEADERS)
		finish_head(h2_stream, ends_stream(frame));
	h2_stream->end_received |= ends_stream(frame);
	return 0;
}

static int on_data(nghttp2_session *session, uint8_t flags, int32_t id,
		   const uint8_t *data, size_t len, void *peer)
{
	struct http2_stream *h2_stream = find_stream(session, id);

	if (!h2_stream || h2_stream->exchange_closed)
		return nghttp2_session_consume(session, id, len);
	rg_buf_append(&h2_stream->body_in, RG_SPAN(data, len));
	return nghttp2_session_consume_connection(session, len);
}

static int on_frame_sent(nghttp2_session *session, const nghttp2_frame *frame,
			 void *peer)
{
	struct http2_stream *h2_stream =
		find_stream(session, frame->hd.stream_id);

	if (h2_stream)
		h2_stream->end_sent |= ends_stream(frame);
	return 0;
}

static int on_stream_close(nghttp2_session *session, int32_t id, uint32_t code,
			   void *arg)
{
	struct http2_stream *h2_stream = find_stream(session, id);
	struct peer *peer = arg;

	if (!h2_stream)
		return 0;
	h2_stream->closed = true;
	h2_stream->close_code = code;
	peer_schedule(peer);
	/*
	 * Free a stream that has no exchange any more. Queue a request that was
	 * reset before its head was complete, so that its refusal is recorded.
	 */
	if (h2_stream->exchange_closed)
		http2_stream_free(peer->state, h2_stream);
	else if (!peer->is_tool && !h2_stream->head_received)
		finish_head(h2_stream, true);
	return 0;
}

/*
 * Returns the length of the next DATA frame, whose bytes on_send_data() copies.
 * Submits the trailers after the last one.
 */
static ssize_t on_data_source_read(nghttp2_session *session, int32_t id,
				   uint8_t *unused, size_t capacity,
				   uint32_t *flags, nghttp2_data_source *source,
				   void *peer)
{
	struct http2_stream *h2_stream = source->ptr;
	const size_t len = h2_stream->body_out.len < capacity ?
				   h2_stream->body_out.len :
				   capacity;
	struct field_list trailers;

	/* A truncated response is reset after its buffered bytes are sent. */
	if (!h2_stream->body_out.len && !h2_stream->end_written)
		return h2_stream->exchange_closed ?
			       NGHTTP2_ERR_TEMPORAL_CALLBACK_FAILURE :
			       NGHTTP2_ERR_DEFERRED;
	*flags = NGHTTP2_DATA_FLAG_NO_COPY;
	if (len < h2_stream->body_out.len || !h2_stream->end_written)
		return (ssize_t)len;
	*flags |= NGHTTP2_DATA_FLAG_EOF;
	if (!h2_stream->trailers_out.head.header_count)
		return (ssize_t)len;
	*flags |= NGHTTP2_DATA_FLAG_NO_END_STREAM;
	field_list_init(&trailers, &h2_stream->trailers_out.head, false);
	return nghttp2_submit_trailer(session, id, trailers.items,
				      trailers.count) ?
		       NGHTTP2_ERR_TEMPORAL_CALLBACK_FAILURE :
		       (ssize_t)len;
}

static int on_send_data(nghttp2_session *session, nghttp2_frame *frame,
			const uint8_t *header, size_t len,
			nghttp2_data_source *source, void *arg)
{
	const struct peer *peer = arg;
	struct http2_stream *h2_stream = source->ptr;

	rg_buf_append(&peer->stream->out, RG_SPAN(header, FRAME_HEADER_SIZE));
	rg_buf_append(&peer->stream->out,
		      RG_SPAN(h2_stream->body_out.data, len));
	rg_buf_consume(&h2_stream->body_out, len);
	return 0;
}

static void check_nghttp2(int err)
{
	if (err)
		rg_die("cannot start HTTP/2: %s", nghttp2_strerror(err));
}

static nghttp2_session *create_session(struct peer *peer)
{
	nghttp2_session_callbacks *callbacks;
	nghttp2_session *session;
	nghttp2_option *options;

	check_nghttp2(nghttp2_session_callbacks_new(&callbacks));
	nghttp2_session_callbacks_set_on_begin_headers_callback(
		callbacks, on_begin_headers);
	nghttp2_session_callbacks_set_on_header_callback(callbacks, on_header);
	nghttp2_session_callbacks_set_on_frame_recv_callback(callbacks,
							     on_frame_received);
	nghttp2_session_callbacks_set_on_data_chunk_recv_callback(callbacks,
								  on_data);
	nghttp2_session_callbacks_set_on_frame_send_callback(callbacks,
							     on_frame_sent);
	nghttp2_session_callbacks_set_on_stream_close_callback(callbacks,
							       on_stream_close);
	nghttp2_session_callbacks_set_send_data_callback(callbacks,
							 on_send_data);

	check_nghttp2(nghttp2_option_new(&options));
	nghttp2_option_set_no_auto_window_update(options, 1);
	nghttp2_option_set_no_closed_streams(options, 1);
	nghttp2_option_set_max_send_header_block_length(options,
							4 * RG_HTTP_MAX_HEAD);
	/*
	 * HPACK's dynamic table would carry one user's headers over to the next
	 * user of a pooled connection.
	 */
	if (peer->is_tool)
		nghttp2_option_set_max_deflate_dynamic_table_size(options, 0);
	check_nghttp2(peer->is_tool ?
			      nghttp2_session_client_new2(&session, callbacks,
							  peer, options) :
			      nghttp2_session_server_new2(&session, callbacks,
							  peer, options));
	nghttp2_option_del(options);
	nghttp2_session_callbacks_del(callbacks);
	return session;
}

static void http2_start(struct peer *peer)
{
	const nghttp2_settings_entry settings[] = {
		{ NGHTTP2_SETTINGS_MAX_CONCURRENT_STREAMS, MAX_STREAMS },
		{ NGHTTP2_SETTINGS_INITIAL_WINDOW_SIZE,
		  peer->is_tool ? TOOL_WINDOW : APP_WINDOW },
		{ NGHTTP2_SETTINGS_ENABLE_PUSH, 0 },
	};
	struct http2 *state = rg_zalloc(sizeof(*state));

	TAILQ_INIT(&state->h2_streams);
	STAILQ_INIT(&state->accept_queue);
	state->session = create_session(peer);
	peer->state = state;
	/* Only a client sends ENABLE_PUSH, which is the last entry. */
	check_nghttp2(nghttp2_submit_settings(
		state->session, NGHTTP2_FLAG_NONE, settings,
		ARRAY_SIZE(settings) - !peer->is_tool));
	check_nghttp2(nghttp2_session_set_local_window_size(
		state->session, NGHTTP2_FLAG_NONE, 0, CONNECTION_WINDOW));
}

static void http2_stop(struct peer *peer)
{
	struct http2 *state = peer->state;

	nghttp2_session_del(state->session);
	while (!TAILQ_EMPTY(&state->h2_streams))
		http2_stream_free(state, TAILQ_FIRST(&state->h2_streams));
	free(state);
}

static bool has_session_ended(const struct peer *peer)
{
	const struct http2 *state = peer->state;

	return state->failure || peer->stream->eof;
}

static bool is_flooded(const struct http2 *state)
{
	return nghttp2_session_get_outbound_queue_size(state->session) >
	       MAX_QUEUED_FRAMES;
}

/*
 * Updates failure and is_closing after nghttp2 returned @result, and schedules
 * @peer if either changed.
 */
static void update_session_state(struct peer *peer, ssize_t result)
{
	struct http2 *state = peer->state;
	const bool was_closing = peer->is_closing, had_failed = state->failure;

	if (result < 0)
		state->failure = nghttp2_strerror((int)result);
	else if (!had_failed && !nghttp2_session_want_read(state->session) &&
		 !nghttp2_session_want_write(state->session))
		state->failure = "the session was ended";
	else if (is_flooded(state))
		state->failure =
			"the peer keeps sending frames without reading the replies";
	peer->is_closing |=
		has_session_ended(peer) ||
		(peer->is_tool &&
		 !nghttp2_session_check_request_allowed(state->session));
	if (peer->is_closing != was_closing || (state->failure && !had_failed))
		peer_schedule(peer);
}

static void http2_receive(struct peer *peer)
{
	struct rg_stream *stream = peer->stream;
	struct http2 *state = peer->state;
	ssize_t result = 0;

	while (!state->failure && result >= 0 && !is_flooded(state)) {
		state->paused = !STAILQ_EMPTY(&state->accept_queue) &&
				state->stream_count > MAX_STREAMS;
		if (state->paused ||
		    (!stream->in.len && !rg_stream_fill(stream)))
			break;
		result = nghttp2_session_mem_recv(
			state->session, stream->in.data, stream->in.len);
		rg_buf_consume(&stream->in, stream->in.len);
	}
	update_session_state(peer, result);
}

static bool http2_transmit(struct peer *peer)
{
	const struct http2 *state = peer->state;
	struct rg_buf *out = &peer->stream->out;
	const uint8_t *data;
	ssize_t len = 0;

	while (!state->failure && out->len < RG_STREAM_HIGH_WATER &&
	       (len = nghttp2_session_mem_send(state->session, &data)) > 0)
		rg_buf_append(out, RG_SPAN(data, len));
	update_session_state(peer, len);
	return out->len >= RG_STREAM_HIGH_WATER;
}

static bool http2_prepare_for_pool(struct peer *peer)
{
	const struct http2 *state = peer->state;

	return !state->stream_count && !state->has_reset_stream &&
	       !nghttp2_session_want_write(state->session);
}

static int get_stream_error(const struct http2_stream *h2_stream)
{
	const struct peer *peer = h2_stream->exchange.peer;

	if (peer->is_tool && h2_stream->close_code == NGHTTP2_REFUSED_STREAM)
		return rg_set_error(
			-EAGAIN,
			"the tool refused the HTTP/2 stream without processing it");
	if (h2_stream->closed)
		return rg_set_error(
			-ECONNRESET, "the HTTP/2 stream was reset: %s",
			nghttp2_http2_strerror(h2_stream->close_code));
	if (get_connection_state(h2_stream)->failure)
		return rg_set_error(-EPROTO, "HTTP/2 failed: %s",
				    get_connection_state(h2_stream)->failure);
	return peer_get_error(peer);
}

static bool is_grpc(const struct rg_head *head)
{
	const struct rg_span type = rg_head_find_header(head, "content-type");

	return type.len >= strlen(GRPC_TYPE) &&
	       !memcmp(type.data, GRPC_TYPE, strlen(GRPC_TYPE));
}

static struct exchange *http2_accept(struct peer *peer,
				     const struct rg_head **head, int *error)
{
	struct http2 *state = peer->state;
	struct http2_stream *h2_stream = STAILQ_FIRST(&state->accept_queue);

	if (!h2_stream) {
		if (state->paused)
			peer_schedule(peer);
		state->paused = false;
		return NULL;
	}
	STAILQ_REMOVE_HEAD(&state->accept_queue, accept_link);
	h2_stream->head_read = true;
	h2_stream->exchange.is_grpc = is_grpc(&h2_stream->head.head);
	*head = &h2_stream->head.head;
	*error = h2_stream->closed && !h2_stream->end_received ?
			 get_stream_error(h2_stream) :
			 fields_check(&h2_stream->head, false);
	return exchange_begin(&h2_stream->exchange);
}

static struct exchange *http2_open(struct peer *peer)
{
	const struct http2 *state = peer->state;
	const uint32_t limit = nghttp2_session_get_remote_settings(
		state->session, NGHTTP2_SETTINGS_MAX_CONCURRENT_STREAMS);

	if (peer->is_closing || peer->stream->hangup ||
	    state->stream_count >= limit || state->stream_count >= MAX_STREAMS)
		return NULL;
	return exchange_begin(&http2_stream_new(peer)->exchange);
}

static void send_continue(struct http2_stream *h2_stream)
{
	const struct rg_head interim = { .status = 100,
					 .length = RG_LENGTH_NO_BODY };
	struct field_list list;

	h2_stream->head.expects_continue = false;
	field_list_init(&list, &interim, false);
	nghttp2_submit_headers(get_connection_state(h2_stream)->session,
			       NGHTTP2_FLAG_NONE, h2_stream->id, NULL,
			       list.items, list.count, NULL);
}

static int http2_read(struct exchange *exchange, struct rg_message_part *part)
{
	struct http2_stream *h2_stream = (struct http2_stream *)exchange;
	nghttp2_session *session = get_connection_state(h2_stream)->session;
	const size_t len = h2_stream->body_in.len < RG_STREAM_HIGH_WATER ?
				   h2_stream->body_in.len :
				   RG_STREAM_HIGH_WATER;

	*part = (struct rg_message_part){ .head = &h2_stream->head.head };
	if (h2_stream->head_received && !h2_stream->head_read) {
		h2_stream->head_read = true;
		part->kind = RG_MESSAGE_PART_HEAD;
		return fields_check(&h2_stream->head, false);
	}
	if (len) {
		part->kind = RG_MESSAGE_PART_BODY;
		part->bytes = RG_SPAN(h2_stream->body_in.data, len);
		rg_buf_consume(&h2_stream->body_in, len);
		nghttp2_session_consume_stream(session, h2_stream->id, len);
		peer_schedule(exchange->peer);
		return 0;
	}
	if (h2_stream->end_received) {
		part->kind = RG_MESSAGE_PART_END;
		part->head = &h2_stream->trailers.head;
		return fields_check(&h2_stream->trailers, true);
	}
	if (h2_stream->closed || has_session_ended(exchange->peer))
		return get_stream_error(h2_stream);
	if (h2_stream->head.expects_continue && !exchange->peer->is_tool &&
	    !h2_stream->head_written)
		send_continue(h2_stream);
	return 0;
}

static int write_head(struct http2_stream *h2_stream,
		      const struct rg_head *head)
{
	const struct peer *peer = h2_stream->exchange.peer;
	const nghttp2_data_provider body = {
		.source.ptr = h2_stream, .read_callback = on_data_source_read
	};
	nghttp2_session *session = get_connection_state(h2_stream)->session;
	const bool is_head_request =
		rg_span_equal_str(h2_stream->head.head.method, "HEAD");
	struct field_list list;
	int result;

	h2_stream->has_no_body =
		head->length == RG_LENGTH_NO_BODY || !head->length ||
		!rg_response_has_body(is_head_request, head->status);
	field_list_init(&list, head, peer->stream->tls);
	if (peer->is_tool)
		result = nghttp2_submit_request(
			session, NULL, list.items, list.count,
			h2_stream->has_no_body ? NULL : &body, h2_stream);
	else
		result = nghttp2_submit_response(
			session, h2_stream->id, list.items, list.count,
			h2_stream->has_no_body ? NULL : &body);
	if (result < 0)
		return rg_set_error(-EPROTO, "HTTP/2 failed: %s",
				    nghttp2_strerror(result));
	if (peer->is_tool)
		h2_stream->id = result;
	h2_stream->head_written = true;
	return 0;
}

static int http2_write(struct exchange *exchange,
		       const struct rg_message_part *part)
{
	struct http2_stream *h2_stream = (struct http2_stream *)exchange;
	const struct rg_head *head = part->head;

	h2_stream->end_written = part->kind == RG_MESSAGE_PART_END;
	if (h2_stream->closed || h2_stream->has_no_body)
		return 0;
	if (part->kind == RG_MESSAGE_PART_HEAD)
		return write_head(h2_stream, head);
	if (part->kind == RG_MESSAGE_PART_BODY) {
		rg_buf_append(&h2_stream->body_out, part->bytes);
	} else if (head->header_count) {
		fields_copy(&h2_stream->trailers_out, head);
	}
	nghttp2_session_resume_data(get_connection_state(h2_stream)->session,
				    h2_stream->id);
	return 0;
}

/* An unsent END_STREAM counts as one byte, so that 0 means fully flushed. */
static size_t http2_get_unsent_size(const struct exchange *exchange)
{
	const struct http2_stream *h2_stream =
		(const struct http2_stream *)exchange;

	return h2_stream->body_out.len +
	       (h2_stream->end_written && !h2_stream->end_sent) +
	       exchange->peer->stream->out.len;
}

static int http2_get_write_error(const struct exchange *exchange)
{
	const struct http2_stream *h2_stream =
		(const struct http2_stream *)exchange;
	const struct peer *peer = exchange->peer;

	if (h2_stream->closed ?
		    !h2_stream->end_sent || !h2_stream->end_received :
		    has_session_ended(peer) || peer->stream->error)
		return get_stream_error(h2_stream);
	return 0;
}

/*
 * Resets an open stream, unless it carries a response to the app. In that case
 * the app still gets what was written, and the rest of its request is
 * discarded.
 */
static void http2_close(struct exchange *exchange)
{
	struct http2_stream *h2_stream = (struct http2_stream *)exchange;
	struct http2 *state = get_connection_state(h2_stream);

	h2_stream->exchange_closed = true;
	if (h2_stream->closed || !h2_stream->id) {
		http2_stream_free(state, h2_stream);
	} else if (exchange->peer->is_tool || !h2_stream->head_written) {
		state->has_reset_stream = true;
		nghttp2_submit_rst_stream(state->session, NGHTTP2_FLAG_NONE,
					  h2_stream->id, NGHTTP2_CANCEL);
	} else {
		nghttp2_session_consume_stream(state->session, h2_stream->id,
					       h2_stream->body_in.len);
		nghttp2_session_resume_data(state->session, h2_stream->id);
		/* The app may keep the stream open, so free its request now. */
		fields_free(&h2_stream->head);
		fields_free(&h2_stream->trailers);
		rg_buf_free(&h2_stream->body_in);
	}
}

const struct protocol http2 = {
	.name = "h2",
	.start = http2_start,
	.stop = http2_stop,
	.receive = http2_receive,
	.transmit = http2_transmit,
	.prepare_for_pool = http2_prepare_for_pool,
	.accept = http2_accept,
	.open = http2_open,
	.read = http2_read,
	.write = http2_write,
	.get_unsent_size = http2_get_unsent_size,
	.get_write_error = http2_get_write_error,
	.close = http2_close,
};

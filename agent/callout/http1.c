// SPDX-License-Identifier: Apache-2.0
/* struct protocol for HTTP/1.1, which has one exchange at a time. */
#include <stdlib.h>

#include "peer.h"

struct http1 {
	struct exchange exchange;
	struct rg_http *http;
	bool reading; /* the incoming message is incomplete */
	bool writing; /* the outgoing message is incomplete */
	bool websocket;
};

static void http1_start(struct peer *peer)
{
	struct http1 *state = rg_zalloc(sizeof(*state));
	struct rg_buf *out = &peer->stream->out;

	state->exchange.peer = peer;
	state->http = peer->is_tool ? rg_http_new_client(out) :
				      rg_http_new_server(out);
	rg_http_allow_websocket(state->http);
	/*
	 * Every head was checked when it was parsed, and again if a credential
	 * was added.
	 */
	rg_http_disable_head_checks(state->http);
	peer->state = state;
}

static void http1_stop(struct peer *peer)
{
	struct http1 *state = peer->state;

	rg_http_free(state->http);
	free(state);
}

/* Replaces the parser, whose buffers hold the last exchange's headers. */
static bool http1_prepare_for_pool(struct peer *peer)
{
	http1_stop(peer);
	http1_start(peer);
	return true;
}

/*
 * Many WebSocket peers send a close frame but no TLS close_notify, so that does
 * not count as truncation.
 */
static bool was_truncated(const struct http1 *state,
			  const struct rg_stream *stream)
{
	return rg_stream_was_truncated(stream) &&
	       !(state->websocket && stream->error == -ECONNRESET);
}

static int http1_read(struct exchange *exchange, struct rg_message_part *part)
{
	struct http1 *state = exchange->peer->state;
	struct rg_stream *stream = exchange->peer->stream;
	int err;

	do {
		err = rg_http_read(state->http, &stream->in,
				   stream->eof && !was_truncated(state, stream),
				   part);
		if (err || part->kind != RG_MESSAGE_PART_NONE)
			break;
		if (was_truncated(state, stream))
			return peer_get_error(exchange->peer);
	} while (rg_stream_fill(stream));

	if (part->kind == RG_MESSAGE_PART_HEAD) {
		state->websocket = part->head->length == RG_LENGTH_WEBSOCKET;
	} else if (part->kind == RG_MESSAGE_PART_END) {
		part->head = rg_http_get_trailers(state->http);
		state->reading = false;
	}
	return err;
}

static int http1_write(struct exchange *exchange,
		       const struct rg_message_part *part)
{
	struct http1 *state = exchange->peer->state;
	int err;

	if (part->kind != RG_MESSAGE_PART_END)
		return rg_http_write(state->http, part);
	err = rg_http_write_trailers(state->http, part->head);
	state->writing = err;
	return err;
}

static struct exchange *begin_exchange(struct peer *peer)
{
	struct http1 *state = peer->state;

	state->reading = true;
	state->writing = true;
	return exchange_begin(&state->exchange);
}

static bool can_begin_exchange(const struct peer *peer)
{
	return !peer->is_closing && LIST_EMPTY(&peer->exchanges);
}

/* Discards the rest of an answered request. Returns true at its end. */
static bool discard_request_body(struct peer *peer)
{
	struct http1 *state = peer->state;
	struct rg_message_part part;

	while (state->reading) {
		if (http1_read(&state->exchange, &part))
			peer->is_closing = true;
		if (peer->is_closing || part.kind == RG_MESSAGE_PART_NONE)
			return false;
	}
	return true;
}

static struct exchange *http1_accept(struct peer *peer,
				     const struct rg_head **head, int *error)
{
	struct http1 *state = peer->state;
	struct rg_stream *stream = peer->stream;
	struct rg_message_part part;

	if (!can_begin_exchange(peer) || !discard_request_body(peer) ||
	    !rg_stream_has_capacity(stream))
		return NULL;
	*error = http1_read(&state->exchange, &part);
	if (part.kind == RG_MESSAGE_PART_NONE &&
	    (!*error || was_truncated(state, stream))) {
		peer->is_closing = stream->eof;
		return NULL;
	}
	*head = part.head;
	return begin_exchange(peer);
}

static struct exchange *http1_open(struct peer *peer)
{
	return can_begin_exchange(peer) && !peer->stream->hangup ?
		       begin_exchange(peer) :
		       NULL;
}

/*
 * While no message is being read, watches for EOF. Unsolicited input from a
 * tool makes its connection unusable.
 */
static void http1_receive(struct peer *peer)
{
	const struct http1 *state = peer->state;
	struct rg_stream *stream = peer->stream;

	if (state->reading)
		return;
	if (!stream->in.len)
		rg_stream_fill(stream);
	if (peer->is_tool && (stream->in.len || stream->hangup))
		peer->is_closing = true;
}

static size_t http1_get_unsent_size(const struct exchange *exchange)
{
	return exchange->peer->stream->out.len;
}

static int http1_get_write_error(const struct exchange *exchange)
{
	const struct peer *peer = exchange->peer;

	return peer->stream->error ? peer_get_error(peer) : 0;
}

/*
 * HTTP/1.1 cannot abort one message, so an incomplete one closes the
 * connection. It is reset if a tool is still responding, or if the app would
 * mistake EOF for the end of its response.
 */
static void http1_close(struct exchange *exchange)
{
	struct peer *peer = exchange->peer;
	const struct http1 *state = peer->state;
	const struct rg_stream *stream = peer->stream;

	peer->needs_reset = !state->websocket &&
			    (peer->is_tool ?
				     state->reading :
				     rg_http_ends_by_closing(state->http));
	if (state->writing || !rg_http_keeps_alive(state->http))
		peer->is_closing = true;
	if (peer->is_tool &&
	    (state->reading || stream->in.len || stream->out.len))
		peer->is_closing = true;
}

const struct protocol http1 = {
	.name = "http/1.1",
	.start = http1_start,
	.stop = http1_stop,
	.receive = http1_receive,
	.prepare_for_pool = http1_prepare_for_pool,
	.accept = http1_accept,
	.open = http1_open,
	.read = http1_read,
	.write = http1_write,
	.get_unsent_size = http1_get_unsent_size,
	.get_write_error = http1_get_write_error,
	.close = http1_close,
};

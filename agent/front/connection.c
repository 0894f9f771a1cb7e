// SPDX-License-Identifier: Apache-2.0
/* One socket of front: its HTTP exchange, its frame buffers and its timer. */
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>

#include "activity.h"
#include "bypass.h"
#include "common/process.h"
#include "connection.h"
#include "eviction.h"
#include "request.h"
#include "router.h"

/* For a peer to close after an unencrypted response. */
#define LINGER_TIMEOUT_SECONDS 5

void connection_set_timeout(struct connection *connection, unsigned int seconds)
{
	if (seconds)
		evtimer_add(connection->timer,
			    &(struct timeval){ .tv_sec = seconds });
	else
		evtimer_del(connection->timer);
}

void connection_wake(struct connection *connection)
{
	rg_stream_wake(&connection->stream);
}

/* Writes all frames of one loop iteration as one HTTP chunk. */
static void write_frames_chunk(struct connection *connection)
{
	const struct rg_message_part chunk = {
		.kind = RG_MESSAGE_PART_BODY,
		.bytes = rg_buf_to_span(&connection->output_frames),
	};

	if (!chunk.bytes.len)
		return;
	rg_http_write(connection->http, &chunk);
	connection->output_frames.len = 0;
}

static void flush_stream(struct connection *connection)
{
	const struct request *request = connection->request;
	const size_t unsent_size = connection->stream.out.len;

	rg_stream_flush(&connection->stream);
	/* A peer that still reads the end of its response gets more time. */
	if (connection->stream.out.len < unsent_size &&
	    (connection->state == CONNECTION_FLUSHING ||
	     (request && request->response_ended)))
		connection_set_timeout(connection, PEER_TIMEOUT_SECONDS);
}

void connection_flush(struct connection *connection)
{
	write_frames_chunk(connection);
	flush_stream(connection);
}

bool connection_has_capacity(struct connection *connection)
{
	if (connection->output_frames.len >= RG_STREAM_HIGH_WATER)
		write_frames_chunk(connection);
	return rg_stream_has_capacity(&connection->stream);
}

static void start_flushing(struct connection *connection)
{
	const struct request *request = connection->request;

	connection->state = CONNECTION_FLUSHING;
	/* An admitted request stays counted until its output is sent. */
	if (connection->http &&
	    (!request || request->admission.state == ADMISSION_NONE))
		eviction_track(connection, EVICTION_UNADMITTED);
	connection_set_timeout(connection, PEER_TIMEOUT_SECONDS);
	connection_wake(connection);
}

void connection_respond(struct connection *connection, const char *content_type,
			struct rg_span body)
{
	rg_http_respond(connection->http, 200, content_type, body);
	start_flushing(connection);
}

void connection_refuse(struct connection *connection, enum refusal refusal)
{
	const unsigned int status = refusal_record(refusal);

	write_frames_chunk(connection);
	rg_http_refuse(connection->http, status, "%s", rg_get_error());
	start_flushing(connection);
}

void connection_begin_frames(struct connection *connection)
{
	const struct rg_header content_type = {
		rg_span_from_str("content-type"),
		rg_span_from_str(RG_CHANNEL_TYPE)
	};
	const struct rg_head head = {
		.status = 200,
		.headers = &content_type,
		.header_count = 1,
		.length = RG_LENGTH_STREAMED,
	};

	rg_http_write(connection->http,
		      &(struct rg_message_part){ .kind = RG_MESSAGE_PART_HEAD,
						 .head = &head });
	connection->has_framed_response = true;
}

void connection_end_response(struct connection *connection)
{
	static const struct rg_message_part end = {
		.kind = RG_MESSAGE_PART_END
	};

	if (connection->http) {
		write_frames_chunk(connection);
		rg_http_write(connection->http, &end);
	}
	start_flushing(connection);
}

/* Returns 1 with @part set, 0 if more input is needed, or a negative errno. */
static int read_http_part(struct connection *connection,
			  struct rg_message_part *part)
{
	struct rg_stream *stream = &connection->stream;
	int ret;

	do {
		ret = rg_http_read(connection->http, &stream->in, stream->eof,
				   part);
	} while (!ret && part->kind == RG_MESSAGE_PART_NONE &&
		 rg_stream_fill(stream));
	return ret ?: part->kind != RG_MESSAGE_PART_NONE;
}

/*
 * Returns 1 if input_frames grew or the body just ended, 0 if there is nothing
 * to read, or a negative errno.
 */
static int read_body(struct connection *connection)
{
	struct rg_message_part part;
	const int ret =
		connection->body_ended ? 0 : read_http_part(connection, &part);

	if (ret > 0 && part.kind == RG_MESSAGE_PART_BODY)
		rg_buf_append(&connection->input_frames, part.bytes);
	else if (ret > 0)
		connection->body_ended = true;
	return ret;
}

void connection_discard_body(struct connection *connection)
{
	while (read_body(connection) > 0)
		connection->input_frames.len = 0;
}

int connection_read_part(struct connection *connection,
			 struct rg_channel *channel, size_t max_frame_size,
			 struct rg_message_part *part)
{
	struct rg_buf *frames = &connection->input_frames;
	struct rg_span unused;
	int ret;

	do {
		ret = rg_channel_read(channel, frames, part);
		if (ret || part->kind != RG_MESSAGE_PART_NONE) {
			connection->message_ended |= part->kind ==
						     RG_MESSAGE_PART_END;
			return ret;
		}
		/* An incomplete frame remains: check its declared size. */
		ret = rg_frame_peek(rg_buf_to_span(frames), max_frame_size,
				    &unused);
		ret = ret ?: read_body(connection);
	} while (ret > 0);
	if (!ret && connection->body_ended && !connection->message_ended)
		return rg_set_error(-EBADMSG,
				    "request body ended before the END frame");
	return ret;
}

static void handle_head(struct connection *connection)
{
	struct rg_message_part part;
	const int ret = read_http_part(connection, &part);

	if (ret == -EMSGSIZE)
		connection_refuse(connection, REFUSAL_HEAD_TOO_LARGE);
	else if (ret < 0)
		connection_refuse(connection, REFUSAL_MALFORMED);
	else if (ret && router_handle_head(connection, part.head))
		connection->state = CONNECTION_READING_FIRST_FRAME;
}

/* Returns 1 with @frame set, 0 if more input is needed, or a negative errno. */
static int pop_first_frame(struct connection *connection, struct rg_span *frame)
{
	int ret;

	while (!(ret = rg_frame_pop(&connection->input_frames, frame))) {
		if (connection->input_frames.len > RG_HELLO_MAX)
			return rg_set_error(-EMSGSIZE,
					    "frame is larger than %d bytes",
					    RG_HELLO_MAX);
		if (connection->body_ended)
			return rg_set_error(
				-EBADMSG, "request body ended after %zu bytes",
				connection->input_frames.len);
		ret = read_body(connection);
		if (ret <= 0)
			return ret;
	}
	return ret;
}

static void handle_first_frame(struct connection *connection)
{
	struct rg_span frame;
	int ret = pop_first_frame(connection, &frame);

	if (ret > 0) {
		connection->state = CONNECTION_ACTIVE;
		eviction_handle_first_frame(connection);
		ret = connection->type == CONNECTION_TYPE_BYPASS ?
			      bypass_stream_accept(connection, frame) :
			      request_accept(connection, frame);
	}
	if (ret < 0) {
		rg_prefix_error(ret, "the request's first frame");
		connection_refuse(connection, REFUSAL_MALFORMED);
	}
}

/*
 * The peer chose the sizes of these buffers, and can keep the connection open
 * after the response. They are freed here, not where the response ends, because
 * a caller there may still hold a part that points into them.
 */
static void free_frame_buffers(struct connection *connection)
{
	if (connection->request)
		request_free_channel(connection->request);
	bypass_stream_free(connection->bypass_stream);
	connection->bypass_stream = NULL;
	rg_buf_free(&connection->input_frames);
	rg_buf_free(&connection->output_frames);
}

/*
 * close() with unread input resets the connection, and the peer can then lose
 * the response. So shut down the output, and discard input until the peer
 * closes.
 */
static void start_lingering(struct connection *connection)
{
	connection->state = CONNECTION_LINGERING;
	shutdown(connection->stream.fd, SHUT_WR);
	connection_set_timeout(connection, connection->has_framed_response ?
						   PEER_TIMEOUT_SECONDS :
						   LINGER_TIMEOUT_SECONDS);
	rg_buf_free(&connection->stream.out);
	if (connection->request)
		admission_release(connection->request);
	if (connection->http)
		eviction_track(connection, EVICTION_UNADMITTED);
}

/*
 * Until the app listens, nothing reads the request, and libevent reports a
 * reset as plain readability. A write of no bytes returns the socket's error.
 */
static bool was_reset_while_waiting(const struct connection *connection)
{
	return connection->request &&
	       request_is_waiting_for_app(connection->request) &&
	       send(connection->stream.fd, "", 0, MSG_NOSIGNAL) < 0 &&
	       errno != EAGAIN;
}

static bool is_disconnected(const struct connection *connection)
{
	const struct rg_stream *stream = &connection->stream;

	switch (connection->state) {
	case CONNECTION_ACTIVE:
		return stream->hangup || was_reset_while_waiting(connection);
	case CONNECTION_FLUSHING:
		return stream->error;
	default:
		return stream->eof;
	}
}

void connection_advance(struct connection *connection)
{
	flush_stream(connection);
	if (connection->state == CONNECTION_READING_HEAD)
		handle_head(connection);
	if (connection->state == CONNECTION_READING_FIRST_FRAME)
		handle_first_frame(connection);
	/* No more input is expected, but only a read detects a reset. */
	if (connection->body_ended && connection->stream.in.len < RG_HELLO_MAX)
		rg_stream_fill(&connection->stream);

	if (connection->request)
		request_advance(connection->request);
	connection_flush(connection);
	bypass_advance_partner(connection);

	if (connection->state >= CONNECTION_FLUSHING)
		free_frame_buffers(connection);
	if (connection->state == CONNECTION_FLUSHING &&
	    !connection->stream.out.len)
		start_lingering(connection);
	if (connection->state == CONNECTION_LINGERING)
		rg_stream_discard(&connection->stream);
	if (is_disconnected(connection))
		connection_free(connection);
}

static void on_stream_event(void *connection)
{
	connection_advance(connection);
}

static void on_timeout(evutil_socket_t fd, short events, void *user_data)
{
	struct connection *connection = user_data;
	const bool is_active = connection->state == CONNECTION_ACTIVE;

	if (is_active && connection->bypass_stream)
		bypass_stream_handle_timeout(connection->bypass_stream);
	else if (!is_active || !request_handle_timeout(connection->request))
		connection_free(connection);
}

static struct connection *create_connection(int fd, enum connection_type type)
{
	struct connection *connection = rg_zalloc(sizeof(*connection));

	connection->type = type;
	rg_stream_open(&connection->stream, current_process.base, fd,
		       on_stream_event, connection);
	connection->timer = process_new_event(on_timeout, connection);
	activity.connection_count++;
	return connection;
}

struct connection *connection_new_http(int fd, enum connection_type type)
{
	struct connection *connection;

	eviction_free_slot(EVICTION_UNADMITTED);
	connection = create_connection(fd, type);
	eviction_track(connection, EVICTION_UNADMITTED);
	connection->http = rg_http_new_server(&connection->stream.out);
	connection_set_timeout(connection, PEER_TIMEOUT_SECONDS);
	return connection;
}

struct connection *connection_new_local(int fd)
{
	struct connection *connection =
		create_connection(fd, CONNECTION_TYPE_LOCAL);

	connection->state = CONNECTION_ACTIVE;
	return connection;
}

void connection_free(struct connection *connection)
{
	eviction_untrack(connection);
	request_free(connection->request);
	bypass_stream_free(connection->bypass_stream);
	rg_http_free(connection->http);
	rg_buf_free(&connection->input_frames);
	rg_buf_free(&connection->output_frames);
	rg_stream_close(&connection->stream);
	event_free(connection->timer);
	activity.connection_count--;
	explicit_bzero(connection, sizeof(*connection));
	free(connection);
}

/* SPDX-License-Identifier: Apache-2.0 */
/*
 * One socket of front: its HTTP exchange, its frame buffers and its timer.
 *
 * A connection carries one HTTP request. If the body starts with a hello, the
 * connection owns a struct request; if it starts with a route, it owns a struct
 * bypass_stream. Both are freed with the connection.
 *
 * Only three things free a connection: connection_advance(), its timer, and
 * eviction. The other functions here only change its state and append to its
 * buffers, so a caller can go on using the connection after refusing it. Code
 * that changes a connection from another callback calls connection_wake(), and
 * the event loop then runs connection_advance().
 */
#ifndef AGENT_FRONT_CONNECTION_H
#define AGENT_FRONT_CONNECTION_H

#include <sys/queue.h>

#include "lib/net/stream.h"
#include "lib/protocol/channel.h"

#include "refusal.h"

/* For a peer to send its head and first frame, or to read more output. */
#define PEER_TIMEOUT_SECONDS 60

struct bypass_stream;
struct eviction_list;
struct request;

enum connection_type {
	CONNECTION_TYPE_UNKNOWN, /* not routed yet, or a GET */
	CONNECTION_TYPE_REQUEST, /* RG_PATH_REQUEST */
	CONNECTION_TYPE_NACK, /* RG_PATH_NACK: another candidate was chosen */
	CONNECTION_TYPE_ADMIN_COMMAND, /* RG_PATH_ADMIN_COMMAND */
	CONNECTION_TYPE_BYPASS, /* RG_PATH_BYPASS */
	CONNECTION_TYPE_METRICS, /* accepted on the metrics port */
	CONNECTION_TYPE_LOCAL, /* from "relgatectl run"; no HTTP */
};

/* The state only increases, and may skip values. */
enum connection_state {
	CONNECTION_READING_HEAD,
	CONNECTION_READING_FIRST_FRAME,
	CONNECTION_ACTIVE, /* driven by its request or its bypass stream */
	CONNECTION_FLUSHING, /* the response is complete, but not all sent */
	CONNECTION_LINGERING, /* discards input until the peer closes */
};

struct connection {
	enum connection_type type;
	enum connection_state state;
	struct rg_stream stream;
	struct event *timer;
	struct rg_http *http; /* NULL for CONNECTION_TYPE_LOCAL */

	struct rg_buf input_frames; /* the HTTP body so far, still encrypted */
	struct rg_buf output_frames; /* encrypted, not yet in an HTTP chunk */
	bool body_ended; /* the HTTP body is complete */
	bool message_ended; /* the END part has been decrypted */
	bool has_framed_response; /* see connection_begin_frames() */

	struct eviction_list *eviction_list; /* NULL if it cannot be evicted */
	TAILQ_ENTRY(connection) eviction_entry;

	/* At most one of these is set. */
	struct request *request;
	struct bypass_stream *bypass_stream;
};

/**
 * connection_new_http() - start reading an HTTP request from a socket
 * @fd: a non-blocking socket, which the connection now owns
 * @type: CONNECTION_TYPE_METRICS or CONNECTION_TYPE_UNKNOWN
 *
 * May evict older connections.
 *
 * Return: the connection, which the event loop frees.
 */
struct connection *connection_new_http(int fd, enum connection_type type);

/**
 * connection_new_local() - create the connection of a "relgatectl run"
 * @fd: the socket from which relgatectl reads the REL; the connection owns it
 *
 * Return: an active connection, which the event loop frees.
 */
struct connection *connection_new_local(int fd);

/**
 * connection_free() - close a connection, and free its request or bypass stream
 * @connection: a connection that no caller on the stack is using
 */
void connection_free(struct connection *connection);

/**
 * connection_advance() - do all the work that is possible without blocking
 * @connection: the connection, which may be freed
 *
 * Only an event loop callback may call this, as its last action.
 */
void connection_advance(struct connection *connection);

/**
 * connection_wake() - have the event loop call connection_advance() soon
 * @connection: the connection
 */
void connection_wake(struct connection *connection);

/**
 * connection_set_timeout() - restart or stop the connection's timer
 * @connection: the connection
 * @seconds: the timeout, or 0 for none
 *
 * A timeout frees the connection, unless its request or bypass stream handles
 * it.
 */
void connection_set_timeout(struct connection *connection,
			    unsigned int seconds);

/**
 * connection_respond() - send a complete, unencrypted 200 response
 * @connection: an HTTP connection
 * @content_type: the type of @body
 * @body: the body, which is copied
 */
void connection_respond(struct connection *connection, const char *content_type,
			struct rg_span body);

/**
 * connection_refuse() - send an unencrypted error response
 * @connection: an HTTP connection; if it has a request, use request_refuse()
 * @refusal: selects the status and the code; the text is rg_get_error()
 */
void connection_refuse(struct connection *connection, enum refusal refusal);

/**
 * connection_begin_frames() - send the head of a response that carries frames
 * @connection: an HTTP connection
 *
 * The body is whatever the caller then appends to @connection->output_frames.
 */
void connection_begin_frames(struct connection *connection);

/**
 * connection_end_response() - end the response, and close once it is sent
 * @connection: a local connection, or one after connection_begin_frames()
 */
void connection_end_response(struct connection *connection);

/**
 * connection_flush() - write the pending frames and output, without blocking
 * @connection: the connection
 */
void connection_flush(struct connection *connection);

/**
 * connection_has_capacity() - check for back-pressure from the peer
 * @connection: the connection
 *
 * Return: true if the caller may produce more output. After false, the
 * connection is advanced when the socket becomes writable.
 */
bool connection_has_capacity(struct connection *connection);

/**
 * connection_read_part() - decrypt the next part of the peer's message
 * @connection: an active HTTP connection
 * @channel: the channel that decrypts the frames
 * @max_frame_size: the largest frame to buffer, in bytes
 * @part: receives the part, or RG_MESSAGE_PART_NONE if more input is needed;
 *        body bytes are valid until the next call
 *
 * Return: 0; -EBADMSG if the HTTP body ends before the END part; or the error
 * of rg_http_read(), rg_frame_peek() or rg_channel_read().
 */
int connection_read_part(struct connection *connection,
			 struct rg_channel *channel, size_t max_frame_size,
			 struct rg_message_part *part);

/**
 * connection_discard_body() - read and drop the available HTTP body
 * @connection: an active HTTP connection
 */
void connection_discard_body(struct connection *connection);

#endif

/* SPDX-License-Identifier: Apache-2.0 */
/*
 * A worker's part in a bypass, where a body travels between the gateway and the
 * worker without passing through the proxy.
 *
 * Two connections arrive, in either order. The proxy's request, the call, owns
 * the sandbox and the REL. The gateway's connection, the stream, carries only
 * the bodies, under keys from the call's wrap. They are joined by their ticket,
 * and only then is the request routed to its app.
 *
 * Each half is owned by its own connection, and either can be freed first, so
 * each clears the other's pointer to it. If the call's response ends, the
 * stream's ends too. If the stream is freed first, the call is aborted.
 */
#ifndef AGENT_FRONT_BYPASS_H
#define AGENT_FRONT_BYPASS_H

#include "lib/http/http.h"

struct bypass_call;
struct bypass_stream;
struct connection;
struct request;

/**
 * bypass_call_start() - join a request to its stream, or wait for the stream
 * @request: a request whose wrap asks for a bypass; it owns the new call
 * @service_name: the service to start after the join; it is copied
 */
void bypass_call_start(struct request *request, const char *service_name);

/**
 * bypass_call_handle_timeout() - abort a request whose stream did not arrive
 * @call: a call that waits to be joined
 */
void bypass_call_handle_timeout(struct bypass_call *call);

/**
 * bypass_call_end_stream() - detach the stream, and end its HTTP response
 * @call: a call, or NULL; nothing happens unless it is joined
 */
void bypass_call_end_stream(struct bypass_call *call);

/**
 * bypass_call_free() - end the stream if there is one, and free the call
 * @call: a call, or NULL
 */
void bypass_call_free(struct bypass_call *call);

/**
 * bypass_stream_accept() - join a connection to its call, or wait for the call
 * @connection: an active connection, which owns the new stream
 * @route_frame: the connection's first frame
 *
 * Return: 0, or the error of rg_route_decode().
 */
int bypass_stream_accept(struct connection *connection,
			 struct rg_span route_frame);

/**
 * bypass_stream_handle_timeout() - refuse a stream whose call did not arrive
 * @stream: a stream that waits to be joined
 */
void bypass_stream_handle_timeout(struct bypass_stream *stream);

/**
 * bypass_stream_free() - free a stream, and abort its call if it is joined
 * @stream: a stream, or NULL
 */
void bypass_stream_free(struct bypass_stream *stream);

/**
 * bypass_get_connection() - get the connection of a request's stream
 * @request: any request
 *
 * Return: the gateway's connection, or NULL if @request is not joined to one.
 */
struct connection *bypass_get_connection(const struct request *request);

/**
 * bypass_advance_partner() - let the other half of a bypass make progress
 * @connection: any connection; nothing happens unless it is joined
 *
 * The call does all of the stream's reading and writing. So a call flushes its
 * stream, and a stream wakes its call.
 */
void bypass_advance_partner(struct connection *connection);

/**
 * bypass_read_part() - get the next part of a request whose body bypasses
 * @request: a joined request with RG_BYPASS_REQUEST
 * @part: as for connection_read_part()
 *
 * The head is the proxy's, with the length from the stream's head. The body is
 * the stream's.
 *
 * Return: 0, -EPROTO if the proxy sent a body, or the error of
 * connection_read_part().
 */
int bypass_read_part(struct request *request, struct rg_message_part *part);

/**
 * bypass_divert_part() - send a response part to the stream, if it bypasses
 * @request: a request that has a call
 * @part: the part
 *
 * With RG_BYPASS_RESPONSE, the proxy gets the REL and learns that the response
 * ended or was aborted, but gets neither its head nor its body.
 *
 * Return: true if the proxy must not get @part.
 */
bool bypass_divert_part(struct request *request,
			const struct rg_message_part *part);

#endif

/* SPDX-License-Identifier: Apache-2.0 */
/*
 * Relays a decrypted request to a local HTTP server, and its response back. The
 * server is an app, or dispatch for a member link.
 */
#ifndef AGENT_FRONT_RELAY_H
#define AGENT_FRONT_RELAY_H

#include "lib/http/http.h"
#include "lib/net/stream.h"

struct request;

/* A zeroed relay is closed. */
struct relay {
	struct request *request;
	struct rg_stream stream; /* to the server */
	struct rg_http *http; /* NULL while closed */
	char *error; /* why the response is incomplete, or NULL */
};

/**
 * relay_open() - start relaying
 * @relay: a closed relay, which must not move
 * @request: the request, whose stop_service() must call relay_close()
 * @fd: a socket that is connected to the server; the relay owns it
 */
void relay_open(struct relay *relay, struct request *request, int fd);

/**
 * relay_transfer() - move data in both directions, without blocking
 * @relay: an open relay
 *
 * If the request cannot be read, this aborts it, which closes @relay.
 *
 * Return: true if the server's response has ended or failed. The caller must
 * then call relay_end_response() or request_abort(), at once or later.
 */
bool relay_transfer(struct relay *relay);

/**
 * relay_end_response() - send the END part, or abort with @relay->error
 * @relay: a relay for which relay_transfer() returned true; it gets closed
 * @server_name: the name of the server, for the error message
 */
void relay_end_response(struct relay *relay, const char *server_name);

/**
 * relay_close() - close the socket, and zero the relay
 * @relay: an open or closed relay
 */
void relay_close(struct relay *relay);

#endif

/* SPDX-License-Identifier: Apache-2.0 */
/* Routing: by HTTP path before the unwrap, and by service name after it. */
#ifndef AGENT_FRONT_ROUTER_H
#define AGENT_FRONT_ROUTER_H

#include "lib/http/http.h"

struct connection;
struct request;

/**
 * router_handle_head() - respond to an HTTP head, or set the connection's type
 * @connection: a connection in CONNECTION_READING_HEAD
 * @head: the HTTP request's head
 *
 * Return: true if the caller must read the body's first frame; false if a
 * response has been queued.
 */
bool router_handle_head(struct connection *connection,
			const struct rg_head *head);

/**
 * router_select_service() - start the service that a request names, or abort
 * @request: a request whose channel is open
 * @name: the service name from the wrap
 */
void router_select_service(struct request *request, const char *name);

#endif

/* SPDX-License-Identifier: Apache-2.0 */
/* A minimal HTTP server: buffers each request and responds synchronously. */
#ifndef LOG_SERVER_H
#define LOG_SERVER_H

#include "lib/http/http.h"
#include "lib/net/stream.h"

/* Receives a complete request, and must write a complete response to @http. */
typedef void (*server_handler)(void *user_data, const struct rg_head *head,
			       struct rg_span body, struct rg_http *http);

/**
 * server_run() - serve HTTP until the event loop fails
 * @fd: a listening socket, which the server takes over
 * @handle: called for each request
 * @user_data: passed to @handle
 *
 * Return: -ENOMEM or -EIO.
 */
int server_run(int fd, server_handler handle, void *user_data);

#endif

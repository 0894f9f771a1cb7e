// SPDX-License-Identifier: Apache-2.0
/* The lifetime and keep-alive state of an HTTP/1.1 connection. */
#include <stdlib.h>

#include "private.h"

static struct rg_http *http_new(struct rg_buf *out, bool server)
{
	struct rg_http *http = rg_zalloc(sizeof(*http));

	http->server = server;
	http->keep_alive = true;
	http->out = out;
	return http;
}

struct rg_http *rg_http_new_server(struct rg_buf *out)
{
	return http_new(out, true);
}

struct rg_http *rg_http_new_client(struct rg_buf *out)
{
	return http_new(out, false);
}

static void free_fields(struct http_fields *fields)
{
	rg_buf_free(&fields->text);
	free(fields->headers);
}

void rg_http_free(struct rg_http *http)
{
	if (!http)
		return;
	free_fields(&http->message);
	free_fields(&http->trailers);
	free(http);
}

void rg_http_allow_websocket(struct rg_http *http)
{
	http->websocket_allowed = true;
}

void rg_http_disable_head_checks(struct rg_http *http)
{
	http->heads_trusted = true;
}

bool rg_http_keeps_alive(const struct rg_http *http)
{
	return http->keep_alive;
}

bool rg_http_ends_by_closing(const struct rg_http *http)
{
	return http->write_state == HTTP_UNTIL_CLOSE;
}

bool rg_http_is_reusable(const struct rg_http *http)
{
	return http->keep_alive && http->read_state == HTTP_ENDED &&
	       http->write_state == HTTP_ENDED;
}

void http_begin_exchange(struct rg_http *http, const struct rg_head *request)
{
	http->is_head = HTTP_EQUALS(request->method, "HEAD");
	http->is_connect = HTTP_EQUALS(request->method, "CONNECT");
	http->is_websocket = request->length == RG_LENGTH_WEBSOCKET;
	http->interim_count = 0;
	if (http->is_websocket)
		http->keep_alive = false;
}

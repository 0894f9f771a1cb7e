/* SPDX-License-Identifier: Apache-2.0 */
/* The state of an HTTP/1.1 connection, shared by its reader and writer. */
#ifndef RELGATE_HTTP_PRIVATE_H
#define RELGATE_HTTP_PRIVATE_H

#include <llhttp.h>
#include <string.h>

#include "http.h"

#define HTTP_EQUALS(span, literal)            \
	((span).len == sizeof(literal) - 1 && \
	 !memcmp((span).data, literal, sizeof(literal) - 1))

/* The progress of a message in one direction. */
enum http_state {
	HTTP_ENDED, /* also before the first message */
	HTTP_HEAD_PENDING, /* a request has started, but not its response */
	HTTP_FIXED_LENGTH,
	HTTP_CHUNKED,
	HTTP_UNTIL_CLOSE,
	/* Only for reading. */
	HTTP_CHUNK_DATA,
	HTTP_CHUNK_END,
	HTTP_TRAILERS,
	HTTP_FAILED,
	/* Only for writing. */
	HTTP_BODILESS,
};

/* A head or trailers, and the copy of their text that they point into. */
struct http_fields {
	struct rg_head head;
	struct rg_buf text;
	struct rg_header *headers;
	size_t header_capacity;
};

struct rg_http {
	bool server;
	bool websocket_allowed;
	bool heads_trusted;
	bool keep_alive;

	/* Properties of the current request. */
	bool is_head;
	bool is_connect;
	bool is_websocket;
	bool is_http_1_0; /* the peer's version */
	bool continue_pending; /* the client is waiting for 100 Continue */

	enum http_state read_state;
	uint64_t unread; /* bytes left in the body or the chunk */
	size_t scanned; /* input bytes already checked as complete lines */
	unsigned int interim_count; /* 1xx responses to this request */
	llhttp_t parser;
	struct http_fields message;
	struct http_fields trailers;

	enum http_state write_state;
	uint64_t unwritten; /* bytes left in a fixed-length body */
	struct rg_buf *out;
};

/**
 * http_begin_exchange() - record the request properties that affect the
 *   response
 * @http: the connection
 * @request: the request's head
 */
void http_begin_exchange(struct rg_http *http, const struct rg_head *request);

/**
 * http_parse_head() - parse a head into @http->message
 * @http: the connection
 * @text: the complete head, with its line endings already checked; copied
 *
 * Return: 0, -EMSGSIZE or -EBADMSG.
 */
int http_parse_head(struct rg_http *http, struct rg_span text);

/**
 * http_parse_trailers() - parse and validate trailers into @http->trailers
 * @http: the connection
 * @text: the complete trailers, with their line endings already checked; copied
 *
 * Return: 0, -EMSGSIZE or -EBADMSG.
 */
int http_parse_trailers(struct rg_http *http, struct rg_span text);

/**
 * http_parse() - pass bytes to llhttp
 * @http: the connection
 * @text: the next bytes of a head, of trailers or of a chunked body
 *
 * Return: 0, -EMSGSIZE or -EBADMSG.
 */
int http_parse(struct rg_http *http, struct rg_span text);

/**
 * http_is_space() - classify a byte
 * @byte: the byte
 *
 * Return: true for a space or a tab.
 */
static inline bool http_is_space(uint8_t byte)
{
	return byte == ' ' || byte == '\t';
}

/**
 * http_trim() - remove leading and trailing spaces and tabs
 * @text: the input
 *
 * Return: the remaining part of @text.
 */
static inline struct rg_span http_trim(struct rg_span text)
{
	while (text.len && http_is_space(text.data[0]))
		text = RG_SPAN(text.data + 1, text.len - 1);
	while (text.len && http_is_space(text.data[text.len - 1]))
		text.len--;
	return text;
}

#endif

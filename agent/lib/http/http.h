/* SPDX-License-Identifier: Apache-2.0 */
/* HTTP messages as a sequence of parts, and an HTTP/1.1 codec without I/O. */
#ifndef RELGATE_HTTP_H
#define RELGATE_HTTP_H

#include "lib/base/cbor.h"

#define RG_HTTP_MAX_HEAD (64 * 1024)
#define RG_HTTP_MAX_HEADERS 256

/* Special values of &rg_head.length. */
#define RG_LENGTH_NO_BODY (-1)
#define RG_LENGTH_STREAMED (-2)
/*
 * A WebSocket handshake. After the 101, each direction's frames are its body.
 */
#define RG_LENGTH_WEBSOCKET (-3)

struct rg_header {
	struct rg_span name; /* lower case */
	struct rg_span value;
};

/*
 * The start line and headers of a request or response. It does not own the
 * memory that it points to. @length describes the framing, and @headers never
 * include hop-by-hop headers.
 */
struct rg_head {
	struct rg_span method; /* empty in a response */
	struct rg_span target;
	unsigned int status; /* 0 in a request */
	const struct rg_header *headers;
	size_t header_count;
	int64_t length; /* of the body in bytes, or RG_LENGTH_* */
};

enum rg_message_part_kind {
	RG_MESSAGE_PART_NONE, /* more input is needed */
	RG_MESSAGE_PART_HEAD,
	RG_MESSAGE_PART_BODY,
	RG_MESSAGE_PART_END,
	/* The encrypted channel also carries these. */
	/* Replaces the rest of a message; @bytes is the reason, as text. */
	RG_MESSAGE_PART_ABORT,
	/* REL entries; a write may concatenate several. */
	RG_MESSAGE_PART_ENTRY,
	RG_MESSAGE_PART_NACK, /* another candidate's NACK frame */
};

/*
 * One part of a message. After a read, @bytes is valid until the next read or
 * append to the input, and @head until the first read after the message's end.
 */
struct rg_message_part {
	enum rg_message_part_kind kind;
	const struct rg_head *head;
	struct rg_span bytes;
};

/**
 * rg_head_find_header() - look up a header
 * @head: the head
 * @name: in lower case
 *
 * Return: the first matching header's value, or a span whose data is NULL.
 */
struct rg_span rg_head_find_header(const struct rg_head *head,
				   const char *name);

/**
 * rg_header_is_hop_by_hop() - classify a header name
 * @name: in lower case
 *
 * Return: true if the header describes one connection or a body's framing.
 */
bool rg_header_is_hop_by_hop(struct rg_span name);

/**
 * rg_head_check() - check that a head can be written safely as HTTP/1.1
 * @head: may be untrusted
 *
 * Return: 0, -EMSGSIZE if it exceeds a limit, or -EBADMSG.
 */
int rg_head_check(const struct rg_head *head);

/**
 * rg_head_check_size() - check only a head's size and header count
 * @head: a head whose fields have already been validated
 *
 * Return: 0 or -EMSGSIZE.
 */
int rg_head_check_size(const struct rg_head *head);

/**
 * rg_http_set_too_large_error() - set an error message that names the head
 *   limits
 *
 * Return: -EMSGSIZE.
 */
int rg_http_set_too_large_error(void);

/**
 * rg_headers_check() - like rg_head_check(), for headers alone, such as
 *   trailers
 * @headers: may be untrusted
 * @count: number of @headers
 *
 * Return: 0, -EMSGSIZE or -EBADMSG.
 */
int rg_headers_check(const struct rg_header *headers, size_t count);

/**
 * rg_response_has_body() - check whether a response can have a body
 * @is_head_request: the request's method was HEAD
 * @status: the response's final status
 *
 * Return: false for HEAD, 204 and 304, even if the response states a length.
 */
bool rg_response_has_body(bool is_head_request, unsigned int status);

/**
 * rg_cbor_put_head() - encode a head as CBOR
 * @out: the encoding is appended
 * @head: the head
 */
void rg_cbor_put_head(struct rg_buf *out, const struct rg_head *head);

/**
 * rg_cbor_get_head() - decode a head and validate it with rg_head_check()
 * @in: the reader, which records any error
 * @head: output; points into @headers and the reader's input
 * @headers: an array of RG_HTTP_MAX_HEADERS elements
 */
void rg_cbor_get_head(struct rg_cbor_reader *in, struct rg_head *head,
		      struct rg_header *headers);

/**
 * rg_cbor_put_headers() - encode only a head's headers as CBOR
 * @out: the encoding is appended
 * @head: the head
 */
void rg_cbor_put_headers(struct rg_buf *out, const struct rg_head *head);

/**
 * rg_cbor_get_headers() - decode headers and validate them with
 *   rg_headers_check()
 * @in: the reader, which records any error
 * @head: output, with only the headers set
 * @headers: an array of RG_HTTP_MAX_HEADERS elements
 */
void rg_cbor_get_headers(struct rg_cbor_reader *in, struct rg_head *head,
			 struct rg_header *headers);

/*
 * The client or server side of an HTTP/1.1 connection. It tracks both
 * directions, so it handles HEAD, interim responses, 100-continue, HTTP/1.0
 * peers and keep-alive.
 */
struct rg_http;

/**
 * rg_http_new_server() - create the server side of a connection
 * @out: receives the bytes to send; must outlive the result
 *
 * Return: the connection, which the caller frees with rg_http_free().
 */
struct rg_http *rg_http_new_server(struct rg_buf *out);

/**
 * rg_http_new_client() - create the client side of a connection
 * @out: receives the bytes to send; must outlive the result
 *
 * Return: the connection, which the caller frees with rg_http_free().
 */
struct rg_http *rg_http_new_client(struct rg_buf *out);

/**
 * rg_http_free() - free a connection's state
 * @http: may be NULL
 */
void rg_http_free(struct rg_http *http);

/**
 * rg_http_allow_websocket() - enable WebSocket upgrades
 * @http: the connection; by default it drops Upgrade like any hop-by-hop header
 */
void rg_http_allow_websocket(struct rg_http *http);

/**
 * rg_http_disable_head_checks() - skip rg_head_check() in rg_http_write()
 * @http: a connection whose caller has already checked every head that it
 *   writes
 */
void rg_http_disable_head_checks(struct rg_http *http);

/**
 * rg_http_read() - parse the next part of a message
 * @http: the connection
 * @in: the received bytes; those that were parsed are consumed
 * @eof: no more bytes will be appended to @in
 * @part: output; RG_MESSAGE_PART_NONE if more input is needed, or at EOF
 *   between messages
 *
 * A server reads no further request until it has written the end of its
 * response. Reading can append "100 Continue" to the output. After an error,
 * every further read fails.
 *
 * Return: 0, -EMSGSIZE if a head exceeds the limits, -ECONNRESET if @eof
 * truncates a message, or -EBADMSG.
 */
int rg_http_read(struct rg_http *http, struct rg_buf *in, bool eof,
		 struct rg_message_part *part);

/**
 * rg_http_get_trailers() - get a message's trailers after RG_MESSAGE_PART_END
 * @http: the connection
 *
 * Return: a head with only headers, valid until the next read.
 */
const struct rg_head *rg_http_get_trailers(const struct rg_http *http);

/**
 * rg_http_write() - append a part of a message to the output
 * @http: the connection
 * @part: the part; RG_MESSAGE_PART_NONE is ignored
 *
 * Return: 0; -EINVAL if the part is out of order or HTTP cannot carry it;
 * -EBADMSG if the body's length differs from the head's; or an error of
 * rg_head_check().
 */
int rg_http_write(struct rg_http *http, const struct rg_message_part *part);

/**
 * rg_http_write_trailers() - end a message, like RG_MESSAGE_PART_END
 * @http: the connection
 * @trailers: only its headers are used; dropped unless the body is chunked
 *
 * Return: 0, or an error as for rg_http_write().
 */
int rg_http_write_trailers(struct rg_http *http,
			   const struct rg_head *trailers);

/**
 * rg_http_respond() - write a complete response
 * @http: a server's connection; if it cannot start a response, only keep-alive
 *   is disabled
 * @status: the status code
 * @content_type: may be NULL
 * @body: the body
 */
void rg_http_respond(struct rg_http *http, unsigned int status,
		     const char *content_type, struct rg_span body);

/**
 * rg_http_write_refusal() - like rg_http_refuse(), with additional lines
 * @http: a server's connection
 * @status: the status code
 * @line: the first line, which is escaped
 * @extra_lines: appended unchanged
 */
void rg_http_write_refusal(struct rg_http *http, unsigned int status,
			   const char *line, struct rg_span extra_lines);

/**
 * rg_http_refuse() - write a one-line text/plain response and disable
 *   keep-alive
 * @http: a server's connection
 * @status: the status code
 * @format: printf format of the line, which is escaped
 * @...: arguments for @format
 *
 * If a response has already started, nothing is written, and that response
 * stays truncated.
 */
void rg_http_refuse(struct rg_http *http, unsigned int status,
		    const char *format, ...) RG_PRINTF(3, 4);

/**
 * rg_http_refuse_busy() - like rg_http_refuse(), with status 503 and
 *   Retry-After
 * @http: a server's connection
 * @line: the response's text, which is escaped
 */
void rg_http_refuse_busy(struct rg_http *http, const char *line);

/**
 * rg_http_keeps_alive() - check whether keep-alive is still possible
 * @http: the connection
 *
 * Return: false once the current exchange is known to be the last.
 */
bool rg_http_keeps_alive(const struct rg_http *http);

/**
 * rg_http_ends_by_closing() - check whether the body being written ends at EOF
 * @http: the connection
 *
 * Return: true if only closing the connection can mark the body's end.
 */
bool rg_http_ends_by_closing(const struct rg_http *http);

/**
 * rg_http_is_reusable() - check whether a new exchange can start
 * @http: the connection
 *
 * Return: true if both messages have ended and keep-alive is enabled.
 */
bool rg_http_is_reusable(const struct rg_http *http);

#endif

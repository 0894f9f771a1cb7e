// SPDX-License-Identifier: Apache-2.0
/* Serializes HTTP/1.1 messages into a connection's output buffer. */
#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>

#include "lib/base/text.h"

#include "private.h"

#define APPEND_LITERAL(out, literal) \
	rg_buf_append(out, RG_SPAN(literal, sizeof(literal) - 1))

/* Clients ignore the phrase, but may display it. */
static const char *get_reason_phrase(unsigned int status)
{
	static const struct {
		unsigned int status;
		const char *phrase;
	} phrases[] = {
		{ 200, "OK" },
		{ 101, "Switching Protocols" },
		{ 201, "Created" },
		{ 202, "Accepted" },
		{ 204, "No Content" },
		{ 206, "Partial Content" },
		{ 301, "Moved Permanently" },
		{ 302, "Found" },
		{ 304, "Not Modified" },
		{ 400, "Bad Request" },
		{ 401, "Unauthorized" },
		{ 403, "Forbidden" },
		{ 404, "Not Found" },
		{ 405, "Method Not Allowed" },
		{ 413, "Content Too Large" },
		{ 429, "Too Many Requests" },
		{ 431, "Request Header Fields Too Large" },
		{ 500, "Internal Server Error" },
		{ 502, "Bad Gateway" },
		{ 503, "Service Unavailable" },
		{ 504, "Gateway Timeout" },
	};

	for (size_t i = 0; i < ARRAY_SIZE(phrases); i++)
		if (phrases[i].status == status)
			return phrases[i].phrase;
	return "";
}

static void append_number(struct rg_buf *out, uint64_t value, unsigned int base)
{
	char digits[20];
	size_t start = sizeof(digits);

	do {
		digits[--start] = "0123456789abcdef"[value % base];
		value /= base;
	} while (value);
	rg_buf_append(out, RG_SPAN(digits + start, sizeof(digits) - start));
}

static void append_headers(struct rg_buf *out, const struct rg_head *head)
{
	for (size_t i = 0; i < head->header_count; i++) {
		const struct rg_span name = head->headers[i].name;
		const struct rg_span value = head->headers[i].value;
		const size_t size = name.len + value.len + 4;
		uint8_t *next = rg_buf_reserve(out, size);

		next = mempcpy(next, name.data, name.len);
		next = mempcpy(next, ": ", 2);
		if (value.len)
			next = mempcpy(next, value.data, value.len);
		memcpy(next, "\r\n", 2);
		out->len += size;
	}
}

/* Appends the framing headers for @length, and sets the matching state. */
static void append_framing(struct rg_http *http, int64_t length)
{
	http->write_state = HTTP_FIXED_LENGTH;
	http->unwritten = length > 0 ? length : 0;
	if (length >= 0) {
		APPEND_LITERAL(http->out, "content-length: ");
		append_number(http->out, length, 10);
		APPEND_LITERAL(http->out, "\r\n");
	} else if (length == RG_LENGTH_WEBSOCKET) {
		APPEND_LITERAL(http->out,
			       "connection: upgrade\r\nupgrade: websocket\r\n");
		http->write_state = HTTP_UNTIL_CLOSE;
	} else if (length == RG_LENGTH_STREAMED && http->server &&
		   http->is_http_1_0) {
		http->write_state = HTTP_UNTIL_CLOSE;
		http->keep_alive = false;
	} else if (length == RG_LENGTH_STREAMED) {
		APPEND_LITERAL(http->out, "transfer-encoding: chunked\r\n");
		http->write_state = HTTP_CHUNKED;
	}
}

static int write_request(struct rg_http *http, const struct rg_head *head)
{
	if (head->status || !rg_http_is_reusable(http))
		return rg_set_error(
			-EINVAL, "cannot write a request head: %s",
			head->status ?
				"the head has a status" :
				"the previous exchange is incomplete or was the last");
	if (head->length == RG_LENGTH_WEBSOCKET && !http->websocket_allowed)
		return rg_set_error(
			-EINVAL,
			"WebSocket upgrades are not enabled on this connection");
	http_begin_exchange(http, head);
	http->read_state = HTTP_HEAD_PENDING;

	rg_buf_append(http->out, head->method);
	APPEND_LITERAL(http->out, " ");
	rg_buf_append(http->out, head->target);
	APPEND_LITERAL(http->out, " HTTP/1.1\r\n");
	append_headers(http->out, head);
	append_framing(http, head->length);
	APPEND_LITERAL(http->out, "\r\n");
	return 0;
}

static void append_response_framing(struct rg_http *http,
				    const struct rg_head *head)
{
	/* Without 100 Continue, the client may or may not send its body. */
	if (http->continue_pending)
		http->keep_alive = false;
	http->continue_pending = false;

	if (rg_response_has_body(http->is_head, head->status)) {
		append_framing(http, head->length == RG_LENGTH_NO_BODY ?
					     0 :
					     head->length);
	} else {
		if (head->length >= 0 && head->status != 204)
			append_framing(http, head->length);
		http->write_state = HTTP_BODILESS;
	}
	if (head->length == RG_LENGTH_WEBSOCKET)
		return;
	if (!http->keep_alive)
		APPEND_LITERAL(http->out, "connection: close\r\n");
	else if (http->is_http_1_0)
		APPEND_LITERAL(http->out, "connection: keep-alive\r\n");
}

static int write_response(struct rg_http *http, const struct rg_head *head)
{
	if (!head->status || http->write_state != HTTP_HEAD_PENDING)
		return rg_set_error(-EINVAL, "cannot write a response head: %s",
				    head->status ?
					    "no request is waiting for one" :
					    "the head has no status");
	if (head->length == RG_LENGTH_WEBSOCKET && !http->is_websocket)
		return rg_set_error(
			-EINVAL,
			"cannot write status 101: the request was not a WebSocket upgrade");

	APPEND_LITERAL(http->out, "HTTP/1.1 ");
	append_number(http->out, head->status, 10);
	APPEND_LITERAL(http->out, " ");
	rg_buf_append_str(http->out, get_reason_phrase(head->status));
	APPEND_LITERAL(http->out, "\r\n");
	append_headers(http->out, head);
	if (http->is_connect && head->status / 100 == 2) {
		http->write_state = HTTP_BODILESS;
		http->keep_alive = false;
	} else {
		append_response_framing(http, head);
	}
	APPEND_LITERAL(http->out, "\r\n");
	return 0;
}

/* Returns true if @len body bytes need no framing, and counts them. */
static bool account_unframed_bytes(struct rg_http *http, size_t len)
{
	if (http->write_state != HTTP_FIXED_LENGTH || len > http->unwritten)
		return http->write_state == HTTP_UNTIL_CLOSE;
	http->unwritten -= len;
	return true;
}

static int write_body(struct rg_http *http, struct rg_span bytes)
{
	if (account_unframed_bytes(http, bytes.len)) {
		rg_buf_append(http->out, bytes);
		return 0;
	}
	switch (http->write_state) {
	case HTTP_FIXED_LENGTH:
		return rg_set_error(
			-EBADMSG, "the body is longer than its content-length");
	case HTTP_CHUNKED:
		/* An empty chunk would end the body. */
		if (!bytes.len)
			return 0;
		append_number(http->out, bytes.len, 16);
		APPEND_LITERAL(http->out, "\r\n");
		rg_buf_append(http->out, bytes);
		APPEND_LITERAL(http->out, "\r\n");
		return 0;
	case HTTP_BODILESS:
		return 0;
	default:
		return rg_set_error(
			-EINVAL,
			"cannot write a body: no head has been written");
	}
}

int rg_http_write_trailers(struct rg_http *http, const struct rg_head *trailers)
{
	int err = rg_headers_check(trailers->headers, trailers->header_count);

	if (err)
		return err;
	if (http->write_state == HTTP_ENDED ||
	    http->write_state == HTTP_HEAD_PENDING)
		return rg_set_error(
			-EINVAL,
			"cannot end a message: no head has been written");
	if (http->write_state == HTTP_FIXED_LENGTH && http->unwritten)
		return rg_set_error(-EBADMSG,
				    "the body is %" PRIu64
				    " bytes shorter than its content-length",
				    http->unwritten);
	if (http->write_state == HTTP_CHUNKED) {
		APPEND_LITERAL(http->out, "0\r\n");
		append_headers(http->out, trailers);
		APPEND_LITERAL(http->out, "\r\n");
	}
	http->write_state = HTTP_ENDED;
	return 0;
}

int rg_http_write(struct rg_http *http, const struct rg_message_part *part)
{
	int err;

	switch (part->kind) {
	case RG_MESSAGE_PART_NONE:
		return 0;
	case RG_MESSAGE_PART_HEAD:
		err = http->heads_trusted ? 0 : rg_head_check(part->head);
		if (err)
			return err;
		return http->server ? write_response(http, part->head) :
				      write_request(http, part->head);
	case RG_MESSAGE_PART_BODY:
		return write_body(http, part->bytes);
	case RG_MESSAGE_PART_END:
		return rg_http_write_trailers(http, &(struct rg_head){ 0 });
	default:
		return rg_set_error(
			-EINVAL,
			"HTTP/1.1 cannot carry a message part of kind %d",
			part->kind);
	}
}

static void write_complete_response(struct rg_http *http, unsigned int status,
				    const char *content_type,
				    const char *retry_after,
				    struct rg_span body)
{
	struct rg_header headers[2];
	struct rg_head head = {
		.status = status,
		.headers = headers,
		.length = body.len,
	};

	if (content_type)
		headers[head.header_count++] =
			(struct rg_header){ rg_span_from_str("content-type"),
					    rg_span_from_str(content_type) };
	if (retry_after)
		headers[head.header_count++] =
			(struct rg_header){ rg_span_from_str("retry-after"),
					    rg_span_from_str(retry_after) };
	if (write_response(http, &head)) {
		http->keep_alive = false;
		return;
	}
	write_body(http, body);
	http->write_state = HTTP_ENDED;
}

void rg_http_respond(struct rg_http *http, unsigned int status,
		     const char *content_type, struct rg_span body)
{
	write_complete_response(http, status, content_type, NULL, body);
}

static void write_refusal(struct rg_http *http, unsigned int status,
			  const char *retry_after, const char *line,
			  struct rg_span extra_lines)
{
	rg_autobuf struct rg_buf body = { 0 };

	rg_buf_append_escaped(&body, rg_span_from_str(line));
	APPEND_LITERAL(&body, "\n");
	rg_buf_append(&body, extra_lines);

	/* A server may refuse a connection before any request arrives. */
	if (rg_http_is_reusable(http)) {
		http_begin_exchange(http, &(struct rg_head){ 0 });
		http->write_state = HTTP_HEAD_PENDING;
	}
	http->keep_alive = false;
	write_complete_response(http, status, "text/plain; charset=utf-8",
				retry_after, rg_buf_to_span(&body));
}

void rg_http_write_refusal(struct rg_http *http, unsigned int status,
			   const char *line, struct rg_span extra_lines)
{
	write_refusal(http, status, NULL, line, extra_lines);
}

void rg_http_refuse_busy(struct rg_http *http, const char *line)
{
	write_refusal(http, 503, "1", line, rg_span_from_str(""));
}

void rg_http_refuse(struct rg_http *http, unsigned int status,
		    const char *format, ...)
{
	char line[1024];
	va_list args;

	va_start(args, format);
	vsnprintf(line, sizeof(line), format, args);
	va_end(args);
	rg_http_write_refusal(http, status, line, rg_span_from_str(""));
}

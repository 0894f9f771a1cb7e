// SPDX-License-Identifier: Apache-2.0
/*
 * Parses HTTP/1.1 heads and trailers with llhttp. Each is passed to llhttp only
 * when complete, so no callback receives a partial field.
 */
#include <strings.h>
#include <sys/param.h>

#include "private.h"

/* Values from the hop-by-hop headers, which are then dropped. */
struct hop_headers {
	unsigned int coding_count; /* Transfer-Encoding headers */
	bool chunked;
	bool websocket;
	bool expects_continue;
};

static struct http_fields *get_current_fields(const llhttp_t *parser)
{
	struct rg_http *http = parser->data;

	return http->read_state == HTTP_TRAILERS ? &http->trailers :
						   &http->message;
}

static int on_url(llhttp_t *parser, const char *data, size_t len)
{
	get_current_fields(parser)->head.target = RG_SPAN(data, len);
	return 0;
}

/* Converts eight bytes at a time; the last block may overlap the previous. */
static void to_lower_case(uint8_t *text, size_t len)
{
	uint8_t __attribute__((vector_size(8))) bytes;

	if (len < sizeof(bytes)) {
		for (size_t i = 0; i < len; i++)
			if (text[i] >= 'A' && text[i] <= 'Z')
				text[i] += 'a' - 'A';
		return;
	}
	for (size_t i = 0; i < len; i += sizeof(bytes)) {
		uint8_t *block = text + MIN(i, len - sizeof(bytes));

		memcpy(&bytes, block, sizeof(bytes));
		bytes |= (bytes >= 'A') & (bytes <= 'Z') & ('a' - 'A');
		memcpy(block, &bytes, sizeof(bytes));
	}
}

static int on_header_field(llhttp_t *parser, const char *data, size_t len)
{
	struct http_fields *fields = get_current_fields(parser);
	/* @data points into fields->text: the same address, but writable. */
	uint8_t *name = fields->text.data + (data - (char *)fields->text.data);

	if (fields->head.header_count == RG_HTTP_MAX_HEADERS)
		return HPE_USER;
	if (fields->head.header_count == fields->header_capacity) {
		fields->header_capacity = fields->header_capacity ?
						  2 * fields->header_capacity :
						  16;
		fields->headers = rg_realloc_array(fields->headers,
						   fields->header_capacity,
						   sizeof(struct rg_header));
	}
	to_lower_case(name, len);
	fields->headers[fields->head.header_count++] = (struct rg_header){
		.name = RG_SPAN(name, len),
		.value = RG_SPAN(name, 0),
	};
	return 0;
}

static int on_header_value(llhttp_t *parser, const char *data, size_t len)
{
	struct http_fields *fields = get_current_fields(parser);

	fields->headers[fields->head.header_count - 1].value =
		http_trim(RG_SPAN(data, len));
	return 0;
}

/*
 * Copies the parser's fields now, because llhttp resets them when a message
 * ends, which for a message without a body is before http_parse() returns.
 */
static int on_headers_complete(llhttp_t *parser)
{
	struct rg_http *http = parser->data;
	struct rg_head *head = &http->message.head;

	if (parser->content_length > INT64_MAX)
		return -1;
	head->status = parser->status_code;
	head->length = parser->flags & F_CONTENT_LENGTH ?
			       (int64_t)parser->content_length :
			       RG_LENGTH_NO_BODY;
	http->is_http_1_0 = parser->http_minor == 0;
	if (http->is_http_1_0 ? !(parser->flags & F_CONNECTION_KEEP_ALIVE) :
				parser->flags & F_CONNECTION_CLOSE)
		http->keep_alive = false;
	return 0;
}

static const llhttp_settings_t settings = {
	.on_url = on_url,
	.on_header_field = on_header_field,
	.on_header_value = on_header_value,
	.on_headers_complete = on_headers_complete,
};

int http_parse(struct rg_http *http, struct rg_span text)
{
	llhttp_t *parser = &http->parser;

	switch (llhttp_execute(parser, (const char *)text.data, text.len)) {
	case HPE_OK:
	case HPE_PAUSED_UPGRADE:
		return 0;
	case HPE_USER:
		return rg_http_set_too_large_error();
	case HPE_CB_HEADERS_COMPLETE:
		return rg_set_error(-EBADMSG,
				    "the content-length is too large");
	default:
		return rg_set_error(-EBADMSG, "malformed HTTP: %s",
				    llhttp_get_error_reason(parser));
	}
}

static bool equal_ignore_case(struct rg_span a, struct rg_span b)
{
	return a.len == b.len &&
	       !strncasecmp((const char *)a.data, (const char *)b.data, a.len);
}

static bool matches_token(struct rg_span text, const char *token)
{
	return equal_ignore_case(text, rg_span_from_str(token));
}

static bool list_contains(struct rg_span list, struct rg_span token)
{
	const uint8_t *next = list.data, *end = list.data + list.len;

	while (next < end) {
		const uint8_t *comma = memchr(next, ',', end - next) ?: end;

		if (equal_ignore_case(http_trim(RG_SPAN(next, comma - next)),
				      token))
			return true;
		next = comma + 1;
	}
	return false;
}

/* Records @header in @hop. Returns true if it is an end-to-end header. */
static bool record_hop_header(struct hop_headers *hop,
			      const struct rg_header *header)
{
	if (HTTP_EQUALS(header->name, "expect") &&
	    matches_token(header->value, "100-continue")) {
		hop->expects_continue = true;
		return false;
	}
	if (HTTP_EQUALS(header->name, "transfer-encoding")) {
		hop->coding_count++;
		hop->chunked = matches_token(header->value, "chunked");
	} else if (HTTP_EQUALS(header->name, "upgrade")) {
		hop->websocket = matches_token(header->value, "websocket");
	}
	return !rg_header_is_hop_by_hop(header->name);
}

/*
 * Removes the hop-by-hop headers, and those that a Connection header names.
 * Returns the values that framing and 100-continue depend on.
 */
static struct hop_headers drop_hop_by_hop(struct http_fields *fields)
{
	struct rg_header *headers = fields->headers;
	const size_t count = fields->head.header_count;
	bool dropped[RG_HTTP_MAX_HEADERS];
	struct hop_headers hop = { 0 };
	size_t retained_count = 0;

	for (size_t i = 0; i < count; i++)
		dropped[i] = !record_hop_header(&hop, &headers[i]);
	for (size_t i = 0; i < count; i++) {
		if (!HTTP_EQUALS(headers[i].name, "connection"))
			continue;
		for (size_t j = 0; j < count; j++)
			dropped[j] = dropped[j] ||
				     list_contains(headers[i].value,
						   headers[j].name);
	}
	for (size_t i = 0; i < count; i++)
		if (!dropped[i])
			headers[retained_count++] = headers[i];
	fields->head.headers = headers;
	fields->head.header_count = retained_count;
	return hop;
}

static struct rg_span reset_fields_with_text(struct http_fields *fields,
					     struct rg_span text)
{
	fields->head = (struct rg_head){ 0 };
	rg_buf_consume(&fields->text, fields->text.len);
	rg_buf_append(&fields->text, text);
	return rg_buf_to_span(&fields->text);
}

/*
 * Any token is a valid method, but llhttp accepts only a fixed list. Only
 * CONNECT changes the syntax that follows, so llhttp is given CONNECT or GET.
 */
static int parse_request(struct rg_http *http, struct rg_span text)
{
	const uint8_t *space = memchr(text.data, ' ', text.len);
	struct rg_span method;
	int err;

	if (!space)
		return rg_set_error(-EBADMSG,
				    "malformed HTTP: no request line");
	method = RG_SPAN(text.data, space - text.data);
	http->message.head.method = method;
	err = http_parse(http, HTTP_EQUALS(method, "CONNECT") ?
				       method :
				       rg_span_from_str("GET"));
	return err ?: http_parse(http, RG_SPAN(space, text.len - method.len));
}

/*
 * Sets the head's length for a chunked body or a WebSocket handshake. Refuses
 * framing that two parsers could interpret differently.
 */
static int resolve_framing(struct rg_http *http, const struct hop_headers *hop)
{
	struct rg_head *head = &http->message.head;
	const bool has_no_length = head->length == RG_LENGTH_NO_BODY;

	if (hop->coding_count) {
		if (hop->coding_count > 1 || !hop->chunked || !has_no_length ||
		    http->is_http_1_0)
			return rg_set_error(
				-EBADMSG,
				"ambiguous framing: transfer-encoding must be \"chunked\" alone, in HTTP/1.1, with no content-length");
		head->length = RG_LENGTH_STREAMED;
	} else if (hop->websocket && http->websocket_allowed) {
		if (http->server ? head->length <= 0 && !http->is_http_1_0 &&
					   HTTP_EQUALS(head->method, "GET") :
				   head->status == 101 && http->is_websocket)
			head->length = RG_LENGTH_WEBSOCKET;
	}
	if (HTTP_EQUALS(head->method, "CONNECT") &&
	    (hop->coding_count || head->length > 0))
		return rg_set_error(-EBADMSG, "a CONNECT request has a body");
	return 0;
}

int http_parse_head(struct rg_http *http, struct rg_span text)
{
	struct hop_headers hop;
	int err;

	text = reset_fields_with_text(&http->message, text);
	http->trailers.head.header_count = 0;
	llhttp_init(&http->parser, http->server ? HTTP_REQUEST : HTTP_RESPONSE,
		    &settings);
	http->parser.data = http;
	err = http->server ? parse_request(http, text) : http_parse(http, text);
	if (err)
		return err;
	if (http->parser.http_major != 1)
		return rg_set_error(-EBADMSG,
				    "the version is not HTTP/1.0 or 1.1");

	hop = drop_hop_by_hop(&http->message);
	http->continue_pending = http->server && hop.expects_continue &&
				 !http->is_http_1_0;
	return resolve_framing(http, &hop);
}

int http_parse_trailers(struct rg_http *http, struct rg_span text)
{
	struct http_fields *fields = &http->trailers;
	int err = http_parse(http, reset_fields_with_text(fields, text));

	if (err)
		return err;
	drop_hop_by_hop(fields);
	return rg_headers_check(fields->headers, fields->head.header_count);
}

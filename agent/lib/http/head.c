// SPDX-License-Identifier: Apache-2.0
/* Validation and CBOR encoding of heads, independent of the HTTP version. */
#include <string.h>

#include "private.h"

#define NAME(text)                                        \
	{                                                 \
		(const uint8_t *)(text), sizeof(text) - 1 \
	}

static const struct rg_span hop_by_hop[] = {
	NAME("connection"),
	NAME("content-length"),
	NAME("keep-alive"),
	NAME("proxy-authenticate"),
	NAME("proxy-authorization"),
	NAME("proxy-connection"),
	NAME("te"),
	NAME("trailer"),
	NAME("transfer-encoding"),
	NAME("upgrade"),
};

enum {
	IN_NAME = 1,
	IN_METHOD = 2,
	IN_TARGET = 4,
	IN_VALUE = 8,
	VISIBLE = IN_TARGET | IN_VALUE,
	TOKEN = IN_NAME | IN_METHOD | VISIBLE,
};

/* Where each byte may occur: RFC 9110, section 5, with lower-case names. */
static const uint8_t allowed_contexts[256] = {
	['\t'] = IN_VALUE,
	[' '] = IN_VALUE,
	['!'] = TOKEN,
	['"'] = VISIBLE,
	['#' ... '\''] = TOKEN,
	['(' ... ')'] = VISIBLE,
	['*' ... '+'] = TOKEN,
	[','] = VISIBLE,
	['-' ... '.'] = TOKEN,
	['/'] = VISIBLE,
	['0' ... '9'] = TOKEN,
	[':' ... '@'] = VISIBLE,
	['A' ... 'Z'] = IN_METHOD | VISIBLE,
	['[' ... ']'] = VISIBLE,
	['^' ... 'z'] = TOKEN,
	['{'] = VISIBLE,
	['|'] = TOKEN,
	['}'] = VISIBLE,
	['~'] = TOKEN,
	[0x80 ... 0xff] = IN_VALUE,
};

/* Returns true if every byte of @text is allowed in @context, an IN_* bit. */
static bool is_allowed_in(struct rg_span text, uint8_t context)
{
	const uint8_t *next = text.data;
	size_t remaining = text.len;

	for (; remaining >= 4; remaining -= 4, next += 4)
		context &=
			allowed_contexts[next[0]] & allowed_contexts[next[1]] &
			allowed_contexts[next[2]] & allowed_contexts[next[3]];
	while (remaining--)
		context &= allowed_contexts[*next++];
	return context;
}

struct rg_span rg_head_find_header(const struct rg_head *head, const char *name)
{
	const struct rg_span expected_name = rg_span_from_str(name);

	for (size_t i = 0; i < head->header_count; i++)
		if (rg_span_equal(head->headers[i].name, expected_name))
			return head->headers[i].value;
	return RG_SPAN(NULL, 0);
}

bool rg_header_is_hop_by_hop(struct rg_span name)
{
#pragma GCC unroll 16
	for (size_t i = 0; i < ARRAY_SIZE(hop_by_hop); i++)
		if (name.len == hop_by_hop[i].len &&
		    !memcmp(name.data, hop_by_hop[i].data, name.len))
			return true;
	return false;
}

bool rg_response_has_body(bool is_head_request, unsigned int status)
{
	return !is_head_request && status != 204 && status != 304;
}

int rg_http_set_too_large_error(void)
{
	return rg_set_error(
		-EMSGSIZE,
		"the head exceeds the limit of %d bytes and %d headers",
		RG_HTTP_MAX_HEAD, RG_HTTP_MAX_HEADERS);
}

static int check_header(const struct rg_header *header)
{
	if (!header->name.len || !is_allowed_in(header->name, IN_NAME))
		return rg_set_error(
			-EBADMSG, "a header's name is not a lower-case token");
	if (rg_header_is_hop_by_hop(header->name))
		return rg_set_error(-EBADMSG, "the header %.*s is hop-by-hop",
				    RG_SPAN_ARG(header->name));
	if (!is_allowed_in(header->value, IN_VALUE) ||
	    http_trim(header->value).len != header->value.len)
		return rg_set_error(
			-EBADMSG,
			"the header %.*s has a control character, or space at an end",
			RG_SPAN_ARG(header->name));
	return 0;
}

int rg_head_check_size(const struct rg_head *head)
{
	size_t size = head->method.len + head->target.len;

	if (head->header_count > RG_HTTP_MAX_HEADERS)
		return rg_http_set_too_large_error();
	for (size_t i = 0; i < head->header_count; i++)
		size += head->headers[i].name.len + head->headers[i].value.len;
	return size > RG_HTTP_MAX_HEAD ? rg_http_set_too_large_error() : 0;
}

static int check_headers(const struct rg_head *head)
{
	unsigned int hosts = 0;
	int err = rg_head_check_size(head);

	for (size_t i = 0; !err && i < head->header_count; i++) {
		err = check_header(&head->headers[i]);
		hosts += HTTP_EQUALS(head->headers[i].name, "host");
	}
	if (!err && hosts > 1)
		return rg_set_error(
			-EBADMSG,
			"the head has %u host headers; at most 1 is allowed",
			hosts);
	return err;
}

int rg_headers_check(const struct rg_header *headers, size_t count)
{
	return check_headers(
		&(struct rg_head){ .headers = headers, .header_count = count });
}

static int check_request_line(const struct rg_head *head)
{
	if (!head->method.len || !is_allowed_in(head->method, IN_METHOD))
		return rg_set_error(-EBADMSG, "the method is not a token");
	if (!head->target.len || !is_allowed_in(head->target, IN_TARGET))
		return rg_set_error(-EBADMSG,
				    "the target is not visible ASCII");
	return 0;
}

static int check_status_line(const struct rg_head *head)
{
	bool valid = head->length == RG_LENGTH_WEBSOCKET ?
			     head->status == 101 :
			     head->status >= 200 && head->status <= 999;

	if (head->method.len || head->target.len)
		return rg_set_error(-EBADMSG,
				    "a response has a method or a target");
	if (!valid)
		return rg_set_error(-EBADMSG, "%u is not a final status",
				    head->status);
	return 0;
}

int rg_head_check(const struct rg_head *head)
{
	int err;

	if (head->length < RG_LENGTH_WEBSOCKET)
		return rg_set_error(-EBADMSG, "the body's length is negative");
	err = head->status ? check_status_line(head) : check_request_line(head);
	return err ?: check_headers(head);
}

void rg_cbor_put_headers(struct rg_buf *out, const struct rg_head *head)
{
	rg_cbor_put_array(out, head->header_count);
	for (size_t i = 0; i < head->header_count; i++) {
		rg_cbor_put_array(out, 2);
		rg_cbor_put_text(out, head->headers[i].name);
		rg_cbor_put_bytes(out, head->headers[i].value);
	}
}

void rg_cbor_put_head(struct rg_buf *out, const struct rg_head *head)
{
	rg_cbor_put_array(out, 5);
	rg_cbor_put_text(out, head->method);
	rg_cbor_put_text(out, head->target);
	rg_cbor_put_uint(out, head->status);
	rg_cbor_put_headers(out, head);
	rg_cbor_put_int(out, head->length);
}

static void get_headers(struct rg_cbor_reader *in, struct rg_head *head,
			struct rg_header *headers)
{
	head->headers = headers;
	head->header_count = rg_cbor_get_array(in, RG_HTTP_MAX_HEADERS);
	for (size_t i = 0; i < head->header_count; i++) {
		rg_cbor_get_tuple(in, 2);
		headers[i].name = rg_cbor_get_text(in);
		headers[i].value = rg_cbor_get_bytes(in);
	}
}

void rg_cbor_get_headers(struct rg_cbor_reader *in, struct rg_head *head,
			 struct rg_header *headers)
{
	*head = (struct rg_head){ 0 };
	get_headers(in, head, headers);
	if (!in->error && rg_headers_check(headers, head->header_count))
		rg_cbor_set_error(in, "%s", rg_get_error());
}

void rg_cbor_get_head(struct rg_cbor_reader *in, struct rg_head *head,
		      struct rg_header *headers)
{
	rg_cbor_get_tuple(in, 5);
	head->method = rg_cbor_get_text(in);
	head->target = rg_cbor_get_text(in);
	head->status = rg_cbor_get_uint(in, 999);
	get_headers(in, head, headers);
	head->length = rg_cbor_get_int(in);
	if (!in->error && rg_head_check(head))
		rg_cbor_set_error(in, "%s", rg_get_error());
}

// SPDX-License-Identifier: Apache-2.0
/* Converts between HTTP/2 field lists and struct rg_head. */
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "lib/base/text.h"

#include "fields.h"

#define HEADERS_STEP 16
#define STATUS_MAX 999

static void append_field(struct fields *fields, struct rg_span name,
			 struct rg_span value)
{
	if (fields->count % HEADERS_STEP == 0)
		fields->headers = rg_realloc_array(fields->headers,
						   fields->count + HEADERS_STEP,
						   sizeof(*fields->headers));
	fields->headers[fields->count++] =
		(struct rg_header){ .name.len = name.len,
				    .value.len = value.len };
	rg_buf_append(&fields->text, name);
	rg_buf_append(&fields->text, value);
}

/* Call only after the last append_field(), which may reallocate the text. */
static void set_header_pointers(struct fields *fields)
{
	const uint8_t *cursor = fields->text.data;

	for (size_t i = 0; i < fields->count; i++) {
		struct rg_header *field = &fields->headers[i];

		field->name.data = cursor;
		field->value.data = cursor + field->name.len;
		cursor = field->value.data + field->value.len;
	}
	fields->head.headers = fields->headers;
}

void fields_copy(struct fields *fields, const struct rg_head *head)
{
	for (size_t i = 0; i < head->header_count; i++)
		append_field(fields, head->headers[i].name,
			     head->headers[i].value);
	set_header_pointers(fields);
	fields->head.header_count = fields->count;
}

void fields_add(struct fields *fields, struct rg_span name,
		struct rg_span value)
{
	fields->too_large |=
		fields->count == FIELDS_MAX - 1 ||
		fields->text.len + fields->cookie.len + name.len + value.len >
			RG_HTTP_MAX_HEAD;
	if (fields->too_large)
		return;
	/* A cookie header may be split: RFC 9113, section 8.2.3. */
	if (rg_span_equal_str(name, "cookie")) {
		if (fields->cookie.len && value.len)
			rg_buf_append_str(&fields->cookie, "; ");
		rg_buf_append(&fields->cookie, value);
		return;
	}
	append_field(fields, name, value);
}

/*
 * Stores a pseudo-header, content-length or expect in @fields. Returns true if
 * @field stays in the head as a header; :authority becomes host.
 */
static bool parse_field(struct fields *fields, struct rg_header *field)
{
	struct rg_head *head = &fields->head;
	uint64_t number;

	if (rg_span_equal_str(field->name, ":authority")) {
		field->name = rg_span_from_str("host");
		return true;
	}
	/* Drop a host header that only repeats :authority. */
	if (rg_span_equal_str(field->name, "host"))
		return !rg_span_equal(rg_head_find_header(head, "host"),
				      field->value);
	if (rg_span_equal_str(field->name, ":method"))
		head->method = field->value;
	else if (rg_span_equal_str(field->name, ":path"))
		head->target = field->value;
	else if (rg_span_equal_str(field->name, ":status") &&
		 !rg_parse_uint(field->value, STATUS_MAX, &number))
		head->status = number;
	else if (rg_span_equal_str(field->name, "content-length") &&
		 !rg_parse_uint(field->value, INT64_MAX, &number))
		head->length = (int64_t)number;
	else if (rg_span_equal_str(field->name, "expect") &&
		 rg_span_equal_str(field->value, "100-continue"))
		fields->expects_continue = true;
	else
		return field->name.data[0] != ':' &&
		       !rg_header_is_hop_by_hop(field->name);
	return false;
}

void fields_finish(struct fields *fields, bool ends_stream)
{
	struct rg_head *head = &fields->head;

	/* One more element, for the joined cookie header. */
	fields->headers = rg_realloc_array(fields->headers, fields->count + 1,
					   sizeof(*fields->headers));
	set_header_pointers(fields);
	head->length = ends_stream ? RG_LENGTH_NO_BODY : RG_LENGTH_STREAMED;
	for (size_t i = 0; i < fields->count; i++) {
		struct rg_header field = fields->headers[i];

		if (parse_field(fields, &field))
			fields->headers[head->header_count++] = field;
	}
	if (fields->cookie.len)
		fields->headers[head->header_count++] = (struct rg_header){
			.name = rg_span_from_str("cookie"),
			.value = rg_buf_to_span(&fields->cookie),
		};
}

int fields_check(const struct fields *fields, bool are_trailers)
{
	const struct rg_head *head = &fields->head;

	if (fields->too_large)
		return rg_http_set_too_large_error();
	return are_trailers ?
		       rg_headers_check(head->headers, head->header_count) :
		       rg_head_check(head);
}

void fields_free(struct fields *fields)
{
	free(fields->headers);
	rg_buf_free(&fields->text);
	rg_buf_free(&fields->cookie);
	*fields = (struct fields){ 0 };
}

static void add_list_item(struct field_list *list, struct rg_span name,
			  struct rg_span value)
{
	list->items[list->count++] = (nghttp2_nv){
		.name = (uint8_t *)name.data,
		.namelen = name.len,
		.value = (uint8_t *)value.data,
		.valuelen = value.len,
	};
}

static void add_list_string(struct field_list *list, const char *name,
			    const char *value)
{
	add_list_item(list, rg_span_from_str(name), rg_span_from_str(value));
}

void field_list_init(struct field_list *list, const struct rg_head *head,
		     bool tls)
{
	const bool is_request = head->method.len;

	list->count = 0;
	if (is_request) {
		add_list_item(list, rg_span_from_str(":method"), head->method);
		add_list_string(list, ":scheme", tls ? "https" : "http");
		add_list_item(list, rg_span_from_str(":authority"),
			      rg_head_find_header(head, "host"));
		add_list_item(list, rg_span_from_str(":path"), head->target);
	} else if (head->status) {
		snprintf(list->status, sizeof(list->status), "%u",
			 head->status);
		add_list_string(list, ":status", list->status);
	}
	for (size_t i = 0; i < head->header_count; i++)
		if (!is_request ||
		    !rg_span_equal_str(head->headers[i].name, "host"))
			add_list_item(list, head->headers[i].name,
				      head->headers[i].value);
	if ((is_request || head->status) && head->length >= 0) {
		snprintf(list->length, sizeof(list->length), "%" PRId64,
			 head->length);
		add_list_string(list, "content-length", list->length);
	}
	/* callout always accepts trailers, and gRPC requires this header. */
	if (is_request)
		add_list_string(list, "te", "trailers");
}

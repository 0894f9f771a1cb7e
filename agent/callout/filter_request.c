// SPDX-License-Identifier: Apache-2.0
/*
 * Rewrites the request headers with which an app could get a response whose
 * credential the filter cannot find.
 */
#include <sys/param.h>

#include "escape.h"
#include "filter.h"
#include "header_list.h"

/*
 * The margin appears in the user's report, so it is rounded up to hide the
 * secret's length.
 */
#define MARGIN_UNIT 4096

/*
 * Brotli and zstd are decoded but never requested, because their windows are
 * large. A range of a compressed body cannot be decoded at all.
 */
static bool is_acceptable_coding(struct rg_span item, bool has_range)
{
	const struct rg_span coding = header_pop_item(&item, ';');

	return header_token_is(coding, "identity") ||
	       (!has_range && (header_token_is(coding, "gzip") ||
			       header_token_is(coding, "deflate")));
}

/* Appends the acceptable items of @list to @out, or nothing if all are. */
static void rewrite_codings(struct rg_buf *out, struct rg_span list,
			    bool has_range)
{
	const size_t start = out->len;
	bool changed = false;

	while (list.len) {
		const struct rg_span item = header_pop_item(&list, ',');

		if (!is_acceptable_coding(item, has_range)) {
			changed = true;
			continue;
		}
		rg_buf_append_str(out, out->len > start ? ", " : "");
		rg_buf_append(out, item);
	}
	if (!changed)
		out->len = start;
	else if (out->len == start)
		rg_buf_append_str(out, "identity");
}

/* Other units, such as "items=0-9", count whole records. */
static bool is_byte_range(const struct rg_header *header)
{
	return (rg_span_equal_str(header->name, "range") ||
		rg_span_equal_str(header->name, "x-ms-range")) &&
	       header_starts_with(header->value, "bytes");
}

static bool is_coding_list(struct rg_span name)
{
	return rg_span_equal_str(name, "accept-encoding") ||
	       rg_span_equal_str(name, "grpc-accept-encoding") ||
	       rg_span_equal_str(name, "connect-accept-encoding");
}

/* Returns false to drop @header. Appends any new value to request_values. */
static bool rewrite_header(struct filter *filter,
			   const struct rg_header *header, bool has_range)
{
	const uint64_t margin =
		roundup(filter->mask->max_pattern_length * ESCAPE_LENGTH_MAX,
			MARGIN_UNIT);

	/*
	 * Drop a range that cannot be widened, and any further one. With no
	 * range the tool sends the whole resource, which is a valid response to
	 * a range request.
	 */
	if (has_range && is_byte_range(header))
		return !filter->range.margin &&
		       range_widen(&filter->range, header->value, margin,
				   &filter->request_values);
	if (is_coding_list(header->name))
		rewrite_codings(&filter->request_values, header->value,
				has_range);
	return !rg_span_equal_str(header->name, "sec-websocket-extensions");
}

void filter_rewrite_request(struct filter *filter, struct rg_head *head,
			    struct rg_header *headers)
{
	struct rg_buf *values = &filter->request_values;
	bool has_range = false;
	size_t count = 0, offset = 0;

	filter->is_head_request = rg_span_equal_str(head->method, "HEAD");
	if (filter->is_head_request || rg_span_equal_str(head->method, "GET"))
		for (size_t i = 0; i < head->header_count; i++)
			has_range |= is_byte_range(&headers[i]);
	for (size_t i = 0; i < head->header_count; i++) {
		const size_t start = values->len;

		if (!rewrite_header(filter, &headers[i], has_range))
			continue;
		headers[count] = headers[i];
		if (values->len > start)
			headers[count].value =
				RG_SPAN(NULL, values->len - start);
		count++;
	}
	head->header_count = count;
	/* @values can no longer be reallocated, so set the pointers now. */
	for (size_t i = 0; i < count; i++) {
		if (headers[i].value.data || !headers[i].value.len)
			continue;
		headers[i].value.data = values->data + offset;
		offset += headers[i].value.len;
	}
}

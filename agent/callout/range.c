// SPDX-License-Identifier: Apache-2.0
/* Widens a request's byte range, and narrows the response (RFC 9110, 14). */
#include <inttypes.h>
#include <sys/param.h>

#include "lib/base/text.h"

#include "header_list.h"
#include "range.h"

static bool pop_number(struct rg_span *text, char separator, uint64_t *number)
{
	return !rg_parse_uint(header_pop_item(text, separator), INT64_MAX,
			      number);
}

static bool parse_range(struct byte_range *range, struct rg_span text)
{
	struct rg_span first;

	if (!header_token_is(header_pop_item(&text, '='), "bytes") ||
	    !rg_span_split(&text, '-', &first))
		return false;
	range->is_suffix = !first.len;
	range->last = INT64_MAX;
	if (first.len && rg_parse_uint(first, INT64_MAX, &range->first))
		return false;
	if (first.len && !text.len)
		return true;
	return !rg_parse_uint(text, INT64_MAX, &range->last) &&
	       range->first <= range->last;
}

bool range_widen(struct byte_range *range, struct rg_span value,
		 uint64_t margin, struct rg_buf *out)
{
	struct byte_range parsed = { .margin = margin };

	if (!parse_range(&parsed, value))
		return false;
	*range = parsed;
	rg_buf_append_str(out, "bytes=");
	if (!range->is_suffix)
		rg_buf_printf(out, "%" PRIu64,
			      range->first - MIN(range->first, margin));
	rg_buf_append_str(out, "-");
	if (range->is_suffix || range->last < INT64_MAX)
		rg_buf_printf(out, "%" PRIu64,
			      MIN(range->last + margin, (uint64_t)INT64_MAX));
	return true;
}

int range_narrow(const struct byte_range *range, struct rg_span value,
		 struct body_slice *slice, struct rg_buf *out)
{
	uint64_t sent_first, sent_last, size, first, end;

	if (!header_token_is(header_pop_item(&value, ' '), "bytes") ||
	    !pop_number(&value, '-', &sent_first) ||
	    !pop_number(&value, '/', &sent_last) || sent_last < sent_first)
		return rg_set_error(
			-EBADMSG, "a 206 response has no valid content-range");
	size = sent_last + 1;
	if (!rg_span_equal_str(value, "*") &&
	    (rg_parse_uint(value, INT64_MAX, &size) || size <= sent_last))
		return rg_set_error(-EBADMSG,
				    "a content-range has no valid size");

	first = range->is_suffix ? size - MIN(size, range->last) : range->first;
	end = range->is_suffix ? size : MIN(size, range->last + 1);
	if (first >= size) {
		*slice = (struct body_slice){ 0 };
		rg_buf_printf(out, "bytes */%" PRIu64, size);
		return 0;
	}
	/*
	 * A tool may send less than it was asked for. Keep a full margin inside
	 * each edge of what it sent, except at the resource's start or end.
	 */
	if (sent_first)
		first = MAX(first, sent_first + range->margin);
	if (sent_last + 1 < size)
		end = MIN(end,
			  sent_last + 1 - MIN(sent_last + 1, range->margin));
	if (first >= end)
		return rg_set_error(
			-EBADMSG,
			"bytes %" PRIu64 "-%" PRIu64
			" do not cover the range with a margin of %" PRIu64,
			sent_first, sent_last, range->margin);
	*slice = (struct body_slice){ first - sent_first, end - first };
	rg_buf_printf(out, "bytes %" PRIu64 "-%" PRIu64 "/%.*s", first, end - 1,
		      RG_SPAN_ARG(value));
	return 0;
}

struct rg_span body_slice_trim(struct body_slice *slice, struct rg_span bytes)
{
	const size_t skipped = MIN(slice->offset, bytes.len);
	const size_t length = MIN(slice->length, bytes.len - skipped);

	slice->offset -= skipped;
	slice->length -= length;
	return length ? RG_SPAN(bytes.data + skipped, length) :
			RG_SPAN(NULL, 0);
}

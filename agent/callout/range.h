/* SPDX-License-Identifier: Apache-2.0 */
/*
 * An app could use byte ranges to split a secret into pieces that match no
 * pattern. So each range is widened by a margin on both sides, which is
 * searched and then discarded.
 */
#ifndef CALLOUT_RANGE_H
#define CALLOUT_RANGE_H

#include "lib/base/base.h"

struct byte_range {
	uint64_t margin; /* 0 unless the request has a range */
	uint64_t first; /* as the app requested, without the margin */
	uint64_t last; /* inclusive; INT64_MAX for the resource's end */
	bool is_suffix; /* @last is then a count of bytes */
};

/* The part of a 206 response's body that the app gets. */
struct body_slice {
	uint64_t offset;
	uint64_t length; /* 0 if the app's range is past the resource's end */
};

/**
 * range_widen() - Parse a request's single byte range, and add margins to it.
 * @range: Set on success.
 * @value: The app's Range header.
 * @margin: The bytes to add on each side.
 * @out: Receives the header's value for the tool, on success.
 *
 * Return: false for several ranges, or a malformed one.
 */
bool range_widen(struct byte_range *range, struct rg_span value,
		 uint64_t margin, struct rg_buf *out);

/**
 * range_narrow() - Find the app's range in the tool's 206 response.
 * @range: From range_widen().
 * @value: The tool's Content-Range header.
 * @slice: Set on success.
 * @out: Receives the header's value for the app.
 *
 * Return: 0, or -EBADMSG if no part of the range came with its margins.
 */
int range_narrow(const struct byte_range *range, struct rg_span value,
		 struct body_slice *slice, struct rg_buf *out);

/**
 * body_slice_trim() - Trim the next piece of a body.
 * @slice: Advanced past @bytes.
 * @bytes: The piece.
 *
 * Return: The part of @bytes that lies in the slice.
 */
struct rg_span body_slice_trim(struct body_slice *slice, struct rg_span bytes);

#endif

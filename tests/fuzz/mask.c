// SPDX-License-Identifier: Apache-2.0
/*
 * The first byte is the size of the pieces in which a tool sends the rest: as a
 * body, as WebSocket frames and as gRPC messages. A body keeps its length and
 * never holds the secret. The rest is also read as a credential and as ranges.
 */
#include <sys/param.h>

#include "callout/mask_framed.h"
#include "callout/range.h"

#include "fuzz.h"

#define SECRET "s3%2F\\&+/t"
#define MARGIN 4096
#define CREDENTIAL_LENGTH_MAX 256

static struct mask mask;

static struct rg_span pop_piece(struct rg_span *remaining, size_t piece_size)
{
	const struct rg_span piece =
		RG_SPAN(remaining->data, MIN(remaining->len, piece_size));

	*remaining = RG_SPAN(remaining->data + piece.len,
			     remaining->len - piece.len);
	return piece;
}

static void check_body(struct rg_span body, size_t piece_size)
{
	struct mask_stream stream = { .mask = &mask };
	rg_autobuf struct rg_buf out = { 0 };

	for (struct rg_span remaining = body; remaining.len;) {
		const struct rg_span piece = pop_piece(&remaining, piece_size);

		rg_buf_append(&out,
			      mask_stream_push(&stream, piece, !remaining.len));
	}
	assert(out.len == body.len);
	assert(!memmem(rg_buf_to_str(&out), out.len, SECRET, strlen(SECRET)));
	mask_stream_free(&stream);
}

static void read_frames(typeof(mask_grpc_messages) *mask_frames,
			struct rg_span remaining, size_t piece_size)
{
	struct framed_stream stream = { .payload.mask = &mask };
	rg_autobuf struct rg_buf out = { 0 };
	int err = 0;

	while (!err && remaining.len)
		for (struct rg_span piece = pop_piece(&remaining, piece_size);
		     !err && piece.len; out.len = 0)
			err = mask_frames(&stream, &piece, &out);
	framed_stream_free(&stream);
}

static void check_credential(struct rg_span value)
{
	rg_autobuf struct rg_buf out = { 0 };
	struct mask credential_mask = { 0 };

	if (value.len < MASK_LENGTH_MIN || value.len > CREDENTIAL_LENGTH_MAX)
		return;
	mask_add_credential(&credential_mask, value);
	mask_append(&credential_mask, &out, value);
	assert(out.data[0] == '*');
	mask_free(&credential_mask);
}

/* The app's Range header, then a newline, then the tool's Content-Range. */
static void check_ranges(struct rg_span text)
{
	const uint8_t *newline = memchr(text.data, '\n', text.len);
	rg_autobuf struct rg_buf out = { 0 };
	struct byte_range range;
	struct body_slice slice;

	if (newline &&
	    range_widen(&range, pop_piece(&text, newline - text.data), MARGIN,
			&out) &&
	    !range_narrow(&range, RG_SPAN(text.data + 1, text.len - 1), &slice,
			  &out))
		assert(slice.length <= range.last - range.first + 1);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
	struct rg_span remaining;

	if (!size)
		return 0;
	if (!mask.pattern_count)
		mask_add_credential(&mask, rg_span_from_str(SECRET));
	remaining = RG_SPAN(data + 1, size - 1);
	check_body(remaining, data[0] + 1);
	read_frames(mask_websocket_frames, remaining, data[0] + 1);
	read_frames(mask_grpc_messages, remaining, data[0] + 1);
	check_credential(remaining);
	check_ranges(remaining);
	return 0;
}

/* SPDX-License-Identifier: Apache-2.0 */
/* Masks an injected credential in a tool's response to the app. */
#ifndef CALLOUT_FILTER_H
#define CALLOUT_FILTER_H

#include "decoder.h"
#include "mask_framed.h"
#include "peer.h"
#include "range.h"

/* Brotli and zstd decoders per request. Each can use 16 MiB. */
#define MAX_LARGE_DECODERS 4

/* A body goes through the decoder, then the mask, then the slice. */
struct filter {
	const struct mask *mask;
	unsigned int *large_decoder_count; /* shared within the request */

	struct rg_buf request_values; /* rewritten request header values */
	struct byte_range range;
	bool is_head_request;

	struct rg_head head; /* the response's, and later its trailers */
	struct rg_header *headers;
	struct rg_buf header_text;
	struct rg_buf content_range;

	struct decoder *decoder; /* NULL for a body with no coding */
	struct rg_span unmasked; /* in @frames_input, or the decoder's output */
	struct rg_buf frames_input;
	/* NULL for an unframed body, which uses only @frames.payload. */
	int (*mask_frames)(struct framed_stream *stream, struct rg_span *input,
			   struct rg_buf *out);
	struct framed_stream frames;
	struct rg_buf frames_output;
	size_t returned_length; /* of @frames_output */
	struct body_slice slice;
	/* The tool's trailers; NULL until its body has ended. */
	const struct rg_head *trailers;

	size_t expanded_length; /* since the filter last yielded */
	struct event *resume_timer;
};

/**
 * filter_new() - Create the filter for one call.
 * @mask: Must outlive the filter.
 * @large_decoder_count: Shared by the filters of one request.
 *
 * Return: A filter, to be freed with filter_free().
 */
struct filter *filter_new(const struct mask *mask,
			  unsigned int *large_decoder_count);

/**
 * filter_rewrite_request() - Make the tool's response searchable.
 * @filter: Owns the header values that change.
 * @head: The request, before it is recorded. Its header count may decrease.
 * @headers: @head's array, edited in place.
 *
 * Restricts the accepted codings, widens a byte range, and removes WebSocket
 * extensions.
 */
void filter_rewrite_request(struct filter *filter, struct rg_head *head,
			    struct rg_header *headers);

/**
 * filter_read() - Read the next part of the response, decoded and masked.
 * @filter: The call's filter.
 * @upstream: The exchange with the tool.
 * @part: Valid until the next call. After RG_MESSAGE_PART_NONE, the tool's
 *   connection is served when there may be more.
 *
 * Return: As exchange_read(), with the credential masked in rg_get_error(), or
 * -EBADMSG for a response that cannot be searched.
 */
int filter_read(struct filter *filter, struct exchange *upstream,
		struct rg_message_part *part);

/**
 * filter_get_memory_size() - Get the memory to charge to the request.
 * @filter: The call's filter.
 *
 * Return: The bytes used by the decoder and by buffered messages.
 */
size_t filter_get_memory_size(const struct filter *filter);

/**
 * filter_set_sibling_memory() - Set the memory usage of the other filters.
 * @filter: The call's filter.
 * @bytes: The sum of filter_get_memory_size() for the request's other calls.
 */
void filter_set_sibling_memory(struct filter *filter, size_t bytes);

/**
 * filter_free() - Free a filter, discarding the bytes that it held back.
 * @filter: May be NULL.
 */
void filter_free(struct filter *filter);

#endif

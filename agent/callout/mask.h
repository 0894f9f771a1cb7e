/* SPDX-License-Identifier: Apache-2.0 */
/* Overwrites a secret wherever it occurs in bytes, keeping their length. */
#ifndef CALLOUT_MASK_H
#define CALLOUT_MASK_H

#include <limits.h>

#include "lib/base/base.h"

/* A shorter pattern would match by chance, and so reveal the secret's bytes. */
#define MASK_LENGTH_MIN 8

/**
 * mask_fold_byte() - Normalize a byte for comparison.
 * @byte: A byte of a pattern or of the text.
 *
 * Header names are lower-cased in transit, and a form encodes a space as '+'.
 *
 * Return: @byte in lower case, or a space for '+'.
 */
static inline uint8_t mask_fold_byte(uint8_t byte)
{
	if (byte >= 'A' && byte <= 'Z')
		return byte + ('a' - 'A');
	return byte == '+' ? ' ' : byte;
}

struct mask_pattern {
	struct rg_buf text; /* folded */
	/* Repeated over a match: asterisks, in the same encoding as @text. */
	const char *filler;
	bool is_encoded; /* base64 or hexadecimal */
	bool has_space;
};

/* The forms in which one secret can occur. It is empty when zeroed. */
struct mask {
	struct mask_pattern *patterns;
	size_t pattern_count;
	size_t max_pattern_length;
	/* Whether a pattern starts with each folded byte. */
	bool first_bytes[UINT8_MAX + 1];
	/* A bit for each pair of unfolded bytes at which a match can start. */
	uint8_t first_pairs[UINT8_MAX + 1][(UINT8_MAX + 1) / CHAR_BIT];
};

/* Masks text that arrives in pieces. Zero it, then set @mask. */
struct mask_stream {
	const struct mask *mask;
	/* The input, from the first offset at which a match can still start. */
	struct rg_buf original;
	struct rg_buf masked; /* the same bytes, with the matches so far */
	size_t released_length; /* bytes of @masked already returned */
};

/**
 * mask_add_text() - Add a text, and its base64 and hexadecimal encodings.
 * @mask: The mask to extend.
 * @text: Ignored if shorter than MASK_LENGTH_MIN.
 */
void mask_add_text(struct mask *mask, struct rg_span text);

/**
 * mask_add_credential() - Add a credential and each secret part of it.
 * @mask: The mask to extend.
 * @value: A header's or parameter's value, such as "Bearer abc".
 */
void mask_add_credential(struct mask *mask, struct rg_span value);

/**
 * mask_free() - Wipe and free the patterns.
 * @mask: The mask, which is empty afterwards.
 */
void mask_free(struct mask *mask);

/**
 * mask_append() - Append a complete text with every match overwritten.
 * @mask: The patterns.
 * @out: Grows by exactly @text's length.
 * @text: Must not point into @out.
 */
void mask_append(const struct mask *mask, struct rg_buf *out,
		 struct rg_span text);

/**
 * mask_stream_push() - Mask the next piece of a text.
 * @stream: The text so far.
 * @bytes: The piece, which may be empty.
 * @is_last: The text ends here; the next push starts another.
 *
 * Return: The bytes that can be passed on, valid until the next push. The rest,
 * a suffix that starts as a pattern does, is held back.
 */
struct rg_span mask_stream_push(struct mask_stream *stream,
				struct rg_span bytes, bool is_last);

/**
 * mask_stream_get_held_length() - Count the bytes that are held back.
 * @stream: The stream.
 *
 * Return: The bytes that were pushed and have not been returned.
 */
static inline size_t
mask_stream_get_held_length(const struct mask_stream *stream)
{
	return stream->original.len - stream->released_length;
}

/**
 * mask_stream_free() - Wipe and free the bytes that are held back.
 * @stream: The stream.
 */
void mask_stream_free(struct mask_stream *stream);

#endif

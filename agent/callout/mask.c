// SPDX-License-Identifier: Apache-2.0
/* Finds and overwrites a mask's patterns, in a whole text or in a stream. */
#include <sys/param.h>

#include "escape.h"
#include "mask.h"

/*
 * An app can observe whether the end of a piece was held back, and may be able
 * to choose that end through a tool that echoes its input. If only a true
 * prefix of a pattern were held, the app could guess the secret one byte at a
 * time. So the decision to hold compares only this many bytes of a pattern.
 */
#define HOLD_PREFIX_LENGTH 3
/* A set has several offsets only if the pattern contains '%', '\' or '&'. */
#define OFFSETS_MAX 32

/* The offsets in a text at which a prefix of a pattern can end. */
struct offset_set {
	size_t items[OFFSETS_MAX];
	size_t count;
};

struct comparison {
	size_t match_length; /* in the text; 0 without a match */
	size_t prefix_length; /* the bytes of the pattern that matched */
	bool truncated; /* more text could complete a match */
	bool prefix_truncated; /* the same, within HOLD_PREFIX_LENGTH */
};

/*
 * The result of scan_text(). An offset that does not apply is the text's
 * length.
 */
struct scan_result {
	size_t undecided_offset; /* the first where a match may still start */
	size_t hold_offset; /* the first byte that is held back */
};

static void add_offset(struct offset_set *set, size_t offset)
{
	for (size_t i = 0; i < set->count; i++)
		if (set->items[i] == offset)
			return;
	if (set->count < OFFSETS_MAX)
		set->items[set->count++] = offset;
}

/* Fills @next with the offsets just past @expected. True if @text ran out. */
static bool match_byte(const struct offset_set *current,
		       struct offset_set *next, struct rg_span text,
		       uint8_t expected)
{
	struct escape_decodings decodings;
	bool truncated = false;

	next->count = 0;
	for (size_t i = 0; i < current->count; i++) {
		const size_t offset = current->items[i];

		escape_read(&decodings,
			    RG_SPAN(text.data + offset, text.len - offset));
		truncated |= decodings.truncated;
		for (size_t j = 0; j < decodings.count; j++)
			if (mask_fold_byte(decodings.items[j].byte) == expected)
				add_offset(next,
					   offset + decodings.items[j].length);
	}
	return truncated;
}

/* Matches @pattern at the start of @text, where any byte may be escaped. */
static struct comparison compare_pattern(const struct mask_pattern *pattern,
					 struct rg_span text)
{
	struct comparison result = { 0 };
	struct offset_set sets[2];
	const struct offset_set *ends = &sets[0];

	sets[0].items[0] = 0;
	sets[0].count = 1;
	for (size_t i = 0; i < pattern->text.len; i++) {
		struct offset_set *next = &sets[(i + 1) % 2];

		result.truncated |=
			match_byte(ends, next, text, pattern->text.data[i]);
		if (i < HOLD_PREFIX_LENGTH)
			result.prefix_truncated = result.truncated;
		if (!next->count)
			return result;
		result.prefix_length++;
		ends = next;
	}
	for (size_t i = 0; i < ends->count; i++)
		result.match_length = MAX(result.match_length, ends->items[i]);
	return result;
}

/*
 * Whether @text could be an incomplete match. Uses only its length and byte
 * classes, never the pattern's bytes: see HOLD_PREFIX_LENGTH.
 */
static bool could_be_incomplete(const struct mask_pattern *pattern,
				struct rg_span text)
{
	size_t limit = pattern->text.len;

	if (text.len >= limit * ESCAPE_LENGTH_MAX)
		return false;
	for (size_t i = 0; i < text.len; i++) {
		const uint8_t byte = text.data[i];

		if (i >= limit || byte < ' ' ||
		    (byte == ' ' && !pattern->has_space))
			return false;
		if (escape_is_introducer(byte))
			limit += ESCAPE_LENGTH_MAX - 1;
	}
	return text.len < limit;
}

/*
 * Encoded patterns start with many different bytes. Holding each of those would
 * delay most pieces, so their first bytes pass, and only the rest is masked.
 */
static bool must_hold(const struct mask_pattern *pattern,
		      const struct comparison *comparison, struct rg_span text)
{
	if (comparison->match_length)
		return false;
	if (comparison->prefix_length >= HOLD_PREFIX_LENGTH)
		return could_be_incomplete(pattern, text);
	return comparison->prefix_truncated && !pattern->is_encoded;
}

static void overwrite_match(uint8_t *masked, size_t length, const char *filler)
{
	const size_t filler_length = strlen(filler);

	for (size_t i = 0; i < length; i++)
		masked[i] = filler[i % filler_length];
}

/* A fast filter. If it returns true, @decodings describes @text's start. */
static bool can_start_match(const struct mask *mask, struct rg_span text,
			    struct escape_decodings *decodings)
{
	if (text.len > 1 &&
	    !(mask->first_pairs[text.data[0]][text.data[1] / CHAR_BIT] &
	      1U << text.data[1] % CHAR_BIT))
		return false;
	escape_read(decodings, text);
	for (size_t i = 0; i < decodings->count; i++)
		if (mask->first_bytes[mask_fold_byte(decodings->items[i].byte)])
			return true;
	return decodings->truncated;
}

static bool can_start_pattern(const struct mask_pattern *pattern,
			      const struct escape_decodings *decodings)
{
	for (size_t i = 0; i < decodings->count; i++)
		if (mask_fold_byte(decodings->items[i].byte) ==
		    pattern->text.data[0])
			return true;
	return decodings->truncated;
}

/* Searches @text but overwrites @masked, so that matches may overlap. */
static struct scan_result scan_text(const struct mask *mask,
				    struct rg_span text, uint8_t *masked,
				    bool is_last)
{
	struct scan_result result = { text.len, text.len };

	for (size_t offset = 0; offset < result.hold_offset; offset++) {
		const struct rg_span rest =
			RG_SPAN(text.data + offset, text.len - offset);
		struct escape_decodings decodings;

		if (!can_start_match(mask, rest, &decodings))
			continue;
		/* In reverse, so the first pattern's filler is written last. */
		for (size_t i = mask->pattern_count; i--;) {
			const struct mask_pattern *pattern = &mask->patterns[i];
			struct comparison comparison;

			if (!can_start_pattern(pattern, &decodings))
				continue;
			comparison = compare_pattern(pattern, rest);
			if (comparison.match_length)
				overwrite_match(masked + offset,
						comparison.match_length,
						pattern->filler);
			if (is_last)
				continue;
			if (must_hold(pattern, &comparison, rest))
				result.hold_offset = offset;
			if (comparison.truncated ||
			    result.hold_offset == offset)
				result.undecided_offset =
					MIN(result.undecided_offset, offset);
		}
	}
	return result;
}

void mask_append(const struct mask *mask, struct rg_buf *out,
		 struct rg_span text)
{
	if (!text.len)
		return;
	rg_buf_append(out, text);
	scan_text(mask, text, out->data + out->len - text.len, true);
}

struct rg_span mask_stream_push(struct mask_stream *stream,
				struct rg_span bytes, bool is_last)
{
	const size_t start = stream->released_length;
	struct scan_result result;
	struct rg_span released;

	rg_buf_append(&stream->original, bytes);
	rg_buf_append(&stream->masked, bytes);
	if (!stream->original.len)
		return RG_SPAN(NULL, 0);
	result = scan_text(stream->mask, rg_buf_to_span(&stream->original),
			   stream->masked.data, is_last);
	released = RG_SPAN(stream->masked.data + start,
			   MAX(result.hold_offset, start) - start);
	stream->released_length += released.len - result.undecided_offset;
	rg_buf_consume(&stream->original, result.undecided_offset);
	rg_buf_consume(&stream->masked, result.undecided_offset);
	return released;
}

void mask_stream_free(struct mask_stream *stream)
{
	rg_buf_free(&stream->original);
	rg_buf_free(&stream->masked);
}

// SPDX-License-Identifier: Apache-2.0
/* Derives from a credential the patterns that a response is searched for. */
#include <ctype.h>
#include <strings.h>
#include <sys/param.h>

#include "lib/base/lines.h"
#include "lib/base/text.h"

#include "escape.h"
#include "mask.h"

/* Shorter values of "name=value" lists, and user names, are seldom secret. */
#define PARAMETER_LENGTH_MIN 16
#define KEY_AS_USER_LENGTH_MIN 20
#define BASE64_GROUP_BYTES 3
#define BASE64_DIGIT_BITS 6

/* Adds a pattern's first two bytes to the tables for can_start_match(). */
static void index_pattern(struct mask *mask, const uint8_t *text)
{
	mask->first_bytes[text[0]] = true;
	for (unsigned int first = 0; first <= UINT8_MAX; first++) {
		uint8_t *row = mask->first_pairs[first];

		if (escape_is_introducer(first))
			memset(row, UINT8_MAX, sizeof(mask->first_pairs[0]));
		if (mask_fold_byte(first) != text[0])
			continue;
		for (unsigned int second = 0; second <= UINT8_MAX; second++)
			if (escape_is_introducer(second) ||
			    mask_fold_byte(second) == text[1])
				row[second / CHAR_BIT] |= 1U
							  << second % CHAR_BIT;
	}
}

static void add_pattern(struct mask *mask, struct rg_span text,
			const char *filler)
{
	struct mask_pattern pattern = { .filler = filler,
					.is_encoded = filler[0] != '*' };

	rg_buf_append(&pattern.text, text);
	for (size_t i = 0; i < text.len; i++) {
		pattern.text.data[i] = mask_fold_byte(text.data[i]);
		pattern.has_space |= pattern.text.data[i] == ' ';
	}
	for (size_t i = 0; i < mask->pattern_count; i++) {
		if (rg_span_equal(rg_buf_to_span(&mask->patterns[i].text),
				  rg_buf_to_span(&pattern.text))) {
			rg_buf_free(&pattern.text);
			return;
		}
	}
	mask->patterns = rg_realloc_array(
		mask->patterns, mask->pattern_count + 1, sizeof(pattern));
	mask->patterns[mask->pattern_count++] = pattern;
	mask->max_pattern_length = MAX(mask->max_pattern_length, text.len);
	index_pattern(mask, pattern.text.data);
}

/*
 * Adds the base64 and base64url digits that depend only on @text, when @text
 * starts @alignment bytes into a three-byte group.
 */
static void add_base64_patterns(struct mask *mask, struct rg_span text,
				size_t alignment)
{
	/* "Kioq" is "***", rotated to start at the first of those digits. */
	static const char *const fillers[] = { "Kioq", "oqKi", "qKio" };
	const size_t start = howmany(alignment * CHAR_BIT, BASE64_DIGIT_BITS);
	const size_t end =
		(alignment + text.len) * CHAR_BIT / BASE64_DIGIT_BITS;
	rg_autobuf struct rg_buf aligned = { 0 }, encoded = { 0 };
	struct rg_span digits;

	rg_buf_append(&aligned, RG_SPAN("**", alignment));
	rg_buf_append(&aligned, text);
	rg_buf_append_base64(&encoded, rg_buf_to_span(&aligned));
	digits = RG_SPAN(encoded.data + start, end - start);
	add_pattern(mask, digits, fillers[alignment]);
	for (size_t i = start; i < end; i++) {
		if (encoded.data[i] == '+')
			encoded.data[i] = '-';
		else if (encoded.data[i] == '/')
			encoded.data[i] = '_';
	}
	add_pattern(mask, digits, fillers[alignment]);
}

/* JSON escapes a whole UTF-8 character, which escape_read() does not decode. */
static void add_json_pattern(struct mask *mask, struct rg_span text)
{
	rg_autobuf struct rg_buf escaped = { 0 };

	if (!rg_is_utf8(text))
		return;
	for (size_t i = 0; i < text.len;) {
		const uint8_t lead = text.data[i++];
		/* The UTF-8 sequence's length, or 0 for ASCII. */
		const int length = __builtin_clz(~((uint32_t)lead << 24));
		uint32_t code = lead & 0x7fU >> length;

		for (int n = 1; n < length; n++)
			code = code << 6 | (text.data[i++] & 0x3f);
		if (!length)
			rg_buf_append(&escaped, RG_SPAN(&lead, 1));
		else if (code <= UINT16_MAX)
			rg_buf_printf(&escaped, "\\u%04x", code);
		else
			rg_buf_printf(&escaped, "\\u%04x\\u%04x",
				      0xd800 + ((code - 0x10000) >> 10),
				      0xdc00 + (code & 0x3ff));
	}
	add_pattern(mask, rg_buf_to_span(&escaped), "*");
}

void mask_add_text(struct mask *mask, struct rg_span text)
{
	rg_autobuf struct rg_buf hex = { 0 };

	if (text.len < MASK_LENGTH_MIN)
		return;
	add_pattern(mask, text, "*");
	add_json_pattern(mask, text);
	for (size_t alignment = 0; alignment < BASE64_GROUP_BYTES; alignment++)
		add_base64_patterns(mask, text, alignment);
	rg_format_hex((char *)rg_buf_reserve(&hex, 2 * text.len + 1), text);
	hex.len = 2 * text.len;
	add_pattern(mask, rg_buf_to_span(&hex), "2a");
}

static struct rg_span trim_bytes(struct rg_span text, const char *bytes)
{
	while (text.len && strchr(bytes, text.data[0]))
		text = RG_SPAN(text.data + 1, text.len - 1);
	while (text.len && strchr(bytes, text.data[text.len - 1]))
		text.len--;
	return text;
}

/*
 * Adds the decoded "user:password", and the password. Responses legitimately
 * contain an account's name, so the user is added only if it looks like a key,
 * as for APIs that take "KEY:" or "KEY:x-oauth-basic".
 */
static void add_basic_credential(struct mask *mask, struct rg_span token)
{
	rg_autobuf struct rg_buf decoded = { 0 };
	struct rg_span password, user;

	if (rg_buf_decode_base64(&decoded, token) || !decoded.len)
		return;
	password = trim_bytes(rg_buf_to_span(&decoded), "\r\n");
	mask_add_text(mask, password);
	if (!rg_span_split(&password, ':', &user))
		return;
	mask_add_text(mask, password);
	if (password.len < MASK_LENGTH_MIN ||
	    (user.len >= KEY_AS_USER_LENGTH_MIN &&
	     !memchr(user.data, '@', user.len)))
		mask_add_text(mask, user);
}

/*
 * Adds the values of a list such as "session=abc; theme=dark" or 'token="abc"'.
 */
static void add_parameter_values(struct mask *mask, struct rg_span list)
{
	struct rg_span name;

	while (rg_span_split(&list, '=', &name)) {
		struct rg_span value = RG_SPAN(list.data, 0);

		while (value.len < list.len &&
		       !strchr(";,&", list.data[value.len]))
			value.len++;
		list = RG_SPAN(list.data + value.len, list.len - value.len);
		value = trim_bytes(value, " \"");
		if (value.len >= PARAMETER_LENGTH_MIN)
			mask_add_text(mask, value);
	}
}

void mask_add_credential(struct mask *mask, struct rg_span value)
{
	struct rg_span token = value, scheme = { 0 };

	mask_add_text(mask, value);
	if (rg_span_split(&token, ' ', &scheme))
		token = trim_bytes(token, " ");
	mask_add_text(mask, token);
	mask_add_text(mask, trim_bytes(token, "="));
	add_parameter_values(mask, value);
	if (scheme.len == strlen("basic") &&
	    !strncasecmp((const char *)scheme.data, "basic", scheme.len))
		add_basic_credential(mask, token);
}

void mask_free(struct mask *mask)
{
	for (size_t i = 0; i < mask->pattern_count; i++)
		rg_buf_free(&mask->patterns[i].text);
	free(mask->patterns);
	explicit_bzero(mask, sizeof(*mask));
}

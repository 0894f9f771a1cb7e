// SPDX-License-Identifier: Apache-2.0
/* Text encodings: hex, base64, decimal, UTF-8 and terminal escaping. */
#include <inttypes.h>
#include <string.h>

#include <openssl/crypto.h>
#include <openssl/evp.h>

#include "text.h"

/* OpenSSL's base64 lengths are ints. A multiple of both 3 and 4. */
#define BASE64_CHUNK_SIZE ((size_t)3 * 4 * 1024)

char *rg_format_hex(char *out, struct rg_span bytes)
{
	static const char digits[] = "0123456789abcdef";

	for (size_t i = 0; i < bytes.len; i++) {
		out[2 * i] = digits[bytes.data[i] >> 4];
		out[2 * i + 1] = digits[bytes.data[i] & 0xf];
	}
	out[2 * bytes.len] = '\0';
	return out;
}

int rg_buf_decode_hex(struct rg_buf *buf, struct rg_span text)
{
	uint8_t *out;

	if (text.len % 2)
		return rg_set_error(
			-EINVAL, "hex text has an odd number of digits (%zu)",
			text.len);
	out = rg_buf_reserve(buf, text.len / 2);
	for (size_t i = 0; i < text.len; i += 2) {
		const int high = OPENSSL_hexchar2int(text.data[i]);
		const int low = OPENSSL_hexchar2int(text.data[i + 1]);

		if (high < 0 || low < 0)
			return rg_set_error(-EINVAL, "character %zu is not hex",
					    high < 0 ? i + 1 : i + 2);
		out[i / 2] = high << 4 | low;
	}
	buf->len += text.len / 2;
	return 0;
}

static struct rg_span pop_base64_chunk(struct rg_span *rest)
{
	const struct rg_span chunk = RG_SPAN(
		rest->data,
		rest->len < BASE64_CHUNK_SIZE ? rest->len : BASE64_CHUNK_SIZE);

	rest->data += chunk.len;
	rest->len -= chunk.len;
	return chunk;
}

void rg_buf_append_base64(struct rg_buf *buf, struct rg_span bytes)
{
	rg_buf_reserve(buf, (bytes.len + 2) / 3 * 4 + 1);
	while (bytes.len) {
		const struct rg_span chunk = pop_base64_chunk(&bytes);

		buf->len += EVP_EncodeBlock(buf->data + buf->len, chunk.data,
					    (int)chunk.len);
	}
}

int rg_buf_decode_base64(struct rg_buf *buf, struct rg_span text)
{
	uint8_t *out = rg_buf_reserve(buf, text.len);
	uint8_t reencoded[BASE64_CHUNK_SIZE + 1];
	size_t total = 0;

	while (text.len) {
		const struct rg_span chunk = pop_base64_chunk(&text);
		int len = EVP_DecodeBlock(out + total, chunk.data,
					  (int)chunk.len);

		if (len >= 3 && !text.len)
			len -= (chunk.data[chunk.len - 1] == '=') +
			       (chunk.data[chunk.len - 2] == '=');
		/* OpenSSL accepts non-canonical input, so re-encode it. */
		if (len <= 0 ||
		    !rg_span_equal(chunk,
				   RG_SPAN(reencoded,
					   EVP_EncodeBlock(reencoded,
							   out + total, len))))
			return rg_set_error(-EINVAL, "not canonical base64");
		total += len;
	}
	buf->len += total;
	return 0;
}

int rg_parse_uint(struct rg_span text, uint64_t max, uint64_t *value)
{
	bool valid = text.len == 1 || (text.len && text.data[0] != '0');
	uint64_t sum = 0;

	for (size_t i = 0; valid && i < text.len; i++) {
		const unsigned int digit = text.data[i] - '0';

		valid = digit <= 9 && !__builtin_mul_overflow(sum, 10, &sum) &&
			!__builtin_add_overflow(sum, digit, &sum);
	}
	if (!valid || sum > max)
		return rg_set_error(
			-EINVAL,
			"\"%.*s\" is not a whole number from 0 to %" PRIu64,
			RG_SPAN_ARG(text), max);
	*value = sum;
	return 0;
}

/* Returns the length of the character at @offset, or 0 if it is invalid. */
static size_t decode_utf8(struct rg_span bytes, size_t offset, uint32_t *code)
{
	static const uint32_t min_code_by_length[] = { 0, 0, 0x80, 0x800,
						       0x10000 };
	const uint8_t first = bytes.data[offset];
	size_t len;

	*code = first;
	if (first < 0x80)
		return 1;
	/* The length is the number of leading 1 bits in the first byte. */
	len = __builtin_clz(~((uint32_t)first << 24));
	if (len < 2 || len > 4 || len > bytes.len - offset)
		return 0;
	*code = first & (0x7f >> len);
	for (size_t i = 1; i < len; i++) {
		if ((bytes.data[offset + i] & 0xc0) != 0x80)
			return 0;
		*code = *code << 6 | (bytes.data[offset + i] & 0x3f);
	}
	if (*code < min_code_by_length[len] || *code > 0x10ffff ||
	    (*code >= 0xd800 && *code <= 0xdfff))
		return 0;
	return len;
}

static size_t skip_ascii(struct rg_span bytes, size_t offset)
{
	for (uint64_t word; bytes.len - offset >= sizeof(word);
	     offset += sizeof(word)) {
		memcpy(&word, bytes.data + offset, sizeof(word));
		if (word & 0x8080808080808080)
			break;
	}
	while (offset < bytes.len && bytes.data[offset] < 0x80)
		offset++;
	return offset;
}

size_t rg_get_utf8_prefix_length(struct rg_span bytes)
{
	size_t offset = 0, len = 1;
	uint32_t code;

	while (len && (offset = skip_ascii(bytes, offset)) < bytes.len) {
		len = decode_utf8(bytes, offset, &code);
		offset += len;
	}
	return offset;
}

bool rg_is_utf8(struct rg_span bytes)
{
	return rg_get_utf8_prefix_length(bytes) == bytes.len;
}

/*
 * True for C1 controls, line separators, and characters that reorder text or
 * are invisible. False for the joiners and variation selectors that emoji and
 * several scripts need.
 */
static bool is_terminal_control(uint32_t code)
{
	switch (code) {
	case 0x80 ... 0x9f:
	case 0xad:
	case 0x34f:
	case 0x61c:
	case 0x115f ... 0x1160:
	case 0x17b4 ... 0x17b5:
	case 0x180b ... 0x180f:
	case 0x200b:
	case 0x200e ... 0x200f:
	case 0x2028 ... 0x202e:
	case 0x2060 ... 0x206f:
	case 0x3164:
	case 0xfe00 ... 0xfe0d:
	case 0xfeff:
	case 0xffa0:
	case 0xfff0 ... 0xfffb:
	case 0x1bca0 ... 0x1bca3:
	case 0x1d173 ... 0x1d17a:
	case 0xe0000 ... 0xe0fff:
		return true;
	default:
		return false;
	}
}

static size_t count_printable_ascii(struct rg_span bytes, size_t start)
{
	size_t offset = start;

	while (offset < bytes.len && bytes.data[offset] >= ' ' &&
	       bytes.data[offset] <= '~')
		offset++;
	return offset - start;
}

/* Returns the number of input bytes consumed. */
static size_t append_escaped_character(struct rg_buf *buf, struct rg_span bytes,
				       size_t offset)
{
	char escape[] = "\\x00";
	uint32_t code;
	const size_t len = decode_utf8(bytes, offset, &code);

	if (len && code == '\n') {
		rg_buf_append_str(buf, "\\n");
	} else if (!len || code < 0x20 || code == 0x7f) {
		rg_format_hex(escape + 2, RG_SPAN(bytes.data + offset, 1));
		rg_buf_append_str(buf, escape);
	} else if (is_terminal_control(code)) {
		rg_buf_printf(buf, code > 0xffff ? "\\U%08x" : "\\u%04x", code);
	} else {
		rg_buf_append(buf, RG_SPAN(bytes.data + offset, len));
	}
	return len ?: 1;
}

void rg_buf_append_escaped(struct rg_buf *buf, struct rg_span bytes)
{
	for (size_t offset = 0; offset < bytes.len;) {
		const size_t printable_len =
			count_printable_ascii(bytes, offset);

		rg_buf_append(buf, RG_SPAN(bytes.data + offset, printable_len));
		offset += printable_len ?:
				  append_escaped_character(buf, bytes, offset);
	}
}

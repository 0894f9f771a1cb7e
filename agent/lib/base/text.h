/* SPDX-License-Identifier: Apache-2.0 */
/* Text encodings: hex, base64, decimal, UTF-8 and terminal escaping. */
#ifndef RELGATE_BASE_TEXT_H
#define RELGATE_BASE_TEXT_H

#include "base.h"

/**
 * rg_format_hex() - format bytes as lower-case hex
 * @out: receives 2 * @bytes.len digits and a NUL
 * @bytes: the input
 *
 * Return: @out.
 */
char *rg_format_hex(char *out, struct rg_span bytes);
/*
 * Formats a fixed-size array; the string lasts until the enclosing block ends.
 */
#define RG_HEX(array) \
	rg_format_hex((char[sizeof(array) * 2 + 1]){ 0 }, RG_SPAN_OF(array))

/**
 * rg_buf_decode_hex() - decode hex
 * @buf: the bytes are appended; unchanged on failure
 * @text: digits in either case
 *
 * Return: 0 or -EINVAL.
 */
int rg_buf_decode_hex(struct rg_buf *buf, struct rg_span text);

/**
 * rg_buf_append_base64() - encode bytes as padded standard base64
 * @buf: the text is appended
 * @bytes: the input
 */
void rg_buf_append_base64(struct rg_buf *buf, struct rg_span bytes);

/**
 * rg_buf_decode_base64() - decode canonical base64
 * @buf: the bytes are appended; unchanged on failure
 * @text: must be exactly what rg_buf_append_base64() would produce
 *
 * Return: 0 or -EINVAL.
 */
int rg_buf_decode_base64(struct rg_buf *buf, struct rg_span text);

/**
 * rg_parse_uint() - parse a decimal integer with no sign, space or leading zero
 * @text: the digits
 * @max: the largest valid value
 * @value: output; unchanged on failure
 *
 * Return: 0 or -EINVAL.
 */
int rg_parse_uint(struct rg_span text, uint64_t max, uint64_t *value);

/**
 * rg_get_utf8_prefix_length() - measure the valid UTF-8 at the start of a byte
 *   string
 * @bytes: the input
 *
 * Return: the length in bytes of the longest prefix of complete, valid
 * characters.
 */
size_t rg_get_utf8_prefix_length(struct rg_span bytes);

/**
 * rg_is_utf8() - validate UTF-8
 * @bytes: the input
 *
 * Return: true if all of @bytes is valid UTF-8.
 */
bool rg_is_utf8(struct rg_span bytes);

/**
 * rg_buf_append_escaped() - escape untrusted bytes for a terminal
 * @buf: the text is appended
 * @bytes: the input
 *
 * Control characters (including newline), bidirectional overrides, invisible
 * characters and bytes that are not UTF-8 become backslash escapes.
 */
void rg_buf_append_escaped(struct rg_buf *buf, struct rg_span bytes);

#endif

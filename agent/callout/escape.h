/* SPDX-License-Identifier: Apache-2.0 */
/* Reads one byte of text that may be percent-, backslash- or HTML-escaped. */
#ifndef CALLOUT_ESCAPE_H
#define CALLOUT_ESCAPE_H

#include "lib/base/base.h"

/* The longest escape sequence that is recognized, in bytes. */
#define ESCAPE_LENGTH_MAX 16
#define ESCAPE_DECODINGS_MAX 8

/*
 * The possible decodings of a text's first byte. "%25" has two: '%' from one
 * byte of text, and '%' from three.
 */
struct escape_decodings {
	struct {
		uint8_t byte;
		uint8_t length;
	} items[ESCAPE_DECODINGS_MAX];
	size_t count;
	bool truncated; /* more text could add a decoding */
};

/**
 * escape_is_introducer() - Check whether a byte can start an escape sequence.
 * @byte: The byte.
 *
 * Return: true for a percent sign, a backslash or an ampersand.
 */
static inline bool escape_is_introducer(uint8_t byte)
{
	return byte == '%' || byte == '\\' || byte == '&';
}

/**
 * escape_read() - List the bytes that the start of a text can decode to.
 * @decodings: Set to the literal byte, followed by each decoded escape
 *   sequence.
 * @text: May be empty.
 */
void escape_read(struct escape_decodings *decodings, struct rg_span text);

#endif

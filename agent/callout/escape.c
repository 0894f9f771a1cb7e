// SPDX-License-Identifier: Apache-2.0
/* Reads one byte of text that may be percent-, backslash- or HTML-escaped. */
#include <ctype.h>

#include "escape.h"

/* A URL in a URL's query is encoded twice, and so on. */
#define PERCENT_DEPTH_MAX 6
/* Each JSON string around an escape sequence doubles its backslashes. */
#define BACKSLASH_COUNT_MAX 8
#define END_OF_TEXT (-1)

struct scanner {
	struct rg_span text;
	struct escape_decodings *decodings;
};

static int peek_byte(const struct scanner *scanner, size_t offset)
{
	if (offset < scanner->text.len)
		return scanner->text.data[offset];
	scanner->decodings->truncated = true;
	return END_OF_TEXT;
}

static int peek_digit(const struct scanner *scanner, size_t offset, int base)
{
	const int byte = peek_byte(scanner, offset);
	const int digit = isdigit(byte)	 ? byte - '0' :
			  isxdigit(byte) ? tolower(byte) - 'a' + 10 :
					   -1;

	return digit < base ? digit : -1;
}

/* Returns -1 unless @count hexadecimal digits start at @offset. */
static int peek_hex(const struct scanner *scanner, size_t offset, size_t count)
{
	int value = 0;

	for (size_t i = 0; i < count; i++) {
		const int digit = peek_digit(scanner, offset + i, 16);

		if (digit < 0)
			return -1;
		value = value * 16 + digit;
	}
	return value;
}

static void add_decoding(const struct scanner *scanner, int value,
			 size_t length)
{
	struct escape_decodings *decodings = scanner->decodings;

	if (value < 0 || value > UINT8_MAX ||
	    decodings->count == ESCAPE_DECODINGS_MAX)
		return;
	decodings->items[decodings->count].byte = (uint8_t)value;
	decodings->items[decodings->count++].length = (uint8_t)length;
}

static void read_percent_escape(const struct scanner *scanner)
{
	int value = '%';

	for (size_t depth = 0; depth < PERCENT_DEPTH_MAX && value == '%';
	     depth++) {
		value = peek_hex(scanner, 1 + 2 * depth, 2);
		add_decoding(scanner, value, 3 + 2 * depth);
	}
}

static void read_backslash_escape(const struct scanner *scanner)
{
	size_t count = 1;
	int byte;

	while ((byte = peek_byte(scanner, count)) == '\\') {
		if (++count > BACKSLASH_COUNT_MAX)
			return;
		if (!(count & (count - 1)))
			add_decoding(scanner, '\\', count);
	}
	if (byte == 'u')
		add_decoding(scanner, peek_hex(scanner, count + 1, 4),
			     count + 5);
	else if (byte == 'x')
		add_decoding(scanner, peek_hex(scanner, count + 1, 2),
			     count + 3);
	else if (ispunct(byte))
		add_decoding(scanner, byte, count + 1);
}

static void read_numeric_reference(const struct scanner *scanner)
{
	const int base = tolower(peek_byte(scanner, 2)) == 'x' ? 16 : 10;
	size_t offset = base == 16 ? 3 : 2;
	int value = 0, digit;

	while (offset < ESCAPE_LENGTH_MAX - 1 && value <= UINT8_MAX &&
	       (digit = peek_digit(scanner, offset, base)) >= 0) {
		value = value * base + digit;
		offset++;
	}
	if (peek_byte(scanner, offset) == ';')
		add_decoding(scanner, value, offset + 1);
}

static void read_named_reference(const struct scanner *scanner)
{
	static const struct {
		const char *name;
		char byte;
	} references[] = {
		{ "&amp;", '&' },  { "&lt;", '<' },    { "&gt;", '>' },
		{ "&quot;", '"' }, { "&apos;", '\'' },
	};

	for (size_t i = 0; i < ARRAY_SIZE(references); i++) {
		const char *name = references[i].name;
		size_t length = 1;

		while (name[length] &&
		       peek_byte(scanner, length) == name[length])
			length++;
		if (!name[length])
			add_decoding(scanner, references[i].byte, length);
	}
}

void escape_read(struct escape_decodings *decodings, struct rg_span text)
{
	const struct scanner scanner = { text, decodings };
	int byte;

	decodings->count = 0;
	decodings->truncated = false;
	byte = peek_byte(&scanner, 0);
	add_decoding(&scanner, byte, 1);
	if (byte == '%')
		read_percent_escape(&scanner);
	else if (byte == '\\')
		read_backslash_escape(&scanner);
	else if (byte == '&' && peek_byte(&scanner, 1) == '#')
		read_numeric_reference(&scanner);
	else if (byte == '&')
		read_named_reference(&scanner);
}

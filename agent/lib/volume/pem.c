// SPDX-License-Identifier: Apache-2.0
/* Checks that a file is PEM certificates and keys, with no other text. */
#include <ctype.h>

#include "private.h"

/* The Base64 of a DER SEQUENCE starts with this. */
#define SEQUENCE_PREFIX 'M'

static const char *const labels[] = {
	"CERTIFICATE",	   "PUBLIC KEY",     "PRIVATE KEY",
	"RSA PRIVATE KEY", "EC PRIVATE KEY", "EC PARAMETERS",
};

struct parser {
	const char *label; /* NULL between blocks */
	size_t digit_count; /* in this block */
	size_t block_count;
};

static bool is_boundary(struct rg_span line, const char *keyword,
			const char *label)
{
	rg_autofree char *expected = NULL;

	if (line.data[0] != '-')
		return false;
	expected = rg_asprintf("-----%s %s-----", keyword, label);
	return rg_span_equal_str(line, expected);
}

static bool begin_block(struct parser *parser, struct rg_span line)
{
	for (size_t i = 0; !parser->label && i < ARRAY_SIZE(labels); i++)
		if (is_boundary(line, "BEGIN", labels[i]))
			parser->label = labels[i];
	parser->digit_count = 0;
	return parser->label;
}

static bool continue_block(struct parser *parser, struct rg_span line)
{
	if (is_boundary(line, "END", parser->label)) {
		parser->label = NULL;
		parser->block_count++;
		return parser->digit_count && parser->digit_count % 4 == 0;
	}
	/* A named curve's parameters are an OBJECT IDENTIFIER. */
	if (!parser->digit_count && line.data[0] != SEQUENCE_PREFIX &&
	    strcmp(parser->label, "EC PARAMETERS"))
		return false;
	for (size_t i = 0; i < line.len; i++) {
		const uint8_t digit = line.data[i];

		if (!(isascii(digit) && isalnum(digit)) && digit != '+' &&
		    digit != '/' && (digit != '=' || i + 2 < line.len))
			return false;
	}
	parser->digit_count += line.len;
	return true;
}

/* Errors quote no content: the file may be a password. */
int rg_data_check_pem(struct rg_data_checker *checker, struct rg_span content)
{
	const int ret = rg_data_charge_bytes(checker, content.len);
	struct parser parser = { 0 };

	if (ret)
		return ret;
	for (size_t offset = 0, line_number = 1; offset < content.len;
	     line_number++) {
		const uint8_t *start = content.data + offset;
		const uint8_t *newline =
			memchr(start, '\n', content.len - offset);
		struct rg_span line =
			RG_SPAN(start, newline ? (size_t)(newline - start) :
						 content.len - offset);

		offset += line.len + 1;
		if (line.len && line.data[line.len - 1] == '\r')
			line.len--;
		if (line.len && !(parser.label ? continue_block(&parser, line) :
						 begin_block(&parser, line)))
			return rg_set_error(
				-EBADMSG,
				"line %zu is not part of a PEM certificate or unencrypted key",
				line_number);
	}
	if (parser.label || !parser.block_count)
		return rg_set_error(
			-EBADMSG, "a PEM block is missing, or has no END line");
	return 0;
}

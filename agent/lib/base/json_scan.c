// SPDX-License-Identifier: Apache-2.0
/* Visits a JSON document's values without building a tree. */
#include <ctype.h>

#include "json_scan.h"
#include "text.h"

struct scanner {
	struct rg_span document;
	size_t offset;
	struct rg_buf key, string;
	rg_json_visitor *visit;
	void *user_data;
};

static int set_syntax_error(const struct scanner *scanner, const char *expected)
{
	return rg_set_error(-EBADMSG, "invalid JSON at byte %zu: expected %s",
			    scanner->offset, expected);
}

/* Returns NUL, which no token contains, at the end of the document. */
static uint8_t peek_byte(const struct scanner *scanner)
{
	return scanner->offset < scanner->document.len ?
		       scanner->document.data[scanner->offset] :
		       0;
}

static bool accept_byte(struct scanner *scanner, uint8_t byte)
{
	if (peek_byte(scanner) != byte)
		return false;
	scanner->offset++;
	return true;
}

static bool accept_literal(struct scanner *scanner, const char *literal)
{
	const size_t len = strlen(literal);

	if (len > scanner->document.len - scanner->offset ||
	    memcmp(scanner->document.data + scanner->offset, literal, len))
		return false;
	scanner->offset += len;
	return true;
}

static bool accept_digits(struct scanner *scanner)
{
	const size_t start = scanner->offset;

	while (isdigit(peek_byte(scanner)))
		scanner->offset++;
	return scanner->offset > start;
}

static void skip_whitespace(struct scanner *scanner)
{
	for (uint8_t byte = peek_byte(scanner);
	     byte == ' ' || byte == '\n' || byte == '\t' || byte == '\r';
	     byte = peek_byte(scanner))
		scanner->offset++;
}

static bool accept_number(struct scanner *scanner)
{
	if (!accept_byte(scanner, '-') && accept_literal(scanner, "NaN"))
		return true;
	if (accept_literal(scanner, "Infinity"))
		return true;
	if (!accept_byte(scanner, '0') && !accept_digits(scanner))
		return false;
	if (accept_byte(scanner, '.') && !accept_digits(scanner))
		return false;
	if (!accept_byte(scanner, 'e') && !accept_byte(scanner, 'E'))
		return true;
	if (!accept_byte(scanner, '+'))
		accept_byte(scanner, '-');
	return accept_digits(scanner);
}

/* Each half of a surrogate pair is encoded alone, as in CESU-8. */
static int decode_code_unit(struct scanner *scanner, struct rg_buf *decoded)
{
	unsigned int unit = 0;
	uint8_t bytes[3];
	size_t len = 0;

	for (int i = 0; i < 4; i++, scanner->offset++) {
		const int digit = tolower(peek_byte(scanner));

		if (!isxdigit(digit))
			return set_syntax_error(scanner, "a hexadecimal digit");
		unit = unit << 4 |
		       (isdigit(digit) ? digit - '0' : digit - 'a' + 10);
	}
	if (unit >= 0x800) {
		bytes[len++] = 0xe0 | unit >> 12;
		bytes[len++] = 0x80 | (unit >> 6 & 0x3f);
	} else if (unit >= 0x80) {
		bytes[len++] = 0xc0 | unit >> 6;
	}
	bytes[len++] = unit >= 0x80 ? 0x80 | (unit & 0x3f) : unit;
	rg_buf_append(decoded, RG_SPAN(bytes, len));
	return 0;
}

static int decode_escape(struct scanner *scanner, struct rg_buf *decoded)
{
	static const char letters[] = "\"\\/bfnrt";
	static const char values[] = "\"\\/\b\f\n\r\t";
	const char *letter =
		memchr(letters, peek_byte(scanner), strlen(letters));

	if (accept_byte(scanner, 'u'))
		return decode_code_unit(scanner, decoded);
	if (!letter)
		return set_syntax_error(scanner, "an escape sequence");
	scanner->offset++;
	rg_buf_append(decoded, RG_SPAN(values + (letter - letters), 1));
	return 0;
}

/* Starts after the opening quotation mark. */
static int decode_string(struct scanner *scanner, struct rg_buf *decoded)
{
	const size_t string_start = scanner->offset;
	int ret = 0;

	decoded->len = 0;
	while (!ret) {
		const size_t start = scanner->offset;
		uint8_t byte;

		while ((byte = peek_byte(scanner)) >= ' ' && byte != '"' &&
		       byte != '\\')
			scanner->offset++;
		if (scanner->offset - string_start > RG_JSON_STRING_MAX)
			return rg_set_error(
				-E2BIG,
				"the JSON string at byte %zu exceeds %zu bytes",
				string_start, RG_JSON_STRING_MAX);
		rg_buf_append(decoded, RG_SPAN(scanner->document.data + start,
					       scanner->offset - start));
		if (accept_byte(scanner, '"'))
			return 0;
		ret = accept_byte(scanner, '\\') ?
			      decode_escape(scanner, decoded) :
			      set_syntax_error(scanner,
					       "the end of the string");
	}
	return ret;
}

static int read_token(struct scanner *scanner, struct rg_json_value *value)
{
	const size_t start = scanner->offset;
	int ret = 0;

	if (accept_byte(scanner, '"')) {
		ret = decode_string(scanner, &scanner->string);
		value->type = RG_JSON_STRING;
		value->text = rg_buf_to_span(&scanner->string);
	} else if (accept_byte(scanner, '{')) {
		value->type = RG_JSON_OBJECT;
	} else if (accept_byte(scanner, '[')) {
		value->type = RG_JSON_ARRAY;
	} else if (accept_literal(scanner, "null")) {
		value->type = RG_JSON_NULL;
	} else if (accept_literal(scanner, "false")) {
		value->type = RG_JSON_FALSE;
	} else if (accept_literal(scanner, "true")) {
		value->type = RG_JSON_TRUE;
	} else if (accept_number(scanner)) {
		value->type = RG_JSON_NUMBER;
		value->text = RG_SPAN(scanner->document.data + start,
				      scanner->offset - start);
	} else {
		ret = set_syntax_error(scanner, "a value");
	}
	return ret;
}

static int read_key(struct scanner *scanner, struct rg_span *key)
{
	int ret;

	skip_whitespace(scanner);
	if (!accept_byte(scanner, '"'))
		return set_syntax_error(scanner, "a key");
	ret = decode_string(scanner, &scanner->key);
	if (ret)
		return ret;
	*key = rg_buf_to_span(&scanner->key);
	skip_whitespace(scanner);
	return accept_byte(scanner, ':') ? 0 : set_syntax_error(scanner, "':'");
}

static int scan_value(struct scanner *scanner, unsigned int depth,
		      bool has_key);

static int scan_members(struct scanner *scanner, unsigned int depth,
			bool is_object)
{
	const struct rg_json_value end = { .type = RG_JSON_END,
					   .depth = depth };
	const uint8_t closing = is_object ? '}' : ']';

	if (depth == RG_JSON_DEPTH_MAX)
		return rg_set_error(
			-E2BIG, "JSON nesting at byte %zu exceeds %d levels",
			scanner->offset, RG_JSON_DEPTH_MAX);
	skip_whitespace(scanner);
	for (bool first = true; !accept_byte(scanner, closing); first = false) {
		int ret;

		if (!first && !accept_byte(scanner, ','))
			return set_syntax_error(scanner, is_object ?
								 "',' or '}'" :
								 "',' or ']'");
		ret = scan_value(scanner, depth + 1, is_object);
		if (ret)
			return ret;
		skip_whitespace(scanner);
	}
	return scanner->visit(scanner->user_data, &end);
}

static int scan_value(struct scanner *scanner, unsigned int depth, bool has_key)
{
	struct rg_json_value value = { .depth = depth };
	int ret = has_key ? read_key(scanner, &value.key) : 0;

	skip_whitespace(scanner);
	ret = ret ?: read_token(scanner, &value);
	ret = ret ?: scanner->visit(scanner->user_data, &value);
	if (ret ||
	    (value.type != RG_JSON_ARRAY && value.type != RG_JSON_OBJECT))
		return ret;
	return scan_members(scanner, depth, value.type == RG_JSON_OBJECT);
}

static int scan_document(struct scanner *scanner)
{
	size_t utf8_len;
	int ret;

	skip_whitespace(scanner);
	if (peek_byte(scanner) != '{' && peek_byte(scanner) != '[')
		return set_syntax_error(scanner, "'{' or '['");
	ret = scan_value(scanner, 0, false);
	if (ret)
		return ret;
	skip_whitespace(scanner);
	if (scanner->offset < scanner->document.len)
		return set_syntax_error(scanner, "the end of the document");
	utf8_len = rg_get_utf8_prefix_length(scanner->document);
	scanner->offset = utf8_len;
	return utf8_len < scanner->document.len ?
		       set_syntax_error(scanner, "UTF-8") :
		       0;
}

int rg_json_scan(struct rg_span document, rg_json_visitor *visit,
		 void *user_data)
{
	struct scanner scanner = { .document = document,
				   .visit = visit,
				   .user_data = user_data };
	const int ret = scan_document(&scanner);

	rg_buf_free(&scanner.key);
	rg_buf_free(&scanner.string);
	return ret;
}

// SPDX-License-Identifier: Apache-2.0
/*
 * Computes the safe prefix of a body: the part that cannot contain its end.
 *
 * Any event may be the last one that a client reads. An event becomes safe when
 * a later event has the same schema, or is partial output of a known API. The
 * end of a choice or turn becomes safe only in the second way, and a final
 * event never does.
 */
#include <ctype.h>
#include <sys/param.h>

#include "lib/base/lines.h"

#include "holdback.h"

#define BYTE_ORDER_MARK "\xef\xbb\xbf"
#define MAX_SCHEMAS 64
/* Leading whitespace past this length ends the detection of a format. */
#define DETECTION_MAX 256

struct schema {
	uint64_t hash;
	uint64_t end_offset; /* of the latest event with this schema */
};

struct scanner {
	enum body_format format;
	bool is_detecting;
	struct rg_buf prefix; /* unscanned while @is_detecting */
	uint64_t offset; /* of the next byte to scan */
	uint64_t safe_length;
	bool has_final_event; /* so @safe_length no longer advances */
	bool is_at_end;
	bool is_part_end_withheld;

	struct rg_buf line;
	bool follows_carriage_return;
	uint64_t event_offset; /* where the current event starts */
	struct rg_buf event_name;
	struct rg_buf event_data;
	struct schema schemas[MAX_SCHEMAS]; /* a ring */
	size_t schema_count;
};

struct scanner *scanner_new(enum body_format format, bool detect_format)
{
	struct scanner *scanner = rg_zalloc(sizeof(*scanner));

	scanner->format = format;
	scanner->is_detecting = detect_format;
	return scanner;
}

/* A truncated event is invalid JSON, so it is never classified as partial. */
static void append_bounded(struct rg_buf *buffer, struct rg_span bytes)
{
	rg_buf_append(buffer,
		      RG_SPAN(bytes.data,
			      MIN(bytes.len, HOLDBACK_MAX - buffer->len)));
}

static void mark_safe(struct scanner *scanner, uint64_t offset)
{
	if (!scanner->has_final_event)
		scanner->safe_length = MAX(scanner->safe_length, offset);
}

/* Marks the previous event with this schema, and all before it, as safe. */
static void record_schema(struct scanner *scanner, uint64_t hash)
{
	const struct schema latest = { hash, scanner->offset };

	for (size_t i = 0; i < MIN(scanner->schema_count, MAX_SCHEMAS); i++) {
		struct schema *schema = &scanner->schemas[i];

		if (schema->hash != hash)
			continue;
		/* Usage or trace events may repeat after the last part. */
		if (!scanner->is_part_end_withheld)
			mark_safe(scanner, schema->end_offset);
		*schema = latest;
		return;
	}
	scanner->schemas[scanner->schema_count++ % MAX_SCHEMAS] = latest;
}

static void handle_partial_event(struct scanner *scanner, bool is_part_end)
{
	mark_safe(scanner,
		  is_part_end ? scanner->event_offset : scanner->offset);
	scanner->is_part_end_withheld = is_part_end;
	scanner->is_at_end = false;
}

static void finish_event(struct scanner *scanner, struct rg_span data)
{
	uint64_t hash;

	switch (classify_event(rg_buf_to_str(&scanner->event_name), data,
			       &hash)) {
	case EVENT_NEUTRAL:
		if (scanner->safe_length == scanner->event_offset)
			mark_safe(scanner, scanner->offset);
		break;
	case EVENT_PARTIAL:
		handle_partial_event(scanner, false);
		break;
	case EVENT_PARTIAL_AND_PART_END:
		handle_partial_event(scanner, true);
		break;
	case EVENT_PART_END:
		scanner->is_part_end_withheld = true;
		break;
	case EVENT_FINAL:
		scanner->has_final_event = true;
		scanner->is_at_end = true;
		break;
	case EVENT_UNKNOWN:
		record_schema(scanner, hash);
		break;
	}
	scanner->event_offset = scanner->offset;
	scanner->event_name.len = 0;
	scanner->event_data.len = 0;
}

/* The HTML Standard, "Interpreting an event stream". */
static void parse_sse_line(struct scanner *scanner, struct rg_span line)
{
	if (!line.len) {
		finish_event(scanner, rg_buf_to_span(&scanner->event_data));
	} else if (rg_span_skip_prefix(&line, "data:")) {
		append_bounded(&scanner->event_data, line);
		append_bounded(&scanner->event_data, rg_span_from_str("\n"));
	} else if (rg_span_skip_prefix(&line, "event:")) {
		rg_span_skip_prefix(&line, " ");
		scanner->event_name.len = 0;
		rg_buf_append(&scanner->event_name, line);
	}
}

static void finish_line(struct scanner *scanner)
{
	struct rg_span line = rg_buf_to_span(&scanner->line);

	rg_span_skip_prefix(&line, BYTE_ORDER_MARK);
	if (scanner->format == FORMAT_SSE) {
		parse_sse_line(scanner, line);
	} else {
		/* The record separator of application/json-seq. */
		rg_span_skip_prefix(&line, "\x1e");
		finish_event(scanner, line);
	}
	scanner->line.len = 0;
}

/* The LF of a CRLF belongs to the line that its CR has already ended. */
static void skip_line_feed(struct scanner *scanner)
{
	const uint64_t offset = scanner->offset++;

	if (scanner->safe_length == offset)
		scanner->safe_length++;
	if (scanner->event_offset != offset)
		return;
	scanner->event_offset++;
	for (size_t i = 0; i < MAX_SCHEMAS; i++)
		if (scanner->schemas[i].end_offset == offset)
			scanner->schemas[i].end_offset++;
}

static bool is_line_end(uint8_t byte)
{
	return byte == '\n' || byte == '\r';
}

static void scan_events(struct scanner *scanner, struct rg_span bytes)
{
	for (size_t start = 0, end; start < bytes.len; start = end + 1) {
		for (end = start; end < bytes.len; end++)
			if (is_line_end(bytes.data[end]))
				break;
		if (scanner->follows_carriage_return &&
		    bytes.data[start] == '\n') {
			skip_line_feed(scanner);
		} else {
			append_bounded(&scanner->line,
				       RG_SPAN(bytes.data + start,
					       end - start));
			scanner->offset += end - start + (end < bytes.len);
			if (end < bytes.len)
				finish_line(scanner);
		}
		scanner->follows_carriage_return = end < bytes.len &&
						   bytes.data[end] == '\r';
	}
}

/* Unless @bytes is all whitespace, everything before it becomes safe. */
static void scan_opaque(struct scanner *scanner, struct rg_span bytes)
{
	size_t length = bytes.len;

	while (length && isspace(bytes.data[length - 1]))
		length--;
	if (length)
		scanner->safe_length = scanner->offset;
	scanner->offset += bytes.len;
}

static void scan_bytes(struct scanner *scanner, struct rg_span bytes)
{
	if (scanner->format == FORMAT_TEXT)
		scanner->safe_length += bytes.len;
	else if (scanner->format == FORMAT_OPAQUE)
		scan_opaque(scanner, bytes);
	else
		scan_events(scanner, bytes);
}

/* Also true if @bytes is only the start of @prefix. */
static bool matches_prefix(struct rg_span bytes, const char *prefix)
{
	return !memcmp(bytes.data, prefix, MIN(bytes.len, strlen(prefix)));
}

/* Returns false if it needs more bytes. */
static bool detect_format(struct scanner *scanner)
{
	static const struct {
		const char *prefix;
		enum body_format format;
	} signatures[] = {
		{ "data:", FORMAT_SSE },
		{ "event:", FORMAT_SSE },
		{ "id:", FORMAT_SSE },
		{ "retry:", FORMAT_SSE },
		{ ":", FORMAT_SSE },
		{ "{", FORMAT_JSON_LINES },
		{ "[", FORMAT_JSON_LINES },
		{ "\x1e", FORMAT_JSON_LINES },
		{ BYTE_ORDER_MARK, FORMAT_SSE }, /* only ever incomplete */
	};
	struct rg_span bytes = rg_buf_to_span(&scanner->prefix);

	rg_span_skip_prefix(&bytes, BYTE_ORDER_MARK);
	while (bytes.len && isspace(*bytes.data))
		bytes = RG_SPAN(bytes.data + 1, bytes.len - 1);
	if (!bytes.len)
		return scanner->prefix.len > DETECTION_MAX;
	for (size_t i = 0; i < ARRAY_SIZE(signatures); i++) {
		if (!matches_prefix(bytes, signatures[i].prefix))
			continue;
		if (bytes.len < strlen(signatures[i].prefix))
			return false;
		scanner->format = signatures[i].format;
		break;
	}
	return true;
}

void scanner_add(struct scanner *scanner, struct rg_span bytes)
{
	if (!scanner->is_detecting) {
		scan_bytes(scanner, bytes);
		return;
	}
	rg_buf_append(&scanner->prefix, bytes);
	if (!detect_format(scanner))
		return;
	scanner->is_detecting = false;
	scan_bytes(scanner, rg_buf_to_span(&scanner->prefix));
	rg_buf_free(&scanner->prefix);
}

uint64_t scanner_get_safe_length(const struct scanner *scanner)
{
	return scanner->safe_length;
}

bool scanner_is_at_end(const struct scanner *scanner)
{
	return scanner->is_at_end;
}

enum body_format scanner_get_format(const struct scanner *scanner)
{
	return scanner->format;
}

void scanner_free(struct scanner *scanner)
{
	if (!scanner)
		return;
	rg_buf_free(&scanner->prefix);
	rg_buf_free(&scanner->line);
	rg_buf_free(&scanner->event_name);
	rg_buf_free(&scanner->event_data);
	free(scanner);
}

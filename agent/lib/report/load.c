// SPDX-License-Identifier: Apache-2.0
/*
 * Loads a saved report. Jansson can only parse a whole document into memory, so
 * a streaming filter first moves long bodies, the evidence and the items of
 * long lists to the spool. A report may therefore have any size and item count.
 */
#include <fcntl.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>
#include <unistd.h>

#include "lib/base/lines.h"

#include "private.h"

/* A string no longer than this stays in the tree. */
#define INLINE_MAX 1024
/* Lengths of JSON escapes, which a piece must not split. */
#define SURROGATE_PAIR_SIZE 12
#define UNICODE_ESCAPE_SIZE 6

/* What Jansson allocates for a value, rounded up; a key counts as a string. */
#define OBJECT_SIZE 240
#define ARRAY_HEAD_SIZE 136
#define STRING_SIZE 80
#define NUMBER_SIZE 40

/*
 * Both limits count text plus estimated tree size. Items move to the spool once
 * the total exceeds RESIDENT_MAX, in segments of about SEGMENT_SIZE.
 */
#define RESIDENT_MAX ((size_t)16 * 1024 * 1024)
#define SEGMENT_SIZE ((size_t)256 * 1024)
/*
 * These bound the resident part plus one item. No genuine report reaches them:
 * the longest item is an RG_REL_ENTRY_MAX entry with six bytes for each
 * character, and the largest tree is a policy with the most values that the
 * YAML parser accepts.
 */
#define TEXT_MAX_MIB 72
#define TREE_MAX_MIB 48
/* The shortest item that is ever written is {"name":"","entry":0}. */
#define EVENT_TEXT_MIN 16

#define EVENT_LIST_DEPTH 2
#define CHUNK_LIST_DEPTH 4

/* The fields whose size no policy or protocol limit bounds. */
enum field {
	FIELD_OTHER,
	FIELD_LONG_STRING,
	FIELD_EVENT_LIST,
	FIELD_CHUNK_LIST,
};

/* The latest items of an array, which may become a segment. */
struct run {
	bool is_open;
	size_t offset; /* in the filter's output */
	size_t tree_size; /* the filter's, at @offset */
	size_t item_count;
};

struct filter {
	struct spool *spool;
	struct segment_store *segments;
	uint64_t string_limit; /* bytes to load of each long string */
	int fd;
	bool at_eof;
	uint64_t read_size;
	struct rg_buf in;
	struct rg_buf out;
	size_t tree_size; /* estimated memory needed to parse @out */
	enum {
		BETWEEN_STRINGS,
		COPYING_STRING,
		SPOOLING_STRING
	} state;
	struct spool_string string;
	enum field last_string; /* the latest string, classified as a key */
	enum field field; /* whose value is next */
	size_t depth;
	struct run events;
	struct run chunks;
	bool has_segments;
};

static int refill_input(struct filter *filter)
{
	while (!filter->at_eof &&
	       filter->in.len < SPOOL_PIECE_SIZE + SURROGATE_PAIR_SIZE) {
		const ssize_t len =
			read(filter->fd,
			     rg_buf_reserve(&filter->in, SPOOL_PIECE_SIZE),
			     SPOOL_PIECE_SIZE);

		if (len < 0 && errno == EINTR)
			continue;
		if (len < 0)
			return rg_set_system_error("cannot read the file");
		filter->in.len += len;
		filter->read_size += len;
		filter->at_eof = !len;
	}
	return 0;
}

static size_t get_escape_size(const uint8_t *escape, size_t remaining)
{
	if (remaining < UNICODE_ESCAPE_SIZE || escape[1] != 'u')
		return MIN(remaining, 2);
	if (remaining >= SURROGATE_PAIR_SIZE && (escape[2] | 0x20) == 'd' &&
	    strchr("89abAB", escape[3]))
		return SURROGATE_PAIR_SIZE;
	return UNICODE_ESCAPE_SIZE;
}

/* Returns the offset of the first @byte in [@start, @end), or @end. */
static size_t find_byte(struct rg_span in, size_t start, size_t end, char byte)
{
	const uint8_t *match = memchr(in.data + start, byte, end - start);

	return match ? (size_t)(match - in.data) : end;
}

/*
 * Returns the next piece of a JSON string's source text. @in starts inside the
 * string. Sets *@closed if the closing quote follows the piece.
 */
static struct rg_span scan_string_piece(struct rg_span in, bool *closed)
{
	const size_t limit = report_truncate_utf8(in, SPOOL_PIECE_SIZE).len;
	size_t offset = 0;

	while (offset < limit && in.data[offset] != '"') {
		const size_t quote = find_byte(in, offset, limit, '"');

		while (offset < quote &&
		       (offset = find_byte(in, offset, quote, '\\')) < quote)
			offset += get_escape_size(in.data + offset,
						  in.len - offset);
	}
	*closed = offset < in.len && in.data[offset] == '"';
	return RG_SPAN(in.data, offset);
}

static bool is_blank(struct rg_span text)
{
	for (size_t i = 0; i < text.len; i++)
		if (!memchr(" \t\r\n", text.data[i], 4))
			return false;
	return true;
}

static void copy_to_output(struct filter *filter, size_t len)
{
	rg_buf_append(&filter->out, RG_SPAN(filter->in.data, len));
	rg_buf_consume(&filter->in, len);
}

/* Appends @piece to the spooled string, after decoding its JSON escapes. */
static int spool_piece(struct filter *filter, struct rg_span piece)
{
	rg_autobuf struct rg_buf quoted = {};
	json_auto_t *string = NULL;
	json_error_t error;

	if (!report_needs_no_escape(piece)) {
		rg_buf_append_str(&quoted, "\"");
		rg_buf_append(&quoted, piece);
		rg_buf_append_str(&quoted, "\"");
		string = json_loadb((const char *)quoted.data, quoted.len,
				    JSON_DECODE_ANY | JSON_ALLOW_NUL, &error);
		if (!string)
			return rg_set_error(-EINVAL, "not JSON: %s",
					    error.text);
		piece = report_to_span(string);
	}
	return spool_append(filter->spool, &filter->string, piece);
}

static int filter_string_piece(struct filter *filter)
{
	json_auto_t *reference = NULL;
	bool closed;
	const struct rg_span piece =
		scan_string_piece(rg_buf_to_span(&filter->in), &closed);
	int err = 0;

	if (filter->state == COPYING_STRING) {
		copy_to_output(filter, piece.len);
	} else {
		if (filter->string.len < filter->string_limit)
			err = spool_piece(filter, piece);
		rg_buf_consume(&filter->in, piece.len);
	}
	if (err || !closed)
		return err;
	if (filter->state == SPOOLING_STRING) {
		reference =
			spool_register_string(filter->spool, &filter->string);
		rg_buf_append(&filter->out, report_to_span(reference));
	}
	copy_to_output(filter, 1);
	filter->state = BETWEEN_STRINGS;
	return 0;
}

static enum field classify_name(struct rg_span name)
{
	static const struct {
		const char *name;
		enum field field;
	} fields[] = {
		{ "body", FIELD_LONG_STRING },
		{ "bodyBase64", FIELD_LONG_STRING },
		{ "bundle", FIELD_LONG_STRING },
		{ "notes", FIELD_LONG_STRING },
		{ "entries", FIELD_LONG_STRING },
		{ "outboundCalls", FIELD_EVENT_LIST },
		{ "refusedCalls", FIELD_EVENT_LIST },
		{ "lookups", FIELD_EVENT_LIST },
		{ "connections", FIELD_EVENT_LIST },
		{ "denied", FIELD_EVENT_LIST },
		{ "attestations", FIELD_EVENT_LIST },
		{ "refusedWorkers", FIELD_EVENT_LIST },
		{ "workerCalls", FIELD_EVENT_LIST },
		{ "chunks", FIELD_CHUNK_LIST },
	};

	for (size_t i = 0; i < ARRAY_SIZE(fields); i++)
		if (rg_span_equal_str(name, fields[i].name))
			return fields[i].field;
	return FIELD_OTHER;
}

/*
 * Handles an opening quote. Copies a short string at once; for a long one,
 * selects the state in which filter_string_piece() continues.
 */
static void start_string(struct filter *filter)
{
	struct rg_span piece;
	bool closed;

	copy_to_output(filter, 1);
	filter->tree_size += STRING_SIZE;
	piece = scan_string_piece(rg_buf_to_span(&filter->in), &closed);
	filter->last_string = FIELD_OTHER;
	if (closed && piece.len <= INLINE_MAX) {
		filter->last_string = classify_name(piece);
		copy_to_output(filter, piece.len + 1);
	} else {
		filter->state = filter->field == FIELD_LONG_STRING ?
					SPOOLING_STRING :
					COPYING_STRING;
	}
	filter->field = FIELD_OTHER;
}

static uint64_t get_file_offset(const struct filter *filter)
{
	return filter->read_size - filter->in.len;
}

/* Replaces the items of @run, which end the output, by one reference. */
static int move_to_spool(struct filter *filter, const struct run *run,
			 struct rg_span text)
{
	json_auto_t *reference = NULL;
	int err = 0;

	/* Chunk sizes are never displayed, so only verification needs them. */
	if (run == &filter->chunks && filter->string_limit != UINT64_MAX)
		reference = json_string("");
	else
		err = segment_store_add(filter->segments, text, run->item_count,
					&reference);
	if (err)
		return rg_prefix_error(err, "before byte %" PRIu64,
				       get_file_offset(filter));
	filter->out.len = run->offset;
	filter->tree_size = run->tree_size + STRING_SIZE;
	filter->has_segments = true;
	rg_buf_printf(&filter->out, "\"%s\"", json_string_value(reference));
	return 0;
}

/* The run starts after the comma or bracket that is about to be copied. */
static void start_run(const struct filter *filter, struct run *run)
{
	*run = (struct run){ .is_open = true,
			     .offset = filter->out.len + 1,
			     .tree_size = filter->tree_size };
}

/*
 * Called before the comma or bracket that follows an item of a long array. Once
 * @run reaches SEGMENT_SIZE, starts a new run, and moves the old one to the
 * spool if the output exceeds RESIDENT_MAX.
 */
static int end_item(struct filter *filter, struct run *run)
{
	const struct rg_span text = RG_SPAN(filter->out.data + run->offset,
					    filter->out.len - run->offset);
	int err = 0;

	run->item_count++;
	if (text.len + filter->tree_size - run->tree_size < SEGMENT_SIZE)
		return 0;
	if (run == &filter->events &&
	    text.len < run->item_count * EVENT_TEXT_MIN)
		return rg_set_error(
			-EINVAL,
			"not a relgate report: before byte %" PRIu64
			", a list has %zu items in %zu bytes, but an item takes at least %d",
			get_file_offset(filter), run->item_count, text.len,
			EVENT_TEXT_MIN);
	/* Whitespace alone is an empty array, not an item. */
	if (filter->out.len + filter->tree_size > RESIDENT_MAX &&
	    (run->item_count > 1 || !is_blank(text)))
		err = move_to_spool(filter, run, text);
	start_run(filter, run);
	return err;
}

static void open_array(struct filter *filter)
{
	filter->depth++;
	filter->tree_size += ARRAY_HEAD_SIZE;
	if (filter->depth == EVENT_LIST_DEPTH &&
	    filter->field == FIELD_EVENT_LIST)
		start_run(filter, &filter->events);
	if (filter->depth == CHUNK_LIST_DEPTH && filter->events.is_open &&
	    filter->field == FIELD_CHUNK_LIST)
		start_run(filter, &filter->chunks);
}

/* NULL unless the innermost container is an array that may have segments. */
static struct run *find_open_run(struct filter *filter)
{
	if (filter->depth == EVENT_LIST_DEPTH && filter->events.is_open)
		return &filter->events;
	if (filter->depth == CHUNK_LIST_DEPTH && filter->chunks.is_open)
		return &filter->chunks;
	return NULL;
}

/* Tracks only the nesting depth. Jansson checks the syntax of the output. */
static int handle_punctuation(struct filter *filter, uint8_t byte)
{
	struct run *run = find_open_run(filter);
	int err = 0;

	if (byte == '{') {
		filter->depth++;
		filter->tree_size += OBJECT_SIZE;
	} else if (byte == '[') {
		open_array(filter);
	} else if (byte != ':') {
		err = run ? end_item(filter, run) : 0;
		if (byte == ',')
			filter->tree_size += NUMBER_SIZE;
		else
			filter->depth--;
		if (run && byte != ',')
			run->is_open = false;
	}
	filter->field = byte == ':' ? filter->last_string : FIELD_OTHER;
	copy_to_output(filter, 1);
	return err;
}

static int filter_between_strings(struct filter *filter)
{
	static const bool is_special[UINT8_MAX + 1] = {
		['"'] = true, [','] = true, [':'] = true, ['['] = true,
		[']'] = true, ['{'] = true, ['}'] = true,
	};
	const uint8_t *in = filter->in.data;
	size_t plain_len = 0;

	while (plain_len < filter->in.len && !is_special[in[plain_len]])
		plain_len++;
	/* Not JSON. The parser needs no more input to report the error. */
	if (!filter->depth && *in != '{' && *in != '[' &&
	    (!plain_len || !is_blank(RG_SPAN(in, plain_len)))) {
		copy_to_output(filter, filter->in.len);
		filter->at_eof = true;
	} else if (plain_len) {
		copy_to_output(filter, plain_len);
	} else if (*in == '"') {
		start_string(filter);
	} else {
		return handle_punctuation(filter, *in);
	}
	return 0;
}

static int check_limits(const struct filter *filter)
{
	const bool too_long = filter->out.len >> 20 >= TEXT_MAX_MIB;

	if (!too_long && filter->tree_size >> 20 < TREE_MAX_MIB)
		return 0;
	return rg_set_error(
		-EFBIG,
		"not a relgate report: before byte %" PRIu64
		", one list item or the part outside the lists exceeds %d MiB of %s",
		get_file_offset(filter), too_long ? TEXT_MAX_MIB : TREE_MAX_MIB,
		too_long ? "text" : "memory for JSON values");
}

static int filter_file(struct filter *filter)
{
	int err = refill_input(filter);
	struct rg_span text = rg_buf_to_span(&filter->in);

	rg_span_skip_prefix(&text, "\xef\xbb\xbf");
	rg_buf_consume(&filter->in, filter->in.len - text.len);
	while (!err && filter->in.len) {
		err = filter->state == BETWEEN_STRINGS ?
			      filter_between_strings(filter) :
			      filter_string_piece(filter);
		err = err ?: check_limits(filter);
		err = err ?: refill_input(filter);
	}
	return err;
}

static void free_filter(struct filter *filter)
{
	rg_buf_free(&filter->in);
	rg_buf_free(&filter->out);
	free(filter->string.extents);
}

static int parse_file(struct rg_report *report, int fd, enum rg_report_use use)
{
	static const uint64_t string_limits[] = {
		[RG_REPORT_TO_LIST] = 0,
		/* Allows for the expansion of base64. */
		[RG_REPORT_TO_PRINT] = 3 * RG_REPORT_PRINT_BODY_MAX / 2,
		[RG_REPORT_TO_VERIFY] = UINT64_MAX,
	};
	RG_CLEANUP(free_filter)
	struct filter filter = { .spool = report->spool,
				 .segments = report->segments,
				 .string_limit = string_limits[use],
				 .fd = fd };
	const int err = filter_file(&filter);
	json_error_t error;

	if (err)
		return err;
	report->json = segment_store_parse(report->segments,
					   rg_buf_to_span(&filter.out), &error);
	if (report->json)
		return 0;
	rg_set_error(-EINVAL, "not JSON in UTF-8: %s", error.text);
	/* The parser has not counted the lines in segments. */
	return filter.has_segments ?
		       -EINVAL :
		       rg_prefix_error(-EINVAL, "line %d", error.line);
}

static int check_version(const json_t *json)
{
	const json_t *version = json_object_get(json, "version");

	if (!json_is_integer(version))
		return rg_set_error(
			-EINVAL,
			"not a relgate report: \"version\" is not an integer");
	if (json_integer_value(version) < 1 ||
	    json_integer_value(version) > RG_REPORT_VERSION)
		return rg_set_error(
			-EINVAL,
			"the report has version %lld, and this relgate reads versions 1 to %d",
			json_integer_value(version), RG_REPORT_VERSION);
	if (!json_is_boolean(json_object_get(json, "complete")) ||
	    !json_is_array(json_object_get(json, "outboundCalls")))
		return rg_set_error(
			-EINVAL,
			"not a relgate report: expected a boolean \"complete\" and an array \"outboundCalls\"");
	return 0;
}

int rg_report_load(const char *path, enum rg_report_use use,
		   struct rg_report **out)
{
	rg_autoclose int fd = open(path, O_RDONLY | O_CLOEXEC);
	struct rg_report *report;
	int err;

	if (fd < 0)
		return rg_set_system_error("cannot open %s", path);
	report = rg_zalloc(sizeof(*report));
	report->spool = spool_new();
	report->segments = segment_store_new(report->spool);
	err = parse_file(report, fd, use) ?: check_version(report->json);
	if (err) {
		rg_report_free(report);
		return rg_prefix_error(err, "%s", path);
	}
	/*
	 * Recomputed, so that deleting a warning from the file hides nothing.
	 */
	report->warnings = report_compute_warnings(report->json);
	*out = report;
	return 0;
}

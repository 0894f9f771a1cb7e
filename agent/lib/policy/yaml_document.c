// SPDX-License-Identifier: Apache-2.0
/* Parses untrusted YAML into a tree of bounded size, with line numbers. */
#include <stdlib.h>
#include <string.h>
#include <yaml.h>

#include "lib/base/lines.h"

#include "yaml_document.h"

struct reader {
	yaml_parser_t parser;
	yaml_event_t event;
	struct rg_span text;
	size_t node_count;
};

static int set_line_error(size_t line, const char *cause)
{
	return rg_set_error(-EINVAL, "line %zu: %s", line, cause);
}

static size_t get_event_line(const struct reader *reader)
{
	return reader->event.start_mark.line + 1;
}

static size_t get_line_of_offset(struct rg_span text, size_t offset)
{
	size_t line = 1;

	for (size_t i = 0; i < offset && i < text.len; i++)
		line += text.data[i] == '\n';
	return line;
}

/*
 * Returns a hint if @line has a typical editor or copy-and-paste artifact,
 * which libyaml's messages do not identify; otherwise NULL.
 */
static const char *find_paste_error(struct rg_span text, size_t line)
{
	rg_autofree char *copy = NULL;
	struct rg_span line_text;

	while (--line)
		rg_span_split(&text, '\n', &line_text);
	copy = rg_span_dup(rg_span_split(&text, '\n', &line_text) ? line_text :
								    text);
	if (copy[strspn(copy, " ")] == '\t')
		return "indented with a tab: use spaces";
	if (strstr(copy, "\xc2\xa0"))
		return "holds a no-break space: use a plain one";
	if (!strncmp(copy, "```", 3))
		return "a Markdown fence is not YAML: remove the line";
	return NULL;
}

/* libyaml reports the end of the file on the line after the last one. */
static size_t get_problem_line(const yaml_parser_t *parser)
{
	const yaml_mark_t *mark = &parser->problem_mark;
	const bool past_end = parser->eof && parser->unread <= 1 &&
			      mark->index == parser->mark.index &&
			      !mark->column;

	return mark->line && past_end ? mark->line : mark->line + 1;
}

static int set_syntax_error(const struct reader *reader)
{
	const yaml_parser_t *parser = &reader->parser;
	const size_t line = get_problem_line(parser);
	rg_autobuf struct rg_buf cause = { 0 };

	if (parser->error == YAML_MEMORY_ERROR)
		rg_die("out of memory");
	if (parser->error == YAML_READER_ERROR)
		return rg_set_error(-EINVAL,
				    "line %zu: %s: save the file as UTF-8",
				    get_line_of_offset(reader->text,
						       parser->problem_offset),
				    parser->problem);
	rg_buf_append_str(&cause, parser->problem);
	if (parser->context)
		rg_buf_printf(&cause, " %s that starts on line %zu",
			      parser->context, parser->context_mark.line + 1);
	/* A key that lacks its colon is noticed only on the next line. */
	for (size_t candidate_line = line;
	     candidate_line && candidate_line + 1 >= line; candidate_line--) {
		const char *hint =
			find_paste_error(reader->text, candidate_line);

		if (hint)
			return rg_set_error(-EINVAL, "line %zu: %s (%s)",
					    candidate_line, hint,
					    rg_buf_to_str(&cause));
	}
	return set_line_error(line, rg_buf_to_str(&cause));
}

static int read_next_event(struct reader *reader)
{
	yaml_event_delete(&reader->event);
	if (!yaml_parser_parse(&reader->parser, &reader->event))
		return set_syntax_error(reader);
	return 0;
}

/*
 * Returns false if @text has a NUL, which would truncate a C string, a C1
 * control (0xc2, then a byte below 0xa0) or a character in unsafe[]. The JSON
 * encoder does not escape the last two kinds, and YAML folds or rejects them,
 * so the canonical form would not parse to the same policy.
 */
static bool can_round_trip(const uint8_t *text, size_t len)
{
	static const char *const unsafe[] = {
		"\x7f",		"\xe2\x80\xa8", "\xe2\x80\xa9",
		"\xef\xbb\xbf", "\xef\xbf\xbe", "\xef\xbf\xbf",
	};

	for (size_t i = 0; i < len; i++)
		if (!text[i] || (text[i] == 0xc2 && text[i + 1] < 0xa0))
			return false;
	for (size_t i = 0; i < ARRAY_SIZE(unsafe); i++)
		if (strstr((const char *)text, unsafe[i]))
			return false;
	return true;
}

static bool is_null(const char *text)
{
	return !*text || !strcmp(text, "~") || !strcmp(text, "null") ||
	       !strcmp(text, "Null") || !strcmp(text, "NULL");
}

static int read_scalar(struct reader *reader, struct rg_yaml_node *node)
{
	const yaml_event_t *event = &reader->event;

	if (!can_round_trip(event->data.scalar.value,
			    event->data.scalar.length))
		return rg_yaml_set_error(
			node, "holds a NUL or an invisible control character");
	node->text = rg_strdup((const char *)event->data.scalar.value);
	node->kind = RG_YAML_TEXT;
	if (event->data.scalar.style == YAML_PLAIN_SCALAR_STYLE &&
	    is_null(node->text))
		node->kind = RG_YAML_EMPTY;
	return 0;
}

static bool has_tag(const yaml_event_t *event)
{
	switch (event->type) {
	case YAML_SCALAR_EVENT:
		return event->data.scalar.tag;
	case YAML_SEQUENCE_START_EVENT:
		return event->data.sequence_start.tag;
	case YAML_MAPPING_START_EVENT:
		return event->data.mapping_start.tag;
	default:
		return false;
	}
}

static int check_and_count_node(struct reader *reader)
{
	if (reader->event.type == YAML_ALIAS_EVENT)
		return set_line_error(
			get_event_line(reader),
			"aliases are not allowed: write the value out, or quote text that starts with '*'");
	if (has_tag(&reader->event))
		return set_line_error(
			get_event_line(reader),
			"tags are not allowed: quote text that starts with '!'");
	if (++reader->node_count > RG_YAML_NODES_MAX)
		return rg_set_error(-EINVAL,
				    "line %zu: more than %d keys and values",
				    get_event_line(reader), RG_YAML_NODES_MAX);
	return 0;
}

static int read_key(struct reader *reader, struct rg_yaml_node *node)
{
	int err = check_and_count_node(reader);

	if (err)
		return err;
	if (reader->event.type != YAML_SCALAR_EVENT)
		return set_line_error(node->line, "a key must be text");
	if (reader->event.data.scalar.length > RG_YAML_KEY_MAX)
		return rg_set_error(-EINVAL,
				    "line %u: a key is longer than %d bytes",
				    node->line, RG_YAML_KEY_MAX);
	err = read_scalar(reader, node);
	if (err)
		return err;
	node->key = node->text;
	node->text = NULL;
	return read_next_event(reader);
}

static int compare_keys(const void *left, const void *right)
{
	const struct rg_yaml_node *a = *(struct rg_yaml_node *const *)left;
	const struct rg_yaml_node *b = *(struct rg_yaml_node *const *)right;
	int comparison = strcmp(a->key, b->key);

	return comparison ? comparison : (int)a->line - (int)b->line;
}

static int sort_and_check_unique_keys(struct rg_yaml_node *map)
{
	if (!map->count)
		return 0;
	qsort(map->children, map->count, sizeof(struct rg_yaml_node *),
	      compare_keys);
	for (size_t i = 1; i < map->count; i++)
		if (!strcmp(map->children[i - 1]->key, map->children[i]->key))
			return rg_yaml_set_error(
				map->children[i],
				"repeated key, first on line %u",
				map->children[i - 1]->line);
	return 0;
}

static struct rg_yaml_node *add_child(struct rg_yaml_node *parent, size_t line)
{
	struct rg_yaml_node *child = rg_zalloc(sizeof(*child));

	/* Grow when the count is 0 or a power of two: no capacity is stored. */
	if (!(parent->count & (parent->count - 1)))
		parent->children = rg_realloc_array(
			parent->children, 2 * parent->count + 1,
			sizeof(struct rg_yaml_node *));
	parent->children[parent->count++] = child;
	child->parent = parent;
	child->line = (unsigned int)line;
	return child;
}

/* Reads the value that starts at the current event. */
static int read_value(struct reader *reader, struct rg_yaml_node *node,
		      int depth)
{
	bool is_map = reader->event.type == YAML_MAPPING_START_EVENT;
	yaml_event_type_t end = is_map ? YAML_MAPPING_END_EVENT :
					 YAML_SEQUENCE_END_EVENT;
	int err = check_and_count_node(reader);

	if (err)
		return err;
	if (reader->event.type == YAML_SCALAR_EVENT)
		return read_scalar(reader, node);
	if (depth == RG_YAML_DEPTH_MAX)
		return rg_set_error(-EINVAL,
				    "line %zu: nested more than %d deep",
				    get_event_line(reader), RG_YAML_DEPTH_MAX);

	node->kind = is_map ? RG_YAML_MAP : RG_YAML_LIST;
	while (!(err = read_next_event(reader)) && reader->event.type != end) {
		struct rg_yaml_node *child =
			add_child(node, get_event_line(reader));

		if (is_map)
			err = read_key(reader, child);
		if (!err)
			err = read_value(reader, child, depth + 1);
		if (err)
			return err;
	}
	return err || !is_map ? err : sort_and_check_unique_keys(node);
}

static int skip_events(struct reader *reader, int count)
{
	int err = 0;

	while (!err && count--)
		err = read_next_event(reader);
	return err;
}

static int read_stream(struct reader *reader, struct rg_yaml_node *root)
{
	/* The stream's start, then the document's. */
	int err = skip_events(reader, 2);

	if (err)
		return err;
	if (reader->event.type != YAML_DOCUMENT_START_EVENT)
		return set_line_error(1, "the file is empty");
	err = read_next_event(reader);
	if (err)
		return err;
	root->line = (unsigned int)get_event_line(reader);
	/* The value, the document's end, then the stream's. */
	err = read_value(reader, root, 0);
	if (!err)
		err = skip_events(reader, 2);
	if (!err && reader->event.type != YAML_STREAM_END_EVENT)
		return set_line_error(
			get_event_line(reader),
			"a second document starts here: keep only one");
	return err;
}

/*
 * A '|' block includes its final newline, which an editor may not have saved.
 * The text may be UTF-16 with a byte order mark.
 */
static void ensure_final_newline(struct rg_buf *text)
{
	struct rg_span start = rg_buf_to_span(text),
		       end = rg_span_from_str("\n");

	if (rg_span_skip_prefix(&start, "\xff\xfe"))
		end = RG_SPAN("\n\0", 2);
	else if (rg_span_skip_prefix(&start, "\xfe\xff"))
		end = RG_SPAN("\0\n", 2);
	if (text->len < end.len ||
	    memcmp(text->data + text->len - end.len, end.data, end.len) != 0)
		rg_buf_append(text, end);
}

int rg_yaml_parse(struct rg_span text, struct rg_yaml_node **root)
{
	rg_autobuf struct rg_buf terminated_text = { 0 };
	struct reader reader = { .text = text };
	int err;

	if (text.len > RG_YAML_SIZE_MAX)
		return rg_set_error(-EFBIG, "larger than %d bytes",
				    RG_YAML_SIZE_MAX);
	if (!yaml_parser_initialize(&reader.parser))
		rg_die("out of memory");
	rg_buf_append(&terminated_text, text);
	ensure_final_newline(&terminated_text);
	yaml_parser_set_input_string(&reader.parser, terminated_text.data,
				     terminated_text.len);
	*root = rg_zalloc(sizeof(**root));
	err = read_stream(&reader, *root);
	yaml_event_delete(&reader.event);
	yaml_parser_delete(&reader.parser);
	if (err)
		rg_yaml_free(root);
	return err;
}

void rg_yaml_free(struct rg_yaml_node **root)
{
	struct rg_yaml_node *node = *root;

	if (!node)
		return;
	for (size_t i = 0; i < node->count; i++)
		rg_yaml_free(&node->children[i]);
	free(node->children);
	free(node->key);
	free(node->text);
	free(node);
	*root = NULL;
}

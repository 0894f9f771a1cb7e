// SPDX-License-Identifier: Apache-2.0
/* Writes a report as JSON, replacing each spool reference with its string. */
#include <stdlib.h>

#include "lib/fs/file.h"

#include "private.h"

/* ASCII-only output makes the file safe to print on a terminal. */
#define DUMP_FLAGS (JSON_ENCODE_ANY | JSON_ENSURE_ASCII)

struct writer {
	const struct spool *spool;
	struct rg_buf out;
	int fd;
	int error;
};

static void flush_output(struct writer *writer, size_t threshold)
{
	if (writer->out.len < threshold)
		return;
	if (!writer->error)
		writer->error =
			rg_write_all(writer->fd, rg_buf_to_span(&writer->out));
	writer->out.len = 0;
}

static int append_to_buffer(const char *text, size_t len, void *buffer)
{
	rg_buf_append(buffer, RG_SPAN(text, len));
	return 0;
}

static void encode_value(struct writer *writer, const json_t *value,
			 struct rg_buf *out)
{
	if (json_dump_callback(value, append_to_buffer, out, DUMP_FLAGS))
		writer->error = rg_set_error(
			-EINVAL, "cannot encode the report as JSON");
}

static void write_escaped(struct writer *writer, struct rg_span piece)
{
	rg_autobuf struct rg_buf quoted = {};
	json_auto_t *string = NULL;

	if (!report_needs_no_escape(piece)) {
		string = json_stringn_nocheck((const char *)piece.data,
					      piece.len);
		encode_value(writer, string, &quoted);
		if (writer->error)
			return;
		piece = RG_SPAN(quoted.data + 1, quoted.len - 2);
	}
	rg_buf_append(&writer->out, piece);
	flush_output(writer, SPOOL_PIECE_SIZE);
}

static void write_string(struct writer *writer, const json_t *string)
{
	spool_autoclose struct spool_reader reader =
		spool_open(writer->spool, string);
	struct rg_span piece;

	rg_buf_append_str(&writer->out, "\"");
	while (!writer->error && spool_read(&reader, &piece))
		write_escaped(writer, piece);
	rg_buf_append_str(&writer->out, "\"");
	writer->error = writer->error ?: reader.error;
}

static void write_line_break(struct writer *writer, int depth)
{
	rg_buf_append_str(&writer->out, "\n");
	while (depth--)
		rg_buf_append_str(&writer->out, "  ");
}

static void write_value(struct writer *writer, const json_t *value, int depth);

/* An array of scalars, such as a header or chunk sizes, is one line. */
static void write_array(struct writer *writer, const json_t *array, int depth)
{
	cursor_autoclose struct report_cursor cursor = { .array = array };
	const json_t *item = report_cursor_get(&cursor, 0);
	const bool is_multiline = json_is_object(item) || json_is_array(item);

	rg_buf_append_str(&writer->out, "[");
	for (size_t i = 0; (item = report_cursor_get(&cursor, i)); i++) {
		if (i)
			rg_buf_append_str(&writer->out,
					  is_multiline ? "," : ", ");
		if (is_multiline)
			write_line_break(writer, depth + 1);
		write_value(writer, item, depth + 1);
	}
	if (is_multiline)
		write_line_break(writer, depth);
	rg_buf_append_str(&writer->out, "]");
}

static void write_object(struct writer *writer, const json_t *object, int depth)
{
	const char *name, *separator = "";
	const json_t *value;

	rg_buf_append_str(&writer->out, "{");
	json_object_foreach((json_t *)object, name, value) {
		rg_buf_append_str(&writer->out, separator);
		write_line_break(writer, depth + 1);
		rg_buf_append_str(&writer->out, "\"");
		write_escaped(writer, rg_span_from_str(name));
		rg_buf_append_str(&writer->out, "\": ");
		write_value(writer, value, depth + 1);
		separator = ",";
	}
	if (*separator)
		write_line_break(writer, depth);
	rg_buf_append_str(&writer->out, "}");
}

static void write_value(struct writer *writer, const json_t *value, int depth)
{
	if (json_is_object(value))
		write_object(writer, value, depth);
	else if (json_is_array(value))
		write_array(writer, value, depth);
	else if (json_is_string(value))
		write_string(writer, value);
	else
		encode_value(writer, value, &writer->out);
	flush_output(writer, SPOOL_PIECE_SIZE);
}

int rg_report_write(const struct rg_report *report, int fd)
{
	struct writer writer = { .spool = report->spool, .fd = fd };

	write_value(&writer, report->json, 0);
	rg_buf_append_str(&writer.out, "\n");
	flush_output(&writer, 0);
	rg_buf_free(&writer.out);
	return writer.error;
}

static int write_contents(int fd, const void *report)
{
	return rg_report_write(report, fd);
}

int rg_report_save(const struct rg_report *report, const char *path)
{
	return rg_file_replace_with_callback(path, write_contents, report,
					     0600);
}

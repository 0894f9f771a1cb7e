// SPDX-License-Identifier: Apache-2.0
/*
 * Writes a response as it arrives, with control characters escaped on a
 * terminal.
 */
#include <fcntl.h>
#include <inttypes.h>
#include <string.h>
#include <unistd.h>

#include "lib/base/text.h"
#include "lib/fs/file.h"

#include "request.h"
#include "stop.h"

#define UTF8_MAX 4

static bool is_stdout(const char *path)
{
	return !path || !strcmp(path, "-");
}

static int check_path(const char *path)
{
	if (is_stdout(path) || !access(path, W_OK))
		return 0;
	if (errno != ENOENT)
		return rg_set_system_error("cannot write %s", path);
	return rg_file_check_writable(path);
}

int output_check_writable(const struct output *output)
{
	return check_path(output->path) ?: check_path(output->head_path);
}

static int open_path(const char *path)
{
	/* Reopening /dev/stdout would truncate it and write from offset 0. */
	const int stream = is_stdout(path) ? STDOUT_FILENO :
					     rg_file_find_stdio_fd(path);
	const int fd = stream >= 0 ?
			       dup(stream) :
			       open(path,
				    O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC,
				    0600);

	return fd < 0 ? rg_set_system_error("cannot write %s", path ?: "-") :
			fd;
}

/* Escapes control characters except newline and tab. */
static int write_escaped(int fd, struct rg_span bytes)
{
	rg_autobuf struct rg_buf text = {};
	size_t start = 0;

	for (size_t i = 0; i <= bytes.len; i++) {
		if (i < bytes.len && bytes.data[i] != '\n' &&
		    bytes.data[i] != '\t' && bytes.data[i] != '\r')
			continue;
		rg_buf_append_escaped(&text,
				      RG_SPAN(bytes.data + start, i - start));
		/* A carriage return could overwrite the line, so drop it. */
		if (i < bytes.len && bytes.data[i] != '\r')
			rg_buf_append(&text, RG_SPAN(bytes.data + i, 1));
		start = i + 1;
	}
	return write_until_stopped(fd, rg_buf_to_span(&text));
}

/* The length of @buf without a last character that more bytes may complete. */
static size_t get_complete_utf8_length(const struct rg_buf *buf)
{
	for (size_t tail_length = 1;
	     tail_length < UTF8_MAX && tail_length <= buf->len; tail_length++) {
		const uint8_t *lead = buf->data + buf->len - tail_length;

		if (*lead >= 0xc0)
			return rg_get_utf8_prefix_length(
				       RG_SPAN(lead, tail_length)) ?
				       buf->len :
				       buf->len - tail_length;
	}
	return buf->len;
}

static int write_body(struct output *output, struct rg_span bytes)
{
	struct rg_buf *partial = &output->partial_character;
	struct rg_span complete;

	if (!output->is_terminal)
		return write_until_stopped(output->fd, bytes);
	output->needs_newline = bytes.data[bytes.len - 1] != '\n';
	rg_buf_append(partial, bytes);
	complete = RG_SPAN(partial->data, get_complete_utf8_length(partial));
	rg_buf_consume(partial, complete.len);
	return write_escaped(output->fd, complete);
}

static int write_head(int fd, const struct rg_head *head)
{
	rg_autobuf struct rg_buf text = {};

	rg_buf_printf(&text, "HTTP/1.1 %u \r\n", head->status);
	for (size_t i = 0; i < head->header_count; i++)
		rg_buf_printf(&text, "%.*s: %.*s\r\n",
			      RG_SPAN_ARG(head->headers[i].name),
			      RG_SPAN_ARG(head->headers[i].value));
	if (head->length >= 0)
		rg_buf_printf(&text, "content-length: %" PRId64 "\r\n",
			      head->length);
	rg_buf_append_str(&text, "\r\n");
	return (isatty(fd) ? write_escaped :
			     write_until_stopped)(fd, rg_buf_to_span(&text));
}

static int handle_head(struct output *output, const struct rg_head *head)
{
	output->status = head->status;
	if (output->head_path) {
		rg_autoclose int fd = open_path(output->head_path);
		int err = fd < 0 ? fd : write_head(fd, head);

		if (err)
			return err;
	}
	if (output->skip_error_body && head->status >= 400)
		return 0;
	output->fd = open_path(output->path);
	if (output->fd < 0)
		return output->fd;
	output->is_terminal = isatty(output->fd);
	return output->include_head ? write_head(output->fd, head) : 0;
}

int output_write_part(struct output *output, const struct rg_message_part *part)
{
	int err = 0;

	if (part->kind == RG_MESSAGE_PART_HEAD)
		err = handle_head(output, part->head);
	else if (part->kind == RG_MESSAGE_PART_BODY && output->fd >= 0)
		err = write_body(output, part->bytes);
	return err ? rg_prefix_error(err, "the response") : 0;
}

int output_close(struct output *output)
{
	int err = 0;

	if (output->needs_newline) {
		rg_buf_append_str(&output->partial_character, "\n");
		err = write_escaped(output->fd,
				    rg_buf_to_span(&output->partial_character));
	}
	rg_buf_free(&output->partial_character);
	if (output->fd >= 0 && close(output->fd))
		err = rg_set_system_error("cannot write %s",
					  output->path ?: "-");
	output->fd = -1;
	return err;
}

/* SPDX-License-Identifier: Apache-2.0 */
/* "relgate request": the request's body, and the response's destination. */
#ifndef RELGATE_REQUEST_H
#define RELGATE_REQUEST_H

#include "headers.h"

/* request_body.c */

/* The options that make a body, which cannot be mixed. */
enum body_kind {
	BODY_NONE,
	BODY_DATA,
	BODY_FORM,
	BODY_UPLOAD,
};

enum data_style {
	DATA_TEXT, /* --data */
	DATA_RAW,
	DATA_BINARY,
	DATA_URLENCODE,
	DATA_JSON,
};

#define BOUNDARY_BYTES 16

struct body {
	enum body_kind kind;
	bool is_json;
	struct rg_buf bytes;
	char boundary[2 * BOUNDARY_BYTES + 1];
	const char *path; /* of an upload, which is read as it is sent */
	int fd;
	int64_t length; /* as in struct rg_head */
};

/**
 * body_add_data() - add the argument of a --data or --json option
 * @body: the body
 * @style: which option it is
 * @value: text, or "@FILE", as in curl
 *
 * Return: 0, -EINVAL if @body is of another kind, or an error reading the file.
 */
int body_add_data(struct body *body, enum data_style style, const char *value);

/**
 * body_add_field() - add the argument of --form
 * @body: the body
 * @value: NAME=TEXT, NAME=@FILE or NAME=<FILE, with any ;type= and ;filename=
 *
 * Return: as body_add_data(), or -EINVAL if @value has no "=".
 */
int body_add_field(struct body *body, const char *value);

/**
 * body_set_upload() - open the file of --upload-file
 * @body: the body
 * @path: "-" is standard input; must outlive @body
 *
 * Return: 0, -EINVAL if @body is not empty, -EISDIR, or an error of open().
 */
int body_set_upload(struct body *body, const char *path);

/**
 * body_finish() - set a body's length, after the last option
 * @body: the body
 * @headers: receives a default Content-Type
 *
 * Return: as headers_add_default().
 */
int body_finish(struct body *body, struct headers *headers);

/**
 * body_read_part() - get the next bytes of a finished body, or its end
 * @body: the body; reading an upload may block
 * @part: valid until the next call
 *
 * Return: 0, an error of stop_check(), or an error of read().
 */
int body_read_part(struct body *body, struct rg_message_part *part);

/**
 * body_free() - free a body, and close an upload's file
 * @body: in any state
 */
void body_free(struct body *body);

/* request_output.c */

struct output {
	const char *path; /* NULL or "-": standard output */
	const char *head_path;
	bool include_head;
	bool skip_error_body;

	unsigned int status;
	int fd; /* -1 until the head arrives */
	bool is_terminal;
	struct rg_buf partial_character; /* incomplete UTF-8 */
	bool needs_newline;
};

/**
 * output_check_writable() - check the output paths, without creating a file
 * @output: has its options
 *
 * Return: 0 or a negative errno.
 */
int output_check_writable(const struct output *output);

/**
 * output_write_part() - write a part of the response
 * @output: its files are opened when the head arrives
 * @part: escaped if the destination is a terminal
 *
 * Return: 0, an error of open(), or an error of write_until_stopped().
 */
int output_write_part(struct output *output,
		      const struct rg_message_part *part);

/**
 * output_close() - end a terminal's last line, and close the file
 * @output: in any state
 *
 * Return: 0, or an error of write() or close().
 */
int output_close(struct output *output);

#endif

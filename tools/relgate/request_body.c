// SPDX-License-Identifier: Apache-2.0
/* A request's body, from curl's options for data, forms and uploads. */
#include <ctype.h>
#include <fcntl.h>
#include <string.h>
#include <sys/param.h>
#include <sys/stat.h>
#include <unistd.h>

#include "lib/base/text.h"
#include "lib/crypto/crypto.h"

#include "request.h"
#include "stop.h"

/* With the content type byte, a full part needs no padding. */
#define PART_SIZE ((size_t)64 * 1024 - 1)

static int set_kind(struct body *body, enum body_kind kind)
{
	if (body->kind != BODY_NONE &&
	    (body->kind != kind || kind == BODY_UPLOAD))
		return rg_set_error(
			-EINVAL,
			"a request has one body: --data, --form or one --upload-file");
	body->kind = kind;
	return 0;
}

static void append_urlencoded(struct rg_buf *out, struct rg_span bytes)
{
	static const char digits[] = "0123456789ABCDEF";
	uint8_t *const start = rg_buf_reserve(out, 3 * bytes.len),
		       *cursor = start;

	for (size_t i = 0; i < bytes.len; i++) {
		const uint8_t byte = bytes.data[i];

		if (isalnum(byte) || (byte && strchr("-._~", byte))) {
			*cursor++ = byte;
		} else if (byte == ' ') {
			*cursor++ = '+';
		} else {
			*cursor++ = '%';
			*cursor++ = digits[byte >> 4];
			*cursor++ = digits[byte & 0xf];
		}
	}
	out->len += cursor - start;
}

/* "CONTENT", "[NAME]=CONTENT" or "[NAME]@FILE". */
static int append_urlencoded_pair(struct rg_buf *out, const char *value)
{
	const char *separator = strchr(value, '=') ?: strchr(value, '@');
	rg_autobuf struct rg_buf content = {};
	int err = 0;

	if (separator && *separator == '@')
		err = read_argument_file(separator + 1, &content);
	else
		rg_buf_append_str(&content, separator ? separator + 1 : value);
	if (separator && separator != value)
		rg_buf_printf(out, "%.*s=", (int)(separator - value), value);
	append_urlencoded(out, rg_buf_to_span(&content));
	return err;
}

static void strip_newlines(struct rg_buf *buf, size_t from)
{
	size_t length = from;

	for (size_t i = from; i < buf->len; i++)
		if (buf->data[i] != '\r' && buf->data[i] != '\n')
			buf->data[length++] = buf->data[i];
	buf->len = length;
}

int body_add_data(struct body *body, enum data_style style, const char *value)
{
	struct rg_buf *out = &body->bytes;
	int err = set_kind(body, BODY_DATA);
	size_t start;

	if (err)
		return err;
	body->is_json |= style == DATA_JSON;
	if (out->len && style != DATA_JSON)
		rg_buf_append_str(out, "&");
	if (style == DATA_URLENCODE)
		return append_urlencoded_pair(out, value);
	if (*value != '@' || style == DATA_RAW) {
		rg_buf_append_str(out, value);
		return 0;
	}
	start = out->len;
	err = read_argument_file(value + 1, out);
	if (style == DATA_TEXT)
		strip_newlines(out, start);
	return err;
}

/* As browsers do: WHATWG HTML, "multipart/form-data encoding algorithm". */
static void append_parameter(struct rg_buf *out, const char *key,
			     const char *text)
{
	rg_buf_printf(out, "; %s=\"", key);
	for (; *text; text++)
		rg_buf_printf(out, strchr("\"\r\n", *text) ? "%%%02X" : "%c",
			      *text);
	rg_buf_append_str(out, "\"");
}

/*
 * Truncates @text at its first ";type=" or its first ";filename=", whichever is
 * later, and stores that value. Returns false if it has neither.
 */
static bool cut_attribute(char *text, const char **type, const char **filename)
{
	char *type_start = strstr(text, ";type=");
	char *name_start = strstr(text, ";filename=");
	char *last = type_start && (!name_start || type_start > name_start) ?
			     type_start :
			     name_start;

	if (!last)
		return false;
	*(last == type_start ? type : filename) = strchr(last, '=') + 1;
	*last = '\0';
	return true;
}

int body_add_field(struct body *body, const char *value)
{
	rg_autofree char *name = rg_strdup(value);
	const char *type = NULL, *filename = NULL;
	struct rg_buf *out = &body->bytes;
	char *content = strchr(name, '=');
	uint8_t random[BOUNDARY_BYTES];
	int err = set_kind(body, BODY_FORM);

	if (err)
		return err;
	if (!content)
		return rg_set_error(-EINVAL,
				    "--form takes NAME=TEXT or NAME=@FILE");
	*content++ = '\0';
	while (cut_attribute(content, &type, &filename))
		;
	if (*content == '@') {
		filename = filename ?: basename(content + 1);
		type = type ?: "application/octet-stream";
	}
	if (!*body->boundary) {
		rg_get_random_bytes(random, sizeof(random));
		rg_format_hex(body->boundary, RG_SPAN_OF(random));
	}
	rg_buf_printf(out, "--%s\r\nContent-Disposition: form-data",
		      body->boundary);
	append_parameter(out, "name", name);
	if (filename)
		append_parameter(out, "filename", filename);
	if (type)
		rg_buf_printf(out, "\r\nContent-Type: %s", type);
	rg_buf_append_str(out, "\r\n\r\n");
	if (*content == '@' || *content == '<')
		err = read_argument_file(content + 1, out);
	else
		rg_buf_append_str(out, content);
	rg_buf_append_str(out, "\r\n");
	return err;
}

int body_set_upload(struct body *body, const char *path)
{
	const bool is_stdin = !strcmp(path, "-");
	int err = set_kind(body, BODY_UPLOAD);
	struct stat status;

	if (err)
		return err;
	body->path = path;
	body->fd = is_stdin ? dup(STDIN_FILENO) :
			      open(path, O_RDONLY | O_CLOEXEC);
	if (body->fd < 0 || fstat(body->fd, &status))
		return rg_set_system_error("cannot open %s", path);
	if (S_ISDIR(status.st_mode))
		return rg_set_error(-EISDIR, "%s is a directory", path);
	/* Files in /proc have content, but no size. */
	body->length = S_ISREG(status.st_mode) && status.st_size && !is_stdin ?
			       status.st_size :
			       RG_LENGTH_STREAMED;
	return 0;
}

int body_finish(struct body *body, struct headers *headers)
{
	const char *type = body->is_json ? "application/json" :
					   "application/x-www-form-urlencoded";
	rg_autofree char *multipart = NULL;

	if (body->kind == BODY_NONE)
		body->length = RG_LENGTH_NO_BODY;
	if (body->kind == BODY_NONE || body->kind == BODY_UPLOAD)
		return 0;
	if (body->kind == BODY_FORM) {
		rg_buf_printf(&body->bytes, "--%s--\r\n", body->boundary);
		multipart = rg_asprintf("multipart/form-data; boundary=%s",
					body->boundary);
	}
	body->length = (int64_t)body->bytes.len;
	return headers_add_default(headers, "content-type",
				   rg_span_from_str(multipart ?: type));
}

int body_read_part(struct body *body, struct rg_message_part *part)
{
	struct rg_buf *bytes = &body->bytes;

	if (body->kind == BODY_UPLOAD) {
		const ssize_t len = read(
			body->fd, rg_buf_reserve(bytes, PART_SIZE), PART_SIZE);

		if (len < 0)
			return stop_check() ?:
				       rg_set_system_error("cannot read %s",
							   body->path);
		bytes->len = len;
	}
	*part = (struct rg_message_part){
		.kind = bytes->len ? RG_MESSAGE_PART_BODY : RG_MESSAGE_PART_END,
		.bytes = RG_SPAN(bytes->data, MIN(bytes->len, PART_SIZE)),
	};
	rg_buf_consume(bytes, part->bytes.len);
	return 0;
}

void body_free(struct body *body)
{
	if (body->kind == BODY_UPLOAD)
		rg_closep(&body->fd);
	rg_buf_free(&body->bytes);
}

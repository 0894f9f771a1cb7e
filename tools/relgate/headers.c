// SPDX-License-Identifier: Apache-2.0
/* Parses headers given on the command line. */
#include <ctype.h>
#include <stdlib.h>
#include <string.h>

#include "lib/base/lines.h"
#include "lib/base/text.h"
#include "lib/fs/file.h"

#include "headers.h"

#define ARGUMENT_FILE_MAX ((size_t)1024 * 1024 * 1024)

int read_argument_file(const char *path, struct rg_buf *out)
{
	return rg_file_read(strcmp(path, "-") ? path : "/dev/stdin",
			    ARGUMENT_FILE_MAX, out);
}

/* A value with no data marks a header that must not be sent. */
static int append_header(struct headers *headers, struct rg_span name,
			 struct rg_span value)
{
	struct rg_header *header = &headers->items[headers->count];
	char *lowercase_name;

	if (headers->count == ARRAY_SIZE(headers->items))
		return rg_set_error(-E2BIG, "more than %zu headers were given",
				    ARRAY_SIZE(headers->items));
	lowercase_name = rg_span_dup(name);
	for (size_t i = 0; i < name.len; i++)
		lowercase_name[i] = (char)tolower(name.data[i]);
	header->name = RG_SPAN(lowercase_name, name.len);
	header->value =
		RG_SPAN(value.data ? rg_span_dup(value) : NULL, value.len);
	headers->count++;
	if (rg_header_is_hop_by_hop(header->name))
		return 0;
	return rg_headers_check(header, 1);
}

static int parse_header_line(struct headers *headers, const char *line)
{
	const size_t name_len = strcspn(line, ":;");
	struct rg_span value;

	if (!line[name_len] || (line[name_len] == ';' && line[name_len + 1]))
		return rg_set_error(-EINVAL,
				    "the header \"%s\" is not \"Name: value\"",
				    line);
	value = rg_span_from_str(line + name_len + 1 +
				 strspn(line + name_len + 1, " \t"));
	while (value.len && isblank(value.data[value.len - 1]))
		value.len--;
	if (!value.len && line[name_len] == ':')
		value.data = NULL;
	return append_header(headers, RG_SPAN(line, name_len), value);
}

int headers_add(struct headers *headers, const char *argument)
{
	rg_autobuf struct rg_buf file = {}, lines = {};
	char *text, *line, *rest;
	int err;

	if (*argument != '@')
		return parse_header_line(headers, argument);
	err = read_argument_file(argument + 1, &file);
	rg_buf_normalize_lines(&lines, rg_buf_to_span(&file));
	text = (char *)rg_buf_to_str(&lines);
	for (; !err && (line = strtok_r(text, "\n", &rest)); text = NULL)
		err = parse_header_line(headers, line);
	return err;
}

int headers_add_default(struct headers *headers, const char *name,
			struct rg_span value)
{
	for (size_t i = 0; i < headers->count; i++)
		if (rg_span_equal_str(headers->items[i].name, name))
			return 0;
	return append_header(headers, rg_span_from_str(name), value);
}

size_t headers_copy_sendable(const struct headers *headers,
			     struct rg_header *out)
{
	size_t count = 0;

	for (size_t i = 0; i < headers->count; i++)
		if (headers->items[i].value.data &&
		    !rg_header_is_hop_by_hop(headers->items[i].name))
			out[count++] = headers->items[i];
	return count;
}

void headers_free(struct headers *headers)
{
	for (size_t i = 0; i < headers->count; i++) {
		free((void *)headers->items[i].name.data);
		free((void *)headers->items[i].value.data);
	}
	headers->count = 0;
}

/* SPDX-License-Identifier: Apache-2.0 */
/* Headers given on the command line, in the syntax of curl's -H. */
#ifndef RELGATE_HEADERS_H
#define RELGATE_HEADERS_H

#include "lib/http/http.h"

/* Owns its strings. Names are lowercase; a NULL value suppresses a header. */
struct headers {
	struct rg_header items[RG_HTTP_MAX_HEADERS];
	size_t count;
};

/**
 * headers_add() - add the argument of a -H option
 * @headers: the list
 * @argument: "Name: value", "Name;" for an empty value, "Name:" to suppress the
 *	header, or "@FILE" for one of those on each line
 *
 * Return: 0, -E2BIG if the list is full, or an error for a header or a file.
 */
int headers_add(struct headers *headers, const char *argument);

/**
 * headers_add_default() - add a header, unless it was given or suppressed
 * @headers: the list
 * @name: in lowercase
 * @value: copied
 *
 * Return: as headers_add().
 */
int headers_add_default(struct headers *headers, const char *name,
			struct rg_span value);

/**
 * headers_copy_sendable() - copy all but suppressed and hop-by-hop headers
 * @headers: the list
 * @out: receives up to RG_HTTP_MAX_HEADERS headers, which point into @headers
 *
 * Return: the number of headers in @out.
 */
size_t headers_copy_sendable(const struct headers *headers,
			     struct rg_header *out);

/**
 * headers_free() - free the strings, and leave the list empty
 * @headers: the list
 */
void headers_free(struct headers *headers);

/**
 * read_argument_file() - read a file that an option names
 * @path: "-" is standard input
 * @out: the content is appended
 *
 * Return: 0, or an error of rg_file_read().
 */
int read_argument_file(const char *path, struct rg_buf *out);

#endif

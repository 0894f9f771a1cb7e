/* SPDX-License-Identifier: Apache-2.0 */
/* Converts between HTTP/2 field lists and struct rg_head. */
#ifndef CALLOUT_FIELDS_H
#define CALLOUT_FIELDS_H

#include <nghttp2/nghttp2.h>

#include "lib/http/http.h"

/* A head's headers, plus pseudo-headers, content-length and a credential. */
#define FIELDS_MAX (RG_HTTP_MAX_HEADERS + 8)

/* A header block that is collected field by field. Empty when zeroed. */
struct fields {
	struct rg_head head; /* valid after fields_finish() or fields_copy() */
	bool expects_continue; /* the block had "expect: 100-continue" */

	struct rg_header *headers; /* only the lengths, until finished */
	size_t count;
	struct rg_buf text; /* the names and values, concatenated */
	struct rg_buf cookie; /* all cookie fields, joined */
	bool too_large; /* fields were dropped at a limit */
};

/**
 * fields_add() - append a received field
 * @fields: an unfinished block
 * @name: copied
 * @value: copied
 *
 * A field beyond the limits is dropped, and fields_check() then fails.
 */
void fields_add(struct fields *fields, struct rg_span name,
		struct rg_span value);

/**
 * fields_finish() - convert a complete block to an HTTP/1.1-style head
 * @fields: its head is filled in, without pseudo-headers or hop-by-hop headers
 * @ends_stream: true if no body follows
 */
void fields_finish(struct fields *fields, bool ends_stream);

/**
 * fields_copy() - fill a block with an exact copy of a head's headers
 * @fields: an empty block, which needs no fields_finish() afterwards
 * @head: only its headers are copied
 */
void fields_copy(struct fields *fields, const struct rg_head *head);

/**
 * fields_check() - check that a block can be written safely as HTTP/1.1
 * @fields: a finished block
 * @are_trailers: true if the block has no request or status line
 *
 * Return: 0, -EMSGSIZE if it exceeds the limits, or -EBADMSG.
 */
int fields_check(const struct fields *fields, bool are_trailers);

/**
 * fields_free() - free a block's memory
 * @fields: empty and reusable afterwards
 */
void fields_free(struct fields *fields);

/* A head in nghttp2's format. The items point into the head and this struct. */
struct field_list {
	nghttp2_nv items[FIELDS_MAX];
	size_t count;
	char status[sizeof("4294967295")];
	char length[sizeof("9223372036854775807")];
};

/**
 * field_list_init() - convert a head to an nghttp2 field list
 * @list: valid as long as @head is
 * @head: a request, a response or trailers
 * @tls: selects a request's :scheme
 */
void field_list_init(struct field_list *list, const struct rg_head *head,
		     bool tls);

#endif

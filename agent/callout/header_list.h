/* SPDX-License-Identifier: Apache-2.0 */
/* Case-insensitive tokens and comma-separated lists in a header's value. */
#ifndef CALLOUT_HEADER_LIST_H
#define CALLOUT_HEADER_LIST_H

#include <strings.h>

#include "lib/base/lines.h"

/**
 * header_starts_with() - match a prefix, ignoring case
 * @value: a header value
 * @prefix: the prefix
 *
 * Return: true if @value starts with @prefix.
 */
static inline bool header_starts_with(struct rg_span value, const char *prefix)
{
	return value.len >= strlen(prefix) &&
	       !strncasecmp((const char *)value.data, prefix, strlen(prefix));
}

/**
 * header_token_is() - compare a token, ignoring case
 * @token: part of a header value
 * @expected: the text to compare with
 *
 * Return: true if they are equal.
 */
static inline bool header_token_is(struct rg_span token, const char *expected)
{
	return token.len == strlen(expected) &&
	       header_starts_with(token, expected);
}

/**
 * header_pop_item() - remove the first item of a list
 * @list: advanced past the item and its separator
 * @separator: ends the item; without one, the item is all of @list
 *
 * Return: the item, without surrounding spaces and tabs.
 */
static inline struct rg_span header_pop_item(struct rg_span *list,
					     char separator)
{
	struct rg_span item;

	if (!rg_span_split(list, separator, &item)) {
		item = *list;
		list->len = 0;
	}
	while (rg_span_skip_prefix(&item, " ") ||
	       rg_span_skip_prefix(&item, "\t"))
		continue;
	while (item.len && (item.data[item.len - 1] == ' ' ||
			    item.data[item.len - 1] == '\t'))
		item.len--;
	return item;
}

#endif

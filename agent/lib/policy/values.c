// SPDX-License-Identifier: Apache-2.0
/* Names, prefixes, URLs and string lists, which several policy sections use. */
#include <ctype.h>
#include <stdlib.h>
#include <string.h>

#include "private.h"

#define NAME_LENGTH_MAX 63

bool rg_is_token(const char *text, const char *punctuation, size_t max)
{
	size_t len = 0;

	for (; text[len]; len++)
		if (!isalnum((uint8_t)text[len]) &&
		    !strchr(punctuation, text[len]))
			return false;
	return len && len <= max;
}

int rg_yaml_check_name(const struct rg_yaml_node *node, const char *name)
{
	if (!rg_is_token(name, "-_", NAME_LENGTH_MAX) ||
	    strpbrk(name, "ABCDEFGHIJKLMNOPQRSTUVWXYZ"))
		return rg_yaml_set_error(
			node,
			"a name is 1 to %d lower-case letters, digits, '-' or '_'",
			NAME_LENGTH_MAX);
	return 0;
}

int rg_yaml_read_ip_prefix(const struct rg_yaml_node *node,
			   struct rg_prefix *prefix)
{
	int err = rg_yaml_expect(node, RG_YAML_TEXT);

	if (err || !node)
		return err;
	return rg_prefix_parse(node->text, prefix) ?
		       rg_yaml_prefix_error(node) :
		       0;
}

int rg_yaml_parse_url_prefix(const struct rg_yaml_node *node, const char *text,
			     struct rg_url *url)
{
	if (rg_url_parse(url, rg_span_from_str(text)))
		return rg_yaml_prefix_error(node);
	if (strchr(url->target, '?'))
		return rg_yaml_set_error(node,
					 "a URL prefix cannot hold a query");
	return 0;
}

void rg_strings_add(struct rg_strings *strings, char *text)
{
	strings->items = rg_realloc_array(strings->items, strings->count + 2,
					  sizeof(*strings->items));
	strings->items[strings->count++] = text;
	strings->items[strings->count] = NULL;
}

bool rg_strings_contain(const struct rg_strings *strings, const char *text)
{
	for (size_t i = 0; i < strings->count; i++)
		if (!strcmp(strings->items[i], text))
			return true;
	return false;
}

json_t *rg_strings_to_json(const struct rg_strings *strings)
{
	json_t *array = json_array();

	for (size_t i = 0; i < strings->count; i++)
		json_array_append_new(array, json_string(strings->items[i]));
	return array;
}

void rg_strings_free(struct rg_strings *strings)
{
	for (size_t i = 0; i < strings->count; i++)
		free(strings->items[i]);
	free(strings->items);
}

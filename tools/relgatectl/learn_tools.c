// SPDX-License-Identifier: Apache-2.0
/*
 * Drafts tools from the calls that callout has observed. Each line is "APP
 * METHOD ORIGIN ADDRESS", with "-" for an unknown field. URL paths are users'
 * data, and are not recorded.
 */
#include <ctype.h>
#include <stdlib.h>
#include <string.h>

#include "lib/base/lines.h"

#include "relgatectl.h"

/* A numeric suffix must still fit in a 63-byte DNS label. */
#define STEM_MAX 56

struct draft {
	json_t *policy;
	json_t *names; /* of the new tools, by their URLs */
};

/* Consumes the reference to @default_value. Returns a borrowed reference. */
static json_t *get_or_add_member(json_t *object, const char *key,
				 json_t *default_value)
{
	if (!json_object_get(object, key))
		json_object_set(object, key, default_value);
	json_decref(default_value);
	return json_object_get(object, key);
}

static void append_unique(json_t *object, const char *key, const char *text)
{
	json_t *list = get_or_add_member(object, key, json_array());

	for (size_t i = 0; i < json_array_size(list); i++)
		if (!strcmp(json_string_value(json_array_get(list, i)), text))
			return;
	json_array_append_new(list, json_string(text));
}

static char *create_unique_name(const json_t *tools, const char *host)
{
	rg_autofree char *stem = rg_asprintf("%.*s", STEM_MAX, host);
	char *name;

	for (char *c = stem; *c; c++)
		if (!isalnum((uint8_t)*c))
			*c = '-';
	name = rg_strdup(stem);
	for (int number = 2; json_object_get(tools, name); number++) {
		free(name);
		name = rg_asprintf("%s-%d", stem, number);
	}
	return name;
}

static const char *get_or_add_tool(struct draft *draft,
				   const struct rg_url *url)
{
	json_t *tools =
		get_or_add_member(draft->policy, "tools", json_object());
	rg_autobuf struct rg_buf text = { 0 };
	const char *origin;

	rg_url_format(&text, url);
	origin = rg_buf_to_str(&text);
	if (!json_object_get(draft->names, origin)) {
		rg_autofree char *name = create_unique_name(tools, url->host);

		json_object_set_new(tools, name,
				    json_pack("{ss}", "url", origin));
		json_object_set_new(draft->names, origin, json_string(name));
	}
	return json_string_value(json_object_get(draft->names, origin));
}

static char *pop_field(struct rg_span *line)
{
	struct rg_span field = *line;

	rg_span_split(line, ' ', &field);
	return rg_span_dup(field);
}

static void add_call(struct draft *draft, struct rg_span line)
{
	rg_autofree char *app_name = pop_field(&line);
	rg_autofree char *method = pop_field(&line);
	rg_autofree char *origin = pop_field(&line);
	rg_autofree char *address_text = pop_field(&line);
	RG_CLEANUP(rg_url_free) struct rg_url url = { 0 };
	struct in6_addr address;
	json_t *tool, *app;
	const char *name;

	if (rg_url_parse(&url, rg_span_from_str(origin)))
		return;
	name = get_or_add_tool(draft, &url);
	tool = json_object_get(json_object_get(draft->policy, "tools"), name);
	append_unique(tool, "methods", method);
	if (!rg_address_parse(address_text, &address) &&
	    !rg_address_is_public(&address))
		append_unique(tool, "addresses", address_text);
	app = json_object_get(json_object_get(draft->policy, "apps"), app_name);
	if (app)
		append_unique(app, "tools", name);
}

void learn_tools(struct rg_buf *out, json_t *policy, struct rg_span calls)
{
	json_auto_t *names = json_object();
	struct draft draft = { policy, names };
	struct rg_span line;
	const char *origin;
	json_t *name;

	while (rg_span_split(&calls, '\n', &line))
		add_call(&draft, line);
	json_object_foreach(names, origin, name)
		rg_buf_printf(
			out,
			"# The new tool %s allows every path: add a prefix to its url.\n",
			json_string_value(name));
}

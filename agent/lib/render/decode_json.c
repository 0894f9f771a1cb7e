// SPDX-License-Identifier: Apache-2.0
/* Decodes a JSON body into rows, and extracts the function calls in it. */
#include <stdlib.h>
#include <string.h>

#include "decode.h"

/* A value that is nested deeper than this is one row. */
#define MAX_DEPTH 8
/*
 * A value with a longer path is one row, since each member would repeat the
 * path.
 */
#define MAX_PATH 200
#define SHORT_REALS JSON_REAL_PRECISION(15)

static bool starts_container(struct rg_span text)
{
	for (size_t i = 0; i < text.len; i++)
		if (text.data[i] > ' ')
			return text.data[i] == '{' || text.data[i] == '[';
	return false;
}

/* A repeated key would hide its first value, so such a body stays text. */
static json_t *parse_container(struct rg_span text,
			       struct decode_budget *budget)
{
	if (!starts_container(text) ||
	    !render_charge_separators(budget, text, ",[{"))
		return NULL;
	return json_loadb((const char *)text.data, text.len,
			  JSON_REJECT_DUPLICATES | JSON_ALLOW_NUL, NULL);
}

/*
 * Prints reals with 15 digits (0.7, not 0.69999999999999996) if they parse back
 * to the same value, and otherwise in full.
 */
static char *format_value(const json_t *value)
{
	char *text = json_dumps(value, JSON_ENCODE_ANY | SHORT_REALS);
	json_auto_t *reparsed =
		json_loads(text, JSON_DECODE_ANY | JSON_ALLOW_NUL, NULL);

	if (json_equal(reparsed, value))
		return text;
	free(text);
	return json_dumps(value, JSON_ENCODE_ANY);
}

static void add_leaf(json_t *rows, const char *path, const json_t *value)
{
	rg_autofree char *text =
		json_string_length(value) ? NULL : format_value(value);

	render_add_row(rows, rg_span_from_str(path),
		       text ? rg_span_from_str(text) : report_to_span(value));
}

struct invocation {
	const char *kind;
	json_t *container; /* of "name" and the arguments */
	const char *arguments_key;
};

/*
 * Recognizes an MCP, Anthropic or OpenAI function call. The result's kind is
 * NULL if @object is none of them.
 */
static struct invocation find_invocation(json_t *object)
{
	struct invocation found = { NULL, object, "arguments" };

	if (report_field_equals(object, "method", "tools/call")) {
		found.kind = "MCP tool";
		found.container = json_object_get(object, "params");
	} else if (report_field_equals(object, "type", "tool_use")) {
		found.kind = "function";
		found.arguments_key = "input";
	} else if (json_object_get(object, "arguments")) {
		found.kind = "function";
	}
	if (!json_is_string(json_object_get(found.container, "name")))
		found.kind = NULL;
	return found;
}

/* Whether @value contains a function call or a chat message. */
static bool contains_call_or_message(json_t *value, int depth)
{
	const char *name;
	json_t *member;
	size_t i;

	if (depth > MAX_DEPTH)
		return false;
	if (find_invocation(value).kind || (json_object_get(value, "role") &&
					    json_object_get(value, "content")))
		return true;
	json_array_foreach(value, i, member)
		if (contains_call_or_message(member, depth + 1))
			return true;
	json_object_foreach(value, name, member)
		if (contains_call_or_message(member, depth + 1))
			return true;
	return false;
}

static void add_value_rows(json_t *rows, const char *path, json_t *value,
			   int depth, struct decode_budget *budget);

static void add_member_rows(json_t *rows, const char *path, json_t *value,
			    int depth, struct decode_budget *budget)
{
	const char *name;
	json_t *member;
	size_t i;

	json_array_foreach(value, i, member) {
		rg_autofree char *member_path = rg_asprintf("%s[%zu]", path, i);

		add_value_rows(rows, member_path, member, depth + 1, budget);
	}
	json_object_foreach(value, name, member) {
		rg_autofree char *member_path =
			rg_asprintf("%s%s%s", path, *path ? "." : "", name);

		add_value_rows(rows, member_path, member, depth + 1, budget);
	}
}

/* Adds the call's row, and deletes from @object the fields that it displays. */
static void extract_invocation(json_t *rows, json_t *object,
			       const struct invocation *call, int depth,
			       struct decode_budget *budget)
{
	json_t *raw_arguments =
		json_object_get(call->container, call->arguments_key);
	/* OpenAI's arguments are JSON inside a string. */
	json_auto_t *parsed_arguments =
		parse_container(report_to_span(raw_arguments), budget);
	json_t *arguments = parsed_arguments ?: raw_arguments,
	       *children = json_array();

	if (json_is_object(arguments))
		add_member_rows(children, "", arguments, depth, budget);
	else if (arguments)
		add_leaf(children, call->arguments_key, arguments);
	json_array_append_new(
		rows, json_pack("{sOssso}", "call",
				json_object_get(call->container, "name"),
				"kind", call->kind, "rows", children));
	json_object_del(call->container, "name");
	json_object_del(call->container, call->arguments_key);
	if (call->container == object)
		return;
	json_object_del(object, "method");
	if (report_field_equals(object, "jsonrpc", "2.0"))
		json_object_del(object, "jsonrpc");
	if (!json_object_size(call->container))
		json_object_del(object, "params");
}

/* {"role": "user", "content": "Hi"} is one row. */
static bool add_message(json_t *rows, const char *path, const json_t *object)
{
	const json_t *content = json_object_get(object, "content");
	const struct rg_span role = report_get_string(object, "role");
	rg_autobuf struct rg_buf name = {};

	if (json_object_size(object) != 2 || !role.len ||
	    !json_string_length(content))
		return false;
	rg_buf_printf(&name, "%s%s(", path, *path ? " " : "");
	rg_buf_append(&name, role);
	rg_buf_append_str(&name, ")");
	render_add_row(rows, rg_buf_to_span(&name), report_to_span(content));
	return true;
}

/*
 * Splits @value into a row for each member if it is the top-level object, or
 * contains a function call or a chat message. Any other value is one row.
 */
static void add_value_rows(json_t *rows, const char *path, json_t *value,
			   int depth, struct decode_budget *budget)
{
	const struct invocation call = find_invocation(value);

	if ((depth || !json_object_size(value)) &&
	    (strlen(path) > MAX_PATH ||
	     !contains_call_or_message(value, depth))) {
		add_leaf(rows, path, value);
		return;
	}
	if (call.kind)
		extract_invocation(rows, value, &call, depth, budget);
	else if (add_message(rows, path, value))
		return;
	add_member_rows(rows, path, value, depth, budget);
}

bool render_decode_json(json_t *rows, struct rg_span text,
			struct decode_budget *budget)
{
	json_auto_t *json = parse_container(text, budget);

	if (json)
		add_value_rows(rows, "", json, 0, budget);
	return json;
}

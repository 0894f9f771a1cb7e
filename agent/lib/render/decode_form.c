// SPDX-License-Identifier: Apache-2.0
/* Decodes URL queries, URL-encoded forms and multipart forms into rows. */
#include <string.h>
#include <strings.h>

#include "lib/base/lines.h"
#include "lib/base/text.h"

#include "decode.h"

/* A "%" that starts no escape stands for itself, as in a browser. */
static void append_form_decoded(struct rg_buf *out, struct rg_span text)
{
	for (size_t i = 0; i < text.len; i++) {
		if (text.data[i] == '%' && text.len - i > 2 &&
		    !rg_buf_decode_hex(out, RG_SPAN(text.data + i + 1, 2)))
			i += 2;
		else if (text.data[i] == '+')
			rg_buf_append_str(out, " ");
		else
			rg_buf_append(out, RG_SPAN(text.data + i, 1));
	}
}

/* Consumes @rest through @separator, or all of it, and returns the piece. */
static struct rg_span pop_until(struct rg_span *rest, char separator)
{
	struct rg_span piece;

	if (rg_span_split(rest, separator, &piece))
		return piece;
	piece = *rest;
	rest->len = 0;
	return piece;
}

bool render_decode_form(json_t *rows, struct rg_span text,
			struct decode_budget *budget)
{
	if (!render_charge_separators(budget, text, "&"))
		return false;
	while (text.len) {
		struct rg_span pair = pop_until(&text, '&');
		rg_autobuf struct rg_buf name = {};
		rg_autobuf struct rg_buf value = {};

		if (!pair.len)
			continue;
		append_form_decoded(&name, pop_until(&pair, '='));
		append_form_decoded(&value, pair);
		render_add_row(rows, rg_buf_to_span(&name),
			       rg_buf_to_span(&value));
	}
	return true;
}

static bool split_at_string(struct rg_span *rest, const char *delimiter,
			    struct rg_span *piece)
{
	const uint8_t *match =
		memmem(rest->data, rest->len, delimiter, strlen(delimiter));

	if (!match)
		return false;
	*piece = RG_SPAN(rest->data, match - rest->data);
	*rest = RG_SPAN(match, rest->len - piece->len);
	return rg_span_skip_prefix(rest, delimiter);
}

/* Appends a part's name, then the rest of its headers, such as a file name. */
static void append_part_name(struct rg_buf *out, struct rg_span head)
{
	static const char standard_prefix[] =
		"content-disposition: form-data; name=\"";
	const size_t len = strlen(standard_prefix);
	struct rg_span line;

	if (head.len > len &&
	    !strncasecmp((const char *)head.data, standard_prefix, len)) {
		head = RG_SPAN(head.data + len, head.len - len);
		rg_buf_append(out, pop_until(&head, '"'));
	}
	while (split_at_string(&head, "\r\n", &line)) {
		rg_buf_append(out, line);
		rg_buf_append_str(out, "; ");
	}
	rg_buf_append(out, head);
}

bool render_decode_multipart(json_t *rows, struct rg_span type,
			     struct rg_span body, struct decode_budget *budget)
{
	json_auto_t *parts = json_array();
	struct rg_span boundary, part, head;
	rg_autofree char *delimiter = NULL;

	if (!split_at_string(&type, "boundary=", &head))
		return false;
	boundary =
		pop_until(&type, rg_span_skip_prefix(&type, "\"") ? '"' : ';');
	delimiter = rg_asprintf("\r\n--%.*s", RG_SPAN_ARG(boundary));
	if (!rg_span_skip_prefix(&body, delimiter + 2))
		return false;
	while (rg_span_skip_prefix(&body, "\r\n")) {
		rg_autobuf struct rg_buf name = {};

		if (!render_charge_parts(budget, 1) ||
		    !split_at_string(&body, delimiter, &part) ||
		    !split_at_string(&part, "\r\n\r\n", &head))
			return false;
		append_part_name(&name, head);
		render_add_row(parts, rg_buf_to_span(&name), part);
	}
	if (!rg_span_equal_str(body, "--\r\n") &&
	    !rg_span_equal_str(body, "--"))
		return false;
	return !json_array_extend(rows, parts);
}

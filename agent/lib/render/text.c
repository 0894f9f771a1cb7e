// SPDX-License-Identifier: Apache-2.0
/* Renders a report as text for a terminal. */
#include <string.h>

#include "lib/base/lines.h"
#include "lib/base/text.h"

#include "view.h"

#define LABEL_WIDTH 12
#define INDENT 2
/* The short style's limits. */
#define MAX_ROWS 24
#define MAX_BINARY 40
#define MAX_STANDARD_VALUE 64

/* Ends the previous line, and starts one with @label and a template. */
static void write_line(struct view *view, const char *label,
		       const json_t *object, const char *template_text)
{
	fprintf(view->out, "\n%-*s", LABEL_WIDTH, label);
	view_write_template(view, object, template_text);
}

static void write_list(struct view *view, const char *label, const char *list,
		       const char *template_text)
{
	const json_t *item;

	report_foreach(item, view->json, list)
		write_line(view, label, item, template_text);
}

static void start_indented_line(struct view *view, int depth)
{
	fprintf(view->out, "\n%*s", LABEL_WIDTH + INDENT * depth, "");
}

static void write_report_status(struct view *view)
{
	const json_t *json = view->json, *problem;
	const size_t missing_count = view_count_missing_candidates(view);

	fprintf(view->out, "%-*s", LABEL_WIDTH, "Report");
	if (view->verification == RG_REPORT_REJECTED) {
		fputs("NOT VERIFIED: ", view->out);
		view_write_text(view, rg_span_from_str(view->rejection_reason));
		write_line(view, "File claims", NULL, "");
	}
	fputs(report_field_is_set(json, "complete") ? "complete" : "INCOMPLETE",
	      view->out);
	fputs(report_field_is_set(json, "attested") ? ", attested" :
						      ", not attested",
	      view->out);
	if (view->verification == RG_REPORT_VERIFIED)
		fputs(", verified", view->out);
	if (missing_count) {
		fputs(", ", view->out);
		view_write_count(view, (json_int_t)missing_count, "candidate");
		fputs(" MISSING", view->out);
	}
	if (report_field_is_set(json, "request"))
		view_write_template(view, json,
				    ": request {#request} at {time}");
	report_foreach(problem, json, "problems") {
		write_line(view, "Problem", NULL, "");
		view_write_text(view, report_to_span(problem));
	}
}

static void write_platform(struct view *view, const json_t *node)
{
	view_write_template(view, node, ", release {#release}, ");
	view_write_template(view, node, view_get_tpm_template(node));
	if (report_field_is_set(node, "debug"))
		view_write_template(view, node, ", DEBUG NODE");
	if (report_field_equals(node, "isolation", "shared"))
		view_write_template(view, node, ", SHARED BACKEND");
}

static void write_node(struct view *view, const json_t *node)
{
	const json_t *item;

	write_platform(view, node);
	if (report_field_equals(node, "state", "nack"))
		return;
	report_foreach(item, node, "members") {
		write_line(view, "Member", item,
			   "{#node} has rank {rank} at {@}");
		write_platform(view, item);
	}
	report_foreach(item, node, "devices") {
		write_line(view, "Device", NULL, "");
		view_write_text(view, report_to_span(item));
	}
	report_foreach(item, node, "models")
		write_line(view, "Model", item,
			   "{service}: {path}, declared as SHA-256 {sha256}");
}

static void write_candidates(struct view *view)
{
	const json_t *node;

	report_foreach(node, view->json, "candidates") {
		write_line(view,
			   report_field_equals(node, "role", "proxy") ?
				   "Proxy" :
				   "Node",
			   node, "{#node} ");
		view_write_template(view, node, view_get_state_template(node));
		write_node(view, node);
	}
	write_list(view, "Refused", "refusedCandidates",
		   "node {#node} at {@}: {reason}");
}

static bool is_listed(struct rg_span token, const char *const *list)
{
	for (; *list; list++)
		if (token.len == strlen(*list) &&
		    !strncasecmp((const char *)token.data, *list, token.len))
			return true;
	return false;
}

/* Whether @value is only a short list of standard media types and codings. */
static bool is_standard_value(struct rg_span value)
{
	static const char *const standard_tokens[] = {
		"*/*",
		"application/grpc",
		"application/json",
		"application/octet-stream",
		"application/x-www-form-urlencoded",
		"br",
		"charset=utf-8",
		"cors",
		"deflate",
		"gzip",
		"identity",
		"text/event-stream",
		"text/plain",
		"zstd",
		NULL,
	};
	rg_autofree char *copy = rg_span_dup(value);
	char *rest = NULL;

	if (value.len > MAX_STANDARD_VALUE || strlen(copy) != value.len)
		return false;
	for (char *token = strtok_r(copy, ",; ", &rest); token;
	     token = strtok_r(NULL, ",; ", &rest))
		if (!is_listed(rg_span_from_str(token), standard_tokens))
			return false;
	return true;
}

static struct rg_span get_url_authority(const json_t *call)
{
	struct rg_span url = report_get_string(call, "url"), authority;

	if (!rg_span_skip_prefix(&url, "https://"))
		rg_span_skip_prefix(&url, "http://");
	return rg_span_split(&url, '/', &authority) ? authority : url;
}

/*
 * An app can put user data in any header, so no header is omitted by name
 * alone. One that HTTP clients add automatically is omitted if its value is
 * standard, is the URL's authority, or was already printed for the same server.
 */
static bool can_omit_header(struct view *view, const json_t *call,
			    struct rg_span name, struct rg_span value)
{
	static const char *const names[] = {
		"accept",
		"accept-encoding",
		"content-encoding",
		"content-type",
		"host",
		"mcp-protocol-version",
		"sec-fetch-mode",
		"user-agent",
		NULL,
	};
	rg_autobuf struct rg_buf key = {};
	struct rg_span suffix = name;

	if (!is_listed(name, names) &&
	    !rg_span_skip_prefix(&suffix, "x-stainless-"))
		return false;
	if (is_listed(name, names) &&
	    (is_standard_value(value) ||
	     rg_span_equal(value, get_url_authority(call))))
		return true;
	/*
	 * The key has the server, so a value is printed once for each server.
	 */
	rg_buf_append_escaped(&key, get_url_authority(call));
	rg_buf_append_str(&key, "\n");
	rg_buf_append_escaped(&key, name);
	rg_buf_append_str(&key, ": ");
	rg_buf_append_escaped(&key, value);
	if (json_object_get(view->printed_headers, rg_buf_to_str(&key)))
		return true;
	report_set_field(view->printed_headers, rg_buf_to_str(&key),
			 json_true());
	return false;
}

static void write_headers(struct view *view, const json_t *call,
			  const char *list, const char *label)
{
	const json_t *header;

	report_foreach(header, call, list) {
		const struct rg_span name =
			report_to_span(json_array_get(header, 0));
		const struct rg_span value =
			report_to_span(json_array_get(header, 1));

		if (view->style == RG_REPORT_SHORT &&
		    can_omit_header(view, call, name, value)) {
			view->shortened = true;
			continue;
		}
		start_indented_line(view, 1);
		fputs(label, view->out);
		view_write_text(view, name);
		fputs(": ", view->out);
		view_write_text(view, value);
	}
}

static void write_argument(struct view *view, const json_t *row)
{
	const struct rg_span value = report_get_string(row, "value");

	if (report_field_is_set(row, "name"))
		view_write_template(view, row,
				    value.len ? "{name} = " : "{name}");
	view_write_value(view, value, MAX_BINARY, render_get_remainder(row));
}

static void write_rows(struct view *view, const json_t *rows, int depth)
{
	size_t i, argument_count = 0;
	const json_t *row;

	json_array_foreach(rows, i, row) {
		const json_t *children = json_object_get(row, "rows");

		if (!children && ++argument_count > MAX_ROWS &&
		    view->style == RG_REPORT_SHORT)
			continue;
		start_indented_line(view, depth);
		if (children)
			view_write_template(view, row, "{kind} {call}");
		else
			write_argument(view, row);
		write_rows(view, children, depth + 1);
	}
	if (argument_count > MAX_ROWS && view->style == RG_REPORT_SHORT) {
		start_indented_line(view, depth);
		fprintf(view->out, "... and %zu more",
			argument_count - MAX_ROWS);
		view->shortened = true;
	}
}

static void write_call_detail(struct view *view, const json_t *object,
			      const char *template_text)
{
	start_indented_line(view, 1);
	view_write_template(view, object, template_text);
}

/*
 * The full style adds the raw body: decoding drops framing and rounds numbers.
 */
static void write_raw_body(struct view *view,
			   const struct decoded_call *decoded)
{
	const struct rg_span sent = rg_buf_to_span(&decoded->sent);

	if (view->style == RG_REPORT_SHORT ||
	    rg_span_equal(sent,
			  report_get_string(json_array_get(decoded->rows, 0),
					    "value")))
		return;
	start_indented_line(view, 1);
	fputs("as sent: ", view->out);
	view_write_value(view, sent, MAX_BINARY, decoded->sent_remainder);
}

static void write_call(struct view *view, const json_t *call)
{
	const json_t *peer = json_object_get(call, "peer");
	decoded_autofree struct decoded_call decoded;

	render_decode_call(&decoded, view->report, call);
	write_line(view, "Tool call", call, "{tool}: {method} {url} -> ");
	view_write_template(view, call, view_get_result_template(call));
	if (report_field_is_set(call, "error"))
		view_write_template(view, call, ", aborted: {error}");
	if (peer)
		write_call_detail(view, peer, view_get_peer_template(peer));
	write_headers(view, call, "headers", "header ");
	view_write_withheld(view, call, write_call_detail);
	if (json_array_size(decoded.query)) {
		start_indented_line(view, 1);
		fputs("query", view->out);
		write_rows(view, decoded.query, 2);
	}
	if (decoded.sent.len) {
		start_indented_line(view, 1);
		view_write_template(view, call, "body ({$bodySize}, ");
		view_write_text(view, rg_buf_to_span(&decoded.format));
		fputs(decoded.partial ? "), which starts" : ")", view->out);
		write_rows(view, decoded.rows, 2);
		write_raw_body(view, &decoded);
	}
	if (decoded.over_budget)
		write_call_detail(view, NULL, VIEW_OVER_BUDGET_TEXT);
	write_headers(view, call, "trailers", "trailer ");
}

static void write_calls(struct view *view)
{
	const json_t *call;

	report_foreach(call, view->json, "outboundCalls")
		write_call(view, call);
	if (!report_field_is_set(view->json, "outboundCalls"))
		write_line(view, "Tool calls", NULL, "none recorded");
}

static void write_workers(struct view *view)
{
	const json_t *bypass = json_object_get(view->json, "bypass");
	const json_t *item;

	report_foreach(item, view->json, "attestations") {
		write_line(view, "Worker", item,
			   "{#node} validated for {service} at {@}");
		write_node(view, item);
	}
	if (report_field_is_set(bypass, "request"))
		write_line(
			view, "Bypass", bypass,
			"the request's body went straight to worker {#node}");
	if (report_field_is_set(bypass, "response"))
		write_line(view, "Bypass", bypass,
			   "the response came straight from worker {#node}");
	report_foreach(item, view->json, "workerCalls")
		if (report_field_is_set(item, "error"))
			write_line(view, "Failed", item,
				   "a call to worker {#node}: {error}");
	write_list(view, "Refused", "refusedWorkers",
		   "worker {#node} at {@}: {reason}");
}

static void write_denial_line(struct view *view, const json_t *object,
			      const char *template_text)
{
	write_line(view, "Denied", object, template_text);
}

static void write_denials(struct view *view)
{
	const json_t *denial, *call;

	write_list(view, "Refused", "refusedCalls",
		   "call {method} {url}{*count}: {reason}");
	report_foreach(denial, view->json, "denied") {
		write_line(view, "Denied", denial, "{protocol} to {@}{*count}");
		if (report_field_is_set(denial, "node"))
			view_write_template(view, denial,
					    ", on worker {#node}");
	}
	if (report_field_is_set(view->json, "unlistedDenials"))
		write_line(view, "Denied", view->json,
			   "{unlistedDenials} more attempts, too many to list");
	report_foreach(call, view->json, "workerCalls")
		if (report_field_is_set(call, "unlistedDenials"))
			write_line(
				view, "Denied", call,
				"{unlistedDenials} more attempts, on worker {#node}");
	view_write_backend_denials(view, write_denial_line);
}

/* Writes a line for each distinct item of @list, under one @label. */
static void write_distinct(struct view *view, const char *label,
			   const char *list,
			   const char *(*get_template)(const json_t *item))
{
	json_auto_t *seen = json_object();
	const json_t *item;

	report_foreach(item, view->json, list) {
		json_auto_t *fields = json_copy((json_t *)item);
		rg_autofree char *key = NULL;

		json_object_del(fields, "entry");
		key = json_dumps(fields, JSON_ENCODE_ANY | JSON_SORT_KEYS);
		if (json_object_get(seen, key))
			continue;
		write_line(view, json_object_size(seen) ? "" : label, item,
			   get_template(item));
		json_object_set_new(seen, key, json_true());
	}
}

static const char *get_lookup_template(const json_t *lookup)
{
	return "{name}";
}

static const char *get_connection_template(const json_t *connection)
{
	return "{@} ({class})";
}

static void write_rules(struct view *view)
{
	json_auto_t *seen = json_object();
	const json_t *worker, *rule;

	write_distinct(view, "Node rules", "infrastructure",
		       view_get_rule_template);
	report_foreach(worker, view->json, "attestations") {
		/* Workers of one release have the same rules. */
		const char *release =
			(const char *)report_get_string(worker, "release").data;

		if (json_object_get(seen, release))
			continue;
		report_set_field(seen, release, json_true());
		report_foreach(rule, worker, "infrastructure") {
			write_line(view, rule_cursor.index ? "" : "Node rules",
				   rule, view_get_rule_template(rule));
			view_write_template(
				view, worker,
				", on workers of release {#release}");
		}
	}
}

static void write_trust(struct view *view)
{
	const json_t *trust = json_object_get(view->json, "trust");

	if (!trust)
		return;
	write_line(view, "Log", trust, view_get_witness_template(trust));
	fprintf(view->out, "; %s", view_get_firmware_template(trust));
}

static void write_warning(struct view *view, struct rg_span message)
{
	write_line(view, "Warning", NULL, "");
	view_write_text(view, message);
}

void render_print_text(struct view *view)
{
	write_report_status(view);
	write_candidates(view);
	write_calls(view);
	write_workers(view);
	write_denials(view);
	write_distinct(view, "Looked up", "lookups", get_lookup_template);
	write_distinct(view, "Connected", "connections",
		       get_connection_template);
	write_rules(view);
	write_trust(view);
	if (view->shortened)
		write_line(
			view, "Left out", NULL,
			"Routine headers or long values: see \"relgate report show --full\".");
	view_write_warnings(view, write_warning);
	putc('\n', view->out);
}

// SPDX-License-Identifier: Apache-2.0
/*
 * Renders a report as one HTML page. The page has no script, and its Content
 * Security Policy forbids loading anything.
 */
#include <stdlib.h>
#include <sys/param.h>

#include "lib/base/text.h"

#include "view.h"

#define MAX_ROWS 500
#define MAX_BINARY 2048

extern const char render_style_sheet[];
asm(".pushsection .rodata\n"
    "render_style_sheet: .incbin \"agent/lib/render/page.css\"\n"
    ".byte 0\n"
    ".popsection");

static void write_markup(struct view *view, const char *markup)
{
	fputs(markup, view->out);
}

static void write_badge(struct view *view, bool is_good, const char *good_text,
			const char *bad_text)
{
	fprintf(view->out, "<li class=\"%s\">%s</li>", is_good ? "good" : "bad",
		is_good ? good_text : bad_text);
}

static void write_warning(struct view *view, struct rg_span message)
{
	write_markup(view, "<p class=\"warning\">");
	view_write_text(view, message);
	write_markup(view, "</p>\n");
}

static void write_problem(struct view *view, const char *label,
			  struct rg_span reason)
{
	fprintf(view->out, "<p class=\"problem\"><b>%s</b> ", label);
	view_write_text(view, reason);
	write_markup(view, "</p>\n");
}

static void write_header(struct view *view)
{
	const json_t *json = view->json, *problem;

	write_markup(view, "<header><small>relgate report</small>"
			   "<h1>Where this request's data went</h1><p>");
	if (report_field_is_set(json, "request"))
		view_write_template(
			view, json,
			"Request <code>{#request}</code> &middot; ");
	if (report_field_is_set(json, "service"))
		view_write_template(view, json, "{service} &middot; ");
	view_write_template(view, json, "{time}</p><ul class=\"badges\">");
	if (view->verification == RG_REPORT_REJECTED) {
		write_badge(view, false, NULL, "Not verified");
	} else {
		write_badge(view, report_field_is_set(json, "complete"),
			    "Complete", "Incomplete");
		write_badge(view, report_field_is_set(json, "attested"),
			    "Attested", "Not attested");
	}
	if (view_count_missing_candidates(view))
		write_badge(view, false, NULL, "Candidate missing");
	if (view->verification == RG_REPORT_VERIFIED)
		write_badge(view, true, "Verified", NULL);
	write_markup(view, "</ul></header>\n");
	if (view->verification == RG_REPORT_REJECTED)
		write_problem(view, "Believe nothing below:",
			      rg_span_from_str(view->rejection_reason));
	report_foreach(problem, json, "problems")
		write_problem(view, "Incomplete:", report_to_span(problem));
	view_write_warnings(view, write_warning);
}

static void write_rows(struct view *view, const json_t *rows)
{
	const json_t *row;
	size_t i;

	write_markup(view, "<dl>");
	json_array_foreach(rows, i, row) {
		const json_t *children = json_object_get(row, "rows");

		if (i == MAX_ROWS) {
			fprintf(view->out,
				"<dd class=\"wide\">... and %zu more</dd>",
				json_array_size(rows) - i);
			view->shortened = true;
			break;
		}
		if (children) {
			view_write_template(
				view, row,
				"<dd class=\"wide function\"><small>{kind}</small> <b>{call}</b>");
			write_rows(view, children);
		} else {
			view_write_template(view, row,
					    report_field_is_set(row, "name") ?
						    "<dt>{name}</dt><dd>" :
						    "<dd class=\"wide\">");
			view_write_value(view, report_get_string(row, "value"),
					 MAX_BINARY, render_get_remainder(row));
		}
		write_markup(view, "</dd>");
	}
	write_markup(view, "</dl>");
}

static void write_headers(struct view *view, const json_t *call,
			  const char *list)
{
	json_auto_t *rows = json_array();
	const json_t *header;

	report_foreach(header, call, list)
		render_add_row(rows, report_to_span(json_array_get(header, 0)),
			       report_to_span(json_array_get(header, 1)));
	if (!json_array_size(rows))
		return;
	fprintf(view->out, "<details><summary>All %s (%zu)</summary>", list,
		json_array_size(rows));
	write_rows(view, rows);
	write_markup(view, "</details>");
}

static void write_call_detail(struct view *view, const json_t *object,
			      const char *template_text)
{
	write_markup(view, "<p>With ");
	view_write_template(view, object, template_text);
	write_markup(view, "</p>");
}

static void write_call(struct view *view, const json_t *call)
{
	const json_t *peer = json_object_get(call, "peer");
	decoded_autofree struct decoded_call decoded;

	render_decode_call(&decoded, view->report, call);
	view_write_template(view, call,
			    "<h3>Called tool <b>{tool}</b> <small>");
	view_write_template(view, call, view_get_result_template(call));
	view_write_template(view, call,
			    "</small></h3><p><code>{method} {url}</code></p>");
	if (report_field_is_set(call, "error"))
		write_problem(view,
			      "Aborted:", report_get_string(call, "error"));
	if (peer)
		write_call_detail(view, peer, view_get_peer_template(peer));
	view_write_withheld(view, call, write_call_detail);
	if (json_array_size(decoded.query)) {
		write_markup(view, "<h4>Query</h4>");
		write_rows(view, decoded.query);
	}
	if (decoded.sent.len) {
		write_markup(view, decoded.partial ? "<h4>Start of the body" :
						     "<h4>Body");
		view_write_template(view, call, " <span>{$bodySize}, ");
		view_write_text(view, rg_buf_to_span(&decoded.format));
		write_markup(view, "</span></h4>");
		write_rows(view, decoded.rows);
		write_markup(
			view,
			"<details><summary>The body as sent</summary><pre>");
		view_write_value(view, rg_buf_to_span(&decoded.sent),
				 MAX_BINARY, decoded.sent_remainder);
		write_markup(view, "</pre></details>");
	}
	if (decoded.over_budget)
		write_warning(view, rg_span_from_str(VIEW_OVER_BUDGET_TEXT));
	write_headers(view, call, "headers");
	write_headers(view, call, "trailers");
}

static void write_worker_call(struct view *view, const json_t *call)
{
	view_write_template(view, call,
			    "<h3>Called worker <code>{#node}</code></h3>");
	write_markup(
		view,
		report_field_is_set(call, "complete") ?
			"<p>Its own signed record shows no onward call.</p>" :
			"<p class=\"warning\">It gave no whole record of the call.</p>");
	if (report_field_is_set(call, "error"))
		write_problem(view,
			      "Failed:", report_get_string(call, "error"));
}

static void write_denial(struct view *view, const json_t *denial)
{
	view_write_template(
		view, denial,
		"<h3>Denied {protocol} to <code>{@}</code>{*count}</h3>"
		"<p>The kernel counted this");
	view_write_template(view, denial,
			    report_field_is_set(denial, "node") ?
				    " on worker <code>{#node}</code>" :
				    "");
	write_markup(view, ", at some time before this point.</p>");
}

static void write_denial_step(struct view *view, const json_t *object,
			      const char *template_text)
{
	write_markup(view, "<li class=\"stopped\"><h3>Denied ");
	view_write_template(view, object, template_text);
	write_markup(view, "</h3></li>\n");
}

/* How the timeline renders each list: by @write if set, else by template. */
static const struct step_kind {
	const char *list;
	const char *class;
	const char *template_text;
	void (*write)(struct view *view, const json_t *item);
} step_kinds[] = {
	{ "lookups", "minor",
	  .template_text = "Looked up <code>{name}</code>" },
	{ "connections", "minor",
	  .template_text =
		  "Connected to <code>{@}</code> ({class}, {protocol})" },
	{ "outboundCalls", "tool", .write = write_call },
	{ "attestations", "worker",
	  .template_text =
		  "<h3>Validated worker <code>{#node}</code> for <b>{service}</b></h3>"
		  "<p>At {@}, release <code>{#release}</code>.</p>" },
	{ "workerCalls", "worker", .write = write_worker_call },
	{ "refusedWorkers", "stopped",
	  .template_text =
		  "<h3>Refused worker <code>{#node}</code> at {@}</h3><p>{reason}</p>" },
	{ "refusedCalls", "stopped",
	  .template_text =
		  "<h3>Refused a call{*count}</h3><p><code>{method} {url}</code></p><p>{reason}</p>" },
	{ "denied", "stopped", .write = write_denial },
};

struct step {
	json_int_t entry;
	size_t kind; /* in step_kinds[] */
	size_t index; /* in its list */
};

static int compare_steps(const void *left, const void *right)
{
	const struct step *a = left, *b = right;

	if (a->entry != b->entry)
		return a->entry < b->entry ? -1 : 1;
	/* A worker's denials share its entry. */
	if (a->kind != b->kind)
		return a->kind < b->kind ? -1 : 1;
	return (a->index > b->index) - (a->index < b->index);
}

/* Returns a new array of *@count steps, in the order of the record. */
static struct step *sort_steps(const struct view *view, size_t *count)
{
	struct step *steps = NULL;
	const json_t *item;

	for (size_t kind = 0; kind < ARRAY_SIZE(step_kinds); kind++) {
		json_int_t entry = 0;

		report_foreach(item, view->json, step_kinds[kind].list) {
			const json_int_t claimed_entry =
				report_get_integer(item, "entry");

			/*
			 * Keep a segmented list in file order. Otherwise
			 * shuffled "entry" values could force a segment reload
			 * for each step.
			 */
			entry = item_cursor.segment ?
					MAX(entry, claimed_entry) :
					claimed_entry;
			steps = report_grow_array(steps, *count,
						  sizeof(*steps));
			steps[(*count)++] =
				(struct step){ entry, kind, item_cursor.index };
		}
	}
	if (*count)
		qsort(steps, *count, sizeof(*steps), compare_steps);
	return steps;
}

static void write_steps(struct view *view)
{
	struct report_cursor cursors[ARRAY_SIZE(step_kinds)] = {};
	size_t count = 0;
	rg_autofree struct step *steps = sort_steps(view, &count);

	for (size_t i = 0; i < ARRAY_SIZE(cursors); i++)
		cursors[i].array =
			json_object_get(view->json, step_kinds[i].list);
	for (const struct step *step = steps; count--; step++) {
		const struct step_kind *kind = &step_kinds[step->kind];
		const json_t *item =
			report_cursor_get(&cursors[step->kind], step->index);

		fprintf(view->out, "<li class=\"%s\">", kind->class);
		if (kind->write)
			kind->write(view, item);
		else
			view_write_template(view, item, kind->template_text);
		write_markup(view, "</li>\n");
	}
	for (size_t i = 0; i < ARRAY_SIZE(cursors); i++)
		report_cursor_close(&cursors[i]);
}

static void write_timeline(struct view *view)
{
	const json_t *item;

	write_markup(view, "<h2>Timeline</h2><ol id=\"timeline\">\n");
	write_steps(view);
	if (report_field_is_set(view->json, "unlistedDenials"))
		view_write_template(
			view, view->json,
			"<li class=\"stopped\"><h3>Denied {unlistedDenials} more attempts</h3>"
			"<p>They were too many to list.</p></li>\n");
	report_foreach(item, view->json, "workerCalls")
		if (report_field_is_set(item, "unlistedDenials"))
			view_write_template(
				view, item,
				"<li class=\"stopped\"><h3>Denied {unlistedDenials} more attempts, on worker {#node}</h3></li>\n");
	view_write_backend_denials(view, write_denial_step);
	write_markup(
		view,
		report_field_is_set(view->json, "complete") ?
			"<li class=\"minor\">The node closed the request and its record</li></ol>\n" :
			"<li class=\"stopped\"><h3>The record is incomplete</h3>"
			"<p>More may have happened than it shows.</p></li></ol>\n");
}

static void write_rules(struct view *view, const json_t *container)
{
	const json_t *rule;

	report_foreach(rule, container, "infrastructure") {
		write_markup(view, "<dt>Node rule</dt><dd>");
		view_write_template(view, rule, view_get_rule_template(rule));
		write_markup(view, "</dd>");
	}
}

static void write_strings(struct view *view, const char *label,
			  const json_t *object, const char *list)
{
	const json_t *item;

	report_foreach(item, object, list) {
		fprintf(view->out, "<dt>%s</dt><dd>", label);
		view_write_text(view, report_to_span(item));
		write_markup(view, "</dd>");
	}
}

/* @container has "policy" and "infrastructure", or is NULL. */
static void write_policy(struct view *view, const json_t *container)
{
	const json_t *policy = json_object_get(container, "policy"), *tool;

	if (policy)
		view_write_template(view, policy,
				    "<dt>Policy</dt><dd>{digest}</dd>");
	report_foreach(tool, policy, "tools") {
		view_write_template(view, tool,
				    "<dt>Allowed tool</dt><dd>{name}: {url}");
		write_markup(view, json_object_get(tool, "ca") ?
					   ", under its own CA</dd>" :
					   "</dd>");
	}
	write_strings(view, "Resolver", policy, "resolvers");
	write_strings(view, "Allowed release", policy, "releases");
	write_rules(view, container);
}

static void write_node(struct view *view, const json_t *node, const char *state,
		       const json_t *container)
{
	const json_t *model, *item;

	view_write_template(
		view, node,
		"<details class=\"box\"><summary>{role} <code>{#node}</code> ");
	view_write_template(view, node, state);
	view_write_template(view, node,
			    "</summary><dl><dt>Name</dt><dd>{node}</dd>"
			    "<dt>Root of trust</dt><dd>");
	view_write_template(view, node, view_get_tpm_template(node));
	view_write_template(view, node,
			    "</dd><dt>Release</dt><dd>{release}</dd>"
			    "<dt>Firmware</dt><dd>{firmware}</dd>");
	view_write_template(
		view, json_object_get(node, "revision"),
		"<dt>Log revision</dt><dd>size {size}, root {root}</dd>");
	report_foreach(model, node, "models")
		view_write_template(
			view, model,
			"<dt>Model for {service}</dt><dd>{path}, declared as SHA-256 {sha256}</dd>");
	if (report_field_is_set(node, "debug"))
		write_markup(view, "<dt>Debug node</dt><dd>yes</dd>");
	if (report_field_equals(node, "isolation", "shared"))
		write_markup(
			view,
			"<dt>Isolation</dt><dd>one backend serves every user</dd>");
	write_strings(view, "Device", node, "devices");
	report_foreach(item, node, "secrets")
		view_write_template(
			view, item,
			"<dt>Secret {name}</dt><dd>commitment {commitment}</dd>");
	write_policy(view, container);
	write_markup(view, "</dl></details>\n");
	report_foreach(item, node, "members")
		write_node(view, item, "is the member of rank {rank} at {@}",
			   NULL);
}

static void write_nodes(struct view *view)
{
	const json_t *json = view->json, *node;
	const json_t *trust = json_object_get(json, "trust");

	write_markup(view, "<h2>Nodes</h2><section id=\"nodes\">\n");
	report_foreach(node, json, "candidates")
		write_node(view, node, view_get_state_template(node),
			   report_field_equals(node, "state", "processed") ?
				   json :
				   NULL);
	report_foreach(node, json, "attestations")
		write_node(view, node, "was validated for {service}", node);
	report_foreach(node, json, "refusedCandidates")
		view_write_template(
			view, node,
			"<p class=\"box stopped\">Your device refused <code>{#node}</code> at {@}: {reason}</p>\n");
	if (!report_field_is_set(json, "candidates")) {
		write_markup(
			view,
			"<details class=\"box\"><summary>The node that ran the command</summary><dl>");
		write_policy(view, json);
		write_markup(view, "</dl></details>\n");
	}
	if (trust) {
		write_markup(view, "<p class=\"box\">The log ");
		view_write_template(view, trust,
				    view_get_witness_template(trust));
		fprintf(view->out, "; %s.</p>\n",
			view_get_firmware_template(trust));
	}
	write_markup(view, "</section>\n");
}

void render_print_page(struct view *view)
{
	write_markup(
		view,
		"<!DOCTYPE html>\n<html lang=\"en\"><head><meta charset=\"utf-8\">\n"
		"<meta http-equiv=\"Content-Security-Policy\" content=\"default-src 'none'; "
		"style-src 'unsafe-inline'; base-uri 'none'; form-action 'none'\">\n"
		"<meta name=\"viewport\" content=\"width=device-width, initial-scale=1\">\n");
	view_write_template(view, view->json,
			    "<title>relgate report {time}</title>\n");
	fprintf(view->out, "<style>%s</style></head>\n<body><main>\n",
		render_style_sheet);
	write_header(view);
	render_print_diagram(view);
	write_timeline(view);
	write_nodes(view);
	write_markup(view, "<footer>");
	if (view->shortened)
		write_markup(view, "Long values are cut short here. ");
	write_markup(
		view,
		"The page is a view and proves nothing by itself: the report's JSON file "
		"holds every byte, and the evidence.</footer>\n</main></body></html>\n");
}

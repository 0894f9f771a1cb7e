// SPDX-License-Identifier: Apache-2.0
/* The HTML page's diagram: the device, the node's gate and each destination. */
#include <string.h>
#include <sys/param.h>

#include "lib/base/lines.h"

#include "view.h"

/* Per kind. The timeline lists all destinations. */
#define MAX_DESTINATIONS 6
/* Height and width of one row in SVG units. The SVG is stretched to fit. */
#define ROW_SIZE 100
/* Distance from the gate to the right edge. */
#define GATE_MARGIN 42

/* Kinds of destination. Those from REFUSED_WORKER on are stopped attempts. */
enum kind {
	WORKER,
	TOOL,
	LOOKUP,
	REFUSED_WORKER,
	REFUSED_CALL,
	DENIED,
	KIND_COUNT
};

static const struct {
	const char *list;
	const char *keys[4]; /* with the URL's origin, identify a destination */
	const char *class;
	const char *label;
	const char *title;
	const char *noun;
} kinds[KIND_COUNT] = {
	[WORKER] = { "attestations",
		     { "node" },
		     "worker",
		     "Validated worker",
		     "", /* see write_services() */
		     "call" },
	[TOOL] = { "outboundCalls",
		   { "tool" },
		   "tool",
		   "Tool",
		   "{tool}",
		   "call" },
	[LOOKUP] = { "lookups",
		     {},
		     "lookup",
		     "Name server",
		     "Host names only",
		     "lookup" },
	[REFUSED_WORKER] = { "refusedWorkers",
			     { "node", "address", "port" },
			     "stopped",
			     "Refused worker",
			     "{#node} at {@}",
			     "attempt" },
	[REFUSED_CALL] = { "refusedCalls",
			   {},
			   "stopped",
			   "Refused call",
			   "",
			   "attempt" },
	[DENIED] = { "denied",
		     { "address", "port", "protocol" },
		     "stopped",
		     "Denied connection",
		     "{protocol} to {@}",
		     "attempt" },
};

/* Scheme, host and port; or all of a URL that has no scheme. */
static struct rg_span get_origin(const json_t *item)
{
	const struct rg_span url = report_get_string(item, "url");
	size_t len = 0, slashes = 0;

	while (len < url.len && (url.data[len] != '/' || ++slashes < 3))
		len++;
	return RG_SPAN(url.data, len);
}

static char *format_destination_key(enum kind kind, const json_t *item)
{
	json_auto_t *key =
		json_pack("[o]", report_new_string(get_origin(item)));

	for (const char *const *name = kinds[kind].keys; *name; name++)
		json_array_append(key, json_object_get(item, *name));
	return json_dumps(key, JSON_COMPACT);
}

static void add_saturating(json_t *destination, const char *name,
			   json_int_t increment)
{
	json_int_t sum;

	if (__builtin_add_overflow(report_get_integer(destination, name),
				   increment, &sum))
		sum = INT64_MAX;
	report_set_field(destination, name, json_integer(sum));
}

static json_int_t count_uses(const struct view *view, enum kind kind,
			     const json_t *item)
{
	const json_t *node = json_object_get(item, "node"), *call;
	json_int_t calls = 0;

	if (kind != WORKER)
		return MAX(report_get_integer(item, "count"), 1);
	report_foreach(call, view->json, "workerCalls")
		calls += json_equal(json_object_get(call, "node"), node);
	return calls;
}

/* Adds a row for each destination of @kind, and one for any over the limit. */
static void collect_destinations(const struct view *view, enum kind kind,
				 json_t *rows)
{
	json_auto_t *destinations = json_object();
	const json_t *item;

	report_foreach(item, view->json, kinds[kind].list) {
		rg_autofree char *key = format_destination_key(kind, item);
		json_t *destination = json_object_get(destinations, key);
		const bool has_capacity = json_object_size(destinations) <
					  MAX_DESTINATIONS;

		/* Only counted, so that its item need not stay in memory. */
		if (json_is_null(destination) ||
		    (!destination && !has_capacity)) {
			report_set_field(destinations, key, json_null());
			continue;
		}
		if (!destination) {
			destination =
				json_pack("{sisO}", "kind", kind, "item", item);
			report_set_field(destinations, key, destination);
			json_array_append(rows, destination);
		} else if (kind == WORKER) {
			/* count_uses() has counted all of this node's calls. */
			continue;
		}
		add_saturating(destination, "count",
			       count_uses(view, kind, item));
		add_saturating(destination, "bytes",
			       report_get_integer(item, "bodySize"));
	}
	if (json_object_size(destinations) > MAX_DESTINATIONS)
		json_array_append_new(
			rows,
			json_pack("{sisI}", "kind", kind, "more",
				  (json_int_t)json_object_size(destinations) -
					  MAX_DESTINATIONS));
}

/*
 * An item of "workerCalls" names a node but no service, so @worker's node has
 * one row, which lists the services that the node was validated for.
 */
static void write_services(struct view *view, const json_t *worker)
{
	const json_t *node = json_object_get(worker, "node"), *item;
	json_auto_t *seen = json_object();

	report_foreach(item, view->json, "attestations") {
		rg_autofree char *service =
			rg_span_dup(report_get_string(item, "service"));

		if (!json_equal(json_object_get(item, "node"), node) ||
		    json_object_get(seen, service))
			continue;
		if (json_object_size(seen) == MAX_DESTINATIONS) {
			fputs(" and more", view->out);
			return;
		}
		view_write_template(view, item,
				    json_object_size(seen) ? ", {service}" :
							     "{service}");
		report_set_field(seen, service, json_true());
	}
}

static void write_destination(struct view *view, const json_t *destination)
{
	const enum kind kind = report_get_integer(destination, "kind");
	const json_t *item = json_object_get(destination, "item");

	fprintf(view->out, "<li class=\"box %s\"><small>%s</small><b>",
		kinds[kind].class, kinds[kind].label);
	if (!item) {
		view_write_template(
			view, destination,
			"{more} more</b><span>See the timeline</span></li>\n");
		return;
	}
	view_write_template(view, item, kinds[kind].title);
	if (kind == WORKER)
		write_services(view, item);
	if (kind == REFUSED_CALL)
		view_write_text(view, get_origin(item));
	fputs("</b><span>", view->out);
	view_write_count(view, report_get_integer(destination, "count"),
			 kinds[kind].noun);
	if (kind == WORKER)
		view_write_template(
			view, item,
			" to node {#node}, enrolled as {rootOfTrust} TPM");
	if (kind == TOOL) {
		fputs(" to ", view->out);
		view_write_text(view, get_origin(item));
	}
	if (report_field_is_set(destination, "bytes"))
		view_write_template(view, destination, ", {$bytes} of body");
	/* In observe mode nothing is stopped, and no report is complete. */
	if (kind >= REFUSED_WORKER &&
	    report_field_is_set(view->json, "complete"))
		fputs(", nothing sent", view->out);
	fputs("</span></li>\n", view->out);
}

/* The line of a stopped attempt ends at the gate, and continues dashed. */
static void write_connectors(struct view *view, const json_t *rows)
{
	const size_t height = MAX(json_array_size(rows), 1) * ROW_SIZE;
	const json_t *destination;
	size_t i;

	fprintf(view->out,
		"<div class=\"lines\" aria-hidden=\"true\"><i>gate</i>"
		"<svg viewBox=\"0 0 %d %zu\" preserveAspectRatio=\"none\">"
		"<path class=\"gate\" d=\"M%d 0V%zu\"/>\n",
		ROW_SIZE, height, ROW_SIZE - GATE_MARGIN, height);
	json_array_foreach(rows, i, destination) {
		const enum kind kind = report_get_integer(destination, "kind");
		const bool stopped = kind >= REFUSED_WORKER;
		const size_t y = i * ROW_SIZE + ROW_SIZE / 2;

		fprintf(view->out,
			"<path class=\"%s\" d=\"M0 %zuC28 %zu 20 %zu 48 %zuH%d\"/>\n",
			kinds[kind].class, height / 2, height / 2, y, y,
			stopped ? ROW_SIZE - GATE_MARGIN : ROW_SIZE);
		if (stopped)
			fprintf(view->out,
				"<path class=\"trace\" d=\"M%d %zuH%d\"/>"
				"<path class=\"stopped bar\" d=\"M%d %zuv30\"/>\n",
				ROW_SIZE - GATE_MARGIN, y, ROW_SIZE,
				ROW_SIZE - GATE_MARGIN, y - 15);
	}
	fputs("</svg></div>\n", view->out);
}

static void write_node(struct view *view)
{
	const json_t *candidate, *node = NULL;
	json_int_t other_count = 0;

	report_foreach(candidate, view->json, "candidates") {
		if (report_field_equals(candidate, "state", "processed"))
			node = candidate;
		else
			other_count++;
	}
	fputs("<div class=\"box node\">", view->out);
	if (node)
		view_write_template(
			view, node,
			"<small>{role}</small><b>{#node}</b><span>enrolled as {rootOfTrust} TPM</span>");
	else if (other_count)
		fputs("<small>Node</small><b>Unknown</b><span>None answered</span>",
		      view->out);
	else
		fputs("<small>Node</small><b>Its agent</b><span>Not attested</span>",
		      view->out);
	if (node && other_count)
		fprintf(view->out, "<span>One of %lld candidates</span>",
			other_count + 1);
	fputs("</div>\n", view->out);
}

static void write_bypass(struct view *view)
{
	const json_t *bypass = json_object_get(view->json, "bypass");

	if (report_field_is_set(bypass, "request"))
		view_write_template(
			view, bypass,
			"<p class=\"bypass\">The request's body went straight from your device to worker <code>{#node}</code>, past the proxy.</p>\n");
	if (report_field_is_set(bypass, "response"))
		view_write_template(
			view, bypass,
			"<p class=\"bypass\">The response came straight from worker <code>{#node}</code> to your device, past the proxy.</p>\n");
}

void render_print_diagram(struct view *view)
{
	const bool remote = report_field_is_set(view->json, "candidates");
	json_auto_t *rows = json_array();
	const json_t *destination;
	size_t i;

	for (enum kind kind = 0; kind < KIND_COUNT; kind++)
		collect_destinations(view, kind, rows);
	fprintf(view->out,
		"<figure id=\"picture\"><div class=\"box device\"><small>From</small>"
		"<b>%s</b></div><div class=\"wire\">%s</div>\n",
		remote ? "Client device" : "A command",
		remote ? "encrypted" : "on the node");
	write_node(view);
	write_connectors(view, rows);
	fputs("<ul>\n", view->out);
	json_array_foreach(rows, i, destination)
		write_destination(view, destination);
	if (!json_array_size(rows))
		fputs("<li class=\"box\"><b>Nothing recorded</b>"
		      "<span>No call, connection or attempt</span></li>\n",
		      view->out);
	fputs("</ul></figure>\n", view->out);
	write_bypass(view);
}

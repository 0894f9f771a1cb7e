// SPDX-License-Identifier: Apache-2.0
/*
 * Builds a report from a REL's entries. Verification recomputes the JSON, so
 * its keys and fixed values are part of the stored format.
 */
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

#include <uapi/relgate.h>

#include "lib/base/text.h"

#include "private.h"

#define MAX_PROBLEMS 32

json_t *report_describe_endpoint(const struct rg_endpoint *endpoint)
{
	return json_pack("{sssi}", "address",
			 rg_address_format(RG_ADDRESS_TEXT, &endpoint->address),
			 "port", endpoint->port);
}

static json_t *describe_destination(const struct rg_endpoint *to,
				    uint8_t protocol)
{
	const char *name = rg_protocol_get_name(protocol);
	json_t *json = report_describe_endpoint(to);

	report_set_field(json, "protocol",
			 name ? json_string(name) :
				json_sprintf("%u", protocol));
	return json;
}

json_t *report_describe_denial(const struct rg_rel_event *event)
{
	return describe_destination(&event->denied.to, event->denied.protocol);
}

void report_add_problem(struct rg_report *report, const char *format, ...)
{
	json_t *problems = json_object_get(report->json, "problems");
	char text[2048];
	va_list args;

	if (json_array_size(problems) >= MAX_PROBLEMS)
		return;
	va_start(args, format);
	vsnprintf(text, sizeof(text), format, args);
	va_end(args);
	json_array_append_new(problems,
			      report_new_string(rg_span_from_str(text)));
}

json_t *report_append_item(struct rg_report *report, const char *list,
			   json_t *item)
{
	report_set_field(
		item, "entry",
		json_integer((json_int_t)report->rel.chain.entries - 1));
	if (json_array_append_new(json_object_get(report->json, list), item))
		rg_die("cannot add to \"%s\" in the report", list);
	return item;
}

void report_merge_item(struct rg_report *report, const char *list, json_t *item,
		       uint64_t count)
{
	rg_autofree char *fields = json_dumps(item, JSON_COMPACT);
	rg_autofree char *key = rg_asprintf("%s%s", list, fields);
	json_t *existing = json_object_get(report->merged, key);
	json_int_t total =
		json_integer_value(json_object_get(existing, "count"));

	if (existing) {
		json_decref(item);
	} else {
		existing = report_append_item(report, list, item);
		report_set_field(report->merged, key, json_incref(existing));
	}
	if (__builtin_add_overflow(total, count, &total))
		total = INT64_MAX;
	report_set_field(existing, "count", json_integer(total));
}

struct rg_report *report_new(void)
{
	static const char *const lists[] = {
		"problems",	     "warnings",       "candidates",
		"refusedCandidates", "outboundCalls",  "refusedCalls",
		"lookups",	     "connections",    "denied",
		"attestations",	     "refusedWorkers", "workerCalls",
		"infrastructure",
	};
	struct rg_report *report = rg_zalloc(sizeof(*report));

	report->json = json_pack("{si sb sb sb si}", "version",
				 RG_REPORT_VERSION, "complete", false,
				 "attested", false, "allCandidatesAccounted",
				 false, "unlistedDenials", 0);
	for (size_t i = 0; i < ARRAY_SIZE(lists); i++)
		report_set_field(report->json, lists[i], json_array());
	report->version = RG_REPORT_VERSION;
	report->spool = spool_new();
	report->evidence = json_object();
	report->merged = json_object();
	report->call_index = json_object();
	report->worker_index = json_object();
	report->member_index = json_object();
	report_set_backend_denials(report->json, 0, 0);
	return report;
}

struct rg_report *rg_report_new_local(const struct rg_policy *policy)
{
	struct rg_report *report = report_new();

	report->rel.policy = policy;
	report_set_policy(report, report->json, policy);
	return report;
}

static void handle_connection(struct rg_report *report,
			      const struct rg_rel_event *event)
{
	static const char *const classes[] = {
		[RELGATE_CLASS_LOOKUP] = "lookup",
		[RELGATE_CLASS_TOOL] = "tool",
		[RELGATE_CLASS_WORKER] = "worker",
	};
	const struct rg_endpoint *to = &event->connection.to;
	json_t *json = describe_destination(to, event->connection.protocol);
	uint8_t class = event->connection.class;
	const struct rg_node *worker;

	report_append_item(report, "connections", json);
	if (class >= ARRAY_SIZE(classes)) {
		report_set_field(json, "class", json_string("unknown"));
		report_add_problem(report,
				   "the connection to %s has unknown class %u",
				   rg_endpoint_format(RG_ADDRESS_TEXT, to),
				   class);
		return;
	}
	report_set_field(json, "class", json_string(classes[class]));
	if (class != RELGATE_CLASS_WORKER)
		return;
	worker = report_find_worker(report, event->connection.bundle_digest);
	if (worker)
		report_set_field(json, "node", json_string(worker->name));
	else
		report_add_problem(
			report,
			"the connection to %s is to no validated worker",
			rg_endpoint_format(RG_ADDRESS_TEXT, to));
}

static void handle_lookup(struct rg_report *report,
			  const struct rg_rel_event *event)
{
	report_append_item(report, "lookups",
			   json_pack("{so}", "name",
				     report_new_string(event->lookup.name)));
}

static void handle_denied(struct rg_report *report,
			  const struct rg_rel_event *event)
{
	report_merge_item(report, "denied", report_describe_denial(event),
			  event->denied.count);
}

static void handle_refused(struct rg_report *report,
			   const struct rg_rel_event *event)
{
	report_merge_item(
		report, "refusedCalls",
		json_pack("{sososo}", "method",
			  report_new_string(event->refused.method), "url",
			  report_new_string(event->refused.url), "reason",
			  report_new_string(event->refused.reason)),
		1);
}

static void handle_member(struct rg_report *report,
			  const struct rg_rel_event *event)
{
	const struct rg_node *node = report->rel.node;

	if (node)
		report->leader.json = json_array_get(
			json_object_get(report->json, "candidates"),
			node - report->candidates);
	report_handle_member(report, &report->leader, node, event);
}

static void handle_backend_denials(struct rg_report *report,
				   const struct rg_rel_event *event)
{
	report_set_backend_denials(report->json, event->backend_denials.count,
				   event->backend_denials.total);
}

static void handle_summary(struct rg_report *report,
			   const struct rg_summary *summary)
{
	report_check_member_count(report, &report->leader, report->rel.node);
	report_set_field(report->json, "unlistedDenials",
			 json_integer((json_int_t)summary->unlisted_denials));
	if (!json_object_get(report->json, "time"))
		report_set_field(report->json, "time",
				 report_new_time(summary->time));
	if (summary->gap.len)
		report_add_problem(report,
				   "the node's record is not whole: %.*s",
				   RG_SPAN_ARG(summary->gap));
}

static void (*const event_handlers[])(struct rg_report *,
				      const struct rg_rel_event *) = {
	[RG_EVENT_ATTESTATION] = report_handle_attestation,
	[RG_EVENT_LOOKUP] = handle_lookup,
	[RG_EVENT_CONNECTION] = handle_connection,
	[RG_EVENT_CALL] = report_handle_call,
	[RG_EVENT_BODY] = report_handle_body,
	[RG_EVENT_OUTCOME] = report_handle_outcome,
	[RG_EVENT_WORKER] = report_handle_worker,
	[RG_EVENT_DENIED] = handle_denied,
	[RG_EVENT_REFUSED] = handle_refused,
	[RG_EVENT_TRAILERS] = report_handle_trailers,
	[RG_EVENT_QUERY] = report_handle_query,
	[RG_EVENT_PEER] = report_handle_peer,
	[RG_EVENT_MEMBER] = handle_member,
	[RG_EVENT_BACKEND_DENIALS] = handle_backend_denials,
};

int rg_report_add_entry(struct rg_report *report, struct rg_span encoded)
{
	struct rg_rel_entry entry;
	int err = -EBADMSG;

	if (report->closed)
		return rg_set_error(-EBADMSG,
				    "the record has already failed a check");
	if (report->rel.policy)
		err = rg_rel_check(&report->rel, encoded, &entry);
	else
		rg_set_error(err, "an entry comes from no known node");
	if (!err)
		err = spool_append(report->spool, &report->entries, encoded);
	if (err) {
		rg_report_interrupt(report, rg_get_error());
		return err;
	}
	report->entry_end = encoded.data + encoded.len;
	if (entry.event.kind == RG_EVENT_FINAL)
		handle_summary(report, &entry.summary);
	else
		event_handlers[entry.event.kind](report, &entry.event);
	return 0;
}

void rg_report_interrupt(struct rg_report *report, const char *reason)
{
	if (!report->closed)
		report_add_problem(report, "%s", reason);
	report->closed = true;
}

/* Only a signed NACK or a signed final entry accounts for a candidate. */
static void set_candidate_states(struct rg_report *report)
{
	json_t *candidates = json_object_get(report->json, "candidates");
	bool all_accounted = report->rel.finalized;

	for (size_t i = 0; i < report->candidate_count; i++) {
		bool accepted = report->rel.node == &report->candidates[i];

		report_set_field(json_array_get(candidates, i), "state",
				 json_string(accepted		 ? "processed" :
					     report->declined[i] ? "nack" :
								   "missing"));
		all_accounted = all_accounted &&
				(accepted || report->declined[i]);
	}
	report_set_field(report->json, "allCandidatesAccounted",
			 json_boolean(all_accounted));
}

void rg_report_finish(struct rg_report *report)
{
	json_t *json = report->json, *entries;

	report_close_open_calls(report);
	if (!report->rel.finalized)
		report_add_problem(
			report,
			"the record has no final entry, so more may have happened than it shows");
	set_candidate_states(report);
	report_set_field(json, "complete",
			 json_boolean(!json_array_size(
				 json_object_get(json, "problems"))));
	report->closed = true;
	entries = spool_register_string(report->spool, &report->entries);
	spool_set_base64(report->spool, entries);
	report_set_field(report->evidence, "entries", entries);
	report_set_field(report->evidence, "trustedRoots",
			 report_list_trusted_roots(report));
	report_set_field(json, "evidence", json_incref(report->evidence));
	report->warnings = report_compute_warnings(json);
	report_set_field(json, "warnings", json_incref(report->warnings));
}

void rg_report_free(struct rg_report *report)
{
	if (!report)
		return;
	for (size_t i = 0; i < report->call_count; i++)
		free(report->calls[i].body.extents);
	for (size_t i = 0; i < report->candidate_count; i++)
		rg_node_free(&report->candidates[i]);
	for (size_t i = 0; i < report->worker_count; i++) {
		rg_node_free(&report->workers[i]);
		rg_chain_free(&report->worker_leaders[i].after_members);
	}
	rg_rel_checker_free(&report->rel);
	json_decref(report->warnings);
	json_decref(report->rebuilt_fields);
	json_decref(report->merged);
	json_decref(report->call_index);
	json_decref(report->worker_index);
	json_decref(report->member_index);
	spool_free(report->spool);
	free(report->entries.extents);
	free(report->calls);
	free(report->workers);
	free(report->worker_leaders);
	json_decref(report->evidence);
	json_decref(report->json);
	segment_store_free(report->segments);
	free(report);
}

void rg_report_freep(struct rg_report **report)
{
	rg_report_free(*report);
}

const json_t *rg_report_get_json(const struct rg_report *report)
{
	return report->json;
}

bool rg_report_is_complete(const struct rg_report *report)
{
	return json_is_true(json_object_get(report->json, "complete"));
}

struct spool_reader report_open_string(const struct rg_report *report,
				       const json_t *value)
{
	return spool_open(report->spool, value);
}

json_t *report_copy_display_json(const struct rg_report *report)
{
	json_t *json = json_copy(report->json);

	if (report->rebuilt_fields)
		json_object_update(json, report->rebuilt_fields);
	return json;
}

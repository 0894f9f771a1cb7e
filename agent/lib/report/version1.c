// SPDX-License-Identifier: Apache-2.0
/*
 * Reduces a report to version 1. A stored version 1 report is rebuilt like any
 * other, then reduced and compared.
 *
 * STORED FORMAT: every space-separated field list in this file. Changing one
 * makes existing reports fail verification.
 */
#include "lib/base/lines.h"
#include "lib/base/text.h"

#include "private.h"

#define NODE_FIELDS \
	"node role rootOfTrust debug release firmware revision models bundle"

static const char report_fields[] =
	"version complete attested allCandidatesAccounted unlistedDenials problems "
	"candidates refusedCandidates outboundCalls refusedCalls lookups connections "
	"denied attestations refusedWorkers workerCalls infrastructure time service "
	"request policy bypass evidence";

static bool list_contains(const char *list, const char *name)
{
	struct rg_span rest = rg_span_from_str(list), first;

	while (rg_span_split(&rest, ' ', &first))
		if (rg_span_equal_str(first, name))
			return true;
	return rg_span_equal_str(rest, name);
}

/* Deletes each field of @object whose key is not in the list @names. */
static void retain_fields(json_t *object, const char *names)
{
	const char *name;
	json_t *value;
	void *next;

	json_object_foreach_safe(object, next, name,
				 value) if (!list_contains(names, name))
		json_object_del(object, name);
}

static const struct rg_policy *find_policy(const struct rg_node *nodes,
					   size_t count, const json_t *json)
{
	/* The release covers the policy. */
	for (size_t i = 0; i < count; i++)
		if (report_field_equals(json, "release",
					RG_HEX(nodes[i].software_release)))
			return nodes[i].policy;
	rg_die("a rebuilt report names a node that it did not validate");
}

/* Version 1 listed every rule, and only a listener made a debug node. */
static void reduce_policy(json_t *container, const struct rg_policy *policy)
{
	json_t *json = rg_policy_describe(policy), *item;

	json_object_set(container, "infrastructure",
			json_object_get(json, "infrastructure"));
	retain_fields(json, "role digest apps tools");
	report_set_field(json, "debug", json_boolean(policy->has_listener));
	report_foreach(item, json, "apps")
		retain_fields(item, "name tools workers");
	report_foreach(item, json, "tools")
		retain_fields(
			item,
			"name url methods addresses credential certificate dataset");
	report_set_field(container, "policy", json);
}

void report_reduce_to_v1(struct rg_report *report)
{
	json_t *json = report->json, *item;
	const struct rg_policy *policy;

	retain_fields(json, report_fields);
	retain_fields(report->evidence, "notes nacks wrap entries");
	report_set_field(json, "version", json_integer(1));
	reduce_policy(json, report->rel.policy);
	report_foreach(item, json, "candidates") {
		policy = find_policy(report->candidates,
				     report->candidate_count, item);
		retain_fields(item, NODE_FIELDS " state");
		report_set_field(item, "debug",
				 json_boolean(policy->has_listener));
	}
	report_foreach(item, json, "attestations") {
		policy = find_policy(report->workers, report->worker_count,
				     item);
		retain_fields(item, NODE_FIELDS " service address port entry");
		report_set_field(item, "debug",
				 json_boolean(policy->has_listener));
		reduce_policy(item, policy);
	}
	report_foreach(item, json, "workerCalls")
		retain_fields(item,
			      "node complete unlistedDenials error entry");
}

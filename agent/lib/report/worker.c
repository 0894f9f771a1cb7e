// SPDX-License-Identifier: Apache-2.0
/* Validates and lists workers and their RELs, repeating the proxy's checks. */
#include <string.h>

#include "lib/base/text.h"

#include "private.h"

#define DIGEST_KEY(digest)                                \
	rg_format_hex((char[2 *RG_DIGEST_SIZE + 1]){ 0 }, \
		      RG_SPAN(digest, RG_DIGEST_SIZE))

const struct rg_node *report_find_worker(const struct rg_report *report,
					 const uint8_t digest[RG_DIGEST_SIZE])
{
	const json_t *index =
		json_object_get(report->worker_index, DIGEST_KEY(digest));

	return index ? &report->workers[json_integer_value(index)] : NULL;
}

static struct report_leader *get_leader_state(const struct rg_report *report,
					      const struct rg_node *worker)
{
	return &report->worker_leaders[worker - report->workers];
}

static int check_worker_requirements(const struct rg_report *report,
				     const struct rg_rel_event *event,
				     const struct rg_node *node)
{
	rg_autofree char *service = rg_span_dup(event->attestation.service);
	const struct rg_node_requirements requirements = {
		/* The proxy checked expiry against this rounded time. */
		.now = report->time -
		       report->time % RG_TIME_GRANULARITY_SECONDS,
		.service = service,
		.trusted_revision = &report->rel.node->revision,
		.releases = &report->rel.node->policy->releases,
		.revision_proof = event->attestation.revision_proof,
	};

	if (!rg_span_equal_str(event->attestation.node, node->name) ||
	    memcmp(event->attestation.release, node->software_release,
		   RG_DIGEST_SIZE) != 0)
		return rg_set_error(
			-EBADMSG,
			"the entry's node name or release differs from the bundle's");
	return rg_node_check_requirements(node, report->trust, &requirements);
}

/*
 * Verifies each distinct bundle once, and adds its node to @report->workers.
 * The requirements depend on @event, so they are checked every time.
 */
static int validate_worker(struct rg_report *report,
			   const struct rg_rel_event *event)
{
	const uint8_t *digest = event->attestation.bundle_digest;
	const struct rg_node *known = report_find_worker(report, digest);
	uint8_t actual_digest[RG_DIGEST_SIZE];
	struct rg_node node = {};
	int err;

	if (!report->rel.node)
		return rg_set_error(-EPERM, "the request is not attested");
	/*
	 * Check a known digest too, because the report shows this entry's
	 * bundle.
	 */
	rg_sha256(actual_digest, event->attestation.bundle);
	if (memcmp(actual_digest, digest, RG_DIGEST_SIZE) != 0)
		return rg_set_error(
			-EBADMSG,
			"the entry's bundle digest does not match its bundle");
	if (known)
		return check_worker_requirements(report, event, known);
	err = rg_bundle_verify_stored(event->attestation.bundle,
				      report->version, report->verifier, &node);
	if (!err)
		err = check_worker_requirements(report, event, &node);
	if (err) {
		rg_node_free(&node);
		return err;
	}
	report->workers = rg_realloc_array(
		report->workers, report->worker_count + 1, sizeof(node));
	report->workers[report->worker_count] = node;
	report->worker_leaders = rg_realloc_array(
		report->worker_leaders, report->worker_count + 1,
		sizeof(*report->worker_leaders));
	report->worker_leaders[report->worker_count] = (struct report_leader){};
	report_set_field(report->worker_index, DIGEST_KEY(digest),
			 json_integer((json_int_t)report->worker_count++));
	return 0;
}

static json_t *describe_attestation(const struct rg_rel_event *event)
{
	json_t *json = json_pack("{soso}", "node",
				 report_new_string(event->attestation.node),
				 "service",
				 report_new_string(event->attestation.service));

	json_object_update_new(
		json, report_describe_endpoint(&event->attestation.endpoint));
	return json;
}

void report_handle_attestation(struct rg_report *report,
			       const struct rg_rel_event *event)
{
	const uint8_t *digest = event->attestation.bundle_digest;
	const unsigned int directions = event->attestation.bypass.directions;
	rg_autofree char *service_key = NULL;
	const struct rg_node *node;
	json_t *json;

	if (event->attestation.refusal.len) {
		json = describe_attestation(event);
		report_set_field(json, "reason",
				 report_new_string(event->attestation.refusal));
		report_merge_item(report, "refusedWorkers", json, 1);
		return;
	}
	if (validate_worker(report, event)) {
		report_add_problem(
			report,
			"the proxy accepted worker %.*s, which this device refuses: %s",
			RG_SPAN_ARG(event->attestation.node), rg_get_error());
		return;
	}
	node = report_find_worker(report, digest);
	if (directions)
		report_set_field(
			report->json, "bypass",
			json_pack("{sssbsb}", "node", node->name, "request",
				  directions & RG_BYPASS_REQUEST, "response",
				  directions & RG_BYPASS_RESPONSE));
	/* One worker may run several services, and each got the user's data. */
	service_key = rg_asprintf("%s %.*s", DIGEST_KEY(digest),
				  RG_SPAN_ARG(event->attestation.service));
	if (json_object_get(report->worker_index, service_key))
		return;
	report_set_field(report->worker_index, service_key, json_true());
	json = describe_attestation(event);
	json_object_update_new(
		json, report_describe_node(node, event->attestation.bundle,
					   event->attestation.service));
	report_set_policy(report, json, node->policy);
	/* A leader has one service, and so one item. */
	get_leader_state(report, node)->json =
		report_append_item(report, "attestations", json);
}

/* A worker has no egress, so its REL has only member entries and denials. */
static int handle_worker_entry(struct rg_report *report, json_t *call,
			       const struct rg_node *node,
			       const struct rg_rel_entry *entry)
{
	const struct rg_rel_event *event = &entry->event;
	json_t *denial;

	if (event->kind == RG_EVENT_DENIED) {
		denial = report_describe_denial(event);
		report_set_field(denial, "node", json_string(node->name));
		report_merge_item(report, "denied", denial,
				  event->denied.count);
		return 0;
	}
	if (event->kind == RG_EVENT_MEMBER) {
		report_handle_member(report, get_leader_state(report, node),
				     node, event);
		return 0;
	}
	if (event->kind == RG_EVENT_BACKEND_DENIALS) {
		report_set_backend_denials(call, event->backend_denials.count,
					   event->backend_denials.total);
		return 0;
	}
	if (event->kind != RG_EVENT_FINAL)
		return rg_set_error(
			-EPERM,
			"event kind %d is valid only in a proxy's record",
			(int)event->kind);
	if (entry->summary.gap.len)
		return rg_set_error(-EBADMSG,
				    "the final entry reports a gap: %.*s",
				    RG_SPAN_ARG(entry->summary.gap));
	report_set_field(call, "complete", json_true());
	report_set_field(
		call, "unlistedDenials",
		json_integer((json_int_t)entry->summary.unlisted_denials));
	return 0;
}

/*
 * The proxy omits the member entries when they equal those of its last call to
 * this leader. The leader's signature still covers them.
 */
static void restore_omitted_members(struct report_leader *leader,
				    struct rg_rel_checker *rel,
				    struct rg_span entries)
{
	struct rg_cbor_reader in = RG_CBOR_READER(entries);

	leader->follower_count = 0;
	if (!entries.len || !leader->after_members.entries)
		return;
	rg_cbor_get_tuple(&in, 2);
	if (rg_cbor_get_uint(&in, UINT64_MAX) != leader->after_members.entries)
		return;
	rg_chain_copy(&rel->chain, &leader->after_members);
	leader->follower_count = rel->node->policy->ensemble.size - 1;
}

static int check_worker_rel(struct rg_report *report, json_t *call,
			    const struct rg_node *node,
			    const struct rg_rel_event *event)
{
	RG_CLEANUP(rg_rel_checker_free)
	struct rg_rel_checker rel = { .node = node, .policy = node->policy };
	struct rg_cbor_reader in = RG_CBOR_READER(event->worker.entries);
	struct report_leader *leader = get_leader_state(report, node);
	struct rg_rel_entry entry;

	restore_omitted_members(leader, &rel, event->worker.entries);
	while (in.rest.len) {
		struct rg_span encoded = rg_cbor_get_item(&in);
		int err = in.error ?: rg_rel_check(&rel, encoded, &entry);

		if (!err)
			err = handle_worker_entry(report, call, node, &entry);
		if (err)
			return err;
		if (entry.event.kind == RG_EVENT_MEMBER &&
		    report_has_all_members(leader, node))
			rg_chain_copy(&leader->after_members, &rel.chain);
	}
	/*
	 * A failed call may lack member entries: the proxy sends a leader no
	 * data until the leader has named every follower.
	 */
	if (event->worker.error.len)
		return 0;
	if (!rel.finalized)
		return rg_set_error(-EBADMSG, "no final entry");
	report_check_member_count(report, leader, node);
	return 0;
}

void report_handle_worker(struct rg_report *report,
			  const struct rg_rel_event *event)
{
	const struct rg_node *node =
		report_find_worker(report, event->worker.bundle_digest);
	json_t *call;

	if (!node) {
		report_add_problem(report,
				   "a call went to no validated worker");
		return;
	}
	call = report_append_item(report, "workerCalls",
				  json_pack("{sssb}", "node", node->name,
					    "complete", false));
	report_set_backend_denials(call, 0, 0);
	if (event->worker.error.len)
		report_set_field(call, "error",
				 report_new_string(event->worker.error));
	if (check_worker_rel(report, call, node, event)) {
		report_set_field(call, "complete", json_false());
		report_add_problem(report, "the record of worker %s: %s",
				   node->name, rg_get_error());
	}
}

// SPDX-License-Identifier: Apache-2.0
/*
 * Validates and lists an ensemble's followers, repeating the leader's checks.
 */
#include <string.h>

#include "lib/base/text.h"

#include "private.h"

static size_t count_followers(const struct rg_node *leader)
{
	const size_t size = leader->policy->ensemble.size;

	return size ? size - 1 : 0;
}

/* @name is the rootOfTrust of a node that this report validated. */
static enum rg_root_kind parse_root_kind(struct rg_span name)
{
	enum rg_root_kind kind = RG_ROOT_HARDWARE;

	while (kind > RG_ROOT_SOFTWARE &&
	       !rg_span_equal_str(name, rg_root_kind_get_name(kind)))
		kind--;
	return kind;
}

/* An ensemble's root of trust is that of its weakest member. */
static void lower_root_of_trust(json_t *leader, const json_t *follower)
{
	const struct rg_span root = report_get_string(follower, "rootOfTrust");

	if (parse_root_kind(root) >=
	    parse_root_kind(report_get_string(leader, "rootOfTrust")))
		return;
	if (!json_object_get(leader, "ownRootOfTrust"))
		report_set_field(
			leader, "ownRootOfTrust",
			json_incref(json_object_get(leader, "rootOfTrust")));
	report_set_field(leader, "rootOfTrust", report_new_string(root));
}

/*
 * Validates each distinct bundle once. Returns the follower's description,
 * which the report owns, or NULL with the error set.
 */
static json_t *validate_bundle(struct rg_report *report, struct rg_span bundle)
{
	/* The leader checked expiry against this rounded time. */
	const struct rg_node_requirements requirements = {
		.now = report->time -
		       report->time % RG_TIME_GRANULARITY_SECONDS,
	};
	uint8_t digest[RG_DIGEST_SIZE];
	struct rg_node node = {};
	json_t *json;

	rg_sha256(digest, bundle);
	json = json_object_get(report->member_index, RG_HEX(digest));
	if (json)
		return json;
	if (!rg_bundle_verify(bundle, report->verifier, &node) &&
	    !rg_node_check_requirements(&node, report->trust, &requirements)) {
		json = report_describe_node(&node, bundle, RG_SPAN("", 0));
		report_set_field(report->member_index, RG_HEX(digest), json);
	}
	rg_node_free(&node);
	return json;
}

/*
 * An ensemble's membership is fixed for the lifetime of its leader's keys, so a
 * later call may have a follower's newer bundle, but never another node.
 */
static int list_follower(json_t *leader_json, const struct rg_node *leader,
			 json_t *follower, size_t rank)
{
	json_t *members = json_object_get(leader_json, "members"), *member;
	const struct rg_span name = report_get_string(follower, "node");
	size_t index;

	if (rg_span_equal_str(name, leader->name))
		return rg_set_error(-EEXIST, "node %s is also the leader",
				    leader->name);
	json_array_foreach(members, index, member) {
		const size_t listed_rank = report_get_integer(member, "rank");
		const struct rg_span listed = report_get_string(member, "node");
		const bool is_same_node = rg_span_equal(listed, name);

		if (listed_rank == rank && is_same_node)
			return 0;
		if (listed_rank == rank || is_same_node)
			return rg_set_error(
				-EEXIST,
				"node %.*s conflicts with node %.*s at rank %zu",
				RG_SPAN_ARG(name), RG_SPAN_ARG(listed),
				listed_rank);
	}
	member = json_copy(follower);
	report_set_field(member, "rank", json_integer((json_int_t)rank));
	json_object_update_new(
		member, report_describe_endpoint(
				&leader->policy->ensemble.members[rank]));
	json_array_append_new(members, member);
	return 0;
}

static int add_follower(struct rg_report *report, struct report_leader *state,
			const struct rg_node *leader,
			const struct rg_rel_event *event)
{
	const size_t rank = ++state->follower_count;
	json_t *follower;
	int err;

	if (rank > count_followers(leader))
		return rg_set_error(-EBADMSG,
				    "the node's policy has only %zu followers",
				    count_followers(leader));
	if (event->member.rank != rank)
		return rg_set_error(-EBADMSG, "expected rank %zu", rank);
	follower = validate_bundle(report, event->member.bundle);
	if (!follower)
		return -EKEYREJECTED;
	/* The release covers the policy, and so the role and the service. */
	if (!report_field_equals(follower, "release",
				 RG_HEX(leader->software_release)))
		return rg_set_error(
			-EKEYREJECTED,
			"software release mismatch: expected %s, got %.*s",
			RG_HEX(leader->software_release),
			RG_SPAN_ARG(report_get_string(follower, "release")));
	err = list_follower(state->json, leader, follower, rank);
	if (!err)
		lower_root_of_trust(state->json, follower);
	return err;
}

void report_handle_member(struct rg_report *report, struct report_leader *state,
			  const struct rg_node *leader,
			  const struct rg_rel_event *event)
{
	if (!leader)
		report_add_problem(report,
				   "an unattested record has a member entry");
	else if (add_follower(report, state, leader, event))
		report_add_problem(
			report,
			"node %s accepted follower %u, which this device refuses: %s",
			leader->name, event->member.rank, rg_get_error());
}

bool report_has_all_members(const struct report_leader *state,
			    const struct rg_node *leader)
{
	return state->follower_count >= count_followers(leader);
}

void report_check_member_count(struct rg_report *report,
			       const struct report_leader *state,
			       const struct rg_node *leader)
{
	if (leader && report->version > 1 &&
	    !report_has_all_members(state, leader))
		report_add_problem(
			report,
			"the record of leader %s names %zu of its %zu followers",
			leader->name, state->follower_count,
			count_followers(leader));
}

void report_set_backend_denials(json_t *object, uint64_t count, uint64_t total)
{
	report_set_field(object, "backendDenials",
			 json_integer((json_int_t)count));
	report_set_field(object, "backendDenialsTotal",
			 json_integer((json_int_t)total));
}

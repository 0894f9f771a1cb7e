// SPDX-License-Identifier: Apache-2.0
/*
 * Describes a validated node and its policy. Verification recomputes this JSON,
 * so its keys and values are part of the stored format.
 */
#include <unistd.h>

#include "lib/attest/claims.h"
#include "lib/base/text.h"
#include "lib/policy/cgroup_paths.h"

#include "private.h"

/* NULL if the policy names none. */
static json_t *describe_models(const struct rg_policy *policy)
{
	json_t *models = NULL;

	for (size_t i = 0; i < policy->app_count; i++) {
		json_t *model = rg_model_to_json(&policy->apps[i].model);

		if (!model)
			continue;
		report_set_field(model, "service",
				 json_string(policy->apps[i].name));
		models = models ?: json_array();
		json_array_append_new(models, model);
	}
	return models;
}

/*
 * Returns a new object that maps each pushed secret's name to its commitment.
 */
static json_t *read_commitments(const struct rg_node *node)
{
	uint8_t commitment[RG_DIGEST_SIZE];
	json_t *commitments = json_object();
	struct rg_cbor_reader in =
		RG_CBOR_READER(rg_buf_to_span(&node->secrets));

	while (in.rest.len && !in.error) {
		rg_autofree char *name = rg_span_dup(
			rg_cbor_get_secret_commitment(&in, commitment));

		report_set_field(commitments, name,
				 json_string(RG_HEX(commitment)));
	}
	return commitments;
}

/*
 * Every credential's secret is listed, pushed or not: a push to one node may
 * replace a value that the others read from their measured files.
 */
static json_t *describe_secrets(const struct rg_node *node)
{
	const struct rg_policy *policy = node->policy;
	json_auto_t *commitments = read_commitments(node),
		    *listed = json_object();
	json_t *secrets = json_array();

	for (size_t i = 0; i < policy->tool_count; i++) {
		const char *name = policy->tools[i].credential.secret;

		if (!name || json_object_get(listed, name))
			continue;
		report_set_field(listed, name, json_true());
		json_array_append_new(
			secrets,
			json_pack("{sssO*}", "name", name, "commitment",
				  json_object_get(commitments, name)));
	}
	return secrets;
}

static void set_isolation_fields(json_t *json, const struct rg_policy *policy,
				 struct rg_span service)
{
	json_t *devices = json_array();
	bool shared = false;

	for (size_t i = 0; i < policy->app_count; i++) {
		const struct rg_app *app = &policy->apps[i];

		if (service.len && !rg_span_equal_str(service, app->name))
			continue;
		shared |= app->backend;
		for (size_t d = 0; d < app->devices.count; d++)
			json_array_append_new(
				devices, json_string(app->devices.items[d]));
	}
	report_set_field(json, "isolation",
			 json_string(shared ? "shared" : "request"));
	report_set_field(json, "devices", devices);
}

json_t *report_describe_node(const struct rg_node *node, struct rg_span bundle,
			     struct rg_span service)
{
	json_t *json = json_pack(
		"{ss ss ss ss sb ss ss s{sbsb} s{sIss} so* so}", "node",
		node->name, "role", rg_role_get_name(node->policy->role),
		"rootOfTrust", rg_root_kind_get_name(node->root_kind),
		"authority", node->authority, "debug", node->policy->debug,
		"release", RG_HEX(node->software_release), "firmware",
		RG_HEX(node->firmware_release), "published", "release",
		node->software_published, "firmware", node->firmware_published,
		"revision", "size", (json_int_t)node->revision.size, "root",
		RG_HEX(node->revision.root), "models",
		describe_models(node->policy), "secrets",
		describe_secrets(node));

	set_isolation_fields(json, node->policy, service);
	report_set_field(json, "members", json_array());
	report_set_field(json, "bundle", report_new_base64(bundle));
	return json;
}

/*
 * A predefined service gives its rules to every systemd unit that usually
 * provides it, and a rule has no effect while its cgroup does not exist. A node
 * image runs no units: its init creates one cgroup, for DHCP. Every other rule
 * is listed, since its process may start at any time.
 */
static bool is_rule_in_force(const struct rg_report *report,
			     const struct rg_policy *policy,
			     const struct rg_rule *rule)
{
	const struct rg_rule *dhcp_rule;
	rg_autofree char *path = NULL;

	if (!rg_rule_is_service_default(rule))
		return true;
	/* An attested node boots an image; a local one is this machine. */
	if (report->trust) {
		dhcp_rule = rg_policy_find_dhcp_rule(policy);
		return dhcp_rule && !strcmp(rule->cgroup, dhcp_rule->cgroup);
	}
	path = rg_asprintf(RG_CGROUP_MOUNT "%s", rule->cgroup);
	return !access(path, F_OK) || errno != ENOENT;
}

void report_set_policy(const struct rg_report *report, json_t *object,
		       const struct rg_policy *policy)
{
	json_t *described = rg_policy_describe(policy), *rules = json_array();
	const json_t *all_rules = json_object_get(described, "infrastructure");

	/* @all_rules has one item for each of @policy->rules, in order. */
	for (size_t i = 0; i < policy->rule_count; i++)
		if (is_rule_in_force(report, policy, &policy->rules[i]))
			json_array_append(rules, json_array_get(all_rules, i));
	report_set_field(object, "infrastructure", rules);
	json_object_del(described, "infrastructure");
	report_set_field(object, "policy", described);
}

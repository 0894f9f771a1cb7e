// SPDX-License-Identifier: Apache-2.0
/*
 * Describes a policy for reports and "relgatectl policy check --json". Stored
 * reports contain this JSON and verification recomputes it, so it must not
 * change.
 */
#include "lib/base/text.h"
#include "lib/crypto/certificate.h"

#include "private.h"

/* Copies each of @keys that @canonical has into @to. */
static void copy_keys(json_t *to, const json_t *canonical,
		      const char *const *keys)
{
	for (; *keys; keys++)
		rg_canonical_put(
			to, *keys,
			json_incref(json_object_get(canonical, *keys)));
}

static json_t *describe_app(const struct rg_app *app)
{
	json_auto_t *canonical = rg_app_to_json(app);
	json_t *json = json_pack("{ss ss so so}", "name", app->name,
				 "isolation",
				 app->backend ? "shared" : "request", "tools",
				 rg_strings_to_json(&app->tools), "workers",
				 rg_strings_to_json(&app->workers));

	copy_keys(json, canonical, RG_YAML_NAMES("devices", "model"));
	return json;
}

static void add_root_digest(void *digests, const uint8_t digest[RG_DIGEST_SIZE])
{
	char hex[2 * RG_DIGEST_SIZE + 1];

	json_array_append_new(digests,
			      json_string(rg_format_hex(
				      hex, RG_SPAN(digest, RG_DIGEST_SIZE))));
}

/*
 * @ca is an absolute path or PEM text. PEM text can be long, so it is replaced
 * by its certificates' SHA-256 digests, which is also how a report identifies
 * the root certificate of a tool call's TLS server.
 */
static json_t *describe_ca(const char *ca)
{
	json_t *digests;

	if (*ca == '/')
		return json_pack("{ss}", "path", ca);
	digests = json_array();
	rg_certificate_digest_each(rg_span_from_str(ca), add_root_digest,
				   digests);
	return json_pack("{so}", "sha256", digests);
}

static json_t *describe_tool(const struct rg_tool *tool)
{
	json_t *json = json_pack("{ss}", "name", tool->name);

	json_object_update_new(json, rg_tool_to_json(tool));
	if (tool->ca)
		json_object_set_new(json, "ca", describe_ca(tool->ca));
	return json;
}

json_t *rg_policy_describe(const struct rg_policy *policy)
{
	json_auto_t *canonical = rg_policy_to_json(policy);
	json_t *apps = json_array(), *tools = json_array();
	json_t *rules = json_array(), *json;

	for (size_t i = 0; i < policy->app_count; i++)
		json_array_append_new(apps, describe_app(&policy->apps[i]));
	for (size_t i = 0; i < policy->tool_count; i++)
		json_array_append_new(tools, describe_tool(&policy->tools[i]));
	for (size_t i = 0; i < policy->rule_count; i++)
		json_array_append_new(rules,
				      rg_rule_describe(&policy->rules[i]));
	json = json_pack("{sssssbsososo}", "role",
			 rg_role_get_name(policy->role), "digest",
			 RG_HEX(policy->digest), "debug", policy->debug, "apps",
			 apps, "tools", tools, "infrastructure", rules);
	copy_keys(json, canonical,
		  RG_YAML_NAMES("resolvers", "log", "gateways", "releases",
				"operators", "ensemble"));
	return json;
}

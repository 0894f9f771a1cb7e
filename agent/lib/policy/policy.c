// SPDX-License-Identifier: Apache-2.0
/* A policy's top-level keys, canonical form, digest and lifetime. */
#include <stdlib.h>
#include <string.h>

#include "lib/base/text.h"
#include "lib/fs/file.h"

#include "cgroup_paths.h"
#include "private.h"

#define RESOLVERS_MAX 16
#define GATEWAYS_MAX 64
#define DNS_PORT 53

static const char *const role_names[] = {
	[RG_ROLE_WORKER] = "worker",
	[RG_ROLE_PROXY] = "proxy",
	NULL,
};

const char *rg_role_get_name(enum rg_role role)
{
	return role_names[role];
}

static int read_role(const struct rg_yaml_node *node, struct rg_policy *policy)
{
	unsigned int role = RG_ROLE_WORKER;
	int err = rg_yaml_read_choice(node, role_names, &role);

	policy->role = role;
	return err;
}

static int read_resolver(const struct rg_yaml_node *node, void *user_data)
{
	struct rg_endpoint resolver = { .port = DNS_PORT };
	struct rg_policy *policy = user_data;
	int err = rg_yaml_expect(node, RG_YAML_TEXT);

	if (err)
		return err;
	if (policy->resolver_count == RESOLVERS_MAX)
		return rg_yaml_set_error(node, "more than %d resolvers",
					 RESOLVERS_MAX);
	if ((rg_address_parse(node->text, &resolver.address) &&
	     rg_endpoint_parse(node->text, &resolver)) ||
	    !resolver.port)
		return rg_yaml_set_error(
			node,
			"expected an address, such as 192.0.2.1 or 192.0.2.1:5353");
	policy->resolvers = rg_realloc_array(policy->resolvers,
					     policy->resolver_count + 1,
					     sizeof(resolver));
	policy->resolvers[policy->resolver_count++] = resolver;
	return 0;
}

static int read_listen(const struct rg_yaml_node *root,
		       struct rg_policy *policy)
{
	const struct rg_yaml_node *node = rg_yaml_get(root, "listen");
	unsigned int port = RG_DEFAULT_LISTEN;
	struct rg_rule rule = {
		.cgroup = RG_CGROUP "/front",
		.protocol = IPPROTO_TCP,
		.listen = true,
	};
	int err = rg_yaml_read_uint(node, 1, UINT16_MAX, &port);

	if (err)
		return err;
	if (!policy->app_count)
		return node ? rg_yaml_set_error(
				      node, "the policy has no apps to serve") :
			      0;
	policy->listen = rule.port = (uint16_t)port;
	return rg_policy_add_rule(policy, &rule, node ?: root);
}

/* Reads a URL prefix that scout fetches from, and adds scout's rule for it. */
static int read_fetch_url(const struct rg_yaml_node *node,
			  struct rg_policy *policy, char **prefix)
{
	RG_CLEANUP(rg_url_free) struct rg_url url = { 0 };
	rg_autobuf struct rg_buf text = { 0 };
	struct rg_rule rule = {
		.cgroup = RG_CGROUP "/scout",
		.protocol = IPPROTO_TCP,
	};
	int err = rg_yaml_expect(node, RG_YAML_TEXT);

	if (err || !node)
		return err;
	err = rg_yaml_parse_url_prefix(node, node->text, &url);
	if (err)
		return err;
	if (rg_prefix_parse(url.host, &rule.peer))
		return rg_yaml_set_error(
			node,
			"write an address for '%s': a node resolves names only for tools",
			url.host);
	rule.port = url.port;
	err = rg_policy_add_rule(policy, &rule, node);
	if (err)
		return err;
	rg_url_format(&text, &url);
	if (text.data[text.len - 1] != '/')
		rg_buf_append_str(&text, "/");
	*prefix = rg_strdup(rg_buf_to_str(&text));
	return 0;
}

static int read_gateway(const struct rg_yaml_node *node, void *user_data)
{
	struct rg_policy *policy = user_data;
	char *prefix = NULL;
	int err;

	if (policy->gateways.count == GATEWAYS_MAX)
		return rg_yaml_set_error(node, "more than %d gateways",
					 GATEWAYS_MAX);
	err = read_fetch_url(node, policy, &prefix);
	if (!err)
		rg_strings_add(&policy->gateways, prefix);
	return err;
}

static int read_policy(const struct rg_yaml_node *root,
		       struct rg_policy *policy)
{
	static const char *const keys[] = {
		"role",		  "apps",     "tools",	   "resolvers",
		"infrastructure", "listen",   "log",	   "gateways",
		"trust",	  "releases", "operators", "metrics",
		"ensemble",	  "version",  NULL,
	};
	const struct rg_yaml_node *trust = rg_yaml_get(root, "trust");
	int err;

	err = rg_yaml_check_version(root);
	if (!err)
		err = rg_yaml_check_keys(root, keys, 1);
	if (!err)
		err = read_role(rg_yaml_get(root, "role"), policy);
	if (!err)
		err = rg_tools_read(rg_yaml_get(root, "tools"), policy);
	if (!err)
		err = rg_apps_read(rg_yaml_get(root, "apps"), policy);
	if (!err)
		err = rg_yaml_for_each(rg_yaml_get(root, "resolvers"),
				       RG_YAML_LIST, read_resolver, policy);
	if (!err)
		err = rg_rules_read(rg_yaml_get(root, "infrastructure"),
				    policy);
	if (!err)
		err = read_listen(root, policy);
	if (!err)
		err = read_fetch_url(rg_yaml_get(root, "log"), policy,
				     &policy->log);
	if (!err)
		err = rg_yaml_for_each(rg_yaml_get(root, "gateways"),
				       RG_YAML_LIST, read_gateway, policy);
	if (!err)
		err = rg_releases_read(rg_yaml_get(root, "releases"), policy);
	if (!err && trust)
		err = rg_trust_read(trust, &policy->trust);
	policy->debug = policy->has_listener || policy->debug_device;
	return err ?: rg_fleet_read(root, policy);
}

static json_t *resolvers_to_json(const struct rg_policy *policy)
{
	json_t *array = json_array();

	for (size_t i = 0; i < policy->resolver_count; i++) {
		const struct rg_endpoint *resolver = &policy->resolvers[i];
		char text[RG_ADDRESS_TEXT_SIZE];

		if (resolver->port == DNS_PORT)
			rg_address_format(text, &resolver->address);
		else
			rg_endpoint_format(text, resolver);
		json_array_append_new(array, json_string(text));
	}
	return array;
}

json_t *rg_policy_to_json(const struct rg_policy *policy)
{
	json_t *json = json_object(), *apps = json_object();
	json_t *tools = json_object(), *rules = json_array();

	for (size_t i = 0; i < policy->app_count; i++)
		rg_canonical_put(apps, policy->apps[i].name,
				 rg_app_to_json(&policy->apps[i]));
	for (size_t i = 0; i < policy->tool_count; i++)
		rg_canonical_put(tools, policy->tools[i].name,
				 rg_tool_to_json(&policy->tools[i]));
	for (size_t i = 0; i < policy->declared_rule_count; i++)
		json_array_append_new(rules,
				      rg_rule_to_json(&policy->rules[i]));

	rg_canonical_put(json, "role",
			 json_string(rg_role_get_name(policy->role)));
	rg_canonical_put(json, "apps", apps);
	rg_canonical_put(json, "tools", tools);
	rg_canonical_put(json, "infrastructure", rg_canonical_sort_set(rules));
	rg_canonical_put(json, "releases",
			 rg_releases_to_json(&policy->releases));
	/* Resolvers and gateways are tried in order, so they are not sorted. */
	rg_canonical_put(json, "resolvers", resolvers_to_json(policy));
	rg_canonical_put(json, "gateways",
			 rg_strings_to_json(&policy->gateways));
	rg_canonical_put(json, "log", json_string(policy->log));
	if (policy->listen && policy->listen != RG_DEFAULT_LISTEN)
		rg_canonical_put(json, "listen", json_integer(policy->listen));
	if (policy->trust)
		rg_canonical_put(json, "trust",
				 rg_trust_to_json(policy->trust));
	rg_fleet_add_json(json, policy);
	return json;
}

static int compute_canonical_form(struct rg_policy *policy)
{
	json_t *json = rg_policy_to_json(policy);

	rg_canonical_dump(&policy->canonical, json);
	json_decref(json);
	rg_sha256(policy->digest, rg_buf_to_span(&policy->canonical));
	if (policy->canonical.len > RG_YAML_SIZE_MAX)
		return rg_set_error(
			-EFBIG,
			"the policy's canonical form is larger than %d bytes",
			RG_YAML_SIZE_MAX);
	return 0;
}

int rg_policy_parse(struct rg_span text, struct rg_policy **out)
{
	rg_auto_yaml struct rg_yaml_node *root = NULL;
	struct rg_policy *policy;
	int err;

	err = rg_yaml_parse(text, &root);
	if (err)
		return err;
	policy = rg_zalloc(sizeof(*policy));
	err = read_policy(root, policy);
	if (!err)
		err = compute_canonical_form(policy);
	if (err)
		rg_policy_free(policy);
	else
		*out = policy;
	return err;
}

int rg_policy_load(const char *path, struct rg_policy **policy)
{
	rg_autobuf struct rg_buf text = { 0 };
	int err = rg_file_read(path, RG_YAML_SIZE_MAX, &text);

	if (err)
		return err;
	err = rg_policy_parse(rg_buf_to_span(&text), policy);
	return err ? rg_prefix_error(err, "%s", path) : 0;
}

struct rg_policy *rg_policy_ref(struct rg_policy *policy)
{
	policy->extra_reference_count++;
	return policy;
}

void rg_policy_free(struct rg_policy *policy)
{
	if (!policy || policy->extra_reference_count--)
		return;
	for (size_t i = 0; i < policy->app_count; i++)
		rg_app_free(&policy->apps[i]);
	for (size_t i = 0; i < policy->tool_count; i++)
		rg_tool_free(&policy->tools[i]);
	for (size_t i = 0; i < policy->rule_count; i++)
		free(policy->rules[i].cgroup);
	free(policy->apps);
	free(policy->tools);
	free(policy->rules);
	free(policy->resolvers);
	free(policy->log);
	rg_strings_free(&policy->gateways);
	rg_strings_free(&policy->operators);
	rg_trust_free(policy->trust);
	rg_buf_free(&policy->canonical);
	free(policy);
}

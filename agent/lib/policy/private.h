/* SPDX-License-Identifier: Apache-2.0 */
/*
 * The sections of a policy. Each has a function that reads it from YAML, where
 * @node is NULL if the key is absent, and one that writes it as canonical JSON.
 */
#ifndef RELGATE_POLICY_PRIVATE_H
#define RELGATE_POLICY_PRIVATE_H

#include "policy.h"
#include "yaml_document.h"

/*
 * The canonical form omits every default value, so that adding a key to the
 * format changes no digest. For the same reason a default must never change.
 */

/**
 * rg_policy_to_json() - convert a policy to canonical form
 * @policy: the policy
 *
 * Return: a new reference.
 */
json_t *rg_policy_to_json(const struct rg_policy *policy);

/**
 * rg_tools_read() - read "tools"
 * @node: the section
 * @policy: has its role set; receives the tools, sorted by name
 *
 * Return: 0 or -EINVAL.
 */
int rg_tools_read(const struct rg_yaml_node *node, struct rg_policy *policy);

/**
 * rg_tool_to_json() - convert a tool, without its name, to canonical form
 * @tool: the tool
 *
 * Return: a new reference.
 */
json_t *rg_tool_to_json(const struct rg_tool *tool);

/**
 * rg_tool_free() - free a tool's members
 * @tool: the tool
 */
void rg_tool_free(struct rg_tool *tool);

/**
 * rg_apps_read() - read "apps"
 * @node: the section
 * @policy: has its role and tools set; receives the apps
 *
 * Return: 0 or -EINVAL.
 */
int rg_apps_read(const struct rg_yaml_node *node, struct rg_policy *policy);

/**
 * rg_app_to_json() - convert an app, without its name, to canonical form
 * @app: the app
 *
 * Return: a new reference.
 */
json_t *rg_app_to_json(const struct rg_app *app);

/**
 * rg_app_free() - free an app's members
 * @app: the app
 */
void rg_app_free(struct rg_app *app);

/**
 * rg_rules_read() - read "infrastructure"
 * @node: the section
 * @policy: has no rules yet; receives the declared ones
 *
 * Return: 0 or -EINVAL.
 */
int rg_rules_read(const struct rg_yaml_node *node, struct rg_policy *policy);

/**
 * rg_policy_add_rule() - add a rule, unless the policy has an equal one
 * @policy: the policy
 * @rule: copied
 * @origin: the node that an error message refers to
 *
 * Return: 0, or -EINVAL beyond RG_RULES_MAX.
 */
int rg_policy_add_rule(struct rg_policy *policy, const struct rg_rule *rule,
		       const struct rg_yaml_node *origin);

/**
 * rg_rule_to_json() - convert a rule to canonical form
 * @rule: the rule
 *
 * Return: a new reference.
 */
json_t *rg_rule_to_json(const struct rg_rule *rule);

/**
 * rg_yaml_check_name() - validate the name of an app, tool or worker service
 * @node: the node that an error message refers to
 * @name: must be usable as a lower-case DNS label
 *
 * Return: 0 or -EINVAL.
 */
int rg_yaml_check_name(const struct rg_yaml_node *node, const char *name);

/**
 * rg_yaml_read_ip_prefix() - read an IP address or prefix
 * @node: may be NULL
 * @prefix: receives the prefix
 *
 * Return: 0 or -EINVAL.
 */
int rg_yaml_read_ip_prefix(const struct rg_yaml_node *node,
			   struct rg_prefix *prefix);

/**
 * rg_yaml_parse_url_prefix() - parse a URL that has no query
 * @node: the node that an error message refers to
 * @text: the URL
 * @url: receives the result; free it on failure too
 *
 * Return: 0 or -EINVAL.
 */
int rg_yaml_parse_url_prefix(const struct rg_yaml_node *node, const char *text,
			     struct rg_url *url);

/**
 * rg_is_token() - test a string's length and character set
 * @text: the string
 * @punctuation: the characters allowed besides ASCII letters and digits
 * @max: the maximum length
 *
 * Return: true if @text has 1 to @max characters, all of them allowed.
 */
bool rg_is_token(const char *text, const char *punctuation, size_t max);

/**
 * rg_strings_add() - append a string to a list
 * @strings: the list
 * @text: allocated; the list takes ownership
 */
void rg_strings_add(struct rg_strings *strings, char *text);

/**
 * rg_strings_to_json() - convert a list to a JSON array, in the same order
 * @strings: the list
 *
 * Return: a new reference.
 */
json_t *rg_strings_to_json(const struct rg_strings *strings);

/**
 * rg_strings_free() - free a list and its strings
 * @strings: the list
 */
void rg_strings_free(struct rg_strings *strings);

/**
 * rg_releases_read() - read "releases"
 * @node: the section
 * @policy: has its role set; receives the release set
 *
 * Return: 0 or -EINVAL.
 */
int rg_releases_read(const struct rg_yaml_node *node, struct rg_policy *policy);

/**
 * rg_releases_to_json() - convert a release set to canonical form
 * @set: the set
 *
 * Return: a new reference.
 */
json_t *rg_releases_to_json(const struct rg_release_set *set);

/**
 * rg_fleet_read() - read "operators", "metrics" and "ensemble"
 * @root: the policy's top-level map
 * @policy: has every other section set, since these depend on them
 *
 * Return: 0 or -EINVAL.
 */
int rg_fleet_read(const struct rg_yaml_node *root, struct rg_policy *policy);

/**
 * rg_fleet_add_json() - add those three keys to a canonical form
 * @json: the policy's top-level object
 * @policy: the policy
 */
void rg_fleet_add_json(json_t *json, const struct rg_policy *policy);

#endif

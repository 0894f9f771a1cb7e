// SPDX-License-Identifier: Apache-2.0
/* Reads and writes a policy's "operators", "metrics" and "ensemble" keys. */
#include "lib/tlog/note.h"

#include "cgroup_paths.h"
#include "private.h"

#define OPERATORS_MAX 16
#define DEFAULT_ENSEMBLE_PORT 9000
/* Above the app's own port, and below the kernel's ephemeral range. */
#define ENSEMBLE_PORT_MIN 8081
#define ENSEMBLE_PORT_MAX (32768 - RG_MEMBERS_MAX)

static int read_operator(const struct rg_yaml_node *node, void *user_data)
{
	rg_autokey struct rg_note_key key = { 0 };
	struct rg_strings *operators = user_data;
	const int err = rg_yaml_expect(node, RG_YAML_TEXT);

	if (err)
		return err;
	if (operators->count == OPERATORS_MAX)
		return rg_yaml_set_error(node, "more than %d operators",
					 OPERATORS_MAX);
	if (rg_note_key_parse(&key, rg_span_from_str(node->text)) ||
	    key.type != RG_NOTE_ED25519)
		return rg_yaml_set_error(
			node,
			"expected a key as \"relgate node key\" prints it");
	rg_strings_add(operators, rg_strdup(node->text));
	return 0;
}

static int read_metrics(const struct rg_yaml_node *node,
			struct rg_policy *policy)
{
	struct rg_rule rule = {
		.cgroup = RG_CGROUP "/front",
		.protocol = IPPROTO_TCP,
		.listen = true,
	};
	unsigned int port = 0;
	const int err = rg_yaml_read_uint(node, 1, UINT16_MAX, &port);

	if (err || !node)
		return err;
	if (port == policy->listen)
		return rg_yaml_set_error(
			node, "requests arrive on port %u; choose another",
			port);
	policy->metrics = rule.port = (uint16_t)port;
	return rg_policy_add_rule(policy, &rule, node);
}

static int read_member(const struct rg_yaml_node *node, void *user_data)
{
	struct rg_policy *policy = user_data;
	struct rg_ensemble *ensemble = &policy->ensemble;
	/* Lets scout fetch the member's bundle. Other traffic needs a grant. */
	struct rg_rule rule = {
		.cgroup = RG_CGROUP "/scout",
		.protocol = IPPROTO_TCP,
		.port = policy->listen,
		.peer.length = 128,
	};
	const int err = rg_yaml_expect(node, RG_YAML_TEXT);

	if (err)
		return err;
	if (rg_address_parse(node->text, &rule.peer.address))
		return rg_yaml_prefix_error(node);
	for (size_t i = 0; i < ensemble->size; i++)
		if (IN6_ARE_ADDR_EQUAL(&ensemble->members[i].address,
				       &rule.peer.address))
			return rg_yaml_set_error(node, "%s is listed twice",
						 node->text);
	ensemble->members[ensemble->size++] =
		(struct rg_endpoint){ rule.peer.address, policy->listen };
	return rg_policy_add_rule(policy, &rule, node);
}

static int read_ensemble(const struct rg_yaml_node *node,
			 struct rg_policy *policy)
{
	const struct rg_yaml_node *members = rg_yaml_get(node, "members");
	unsigned int port = DEFAULT_ENSEMBLE_PORT;
	int err;

	if (!node)
		return 0;
	err = rg_yaml_check_keys(node, RG_YAML_NAMES("members", "port"), 1) ?:
		      rg_yaml_expect(members, RG_YAML_LIST)		    ?:
		      rg_yaml_read_uint(rg_yaml_get(node, "port"),
					ENSEMBLE_PORT_MIN, ENSEMBLE_PORT_MAX,
					&port);
	if (err)
		return err;
	if (policy->app_count != 1 || !policy->apps[0].backend)
		return rg_yaml_set_error(
			node, "an ensemble needs one app, with a 'backend'");
	if (!policy->log || !policy->trust)
		return rg_yaml_set_error(
			node,
			"an ensemble's members need 'log' and 'trust' to verify each other");
	if (rg_yaml_count_children(members) < 2 ||
	    rg_yaml_count_children(members) > RG_MEMBERS_MAX)
		return rg_yaml_set_error(
			members, "list 2 to %d addresses, the leader's first",
			RG_MEMBERS_MAX);
	policy->ensemble.port = (uint16_t)port;
	return rg_yaml_for_each(members, RG_YAML_LIST, read_member, policy);
}

int rg_fleet_read(const struct rg_yaml_node *root, struct rg_policy *policy)
{
	const struct rg_yaml_node *operators = rg_yaml_get(root, "operators");
	int err;

	if (rg_yaml_count_children(operators) &&
	    (!policy->listen || !policy->log))
		return rg_yaml_set_error(
			operators,
			"operators' commands reach only a node with 'apps' and a 'log'");
	err = rg_yaml_for_each(operators, RG_YAML_LIST, read_operator,
			       &policy->operators);
	if (!err)
		err = read_metrics(rg_yaml_get(root, "metrics"), policy);
	return err ?: read_ensemble(rg_yaml_get(root, "ensemble"), policy);
}

void rg_fleet_add_json(json_t *json, const struct rg_policy *policy)
{
	const struct rg_ensemble *ensemble = &policy->ensemble;
	json_t *ensemble_json = json_object(), *members = json_array();

	rg_canonical_put(
		json, "operators",
		rg_canonical_sort_set(rg_strings_to_json(&policy->operators)));
	if (policy->metrics)
		rg_canonical_put(json, "metrics",
				 json_integer(policy->metrics));
	for (size_t i = 0; i < ensemble->size; i++)
		json_array_append_new(members,
				      json_string(rg_address_format(
					      RG_ADDRESS_TEXT,
					      &ensemble->members[i].address)));
	rg_canonical_put(ensemble_json, "members", members);
	if (ensemble->size && ensemble->port != DEFAULT_ENSEMBLE_PORT)
		rg_canonical_put(ensemble_json, "port",
				 json_integer(ensemble->port));
	rg_canonical_put(json, "ensemble", ensemble_json);
}

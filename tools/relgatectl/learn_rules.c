// SPDX-License-Identifier: Apache-2.0
/* Drafts infrastructure rules from the flows that observer.c has recorded. */
#include <string.h>

#include "relgatectl.h"

static const char *get_string_member(const json_t *flow, const char *key)
{
	return json_string_value(json_object_get(flow, key));
}

static void append_flow_source(struct rg_buf *out, json_t *flow)
{
	const char *peer, *separator = ", with ";
	json_t *peers = json_object_get(flow, "peers"), *unused;

	rg_buf_printf(out, "seen from %s",
		      get_string_member(flow, "process") ?: "the kernel");
	json_object_foreach(peers, peer, unused) {
		rg_buf_printf(out, "%s%s", separator, peer);
		separator = " ";
	}
	rg_buf_append_str(out, json_object_size(peers) > OBSERVED_PEERS_MAX ?
				       " and maybe others\n" :
				       "\n");
}

/* @written_rules removes duplicates: several flows can map to one service. */
static void append_rule(struct rg_buf *out, json_t *written_rules,
			const struct rg_rule *rule, json_t *flow)
{
	rg_autobuf struct rg_buf text = { 0 };
	const char *service = rg_rule_find_service(rule);
	/* systemd gives each login a cgroup with a new number. */
	const bool is_login_cgroup = strstr(rule->cgroup, "/session-");

	if (service)
		rg_service_append_yaml(&text, service, rule->cgroup);
	else
		rg_rule_append_yaml(&text, rule);
	if (json_object_get(written_rules, rg_buf_to_str(&text)))
		return;
	json_object_set_new(written_rules, rg_buf_to_str(&text), json_true());
	rg_buf_printf(out, "  %s- %s  # ",
		      is_login_cgroup ? "# only for one login: " : "",
		      rg_buf_to_str(&text));
	append_flow_source(out, flow);
}

static void append_flow_rules(struct rg_buf *out, json_t *written_rules,
			      json_t *flow)
{
	json_t *peers = json_object_get(flow, "peers"), *unused;
	struct rg_rule rule = { 0 };
	int protocol, listen, port;
	const char *peer;

	if (json_unpack(flow, "{ss si sb si}", "cgroup", &rule.cgroup,
			"protocol", &protocol, "listen", &listen, "port",
			&port)) {
		rg_buf_printf(out, "  # %s; ",
			      get_string_member(flow, "problem") ?: "");
		append_flow_source(out, flow);
		return;
	}
	rule.protocol = protocol;
	rule.listen = listen;
	rule.port = port;
	/* rule.peer is still zero, which matches any address. */
	if (json_object_size(peers) > OBSERVED_PEERS_MAX) {
		append_rule(out, written_rules, &rule, flow);
		return;
	}
	json_object_foreach(peers, peer, unused) {
		if (!rg_prefix_parse(peer, &rule.peer))
			append_rule(out, written_rules, &rule, flow);
	}
}

void learn_rules(struct rg_buf *out, const struct rg_policy *policy,
		 json_t *flows)
{
	json_auto_t *written_rules = json_object();
	const char *key;
	json_t *flow;

	if (policy->declared_rule_count || json_object_size(flows))
		rg_buf_append_str(out, "infrastructure:\n");
	for (size_t i = 0; i < policy->declared_rule_count; i++) {
		rg_buf_append_str(out, "  - ");
		rg_rule_append_yaml(out, &policy->rules[i]);
		rg_buf_append_str(out, "\n");
	}
	json_object_foreach(flows, key, flow)
		append_flow_rules(out, written_rules, flow);
}

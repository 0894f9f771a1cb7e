// SPDX-License-Identifier: Apache-2.0
/* Reads, writes and compares a policy's infrastructure rules. */
#include <stdlib.h>
#include <string.h>

#include "lib/fs/file.h"

#include "cgroup_paths.h"
#include "private.h"

#define CGROUP_MAX 255
#define SYSTEM_SLICE "/system.slice/"
#define ANY_PEER "any"
#define DHCP_SERVER_PORT 67

/* One kind of traffic that a predefined service needs. */
struct service_flow {
	uint8_t protocol;
	uint16_t port;
	const char *peer; /* NULL: from the rule's "to" or "from" key */
};

/*
 * The predefined services, in the order of service_names[]. The canonical form
 * has the expanded rules, so a digest commits to the rules themselves.
 */
static const struct service {
	const char *units[5]; /* used if the rule has no unit or cgroup */
	bool listen;
	struct service_flow flows[4];
} services[] = {
	{ { "systemd-networkd.service", "NetworkManager.service",
	    "networking.service", "dhcpcd.service" },
	  false,
	  { { IPPROTO_UDP, DHCP_SERVER_PORT, "0.0.0.0/0" },
	    { IPPROTO_UDP, 547, "ff02::1:2" },
	    { IPPROTO_ICMPV6, 0, "ff02::2" } } },
	{ { "systemd-timesyncd.service", "chrony.service", "chronyd.service",
	    "ntpsec.service" },
	  false,
	  { { IPPROTO_UDP, 123, NULL } } },
	{ { "ssh.service", "sshd.service" },
	  true,
	  { { IPPROTO_TCP, 22, NULL } } },
};
static const char *const service_names[] = { "dhcp", "time", "ssh", NULL };

const char *rg_protocol_get_name(uint8_t protocol)
{
	switch (protocol) {
	case IPPROTO_TCP:
		return "tcp";
	case IPPROTO_UDP:
		return "udp";
	case IPPROTO_ICMP:
		return "icmp";
	case IPPROTO_ICMPV6:
		return "icmpv6";
	default:
		return NULL;
	}
}

static bool has_ports(uint8_t protocol)
{
	return protocol == IPPROTO_TCP || protocol == IPPROTO_UDP;
}

bool rg_rule_covers(const struct rg_rule *rule, const struct rg_rule *flow)
{
	return rule->protocol == flow->protocol &&
	       rule->listen == flow->listen && rule->port == flow->port &&
	       rule->peer.length <= flow->peer.length &&
	       rg_prefix_contains(&rule->peer, &flow->peer.address) &&
	       rg_path_is_within(flow->cgroup, rule->cgroup);
}

static bool is_valid_cgroup_path(const char *path)
{
	rg_autofree char *with_slash = rg_asprintf("%s/", path);

	return path[0] == '/' && rg_is_token(path, "/-_.@:\\", CGROUP_MAX) &&
	       !strstr(with_slash, "//") && !strstr(with_slash, "/./") &&
	       !strstr(with_slash, "/../");
}

int rg_rule_check(const struct rg_rule *rule)
{
	if (!strcmp(rule->cgroup, "/"))
		return rg_set_error(
			-EINVAL,
			"the root cgroup holds the agent and its apps: give the program a cgroup of its own");
	if (!is_valid_cgroup_path(rule->cgroup))
		return rg_set_error(
			-EINVAL,
			"a cgroup is a path of at most %d characters as /proc/PID/cgroup shows it",
			CGROUP_MAX);
	/* scout is the only agent process that sees no request data. */
	if (rg_path_is_within(rule->cgroup, RG_CGROUP) &&
	    (rule->listen || strcmp(rule->cgroup, RG_CGROUP "/scout")))
		return rg_set_error(
			-EINVAL,
			"no rule may cover the agent or its apps, which use 'tools' and 'workers'");
	if (!rg_protocol_get_name(rule->protocol))
		return rg_set_error(-EINVAL, "no rule can name IP protocol %u",
				    rule->protocol);
	if (has_ports(rule->protocol) && !rule->port)
		return rg_set_error(-EINVAL, "no rule can name port 0");
	return 0;
}

int rg_policy_add_rule(struct rg_policy *policy, const struct rg_rule *rule,
		       const struct rg_yaml_node *origin)
{
	struct rg_rule *copy;

	for (size_t i = 0; i < policy->rule_count; i++)
		if (rg_rule_covers(&policy->rules[i], rule) &&
		    rg_rule_covers(rule, &policy->rules[i]))
			return 0;
	if (policy->rule_count == RG_RULES_MAX)
		return rg_yaml_set_error(origin, "more than %d rules in all",
					 RG_RULES_MAX);
	policy->rules = rg_realloc_array(policy->rules, policy->rule_count + 1,
					 sizeof(*policy->rules));
	copy = &policy->rules[policy->rule_count++];
	*copy = *rule;
	copy->cgroup = rg_strdup(rule->cgroup);
	return 0;
}

static int add_declared_rule(struct rg_policy *policy,
			     const struct rg_rule *rule,
			     const struct rg_yaml_node *node)
{
	if (rg_rule_check(rule))
		return rg_yaml_prefix_error(node);
	policy->has_listener |= rule->listen;
	return rg_policy_add_rule(policy, rule, node);
}

/* The cgroup of a template instance, scope or slice is unknown offline. */
static bool is_simple_service_unit(const char *name)
{
	const char *type = strrchr(name, '.');

	return type && type != name && !strcmp(type, ".service") &&
	       rg_is_token(name, "-_.:", CGROUP_MAX);
}

/* Leaves @cgroup NULL if the rule names none. */
static int read_cgroup(const struct rg_yaml_node *node, char **cgroup)
{
	const struct rg_yaml_node *unit = rg_yaml_get(node, "unit");
	const struct rg_yaml_node *path = rg_yaml_get(node, "cgroup");
	int err = rg_yaml_expect(unit ?: path, RG_YAML_TEXT);

	if (err)
		return err;
	if (unit && path)
		return rg_yaml_set_error(node,
					 "give 'unit' or 'cgroup', not both");
	if (unit && !is_simple_service_unit(unit->text))
		return rg_yaml_set_error(
			unit,
			"expected NAME.service; for other units give the 'cgroup' that systemctl status shows");
	if (unit)
		*cgroup = rg_asprintf(SYSTEM_SLICE "%s", unit->text);
	if (path)
		*cgroup = rg_strdup(path->text);
	return 0;
}

/* Leaves @peer unchanged for "any" or a NULL @node; a zeroed one is ::/0. */
static int read_peer(const struct rg_yaml_node *node, struct rg_prefix *peer)
{
	if (node && node->kind == RG_YAML_TEXT &&
	    !strcasecmp(node->text, ANY_PEER))
		return 0;
	return rg_yaml_read_ip_prefix(node, peer);
}

static int read_port(const struct rg_yaml_node *node, struct rg_rule *rule)
{
	unsigned int port = 0;
	int err = rg_yaml_read_uint(node, 1, UINT16_MAX, &port);

	rule->port = (uint16_t)port;
	return err;
}

/* Reads the name of the IP protocol @first, the default, or of @second. */
static int read_protocol(const struct rg_yaml_node *node, uint8_t first,
			 uint8_t second, struct rg_rule *rule)
{
	unsigned int index = 0;
	int err =
		rg_yaml_read_choice(node,
				    RG_YAML_NAMES(rg_protocol_get_name(first),
						  rg_protocol_get_name(second)),
				    &index);

	rule->protocol = index ? second : first;
	return err;
}

static int read_listen_rule(const struct rg_yaml_node *node,
			    struct rg_rule *rule)
{
	int err;

	rule->listen = true;
	err = rg_yaml_check_keys(node,
				 RG_YAML_NAMES("listen", "from", "protocol",
					       "unit", "cgroup"),
				 1);
	if (!err)
		err = read_port(rg_yaml_get(node, "listen"), rule);
	if (!err)
		err = read_peer(rg_yaml_get(node, "from"), &rule->peer);
	if (!err)
		err = read_protocol(rg_yaml_get(node, "protocol"), IPPROTO_TCP,
				    IPPROTO_UDP, rule);
	return err;
}

static int read_outbound_rule(const struct rg_yaml_node *node,
			      struct rg_rule *rule)
{
	const struct rg_yaml_node *tcp = rg_yaml_get(node, "tcp");
	const struct rg_yaml_node *udp = rg_yaml_get(node, "udp");
	const struct rg_yaml_node *other = rg_yaml_get(node, "protocol");
	int err;

	/* "listen" and "service" are listed only for the error message. */
	err = rg_yaml_check_keys(node,
				 RG_YAML_NAMES("to", "tcp", "udp", "protocol",
					       "unit", "cgroup", "listen",
					       "service"),
				 1);
	if (!err)
		err = read_peer(rg_yaml_get(node, "to"), &rule->peer);
	if (err)
		return err;
	if (!!tcp + !!udp + !!other != 1)
		return rg_yaml_set_error(
			node,
			"give one of 'tcp: PORT', 'udp: PORT' and 'protocol: icmp'");
	if (other)
		return read_protocol(other, IPPROTO_ICMP, IPPROTO_ICMPV6, rule);
	rule->protocol = tcp ? IPPROTO_TCP : IPPROTO_UDP;
	return read_port(tcp ?: udp, rule);
}

static struct rg_rule make_service_rule(const struct service *service,
					const struct service_flow *flow,
					char *cgroup)
{
	struct rg_rule rule = {
		.cgroup = cgroup,
		.protocol = flow->protocol,
		.listen = service->listen,
		.port = flow->port,
	};

	if (flow->peer && rg_prefix_parse(flow->peer, &rule.peer))
		rg_die("%s", rg_get_error());
	return rule;
}

static int add_service_rules(struct rg_policy *policy,
			     const struct service *service, char *cgroup,
			     const struct rg_yaml_node *node)
{
	const struct rg_yaml_node *peer =
		rg_yaml_get(node, service->listen ? "from" : "to");

	for (const struct service_flow *flow = service->flows; flow->protocol;
	     flow++) {
		struct rg_rule rule = make_service_rule(service, flow, cgroup);
		int err = read_peer(peer, &rule.peer);

		if (!err)
			err = add_declared_rule(policy, &rule, node);
		if (err)
			return err;
	}
	return 0;
}

static int read_service(const struct rg_yaml_node *node, char *cgroup,
			struct rg_policy *policy)
{
	const char *keys[] = { "service", "unit", "cgroup", NULL, NULL };
	const struct service *service;
	unsigned int index = 0;
	int err;

	err = rg_yaml_read_choice(rg_yaml_get(node, "service"), service_names,
				  &index);
	if (err)
		return err;
	service = &services[index];
	/* Only a service without fixed peers accepts "from" or "to". */
	if (!service->flows[0].peer)
		keys[3] = service->listen ? "from" : "to";
	err = rg_yaml_check_keys(node, keys, 1);
	if (!err && cgroup)
		return add_service_rules(policy, service, cgroup, node);
	for (const char *const *unit = service->units; !err && *unit; unit++) {
		rg_autofree char *default_cgroup =
			rg_asprintf(SYSTEM_SLICE "%s", *unit);

		err = add_service_rules(policy, service, default_cgroup, node);
	}
	return err;
}

static int read_rule(const struct rg_yaml_node *node, void *policy)
{
	rg_autofree char *cgroup = NULL;
	struct rg_rule rule = { 0 };
	int err;

	err = rg_yaml_expect(node, RG_YAML_MAP);
	if (!err)
		err = read_cgroup(node, &cgroup);
	if (err)
		return err;
	if (rg_yaml_get(node, "service"))
		return read_service(node, cgroup, policy);
	err = rg_yaml_get(node, "listen") ? read_listen_rule(node, &rule) :
					    read_outbound_rule(node, &rule);
	if (err)
		return err;
	if (!cgroup)
		return rg_yaml_set_error(node,
					 "a rule needs a 'unit' or a 'cgroup'");
	rule.cgroup = cgroup;
	return add_declared_rule(policy, &rule, node);
}

int rg_rules_read(const struct rg_yaml_node *node, struct rg_policy *policy)
{
	int err = rg_yaml_for_each(node, RG_YAML_LIST, read_rule, policy);

	policy->declared_rule_count = policy->rule_count;
	return err;
}

static json_t *peer_to_json(const struct rg_prefix *peer)
{
	return json_string(peer->length ?
				   rg_prefix_format(RG_ADDRESS_TEXT, peer) :
				   ANY_PEER);
}

json_t *rg_rule_to_json(const struct rg_rule *rule)
{
	const char *protocol = rg_protocol_get_name(rule->protocol);
	json_t *json = json_pack("{ss}", "cgroup", rule->cgroup);

	if (rule->listen) {
		rg_canonical_put(json, "listen", json_integer(rule->port));
		if (rule->peer.length)
			rg_canonical_put(json, "from",
					 peer_to_json(&rule->peer));
		if (rule->protocol != IPPROTO_TCP)
			rg_canonical_put(json, "protocol",
					 json_string(protocol));
		return json;
	}
	rg_canonical_put(json, "to", peer_to_json(&rule->peer));
	if (has_ports(rule->protocol))
		rg_canonical_put(json, protocol, json_integer(rule->port));
	else
		rg_canonical_put(json, "protocol", json_string(protocol));
	return json;
}

json_t *rg_rule_describe(const struct rg_rule *rule)
{
	return json_pack("{sssssssiso}", "cgroup", rule->cgroup, "protocol",
			 rg_protocol_get_name(rule->protocol), "direction",
			 rule->listen ? "listen" : "connect", "port",
			 rule->port, "peer", peer_to_json(&rule->peer));
}

/* Appends @json as a YAML flow mapping, and consumes its reference. */
static void append_flow_mapping(struct rg_buf *out, json_t *json)
{
	const char *key, *separator = "{";
	json_t *value;

	json_object_foreach(json, key, value) {
		const char *text = json_string_value(value), *yaml_key = key;

		if (text &&
		    !strncmp(text, SYSTEM_SLICE, strlen(SYSTEM_SLICE)) &&
		    is_simple_service_unit(text + strlen(SYSTEM_SLICE))) {
			yaml_key = "unit";
			text += strlen(SYSTEM_SLICE);
		}
		rg_buf_printf(out, "%s%s: ", separator, yaml_key);
		if (!text)
			rg_canonical_dump(out, value);
		else
			rg_buf_printf(out, strchr(text, ':') ? "'%s'" : "%s",
				      text);
		separator = ", ";
	}
	rg_buf_append_str(out, "}");
	json_decref(json);
}

void rg_rule_append_yaml(struct rg_buf *out, const struct rg_rule *rule)
{
	append_flow_mapping(out, rg_rule_to_json(rule));
}

void rg_service_append_yaml(struct rg_buf *out, const char *service,
			    const char *cgroup)
{
	append_flow_mapping(out, json_pack("{ssss}", "service", service,
					   "cgroup", cgroup));
}

const char *rg_rule_find_service(const struct rg_rule *flow)
{
	for (size_t i = 0; i < ARRAY_SIZE(services); i++) {
		for (const struct service_flow *service_flow =
			     services[i].flows;
		     service_flow->protocol; service_flow++) {
			const struct rg_rule rule = make_service_rule(
				&services[i], service_flow, flow->cgroup);

			if (rg_rule_covers(&rule, flow))
				return service_names[i];
		}
	}
	return NULL;
}

bool rg_rule_is_service_default(const struct rg_rule *rule)
{
	const char *name = rg_rule_find_service(rule);

	if (!name || rule->listen ||
	    strncmp(rule->cgroup, SYSTEM_SLICE, strlen(SYSTEM_SLICE)))
		return false;
	for (size_t i = 0; i < ARRAY_SIZE(services); i++)
		for (const char *const *unit = services[i].units; *unit; unit++)
			if (name == service_names[i] &&
			    !strcmp(rule->cgroup + strlen(SYSTEM_SLICE), *unit))
				return true;
	return false;
}

const struct rg_rule *rg_policy_find_dhcp_rule(const struct rg_policy *policy)
{
	for (size_t i = 0; i < policy->rule_count; i++) {
		const struct rg_rule *rule = &policy->rules[i];

		if (!rule->listen && rule->protocol == IPPROTO_UDP &&
		    rule->port == DHCP_SERVER_PORT)
			return rule;
	}
	return NULL;
}

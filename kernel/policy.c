// SPDX-License-Identifier: GPL-2.0-only
/* The policy in force: state, role, digest and infrastructure rules. */
#include <linux/module.h>
#include <net/ipv6.h>
#include <net/tcp.h>

#include "grant.h"

static struct relgate_policy no_policy = { .state = RELGATE_STATE_OFF };
struct relgate_policy __rcu *relgate_policy = RCU_INITIALIZER(&no_policy);

bool relgate_cgroup_is_within(struct cgroup *cgrp, const char *path)
{
	int level;

	for (level = 1; *path == '/'; level++) {
		size_t len;

		if (level > cgrp->level)
			return false;
		len = str_has_prefix(++path, cgrp->ancestors[level]->kn->name);
		if (!len)
			return false;
		path += len;
	}
	return !*path;
}

static unsigned int hash_port(u16 port, bool listen)
{
	return hash_32(port << 1 | listen, RELGATE_RULE_HASH_BITS);
}

static bool rule_covers(const struct relgate_rule *rule,
			const struct relgate_flow *flow, struct cgroup *cgrp)
{
	return rule->protocol == flow->protocol &&
	       ipv6_prefix_equal(&rule->peer, &flow->address,
				 rule->prefix_len) &&
	       (!cgrp || relgate_cgroup_is_within(cgrp, rule->cgroup));
}

static bool is_port_allowed(const struct relgate_policy *policy,
			    const struct relgate_flow *flow,
			    struct cgroup *cgrp, bool listen)
{
	const u16 port = listen ? flow->local_port : flow->port;
	const struct relgate_rule *rule;

	for (rule = policy->buckets[hash_port(port, listen)]; rule;
	     rule = rule->next)
		if (rule->port == port && rule->listen == listen &&
		    rule_covers(rule, flow, cgrp))
			return true;
	return false;
}

bool relgate_rules_allow(const struct relgate_flow *flow, struct cgroup *cgrp)
{
	const struct relgate_policy *policy = relgate_policy_get();
	const u8 handshake = flow->tcp_flags & (TCPHDR_SYN | TCPHDR_ACK);
	unsigned int i;

	if (!flow->has_valid_destination)
		return false;
	/*
	 * Later fragments have no ports. The IP hook checked those before
	 * fragmentation.
	 */
	if (flow->is_later_fragment) {
		for (i = 0; i < policy->rule_count; i++)
			if (rule_covers(&policy->rules[i], flow, cgrp))
				return true;
		return false;
	}
	/*
	 * A "listen" rule never allows a SYN, and an outbound rule never allows
	 * a SYN-ACK.
	 */
	return (handshake != (TCPHDR_SYN | TCPHDR_ACK) &&
		is_port_allowed(policy, flow, cgrp, false)) ||
	       (handshake != TCPHDR_SYN &&
		is_port_allowed(policy, flow, cgrp, true));
}

static void policy_free(struct relgate_policy *policy)
{
	unsigned int i;

	if (policy == &no_policy)
		return;
	for (i = 0; i < policy->rule_count; i++)
		kfree(policy->rules[i].cgroup);
	kvfree(policy);
}

static bool is_path_within(const char *path, const char *ancestor)
{
	const size_t len = str_has_prefix(path, ancestor);

	return len && (!path[len] || path[len] == '/');
}

static int check_rule(const struct relgate_rule *rule, struct genl_info *info)
{
	const char *path = rule->cgroup;

	if (path[0] != '/' || path[strlen(path) - 1] == '/' ||
	    strstr(path, "//"))
		return relgate_reject(info, -EINVAL,
				      "a rule needs a cgroup below the root");
	if (is_path_within(path, RELGATE_SANDBOXES_PATH) ||
	    is_path_within(RELGATE_SANDBOXES_PATH, path))
		return relgate_reject(info, -EINVAL,
				      "no rule may cover a sandbox");
	switch (rule->protocol) {
	case IPPROTO_TCP:
	case IPPROTO_UDP:
		if (rule->port)
			return 0;
		break;
	case IPPROTO_ICMP:
	case IPPROTO_ICMPV6:
		if (!rule->port && !rule->listen)
			return 0;
		break;
	}
	return relgate_reject(info, -EINVAL,
			      "a rule is TCP or UDP with a port, or ICMP");
}

static int add_rule(struct relgate_policy *policy, const struct nlattr *nest,
		    struct genl_info *info)
{
	struct relgate_rule *rule = &policy->rules[policy->rule_count];
	struct nlattr *attrs[ARRAY_SIZE(relgate_rule_attrs)];
	struct relgate_rule **bucket;
	int err;

	err = nla_parse_nested(attrs, ARRAY_SIZE(attrs) - 1, nest,
			       relgate_rule_attrs, info->extack);
	if (err)
		return err;
	if (!attrs[RELGATE_A_CGROUP] || !attrs[RELGATE_A_PROTOCOL] ||
	    !attrs[RELGATE_A_PORT] || !attrs[RELGATE_A_ADDRESS] ||
	    !attrs[RELGATE_A_PREFIX_LEN])
		return relgate_reject(info, -EINVAL,
				      "a rule lacks a required attribute");
	rule->cgroup = nla_strdup(attrs[RELGATE_A_CGROUP], GFP_KERNEL);
	if (!rule->cgroup)
		return -ENOMEM;
	policy->rule_count++;
	rule->protocol = nla_get_u8(attrs[RELGATE_A_PROTOCOL]);
	rule->port = nla_get_u16(attrs[RELGATE_A_PORT]);
	rule->peer = nla_get_in6_addr(attrs[RELGATE_A_ADDRESS]);
	rule->prefix_len = nla_get_u8(attrs[RELGATE_A_PREFIX_LEN]);
	rule->listen = nla_get_flag(attrs[RELGATE_A_LISTEN]);

	bucket = &policy->buckets[hash_port(rule->port, rule->listen)];
	rule->next = *bucket;
	*bucket = rule;
	return check_rule(rule, info);
}

static struct relgate_policy *policy_parse(struct genl_info *info)
{
	struct relgate_policy *policy;
	const struct nlattr *attr;
	unsigned int count = 0;
	int remaining, err;

	if (GENL_REQ_ATTR_CHECK(info, RELGATE_A_STATE) ||
	    GENL_REQ_ATTR_CHECK(info, RELGATE_A_ROLE) ||
	    GENL_REQ_ATTR_CHECK(info, RELGATE_A_DIGEST))
		return ERR_PTR(-EINVAL);
	nlmsg_for_each_attr(attr, info->nlhdr, GENL_HDRLEN, remaining)
		count += nla_type(attr) == RELGATE_A_RULE;
	if (count > RELGATE_MAX_RULES)
		return ERR_PTR(relgate_reject(info, -E2BIG, "too many rules"));

	policy = kvzalloc(struct_size(policy, rules, count), GFP_KERNEL);
	if (!policy)
		return ERR_PTR(-ENOMEM);
	policy->state = nla_get_u8(info->attrs[RELGATE_A_STATE]);
	policy->role = nla_get_u8(info->attrs[RELGATE_A_ROLE]);
	nla_memcpy(policy->digest, info->attrs[RELGATE_A_DIGEST],
		   sizeof(policy->digest));
	nlmsg_for_each_attr(attr, info->nlhdr, GENL_HDRLEN, remaining) {
		if (nla_type(attr) != RELGATE_A_RULE)
			continue;
		err = add_rule(policy, attr, info);
		if (err) {
			policy_free(policy);
			return ERR_PTR(err);
		}
	}
	return policy;
}

static void policy_replace(struct relgate_policy *policy)
{
	struct relgate_policy *old = relgate_policy_get();

	policy->generation = old->generation + 1;
	rcu_assign_pointer(relgate_policy, policy);
	relgate_counter_add(RELGATE_COUNTER_RULES,
			    (long)policy->rule_count - old->rule_count);
	relgate_emit_state(policy->state);
	synchronize_rcu_expedited();
	policy_free(old);
}

int relgate_policy_set(struct genl_info *info)
{
	const struct relgate_policy *old = relgate_policy_get();
	struct relgate_policy *policy = policy_parse(info);
	const enum relgate_state old_state = old->state;
	int err;

	if (IS_ERR(policy))
		return PTR_ERR(policy);
	if (old_state == RELGATE_STATE_OFF) {
		err = relgate_devices_hook();
		if (err) {
			policy_free(policy);
			return relgate_reject(info, err,
					      "cannot hook every device");
		}
		__module_get(THIS_MODULE);
	}
	/* Role and state must not change during a request. */
	if (policy->role != old->role || policy->state != old_state)
		relgate_requests_close_all();
	if (policy->role != old->role)
		relgate_grants_revoke_process(RELGATE_PARTY_DISPATCH);
	policy_replace(policy);
	if (policy->state != old_state)
		relgate_notify_state();
	return 0;
}

void relgate_policy_clear(void)
{
	if (relgate_get_state() == RELGATE_STATE_OFF)
		return;
	relgate_processes_clear();
	relgate_devices_unhook();
	relgate_grants_clear();
	policy_replace(&no_policy);
}

int relgate_policy_down(struct genl_info *info)
{
	if (relgate_get_state() == RELGATE_STATE_OFF)
		return 0;
	relgate_policy_clear();
	relgate_notify_state();
	/*
	 * Safe: module exit unregisters the family, which waits for this
	 * command.
	 */
	module_put(THIS_MODULE);
	return 0;
}

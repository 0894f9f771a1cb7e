// SPDX-License-Identifier: GPL-2.0-only
/* The generic netlink family: attribute policies, permissions and dispatch. */
#include <linux/module.h>

#include "relgate.h"

const struct nla_policy relgate_rule_attrs[RELGATE_A_CGROUP + 1] = {
	[RELGATE_A_ADDRESS] = NLA_POLICY_EXACT_LEN(sizeof(struct in6_addr)),
	[RELGATE_A_PORT] = { .type = NLA_U16 },
	[RELGATE_A_PROTOCOL] = { .type = NLA_U8 },
	[RELGATE_A_PREFIX_LEN] = NLA_POLICY_MAX(NLA_U8, 128),
	[RELGATE_A_LISTEN] = { .type = NLA_FLAG },
	[RELGATE_A_CGROUP] = { .type = NLA_NUL_STRING,
			       .len = RELGATE_PATH_SIZE - 1 },
};

static const struct nla_policy policy_attrs[] = {
	[RELGATE_A_DIGEST] = NLA_POLICY_EXACT_LEN(RELGATE_DIGEST_SIZE),
	[RELGATE_A_STATE] = NLA_POLICY_RANGE(NLA_U8, RELGATE_STATE_OBSERVE,
					     RELGATE_STATE_ENFORCE),
	[RELGATE_A_ROLE] = NLA_POLICY_MAX(NLA_U8, RELGATE_ROLE_PROXY),
	[RELGATE_A_RULE] = NLA_POLICY_NESTED(relgate_rule_attrs),
};

static const struct nla_policy seal_attrs[] = {
	[RELGATE_A_LINK_FD] = { .type = NLA_U32 },
	[RELGATE_A_DRY_RUN] = { .type = NLA_FLAG },
};

static const struct nla_policy register_attrs[] = {
	[RELGATE_A_PARTY] = NLA_POLICY_MAX(NLA_U8, RELGATE_PARTY_DISPATCH),
	[RELGATE_A_PID] = { .type = NLA_U32 },
};

static const struct nla_policy open_attrs[] = {
	[RELGATE_A_CGROUP_FD] = { .type = NLA_U32 },
};

static const struct nla_policy close_attrs[] = {
	[RELGATE_A_REQUEST] = { .type = NLA_U64 },
};

struct sk_buff *relgate_message_new(const struct genl_info *info, u8 command,
				    size_t size)
{
	struct sk_buff *msg = genlmsg_new(size, GFP_KERNEL);

	if (msg && !genlmsg_put(msg, info ? info->snd_portid : 0,
				info ? info->snd_seq : 0, &relgate_family, 0,
				command)) {
		nlmsg_free(msg);
		return NULL;
	}
	return msg;
}

int relgate_message_reply(struct sk_buff *msg, struct genl_info *info)
{
	nlmsg_end(msg, nlmsg_hdr(msg));
	return genlmsg_reply(msg, info);
}

int relgate_message_multicast(struct sk_buff *msg, enum relgate_group group)
{
	nlmsg_end(msg, nlmsg_hdr(msg));
	return genlmsg_multicast(&relgate_family, msg, 0, group, GFP_KERNEL);
}

void relgate_notify_state(void)
{
	struct sk_buff *msg = relgate_message_new(NULL, RELGATE_CMD_STATE_NTF,
						  nla_total_size(sizeof(u8)));

	if (msg && !nla_put_u8(msg, RELGATE_A_STATE, relgate_get_state())) {
		relgate_message_multicast(msg, RELGATE_MCGRP_STATE);
		return;
	}
	nlmsg_free(msg);
	genl_set_err(&relgate_family, &init_net, 0, RELGATE_MCGRP_STATE,
		     -ENOBUFS);
}

/* A counter's attribute type is its index plus 1; type 0 is padding. */
static int put_counters(struct sk_buff *msg)
{
	struct nlattr *nest = nla_nest_start(msg, RELGATE_A_COUNTERS);
	enum relgate_counter counter;

	if (!nest)
		return -EMSGSIZE;
	for (counter = 0; counter < RELGATE_COUNTERS; counter++) {
		const u64 value = counter == RELGATE_COUNTER_RECORDERS ?
					  relgate_count_recorders() :
					  relgate_counter_read(counter);

		if (nla_put_u64_64bit(msg, counter + 1, value, 0))
			return -EMSGSIZE;
	}
	nla_nest_end(msg, nest);
	return 0;
}

static int handle_get_status(struct genl_info *info)
{
	const struct relgate_policy *policy = relgate_policy_get();
	char bypass[RELGATE_BYPASS_SIZE];
	struct sk_buff *msg;
	bool has_bypass;

	relgate_processes_reap();
	/*
	 * Privileged: the search takes the RTNL and names other namespaces'
	 * devices.
	 */
	has_bypass = ns_capable_noaudit(&init_user_ns, CAP_NET_ADMIN) &&
		     relgate_devices_find_bypass(bypass);
	msg = relgate_message_new(info, RELGATE_CMD_GET_STATUS,
				  GENLMSG_DEFAULT_SIZE);
	if (!msg)
		return -ENOMEM;
	if (nla_put_u8(msg, RELGATE_A_STATE, policy->state) ||
	    nla_put_u8(msg, RELGATE_A_ROLE, policy->role) ||
	    nla_put(msg, RELGATE_A_DIGEST, RELGATE_DIGEST_SIZE,
		    policy->digest) ||
	    nla_put_u32(msg, RELGATE_A_MONITOR_PID,
			relgate_process_get_pid(RELGATE_PROCESS_MONITOR)) ||
	    nla_put_u32(msg, RELGATE_A_CALLOUT_PID,
			relgate_process_get_pid(RELGATE_PARTY_CALLOUT)) ||
	    nla_put_u32(msg, RELGATE_A_DISPATCH_PID,
			relgate_process_get_pid(RELGATE_PARTY_DISPATCH)) ||
	    (has_bypass && nla_put_string(msg, RELGATE_A_BYPASS, bypass)) ||
	    put_counters(msg)) {
		nlmsg_free(msg);
		return -EMSGSIZE;
	}
	return relgate_message_reply(msg, info);
}

static int put_rule(struct sk_buff *msg, struct netlink_callback *cb,
		    const struct relgate_rule *rule)
{
	void *header = genlmsg_put(msg, NETLINK_CB(cb->skb).portid,
				   cb->nlh->nlmsg_seq, &relgate_family,
				   NLM_F_MULTI, RELGATE_CMD_GET_RULES);

	if (!header)
		return -EMSGSIZE;
	genl_dump_check_consistent(cb, header);
	if (nla_put_string(msg, RELGATE_A_CGROUP, rule->cgroup) ||
	    nla_put_u8(msg, RELGATE_A_PROTOCOL, rule->protocol) ||
	    nla_put_u16(msg, RELGATE_A_PORT, rule->port) ||
	    nla_put_in6_addr(msg, RELGATE_A_ADDRESS, &rule->peer) ||
	    nla_put_u8(msg, RELGATE_A_PREFIX_LEN, rule->prefix_len) ||
	    (rule->listen && nla_put_flag(msg, RELGATE_A_LISTEN))) {
		genlmsg_cancel(msg, header);
		return -EMSGSIZE;
	}
	genlmsg_end(msg, header);
	return 0;
}

static int dump_rules(struct sk_buff *msg, struct netlink_callback *cb)
{
	const struct relgate_policy *policy;
	long *next = &cb->args[0];

	rcu_read_lock();
	policy = relgate_policy_get();
	cb->seq = policy->generation;
	while (*next < policy->rule_count &&
	       !put_rule(msg, cb, &policy->rules[*next]))
		++*next;
	rcu_read_unlock();
	return msg->len;
}

#define NEEDS_POLICY BIT(0)
#define NEEDS_UNSEALED BIT(1)
#define NEEDS_MONITOR BIT(2)

static const struct command {
	int (*run)(struct genl_info *info);
	unsigned int requirements;
} commands[] = {
	[RELGATE_CMD_GET_STATUS] = { handle_get_status, 0 },
	[RELGATE_CMD_SET_POLICY] = { relgate_policy_set, NEEDS_UNSEALED },
	[RELGATE_CMD_DOWN] = { relgate_policy_down, NEEDS_UNSEALED },
	[RELGATE_CMD_SEAL] = { relgate_seal, NEEDS_POLICY | NEEDS_UNSEALED },
	[RELGATE_CMD_CLAIM] = { relgate_process_claim_monitor, NEEDS_POLICY },
	[RELGATE_CMD_REGISTER] = { relgate_process_register, NEEDS_MONITOR },
	[RELGATE_CMD_OPEN] = { relgate_request_open, NEEDS_MONITOR },
	[RELGATE_CMD_CLOSE] = { relgate_request_close, NEEDS_MONITOR },
};

static int check_requirements(unsigned int requirements, struct genl_info *info)
{
	const enum relgate_state state = relgate_get_state();

	if (requirements & (NEEDS_POLICY | NEEDS_MONITOR) &&
	    state == RELGATE_STATE_OFF)
		return relgate_reject(info, -ENETDOWN, "the gate is off");
	if (requirements & NEEDS_UNSEALED && state == RELGATE_STATE_SEALED)
		return relgate_reject(info, -EROFS,
				      "the node is sealed until it reboots");
	if (requirements & NEEDS_MONITOR &&
	    !relgate_process_is_current(RELGATE_PROCESS_MONITOR))
		return relgate_reject(info, -EPERM,
				      "only the monitor may send this command");
	return 0;
}

/* A command runs in its sender's context, so current identifies the sender. */
static int run_command(struct sk_buff *skb, struct genl_info *info)
{
	const struct command *command = &commands[info->genlhdr->cmd];
	int err;

	mutex_lock(&relgate_lock);
	err = check_requirements(command->requirements, info) ?:
		      command->run(info);
	mutex_unlock(&relgate_lock);
	return err;
}

#define OP(name) .cmd = RELGATE_CMD_##name, .doit = run_command
#define ADMIN .flags = GENL_ADMIN_PERM
#define ATTRIBUTES(name) \
	.policy = name##_attrs, .maxattr = ARRAY_SIZE(name##_attrs) - 1

static const struct genl_ops ops[] = {
	/*
	 * The most frequent come first, since the table is searched in order.
	 */
	{ OP(OPEN), ADMIN, ATTRIBUTES(open) },
	{ OP(CLOSE), ADMIN, ATTRIBUTES(close) },
	{ OP(REGISTER), ADMIN, ATTRIBUTES(register) },
	{ OP(CLAIM), ADMIN },
	{ OP(SET_POLICY), ADMIN, ATTRIBUTES(policy) },
	{ OP(DOWN), ADMIN },
	{ OP(SEAL), ADMIN, ATTRIBUTES(seal) },
	{ OP(GET_STATUS) },
	{ .cmd = RELGATE_CMD_GET_RULES, .dumpit = dump_rules },
};

/* Linux 6.1 uses the command flags for multicast groups too. */
#ifndef GENL_MCAST_CAP_NET_ADMIN
#define GENL_MCAST_CAP_NET_ADMIN GENL_UNS_ADMIN_PERM
#endif

static const struct genl_multicast_group groups[] = {
	[RELGATE_MCGRP_STATE] = { .name = RELGATE_GROUP_STATE },
	[RELGATE_MCGRP_VERDICTS] = { .name = RELGATE_GROUP_VERDICTS,
				     .flags = GENL_MCAST_CAP_NET_ADMIN },
};

/* Without .netnsok, the family exists only in the initial network namespace. */
struct genl_family relgate_family __ro_after_init = {
	.name = RELGATE_FAMILY_NAME,
	.version = RELGATE_FAMILY_VERSION,
	.module = THIS_MODULE,
	.parallel_ops = true,
	.ops = ops,
	.n_ops = ARRAY_SIZE(ops),
	.mcgrps = groups,
	.n_mcgrps = ARRAY_SIZE(groups),
};

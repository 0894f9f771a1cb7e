// SPDX-License-Identifier: Apache-2.0
/* Checks on the module, its policy and the processes that it has registered. */
#include <inttypes.h>
#include <signal.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/sysinfo.h>

#include "lib/base/text.h"
#include "lib/node/ipc.h"

#include "audit.h"

int check_module(const struct system_state *system, struct rg_buf *evidence)
{
	if (!system->gate)
		return rg_set_error(-ENOENT, "the module is not loaded");
	rg_buf_append_str(evidence, "module loaded");
	return 0;
}

int check_state(const struct system_state *system, struct rg_buf *evidence)
{
	const enum relgate_state state = system->status.state;

	if (state != RELGATE_STATE_ENFORCE && state != RELGATE_STATE_SEALED)
		return rg_set_error(-EINVAL,
				    "the state is %s, which blocks nothing",
				    rg_state_get_name(state));
	rg_buf_printf(evidence, "state %s", rg_state_get_name(state));
	return 0;
}

struct comparison {
	const struct rg_policy *policy;
	struct rg_buf
		unexpected_rule; /* the first rule that the policy does not allow */
	size_t count;
};

static void compare_rule(void *user_data, const struct rg_rule *rule)
{
	struct comparison *comparison = user_data;
	const struct rg_policy *policy = comparison->policy;
	const size_t index = comparison->count++;

	/* The kernel keeps the order, so start at the same index. */
	for (size_t i = index; i < index + policy->rule_count; i++)
		if (rg_rule_covers(&policy->rules[i % policy->rule_count],
				   rule))
			return;
	if (comparison->unexpected_rule.len)
		return;
	if (rg_rule_check(rule))
		rg_buf_printf(&comparison->unexpected_rule, "for %s",
			      rule->cgroup);
	else
		rg_rule_append_yaml(&comparison->unexpected_rule, rule);
}

/* The kernel does not verify the digest, so compare its rules as well. */
static int compare_policy(const struct system_state *system,
			  struct comparison *comparison)
{
	const struct rg_policy *policy = comparison->policy;
	const bool is_proxy = system->status.role == RELGATE_ROLE_PROXY;
	int ret;

	if (memcmp(policy->digest, system->status.policy_digest,
		   RG_DIGEST_SIZE))
		return rg_set_error(-ESTALE,
				    "the kernel's digest is not that of %s",
				    system->policy_path);
	if (is_proxy != (policy->role == RG_ROLE_PROXY))
		return rg_set_error(-EINVAL, "the kernel's role is not %s",
				    rg_role_get_name(policy->role));
	ret = rg_gate_dump_rules(system->gate, compare_rule, comparison);
	if (!ret && comparison->unexpected_rule.len)
		return rg_set_error(
			-EINVAL,
			"the kernel has a rule that the policy lacks: %s",
			rg_buf_to_str(&comparison->unexpected_rule));
	return ret;
}

int check_policy(const struct system_state *system, struct rg_buf *evidence)
{
	struct comparison comparison = { 0 };
	struct rg_policy *policy = NULL;
	int ret = rg_policy_load(system->policy_path, &policy);

	comparison.policy = policy;
	ret = ret ?: compare_policy(system, &comparison);
	if (!ret)
		rg_buf_printf(evidence, "%zu rule%s, as in the policy%s",
			      comparison.count,
			      comparison.count == 1 ? "" : "s",
			      policy->debug ? " of this debug node" : "");
	rg_buf_free(&comparison.unexpected_rule);
	rg_policy_free(policy);
	return ret;
}

int check_devices(const struct system_state *system, struct rg_buf *evidence)
{
	const uint64_t count = system->status.counters[RELGATE_COUNTER_DEVICES];

	if (*system->status.bypass)
		return rg_set_error(-EBUSY, "%s, which can bypass the gate",
				    system->status.bypass);
	rg_buf_printf(evidence, "%" PRIu64 " device%s hooked, no bypass", count,
		      count == 1 ? "" : "s");
	return 0;
}

/*
 * A process outside its own cgroup was started by hand, or could use another
 * cgroup's rules.
 */
static int check_registered_process(const char *name, uint32_t pid,
				    struct rg_buf *evidence)
{
	rg_autofree char *expected = rg_asprintf(RG_CGROUP "/%s", name);
	rg_autofree char *actual = read_process_cgroup((pid_t)pid);

	if (!pid || (kill((pid_t)pid, 0) && errno == ESRCH)) {
		rg_buf_printf(evidence, "no %s is registered", name);
		return 0;
	}
	if (strcmp(actual, expected))
		return rg_set_error(
			-EPERM,
			"process %u may take %s's grants, but is not in its cgroup",
			pid, name);
	rg_buf_printf(evidence, "%s is process %u alone", name, pid);
	return 0;
}

int check_callout(const struct system_state *system, struct rg_buf *evidence)
{
	return check_registered_process("callout", system->status.callout_pid,
					evidence);
}

int check_dispatch(const struct system_state *system, struct rg_buf *evidence)
{
	rg_buf_printf(evidence, "role %s; ",
		      system->status.role == RELGATE_ROLE_PROXY ? "proxy" :
								  "worker");
	return check_registered_process("dispatch", system->status.dispatch_pid,
					evidence);
}

int check_swap(const struct system_state *system, struct rg_buf *evidence)
{
	rg_autofree char *limit =
		read_first_line(RG_CGROUP_MOUNT RG_CGROUP "/memory.swap.max");
	struct sysinfo memory;

	if (!sysinfo(&memory) && !memory.totalswap)
		rg_buf_append_str(evidence, "no swap");
	else if (!system->status.monitor_pid)
		rg_buf_append_str(evidence, "no agent to swap out");
	else if (!strcmp(limit, "0"))
		rg_buf_append_str(evidence, "the agent's cgroup may not swap");
	else
		return rg_set_error(
			-EPERM, "the agent and its apps can be swapped out");
	return 0;
}

/*
 * All processes and apps inherit the monitor's RLIMIT_CORE. Only the value 1
 * also stops a dump to a pipe.
 */
int check_cores(const struct system_state *system, struct rg_buf *evidence)
{
	const pid_t monitor = (pid_t)system->status.monitor_pid;
	struct rlimit limit = { 0 };
	const bool failed = monitor &&
			    prlimit(monitor, RLIMIT_CORE, NULL, &limit);

	if (!monitor || (failed && errno == ESRCH))
		rg_buf_append_str(evidence, "no agent to dump core");
	else if (failed)
		return rg_set_system_error(
			"cannot read the agent's limit on cores");
	else if (limit.rlim_cur == 1 && limit.rlim_max == 1)
		rg_buf_append_str(evidence, "no core dumps");
	else
		return rg_set_error(-EPERM,
				    "the agent and its apps can dump core");
	return 0;
}

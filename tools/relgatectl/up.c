// SPDX-License-Identifier: Apache-2.0
/* relgatectl up: applies a policy, and restores the previous one on failure. */
#include <stdio.h>
#include <string.h>

#include "lib/base/text.h"
#include "lib/fs/file.h"
#include "lib/gate/recorder.h"

#include "relgatectl.h"

const char up_help[] =
	"  --observe     block nothing, and record what enforcing would block\n"
	"  --cut-logins  proceed even if a remote login would be cut\n"
	"  --no-agent    only close the gate, as early boot does\n"
	"\n"
	"Open requests end as incomplete. If the new policy fails, the old one stays.\n";

struct node_config {
	struct rg_policy *policy;
	int observe;
	int no_agent;
	int cut_logins;
};

static void free_config(struct node_config *config)
{
	rg_policy_free(config->policy);
}

/*
 * The agent is stopped first, so no request spans two policies. The recorder
 * and the observer start before the gate changes, so they miss no verdict.
 * rg_gate_set_policy() replaces the policy atomically, so the gate never opens
 * in between. The new agent starts last, and reads RG_POLICY_PATH.
 */
static int apply_config(const struct node *node,
			const struct node_config *config)
{
	const struct rg_policy *policy = config->policy;
	int ret = agent_stop();

	ret = ret   ?:
		      rg_file_replace(RG_POLICY_PATH,
				      rg_buf_to_span(&policy->canonical), 0600);
	ret = ret ?: rg_recorder_load();
	ret = ret ?: observer_reset(config->observe);
	ret = ret ?: rg_gate_set_policy(node->gate, policy, config->observe);
	return ret || config->no_agent ? ret : agent_start();
}

/* Returns false if the gate is off or its policy is not RG_POLICY_PATH's. */
static bool load_current_config(const struct node *node,
				struct node_config *previous)
{
	previous->observe = node->status.state == RELGATE_STATE_OBSERVE;
	previous->no_agent = !node->status.monitor_pid;
	return node->status.state != RELGATE_STATE_OFF &&
	       !rg_policy_load(RG_POLICY_PATH, &previous->policy) &&
	       !memcmp(previous->policy->digest, node->status.policy_digest,
		       RG_DIGEST_SIZE);
}

/* Leaves the gate unchanged: a failure must never open a closed gate. */
static void stop_agent_and_report(const struct node *node)
{
	struct rg_gate_status status;

	if (agent_stop() || rg_gate_get_status(node->gate, &status))
		rg_warn("%s", rg_get_error());
	else if (status.state == RELGATE_STATE_ENFORCE)
		rg_warn("the gate is closed and has no agent; \"relgatectl down\" opens it");
	else
		rg_warn("the gate is not enforcing");
}

static int replace_config(const struct node *node,
			  const struct node_config *requested)
{
	RG_CLEANUP(free_config) struct node_config previous = { 0 };
	const bool can_roll_back = load_current_config(node, &previous);

	if (!apply_config(node, requested)) {
		printf("%s %s, policy %s\n",
		       requested->observe ? "observing" : "enforcing",
		       requested->policy->role == RG_ROLE_PROXY ? "as a proxy" :
								  "as a worker",
		       RG_HEX(requested->policy->digest));
		return RG_EXIT_SUCCESS;
	}
	rg_warn("%s", rg_get_error());
	if (can_roll_back && !apply_config(node, &previous)) {
		rg_warn("the old policy stays");
		return RG_EXIT_FAILURE;
	}
	if (can_roll_back)
		rg_warn("with the old policy: %s", rg_get_error());
	stop_agent_and_report(node);
	return RG_EXIT_FAILURE;
}

static int start_node(const struct node_config *requested)
{
	auto_node struct node node;
	int ret = node_acquire(&node) ?: kernel_check();

	if (!ret && !requested->observe && !requested->cut_logins)
		ret = logins_check(&node, requested->policy);
	if (ret || node_load_module(&node))
		return rg_cli_print_error(RG_EXIT_FAILURE);
	return replace_config(&node, requested);
}

int command_up(int argc, char **argv)
{
	RG_CLEANUP(free_config) struct node_config requested = { 0 };
	const struct option flags[] = {
		FLAG("observe", requested.observe),
		FLAG("cut-logins", requested.cut_logins),
		FLAG("no-agent", requested.no_agent),
		{ 0 },
	};

	if (!parse_flags(argc, argv, flags, 1))
		return RG_EXIT_USAGE;
	if (rg_policy_load(argv[optind], &requested.policy))
		return rg_cli_print_error(RG_EXIT_USAGE);
	return start_node(&requested);
}

// SPDX-License-Identifier: Apache-2.0
/*
 * relgatectl seal: freezes the gate and extends a PCR with the policy digest.
 */
#include <fcntl.h>
#include <stdio.h>

#include "lib/base/text.h"

#include "relgatectl.h"

const char seal_help[] =
	"The policy, the module and the BPF programs stay as they are until reboot,\n"
	"and the policy's digest goes into the TPM. It cannot be undone.\n";

static int check_sealable(const struct rg_gate_status *status)
{
	if (status->state != RELGATE_STATE_ENFORCE)
		return rg_set_error(
			-EINVAL,
			"the gate's state is \"%s\": run \"relgatectl up POLICY\" first",
			rg_state_get_name(status->state));
	if (!status->monitor_pid)
		return rg_set_error(
			-ESRCH,
			"the agent is not running, and could not be started afterwards: run \"relgatectl up POLICY\" first");
	return 0;
}

/*
 * Appends one byte per failure. Only a node with a metrics port has the file.
 */
static void count_seal_failure(void)
{
	rg_autoclose int fd =
		open(RG_SEAL_FAILURES_PATH, O_WRONLY | O_APPEND | O_CLOEXEC);

	if (fd >= 0)
		dprintf(fd, "\n");
}

static int seal_node(void)
{
	auto_node struct node node;
	int ret = node_acquire(&node);

	ret = ret ?: check_sealable(&node.status);
	ret = ret ?: rg_gate_seal(node.gate);
	if (ret) {
		count_seal_failure();
		return rg_prefix_error(ret, "cannot seal");
	}
	printf("sealed, policy %s is in PCR %d\n",
	       RG_HEX(node.status.policy_digest), RELGATE_SEAL_PCR);
	return 0;
}

int command_seal(int argc, char **argv)
{
	static const struct option flags[] = { { 0 } };

	if (!parse_flags(argc, argv, flags, 0))
		return RG_EXIT_USAGE;
	return seal_node() ? rg_cli_print_error(RG_EXIT_FAILURE) :
			     RG_EXIT_SUCCESS;
}

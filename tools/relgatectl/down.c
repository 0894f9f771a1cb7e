// SPDX-License-Identifier: Apache-2.0
/* relgatectl down: stops the agent, and removes the gate unless --keep-gate. */
#include "lib/gate/recorder.h"

#include "relgatectl.h"

const char down_help[] =
	"  --keep-gate  stop only the agent: the gate stays closed\n";

/* Each step is idempotent, so this also cleans up after a crash. */
static int remove_gate(struct node *node)
{
	int ret = node->gate ? rg_gate_down(node->gate) : 0;

	ret = ret ?: rg_recorder_unload();
	ret = ret ?: node_unload_module(node);
	return ret ?: node_remove_files();
}

static int stop_node(bool keep_gate)
{
	auto_node struct node node;
	const int ret = node_acquire(&node) ?: agent_stop();

	return ret || keep_gate ? ret : remove_gate(&node);
}

int command_down(int argc, char **argv)
{
	int keep_gate = 0;
	const struct option flags[] = { FLAG("keep-gate", keep_gate), { 0 } };

	if (!parse_flags(argc, argv, flags, 0))
		return RG_EXIT_USAGE;
	return stop_node(keep_gate) ? rg_cli_print_error(RG_EXIT_FAILURE) :
				      RG_EXIT_SUCCESS;
}

// SPDX-License-Identifier: Apache-2.0
/* relgatectl: the operator's command on a node. */
#include <openssl/crypto.h>

#include "lib/base/text.h"

#include "relgatectl.h"

static const struct rg_command commands[] = {
	{ "up", command_up, "[OPTION]... POLICY",
	  "Enforce a policy and start the agent, or swap the policy.",
	  up_help },
	{ "down", command_down, "[--keep-gate]",
	  "Stop the agent, open the gate and unload everything.", down_help },
	{ "status", command_status, "[--json]",
	  "Show the gate's state and counters.", status_help },
	{ "monitor", command_monitor, "[--all] [--json]",
	  "Show verdicts as they happen.", monitor_help },
	{ "seal", command_seal, "",
	  "Freeze the node until reboot, and measure its policy.", seal_help },
	{ "run", command_run, "[--report FILE] -- COMMAND...",
	  "Run one command as one request.", run_help },
	{ "policy", command_policy, "COMMAND ...",
	  "Check, explain or draft a policy.", NULL },
};

bool parse_flags(int argc, char **argv, const struct option *flags,
		 int operand_count)
{
	int option;

	do
		option = getopt_long(argc, argv, "", flags, NULL);
	while (!option);
	if (option != -1)
		rg_cli_print_usage(NULL);
	else if (argc - optind > operand_count)
		rg_cli_print_usage("unexpected argument \"%s\"",
				   argv[optind + operand_count]);
	else if (argc - optind < operand_count)
		rg_cli_print_usage("an argument is missing");
	else
		return true;
	return false;
}

char *escape_text(const char *text)
{
	rg_autobuf struct rg_buf escaped = { 0 };

	rg_buf_append_escaped(&escaped, rg_span_from_str(text));
	return rg_strdup(rg_buf_to_str(&escaped));
}

int main(int argc, char **argv)
{
	/*
	 * "up" gives the kernel the policy digest that "seal" later measures.
	 * An unmeasured configuration file must not affect that digest.
	 */
	OPENSSL_init_crypto(OPENSSL_INIT_NO_LOAD_CONFIG, NULL);
	return rg_cli_dispatch(commands, ARRAY_SIZE(commands), argc, argv);
}

// SPDX-License-Identifier: Apache-2.0
/* relgate inspect: checks one piece of evidence at a time. */
#include <stdio.h>

#include "commands.h"
#include "inspect.h"

int inspect_print_failure(int err, bool json)
{
	if (err != -EACCES && err != -ENOKEY)
		return rg_cli_print_error(RG_EXIT_USAGE);
	if (json)
		rg_cli_print_json(json_pack("{sb ss}", "valid", false, "reason",
					    rg_get_error()));
	return rg_cli_print_error(RG_EXIT_FAILURE);
}

static int run_inspect(int argc, char **argv)
{
	const struct rg_command commands[] = {
		inspect_eventlog_command,
		inspect_quote_command,
		inspect_proof_command,
		inspect_bundle_command,
	};

	return rg_cli_dispatch(commands, ARRAY_SIZE(commands), argc, argv);
}

const struct rg_command inspect_command = {
	.name = "inspect",
	.run = run_inspect,
	.arguments = "COMMAND ...",
	.summary = "Check a boot log, a quote, a log proof or a bundle.",
};

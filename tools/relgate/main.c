// SPDX-License-Identifier: Apache-2.0
/* relgate: sends attested requests, and shows and verifies their reports. */
#include "commands.h"

int main(int argc, char **argv)
{
	const struct rg_command commands[] = {
		request_command, serve_command, report_command,
		inspect_command, node_command,	gateway_command,
	};

	return rg_cli_dispatch(commands, ARRAY_SIZE(commands), argc, argv);
}

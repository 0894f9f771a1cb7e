/* SPDX-License-Identifier: Apache-2.0 */
/* The subcommands of relgate inspect. */
#ifndef RELGATE_INSPECT_H
#define RELGATE_INSPECT_H

#include "lib/cli/cli.h"

extern const struct rg_command inspect_eventlog_command, inspect_quote_command,
	inspect_proof_command, inspect_bundle_command;

/**
 * inspect_print_failure() - print rg_get_error() and choose the exit status
 * @err: the negative errno of a check
 * @json: for invalid evidence, also print a JSON result on standard output
 *
 * Return: RG_EXIT_FAILURE for invalid evidence (-EACCES or -ENOKEY), otherwise
 * RG_EXIT_USAGE, for unreadable input.
 */
int inspect_print_failure(int err, bool json);

#endif

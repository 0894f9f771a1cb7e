/* SPDX-License-Identifier: Apache-2.0 */
/* The device's commands, and the files that they share. */
#ifndef RELGATE_COMMANDS_H
#define RELGATE_COMMANDS_H

#include "lib/cli/cli.h"
#include "lib/policy/trust.h"

/* Each is defined, with its help, in the file of its name. */
extern const struct rg_command request_command;
extern const struct rg_command serve_command;
extern const struct rg_command inspect_command;
extern const struct rg_command node_command;
extern const struct rg_command gateway_command;
extern const struct rg_command report_command;
extern const struct rg_command report_list_command;

/* The subdirectory of "serve"'s reports that pruning never deletes from. */
#define EVIDENCE_DIRECTORY "evidence"

/**
 * device_load_trust() - load the user's trust file
 * @path: the value of --trust; or NULL for $RELGATE_TRUST, or else
 *	relgate/trust.yaml in the XDG configuration directory
 * @trust: receives the result, for rg_trust_free()
 *
 * Return: 0, -ENOENT if there is no file, or another error of rg_trust_load().
 */
int device_load_trust(const char *path, struct rg_trust **trust);

/**
 * device_get_state_path() - get a path in relgate's XDG state directory
 * @name: the last component
 *
 * Return: a string that the caller frees, or NULL with rg_get_error() set.
 */
char *device_get_state_path(const char *name);

#endif

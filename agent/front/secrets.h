/* SPDX-License-Identifier: Apache-2.0 */
/* Tracks which of the tools' secrets the node has, and their commitments. */
#ifndef AGENT_FRONT_SECRETS_H
#define AGENT_FRONT_SECRETS_H

#include "lib/protocol/admin_command.h"

struct secret_state {
	const char *name;
	bool is_required; /* an app may call a tool that uses it */
	bool is_stored; /* callout read it from a file */
	bool is_in_bundle; /* the newest bundle has a commitment to it */
	uint64_t push_time; /* of the last admin command, or 0 */
	uint8_t commitment[RG_DIGEST_SIZE];
};

/**
 * secrets_init() - list the policy's secrets, and connect to callout
 */
void secrets_init(void);

/**
 * secrets_find() - look up a secret
 * @name: the name in a tool's credential
 *
 * Return: the secret's state, or NULL if no tool uses @name.
 */
struct secret_state *secrets_find(struct rg_span name);

/**
 * secrets_install() - send a secret to callout, and its commitment to keys
 * @secret: the secret's state, with push_time set
 * @command: the operator's verified command, which the caller wipes
 */
void secrets_install(struct secret_state *secret,
		     const struct rg_admin_command *command);

/**
 * secrets_update_bundle() - mark the secrets that the newest bundle commits to
 * @commitments: the bundle's &rg_claims.secrets
 */
void secrets_update_bundle(struct rg_span commitments);

/**
 * secrets_check_ready() - check that every app's tools can be called
 *
 * Return: 0, or -ENOKEY with a missing secret's name in rg_get_error().
 */
int secrets_check_ready(void);

#endif

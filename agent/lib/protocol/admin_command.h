/* SPDX-License-Identifier: Apache-2.0 */
/*
 * Admin commands, which an operator signs for one sealed node. No command can
 * weaken a security guarantee.
 */
#ifndef RELGATE_PROTOCOL_ADMIN_COMMAND_H
#define RELGATE_PROTOCOL_ADMIN_COMMAND_H

#include "lib/policy/policy.h"
#include "lib/tlog/note.h"

/* The service that receives admin commands. No app can have this name. */
#define RG_SERVICE_OPERATOR ".operator"
#define RG_SECRET_MAX ((size_t)32 * 1024)
#define RG_SALT_SIZE RG_DIGEST_SIZE
#define RG_ADMIN_COMMAND_MAX (2 * RG_SECRET_MAX)

enum rg_admin_command_kind {
	RG_ADMIN_COMMAND_DRAIN,
	RG_ADMIN_COMMAND_RESUME,
	RG_ADMIN_COMMAND_SECRET,
	RG_ADMIN_COMMAND_KINDS,
};

struct rg_admin_command {
	enum rg_admin_command_kind kind;
	uint8_t key_id[RG_DIGEST_SIZE]; /* of the receiver's request key */
	uint64_t time; /* Unix microseconds; sequences the commands */
	struct rg_span name; /* of a secret */
	struct rg_buf value;
	uint8_t salt[RG_SALT_SIZE]; /* as secret as the value */
};

/**
 * rg_admin_command_sign() - append a command as a signed note
 * @out: the destination, which then contains any secret
 * @command: the command
 * @key: the operator's private key
 */
void rg_admin_command_sign(struct rg_buf *out,
			   const struct rg_admin_command *command,
			   const struct rg_note_key *key);

/**
 * rg_admin_command_open() - verify and parse a signed command
 * @command: receives the result; call rg_admin_command_wipe() even after an
 *	error. Its name points into @signed_note.
 * @signed_note: from rg_admin_command_sign()
 * @policy: lists the operators' keys and the tools' secrets
 *
 * Return: 0; -EACCES if no operator signed; -EBADMSG if malformed; -ENOENT if
 * no tool uses the secret; or -EINVAL for an invalid secret value.
 */
int rg_admin_command_open(struct rg_admin_command *command,
			  struct rg_span signed_note,
			  const struct rg_policy *policy);

/**
 * rg_admin_command_derive_salt() - set a secret's salt, equal on every node
 * @command: supplies the secret's name and value, and receives the salt
 * @seed: random bytes that only operators hold
 */
void rg_admin_command_derive_salt(struct rg_admin_command *command,
				  const uint8_t seed[RG_SALT_SIZE]);

/**
 * rg_admin_command_compute_commitment() - compute a secret's public digest
 * @commitment: receives the digest of the salt, the name and the value
 * @command: of kind RG_ADMIN_COMMAND_SECRET
 */
void rg_admin_command_compute_commitment(
	uint8_t commitment[RG_DIGEST_SIZE],
	const struct rg_admin_command *command);

/**
 * rg_admin_command_wipe() - free a command's value, and wipe its salt
 * @command: the command
 */
void rg_admin_command_wipe(struct rg_admin_command *command);

/**
 * rg_secret_clean() - strip a secret's outer whitespace and byte order marks
 * @text: modified in place
 *
 * Return: 0, or -EINVAL if the rest is empty or has a control character.
 */
int rg_secret_clean(struct rg_buf *text);

/**
 * rg_policy_has_credential() - test whether a tool's credential uses a secret
 * @policy: the policy
 * @secret: the secret's name
 *
 * Return: true if any tool of @policy names @secret.
 */
bool rg_policy_has_credential(const struct rg_policy *policy,
			      struct rg_span secret);

#endif

/* SPDX-License-Identifier: Apache-2.0 */
/* Checks that the log proofs in the newest bundle would satisfy a verifier. */
#ifndef AGENT_FRONT_LOG_STATUS_H
#define AGENT_FRONT_LOG_STATUS_H

#include "lib/attest/claims.h"

/**
 * log_status_update() - read the proofs of a new bundle
 * @claims: the bundle's claims
 */
void log_status_update(const struct rg_claims *claims);

/**
 * log_status_get_expiry() - get the expiry of one of the node's log entries
 * @kind: identity, firmware or software
 *
 * Return: POSIX seconds, or 0 if the bundle has no proof of the entry.
 */
uint64_t log_status_get_expiry(enum rg_tlog_entry_kind kind);

/**
 * log_status_check() - check that the bundle's proofs are complete and current
 * @now: POSIX seconds
 *
 * Return: 0, -ENOENT for a missing proof, or -EKEYEXPIRED. rg_get_error() names
 * the entry and the fix.
 */
int log_status_check(uint64_t now);

#endif

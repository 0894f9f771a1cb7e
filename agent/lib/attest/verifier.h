/* SPDX-License-Identifier: Apache-2.0 */
/* A verifier: trust anchors, and a cache of results obtained under them. */
#ifndef RELGATE_ATTEST_VERIFIER_H
#define RELGATE_ATTEST_VERIFIER_H

#include "lib/policy/trust.h"
#include "lib/tlog/checkpoint.h"

/*
 * The bundles of one fleet share checkpoints, vendor certificates and policies,
 * so a verifier caches them. A cache hit skips signature checks, which is sound
 * only under the trust anchors that the cache was filled under. A verifier's
 * trust anchors are therefore fixed at creation, and its cache is never shared.
 * A verifier is not thread-safe.
 */
struct rg_verifier;

#define rg_auto_verifier RG_CLEANUP(rg_verifier_freep)

/**
 * rg_verifier_new() - create a verifier with an empty cache
 * @trust: borrowed; must outlive the verifier and stay unchanged. May be NULL.
 *
 * Return: a verifier for rg_verifier_free(), or NULL if @trust is NULL.
 */
struct rg_verifier *rg_verifier_new(const struct rg_trust *trust);

/**
 * rg_verifier_free() - free a verifier and its cache, but not its trust anchors
 * @verifier: may be NULL
 */
void rg_verifier_free(struct rg_verifier *verifier);

/**
 * rg_verifier_freep() - the cleanup function of rg_auto_verifier
 * @verifier: the address of a pointer for rg_verifier_free()
 */
void rg_verifier_freep(struct rg_verifier **verifier);

/**
 * rg_verifier_get_trust() - get a verifier's trust anchors
 * @verifier: may be NULL
 *
 * Return: the argument of rg_verifier_new().
 */
const struct rg_trust *
rg_verifier_get_trust(const struct rg_verifier *verifier);

/**
 * rg_verifier_check_checkpoint() - rg_checkpoint_verify() with caching
 * @verifier: supplies the log key, the witnesses and the quorum
 * @checkpoint: a parsed checkpoint
 * @expiry: receives the POSIX time at which the quorum of cosignatures expires
 *
 * Return: as rg_checkpoint_verify(). Only a success is cached.
 */
int rg_verifier_check_checkpoint(struct rg_verifier *verifier,
				 const struct rg_checkpoint *checkpoint,
				 uint64_t *expiry);

#endif

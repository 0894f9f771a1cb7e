/* SPDX-License-Identifier: Apache-2.0 */
/*
 * A verifier's cache of the data that many nodes' bundles share. It holds the
 * 16 most recently added items of each kind, keyed by the SHA-256 of their
 * bytes. Only add an item after it passed verification.
 */
#ifndef RELGATE_ATTEST_VERIFY_CACHE_H
#define RELGATE_ATTEST_VERIFY_CACHE_H

#include "lib/policy/policy.h"

/* In every function, a NULL cache stores nothing and always misses. */
struct rg_verify_cache;

/**
 * rg_verify_cache_new() - create an empty cache
 *
 * Return: a cache for rg_verify_cache_free().
 */
struct rg_verify_cache *rg_verify_cache_new(void);

/**
 * rg_verify_cache_free() - free a cache and drop its references
 * @cache: the cache
 */
void rg_verify_cache_free(struct rg_verify_cache *cache);

/**
 * rg_verify_cache_put_checkpoint() - record a verified checkpoint
 * @cache: the cache
 * @note: the complete signed note, with its signature lines
 * @expiry: from rg_checkpoint_verify()
 */
void rg_verify_cache_put_checkpoint(struct rg_verify_cache *cache,
				    struct rg_span note, uint64_t expiry);

/**
 * rg_verify_cache_get_checkpoint() - look up a verified checkpoint
 * @cache: the cache
 * @note: must match byte for byte
 * @expiry: receives the recorded expiry on a hit
 *
 * Return: true on a hit.
 */
bool rg_verify_cache_get_checkpoint(const struct rg_verify_cache *cache,
				    struct rg_span note, uint64_t *expiry);

/**
 * rg_verify_cache_put_certificate() - store a vendor's intermediate certificate
 * @cache: the cache
 * @der: the encoding
 * @certificate: the parsed form, of which the cache takes a new reference
 *
 * A hit saves only the parsing: every chain is still verified.
 */
void rg_verify_cache_put_certificate(struct rg_verify_cache *cache,
				     struct rg_span der, X509 *certificate);

/**
 * rg_verify_cache_get_certificate() - look up a parsed certificate
 * @cache: the cache
 * @der: the encoding
 *
 * Return: a new reference, or NULL.
 */
X509 *rg_verify_cache_get_certificate(const struct rg_verify_cache *cache,
				      struct rg_span der);

/**
 * rg_verify_cache_put_policy() - store a policy, which a release's nodes share
 * @cache: the cache
 * @policy: the policy, of which the cache takes a new reference
 */
void rg_verify_cache_put_policy(struct rg_verify_cache *cache,
				struct rg_policy *policy);

/**
 * rg_verify_cache_get_policy() - look up a parsed policy
 * @cache: the cache
 * @canonical: the policy's canonical form
 *
 * Return: a new reference for rg_policy_free(), or NULL.
 */
struct rg_policy *
rg_verify_cache_get_policy(const struct rg_verify_cache *cache,
			   struct rg_span canonical);

#endif

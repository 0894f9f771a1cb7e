// SPDX-License-Identifier: Apache-2.0
/* The verifier's cache: one fixed-size FIFO ring for each kind of item. */
#include <stdlib.h>
#include <string.h>

#include <openssl/x509.h>

#include "verify_cache.h"

#define SLOTS 16

/* The keys of one ring. The values are in a parallel array. */
struct ring {
	uint8_t digests[SLOTS][RG_DIGEST_SIZE];
	size_t insert_count;
};

struct rg_verify_cache {
	struct ring checkpoints;
	uint64_t expiry[SLOTS];
	struct ring certificates;
	X509 *certificate[SLOTS];
	struct ring policies;
	struct rg_policy *policy[SLOTS];
};

/* The slot of @bytes, or -1. */
static int find_slot(const struct ring *ring, struct rg_span bytes)
{
	uint8_t digest[RG_DIGEST_SIZE];

	rg_sha256(digest, bytes);
	for (size_t i = 0; i < SLOTS && i < ring->insert_count; i++)
		if (!memcmp(ring->digests[i], digest, sizeof(digest)))
			return (int)i;
	return -1;
}

/* Stores the key of @bytes in the oldest slot, and returns that slot. */
static size_t allocate_slot(struct ring *ring, struct rg_span bytes)
{
	const size_t slot = ring->insert_count++ % SLOTS;

	rg_sha256(ring->digests[slot], bytes);
	return slot;
}

struct rg_verify_cache *rg_verify_cache_new(void)
{
	return rg_zalloc(sizeof(struct rg_verify_cache));
}

void rg_verify_cache_free(struct rg_verify_cache *cache)
{
	for (size_t i = 0; cache && i < SLOTS; i++) {
		X509_free(cache->certificate[i]);
		rg_policy_free(cache->policy[i]);
	}
	free(cache);
}

void rg_verify_cache_put_checkpoint(struct rg_verify_cache *cache,
				    struct rg_span note, uint64_t expiry)
{
	if (cache)
		cache->expiry[allocate_slot(&cache->checkpoints, note)] =
			expiry;
}

bool rg_verify_cache_get_checkpoint(const struct rg_verify_cache *cache,
				    struct rg_span note, uint64_t *expiry)
{
	const int slot = cache ? find_slot(&cache->checkpoints, note) : -1;

	if (slot >= 0)
		*expiry = cache->expiry[slot];
	return slot >= 0;
}

void rg_verify_cache_put_certificate(struct rg_verify_cache *cache,
				     struct rg_span der, X509 *certificate)
{
	size_t slot;

	if (!cache || find_slot(&cache->certificates, der) >= 0 ||
	    !X509_up_ref(certificate))
		return;
	slot = allocate_slot(&cache->certificates, der);
	X509_free(cache->certificate[slot]);
	cache->certificate[slot] = certificate;
}

X509 *rg_verify_cache_get_certificate(const struct rg_verify_cache *cache,
				      struct rg_span der)
{
	const int slot = cache ? find_slot(&cache->certificates, der) : -1;

	return slot >= 0 && X509_up_ref(cache->certificate[slot]) ?
		       cache->certificate[slot] :
		       NULL;
}

void rg_verify_cache_put_policy(struct rg_verify_cache *cache,
				struct rg_policy *policy)
{
	const struct rg_span canonical = rg_buf_to_span(&policy->canonical);
	size_t slot;

	if (!cache || find_slot(&cache->policies, canonical) >= 0)
		return;
	slot = allocate_slot(&cache->policies, canonical);
	rg_policy_free(cache->policy[slot]);
	cache->policy[slot] = rg_policy_ref(policy);
}

struct rg_policy *
rg_verify_cache_get_policy(const struct rg_verify_cache *cache,
			   struct rg_span canonical)
{
	const int slot = cache ? find_slot(&cache->policies, canonical) : -1;

	return slot >= 0 ? rg_policy_ref(cache->policy[slot]) : NULL;
}

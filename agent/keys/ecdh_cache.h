/* SPDX-License-Identifier: Apache-2.0 */
/*
 * A worker's cache of ECDH shared secrets. A proxy reuses one encapsulation for
 * RG_SESSION_SECONDS, so the cache avoids a TPM command for each request.
 */
#ifndef AGENT_KEYS_ECDH_CACHE_H
#define AGENT_KEYS_ECDH_CACHE_H

#include "lib/protocol/channel.h"

/**
 * ecdh_cache_get() - look up a shared secret by key ID and encapsulation
 * @wrap: the wrap
 * @shared_secret: receives the secret, which the caller wipes
 *
 * Return: true on a cache hit.
 */
bool ecdh_cache_get(const struct rg_wrap *wrap,
		    uint8_t shared_secret[RG_DIGEST_SIZE]);

/**
 * ecdh_cache_put() - cache a shared secret, on a worker whose cache is not full
 * @wrap: a wrap that @shared_secret has opened
 * @shared_secret: the secret, which is copied, and wiped when the entry expires
 */
void ecdh_cache_put(const struct rg_wrap *wrap,
		    const uint8_t shared_secret[RG_DIGEST_SIZE]);

#endif

/* SPDX-License-Identifier: Apache-2.0 */
/* The layout of a verifier, which only this library may depend on. */
#ifndef RELGATE_ATTEST_PRIVATE_H
#define RELGATE_ATTEST_PRIVATE_H

#include "verifier.h"
#include "verify_cache.h"

struct rg_verifier {
	const struct rg_trust *trust;
	struct rg_verify_cache *cache; /* valid only under @trust */
};

#endif

// SPDX-License-Identifier: Apache-2.0
/* Creates verifiers, and checks checkpoints through their cache. */
#include <stdlib.h>

#include "private.h"

struct rg_verifier *rg_verifier_new(const struct rg_trust *trust)
{
	struct rg_verifier *verifier;

	if (!trust)
		return NULL;
	verifier = rg_zalloc(sizeof(*verifier));
	verifier->trust = trust;
	verifier->cache = rg_verify_cache_new();
	return verifier;
}

void rg_verifier_free(struct rg_verifier *verifier)
{
	if (verifier)
		rg_verify_cache_free(verifier->cache);
	free(verifier);
}

void rg_verifier_freep(struct rg_verifier **verifier)
{
	rg_verifier_free(*verifier);
}

const struct rg_trust *rg_verifier_get_trust(const struct rg_verifier *verifier)
{
	return verifier ? verifier->trust : NULL;
}

int rg_verifier_check_checkpoint(struct rg_verifier *verifier,
				 const struct rg_checkpoint *checkpoint,
				 uint64_t *expiry)
{
	int err;

	if (rg_verify_cache_get_checkpoint(verifier->cache,
					   checkpoint->signed_note, expiry))
		return 0;
	err = rg_checkpoint_verify(checkpoint, &verifier->trust->log, expiry);
	if (!err)
		rg_verify_cache_put_checkpoint(
			verifier->cache, checkpoint->signed_note, *expiry);
	return err;
}

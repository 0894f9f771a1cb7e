/* SPDX-License-Identifier: Apache-2.0 */
/* The public data of the node's request keys, and its newest bundle. */
#ifndef AGENT_FRONT_KEYRING_H
#define AGENT_FRONT_KEYRING_H

#include "lib/base/cbor.h"
#include "lib/protocol/channel.h"

struct request_key {
	uint8_t id[RG_DIGEST_SIZE];
	uint8_t bundle_digest
		[RG_DIGEST_SIZE]; /* of the bundle that has the key */
	struct rg_revision revision; /* of the log, in that bundle's proofs */
	uint64_t expiry; /* POSIX seconds */
};

/**
 * keyring_add_bundle() - handle RG_MSG_BUNDLE, and drop the expired keys
 * @in: the message's fields
 *
 * Return: 0, -EBADMSG for malformed fields, or -EPROTO for a malformed bundle.
 */
int keyring_add_bundle(struct rg_cbor_reader *in);

/**
 * keyring_get_bundle() - get the newest bundle
 *
 * Return: the bundle, valid until the next keyring_add_bundle(); empty if there
 * is none.
 */
struct rg_span keyring_get_bundle(void);

/**
 * keyring_find_key() - look up a request key that has not expired
 * @id: the key ID from a wrap
 *
 * Return: the key, valid until the next keyring_add_bundle(); or NULL.
 */
const struct request_key *keyring_find_key(const uint8_t id[RG_DIGEST_SIZE]);

#endif

// SPDX-License-Identifier: Apache-2.0
/* The public data of the node's request keys, and its newest bundle. */
#include <string.h>
#include <time.h>

#include "keyring.h"
#include "log_status.h"
#include "members.h"
#include "secrets.h"

static struct request_key *keys;
static size_t key_count;
static struct rg_buf newest_bundle;

static bool is_expired(const struct request_key *key)
{
	return key->expiry <= (uint64_t)time(NULL);
}

struct rg_span keyring_get_bundle(void)
{
	return rg_buf_to_span(&newest_bundle);
}

const struct request_key *keyring_find_key(const uint8_t id[RG_DIGEST_SIZE])
{
	for (size_t i = 0; i < key_count; i++)
		if (!is_expired(&keys[i]) &&
		    !memcmp(keys[i].id, id, RG_DIGEST_SIZE))
			return &keys[i];
	return NULL;
}

static void add_key(const struct request_key *key)
{
	size_t valid_count = 0;

	for (size_t i = 0; i < key_count; i++)
		if (!is_expired(&keys[i]))
			keys[valid_count++] = keys[i];
	key_count = valid_count + 1;
	keys = rg_realloc_array(keys, key_count, sizeof(*keys));
	keys[valid_count] = *key;
}

int keyring_add_bundle(struct rg_cbor_reader *in)
{
	struct rg_tpm_evidence evidence;
	struct request_key key;
	struct rg_claims claims;
	struct rg_span bundle;

	rg_cbor_get_fixed(in, key.id, sizeof(key.id));
	key.expiry = rg_cbor_get_uint(in, UINT64_MAX);
	key.revision.size = rg_cbor_get_uint(in, UINT64_MAX);
	rg_cbor_get_fixed(in, key.revision.root, sizeof(key.revision.root));
	bundle = rg_cbor_get_bytes(in);
	if (rg_cbor_get_end(in))
		return in->error;
	if (rg_bundle_decode(bundle, &claims, &evidence))
		return -EPROTO;
	log_status_update(&claims);
	secrets_update_bundle(claims.secrets);
	rg_sha256(key.bundle_digest, bundle);
	newest_bundle.len = 0;
	rg_buf_append(&newest_bundle, bundle);
	members_send_own_bundle(bundle);
	add_key(&key);
	return 0;
}

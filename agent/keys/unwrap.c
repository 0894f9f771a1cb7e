// SPDX-License-Identifier: Apache-2.0
/* Opens or declines each wrap once, and signs at most one summary for each. */
#include <search.h>
#include <stdlib.h>
#include <string.h>

#include "lib/protocol/rel.h"

#include "ecdh_cache.h"
#include "unwrap.h"

/*
 * The limit over all replay caches. No TPM opens this many wraps in a key's
 * lifetime, but anyone can have wraps declined. Keys are then renewed and freed
 * early, so that a flood cannot make the node refuse every request.
 */
#define MAX_REPLAY_ENTRIES ((size_t)4 * 1024 * 1024)
#define REPLAY_ENTRIES_BEFORE_RENEWAL (MAX_REPLAY_ENTRIES / 4)

/* An opened wrap whose summary is not signed yet. It may outlive its key. */
struct pending_summary {
	uint8_t request[RG_DIGEST_SIZE];
	uint8_t bundle_digest[RG_DIGEST_SIZE];
};

static void *pending_summaries; /* a tsearch() tree */
static size_t replay_entry_count; /* over all keys */

/* Every item of every tree starts with a digest. */
static int compare_digests(const void *left, const void *right)
{
	return memcmp(left, right, RG_DIGEST_SIZE);
}

static void insert_copy(void **tree, const void *item, size_t size)
{
	if (!tsearch(memcpy(rg_zalloc(size), item, size), tree,
		     compare_digests))
		rg_die("out of memory");
}

void unwrap_free_replay_cache(struct request_key *key)
{
	tdestroy(key->replay_cache, free);
	replay_entry_count -= key->replay_cache_count;
}

/*
 * Decodes a wrap that has been neither opened nor declined, and returns its
 * key. Otherwise returns NULL and sets @ret. A replay must yield -EALREADY:
 * only that stops the gateway from sending the request to another candidate.
 */
static struct request_key *find_key_for_new_wrap(struct rg_span encoded,
						 struct rg_wrap *wrap, int *ret)
{
	struct request_key *key;

	*ret = rg_wrap_decode(wrap, encoded);
	if (*ret)
		return NULL;
	while (replay_entry_count >= MAX_REPLAY_ENTRIES)
		request_key_free_oldest();
	key = request_key_find(wrap->key_id);
	/*
	 * By commitment, so that a modified copy cannot have a second outcome.
	 */
	if (key &&
	    !tfind(wrap->commitment, &key->replay_cache, compare_digests))
		return key;
	*ret = key ? rg_set_error(-EALREADY, "the request is a replay") :
		     rg_set_error(
			     -EKEYEXPIRED,
			     "the request key has expired; fetch the bundle again");
	return NULL;
}

static void add_to_replay_cache(struct request_key *key,
				const struct rg_wrap *wrap)
{
	insert_copy(&key->replay_cache, wrap->commitment,
		    sizeof(wrap->commitment));
	replay_entry_count++;
	if (++key->replay_cache_count == REPLAY_ENTRIES_BEFORE_RENEWAL)
		request_key_schedule_renewal();
}

static int decline_wrap(struct rg_span encoded, struct rg_buf *reply)
{
	rg_autobuf struct rg_buf encoded_summary = { 0 },
				 signed_summary = { 0 };
	struct rg_summary summary = { .declined = true };
	struct rg_wrap wrap;
	int ret;
	struct request_key *key = find_key_for_new_wrap(encoded, &wrap, &ret);

	if (!key)
		return ret;
	add_to_replay_cache(key, &wrap);
	rg_sha256(summary.request, encoded);
	rg_chain_get_digest(summary.chain, &(struct rg_chain){ 0 });
	memcpy(summary.bundle_digest, key->bundle_digest, RG_DIGEST_SIZE);
	memcpy(summary.policy_digest, current_process.policy->digest,
	       RG_DIGEST_SIZE);
	rg_summary_encode(&encoded_summary, &summary);
	rg_summary_sign(&signed_summary, signing_key,
			rg_buf_to_span(&encoded_summary));
	rg_nack_encode(reply, encoded, rg_buf_to_span(&signed_summary));
	return 0;
}

static int open_wrap(struct rg_span encoded, struct rg_request_secrets *secrets)
{
	uint8_t shared_secret[RG_DIGEST_SIZE];
	struct rg_wrap wrap;
	int ret;
	struct request_key *key = find_key_for_new_wrap(encoded, &wrap, &ret);
	struct pending_summary pending;
	bool is_cached;

	if (!key)
		return ret;
	is_cached = ecdh_cache_get(&wrap, shared_secret);
	ret = is_cached ? 0 :
			  rg_tpm_key_compute_ecdh(&tpm, &key->tpm_key, wrap.enc,
						  shared_secret);
	/* The TPM failed. Restarting this process initializes it again. */
	if (ret == -EIO)
		rg_die("%s", rg_get_error());
	if (!ret)
		ret = rg_wrap_open(&wrap, key->tpm_key.point, shared_secret,
				   secrets);
	if (!ret && !is_cached)
		ecdh_cache_put(&wrap, shared_secret);
	explicit_bzero(shared_secret, sizeof(shared_secret));
	if (ret)
		return ret;
	memcpy(pending.bundle_digest, key->bundle_digest, RG_DIGEST_SIZE);
	memcpy(pending.request, secrets->request, RG_DIGEST_SIZE);
	add_to_replay_cache(key, &wrap);
	insert_copy(&pending_summaries, &pending, sizeof(pending));
	return 0;
}

static int unwrap_secrets(struct rg_span encoded, struct rg_buf *reply)
{
	struct rg_request_secrets secrets;
	const int ret = open_wrap(encoded, &secrets);

	if (!ret)
		rg_buf_append(reply, RG_SPAN(&secrets, sizeof(secrets)));
	explicit_bzero(&secrets, sizeof(secrets));
	return ret;
}

/* The caller frees the result. NULL if no summary is pending for @request. */
static struct pending_summary *
pop_pending_summary(const uint8_t request[RG_DIGEST_SIZE])
{
	struct pending_summary **node =
		tfind(request, &pending_summaries, compare_digests);
	struct pending_summary *pending = node ? *node : NULL;

	tdelete(request, &pending_summaries, compare_digests);
	return pending;
}

static int sign_summary(struct rg_span encoded, struct rg_buf *reply)
{
	rg_autofree struct pending_summary *pending = NULL;
	struct rg_summary summary;
	const int ret = rg_summary_decode(&summary, encoded);

	if (ret)
		return ret;
	pending = pop_pending_summary(summary.request);
	if (!pending)
		return rg_set_error(-EALREADY,
				    "no summary is pending for the request");
	if (summary.declined)
		return rg_set_error(-EACCES,
				    "an opened wrap cannot be declined");
	if (memcmp(summary.bundle_digest, pending->bundle_digest,
		   RG_DIGEST_SIZE) != 0 ||
	    memcmp(summary.policy_digest, current_process.policy->digest,
		   RG_DIGEST_SIZE) != 0)
		return rg_set_error(
			-EACCES, "the summary names another bundle or policy");
	rg_summary_sign(reply, signing_key, encoded);
	return 0;
}

/* Runs @handler, and sends its reply as @type, or its error as a refusal. */
static int handle_call(int (*handler)(struct rg_span, struct rg_buf *),
		       enum rg_ipc_message_type type, struct rg_cbor_reader *in)
{
	const uint64_t tag = rg_cbor_get_uint(in, UINT64_MAX);
	const struct rg_span argument = rg_cbor_get_bytes(in);
	rg_autobuf struct rg_buf reply = { 0 };
	rg_autobuf struct rg_buf fields = { 0 };
	int ret;

	if (rg_cbor_get_end(in))
		return in->error;
	rg_cbor_put_uint(&fields, tag);
	ret = handler(argument, &reply);
	if (ret) {
		type = RG_MSG_KEYS_REFUSED;
		rg_cbor_put_uint(&fields, -ret);
		rg_cbor_put_str(&fields, rg_get_error());
	} else {
		rg_cbor_put_bytes(&fields, rg_buf_to_span(&reply));
	}
	rg_ipc_send(front_ipc, type, rg_buf_to_span(&fields), NULL, 0);
	return 0;
}

static int handle_forget(struct rg_cbor_reader *in)
{
	uint8_t request[RG_DIGEST_SIZE];

	rg_cbor_get_fixed(in, request, sizeof(request));
	free(pop_pending_summary(request));
	return rg_cbor_get_end(in);
}

int unwrap_handle_message(struct rg_ipc_message *message)
{
	switch (message->type) {
	case RG_MSG_UNWRAP:
		return handle_call(unwrap_secrets, RG_MSG_UNWRAPPED,
				   &message->fields);
	case RG_MSG_SIGN:
		return handle_call(sign_summary, RG_MSG_SIGNED,
				   &message->fields);
	case RG_MSG_DECLINE:
		return handle_call(decline_wrap, RG_MSG_DECLINED,
				   &message->fields);
	case RG_MSG_FORGET:
		return handle_forget(&message->fields);
	case RG_MSG_SECRET_COMMITMENTS:
		return request_key_set_commitments(&message->fields);
	default:
		return -EPROTO;
	}
}

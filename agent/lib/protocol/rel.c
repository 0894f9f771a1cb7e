// SPDX-License-Identifier: Apache-2.0
/* The REL's hash chain and its signed summary: writing and checking. */
#include <inttypes.h>
#include <string.h>

#include <openssl/evp.h>

#include "lib/base/text.h"
#include "lib/crypto/cose.h"
#include "rel.h"

#define SUMMARY_VERSION 1
#define SIGNING_CONTEXT rg_span_from_str("relgate rel")

void rg_summary_encode(struct rg_buf *out, const struct rg_summary *summary)
{
	rg_cbor_put_array(out, 11);
	rg_cbor_put_uint(out, SUMMARY_VERSION);
	rg_cbor_put_bool(out, summary->declined);
	rg_cbor_put_bytes(out, RG_SPAN_OF(summary->request));
	rg_cbor_put_bytes(out, RG_SPAN_OF(summary->bundle_digest));
	rg_cbor_put_bytes(out, RG_SPAN_OF(summary->policy_digest));
	rg_cbor_put_bytes(out, RG_SPAN_OF(summary->chain));
	rg_cbor_put_uint(out, summary->entries);
	rg_cbor_put_uint(out, summary->grants);
	rg_cbor_put_uint(out, summary->unlisted_denials);
	rg_cbor_put_uint(out, summary->time);
	rg_cbor_put_bytes(out, summary->gap);
}

int rg_summary_decode(struct rg_summary *summary, struct rg_span encoded)
{
	struct rg_cbor_reader in = RG_CBOR_READER(encoded);
	int err;

	rg_cbor_get_versioned(&in, SUMMARY_VERSION, 11);
	summary->declined = rg_cbor_get_bool(&in);
	rg_cbor_get_fixed(&in, summary->request, RG_DIGEST_SIZE);
	rg_cbor_get_fixed(&in, summary->bundle_digest, RG_DIGEST_SIZE);
	rg_cbor_get_fixed(&in, summary->policy_digest, RG_DIGEST_SIZE);
	rg_cbor_get_fixed(&in, summary->chain, RG_DIGEST_SIZE);
	summary->entries = rg_cbor_get_uint(&in, INT64_MAX);
	summary->grants = rg_cbor_get_uint(&in, INT64_MAX);
	summary->unlisted_denials = rg_cbor_get_uint(&in, INT64_MAX);
	summary->time = rg_cbor_get_uint(&in, INT64_MAX);
	summary->gap = rg_cbor_get_bytes(&in);
	err = rg_cbor_get_end(&in);
	return err ? rg_prefix_error(err, "summary") : 0;
}

void rg_summary_sign(struct rg_buf *out, EVP_PKEY *key, struct rg_span encoded)
{
	rg_cose_sign(out, key, SIGNING_CONTEXT, encoded);
}

void rg_chain_append(struct rg_chain *chain, struct rg_buf *out,
		     struct rg_span event)
{
	rg_cbor_put_array(out, 2);
	rg_cbor_put_uint(out, chain->entries++);
	rg_buf_append(out, event);
}

/* CBOR items are self-delimiting, so their concatenation is unambiguous. */
void rg_chain_extend(struct rg_chain *chain, struct rg_span entries)
{
	rg_sha256_add(&chain->hash, entries);
}

void rg_chain_get_digest(uint8_t digest[RG_DIGEST_SIZE],
			 const struct rg_chain *chain)
{
	rg_sha256_peek_digest(digest, &chain->hash);
}

void rg_chain_copy(struct rg_chain *destination, const struct rg_chain *source)
{
	destination->entries = source->entries;
	rg_sha256_copy(&destination->hash, &source->hash);
}

void rg_chain_free(struct rg_chain *chain)
{
	chain->entries = 0;
	rg_sha256_free(&chain->hash);
}

void rg_rel_checker_free(struct rg_rel_checker *checker)
{
	rg_chain_free(&checker->chain);
	*checker = (struct rg_rel_checker){ 0 };
}

static int verify_and_decode_summary(const struct rg_node *node,
				     struct rg_rel_entry *entry)
{
	struct rg_span bytes = entry->event.final.bytes;
	EVP_PKEY *key;
	int err;

	if (entry->event.final.is_signed != (node != NULL))
		return rg_set_error(
			-EBADMSG,
			node ? "the summary is not signed" :
			       "the summary is signed, but no attested node is known");
	if (node) {
		if (!rg_cose_is_canonical(bytes))
			return rg_set_error(
				-EBADMSG,
				"the summary is not a plain ES256 message");
		key = rg_p256_from_point(node->signing_key);
		if (!key)
			return -EBADMSG;
		err = rg_cose_verify(bytes, key, SIGNING_CONTEXT, &bytes);
		EVP_PKEY_free(key);
		if (err)
			return err;
	}
	return rg_summary_decode(&entry->summary, bytes);
}

static int check_digest(const char *name, const uint8_t *expected,
			const uint8_t *actual)
{
	char hex[2][2 * RG_DIGEST_SIZE + 1];

	if (!memcmp(expected, actual, RG_DIGEST_SIZE))
		return 0;
	return rg_set_error(
		-EBADMSG, "summary %s digest mismatch: expected %s, got %s",
		name, rg_format_hex(hex[0], RG_SPAN(expected, RG_DIGEST_SIZE)),
		rg_format_hex(hex[1], RG_SPAN(actual, RG_DIGEST_SIZE)));
}

static int check_summary(const struct rg_rel_checker *checker,
			 const struct rg_summary *summary)
{
	static const uint8_t no_bundle[RG_DIGEST_SIZE];
	const struct rg_node *node = checker->node;
	uint8_t chain[RG_DIGEST_SIZE];

	rg_chain_get_digest(chain, &checker->chain);
	if (summary->declined != checker->declined)
		return rg_set_error(
			-EBADMSG, "the summary states that the request was %s",
			summary->declined ? "declined" : "processed");
	if ((checker->request &&
	     check_digest("request", checker->request, summary->request)) ||
	    check_digest("bundle", node ? node->bundle_digest : no_bundle,
			 summary->bundle_digest) ||
	    check_digest("policy", checker->policy->digest,
			 summary->policy_digest))
		return -EBADMSG;
	if (summary->entries != checker->chain.entries ||
	    memcmp(summary->chain, chain, sizeof(chain)) != 0)
		return rg_set_error(
			-EBADMSG,
			"the summary covers other entries than the %" PRIu64
			" received",
			checker->chain.entries);
	/*
	 * With a gap, connection entries may be missing, and the report is
	 * incomplete anyway.
	 */
	if (summary->grants != checker->connections && !summary->gap.len)
		return rg_set_error(-EBADMSG,
				    "the kernel granted %" PRIu64
				    " connections, but %" PRIu64
				    " are recorded",
				    summary->grants, checker->connections);
	return 0;
}

int rg_rel_check(struct rg_rel_checker *checker, struct rg_span encoded,
		 struct rg_rel_entry *entry)
{
	uint64_t expected_index = checker->chain.entries, index;
	struct rg_cbor_reader in = RG_CBOR_READER(encoded);
	int err;

	if (checker->finalized)
		return rg_set_error(-EBADMSG, "an entry follows the final one");
	rg_cbor_get_tuple(&in, 2);
	index = rg_cbor_get_uint(&in, UINT64_MAX);
	if (index != expected_index)
		rg_cbor_set_error(&in, "unexpected entry index %" PRIu64,
				  index);
	rg_cbor_get_event(&in, &entry->event, entry->headers);
	err = rg_cbor_get_end(&in);
	if (err)
		return rg_prefix_error(err, "entry %" PRIu64, expected_index);

	if (entry->event.kind != RG_EVENT_FINAL) {
		checker->connections += entry->event.kind ==
					RG_EVENT_CONNECTION;
		checker->chain.entries++;
		rg_chain_extend(&checker->chain, encoded);
		return 0;
	}
	err = verify_and_decode_summary(checker->node, entry);
	if (!err)
		err = check_summary(checker, &entry->summary);
	if (err)
		return rg_prefix_error(err, "the final entry");
	checker->finalized = true;
	return 0;
}

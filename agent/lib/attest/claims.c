// SPDX-License-Identifier: Apache-2.0
/* Encodes and decodes bundles. */
#include <inttypes.h>
#include <string.h>
#include <sys/param.h>

#include "lib/base/cbor.h"
#include "lib/tlog/checkpoint.h"

#include "bundle.h"
#include "claims.h"

#define CLAIMS_FIELDS(version) ((version) == 1 ? 5 : 6)
#define TPM_FIELDS 6
#define EVIDENCE_MAX 8

enum evidence_type {
	EVIDENCE_TPM = 1,
};

void rg_cbor_put_secret_commitment(struct rg_buf *out, struct rg_span name,
				   const uint8_t commitment[RG_DIGEST_SIZE])
{
	rg_cbor_put_array(out, 2);
	rg_cbor_put_text(out, name);
	rg_cbor_put_bytes(out, RG_SPAN(commitment, RG_DIGEST_SIZE));
}

struct rg_span rg_cbor_get_secret_commitment(struct rg_cbor_reader *in,
					     uint8_t commitment[RG_DIGEST_SIZE])
{
	struct rg_span name;

	rg_cbor_get_tuple(in, 2);
	name = rg_cbor_get_text(in);
	rg_cbor_get_fixed(in, commitment, RG_DIGEST_SIZE);
	return name;
}

static void put_secrets(struct rg_buf *out, struct rg_span secrets)
{
	struct rg_cbor_reader in = RG_CBOR_READER(secrets);
	size_t count = 0;

	for (; in.rest.len && !in.error; count++)
		rg_cbor_get_item(&in);
	rg_cbor_put_array(out, count);
	rg_buf_append(out, secrets);
}

static bool sorts_before(struct rg_span a, struct rg_span b)
{
	const int comparison = memcmp(a.data, b.data, MIN(a.len, b.len));

	return comparison ? comparison < 0 : a.len < b.len;
}

/*
 * Requiring a strictly ascending order rules out two commitments to one name.
 */
static struct rg_span get_secrets(struct rg_cbor_reader *in)
{
	size_t count = rg_cbor_get_array(in, RG_BUNDLE_MAX);
	const struct rg_span start = in->rest;
	struct rg_span previous = rg_span_from_str("");
	uint8_t commitment[RG_DIGEST_SIZE];

	while (count--) {
		const struct rg_span name =
			rg_cbor_get_secret_commitment(in, commitment);

		if (!in->error && !sorts_before(previous, name))
			rg_cbor_set_error(in,
					  "the secrets are not sorted by name");
		if (in->error)
			return RG_SPAN(NULL, 0);
		previous = name;
	}
	return RG_SPAN(start.data, start.len - in->rest.len);
}

static void put_claims(struct rg_buf *out, const struct rg_claims *claims,
		       unsigned int version)
{
	rg_cbor_put_array(out, CLAIMS_FIELDS(version));
	rg_cbor_put_bytes(out, RG_SPAN_OF(claims->request_key));
	rg_cbor_put_bytes(out, RG_SPAN_OF(claims->signing_key));
	rg_cbor_put_uint(out, claims->expires);
	rg_cbor_put_bytes(out, claims->policy);
	rg_cbor_put_array(out, RG_TLOG_ENTRY_KINDS + claims->release_count);
	for (size_t i = 0; i < RG_TLOG_ENTRY_KINDS + claims->release_count; i++)
		rg_cbor_put_bytes(out, claims->proofs[i]);
	if (version > 1)
		put_secrets(out, claims->secrets);
}

static void get_claims(struct rg_cbor_reader *in, struct rg_claims *claims)
{
	size_t count;

	rg_cbor_get_tuple(in, CLAIMS_FIELDS(claims->version));
	rg_cbor_get_fixed(in, claims->request_key, sizeof(claims->request_key));
	rg_cbor_get_fixed(in, claims->signing_key, sizeof(claims->signing_key));
	claims->expires = rg_cbor_get_uint(in, RG_TIME_MAX);
	claims->policy = rg_cbor_get_bytes(in);
	count = rg_cbor_get_array(in, RG_PROOFS_MAX);
	if (count < RG_TLOG_ENTRY_KINDS)
		rg_cbor_set_error(in, "the bundle has fewer than %d proofs",
				  RG_TLOG_ENTRY_KINDS);
	claims->release_count = in->error ? 0 : count - RG_TLOG_ENTRY_KINDS;
	for (size_t i = 0; i < RG_TLOG_ENTRY_KINDS + claims->release_count; i++)
		claims->proofs[i] = rg_cbor_get_bytes(in);
	claims->secrets = claims->version > 1 ? get_secrets(in) :
						RG_SPAN(NULL, 0);
}

void rg_claims_compute_nonce(uint8_t nonce[RG_DIGEST_SIZE],
			     const struct rg_claims *claims)
{
	const unsigned int version = claims->version ?: RG_BUNDLE_VERSION;
	rg_autofree char *label = rg_asprintf("relgate bundle v%u", version);
	rg_autobuf struct rg_buf input = { 0 };

	rg_cbor_put_array(&input, 2);
	rg_cbor_put_str(&input, label);
	put_claims(&input, claims, version);
	rg_sha256(nonce, rg_buf_to_span(&input));
}

void rg_claims_get_revision(struct rg_revision *revision,
			    const struct rg_claims *claims)
{
	rg_autoproof struct rg_proof proof = { 0 };

	if (rg_proof_parse(&proof, claims->proofs[RG_TLOG_ENTRY_SOFTWARE]))
		*revision = (struct rg_revision){ 0 };
	else
		*revision = proof.checkpoint.revision;
}

static void put_tpm(struct rg_buf *out, const struct rg_tpm_evidence *tpm)
{
	rg_cbor_put_array(out, TPM_FIELDS);
	rg_cbor_put_bytes(out, tpm->attestation_key);
	rg_cbor_put_bytes(out, tpm->event_log);
	rg_cbor_put_bytes(out, tpm->quote.attest);
	rg_cbor_put_bytes(out, tpm->quote.signature);
	rg_cbor_put_bytes(out, tpm->request_key.attest);
	rg_cbor_put_bytes(out, tpm->request_key.signature);
}

static void get_tpm(struct rg_cbor_reader *in, struct rg_tpm_evidence *tpm)
{
	rg_cbor_get_tuple(in, TPM_FIELDS);
	tpm->attestation_key = rg_cbor_get_bytes(in);
	tpm->event_log = rg_cbor_get_bytes(in);
	tpm->quote.attest = rg_cbor_get_bytes(in);
	tpm->quote.signature = rg_cbor_get_bytes(in);
	tpm->request_key.attest = rg_cbor_get_bytes(in);
	tpm->request_key.signature = rg_cbor_get_bytes(in);
}

/*
 * Accepts exactly one TPM item. Any other item would not be verified, so it is
 * refused rather than skipped, and no reader can come to rely on it.
 */
static void get_evidence(struct rg_cbor_reader *in, struct rg_tpm_evidence *tpm)
{
	size_t count = rg_cbor_get_array(in, EVIDENCE_MAX);

	if (!count)
		rg_cbor_set_error(in, "the bundle has no evidence");
	for (size_t i = 0; i < count; i++) {
		uint64_t type;

		rg_cbor_get_tuple(in, 2);
		type = rg_cbor_get_uint(in, UINT64_MAX);
		if (type != EVIDENCE_TPM)
			rg_cbor_set_error(in,
					  "evidence of type %" PRIu64
					  " needs a newer relgate",
					  type);
		else if (i)
			rg_cbor_set_error(
				in, "the bundle has evidence of two TPMs");
		get_tpm(in, tpm);
	}
}

void rg_bundle_encode(struct rg_buf *out, const struct rg_claims *claims,
		      const struct rg_tpm_evidence *tpm)
{
	rg_cbor_put_array(out, 3);
	rg_cbor_put_uint(out, RG_BUNDLE_VERSION);
	put_claims(out, claims, RG_BUNDLE_VERSION);
	rg_cbor_put_array(out, 1);
	rg_cbor_put_array(out, 2);
	rg_cbor_put_uint(out, EVIDENCE_TPM);
	put_tpm(out, tpm);
}

int rg_bundle_decode(struct rg_span bundle, struct rg_claims *claims,
		     struct rg_tpm_evidence *tpm)
{
	struct rg_cbor_reader in = RG_CBOR_READER(bundle);
	uint64_t version;
	size_t fields;

	if (bundle.len > RG_BUNDLE_MAX)
		return rg_set_error(-EFBIG, "the bundle is over %d bytes",
				    RG_BUNDLE_MAX);
	fields = rg_cbor_get_array(&in, RG_BUNDLE_MAX);
	version = rg_cbor_get_uint(&in, UINT64_MAX);
	if (!version || version > RG_BUNDLE_VERSION || fields != 3)
		rg_cbor_set_error(&in, "not a bundle of version %d",
				  RG_BUNDLE_VERSION);
	claims->version = in.error ? RG_BUNDLE_VERSION : (unsigned int)version;
	get_claims(&in, claims);
	get_evidence(&in, tpm);
	return rg_cbor_get_end(&in);
}

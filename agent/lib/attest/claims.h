/* SPDX-License-Identifier: Apache-2.0 */
/* The encoding of a bundle: a node's claims, and the TPM evidence for them. */
#ifndef RELGATE_ATTEST_CLAIMS_H
#define RELGATE_ATTEST_CLAIMS_H

#include "lib/base/cbor.h"
#include "lib/evidence/quote.h"
#include "lib/policy/policy.h"
#include "lib/tlog/entry.h"
#include "lib/tlog/merkle.h"

#define RG_PROOFS_MAX (RG_TLOG_ENTRY_KINDS + RG_RELEASES_MAX)

#define RG_BUNDLE_VERSION 2

struct rg_claims {
	/* Set by rg_bundle_decode(). Only RG_BUNDLE_VERSION is ever encoded. */
	unsigned int version;
	uint8_t request_key[RG_POINT_SIZE];
	uint8_t signing_key[RG_POINT_SIZE];
	uint64_t expires; /* POSIX seconds */
	struct rg_span policy; /* in canonical form */
	/*
	 * C2SP tlog-proof files, each with its entry as the extra data: the
	 * node's three, indexed by entry kind, then one for each release in its
	 * policy's release set. A proof is empty if the log has no such entry.
	 */
	struct rg_span proofs[RG_PROOFS_MAX];
	size_t release_count; /* of proofs after the node's three */
	/*
	 * One rg_cbor_put_secret_commitment() for each secret that an operator
	 * has pushed, in ascending strcmp() order of the names.
	 */
	struct rg_span secrets;
};

struct rg_tpm_evidence {
	struct rg_span attestation_key; /* a marshalled TPMT_PUBLIC */
	struct rg_span event_log;
	struct rg_tpm_signed_attest quote;
	struct rg_tpm_signed_attest request_key; /* from TPM2_Certify */
};

/**
 * rg_cbor_put_secret_commitment() - append one item of &rg_claims.secrets
 * @out: the list
 * @name: the secret's name in the policy
 * @commitment: the salted digest of its value
 */
void rg_cbor_put_secret_commitment(struct rg_buf *out, struct rg_span name,
				   const uint8_t commitment[RG_DIGEST_SIZE]);
/**
 * rg_cbor_get_secret_commitment() - read one item of &rg_claims.secrets
 * @in: a reader on the list
 * @commitment: receives the salted digest
 *
 * Return: the secret's name, which points into the list.
 */
struct rg_span
rg_cbor_get_secret_commitment(struct rg_cbor_reader *in,
			      uint8_t commitment[RG_DIGEST_SIZE]);

/**
 * rg_claims_compute_nonce() - compute the digest that binds every claim to the
 *   TPM
 * @nonce: receives the qualifying data of the quote and of the certification
 * @claims: a version of 0 means RG_BUNDLE_VERSION
 */
void rg_claims_compute_nonce(uint8_t nonce[RG_DIGEST_SIZE],
			     const struct rg_claims *claims);

/**
 * rg_claims_get_revision() - get the unverified revision of the release proofs
 * @revision: zeroed if the software release's proof is missing or malformed
 * @claims: the claims
 */
void rg_claims_get_revision(struct rg_revision *revision,
			    const struct rg_claims *claims);

/**
 * rg_bundle_encode() - append a bundle of RG_BUNDLE_VERSION
 * @out: the output buffer
 * @claims: the claims
 * @tpm: the evidence
 */
void rg_bundle_encode(struct rg_buf *out, const struct rg_claims *claims,
		      const struct rg_tpm_evidence *tpm);

/**
 * rg_bundle_decode() - decode a bundle without verifying it
 * @bundle: untrusted; may have an earlier version, as in a stored report
 * @claims: receives the claims, whose spans point into @bundle
 * @tpm: receives the evidence, whose spans point into @bundle
 *
 * Return: 0, -EFBIG above RG_BUNDLE_MAX, or -EBADMSG.
 */
int rg_bundle_decode(struct rg_span bundle, struct rg_claims *claims,
		     struct rg_tpm_evidence *tpm);

#endif

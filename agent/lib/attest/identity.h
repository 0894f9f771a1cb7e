/* SPDX-License-Identifier: Apache-2.0 */
/*
 * Identity certificates: X.509 certificates in which an authority states that
 * an attestation key resides in a TPM with a given endorsement chain.
 */
#ifndef RELGATE_ATTEST_IDENTITY_H
#define RELGATE_ATTEST_IDENTITY_H

#include "lib/crypto/crypto.h"

#include "verifier.h"

#define RG_NODE_NAME_SIZE 33
#define RG_ENDORSEMENT_CHAIN_MAX 6
#define RG_AUTHORITY_NAME_SIZE 128

/**
 * rg_identity_format_name() - derive a node's name from its identity
 * @name: receives the first half of @identity in hex
 * @identity: the SHA-256 of the attestation key's marshalled TPMT_PUBLIC
 */
void rg_identity_format_name(char name[RG_NODE_NAME_SIZE],
			     const uint8_t identity[RG_DIGEST_SIZE]);

struct rg_enrolment {
	struct rg_span attestation_key; /* a marshalled TPMT_PUBLIC */
	/* The TPM's endorsement certificate, then any intermediates. */
	X509 *const *chain;
	size_t chain_count;
	/* The certificate's validity period, in POSIX seconds. */
	uint64_t now;
	uint64_t expires;
};

/**
 * rg_identity_issue() - issue an identity certificate
 * @enrolment: the caller has proved that the endorsed TPM holds its key
 * @authority: the issuer's certificate
 * @authority_key: the issuer's private key
 * @der: the buffer to append the certificate to
 *
 * Return: 0, -EINVAL, or an error of rg_attestation_key_load().
 */
int rg_identity_issue(const struct rg_enrolment *enrolment, X509 *authority,
		      EVP_PKEY *authority_key, struct rg_buf *der);

/**
 * rg_endorsement_verify() - verify a TPM's endorsement chain, ignoring dates
 * @chain: the endorsement certificate, then any intermediates
 * @count: the length of @chain
 * @trust: supplies the vendors' roots
 * @kind: receives the weakest kind among the roots that the chain leads to
 *
 * Return: 0, or -EACCES if the chain leads to none.
 */
int rg_endorsement_verify(X509 *const *chain, size_t count,
			  const struct rg_trust *trust,
			  enum rg_root_kind *kind);

struct rg_identity {
	uint8_t digest[RG_DIGEST_SIZE];
	uint64_t expires;
	/* The rest is set only by rg_identity_verify(). */
	enum rg_root_kind root_kind;
	char authority[RG_AUTHORITY_NAME_SIZE]; /* the issuer, as in RFC 2253 */
};

/**
 * rg_identity_read() - parse an identity certificate without verifying it
 * @der: the certificate
 * @identity: receives the digest and the expiry
 *
 * Return: 0, -EBADMSG or -EPROTONOSUPPORT.
 */
int rg_identity_read(struct rg_span der, struct rg_identity *identity);

/**
 * rg_identity_verify() - verify a certificate's issuer, subject and endorsement
 * @der: the certificate
 * @attestation_key: the marshalled TPMT_PUBLIC that it must certify
 * @verifier: supplies the authorities and the vendors' roots
 * @identity: receives the result; the caller must check its expiry
 *
 * Return: 0, -EACCES, or an error of rg_identity_read().
 */
int rg_identity_verify(struct rg_span der, struct rg_span attestation_key,
		       struct rg_verifier *verifier,
		       struct rg_identity *identity);

#endif

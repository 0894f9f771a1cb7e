/* SPDX-License-Identifier: Apache-2.0 */
/* Verification of TPM quotes and key certifications. */
#ifndef RELGATE_EVIDENCE_QUOTE_H
#define RELGATE_EVIDENCE_QUOTE_H

#include "tpm_key.h"

#define RG_TPM_NAME_SIZE (2 + RG_DIGEST_SIZE)

/* A marshalled TPMS_ATTEST and its TPMT_SIGNATURE, without size prefixes. */
struct rg_tpm_signed_attest {
	struct rg_span attest;
	struct rg_span signature;
};

/**
 * rg_quote_verify() - verify a quote against expected PCR values
 * @quote: may be untrusted
 * @key: the public key of the signer
 * @nonce: the expected qualifying data
 * @pcrs: must list exactly the PCRs that the quote selects
 *
 * Return: 0, -EBADMSG if the input is malformed, or -EACCES if a check fails.
 */
int rg_quote_verify(const struct rg_tpm_signed_attest *quote, EVP_PKEY *key,
		    struct rg_span nonce, const struct rg_pcrs *pcrs);

/**
 * rg_request_key_verify() - verify the certification of a request key
 * @certification: may be untrusted
 * @key: the public key of the signer
 * @nonce: the expected qualifying data
 * @bank: the PCR values that the request key must be bound to
 * @point: the request key's public point
 *
 * The key must be a primary key of the null hierarchy, which no reboot
 * preserves, created from rg_get_request_key_template() for @bank.
 *
 * Return: 0, -EBADMSG if the input is malformed, or -EACCES if a check fails.
 */
int rg_request_key_verify(const struct rg_tpm_signed_attest *certification,
			  EVP_PKEY *key, struct rg_span nonce,
			  const struct rg_bank *bank,
			  const uint8_t point[RG_POINT_SIZE]);

/**
 * rg_certification_verify() - verify that a TPM certified a given key
 * @certification: may be untrusted
 * @key: the public key of the signer
 * @nonce: the expected qualifying data
 * @public: the marshalled TPMT_PUBLIC that must have been certified
 *
 * Return: 0, -EBADMSG if the input is malformed, or -EACCES if a check fails.
 */
int rg_certification_verify(const struct rg_tpm_signed_attest *certification,
			    EVP_PKEY *key, struct rg_span nonce,
			    struct rg_span public);

/**
 * rg_tpm_compute_name() - compute the TPM name of a key
 * @name: output
 * @public: a marshalled TPMT_PUBLIC whose nameAlg is SHA-256
 */
void rg_tpm_compute_name(uint8_t name[RG_TPM_NAME_SIZE], struct rg_span public);

#endif

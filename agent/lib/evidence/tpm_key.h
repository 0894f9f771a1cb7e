/* SPDX-License-Identifier: Apache-2.0 */
/* Templates of a node's TPM keys, and conversion of TPM public keys. */
#ifndef RELGATE_EVIDENCE_TPM_KEY_H
#define RELGATE_EVIDENCE_TPM_KEY_H

#include <tss2/tss2_tpm2_types.h>

#include "pcr.h"

/**
 * rg_get_quoted_pcr_selection() - select RG_QUOTED_PCRS in the SHA-256 bank
 * @selection: output, for TPM2_Quote and TPM2_PolicyPCR
 */
void rg_get_quoted_pcr_selection(TPML_PCR_SELECTION *selection);

/**
 * rg_get_attestation_key_template() - get the attestation key's template
 * @template: output: a restricted P-256 signing key. In the endorsement
 *   hierarchy, it yields the same key at every boot.
 */
void rg_get_attestation_key_template(TPMT_PUBLIC *template);

/**
 * rg_get_request_key_template() - get the template of a P-256 ECDH request key
 * @template: output, for the null hierarchy. To create a new key, the caller
 *   puts random bytes in unique.ecc.x.
 * @bank: the key is usable only while RG_QUOTED_PCRS have these values
 */
void rg_get_request_key_template(TPMT_PUBLIC *template,
				 const struct rg_bank *bank);

/**
 * rg_tpm_marshal_public() - marshal a TPMT_PUBLIC
 * @out: the encoding is appended
 * @public: must be valid, or the process exits
 */
void rg_tpm_marshal_public(struct rg_buf *out, const TPMT_PUBLIC *public);

/**
 * rg_tpm_marshal_signature() - marshal a TPMT_SIGNATURE
 * @out: the encoding is appended
 * @signature: must be valid, or the process exits
 */
void rg_tpm_marshal_signature(struct rg_buf *out,
			      const TPMT_SIGNATURE *signature);

/**
 * rg_tpm_import_public_key() - convert a TPM public key for OpenSSL
 * @public: an RSA key, or an ECC key on P-256, P-384 or P-521
 *
 * Return: the key, which the caller frees with EVP_PKEY_free(), or NULL with
 * the error message set.
 */
EVP_PKEY *rg_tpm_import_public_key(const TPMT_PUBLIC *public);

/**
 * rg_tpm_key_matches_certificate() - compare a TPM key with a certificate's key
 * @public: a marshalled TPMT_PUBLIC; may be untrusted
 * @certificate: the certificate, which is not verified here
 *
 * Return: true if they are the same key.
 */
bool rg_tpm_key_matches_certificate(struct rg_span public,
				    const X509 *certificate);

/**
 * rg_attestation_key_load() - validate and convert an attestation key
 * @public: a marshalled TPMT_PUBLIC; may be untrusted
 * @key: receives the key, which the caller frees with EVP_PKEY_free(); NULL on
 *   failure
 *
 * Return: 0; -EBADMSG if @public is malformed; -EACCES unless it is a
 * restricted signing key that cannot leave its TPM and is at least as strong as
 * RSA-2048 with SHA-256.
 */
int rg_attestation_key_load(struct rg_span public, EVP_PKEY **key);

#endif

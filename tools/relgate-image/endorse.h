/* SPDX-License-Identifier: Apache-2.0 */
/* Binds a TPM's attestation key to a certificate from its vendor or cloud. */
#ifndef IMAGE_ENDORSE_H
#define IMAGE_ENDORSE_H

#include <openssl/x509.h>

#include "lib/attest/identity.h"
#include "lib/tpm/tpm_device.h"

struct endorsement {
	/* The caller frees chain[0]; the others are borrowed intermediates. */
	X509 *chain[RG_ENDORSEMENT_CHAIN_MAX];
	size_t count;
};

/**
 * endorsement_verify_tpm() - prove that a certified TPM holds the attestation
 *   key
 * @tpm: an open TPM, whose responses are untrusted
 * @trust: the accepted vendors
 * @intermediates: candidate issuers; they must outlive @out
 * @out: zeroed by the caller; receives the certificate chain
 *
 * Finds a certificate in the TPM's NV storage that chains to a vendor in
 * @trust, then proves that the certified key and the attestation key are in one
 * TPM.
 *
 * Return: 0; -EACCES if verification fails; or an error from the TPM or
 * OpenSSL.
 */
int endorsement_verify_tpm(struct rg_tpm *tpm, const struct rg_trust *trust,
			   const STACK_OF(X509) * intermediates,
			   struct endorsement *out);

/* The outputs of TPM2_MakeCredential. */
struct credential {
	TPM2B_ID_OBJECT blob;
	TPM2B_ENCRYPTED_SECRET seed;
};

/**
 * credential_make() - compute TPM2_MakeCredential in software
 * @out: receives the inputs of TPM2_ActivateCredential
 * @key: an RSA-2048 or P-256 endorsement key
 * @public: the marshalled public area of the key that the TPM must also hold
 * @secret: the challenge
 *
 * The TPM under test must not do this step, since it would then see @secret.
 *
 * Return: 0; -EACCES for another type of @key; or another negative errno.
 */
int credential_make(struct credential *out, EVP_PKEY *key,
		    struct rg_span public,
		    const uint8_t secret[RG_DIGEST_SIZE]);

#endif

/* SPDX-License-Identifier: Apache-2.0 */
/* X.509 certificate parsing. No function here sets the error message. */
#ifndef RELGATE_CRYPTO_CERTIFICATE_H
#define RELGATE_CRYPTO_CERTIFICATE_H

#include <openssl/types.h>

#include "crypto.h"

/* The size limit of the system's file of root certificates. */
#define RG_ROOTS_FILE_MAX ((size_t)16 * 1024 * 1024)

/* The key types that an attestation chain may use, for error messages. */
#define RG_CERTIFICATE_KEY_TYPES "RSA, ECDSA, Ed25519 or Ed448"

/**
 * rg_certificate_has_supported_key() - check the type of a certificate's key
 * @certificate: the certificate
 *
 * Return: true if the key is well formed and one of RG_CERTIFICATE_KEY_TYPES.
 */
bool rg_certificate_has_supported_key(const X509 *certificate);

/**
 * rg_certificate_parse() - parse a certificate of an attestation chain
 * @der: exactly one DER certificate; may be untrusted
 *
 * Return: the certificate, which the caller frees with X509_free(), or NULL if
 * @der is malformed, has trailing bytes or has an unsupported key type.
 */
X509 *rg_certificate_parse(struct rg_span der);

/**
 * rg_certificate_read() - read the next PEM certificate, with any key type
 * @pem: input; blocks that are not certificates are skipped
 *
 * Return: the certificate, which the caller frees with X509_free(), or NULL at
 * the end of @pem or if the certificate is malformed.
 */
X509 *rg_certificate_read(BIO *pem);

/**
 * rg_certificate_digest_each() - hash each PEM certificate without parsing it
 * @pem: input; blocks that are not certificates are skipped
 * @visit: called with the SHA-256 digest of each certificate's DER encoding
 * @user_data: passed to @visit
 */
void rg_certificate_digest_each(
	struct rg_span pem,
	void (*visit)(void *user_data, const uint8_t digest[RG_DIGEST_SIZE]),
	void *user_data);

#endif

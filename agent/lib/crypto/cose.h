/* SPDX-License-Identifier: Apache-2.0 */
/* COSE_Sign1 messages (RFC 9052) with an attached payload. */
#ifndef RELGATE_CRYPTO_COSE_H
#define RELGATE_CRYPTO_COSE_H

#include "crypto.h"

/**
 * rg_cose_sign() - create a tagged ES256 message in canonical form
 * @out: the message is appended
 * @key: a P-256 private key
 * @aad: external data, which is signed but not included
 * @payload: the payload
 */
void rg_cose_sign(struct rg_buf *out, EVP_PKEY *key, struct rg_span aad,
		  struct rg_span payload);

/**
 * rg_cose_verify() - verify a message's signature
 * @message: may be untrusted
 * @key: an ECDSA or EdDSA public key
 * @aad: the external data that was signed
 * @payload: on success, receives a span within @message
 *
 * Return: 0 or -EBADMSG.
 */
int rg_cose_verify(struct rg_span message, EVP_PKEY *key, struct rg_span aad,
		   struct rg_span *payload);

/**
 * rg_cose_is_canonical() - check that a message has the form that
 *   rg_cose_sign() emits
 * @message: may be untrusted
 *
 * Without the key, anyone can change a message's tag, its unprotected headers
 * or the sign of s, and the signature stays valid. This check excludes that.
 *
 * Return: true if the tag and headers are the canonical ones and s is low.
 */
bool rg_cose_is_canonical(struct rg_span message);

#endif

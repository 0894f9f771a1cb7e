/* SPDX-License-Identifier: Apache-2.0 */
/* HPKE in base mode (RFC 9180) with HKDF-SHA256. */
#ifndef RELGATE_CRYPTO_HPKE_H
#define RELGATE_CRYPTO_HPKE_H

#include "aead.h"

#define RG_KEM_P256 0x10
#define RG_KEM_X25519 0x20

#define RG_SECRET_SIZE 32

/**
 * rg_hkdf_derive() - derive a key with HKDF-SHA256, extract then expand
 * @out: output
 * @len: size of @out
 * @salt: the salt
 * @ikm: the input keying material
 * @info: the context string
 */
void rg_hkdf_derive(uint8_t *out, size_t len, struct rg_span salt,
		    struct rg_span ikm, struct rg_span info);

/* RG_KEM_* and RG_AEAD_* identifiers. Any other value exits the process. */
struct rg_hpke_suite {
	uint16_t kem;
	uint16_t aead;
};

/* A sender's or a recipient's HPKE context. */
struct rg_hpke {
	struct rg_hpke_suite suite;
	struct rg_aead aead;
	uint8_t exporter_secret[RG_SECRET_SIZE];
};

/**
 * rg_hpke_derive_key() - derive a key pair, as RFC 9180's DeriveKeyPair()
 * @kem: an RG_KEM_* identifier
 * @ikm: the secret seed
 * @public_key: the encoded public key is appended
 *
 * Return: the key pair, which the caller frees with EVP_PKEY_free().
 */
EVP_PKEY *rg_hpke_derive_key(uint16_t kem, struct rg_span ikm,
			     struct rg_buf *public_key);

/**
 * rg_hpke_compute_dh() - compute RFC 9180's DH() with a private key in memory
 * @kem: an RG_KEM_* identifier
 * @key: the private key; for one in a TPM, see rg_tpm_key_compute_ecdh()
 * @peer: the encoded public key; may be untrusted
 * @dh: receives the shared secret, which the caller wipes
 *
 * Return: 0, or -EINVAL if @peer is invalid.
 */
int rg_hpke_compute_dh(uint16_t kem, EVP_PKEY *key, struct rg_span peer,
		       uint8_t dh[RG_SECRET_SIZE]);

/**
 * rg_hpke_init() - run the key schedule, for the sender or the recipient
 * @hpke: output, which the caller frees with rg_hpke_free()
 * @suite: the algorithms
 * @dh: the Diffie-Hellman shared secret
 * @enc: the sender's ephemeral public key
 * @recipient: the recipient's public key
 * @info: the application's context string
 */
void rg_hpke_init(struct rg_hpke *hpke, struct rg_hpke_suite suite,
		  const uint8_t dh[RG_SECRET_SIZE], struct rg_span enc,
		  struct rg_span recipient, struct rg_span info);

/**
 * rg_hpke_export() - derive a secret, as RFC 9180's Export()
 * @hpke: the context
 * @context: the exporter context string
 * @out: output
 * @len: size of @out
 */
void rg_hpke_export(const struct rg_hpke *hpke, struct rg_span context,
		    uint8_t *out, size_t len);

/**
 * rg_hpke_free() - wipe and free a context's keys
 * @hpke: left zeroed
 */
void rg_hpke_free(struct rg_hpke *hpke);

#endif

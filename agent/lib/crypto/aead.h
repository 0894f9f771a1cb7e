/* SPDX-License-Identifier: Apache-2.0 */
/* Authenticated encryption of a sequence of messages under one key. */
#ifndef RELGATE_CRYPTO_AEAD_H
#define RELGATE_CRYPTO_AEAD_H

#include "crypto.h"

/* Algorithm identifiers from RFC 9180. */
#define RG_AEAD_AES_128_GCM 1
#define RG_AEAD_AES_256_GCM 2
#define RG_AEAD_CHACHA20_POLY1305 3

#define RG_NONCE_SIZE 12
#define RG_TAG_SIZE 16

/* One direction of a channel. Each nonce is @base_nonce XOR @sequence. */
struct rg_aead {
	EVP_CIPHER_CTX *cipher;
	uint8_t base_nonce[RG_NONCE_SIZE];
	uint64_t sequence; /* of the next message */
};

/**
 * rg_aead_init() - set the key, and start at sequence number 0
 * @aead: output, which the caller frees with rg_aead_free()
 * @id: an RG_AEAD_* identifier; any other value exits the process
 * @key: 16 bytes for AES-128-GCM, otherwise 32
 * @base_nonce: the nonce of the first message
 */
void rg_aead_init(struct rg_aead *aead, uint16_t id, const uint8_t *key,
		  const uint8_t base_nonce[RG_NONCE_SIZE]);

/**
 * rg_aead_seal() - encrypt the next message
 * @aead: the state
 * @out: the ciphertext and the tag are appended
 * @aad: associated data
 * @parts: concatenated, these are the plaintext
 * @count: number of @parts
 */
void rg_aead_seal(struct rg_aead *aead, struct rg_buf *out, struct rg_span aad,
		  const struct rg_span *parts, size_t count);

/**
 * rg_aead_open() - authenticate and decrypt the next message
 * @aead: the state; its sequence number advances even if authentication fails
 * @out: receives @sealed.len - RG_TAG_SIZE bytes, which are wiped on failure;
 *   may equal @sealed.data
 * @aad: associated data
 * @sealed: the ciphertext and the tag
 *
 * Return: 0 or -EBADMSG.
 */
int rg_aead_open(struct rg_aead *aead, uint8_t *out, struct rg_span aad,
		 struct rg_span sealed);

/**
 * rg_aead_free() - wipe and free the key
 * @aead: left zeroed
 */
void rg_aead_free(struct rg_aead *aead);

#endif

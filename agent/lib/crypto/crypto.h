/* SPDX-License-Identifier: Apache-2.0 */
/*
 * SHA-256, random numbers, P-256 keys and signature verification, on OpenSSL.
 * A function with no error return exits the process if OpenSSL fails.
 */
#ifndef RELGATE_CRYPTO_H
#define RELGATE_CRYPTO_H

#include <openssl/types.h>

#include "lib/base/base.h"

#define RG_DIGEST_SIZE 32
/* An uncompressed P-256 point: 0x04, X, Y. */
#define RG_POINT_SIZE 65
#define RG_COORDINATE_SIZE 32

/**
 * rg_sha256() - compute the SHA-256 digest of a byte string
 * @digest: output
 * @bytes: input
 */
void rg_sha256(uint8_t digest[RG_DIGEST_SIZE], struct rg_span bytes);

/**
 * rg_sha256_parts() - compute the SHA-256 digest of concatenated byte strings
 * @digest: output; may overlap the input
 * @parts: input
 * @count: number of @parts
 */
void rg_sha256_parts(uint8_t digest[RG_DIGEST_SIZE],
		     const struct rg_span *parts, size_t count);

/*
 * An incremental SHA-256 computation. A zeroed structure has hashed no input.
 * It owns heap memory that holds up to one block of input, so duplicate it with
 * rg_sha256_copy(), never by assignment, and release it with rg_sha256_free().
 */
struct rg_sha256 {
	EVP_MD_CTX *context; /* NULL until the first rg_sha256_add() */
};

#define rg_autosha256 RG_CLEANUP(rg_sha256_free)

/**
 * rg_sha256_add() - hash more input
 * @hash: the computation
 * @bytes: input
 */
void rg_sha256_add(struct rg_sha256 *hash, struct rg_span bytes);

/**
 * rg_sha256_peek_digest() - get the digest of the input so far
 * @digest: output
 * @hash: the computation, which can continue afterwards
 */
void rg_sha256_peek_digest(uint8_t digest[RG_DIGEST_SIZE],
			   const struct rg_sha256 *hash);

/**
 * rg_sha256_copy() - duplicate a computation
 * @destination: zeroed or in use; its previous state is freed
 * @source: a different computation
 */
void rg_sha256_copy(struct rg_sha256 *destination,
		    const struct rg_sha256 *source);

/**
 * rg_sha256_free() - wipe and free a computation's state
 * @hash: left zeroed, so it can be used again
 */
void rg_sha256_free(struct rg_sha256 *hash);

/**
 * rg_get_random_bytes() - generate cryptographically secure random bytes
 * @out: output
 * @len: size of @out
 */
void rg_get_random_bytes(void *out, size_t len);

/**
 * rg_get_random_below() - generate a random integer
 * @bound: exclusive upper bound; not 0
 *
 * Return: a value in [0, @bound), with a bias below 2^-32.
 */
uint32_t rg_get_random_below(uint32_t bound);

/**
 * rg_set_openssl_error() - set the error message after an OpenSSL call failed
 * @code: negative errno
 * @message: OpenSSL's reason, if it has one, is appended to this
 *
 * Also clears OpenSSL's error queue.
 *
 * Return: @code.
 */
int rg_set_openssl_error(int code, const char *message);

/**
 * rg_p256_generate() - generate a P-256 key pair
 *
 * Return: the key, which the caller frees with EVP_PKEY_free().
 */
EVP_PKEY *rg_p256_generate(void);

/**
 * rg_p256_from_point() - import a P-256 public key
 * @point: an uncompressed point; may be untrusted
 *
 * Return: the key, which the caller frees with EVP_PKEY_free(), or NULL with
 * the error message set if @point is not on the curve.
 */
EVP_PKEY *rg_p256_from_point(const uint8_t point[RG_POINT_SIZE]);

/**
 * rg_p256_check_point() - validate a point without creating a key
 * @point: may be untrusted
 *
 * Return: 0, or -EINVAL unless @point is an uncompressed point on P-256.
 */
int rg_p256_check_point(const uint8_t point[RG_POINT_SIZE]);

/**
 * rg_p256_get_point() - export the public point of a P-256 key
 * @key: must be a P-256 key
 * @point: output, uncompressed
 */
void rg_p256_get_point(const EVP_PKEY *key, uint8_t point[RG_POINT_SIZE]);

/**
 * rg_ecdsa_to_der() - encode an ECDSA signature as DER
 * @der: the encoding is appended to this
 * @r: big-endian integer
 * @s: big-endian integer
 */
void rg_ecdsa_to_der(struct rg_buf *der, struct rg_span r, struct rg_span s);

/**
 * rg_signature_is_valid() - verify a signature
 * @key: the signer's public key
 * @md: digest algorithm; NULL for EdDSA
 * @message: the signed bytes
 * @signature: in OpenSSL's format for @key, which is DER for ECDSA
 *
 * Return: true if @signature is valid. Does not set the error message.
 */
bool rg_signature_is_valid(EVP_PKEY *key, const EVP_MD *md,
			   struct rg_span message, struct rg_span signature);

#endif

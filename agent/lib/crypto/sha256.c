// SPDX-License-Identifier: Apache-2.0
/* One-shot and incremental SHA-256, on OpenSSL's EVP interface. */
#include <openssl/evp.h>

#include "crypto.h"

/* EVP fails here only if memory or OpenSSL's default provider is missing. */
static void require_success(bool succeeded)
{
	if (!succeeded) {
		rg_set_openssl_error(-EIO, "cannot compute SHA-256");
		rg_die("%s", rg_get_error());
	}
}

static EVP_MD_CTX *create_context(void)
{
	/* Cached, because a fetch costs more than hashing a short input. */
	static _Thread_local EVP_MD *algorithm;
	EVP_MD_CTX *context = EVP_MD_CTX_new();

	algorithm = algorithm ?: EVP_MD_fetch(NULL, "SHA256", NULL);
	require_success(context && algorithm &&
			EVP_DigestInit_ex2(context, algorithm, NULL));
	return context;
}

static void finalize_and_free(uint8_t digest[RG_DIGEST_SIZE],
			      struct rg_sha256 *hash)
{
	hash->context = hash->context ?: create_context();
	require_success(EVP_DigestFinal_ex(hash->context, digest, NULL));
	rg_sha256_free(hash);
}

void rg_sha256_add(struct rg_sha256 *hash, struct rg_span bytes)
{
	hash->context = hash->context ?: create_context();
	require_success(EVP_DigestUpdate(hash->context, bytes.data, bytes.len));
}

void rg_sha256_copy(struct rg_sha256 *destination,
		    const struct rg_sha256 *source)
{
	rg_sha256_free(destination);
	if (!source->context)
		return;
	destination->context = EVP_MD_CTX_new();
	require_success(
		destination->context &&
		EVP_MD_CTX_copy_ex(destination->context, source->context));
}

void rg_sha256_peek_digest(uint8_t digest[RG_DIGEST_SIZE],
			   const struct rg_sha256 *hash)
{
	struct rg_sha256 copy = { 0 };

	rg_sha256_copy(&copy, hash);
	finalize_and_free(digest, &copy);
}

void rg_sha256_free(struct rg_sha256 *hash)
{
	EVP_MD_CTX_free(hash->context);
	hash->context = NULL;
}

void rg_sha256_parts(uint8_t digest[RG_DIGEST_SIZE],
		     const struct rg_span *parts, size_t count)
{
	struct rg_sha256 hash = { 0 };

	for (size_t i = 0; i < count; i++)
		rg_sha256_add(&hash, parts[i]);
	finalize_and_free(digest, &hash);
}

void rg_sha256(uint8_t digest[RG_DIGEST_SIZE], struct rg_span bytes)
{
	rg_sha256_parts(digest, &bytes, 1);
}

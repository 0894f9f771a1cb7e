// SPDX-License-Identifier: Apache-2.0
/* Credential protection, as in part 1 of the TPM 2.0 library specification. */
#include <openssl/evp.h>
#include <openssl/hmac.h>
#include <openssl/rsa.h>
#include <string.h>

#include "lib/crypto/hpke.h"

#include "endorse.h"

#define CIPHER_KEY_SIZE 16
/* The marshalled size of a TPM2B that holds a SHA-256 digest. */
#define TPM2B_DIGEST_SIZE (2 + RG_DIGEST_SIZE)

/* The terminating NUL is part of each label. */
static const char identity_label[] = "IDENTITY";
static const char storage_label[] = "STORAGE";
static const char integrity_label[] = "INTEGRITY";
static const uint8_t kdf_counter[] = { 0, 0, 0, 1 };

static uint8_t *put_tpm2b(uint8_t *cursor, const uint8_t bytes[RG_DIGEST_SIZE])
{
	*cursor++ = 0;
	*cursor++ = RG_DIGEST_SIZE;
	return mempcpy(cursor, bytes, RG_DIGEST_SIZE);
}

static void compute_hmac(uint8_t out[RG_DIGEST_SIZE],
			 const uint8_t key[RG_DIGEST_SIZE],
			 const struct rg_span *parts, size_t count)
{
	rg_autobuf struct rg_buf message = { 0 };

	for (size_t i = 0; i < count; i++)
		rg_buf_append(&message, parts[i]);
	if (!HMAC(EVP_sha256(), key, RG_DIGEST_SIZE, message.data, message.len,
		  out, NULL))
		rg_die("cannot compute an HMAC");
}

/* KDFa for at most one block. The key is the first @bits bits of @out. */
static void derive_key(uint8_t out[RG_DIGEST_SIZE],
		       const uint8_t seed[RG_DIGEST_SIZE], struct rg_span label,
		       struct rg_span context, unsigned int bits)
{
	const uint8_t length[] = { 0, 0, bits >> 8, bits & 0xff };
	const struct rg_span parts[] = { RG_SPAN_OF(kdf_counter), label,
					 context, RG_SPAN_OF(length) };

	compute_hmac(out, seed, parts, ARRAY_SIZE(parts));
}

static int encapsulate_seed_rsa(TPM2B_ENCRYPTED_SECRET *out, EVP_PKEY *key,
				uint8_t seed[RG_DIGEST_SIZE])
{
	const OSSL_PARAM oaep[] = {
		OSSL_PARAM_utf8_string("pad-mode", "oaep", 4),
		OSSL_PARAM_utf8_string("digest", "SHA256", 6),
		OSSL_PARAM_octet_string("oaep-label", (void *)identity_label,
					sizeof(identity_label)),
		OSSL_PARAM_END,
	};
	EVP_PKEY_CTX *context = EVP_PKEY_CTX_new(key, NULL);
	size_t len = sizeof(out->secret);
	bool ok;

	rg_get_random_bytes(seed, RG_DIGEST_SIZE);
	ok = context && EVP_PKEY_encrypt_init_ex(context, oaep) > 0 &&
	     EVP_PKEY_encrypt(context, out->secret, &len, seed,
			      RG_DIGEST_SIZE) > 0;
	EVP_PKEY_CTX_free(context);
	out->size = len;
	return ok ? 0 :
		    rg_set_openssl_error(
			    -EINVAL, "cannot encrypt to the endorsement key");
}

/* One-pass Diffie-Hellman, then KDFe. */
static int encapsulate_seed_ecdh(TPM2B_ENCRYPTED_SECRET *out, EVP_PKEY *key,
				 uint8_t seed[RG_DIGEST_SIZE])
{
	uint8_t ephemeral_point[RG_POINT_SIZE],
		endorsement_point[RG_POINT_SIZE];
	const struct rg_span parts[] = {
		RG_SPAN_OF(kdf_counter),
		RG_SPAN(seed, RG_DIGEST_SIZE),
		RG_SPAN_OF(identity_label),
		RG_SPAN(ephemeral_point + 1, RG_COORDINATE_SIZE),
		RG_SPAN(endorsement_point + 1, RG_COORDINATE_SIZE),
	};
	EVP_PKEY *ephemeral = rg_p256_generate();
	int ret;

	rg_p256_get_point(ephemeral, ephemeral_point);
	rg_p256_get_point(key, endorsement_point);
	ret = rg_hpke_compute_dh(RG_KEM_P256, ephemeral,
				 RG_SPAN_OF(endorsement_point), seed);
	EVP_PKEY_free(ephemeral);
	rg_sha256_parts(seed, parts, ARRAY_SIZE(parts));
	put_tpm2b(put_tpm2b(out->secret, ephemeral_point + 1),
		  ephemeral_point + 1 + RG_COORDINATE_SIZE);
	out->size = 2 * TPM2B_DIGEST_SIZE;
	return ret;
}

static int encapsulate_seed(TPM2B_ENCRYPTED_SECRET *out, EVP_PKEY *key,
			    uint8_t seed[RG_DIGEST_SIZE])
{
	char curve[32];

	if (EVP_PKEY_is_a(key, "RSA"))
		return encapsulate_seed_rsa(out, key, seed);
	if (EVP_PKEY_get_group_name(key, curve, sizeof(curve), NULL) &&
	    !strcmp(curve, SN_X9_62_prime256v1))
		return encapsulate_seed_ecdh(out, key, seed);
	return rg_set_error(-EACCES,
			    "the endorsement key is neither RSA nor P-256");
}

static int encrypt_credential(uint8_t bytes[TPM2B_DIGEST_SIZE],
			      const uint8_t *key)
{
	static const uint8_t iv[CIPHER_KEY_SIZE];
	EVP_CIPHER_CTX *context = EVP_CIPHER_CTX_new();
	int len;
	const bool ok =
		context &&
		EVP_EncryptInit(context, EVP_aes_128_cfb128(), key, iv) &&
		EVP_EncryptUpdate(context, bytes, &len, bytes,
				  TPM2B_DIGEST_SIZE);

	EVP_CIPHER_CTX_free(context);
	return ok ? 0 :
		    rg_set_openssl_error(-EINVAL,
					 "cannot encrypt a credential");
}

int credential_make(struct credential *out, EVP_PKEY *key,
		    struct rg_span public, const uint8_t secret[RG_DIGEST_SIZE])
{
	uint8_t seed[RG_DIGEST_SIZE], derived_key[RG_DIGEST_SIZE];
	uint8_t name[RG_TPM_NAME_SIZE], tag[RG_DIGEST_SIZE];
	uint8_t *ciphertext = out->blob.credential + TPM2B_DIGEST_SIZE;
	const struct rg_span hmac_inputs[] = {
		RG_SPAN(ciphertext, TPM2B_DIGEST_SIZE), RG_SPAN_OF(name)
	};
	int ret = encapsulate_seed(&out->seed, key, seed);

	if (ret)
		return ret;
	rg_tpm_compute_name(name, public);
	derive_key(derived_key, seed, RG_SPAN_OF(storage_label),
		   RG_SPAN_OF(name), 8 * CIPHER_KEY_SIZE);
	put_tpm2b(ciphertext, secret);
	ret = encrypt_credential(ciphertext, derived_key);

	derive_key(derived_key, seed, RG_SPAN_OF(integrity_label),
		   RG_SPAN("", 0), 8 * RG_DIGEST_SIZE);
	compute_hmac(tag, derived_key, hmac_inputs, ARRAY_SIZE(hmac_inputs));
	put_tpm2b(out->blob.credential, tag);
	out->blob.size = 2 * TPM2B_DIGEST_SIZE;
	return ret;
}

// SPDX-License-Identifier: Apache-2.0
/* Random numbers, P-256 keys and signature verification, on OpenSSL. */
#include <openssl/core_names.h>
#include <openssl/ec.h>
#include <openssl/err.h>
#include <openssl/evp.h>
#include <openssl/rand.h>

#include "crypto.h"

int rg_set_openssl_error(int code, const char *message)
{
	const char *reason = ERR_reason_error_string(ERR_peek_last_error());

	ERR_clear_error();
	return rg_set_error(code, "%s%s%s", message, reason ? ": " : "",
			    reason ? reason : "");
}

/* For calls that fail only if memory runs out or OpenSSL is broken. */
static void require_success(bool succeeded, const char *message)
{
	if (!succeeded) {
		rg_set_openssl_error(-EIO, message);
		rg_die("%s", rg_get_error());
	}
}

void rg_get_random_bytes(void *out, size_t len)
{
	require_success(RAND_bytes_ex(NULL, out, len, 0) == 1,
			"cannot generate random bytes");
}

uint32_t rg_get_random_below(uint32_t bound)
{
	uint64_t value;

	/* The bias is below 2^-32. */
	rg_get_random_bytes(&value, sizeof(value));
	return value % bound;
}

EVP_PKEY *rg_p256_generate(void)
{
	EVP_PKEY *key = EVP_EC_gen("P-256");

	require_success(key, "cannot create a P-256 key");
	return key;
}

/*
 * Cached, because duplicating the parameters is cheaper than generating them.
 */
static EVP_PKEY *get_p256_parameters(void)
{
	static _Thread_local EVP_PKEY *parameters;
	EVP_PKEY_CTX *context;

	if (parameters)
		return parameters;
	context = EVP_PKEY_CTX_new_from_name(NULL, "EC", NULL);
	require_success(context && EVP_PKEY_paramgen_init(context) == 1 &&
				EVP_PKEY_CTX_set_group_name(context, "P-256") ==
					1 &&
				EVP_PKEY_paramgen(context, &parameters) == 1,
			"P-256 is not available");
	EVP_PKEY_CTX_free(context);
	return parameters;
}

EVP_PKEY *rg_p256_from_point(const uint8_t point[RG_POINT_SIZE])
{
	EVP_PKEY *key = EVP_PKEY_dup(get_p256_parameters());

	require_success(key, "cannot create a P-256 key");
	if (point[0] == POINT_CONVERSION_UNCOMPRESSED &&
	    EVP_PKEY_set1_encoded_public_key(key, point, RG_POINT_SIZE) == 1)
		return key;
	EVP_PKEY_free(key);
	rg_set_openssl_error(-EINVAL, "the public key is not a P-256 point");
	return NULL;
}

int rg_p256_check_point(const uint8_t point[RG_POINT_SIZE])
{
	static _Thread_local EC_GROUP *group;
	EC_POINT *decoded;
	bool valid;

	group = group ?: EC_GROUP_new_by_curve_name(NID_X9_62_prime256v1);
	decoded = group ? EC_POINT_new(group) : NULL;
	require_success(decoded, "P-256 is not available");
	valid = point[0] == POINT_CONVERSION_UNCOMPRESSED &&
		EC_POINT_oct2point(group, decoded, point, RG_POINT_SIZE, NULL);
	EC_POINT_free(decoded);
	return valid ? 0 :
		       rg_set_openssl_error(
			       -EINVAL, "the public key is not a P-256 point");
}

void rg_p256_get_point(const EVP_PKEY *key, uint8_t point[RG_POINT_SIZE])
{
	size_t len;

	require_success(EVP_PKEY_get_octet_string_param(
				key, OSSL_PKEY_PARAM_ENCODED_PUBLIC_KEY, point,
				RG_POINT_SIZE, &len) &&
				len == RG_POINT_SIZE,
			"the key to export is not a P-256 key");
}

void rg_ecdsa_to_der(struct rg_buf *der, struct rg_span r, struct rg_span s)
{
	ECDSA_SIG *signature = ECDSA_SIG_new();
	uint8_t *out;

	require_success(
		signature &&
			ECDSA_SIG_set0(signature,
				       BN_bin2bn(r.data, (int)r.len, NULL),
				       BN_bin2bn(s.data, (int)s.len, NULL)),
		"cannot encode an ECDSA signature");
	out = rg_buf_reserve(der, i2d_ECDSA_SIG(signature, NULL));
	der->len += i2d_ECDSA_SIG(signature, &out);
	ECDSA_SIG_free(signature);
}

bool rg_signature_is_valid(EVP_PKEY *key, const EVP_MD *md,
			   struct rg_span message, struct rg_span signature)
{
	EVP_MD_CTX *context = EVP_MD_CTX_new();
	const bool valid =
		context &&
		EVP_DigestVerifyInit(context, NULL, md, NULL, key) == 1 &&
		EVP_DigestVerify(context, signature.data, signature.len,
				 message.data, message.len) == 1;

	EVP_MD_CTX_free(context);
	ERR_clear_error();
	return valid;
}

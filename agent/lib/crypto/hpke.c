// SPDX-License-Identifier: Apache-2.0
/* HPKE's key encapsulation and key schedule, which OpenSSL 3.0 lacks. */
#include <string.h>

#include <openssl/core_names.h>
#include <openssl/ec.h>
#include <openssl/evp.h>
#include <openssl/kdf.h>

#include "hpke.h"

#define KDF_HKDF_SHA256 1
#define EMPTY_SPAN RG_SPAN("", 0)
#define BE16(value) (uint8_t)((value) >> 8), (uint8_t)(value)

static OSSL_PARAM make_octet_param(const char *name, struct rg_span bytes)
{
	return OSSL_PARAM_construct_octet_string(name, (void *)bytes.data,
						 bytes.len);
}

static void run_hkdf(int mode, uint8_t *out, size_t len, struct rg_span salt,
		     struct rg_span key, struct rg_span info)
{
	static EVP_KDF *kdf;
	const OSSL_PARAM params[] = {
		OSSL_PARAM_construct_int(OSSL_KDF_PARAM_MODE, &mode),
		OSSL_PARAM_construct_utf8_string(OSSL_KDF_PARAM_DIGEST,
						 "SHA256", 0),
		make_octet_param(OSSL_KDF_PARAM_SALT, salt),
		make_octet_param(OSSL_KDF_PARAM_KEY, key),
		make_octet_param(OSSL_KDF_PARAM_INFO, info),
		OSSL_PARAM_END,
	};
	EVP_KDF_CTX *context;

	if (!kdf)
		kdf = EVP_KDF_fetch(NULL, OSSL_KDF_NAME_HKDF, NULL);
	context = EVP_KDF_CTX_new(kdf);
	if (!context || (len && EVP_KDF_derive(context, out, len, params) <= 0))
		rg_die("OpenSSL cannot run HKDF");
	EVP_KDF_CTX_free(context);
}

void rg_hkdf_derive(uint8_t *out, size_t len, struct rg_span salt,
		    struct rg_span ikm, struct rg_span info)
{
	run_hkdf(EVP_KDF_HKDF_MODE_EXTRACT_AND_EXPAND, out, len, salt, ikm,
		 info);
}

struct suite_id {
	uint8_t bytes[10];
	size_t len;
};

static struct suite_id get_kem_suite_id(uint16_t kem)
{
	return (struct suite_id){ { 'K', 'E', 'M', BE16(kem) }, 5 };
}

static struct suite_id get_hpke_suite_id(struct rg_hpke_suite suite)
{
	return (struct suite_id){ { 'H', 'P', 'K', 'E', BE16(suite.kem),
				    BE16(KDF_HKDF_SHA256), BE16(suite.aead) },
				  10 };
}

static void append_labeled(struct rg_buf *out, struct suite_id id,
			   const char *label, struct rg_span value)
{
	rg_buf_append_str(out, "HPKE-v1");
	rg_buf_append(out, RG_SPAN(id.bytes, id.len));
	rg_buf_append_str(out, label);
	rg_buf_append(out, value);
}

static void labeled_extract(uint8_t prk[RG_SECRET_SIZE], struct suite_id id,
			    struct rg_span salt, const char *label,
			    struct rg_span ikm)
{
	rg_autobuf struct rg_buf input = {};

	append_labeled(&input, id, label, ikm);
	run_hkdf(EVP_KDF_HKDF_MODE_EXTRACT_ONLY, prk, RG_SECRET_SIZE, salt,
		 rg_buf_to_span(&input), EMPTY_SPAN);
}

static void labeled_expand(uint8_t *out, size_t len, struct suite_id id,
			   const uint8_t prk[RG_SECRET_SIZE], const char *label,
			   struct rg_span info)
{
	const uint8_t length[] = { BE16(len) };
	rg_autobuf struct rg_buf input = {};

	rg_buf_append(&input, RG_SPAN_OF(length));
	append_labeled(&input, id, label, info);
	run_hkdf(EVP_KDF_HKDF_MODE_EXPAND_ONLY, out, len, EMPTY_SPAN,
		 RG_SPAN(prk, RG_SECRET_SIZE), rg_buf_to_span(&input));
}

static EVP_PKEY *import_p256_pair(const BIGNUM *scalar, struct rg_span point)
{
	EVP_PKEY_CTX *context = EVP_PKEY_CTX_new_from_name(NULL, "EC", NULL);
	uint8_t native[RG_SECRET_SIZE];
	OSSL_PARAM params[] = {
		OSSL_PARAM_construct_utf8_string(OSSL_PKEY_PARAM_GROUP_NAME,
						 "P-256", 0),
		OSSL_PARAM_construct_BN(OSSL_PKEY_PARAM_PRIV_KEY, native,
					sizeof(native)),
		make_octet_param(OSSL_PKEY_PARAM_PUB_KEY, point),
		OSSL_PARAM_END,
	};
	EVP_PKEY *key = NULL;

	if (context && BN_bn2nativepad(scalar, native, sizeof(native)) > 0 &&
	    EVP_PKEY_fromdata_init(context) > 0)
		EVP_PKEY_fromdata(context, &key, EVP_PKEY_KEYPAIR, params);
	explicit_bzero(native, sizeof(native));
	EVP_PKEY_CTX_free(context);
	return key;
}

/* Returns NULL if @secret is not a valid nonzero scalar. */
static EVP_PKEY *import_p256_private(struct rg_span secret)
{
	EC_GROUP *group = EC_GROUP_new_by_curve_name(NID_X9_62_prime256v1);
	BIGNUM *scalar = BN_bin2bn(secret.data, (int)secret.len, NULL);
	EC_POINT *point = group ? EC_POINT_new(group) : NULL;
	uint8_t encoded[RG_POINT_SIZE];
	EVP_PKEY *key = NULL;

	if (scalar && point && !BN_is_zero(scalar) &&
	    BN_cmp(scalar, EC_GROUP_get0_order(group)) < 0 &&
	    EC_POINT_mul(group, point, scalar, NULL, NULL, NULL) &&
	    EC_POINT_point2oct(group, point, POINT_CONVERSION_UNCOMPRESSED,
			       encoded, sizeof(encoded), NULL))
		key = import_p256_pair(scalar, RG_SPAN_OF(encoded));
	EC_POINT_free(point);
	BN_clear_free(scalar);
	EC_GROUP_free(group);
	return key;
}

static EVP_PKEY *import_p256_public(struct rg_span encoded)
{
	return rg_p256_from_point(encoded.data);
}

static EVP_PKEY *import_x25519_private(struct rg_span secret)
{
	return EVP_PKEY_new_raw_private_key(EVP_PKEY_X25519, NULL, secret.data,
					    secret.len);
}

static EVP_PKEY *import_x25519_public(struct rg_span encoded)
{
	return EVP_PKEY_new_raw_public_key(EVP_PKEY_X25519, NULL, encoded.data,
					   encoded.len);
}

static const struct kem {
	uint16_t id;
	size_t public_size;
	/* DeriveKeyPair()'s label and counter; only NIST curves retry. */
	const char *label;
	size_t counter_size;
	EVP_PKEY *(*import_private)(struct rg_span secret);
	EVP_PKEY *(*import_public)(struct rg_span encoded);
} kems[] = {
	{ RG_KEM_P256, RG_POINT_SIZE, "candidate", 1, import_p256_private,
	  import_p256_public },
	{ RG_KEM_X25519, 32, "sk", 0, import_x25519_private,
	  import_x25519_public },
};

static const struct kem *find_kem(uint16_t id)
{
	for (size_t i = 0; i < ARRAY_SIZE(kems); i++)
		if (kems[i].id == id)
			return &kems[i];
	rg_die("unknown KEM %u", id);
}

EVP_PKEY *rg_hpke_derive_key(uint16_t id, struct rg_span ikm,
			     struct rg_buf *public_key)
{
	uint8_t prk[RG_SECRET_SIZE], secret[RG_SECRET_SIZE];
	const struct kem *kem = find_kem(id);
	EVP_PKEY *key = NULL;
	size_t len;

	labeled_extract(prk, get_kem_suite_id(id), EMPTY_SPAN, "dkp_prk", ikm);
	for (uint8_t counter = 0; !key && counter < UINT8_MAX; counter++) {
		labeled_expand(secret, sizeof(secret), get_kem_suite_id(id),
			       prk, kem->label,
			       RG_SPAN(&counter, kem->counter_size));
		key = kem->import_private(RG_SPAN_OF(secret));
	}
	explicit_bzero(prk, sizeof(prk));
	explicit_bzero(secret, sizeof(secret));
	if (!key || !EVP_PKEY_get_octet_string_param(
			    key, OSSL_PKEY_PARAM_ENCODED_PUBLIC_KEY,
			    rg_buf_reserve(public_key, kem->public_size),
			    kem->public_size, &len))
		rg_die("OpenSSL cannot derive a key for KEM %u", id);
	public_key->len += len;
	return key;
}

int rg_hpke_compute_dh(uint16_t id, EVP_PKEY *key, struct rg_span peer,
		       uint8_t dh[RG_SECRET_SIZE])
{
	EVP_PKEY_CTX *context = EVP_PKEY_CTX_new_from_pkey(NULL, key, NULL);
	const struct kem *kem = find_kem(id);
	size_t len = RG_SECRET_SIZE;
	EVP_PKEY *peer_key = NULL;
	bool ok;

	if (peer.len == kem->public_size)
		peer_key = kem->import_public(peer);
	/*
	 * Importing checked that a P-256 point is on the curve, whose order is
	 * prime, and OpenSSL refuses an X25519 result of zero.
	 */
	ok = context && peer_key && EVP_PKEY_derive_init(context) > 0 &&
	     EVP_PKEY_derive_set_peer_ex(context, peer_key, 0) > 0 &&
	     EVP_PKEY_derive(context, dh, &len) > 0 && len == RG_SECRET_SIZE;
	EVP_PKEY_free(peer_key);
	EVP_PKEY_CTX_free(context);
	return ok ? 0 :
		    rg_set_openssl_error(-EINVAL,
					 "the peer's key is not valid");
}

static void derive_shared_secret(uint8_t shared[RG_SECRET_SIZE], uint16_t kem,
				 const uint8_t dh[RG_SECRET_SIZE],
				 struct rg_span enc, struct rg_span recipient)
{
	rg_autobuf struct rg_buf context = {};
	uint8_t prk[RG_SECRET_SIZE];

	rg_buf_append(&context, enc);
	rg_buf_append(&context, recipient);
	labeled_extract(prk, get_kem_suite_id(kem), EMPTY_SPAN, "eae_prk",
			RG_SPAN(dh, RG_SECRET_SIZE));
	labeled_expand(shared, RG_SECRET_SIZE, get_kem_suite_id(kem), prk,
		       "shared_secret", rg_buf_to_span(&context));
	explicit_bzero(prk, sizeof(prk));
}

void rg_hpke_init(struct rg_hpke *hpke, struct rg_hpke_suite suite,
		  const uint8_t dh[RG_SECRET_SIZE], struct rg_span enc,
		  struct rg_span recipient, struct rg_span info)
{
	size_t key_size = suite.aead == RG_AEAD_AES_128_GCM ? 16 : 32;
	/* key_schedule_context: the mode (0, base) and two hashes. */
	uint8_t context[1 + 2 * RG_SECRET_SIZE] = { 0 };
	struct suite_id id = get_hpke_suite_id(suite);
	struct {
		uint8_t shared[RG_SECRET_SIZE];
		uint8_t secret[RG_SECRET_SIZE];
		uint8_t key[RG_SECRET_SIZE];
		uint8_t nonce[RG_NONCE_SIZE];
	} secrets;

	derive_shared_secret(secrets.shared, suite.kem, dh, enc, recipient);
	labeled_extract(context + 1, id, EMPTY_SPAN, "psk_id_hash", EMPTY_SPAN);
	labeled_extract(context + 1 + RG_SECRET_SIZE, id, EMPTY_SPAN,
			"info_hash", info);
	labeled_extract(secrets.secret, id, RG_SPAN_OF(secrets.shared),
			"secret", EMPTY_SPAN);
	labeled_expand(secrets.key, key_size, id, secrets.secret, "key",
		       RG_SPAN_OF(context));
	labeled_expand(secrets.nonce, sizeof(secrets.nonce), id, secrets.secret,
		       "base_nonce", RG_SPAN_OF(context));
	labeled_expand(hpke->exporter_secret, RG_SECRET_SIZE, id,
		       secrets.secret, "exp", RG_SPAN_OF(context));
	hpke->suite = suite;
	rg_aead_init(&hpke->aead, suite.aead, secrets.key, secrets.nonce);
	explicit_bzero(&secrets, sizeof(secrets));
}

void rg_hpke_export(const struct rg_hpke *hpke, struct rg_span context,
		    uint8_t *out, size_t len)
{
	labeled_expand(out, len, get_hpke_suite_id(hpke->suite),
		       hpke->exporter_secret, "sec", context);
}

void rg_hpke_free(struct rg_hpke *hpke)
{
	rg_aead_free(&hpke->aead);
	explicit_bzero(hpke, sizeof(*hpke));
}

// SPDX-License-Identifier: Apache-2.0
/* Signing and verifying COSE_Sign1 messages. */
#include <string.h>

#include <openssl/ec.h>
#include <openssl/evp.h>

#include "lib/base/cbor.h"
#include "cose.h"

#define TAG_SIGN1 18
#define LABEL_ALG 1
#define LABEL_CRIT 2
#define ALG_ES256 (-7)
#define ALG_EDDSA (-8)
#define ALG_ES384 (-35)
#define ALG_ES512 (-36)
#define MAX_HEADERS 16
#define SCALAR_SIZE 32
#define SIGNATURE_SIZE 64
#define DER_SIGNATURE_MAX 72

/* 18([<<{1: -7}>>, {}, ... */
static const uint8_t canonical_prefix[] = { 0xd2, 0x84, 0x43, 0xa1,
					    0x01, 0x26, 0xa0 };
#define CANONICAL_PROTECTED_MAP RG_SPAN(canonical_prefix + 3, 3)

static void put_sig_structure(struct rg_buf *out, struct rg_span protected_map,
			      struct rg_span aad, struct rg_span payload)
{
	rg_cbor_put_array(out, 4);
	rg_cbor_put_str(out, "Signature1");
	rg_cbor_put_bytes(out, protected_map);
	rg_cbor_put_bytes(out, aad);
	rg_cbor_put_bytes(out, payload);
}

/* Half the order of P-256, rounded down. */
static const uint8_t half_order[SCALAR_SIZE] = {
	0x7f, 0xff, 0xff, 0xff, 0x80, 0x00, 0x00, 0x00, 0x7f, 0xff, 0xff,
	0xff, 0xff, 0xff, 0xff, 0xff, 0xde, 0x73, 0x7d, 0x56, 0xd3, 0x8b,
	0xcf, 0x42, 0x79, 0xdc, 0xe5, 0x61, 0x7e, 0x31, 0x92, 0xa8,
};

/* Both (r, s) and (r, -s) verify, so only the lower s is canonical. */
static bool is_low_s(const uint8_t s[SCALAR_SIZE])
{
	return memcmp(s, half_order, SCALAR_SIZE) <= 0;
}

/* Replaces a high @s with the curve's order minus @s. */
static void normalize_s(uint8_t s[SCALAR_SIZE])
{
	int carry = 1; /* the order is twice the half, plus one */

	if (is_low_s(s))
		return;
	for (int i = SCALAR_SIZE - 1; i >= 0; i--) {
		carry += 2 * half_order[i] - s[i];
		s[i] = carry & 0xff;
		carry >>= 8;
	}
}

static void sign_es256(uint8_t signature[SIGNATURE_SIZE], EVP_PKEY *key,
		       struct rg_span input)
{
	EVP_MD_CTX *context = EVP_MD_CTX_new();
	uint8_t der[DER_SIGNATURE_MAX];
	const uint8_t *next = der;
	size_t len = sizeof(der);
	ECDSA_SIG *pair = NULL;

	if (context &&
	    EVP_DigestSignInit(context, NULL, EVP_sha256(), NULL, key) > 0 &&
	    EVP_DigestSign(context, der, &len, input.data, input.len) > 0)
		pair = d2i_ECDSA_SIG(NULL, &next, (long)len);
	if (!pair ||
	    BN_bn2binpad(ECDSA_SIG_get0_r(pair), signature, SCALAR_SIZE) < 0 ||
	    BN_bn2binpad(ECDSA_SIG_get0_s(pair), signature + SCALAR_SIZE,
			 SCALAR_SIZE) < 0)
		rg_die("OpenSSL cannot create an ES256 signature");
	normalize_s(signature + SCALAR_SIZE);
	ECDSA_SIG_free(pair);
	EVP_MD_CTX_free(context);
}

void rg_cose_sign(struct rg_buf *out, EVP_PKEY *key, struct rg_span aad,
		  struct rg_span payload)
{
	rg_autobuf struct rg_buf input = {};
	uint8_t signature[SIGNATURE_SIZE];

	put_sig_structure(&input, CANONICAL_PROTECTED_MAP, aad, payload);
	sign_es256(signature, key, rg_buf_to_span(&input));
	rg_buf_append(out, RG_SPAN_OF(canonical_prefix));
	rg_cbor_put_bytes(out, payload);
	rg_cbor_put_bytes(out, RG_SPAN_OF(signature));
}

bool rg_cose_is_canonical(struct rg_span message)
{
	return message.len > sizeof(canonical_prefix) + SIGNATURE_SIZE &&
	       is_low_s(message.data + message.len - SCALAR_SIZE) &&
	       !memcmp(message.data, canonical_prefix,
		       sizeof(canonical_prefix));
}

/* The protected and unprotected headers, combined. */
struct headers {
	struct rg_span labels[MAX_HEADERS];
	size_t count;
	int64_t algorithm;
};

static bool is_label(struct rg_span label, uint8_t small_integer)
{
	return label.len == 1 && label.data[0] == small_integer;
}

/* Decodes one header map and adds it to @headers. */
static void get_headers(struct rg_cbor_reader *in, struct headers *headers)
{
	size_t count = rg_cbor_get_map(in, MAX_HEADERS - headers->count);

	while (count--) {
		struct rg_span label = rg_cbor_get_item(in);

		for (size_t i = 0; i < headers->count; i++)
			if (rg_span_equal(label, headers->labels[i]))
				rg_cbor_set_error(in, "a header is repeated");
		headers->labels[headers->count++] = label;
		if (is_label(label, LABEL_CRIT))
			rg_cbor_set_error(in,
					  "critical headers are not supported");
		if (is_label(label, LABEL_ALG))
			headers->algorithm = rg_cbor_get_int(in);
		else
			rg_cbor_get_item(in);
	}
}

static const EVP_MD *get_ecdsa_digest(int64_t algorithm)
{
	switch (algorithm) {
	case ALG_ES256:
		return EVP_sha256();
	case ALG_ES384:
		return EVP_sha384();
	case ALG_ES512:
		return EVP_sha512();
	default:
		return NULL;
	}
}

/* An ECDSA @signature is r followed by s, which OpenSSL needs as DER. */
static int check_signature(EVP_PKEY *key, int64_t algorithm,
			   struct rg_span input, struct rg_span signature)
{
	const size_t scalar_size = ((size_t)EVP_PKEY_get_bits(key) + 7) / 8;
	const EVP_MD *hash = get_ecdsa_digest(algorithm);
	rg_autobuf struct rg_buf der = {};

	if (hash && EVP_PKEY_is_a(key, "EC")) {
		if (signature.len != 2 * scalar_size)
			return rg_set_error(
				-EBADMSG,
				"the signature has %zu bytes, not %zu",
				signature.len, 2 * scalar_size);
		rg_ecdsa_to_der(&der, RG_SPAN(signature.data, scalar_size),
				RG_SPAN(signature.data + scalar_size,
					scalar_size));
		signature = rg_buf_to_span(&der);
	} else if (algorithm != ALG_EDDSA || !(EVP_PKEY_is_a(key, "ED25519") ||
					       EVP_PKEY_is_a(key, "ED448"))) {
		return rg_set_error(
			-EBADMSG,
			"algorithm %lld does not match the key's type",
			(long long)algorithm);
	}
	if (!rg_signature_is_valid(key, hash, input, signature))
		return rg_set_error(-EBADMSG, "the signature is not valid");
	return 0;
}

int rg_cose_verify(struct rg_span message, EVP_PKEY *key, struct rg_span aad,
		   struct rg_span *payload)
{
	struct rg_cbor_reader in = RG_CBOR_READER(message), protected_reader;
	rg_autobuf struct rg_buf input = {};
	struct rg_span protected_map, content, signature;
	struct headers headers = {};
	int err;

	if (rg_cbor_peek(&in) == RG_CBOR_TAG &&
	    rg_cbor_get_tag(&in) != TAG_SIGN1)
		rg_cbor_set_error(&in, "the tag is not %d", TAG_SIGN1);
	rg_cbor_get_tuple(&in, 4);
	protected_map = rg_cbor_get_bytes(&in);
	protected_reader = RG_CBOR_READER(protected_map);
	if (protected_map.len)
		get_headers(&protected_reader, &headers);
	err = rg_cbor_get_end(&protected_reader);
	if (err)
		return rg_prefix_error(err, "COSE_Sign1's protected headers");
	/* An empty map is signed as an empty string, in either encoding. */
	if (!headers.count)
		protected_map.len = 0;
	get_headers(&in, &headers);
	content = rg_cbor_get_bytes(&in);
	signature = rg_cbor_get_bytes(&in);
	err = rg_cbor_get_end(&in);
	if (err)
		return rg_prefix_error(err, "COSE_Sign1");

	put_sig_structure(&input, protected_map, aad, content);
	err = check_signature(key, headers.algorithm, rg_buf_to_span(&input),
			      signature);
	if (!err)
		*payload = content;
	return err;
}

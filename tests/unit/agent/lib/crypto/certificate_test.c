// SPDX-License-Identifier: Apache-2.0
/* Certificate parsing, for supported and unsupported key types. */
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <string.h>

#include <cmocka.h>
#include <openssl/pem.h>

#include "lib/crypto/certificate.h"
#include "lib/policy/trust.h"

static EVP_PKEY *generate_key(const char *type, const char *curve)
{
	EVP_PKEY_CTX *context = EVP_PKEY_CTX_new_from_name(NULL, type, NULL);
	EVP_PKEY *key = NULL;

	assert_int_equal(EVP_PKEY_keygen_init(context), 1);
	if (curve)
		EVP_PKEY_CTX_set_group_name(context, curve);
	assert_int_equal(EVP_PKEY_keygen(context, &key), 1);
	EVP_PKEY_CTX_free(context);
	return key;
}

static void append_certificate(struct rg_buf *der, EVP_PKEY *key,
			       EVP_PKEY *signer)
{
	X509 *certificate = X509_new();
	uint8_t *out;

	assert_true(X509_gmtime_adj(X509_getm_notBefore(certificate), 0) &&
		    X509_gmtime_adj(X509_getm_notAfter(certificate), 0) &&
		    X509_set_pubkey(certificate, key) &&
		    X509_sign(certificate, signer, NULL));
	out = rg_buf_reserve(der, i2d_X509(certificate, NULL));
	der->len += i2d_X509(certificate, &out);
	X509_free(certificate);
}

static void check_key_type(const char *type, const char *curve)
{
	EVP_PKEY *key = generate_key(type, curve);
	rg_autobuf struct rg_buf der = { 0 };
	X509 *parsed;

	append_certificate(&der, key, key);
	parsed = rg_certificate_parse(rg_buf_to_span(&der));
	assert_non_null(parsed);
	assert_int_equal(EVP_PKEY_eq(key, X509_get0_pubkey(parsed)), 1);
	assert_int_equal(X509_verify(parsed, X509_get0_pubkey(parsed)), 1);
	X509_free(parsed);

	der.data[der.len - 2] ^= 1;
	parsed = rg_certificate_parse(rg_buf_to_span(&der));
	assert_true(X509_verify(parsed, X509_get0_pubkey(parsed)) <= 0);
	X509_free(parsed);

	assert_null(rg_certificate_parse(RG_SPAN(der.data, der.len - 1)));
	rg_buf_append(&der, RG_SPAN("", 1));
	assert_null(rg_certificate_parse(rg_buf_to_span(&der)));
	EVP_PKEY_free(key);
}

static void test_certificate_supported_key_types_verify(void **state)
{
	check_key_type("RSA", NULL);
	check_key_type("RSA-PSS", NULL);
	check_key_type("EC", "P-256");
	check_key_type("EC", "P-384");
	check_key_type("ED25519", NULL);
	check_key_type("ED448", NULL);
}

static void test_certificate_unsupported_key_is_refused(void **state)
{
	EVP_PKEY *key = generate_key("X25519", NULL);
	EVP_PKEY *signer = generate_key("ED25519", NULL);
	rg_autobuf struct rg_buf der = { 0 }, text = { 0 };
	BIO *pem = BIO_new(BIO_s_mem());
	struct rg_trust *trust;
	char line[128];

	append_certificate(&der, key, signer);
	assert_null(rg_certificate_parse(rg_buf_to_span(&der)));
	PEM_write_bio(pem, PEM_STRING_X509, "", der.data, (long)der.len);
	rg_buf_append_str(
		&text,
		"version: 1\n"
		"log: {key: log.test+8c8fa914+AUIwZ4FQ2EVEgzPTHguvEyK7kMlh27U5Kv0vZhQbejXu}\n"
		"authorities:\n- |\n");
	while (BIO_gets(pem, line, sizeof(line)) > 0)
		rg_buf_printf(&text, "  %s", line);
	assert_true(rg_trust_parse(rg_buf_to_span(&text), &trust) < 0);
	assert_non_null(
		strstr(rg_get_error(), "the certificate's key is not RSA"));
	BIO_free(pem);
	EVP_PKEY_free(signer);
	EVP_PKEY_free(key);
}

int main(void)
{
	const struct CMUnitTest tests[] = {
		cmocka_unit_test(test_certificate_supported_key_types_verify),
		cmocka_unit_test(test_certificate_unsupported_key_is_refused),
	};

	return cmocka_run_group_tests(tests, NULL, NULL);
}

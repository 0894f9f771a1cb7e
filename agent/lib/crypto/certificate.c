// SPDX-License-Identifier: Apache-2.0
/* X.509 certificate parsing, from DER and from PEM. */
#include <openssl/err.h>
#include <openssl/pem.h>

#include "certificate.h"

/* With a NULL password, OpenSSL would prompt for one on an encrypted block. */
#define EMPTY_PASSWORD ""

bool rg_certificate_has_supported_key(const X509 *certificate)
{
	static const char *const types[] = { "RSA", "RSA-PSS", "EC", "ED25519",
					     "ED448" };
	const EVP_PKEY *key = X509_get0_pubkey(certificate);

	for (size_t i = 0; key && i < ARRAY_SIZE(types); i++)
		if (EVP_PKEY_is_a(key, types[i]))
			return true;
	ERR_clear_error();
	return false;
}

X509 *rg_certificate_parse(struct rg_span der)
{
	const uint8_t *end = der.data;
	X509 *certificate = der.len ? d2i_X509(NULL, &end, (long)der.len) :
				      NULL;

	if (certificate && end == der.data + der.len &&
	    rg_certificate_has_supported_key(certificate))
		return certificate;
	X509_free(certificate);
	ERR_clear_error();
	return NULL;
}

X509 *rg_certificate_read(BIO *pem)
{
	X509 *certificate = PEM_read_bio_X509(pem, NULL, NULL, EMPTY_PASSWORD);

	ERR_clear_error();
	return certificate;
}

void rg_certificate_digest_each(
	struct rg_span pem,
	void (*visit)(void *user_data, const uint8_t digest[RG_DIGEST_SIZE]),
	void *user_data)
{
	BIO *text = pem.len ? BIO_new_mem_buf(pem.data, (int)pem.len) : NULL;
	uint8_t digest[RG_DIGEST_SIZE], *der;
	long len;

	while (text && PEM_bytes_read_bio(&der, &len, NULL, PEM_STRING_X509,
					  text, NULL, EMPTY_PASSWORD)) {
		rg_sha256(digest, RG_SPAN(der, (size_t)len));
		OPENSSL_free(der);
		visit(user_data, digest);
	}
	BIO_free(text);
	ERR_clear_error();
}

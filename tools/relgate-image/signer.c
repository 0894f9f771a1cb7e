// SPDX-License-Identifier: Apache-2.0
/* Certificates and keys in PEM files, and signatures on modules. */
#include <endian.h>
#include <openssl/err.h>
#include <openssl/pem.h>
#include <string.h>

/* After pem.h, on which its declarations depend. */
#include <openssl/cms.h>

#include "lib/crypto/crypto.h"
#include "lib/fs/file.h"

#include "signer.h"

#define PEM_FILE_MAX ((size_t)16 * 1024 * 1024)
#define MODULE_MAGIC "~Module signature appended~\n"
#define MODULE_ID_PKCS7 2

/* The kernel's struct module_signature. */
struct module_trailer {
	uint8_t algorithm, hash, id_type, signer_len, key_id_len, pad[3];
	uint32_t signature_len; /* big-endian */
};

static void bio_freep(BIO **bio)
{
	BIO_free(*bio);
}

#define autobio RG_CLEANUP(bio_freep)

static BIO *new_memory_bio(const struct rg_buf *bytes)
{
	return BIO_new_mem_buf(bytes->len ? bytes->data : (const uint8_t *)"",
			       (int)bytes->len);
}

int certificates_load(const char *path, STACK_OF(X509) * out)
{
	rg_autobuf struct rg_buf text = { 0 };
	const int ret = rg_file_read(path, PEM_FILE_MAX, &text);
	autobio BIO *in = new_memory_bio(&text);
	X509 *certificate;
	size_t count = 0;

	if (ret)
		return ret;
	for (; (certificate = PEM_read_bio_X509(in, NULL, NULL, "")); count++)
		if (!sk_X509_push(out, certificate))
			rg_die("out of memory");
	if (!count ||
	    ERR_GET_REASON(ERR_peek_last_error()) != PEM_R_NO_START_LINE)
		return rg_set_error(
			-EINVAL,
			"%s has no PEM certificates, or a malformed one", path);
	ERR_clear_error();
	return 0;
}

/* OpenSSL prompts on the terminal for the pass phrase of an encrypted key. */
static int load_key(const char *path, EVP_PKEY **key)
{
	rg_autobuf struct rg_buf text = { 0 };
	const int ret = rg_file_read(path, PEM_FILE_MAX, &text);
	autobio BIO *in = new_memory_bio(&text);

	if (ret)
		return ret;
	*key = PEM_read_bio_PrivateKey(in, NULL, NULL, NULL);
	return *key ? 0 :
		      rg_set_error(-EINVAL,
				   "cannot read a PEM private key from %s",
				   path);
}

int signer_load(struct signer *signer, const char *certificate, const char *key)
{
	STACK_OF(X509) *certificates = sk_X509_new_null();
	int ret = certificates_load(certificate, certificates);

	signer->certificate = sk_X509_shift(certificates);
	sk_X509_pop_free(certificates, X509_free);
	ret = ret ?: load_key(key, &signer->key);
	if (!ret && !X509_check_private_key(signer->certificate, signer->key))
		return rg_set_error(-EINVAL, "%s is not the key of %s", key,
				    certificate);
	return ret;
}

void signer_free(struct signer *signer)
{
	X509_free(signer->certificate);
	EVP_PKEY_free(signer->key);
}

bool module_is_signed(struct rg_span module)
{
	const size_t len = strlen(MODULE_MAGIC);

	return module.len >= len &&
	       !memcmp(module.data + module.len - len, MODULE_MAGIC, len);
}

/*
 * Omits signed attributes, which include the signing time, and certificates,
 * which the kernel ignores. Returns the length of *@der, or -EINVAL.
 */
static int sign_detached(const struct signer *signer,
			 const struct rg_buf *bytes, uint8_t **der)
{
	const unsigned int flags = CMS_BINARY | CMS_DETACHED | CMS_NOATTR |
				   CMS_NOCERTS;
	CMS_ContentInfo *cms =
		CMS_sign(NULL, NULL, NULL, NULL, flags | CMS_PARTIAL);
	autobio BIO *in = new_memory_bio(bytes);
	int len = 0;

	if (cms &&
	    CMS_add1_signer(cms, signer->certificate, signer->key, EVP_sha256(),
			    flags) &&
	    CMS_final(cms, in, NULL, flags))
		len = i2d_CMS_ContentInfo(cms, der);
	CMS_ContentInfo_free(cms);
	return len > 0 ? len :
			 rg_set_openssl_error(-EINVAL, "cannot sign a module");
}

int signer_sign_module(const struct signer *signer, struct rg_buf *module)
{
	struct module_trailer trailer = { .id_type = MODULE_ID_PKCS7 };
	uint8_t *der = NULL;
	int len;

	if (!EVP_PKEY_is_a(signer->key, "RSA"))
		return rg_set_error(
			-EINVAL,
			"--module-key must be RSA: other signatures differ at each build");
	len = sign_detached(signer, module, &der);
	if (len < 0)
		return len;
	trailer.signature_len = htobe32(len);
	rg_buf_append(module, RG_SPAN(der, len));
	rg_buf_append(module, RG_SPAN(&trailer, sizeof(trailer)));
	rg_buf_append_str(module, MODULE_MAGIC);
	OPENSSL_free(der);
	return 0;
}

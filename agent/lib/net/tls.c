// SPDX-License-Identifier: Apache-2.0
/* TLS client configuration, and a lazily parsed store of the system's roots. */
#include <stdlib.h>

#include <openssl/ssl.h>
#include <openssl/x509v3.h>

#include "lib/crypto/certificate.h"
#include "lib/crypto/crypto.h"
#include "lib/fs/file.h"
#include "tls.h"

/* Stored as DER: parsed roots are five times larger, and a node uses few. */
struct root {
	unsigned long subject_hash;
	uint8_t *der;
	int len;
	X509 *parsed; /* NULL until a chain refers to this subject */
};

static struct root *roots;
static size_t root_count;

SSL_CTX *rg_tls_client_new(void)
{
	SSL_CTX *tls = SSL_CTX_new(TLS_client_method());

	if (!tls || !SSL_CTX_set_min_proto_version(tls, TLS1_2_VERSION) ||
	    !SSL_CTX_set_ciphersuites(tls, RG_TLS13_CIPHERS))
		rg_die("cannot create a TLS client context");
	SSL_CTX_set_security_level(tls, 2);
	SSL_CTX_set_verify(tls, SSL_VERIFY_PEER, NULL);
	/* A trust anchor may be an intermediate or the server's certificate. */
	X509_VERIFY_PARAM_set_flags(SSL_CTX_get0_param(tls),
				    X509_V_FLAG_PARTIAL_CHAIN);
	return tls;
}

bool rg_tls_expect_host(SSL *tls, const struct rg_url *url)
{
	X509_VERIFY_PARAM *parameters = SSL_get0_param(tls);

	if (url->host_is_address)
		return X509_VERIFY_PARAM_set1_ip_asc(parameters, url->host);
	X509_VERIFY_PARAM_set_hostflags(parameters,
					X509_CHECK_FLAG_NO_PARTIAL_WILDCARDS);
	return X509_VERIFY_PARAM_set1_host(parameters, url->host, 0) &&
	       SSL_set_tlsext_host_name(tls, url->host);
}

static unsigned long hash_subject(const X509_NAME *name)
{
	return X509_NAME_hash_ex(name, NULL, NULL, NULL);
}

static void add_root(const X509 *certificate)
{
	struct root root = { .subject_hash = hash_subject(
				     X509_get_subject_name(certificate)) };

	root.len = i2d_X509(certificate, &root.der);
	if (root.len <= 0)
		rg_die("cannot encode a root certificate");
	roots = rg_realloc_array(roots, root_count + 1, sizeof(*roots));
	roots[root_count++] = root;
}

static int read_roots(const char *path)
{
	rg_autobuf struct rg_buf pem = { 0 };
	int err = rg_file_read(path, RG_ROOTS_FILE_MAX, &pem);
	X509 *certificate;
	BIO *text;

	if (err)
		return err;
	text = BIO_new_mem_buf(rg_buf_to_str(&pem), (int)pem.len);
	while ((certificate = rg_certificate_read(text))) {
		add_root(certificate);
		X509_free(certificate);
	}
	if (!root_count || !BIO_eof(text))
		err = rg_set_error(
			-EINVAL, "%s is not a list of PEM certificates", path);
	BIO_free(text);
	while (err && root_count)
		OPENSSL_free(roots[--root_count].der);
	return err;
}

/*
 * Adds every root with @subject to the store, because several may share a
 * subject and OpenSSL searches only the store for the alternatives.
 */
static int find_root_by_subject(X509_LOOKUP *lookup, X509_LOOKUP_TYPE type,
				const X509_NAME *subject, X509_OBJECT *out)
{
	const unsigned long hash = hash_subject(subject);
	X509 *found = NULL;

	for (size_t i = 0; type == X509_LU_X509 && i < root_count; i++) {
		struct root *root = &roots[i];
		const uint8_t *der = root->der;

		if (root->subject_hash != hash)
			continue;
		root->parsed = root->parsed ?: d2i_X509(NULL, &der, root->len);
		if (root->parsed &&
		    !X509_NAME_cmp(X509_get_subject_name(root->parsed),
				   subject) &&
		    X509_STORE_add_cert(X509_LOOKUP_get_store(lookup),
					root->parsed))
			found = found ?: root->parsed;
	}
	return found && X509_OBJECT_set1_X509(out, found);
}

static X509_STORE *create_root_store(void)
{
	X509_LOOKUP_METHOD *method = X509_LOOKUP_meth_new("the system's roots");
	X509_STORE *store = X509_STORE_new();

	if (!method || !store ||
	    !X509_LOOKUP_meth_set_get_by_subject(method,
						 find_root_by_subject) ||
	    !X509_STORE_add_lookup(store, method))
		rg_die("cannot create the TLS root store");
	return store;
}

int rg_tls_trust_system(SSL_CTX *tls)
{
	static X509_STORE *store;

	if (!store) {
		const int err = read_roots(X509_get_default_cert_file());

		if (err)
			return err;
		store = create_root_store();
	}
	SSL_CTX_set1_cert_store(tls, store);
	return 0;
}

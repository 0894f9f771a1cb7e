// SPDX-License-Identifier: Apache-2.0
/*
 * The CA that lets callout terminate the app's TLS connections. Only sandboxes
 * trust it, and its key never leaves this process.
 */
#include <string.h>

#include <openssl/pem.h>
#include <openssl/ssl.h>
#include <openssl/x509v3.h>

#include "lib/net/tls.h"

#include "callout.h"

/*
 * TLS clients often print the issuer of a certificate that they reject, so the
 * CA's name tells the app's developer how to fix that error.
 */
#define CA_NAME "relgate records tool calls: trust SSL_CERT_FILE, do not pin"
#define LEAF_NAME "relgate tool path"
/*
 * Validity is unbounded because the keys last only as long as the process, and
 * the clock may not be set yet.
 */
#define NOT_BEFORE "20000101000000Z"
#define NOT_AFTER "99991231235959Z"

struct extension {
	int nid;
	const char *value;
};

static EVP_PKEY *ca_key, *leaf_key;
static X509 *ca_certificate;
static SSL_CTX *server_context;

static void check_openssl(bool succeeded)
{
	if (succeeded)
		return;
	rg_set_openssl_error(-EIO, "cannot create a certificate for apps");
	rg_die("%s", rg_get_error());
}

static void add_extension(X509 *certificate, const struct extension *definition)
{
	X509_EXTENSION *extension;
	X509V3_CTX context = { 0 };

	X509V3_set_ctx(&context, ca_certificate ?: certificate, certificate,
		       NULL, NULL, 0);
	extension = X509V3_EXT_nconf_nid(NULL, &context, definition->nid,
					 definition->value);
	check_openssl(extension && X509_add_ext(certificate, extension, -1));
	X509_EXTENSION_free(extension);
}

/* Signs with ca_key. The result is self-signed if ca_certificate is NULL. */
static X509 *issue_certificate(const char *name, EVP_PKEY *key,
			       const struct extension *extensions, size_t count)
{
	X509 *certificate = X509_new();
	uint64_t serial;

	rg_get_random_bytes(&serial, sizeof(serial));
	check_openssl(
		certificate && X509_set_version(certificate, X509_VERSION_3) &&
		ASN1_INTEGER_set_uint64(X509_get_serialNumber(certificate),
					serial | 1) &&
		ASN1_TIME_set_string_X509(X509_getm_notBefore(certificate),
					  NOT_BEFORE) &&
		ASN1_TIME_set_string_X509(X509_getm_notAfter(certificate),
					  NOT_AFTER) &&
		X509_NAME_add_entry_by_NID(X509_get_subject_name(certificate),
					   NID_commonName, MBSTRING_ASC,
					   (const uint8_t *)name, -1, -1, 0) &&
		X509_set_issuer_name(
			certificate,
			X509_get_subject_name(ca_certificate ?: certificate)) &&
		X509_set_pubkey(certificate, key));
	for (size_t i = 0; i < count; i++)
		add_extension(certificate, &extensions[i]);
	check_openssl(X509_sign(certificate, ca_key, EVP_sha256()) > 0);
	return certificate;
}

static X509 *issue_leaf_certificate(const struct rg_url *url)
{
	rg_autofree char *name = rg_asprintf(
		"%s:%s", url->host_is_address ? "IP" : "DNS", url->host);
	const struct extension extensions[] = {
		{ NID_basic_constraints, "critical,CA:FALSE" },
		{ NID_key_usage, "critical,digitalSignature" },
		{ NID_ext_key_usage, "serverAuth" },
		{ NID_subject_alt_name, name },
		{ NID_subject_key_identifier, "hash" },
		{ NID_authority_key_identifier, "keyid:always" },
	};

	return issue_certificate(LEAF_NAME, leaf_key, extensions,
				 ARRAY_SIZE(extensions));
}

static int on_server_name(SSL *tls, int *alert, void *unused)
{
	const char *name = SSL_get_servername(tls, TLSEXT_NAMETYPE_host_name);

	if (!name || client_check_server_name(SSL_get_app_data(tls), name))
		return SSL_TLSEXT_ERR_OK;
	*alert = SSL_AD_UNRECOGNIZED_NAME;
	return SSL_TLSEXT_ERR_ALERT_FATAL;
}

static int on_alpn(SSL *tls, const uint8_t **selected, uint8_t *selected_len,
		   const uint8_t *client_protocols,
		   unsigned int client_protocols_len, void *unused)
{
	return SSL_select_next_proto((uint8_t **)selected, selected_len,
				     (const uint8_t *)ALPN_HTTP2_OR_HTTP1,
				     strlen(ALPN_HTTP2_OR_HTTP1),
				     client_protocols, client_protocols_len) ==
			       OPENSSL_NPN_NEGOTIATED ?
		       SSL_TLSEXT_ERR_OK :
		       SSL_TLSEXT_ERR_NOACK;
}

/*
 * Session resumption is disabled: a cached session would retain a host name
 * after the request that used it has ended.
 */
static void create_server_context(void)
{
	server_context = SSL_CTX_new(TLS_server_method());
	check_openssl(
		server_context &&
		SSL_CTX_set_min_proto_version(server_context, TLS1_2_VERSION) &&
		SSL_CTX_set_ciphersuites(server_context, RG_TLS13_CIPHERS) &&
		SSL_CTX_set_num_tickets(server_context, 0));
	SSL_CTX_set_options(server_context,
			    SSL_OP_NO_TICKET | SSL_OP_CIPHER_SERVER_PREFERENCE);
	SSL_CTX_set_mode(server_context, SSL_MODE_NO_AUTO_CHAIN);
	SSL_CTX_set_session_cache_mode(server_context, SSL_SESS_CACHE_OFF);
	SSL_CTX_set_tlsext_servername_callback(server_context, on_server_name);
	SSL_CTX_set_alpn_select_cb(server_context, on_alpn, NULL);
}

void authority_init(struct rg_buf *pem)
{
	static const struct extension extensions[] = {
		{ NID_basic_constraints, "critical,CA:TRUE,pathlen:0" },
		{ NID_key_usage, "critical,keyCertSign,cRLSign" },
		{ NID_subject_key_identifier, "hash" },
	};
	BIO *pem_bio = BIO_new(BIO_s_mem());
	char *data;
	long len;

	ca_key = rg_p256_generate();
	leaf_key = rg_p256_generate();
	ca_certificate = issue_certificate(CA_NAME, ca_key, extensions,
					   ARRAY_SIZE(extensions));
	check_openssl(pem_bio && PEM_write_bio_X509(pem_bio, ca_certificate));
	len = BIO_get_mem_data(pem_bio, &data);
	rg_buf_append(pem, RG_SPAN(data, len));
	BIO_free(pem_bio);
	create_server_context();
}

SSL *authority_create_tls_server(struct client *client,
				 const struct rg_url *url, struct tool *tool)
{
	const bool is_cacheable = tool && tool_has_fixed_host(tool);
	X509 *certificate = is_cacheable && tool->certificate ?
				    tool->certificate :
				    issue_leaf_certificate(url);
	SSL *tls = SSL_new(server_context);

	check_openssl(
		tls &&
		SSL_use_cert_and_key(tls, certificate, leaf_key, NULL, 1) &&
		SSL_set_app_data(tls, client));
	if (is_cacheable)
		tool->certificate = certificate;
	else
		X509_free(certificate);
	SSL_set_accept_state(tls);
	return tls;
}

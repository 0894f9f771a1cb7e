/* SPDX-License-Identifier: Apache-2.0 */
/* TLS client configuration for the connections that a node makes. */
#ifndef RELGATE_NET_TLS_H
#define RELGATE_NET_TLS_H

#include <openssl/types.h>

#include "lib/base/url.h"

#define RG_TLS13_CIPHERS \
	"TLS_AES_128_GCM_SHA256:TLS_AES_256_GCM_SHA384:TLS_CHACHA20_POLY1305_SHA256"

/**
 * rg_tls_client_new() - create a client context for TLS 1.2 and later
 *
 * Return: a context that verifies its peers and has no trust anchors yet. The
 * caller frees it with SSL_CTX_free().
 */
SSL_CTX *rg_tls_client_new(void);

/**
 * rg_tls_trust_system() - trust the system's root certificates
 * @tls: a client context
 *
 * Only the first successful call reads a file, so a process makes that call
 * before it loses file system access.
 *
 * Return: 0, -EINVAL if the file is not a list of PEM certificates, or an error
 * of rg_file_read().
 */
int rg_tls_trust_system(SSL_CTX *tls);

/**
 * rg_tls_expect_host() - require a certificate that matches a URL's host
 * @tls: a client connection; SNI is set too, unless the host is an IP address
 * @url: the URL
 *
 * Return: false if OpenSSL failed.
 */
bool rg_tls_expect_host(SSL *tls, const struct rg_url *url);

#endif

// SPDX-License-Identifier: Apache-2.0
/* Converts callout's CA certificate to a JKS key store: Java cannot use PEM. */
#include <endian.h>
#include <string.h>

#include <openssl/evp.h>
#include <openssl/sha.h>

#include "lib/base/lines.h"
#include "lib/base/text.h"

#include "sandbox.h"

#define JKS_MAGIC 0xfeedfeed
#define JKS_VERSION 2
#define JKS_TRUSTED_CERTIFICATE 2
/*
 * The checksum starts from Java's usual password in UTF-16, and a fixed phrase.
 */
#define JKS_SALT "\0c\0h\0a\0n\0g\0e\0i\0tMighty Aphrodite"

static void append_be32(struct rg_buf *out, uint32_t value)
{
	const uint32_t big_endian = htobe32(value);

	rg_buf_append(out, RG_SPAN(&big_endian, sizeof(big_endian)));
}

static void append_java_string(struct rg_buf *out, const char *text)
{
	const uint16_t len = htobe16(strlen(text));

	rg_buf_append(out, RG_SPAN(&len, sizeof(len)));
	rg_buf_append_str(out, text);
}

/* Only decodes base64: root must not parse DER that comes from callout. */
static int decode_pem(struct rg_buf *der, struct rg_span pem)
{
	rg_autobuf struct rg_buf text = { 0 };
	struct rg_span line;

	while (rg_span_split(&pem, '\n', &line))
		if (!rg_span_skip_prefix(&line, "-----"))
			rg_buf_append(&text, line);
	return rg_buf_decode_base64(der, rg_buf_to_span(&text));
}

struct rg_span sandbox_get_java_store(struct rg_span ca)
{
	static struct rg_buf store;
	rg_autobuf struct rg_buf der = { 0 };
	uint8_t checksum[SHA_DIGEST_LENGTH];

	if (store.len || decode_pem(&der, ca) || !der.len)
		return rg_buf_to_span(&store);
	rg_buf_append(&store, RG_SPAN(JKS_SALT, sizeof(JKS_SALT) - 1));
	append_be32(&store, JKS_MAGIC);
	append_be32(&store, JKS_VERSION);
	append_be32(&store, 1); /* entries */
	append_be32(&store, JKS_TRUSTED_CERTIFICATE);
	append_java_string(&store, "relgate");
	append_be32(&store, 0); /* 64-bit creation time */
	append_be32(&store, 0);
	append_java_string(&store, "X.509");
	append_be32(&store, der.len);
	rg_buf_append(&store, rg_buf_to_span(&der));
	if (!EVP_Q_digest(NULL, "SHA1", NULL, store.data, store.len, checksum,
			  NULL))
		rg_die("cannot compute the Java key store's SHA-1 checksum");
	rg_buf_consume(&store, sizeof(JKS_SALT) - 1);
	rg_buf_append(&store, RG_SPAN_OF(checksum));
	return rg_buf_to_span(&store);
}

// SPDX-License-Identifier: Apache-2.0
/* Authenticated encryption of a sequence of messages under one key. */
#include <inttypes.h>
#include <limits.h>
#include <string.h>

#include <openssl/evp.h>

#include "aead.h"

/*
 * Up to this size, copying the parts costs less than an OpenSSL call for each.
 */
#define JOIN_MAX 4096

/* Caches each cipher, because a fetch costs more than encrypting a frame. */
static const EVP_CIPHER *find_cipher(uint16_t id)
{
	static struct {
		const char *name;
		EVP_CIPHER *cipher;
	} table[] = {
		[RG_AEAD_AES_128_GCM] = { "AES-128-GCM", NULL },
		[RG_AEAD_AES_256_GCM] = { "AES-256-GCM", NULL },
		[RG_AEAD_CHACHA20_POLY1305] = { "ChaCha20-Poly1305", NULL },
	};

	if (id >= ARRAY_SIZE(table) || !table[id].name)
		rg_die("unknown AEAD %u", id);
	if (!table[id].cipher)
		table[id].cipher = EVP_CIPHER_fetch(NULL, table[id].name, NULL);
	return table[id].cipher;
}

void rg_aead_init(struct rg_aead *aead, uint16_t id, const uint8_t *key,
		  const uint8_t base_nonce[RG_NONCE_SIZE])
{
	aead->cipher = EVP_CIPHER_CTX_new();
	if (!aead->cipher || !EVP_CipherInit_ex2(aead->cipher, find_cipher(id),
						 key, NULL, 1, NULL))
		rg_die("OpenSSL cannot set up AEAD %u", id);
	memcpy(aead->base_nonce, base_nonce, RG_NONCE_SIZE);
	aead->sequence = 0;
}

/* With a NULL @out, @in is associated data. */
static bool update_cipher(struct rg_aead *aead, uint8_t *out, struct rg_span in)
{
	int written;

	return !in.len || (in.len <= INT_MAX &&
			   EVP_CipherUpdate(aead->cipher, out, &written,
					    in.data, (int)in.len));
}

/* Sets only the nonce, which preserves the key schedule. */
static bool begin_message(struct rg_aead *aead, bool encrypt,
			  struct rg_span aad)
{
	uint8_t nonce[RG_NONCE_SIZE];

	memcpy(nonce, aead->base_nonce, sizeof(nonce));
	for (size_t i = 0; i < sizeof(aead->sequence); i++)
		nonce[sizeof(nonce) - 1 - i] ^=
			(uint8_t)(aead->sequence >> 8 * i);
	aead->sequence++;
	return EVP_CipherInit_ex2(aead->cipher, NULL, NULL, nonce, encrypt,
				  NULL) &&
	       update_cipher(aead, NULL, aad);
}

void rg_aead_seal(struct rg_aead *aead, struct rg_buf *out, struct rg_span aad,
		  const struct rg_span *parts, size_t count)
{
	bool ok = begin_message(aead, true, aad);
	size_t total = RG_TAG_SIZE;
	uint8_t *next;
	int written;

	for (size_t i = 0; i < count; i++)
		total += parts[i].len;
	next = rg_buf_reserve(out, total);
	for (size_t i = 0; i < count; i++) {
		if (total > JOIN_MAX)
			ok = ok && update_cipher(aead, next, parts[i]);
		else if (parts[i].len)
			memcpy(next, parts[i].data, parts[i].len);
		next += parts[i].len;
	}
	if (total <= JOIN_MAX) {
		uint8_t *joined = out->data + out->len;

		ok = ok && update_cipher(aead, joined,
					 RG_SPAN(joined, next - joined));
	}
	if (!ok || !EVP_CipherFinal_ex(aead->cipher, next, &written) ||
	    EVP_CIPHER_CTX_ctrl(aead->cipher, EVP_CTRL_AEAD_GET_TAG,
				RG_TAG_SIZE, next) <= 0)
		rg_die("OpenSSL cannot encrypt %zu bytes", total);
	out->len += total;
}

int rg_aead_open(struct rg_aead *aead, uint8_t *out, struct rg_span aad,
		 struct rg_span sealed)
{
	uint8_t tag[RG_TAG_SIZE];
	int written;

	if (sealed.len < RG_TAG_SIZE)
		return rg_set_error(
			-EBADMSG,
			"the ciphertext has %zu bytes, fewer than its %d-byte tag",
			sealed.len, RG_TAG_SIZE);
	sealed.len -= RG_TAG_SIZE;
	memcpy(tag, sealed.data + sealed.len, sizeof(tag));
	if (begin_message(aead, false, aad) &&
	    update_cipher(aead, out, sealed) &&
	    EVP_CIPHER_CTX_ctrl(aead->cipher, EVP_CTRL_AEAD_SET_TAG,
				RG_TAG_SIZE, tag) > 0 &&
	    EVP_CipherFinal_ex(aead->cipher, tag, &written))
		return 0;
	explicit_bzero(out, sealed.len);
	return rg_set_error(
		-EBADMSG,
		"AEAD authentication failed at sequence number %" PRIu64,
		aead->sequence - 1);
}

void rg_aead_free(struct rg_aead *aead)
{
	EVP_CIPHER_CTX_free(aead->cipher);
	explicit_bzero(aead, sizeof(*aead));
}

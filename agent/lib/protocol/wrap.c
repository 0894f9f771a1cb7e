// SPDX-License-Identifier: Apache-2.0
/*
 * The hello frame, and its wraps, which carry the data key to each candidate.
 */
#include <string.h>

#include <openssl/evp.h>

#include "channel.h"
#include "lib/crypto/hpke.h"
#include "rel.h"

#define HELLO_VERSION 1
#define WRAP_VERSION 1
#define SEALED_MAX 1024
#define HPKE_LABEL "relgate wrap 1"
#define EXPORT_CONTEXT rg_span_from_str("relgate response")

static const struct rg_hpke_suite suite = { RG_KEM_P256, RG_AEAD_AES_256_GCM };

void rg_compute_key_id(uint8_t id[RG_DIGEST_SIZE],
		       const uint8_t point[RG_POINT_SIZE])
{
	rg_sha256(id, RG_SPAN(point, RG_POINT_SIZE));
}

int rg_wrap_decode(struct rg_wrap *wrap, struct rg_span encoded)
{
	struct rg_cbor_reader in = RG_CBOR_READER(encoded);
	int err;

	rg_cbor_get_versioned(&in, WRAP_VERSION, 5);
	rg_cbor_get_fixed(&in, wrap->key_id, sizeof(wrap->key_id));
	rg_cbor_get_fixed(&in, wrap->enc, sizeof(wrap->enc));
	rg_cbor_get_fixed(&in, wrap->commitment, sizeof(wrap->commitment));
	wrap->sealed = rg_cbor_get_bytes(&in);
	wrap->encoded = encoded;
	if (wrap->enc[0] != 0x04)
		rg_cbor_set_error(
			&in,
			"enc starts with 0x%02x, expected an uncompressed point",
			wrap->enc[0]);
	if (wrap->sealed.len < RG_TAG_SIZE || wrap->sealed.len > SEALED_MAX)
		rg_cbor_set_error(
			&in, "the ciphertext has %zu bytes, expected %d to %d",
			wrap->sealed.len, RG_TAG_SIZE, SEALED_MAX);
	err = rg_cbor_get_end(&in);
	return err ? rg_prefix_error(err, "wrap") : 0;
}

void rg_hello_encode(struct rg_buf *out, const struct rg_span *wraps,
		     size_t count)
{
	rg_cbor_put_uint(out, RG_FRAME_HELLO);
	rg_cbor_put_array(out, 2);
	rg_cbor_put_uint(out, HELLO_VERSION);
	rg_cbor_put_array(out, count);
	for (size_t i = 0; i < count; i++)
		rg_cbor_put_bytes(out, wraps[i]);
}

static void get_wrap(struct rg_cbor_reader *in, struct rg_hello *hello,
		     size_t index)
{
	struct rg_span encoded = rg_cbor_get_bytes(in);
	struct rg_wrap *wrap = &hello->wraps[index];

	if (!in->error && rg_wrap_decode(wrap, encoded))
		rg_cbor_set_error(in, "%s", rg_get_error());
	for (size_t i = 0; i < index && !in->error; i++)
		if (!memcmp(hello->wraps[i].key_id, wrap->key_id,
			    RG_DIGEST_SIZE))
			rg_cbor_set_error(
				in, "wraps %zu and %zu have the same key ID", i,
				index);
}

int rg_hello_decode(struct rg_hello *hello, struct rg_span frame)
{
	struct rg_cbor_reader in = RG_CBOR_READER(frame);
	int err;

	rg_cbor_get_frame_type(&in, RG_FRAME_HELLO);
	rg_cbor_get_versioned(&in, HELLO_VERSION, 2);
	hello->count = rg_cbor_get_array(&in, RG_MAX_CANDIDATES);
	if (!hello->count)
		rg_cbor_set_error(&in, "the list of wraps is empty");
	for (size_t i = 0; i < hello->count; i++)
		get_wrap(&in, hello, i);
	err = rg_cbor_get_end(&in);
	return err ? rg_prefix_error(err, "hello") : 0;
}

/*
 * The service name and its CBOR header are padded to a fixed total, so that the
 * wrap's size does not reveal the service.
 */
static void encode_secrets(struct rg_buf *out,
			   const struct rg_request_secrets *secrets)
{
	static const uint8_t zeros[2 * RG_SERVICE_MAX];
	size_t start;

	rg_cbor_put_array(out, 5);
	rg_cbor_put_bytes(out, RG_SPAN_OF(secrets->data_key));
	rg_cbor_put_uint(out, secrets->time);
	rg_cbor_put_bypass(out, &secrets->bypass);
	start = out->len;
	rg_cbor_put_str(out, secrets->service);
	rg_cbor_put_bytes(out,
			  RG_SPAN(zeros, sizeof(zeros) - (out->len - start)));
}

static int decode_secrets(struct rg_request_secrets *secrets,
			  struct rg_span encoded)
{
	struct rg_cbor_reader in = RG_CBOR_READER(encoded);
	struct rg_span service;

	rg_cbor_get_tuple(&in, 5);
	rg_cbor_get_fixed(&in, secrets->data_key, sizeof(secrets->data_key));
	secrets->time = rg_cbor_get_uint(&in, INT64_MAX);
	rg_cbor_get_bypass(&in, &secrets->bypass);
	service = rg_cbor_get_text(&in);
	if (service.len > RG_SERVICE_MAX)
		rg_cbor_set_error(
			&in, "the service name is over the limit of %d bytes",
			RG_SERVICE_MAX);
	else if (service.len)
		memcpy(secrets->service, service.data, service.len);
	rg_cbor_get_bytes(&in);
	return rg_cbor_get_end(&in);
}

void rg_encapsulate(struct rg_encapsulation *out,
		    const uint8_t request_key[RG_POINT_SIZE])
{
	rg_autobuf struct rg_buf enc = {};
	EVP_PKEY *ephemeral;

	rg_get_random_bytes(out->dh, sizeof(out->dh));
	ephemeral = rg_hpke_derive_key(suite.kem, RG_SPAN_OF(out->dh), &enc);
	if (rg_hpke_compute_dh(suite.kem, ephemeral,
			       RG_SPAN(request_key, RG_POINT_SIZE), out->dh))
		rg_die("cannot encapsulate to a verified request key: %s",
		       rg_get_error());
	EVP_PKEY_free(ephemeral);
	memcpy(out->enc, enc.data, sizeof(out->enc));
}

static void init_hpke(struct rg_hpke *hpke,
		      const uint8_t request_key[RG_POINT_SIZE],
		      const uint8_t enc[RG_POINT_SIZE], const uint8_t dh[32],
		      const uint8_t commitment[RG_DIGEST_SIZE])
{
	uint8_t info[sizeof(HPKE_LABEL) - 1 + RG_DIGEST_SIZE] = HPKE_LABEL;

	memcpy(info + strlen(HPKE_LABEL), commitment, RG_DIGEST_SIZE);
	rg_hpke_init(hpke, suite, dh, RG_SPAN(enc, RG_POINT_SIZE),
		     RG_SPAN(request_key, RG_POINT_SIZE), RG_SPAN_OF(info));
}

void rg_wrap_seal(struct rg_buf *out, const uint8_t request_key[RG_POINT_SIZE],
		  const struct rg_encapsulation *session,
		  const uint8_t commitment[RG_DIGEST_SIZE],
		  struct rg_request_secrets *secrets)
{
	struct rg_span aad = RG_SPAN(commitment, RG_DIGEST_SIZE), part;
	rg_autobuf struct rg_buf plaintext = {}, sealed = {};
	struct rg_encapsulation new_session;
	size_t start = out->len;
	struct rg_hpke hpke;

	if (!session) {
		rg_encapsulate(&new_session, request_key);
		session = &new_session;
	}
	init_hpke(&hpke, request_key, session->enc, session->dh, commitment);
	explicit_bzero(new_session.dh, sizeof(new_session.dh));

	encode_secrets(&plaintext, secrets);
	part = rg_buf_to_span(&plaintext);
	rg_aead_seal(&hpke.aead, &sealed, aad, &part, 1);
	rg_hpke_export(&hpke, EXPORT_CONTEXT, secrets->response_secret,
		       sizeof(secrets->response_secret));
	rg_hpke_free(&hpke);

	rg_compute_key_id(secrets->key_id, request_key);
	rg_cbor_put_array(out, 5);
	rg_cbor_put_uint(out, WRAP_VERSION);
	rg_cbor_put_bytes(out, RG_SPAN_OF(secrets->key_id));
	rg_cbor_put_bytes(out, RG_SPAN_OF(session->enc));
	rg_cbor_put_bytes(out, aad);
	rg_cbor_put_bytes(out, rg_buf_to_span(&sealed));
	rg_sha256(secrets->request,
		  RG_SPAN(out->data + start, out->len - start));
}

/*
 * The request ID is the wrap's digest, so a wrap with any byte changed must not
 * open: the encoding is deterministic, and every field is authenticated here.
 */
int rg_wrap_open(const struct rg_wrap *wrap,
		 const uint8_t request_key[RG_POINT_SIZE], const uint8_t dh[32],
		 struct rg_request_secrets *out)
{
	rg_autobuf struct rg_buf plaintext = {};
	struct rg_hpke hpke;
	int err;

	memset(out, 0, sizeof(*out));
	rg_compute_key_id(out->key_id, request_key);
	if (memcmp(out->key_id, wrap->key_id, RG_DIGEST_SIZE) != 0)
		return rg_set_error(-EBADMSG,
				    "wrap: the key ID is for another key");
	rg_sha256(out->request, wrap->encoded);

	init_hpke(&hpke, request_key, wrap->enc, dh, wrap->commitment);
	rg_hpke_export(&hpke, EXPORT_CONTEXT, out->response_secret,
		       sizeof(out->response_secret));
	err = rg_aead_open(&hpke.aead,
			   rg_buf_reserve(&plaintext, wrap->sealed.len),
			   RG_SPAN_OF(wrap->commitment), wrap->sealed);
	rg_hpke_free(&hpke);
	if (!err) {
		plaintext.len = wrap->sealed.len - RG_TAG_SIZE;
		err = decode_secrets(out, rg_buf_to_span(&plaintext));
	}
	if (!err)
		return 0;
	explicit_bzero(out, sizeof(*out));
	return rg_prefix_error(err, "wrap");
}

// SPDX-License-Identifier: Apache-2.0
/*
 * Arbitrary plaintext in a correctly encrypted wrap, which anyone can make. If
 * it opens, a round trip must not change it. The input is also parsed as the
 * value of RG_HEADER_BYPASS.
 */
#include "lib/crypto/hpke.h"
#include "lib/protocol/channel.h"

#include "fuzz.h"

#define LABEL "relgate wrap 1"

/* The shared secret is given, so the points need not be on the curve. */
static const struct rg_encapsulation session = { .enc = { 0x04 } };
static const uint8_t request_key[RG_POINT_SIZE] = { 0x04 };
static const uint8_t commitment[RG_DIGEST_SIZE];

static void seal_wrap(struct rg_buf *out, struct rg_span plaintext)
{
	static const uint8_t info[sizeof(LABEL) - 1 + sizeof(commitment)] =
		LABEL;
	const struct rg_hpke_suite suite = { RG_KEM_P256, RG_AEAD_AES_256_GCM };
	rg_autobuf struct rg_buf sealed = { 0 };
	uint8_t key_id[RG_DIGEST_SIZE];
	struct rg_hpke hpke;

	rg_hpke_init(&hpke, suite, session.dh, RG_SPAN_OF(session.enc),
		     RG_SPAN_OF(request_key), RG_SPAN_OF(info));
	rg_aead_seal(&hpke.aead, &sealed, RG_SPAN_OF(commitment), &plaintext,
		     1);
	rg_hpke_free(&hpke);
	rg_compute_key_id(key_id, request_key);
	rg_cbor_put_array(out, 5);
	rg_cbor_put_uint(out, 1);
	rg_cbor_put_bytes(out, RG_SPAN_OF(key_id));
	rg_cbor_put_bytes(out, RG_SPAN_OF(session.enc));
	rg_cbor_put_bytes(out, RG_SPAN_OF(commitment));
	rg_cbor_put_bytes(out, rg_buf_to_span(&sealed));
}

static int open_wrap(const struct rg_buf *encoded,
		     struct rg_request_secrets *secrets)
{
	struct rg_wrap wrap;

	return rg_wrap_decode(&wrap, rg_buf_to_span(encoded)) ?:
		       rg_wrap_open(&wrap, request_key, session.dh, secrets);
}

static void check_header(struct rg_span text)
{
	unsigned int directions, reparsed;

	if (rg_bypass_parse(text, &directions))
		return;
	if (rg_bypass_parse(rg_span_from_str(rg_bypass_get_name(directions)),
			    &reparsed))
		rg_die("%s", rg_get_error());
	assert(reparsed == directions);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
	rg_autobuf struct rg_buf wrap = { 0 };
	struct rg_request_secrets secrets, reparsed;

	check_header(RG_SPAN(data, size));
	seal_wrap(&wrap, RG_SPAN(data, size));
	if (open_wrap(&wrap, &secrets))
		return 0;
	wrap.len = 0;
	rg_wrap_seal(&wrap, request_key, &session, commitment, &secrets);
	if (open_wrap(&wrap, &reparsed))
		rg_die("%s", rg_get_error());
	assert(rg_span_equal(RG_SPAN(&secrets, sizeof(secrets)),
			     RG_SPAN(&reparsed, sizeof(reparsed))));
	return 0;
}

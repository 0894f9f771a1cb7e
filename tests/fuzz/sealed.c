// SPDX-License-Identifier: Apache-2.0
/*
 * Arbitrary plaintext in correctly encrypted frames. For each frame, the input
 * has a length byte and that much plaintext. The reader must return parts only
 * in a valid sequence.
 */
#include <openssl/evp.h>
#include <sys/param.h>

#include "fuzz.h"
#include "lib/protocol/channel_private.h"

static void seal_frames(struct rg_channel *writer, struct rg_span rest,
			struct rg_buf *frames)
{
	while (rest.len) {
		const struct rg_span plaintext =
			RG_SPAN(rest.data + 1, MIN(rest.data[0], rest.len - 1));

		rg_frame_begin(frames, 1 + plaintext.len + RG_TAG_SIZE);
		rg_cbor_put_uint(frames, RG_FRAME_SEALED);
		rg_aead_seal(&writer->sealer, frames, RG_SPAN(NULL, 0),
			     &plaintext, 1);
		rest = RG_SPAN(plaintext.data + plaintext.len,
			       rest.len - 1 - plaintext.len);
	}
}

static void read_all(struct rg_channel *reader, struct rg_buf *frames)
{
	bool has_started = false, has_ended = false;
	struct rg_message_part part;

	while (!rg_channel_read(reader, frames, &part) &&
	       part.kind != RG_MESSAGE_PART_NONE) {
		if (part.kind == RG_MESSAGE_PART_ENTRY)
			continue;
		assert(!has_ended);
		if (part.kind == RG_MESSAGE_PART_HEAD)
			assert(!has_started && !rg_head_check(part.head));
		else
			assert(has_started ||
			       part.kind == RG_MESSAGE_PART_ABORT);
		has_started = true;
		has_ended = part.kind == RG_MESSAGE_PART_END ||
			    part.kind == RG_MESSAGE_PART_ABORT;
	}
	assert(!rg_channel_is_finalized(reader));
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
	static struct rg_encapsulation session;
	static struct rg_policy policy;
	static struct rg_node node = { .policy = &policy };
	static EVP_PKEY *key;
	const struct rg_channel_options options = { .session = &session };
	const struct rg_node *candidate = &node;
	rg_autobuf struct rg_buf upstream = { 0 }, downstream = { 0 };
	struct rg_channel *client, *server;
	struct rg_request_secrets secrets;
	struct rg_hello hello;
	struct rg_span frame;

	if (!key) {
		key = rg_p256_generate();
		rg_p256_get_point(key, node.request_key);
		rg_p256_get_point(key, node.signing_key);
		rg_encapsulate(&session, node.request_key);
	}
	client = rg_channel_new_client(&candidate, 1, &options, &upstream);
	if (rg_frame_pop(&upstream, &frame) != 1 ||
	    rg_hello_decode(&hello, frame) ||
	    rg_wrap_open(hello.wraps, node.request_key, session.dh, &secrets))
		rg_die("%s", rg_get_error());
	server = rg_channel_accept(&secrets, &downstream);
	seal_frames(client, RG_SPAN(data, size), &upstream);
	seal_frames(server, RG_SPAN(data, size), &downstream);
	read_all(server, &upstream);
	read_all(client, &downstream);
	rg_channel_free(server);
	rg_channel_free(client);
	return 0;
}

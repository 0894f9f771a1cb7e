// SPDX-License-Identifier: Apache-2.0
/* Unauthenticated bytes, as a node or a client receives them. */
#include <string.h>

#include <openssl/evp.h>

#include "lib/protocol/channel.h"

#include "fuzz.h"

static void assert_nothing_is_read(struct rg_channel *channel,
				   struct rg_span bytes)
{
	rg_autobuf struct rg_buf in = { 0 };
	struct rg_message_part part;

	rg_buf_append(&in, bytes);
	if (!rg_channel_read(channel, &in, &part))
		assert(part.kind == RG_MESSAGE_PART_NONE);
	assert(!rg_channel_is_finalized(channel));
	rg_channel_free(channel);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
	static struct rg_policy policy;
	static struct rg_node node = { .policy = &policy };
	static EVP_PKEY *key;
	const struct rg_node *candidates[] = { &node, &node };
	const struct rg_span bytes = RG_SPAN(data, size);
	rg_autobuf struct rg_buf out = { 0 };
	struct rg_request_secrets secrets = { 0 };
	struct rg_hello hello;
	struct rg_route route;
	struct rg_nack nack;
	struct rg_span frame;

	if (!key) {
		key = rg_p256_generate();
		rg_p256_get_point(key, node.request_key);
		rg_p256_get_point(key, node.signing_key);
	}
	assert_nothing_is_read(rg_channel_accept(&secrets, &out), bytes);
	assert_nothing_is_read(
		rg_channel_new_client(candidates, ARRAY_SIZE(candidates),
				      &(struct rg_channel_options){ 0 }, &out),
		bytes);
	if (rg_frame_peek(bytes, RG_HELLO_MAX, &frame) <= 0)
		return 0;
	if (!rg_route_decode(&route, frame)) {
		out.len = 0;
		rg_route_append(&out, &route);
		assert(!memcmp(out.data, data, out.len));
	}
	if (!rg_nack_decode(&nack, frame))
		assert(rg_nack_check(&nack, &node));
	if (rg_hello_decode(&hello, frame))
		return 0;
	for (size_t i = 0; i < hello.count; i++) {
		const int err = rg_wrap_open(&hello.wraps[i], node.request_key,
					     node.signing_key, &secrets);

		assert(err);
	}
	return 0;
}

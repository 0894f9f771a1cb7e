/* SPDX-License-Identifier: Apache-2.0 */
/* A client and three candidates, whose frames a test can inspect and edit. */
#ifndef RELGATE_PROTOCOL_CHANNEL_FIXTURE_H
#define RELGATE_PROTOCOL_CHANNEL_FIXTURE_H

#include <setjmp.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include <cmocka.h>
#include <openssl/evp.h>

#include "lib/crypto/hpke.h"
#include "lib/protocol/channel.h"
#include "lib/protocol/rel.h"

#define NODE_COUNT 3
#define NOW 1800000031

struct peer {
	struct rg_node node;
	EVP_PKEY *request_key;
	EVP_PKEY *signing_key;
	struct rg_request_secrets secrets;
	struct rg_channel *channel;
	struct rg_chain chain;
};

static struct fixture {
	struct rg_policy policy;
	struct peer peers[NODE_COUNT];
	struct rg_channel *client;
	struct rg_buf upstream, hello_frame;
	struct rg_hello hello;
	struct rg_buf pending_entries;
	struct rg_buf downstream; /* from the nodes to the client */
	struct rg_buf body; /* collected by read_all() */
} fixture;

static const struct rg_head response_head = { .status = 200,
					      .length = RG_LENGTH_STREAMED };
static const struct rg_rel_event lookup_event = {
	.kind = RG_EVENT_LOOKUP,
	.lookup.name = { (const uint8_t *)"a.test", 6 },
};

static inline int open_wrap(struct peer *peer, const struct rg_wrap *wrap)
{
	uint8_t dh[RG_SECRET_SIZE];

	return rg_hpke_compute_dh(RG_KEM_P256, peer->request_key, RG_SPAN_OF(wrap->enc), dh) ?:
		       rg_wrap_open(wrap, peer->node.request_key, dh,
				    &peer->secrets);
}

static inline int set_up(void **state)
{
	const struct rg_channel_options options = { .service = "llm",
						    .now = NOW };
	const struct rg_node *nodes[NODE_COUNT];
	struct rg_span frame;

	fixture = (struct fixture){};
	rg_get_random_bytes(fixture.policy.digest, RG_DIGEST_SIZE);
	for (size_t i = 0; i < NODE_COUNT; i++) {
		struct peer *peer = &fixture.peers[i];

		peer->request_key = rg_p256_generate();
		peer->signing_key = rg_p256_generate();
		rg_p256_get_point(peer->request_key, peer->node.request_key);
		rg_p256_get_point(peer->signing_key, peer->node.signing_key);
		rg_get_random_bytes(peer->node.bundle_digest, RG_DIGEST_SIZE);
		snprintf(peer->node.name, sizeof(peer->node.name), "node%zu",
			 i);
		peer->node.policy = &fixture.policy;
		nodes[i] = &peer->node;
	}
	fixture.client = rg_channel_new_client(nodes, NODE_COUNT, &options,
					       &fixture.upstream);
	assert_int_equal(rg_frame_pop(&fixture.upstream, &frame), 1);
	rg_buf_append(&fixture.hello_frame, frame);
	assert_int_equal(rg_hello_decode(&fixture.hello,
					 rg_buf_to_span(&fixture.hello_frame)),
			 0);
	for (size_t i = 0; i < NODE_COUNT; i++)
		assert_int_equal(open_wrap(&fixture.peers[i],
					   &fixture.hello.wraps[i]),
				 0);
	return 0;
}

static inline int tear_down(void **state)
{
	for (size_t i = 0; i < NODE_COUNT; i++) {
		EVP_PKEY_free(fixture.peers[i].request_key);
		EVP_PKEY_free(fixture.peers[i].signing_key);
		rg_channel_free(fixture.peers[i].channel);
		rg_chain_free(&fixture.peers[i].chain);
	}
	rg_channel_free(fixture.client);
	rg_buf_free(&fixture.upstream);
	rg_buf_free(&fixture.hello_frame);
	rg_buf_free(&fixture.downstream);
	rg_buf_free(&fixture.body);
	return 0;
}

static inline void reset_fixture(void)
{
	tear_down(NULL);
	set_up(NULL);
}

static inline void expect_error(int err, const char *expected_error)
{
	if (err >= 0 || !strstr(rg_get_error(), expected_error))
		fail_msg("expected \"%s\", got \"%s\"", expected_error,
			 err < 0 ? rg_get_error() : "no error");
}

static inline struct peer *accept_request(size_t index)
{
	struct peer *peer = &fixture.peers[index];

	peer->channel = rg_channel_accept(&peer->secrets, &fixture.downstream);
	return peer;
}

static inline void send_part(struct peer *peer, enum rg_message_part_kind kind,
			     struct rg_span bytes)
{
	const struct rg_message_part part = { kind, &response_head, bytes };

	rg_channel_write(peer->channel, &fixture.downstream, &part);
}

/* The entry shares a frame with that of the next send_entry(). */
static inline void queue_entry(struct peer *peer,
			       const struct rg_rel_event *event)
{
	rg_autobuf struct rg_buf encoded = {}, entry = {};

	rg_rel_event_encode(&encoded, event);
	rg_chain_append(&peer->chain, &entry, rg_buf_to_span(&encoded));
	rg_chain_extend(&peer->chain, rg_buf_to_span(&entry));
	rg_buf_append(&fixture.pending_entries, rg_buf_to_span(&entry));
}

static inline void send_entry(struct peer *peer,
			      const struct rg_rel_event *event)
{
	queue_entry(peer, event);
	send_part(peer, RG_MESSAGE_PART_ENTRY,
		  rg_buf_to_span(&fixture.pending_entries));
	rg_buf_free(&fixture.pending_entries);
}

static inline struct rg_summary make_summary(const struct peer *peer)
{
	struct rg_summary summary = { .entries = peer->chain.entries };

	memcpy(summary.request, peer->secrets.request, RG_DIGEST_SIZE);
	memcpy(summary.bundle_digest, peer->node.bundle_digest, RG_DIGEST_SIZE);
	memcpy(summary.policy_digest, fixture.policy.digest, RG_DIGEST_SIZE);
	rg_chain_get_digest(summary.chain, &peer->chain);
	return summary;
}

static inline void sign_summary(struct rg_buf *out, const struct peer *signer,
				const struct rg_summary *summary)
{
	rg_autobuf struct rg_buf encoded = {};

	rg_summary_encode(&encoded, summary);
	rg_summary_sign(out, signer->signing_key, rg_buf_to_span(&encoded));
}

static inline void send_final_entry(struct peer *peer,
				    const struct peer *signer,
				    struct rg_summary summary)
{
	rg_autobuf struct rg_buf message = {};

	sign_summary(&message, signer, &summary);
	send_entry(peer, &(struct rg_rel_event){
				 .kind = RG_EVENT_FINAL,
				 .final = { true, rg_buf_to_span(&message) } });
}

static inline void send_nack(size_t index, size_t signer, bool declined)
{
	struct rg_summary summary = make_summary(&fixture.peers[index]);
	rg_autobuf struct rg_buf message = {}, frame = {};

	summary.declined = declined;
	sign_summary(&message, &fixture.peers[signer], &summary);
	rg_nack_encode(&frame, fixture.hello.wraps[index].encoded,
		       rg_buf_to_span(&message));
	rg_frame_append(&fixture.downstream, rg_buf_to_span(&frame));
}

/* Accepts, and sends everything but the final entry. */
static inline struct peer *send_response(size_t index)
{
	struct peer *peer = accept_request(index);

	send_entry(peer, &lookup_event);
	send_part(peer, RG_MESSAGE_PART_HEAD, RG_SPAN("", 0));
	send_part(peer, RG_MESSAGE_PART_BODY, rg_span_from_str("high "));
	send_part(peer, RG_MESSAGE_PART_BODY, rg_span_from_str("tide"));
	send_part(peer, RG_MESSAGE_PART_END, RG_SPAN("", 0));
	return peer;
}

static inline void send_finalized_response(size_t index)
{
	struct peer *peer = send_response(index);

	send_final_entry(peer, peer, make_summary(peer));
}

/* Returns the number of parts read, or an error. */
static inline int read_all(struct rg_channel *channel, struct rg_buf *in)
{
	struct rg_message_part part;
	int err, count = 0;

	while (!(err = rg_channel_read(channel, in, &part)) &&
	       part.kind != RG_MESSAGE_PART_NONE) {
		if (part.kind == RG_MESSAGE_PART_BODY)
			rg_buf_append(&fixture.body, part.bytes);
		count++;
	}
	return err ?: count;
}

static inline int read_downstream(void)
{
	return read_all(fixture.client, &fixture.downstream);
}

#define TEST(name) cmocka_unit_test_setup_teardown(name, set_up, tear_down)

#endif

// SPDX-License-Identifier: Apache-2.0
/* Wraps and frames at both ends of the channel, valid and tampered with. */
#include "lib/protocol/node_list.h"

#include "channel_fixture.h"

#define MAX_FRAMES 64

static void test_request_at_each_candidate_decrypts(void **state)
{
	const struct rg_head head = { .method = rg_span_from_str("POST"),
				      .target = rg_span_from_str("/q"),
				      .length = 5 };
	const struct rg_message_part parts[] = {
		{ .kind = RG_MESSAGE_PART_HEAD, .head = &head },
		{ .kind = RG_MESSAGE_PART_BODY,
		  .bytes = RG_SPAN("ti\0\0\0", 5) },
		{ .kind = RG_MESSAGE_PART_END },
	};

	for (size_t i = 0; i < ARRAY_SIZE(parts); i++)
		rg_channel_write(fixture.client, &fixture.upstream, &parts[i]);
	assert_null(
		memmem(fixture.upstream.data, fixture.upstream.len, "POST", 4));
	for (size_t i = 0; i < NODE_COUNT; i++) {
		rg_autobuf struct rg_buf copy = {};

		assert_string_equal(fixture.peers[i].secrets.service, "llm");
		assert_int_equal(fixture.peers[i].secrets.time, 1800000000);
		fixture.body.len = 0;
		rg_buf_append(&copy, rg_buf_to_span(&fixture.upstream));
		assert_int_equal(read_all(accept_request(i)->channel, &copy),
				 3);
		assert_true(rg_span_equal(rg_buf_to_span(&fixture.body),
					  parts[1].bytes));
	}
}

static void test_response_read_bytewise_is_finalized(void **state)
{
	rg_autobuf struct rg_buf in = {};
	int parts = 0;

	send_nack(0, 0, true);
	send_nack(2, 2, true);
	send_finalized_response(1);
	for (size_t i = 0; i < fixture.downstream.len; i++) {
		assert_false(rg_channel_is_finalized(fixture.client));
		rg_buf_append(&in, RG_SPAN(fixture.downstream.data + i, 1));
		parts += read_all(fixture.client, &in);
	}
	assert_int_equal(parts, 8);
	assert_true(rg_channel_is_finalized(fixture.client));
	assert_string_equal(rg_buf_to_str(&fixture.body), "high tide");
	assert_true(rg_span_equal(rg_channel_get_accepted_wrap(fixture.client),
				  fixture.hello.wraps[1].encoded));
}

static void test_part_larger_than_frame_is_reassembled(void **state)
{
	const size_t size = 3 * RG_FRAME_MAX + 1;
	rg_autofree uint8_t *large = rg_zalloc(RG_REL_ENTRY_MAX);
	struct rg_rel_event event = { .kind = RG_EVENT_BODY,
				      .body.bytes = RG_SPAN(large, size) };
	struct peer *peer = accept_request(0);

	rg_get_random_bytes(large, size / 2);
	send_entry(peer, &event);
	send_part(peer, RG_MESSAGE_PART_HEAD, RG_SPAN("", 0));
	send_part(peer, RG_MESSAGE_PART_BODY, event.body.bytes);
	assert_true(read_downstream() > 0);
	assert_true(
		rg_span_equal(rg_buf_to_span(&fixture.body), event.body.bytes));

	event.body.bytes.len = RG_REL_ENTRY_MAX;
	send_entry(peer, &event);
	expect_error(read_downstream(), "an entry is over the limit");
}

static void test_body_frame_of_any_token_has_fixed_size(void **state)
{
	static const uint8_t token[1023];
	struct peer *peer = accept_request(0);

	for (size_t len = 1; len <= sizeof(token); len++) {
		fixture.downstream.len = 0;
		send_part(peer, RG_MESSAGE_PART_BODY, RG_SPAN(token, len));
		assert_int_equal(fixture.downstream.len,
				 4 + 1 + 1024 + RG_TAG_SIZE);
	}
}

static void test_wrap_for_any_service_has_fixed_size(void **state)
{
	struct rg_request_secrets contents = { .time = NOW };

	for (size_t len = 0; len < RG_SERVICE_MAX; len++) {
		rg_autobuf struct rg_buf wrap = {};

		contents.service[len] = 'a';
		rg_wrap_seal(&wrap, fixture.peers[0].node.request_key, NULL,
			     fixture.policy.digest, &contents);
		assert_int_equal(wrap.len, fixture.hello.wraps[0].encoded.len);
	}
}

static void test_wraps_in_one_session_have_distinct_keys(void **state)
{
	const uint8_t *key = fixture.peers[0].node.request_key;
	struct rg_request_secrets sent[2] = {}, opened;
	struct rg_encapsulation session;
	struct rg_wrap wrap;

	rg_encapsulate(&session, key);
	for (uint8_t i = 0; i < 2; i++) {
		const uint8_t commitment[RG_DIGEST_SIZE] = { i };
		rg_autobuf struct rg_buf encoded = {};

		rg_wrap_seal(&encoded, key, &session, commitment, &sent[i]);
		assert_int_equal(
			rg_wrap_decode(&wrap, rg_buf_to_span(&encoded)), 0);
		assert_memory_equal(wrap.enc, session.enc, RG_POINT_SIZE);
		assert_int_equal(rg_wrap_open(&wrap, key, session.dh, &opened),
				 0);
		assert_memory_equal(opened.response_secret,
				    sent[i].response_secret, RG_SECRET_SIZE);
	}
	assert_memory_not_equal(sent[0].response_secret,
				sent[1].response_secret, RG_SECRET_SIZE);
}

static void test_wrap_with_modified_byte_fails(void **state)
{
	const struct rg_span valid = fixture.hello.wraps[0].encoded;

	for (size_t i = 0; i < valid.len; i++) {
		rg_autobuf struct rg_buf modified = {};
		struct rg_wrap wrap;

		rg_buf_append(&modified, valid);
		modified.data[i] ^= 1 << i % 8;
		assert_true(rg_wrap_decode(&wrap, rg_buf_to_span(&modified)) ||
			    open_wrap(&fixture.peers[0], &wrap));
	}
	expect_error(open_wrap(&fixture.peers[1], &fixture.hello.wraps[0]),
		     "for another key");
}

static void test_hello_malformed_fails(void **state)
{
	const struct rg_span wrap = fixture.hello.wraps[0].encoded;
	const struct rg_span duplicates[] = { wrap, wrap };
	const struct {
		struct rg_span frame;
		const char *expected_error;
	} cases[] = {
		{ RG_SPAN("", 0), "the end where an unsigned integer belongs" },
		{ RG_SPAN("\x03", 1), "frame type is 3, expected 1" },
		{ RG_SPAN("\x01\x82\x02\x80", 4), "encoding has version 2" },
		{ RG_SPAN("\x01\x82\x01\x80", 4),
		  "the list of wraps is empty" },
		{ RG_SPAN("\x01\x82\x01\x89", 4), "where the limit is 8" },
		{ RG_SPAN("\x01\x82\x01\x9f", 4), "indefinite" },
		{ RG_SPAN("\x01\x82\x01\x81\x41\x80", 6), "wrap: CBOR has 0" },
		{ RG_SPAN(fixture.hello_frame.data,
			  fixture.hello_frame.len - 1),
		  "cut short" },
	};
	rg_autobuf struct rg_buf frame = {};
	struct rg_hello hello;

	for (size_t i = 0; i < ARRAY_SIZE(cases); i++)
		expect_error(rg_hello_decode(&hello, cases[i].frame),
			     cases[i].expected_error);
	rg_hello_encode(&frame, duplicates, 2);
	expect_error(rg_hello_decode(&hello, rg_buf_to_span(&frame)),
		     "wraps 0 and 1 have the same key ID");
}

static void test_frame_malformed_fails(void **state)
{
	const struct {
		bool accepted;
		struct rg_span bytes;
		const char *expected_error;
	} cases[] = {
		{ false, RG_SPAN("HTTP", 4), "over the limit of 1048576" },
		{ false, RG_SPAN("\0\0\0\0", 4), "the accept frame: CBOR" },
		{ false, RG_SPAN("\0\0\0\1\3", 5),
		  "frame type is 3, expected 2" },
		{ false, RG_SPAN("\0\0\0\5\2\x83\2\x40\x40", 9), "version 2" },
		{ false, RG_SPAN("\0\0\0\2\4\x80", 6), "a NACK: CBOR has 0" },
		{ true, RG_SPAN("\0\0\0\0", 4),
		  "frame 0 is not a sealed frame" },
		{ true, RG_SPAN("\0\0\0\1\4", 5), "is not a sealed frame" },
		{ true, RG_SPAN("\0\0\0\2\3x", 6), "frame 0 does not decrypt" },
	};

	for (size_t i = 0; i < ARRAY_SIZE(cases); i++) {
		reset_fixture();
		if (cases[i].accepted)
			accept_request(0);
		rg_buf_append(&fixture.downstream, cases[i].bytes);
		expect_error(read_downstream(), cases[i].expected_error);
		/* An error is final. */
		send_finalized_response(1);
		expect_error(read_downstream(), cases[i].expected_error);
	}
}

static void test_parts_out_of_sequence_fail(void **state)
{
	static const enum rg_message_part_kind cases[][4] = {
		{ RG_MESSAGE_PART_BODY },
		{ RG_MESSAGE_PART_END },
		{ RG_MESSAGE_PART_HEAD, RG_MESSAGE_PART_HEAD },
		{ RG_MESSAGE_PART_HEAD, RG_MESSAGE_PART_END,
		  RG_MESSAGE_PART_BODY },
		{ RG_MESSAGE_PART_ABORT, RG_MESSAGE_PART_ABORT },
	};

	for (size_t i = 0; i < ARRAY_SIZE(cases); i++) {
		reset_fixture();
		accept_request(0);
		for (size_t p = 0; cases[i][p]; p++)
			send_part(&fixture.peers[0], cases[i][p],
				  rg_span_from_str("x"));
		expect_error(read_downstream(), "unexpected part of type");
	}
}

/* Rebuilds the response from the frames at @indexes, one digit for each. */
static void reorder_frames(const char *indexes)
{
	rg_autobuf struct rg_buf original = fixture.downstream;
	struct rg_span frames[MAX_FRAMES];
	size_t count = 0;

	while (rg_frame_pop(&original, &frames[count]) > 0)
		count++;
	assert_int_equal(count, 7);
	fixture.downstream = (struct rg_buf){};
	for (; *indexes; indexes++)
		rg_frame_append(&fixture.downstream, frames[*indexes - '0']);
}

static void test_frames_dropped_reordered_or_repeated_fail(void **state)
{
	static const struct {
		const char *indexes;
		const char *expected_error;
	} cases[] = {
		{ "023456", "frame 0 does not decrypt" },
		{ "012456", "frame 2 does not decrypt" },
		{ "0124356", "frame 2 does not decrypt" },
		{ "01233456", "frame 3 does not decrypt" },
		{ "123456", "the accept frame: frame type is 3" },
		{ "00123456", "the accept frame is repeated" },
		{ "01234566", "a frame follows the final entry" },
	};

	for (size_t i = 0; i < ARRAY_SIZE(cases); i++) {
		reset_fixture();
		send_finalized_response(0);
		reorder_frames(cases[i].indexes);
		expect_error(read_downstream(), cases[i].expected_error);
		assert_false(rg_channel_is_finalized(fixture.client));
	}
}

static void test_response_with_flipped_bit_is_not_finalized(void **state)
{
	unsigned int seed = 1;

	for (size_t round = 0; round < 150; round++) {
		size_t offset;

		reset_fixture();
		send_nack(1, 1, true);
		send_finalized_response(0);
		offset = rand_r(&seed) % fixture.downstream.len;
		fixture.downstream.data[offset] ^= 1 << rand_r(&seed) % 8;
		read_downstream();
		if (rg_channel_is_finalized(fixture.client))
			fail_msg("a change to byte %zu passed", offset);
	}
}

/* Candidate 1 knows the data key, but not candidate 0's response secret. */
static void test_response_impersonating_candidate_fails(void **state)
{
	memcpy(fixture.peers[1].secrets.request,
	       fixture.peers[0].secrets.request, RG_DIGEST_SIZE);
	send_finalized_response(1);
	expect_error(read_downstream(), "frame 0 does not decrypt");
}

static void test_response_to_other_request_fails(void **state)
{
	fixture.peers[0].secrets.request[0] ^= 1;
	send_finalized_response(0);
	expect_error(read_downstream(),
		     "no wrap of this request has the digest");
}

static void test_accept_from_two_candidates_fails(void **state)
{
	send_finalized_response(0);
	send_finalized_response(2);
	expect_error(read_downstream(),
		     "two candidates processed the request: node0 and node2");
	assert_false(rg_channel_is_finalized(fixture.client));
}

static void test_node_list_malformed_fails(void **state)
{
	struct rg_node_list list;

	expect_error(rg_node_list_decode(&list, rg_span_from_str("<html>")),
		     "the gateway's list of nodes");
	expect_error(rg_node_list_decode(&list,
					 RG_SPAN("\x82\x01\x19\xff\xff", 5)),
		     "where an array belongs");
	expect_error(rg_node_list_decode(&list,
					 RG_SPAN("\x82\x01\x99\xff\xff", 5)),
		     "where the limit is 4096");
}

int main(void)
{
	const struct CMUnitTest tests[] = {
		TEST(test_request_at_each_candidate_decrypts),
		TEST(test_response_read_bytewise_is_finalized),
		TEST(test_part_larger_than_frame_is_reassembled),
		TEST(test_body_frame_of_any_token_has_fixed_size),
		TEST(test_wrap_for_any_service_has_fixed_size),
		TEST(test_wraps_in_one_session_have_distinct_keys),
		TEST(test_wrap_with_modified_byte_fails),
		TEST(test_hello_malformed_fails),
		TEST(test_frame_malformed_fails),
		TEST(test_parts_out_of_sequence_fail),
		TEST(test_frames_dropped_reordered_or_repeated_fail),
		TEST(test_response_with_flipped_bit_is_not_finalized),
		TEST(test_response_impersonating_candidate_fails),
		TEST(test_response_to_other_request_fails),
		TEST(test_accept_from_two_candidates_fails),
		cmocka_unit_test(test_node_list_malformed_fails),
	};

	return cmocka_run_group_tests(tests, NULL, NULL);
}

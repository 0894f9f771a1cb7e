// SPDX-License-Identifier: Apache-2.0
/* A client's checks on the REL: entries, NACKs and a bypass. */
#include "channel_fixture.h"

static void test_nack_invalid_or_repeated_fails(void **state)
{
	send_nack(1, 2, true);
	expect_error(read_downstream(),
		     "NACK of node1: the final entry: the signat");
	reset_fixture();
	send_nack(1, 1, false);
	expect_error(read_downstream(),
		     "the summary states that the request was processed");
	reset_fixture();
	send_nack(1, 1, true);
	send_nack(1, 1, true);
	expect_error(read_downstream(), "node1 has already declined");
	reset_fixture();
	send_nack(1, 1, true);
	send_finalized_response(1);
	expect_error(read_downstream(), "node1 has already declined");
}

static void test_summary_with_any_wrong_field_fails(void **state)
{
	static const struct {
		size_t offset;
		const char *expected_error;
	} cases[] = {
		{ offsetof(struct rg_summary, declined), "was declined" },
		{ offsetof(struct rg_summary, request),
		  "request digest mismatch" },
		{ offsetof(struct rg_summary, bundle_digest),
		  "bundle digest mismatch" },
		{ offsetof(struct rg_summary, policy_digest),
		  "policy digest mismatch" },
		{ offsetof(struct rg_summary, chain), "other entries" },
		{ offsetof(struct rg_summary, entries), "other entries" },
		{ offsetof(struct rg_summary, grants), "but 0 are recorded" },
	};

	for (size_t i = 0; i < ARRAY_SIZE(cases); i++) {
		struct rg_summary summary;

		reset_fixture();
		summary = make_summary(send_response(0));
		((uint8_t *)&summary)[cases[i].offset] ^= 1;
		send_final_entry(&fixture.peers[0], &fixture.peers[0], summary);
		expect_error(read_downstream(), cases[i].expected_error);
	}
}

static void test_entry_invalid_fails(void **state)
{
	struct peer *peer = send_response(0);

	send_final_entry(peer, &fixture.peers[1], make_summary(peer));
	expect_error(read_downstream(), "the signature is not valid");
	reset_fixture();
	send_entry(send_response(0),
		   &(struct rg_rel_event){ .kind = RG_EVENT_FINAL });
	expect_error(read_downstream(),
		     "the final entry: the summary is not signed");
	reset_fixture();
	send_response(0)->chain.entries++;
	send_entry(peer, &lookup_event);
	expect_error(read_downstream(), "entry 1: unexpected entry index 2");
	reset_fixture();
	send_part(send_response(0), RG_MESSAGE_PART_ENTRY,
		  RG_SPAN("\x82\x01\x81\x01", 4));
	expect_error(read_downstream(), "an event of kind 1 has 1 items");
	reset_fixture();
	send_final_entry(accept_request(0), peer, make_summary(peer));
	expect_error(read_downstream(),
		     "the REL ends before the response does");
}

static void test_entries_in_one_frame_are_read_separately(void **state)
{
	struct peer *peer = send_response(0);

	assert_int_equal(read_downstream(), 5);
	queue_entry(peer, &lookup_event);
	queue_entry(peer, &lookup_event);
	send_final_entry(peer, peer, make_summary(peer));
	assert_int_equal(read_downstream(), 3);
	assert_true(rg_channel_is_finalized(fixture.client));
}

static void test_entries_frame_with_extra_or_missing_bytes_fails(void **state)
{
	rg_autobuf struct rg_buf message = {};
	struct peer *peer = send_response(0);
	const struct rg_summary summary = make_summary(peer);

	sign_summary(&message, peer, &summary);
	queue_entry(peer,
		    &(struct rg_rel_event){
			    .kind = RG_EVENT_FINAL,
			    .final = { true, rg_buf_to_span(&message) } });
	send_entry(peer, &lookup_event);
	/* A reader stops at the final entry, so that read must already fail. */
	for (int part = 0; part < 6; part++)
		rg_channel_read(fixture.client, &fixture.downstream,
				&(struct rg_message_part){});
	assert_false(rg_channel_is_finalized(fixture.client));
	expect_error(read_downstream(), "an entry follows the final one");

	reset_fixture();
	queue_entry(send_response(0), &lookup_event);
	send_part(peer, RG_MESSAGE_PART_ENTRY,
		  RG_SPAN(fixture.pending_entries.data,
			  fixture.pending_entries.len - 1));
	rg_buf_free(&fixture.pending_entries);
	expect_error(read_downstream(), "entry 1: CBOR is cut short");
	reset_fixture();
	send_part(send_response(0), RG_MESSAGE_PART_ENTRY, RG_SPAN("", 0));
	expect_error(read_downstream(), "entry 1: CBOR is cut short");
}

static void test_event_reserved_or_inexact_is_not_relayed(void **state)
{
	for (int kind = 0; kind <= RG_EVENT_BACKEND_DENIALS; kind++) {
		rg_autobuf struct rg_buf bytes = {};
		struct rg_rel_event event;
		size_t event_size;

		memset(&event, 0, sizeof(event));
		event.kind = kind;
		if (kind == RG_EVENT_BODY)
			event.body.bytes = rg_span_from_str("tides");
		rg_rel_event_encode(&bytes, &event);
		event_size = bytes.len;
		assert_int_equal(
			rg_rel_event_may_be_relayed(rg_buf_to_span(&bytes)),
			kind != RG_EVENT_CONNECTION &&
				kind != RG_EVENT_DENIED &&
				kind != RG_EVENT_FINAL &&
				kind != RG_EVENT_MEMBER &&
				kind != RG_EVENT_BACKEND_DENIALS);

		/* Every prefix of the event followed by a second entry. */
		rg_cbor_put_array(&bytes, 2);
		rg_cbor_put_uint(&bytes, 1);
		rg_rel_event_encode(
			&bytes,
			&(struct rg_rel_event){ .kind = RG_EVENT_CONNECTION });
		for (size_t len = 0; len <= bytes.len; len++)
			if (len != event_size &&
			    rg_rel_event_may_be_relayed(
				    RG_SPAN(bytes.data, len)))
				fail_msg("kind %d passed with %zu bytes of %zu",
					 kind, len, event_size);
	}
}

/*
 * The device requests the directions @requested, and candidate 0 records
 * @recorded. The worker gets the response key that candidate @key_source
 * derives.
 */
static struct peer start_bypass(unsigned int requested, unsigned int recorded,
				size_t key_source)
{
	struct rg_rel_event event = { .kind = RG_EVENT_ATTESTATION };
	struct rg_bypass *bypass = &event.attestation.bypass;
	struct rg_request_secrets secrets = fixture.peers[key_source].secrets;
	rg_autobuf struct rg_buf accept = {};
	struct rg_channel *channel;

	rg_get_random_bytes(bypass->nonce, sizeof(bypass->nonce));
	bypass->directions = requested;
	rg_channel_use_bypass(fixture.client, bypass);
	secrets.bypass.directions = requested;
	bypass->directions = recorded;
	send_entry(accept_request(0), &event);
	channel = rg_channel_accept(&secrets, &accept);
	rg_channel_get_bypass_key(channel, bypass->response_key);
	rg_channel_free(channel);
	fixture.peers[1].channel = rg_channel_new_bypass_server(bypass);
	return fixture.peers[1];
}

static struct peer start_bypass_worker(unsigned int requested,
				       unsigned int recorded)
{
	return start_bypass(requested, recorded, 0);
}

static void test_bypass_key_of_another_candidate_fails(void **state)
{
	struct peer worker =
		start_bypass(RG_BYPASS_RESPONSE, RG_BYPASS_RESPONSE, 2);

	send_part(&worker, RG_MESSAGE_PART_HEAD, RG_SPAN("", 0));
	expect_error(read_downstream(), "the bypass: frame 0 does not decrypt");
}

static void send_proxy_response(void)
{
	send_part(&fixture.peers[0], RG_MESSAGE_PART_HEAD, RG_SPAN("", 0));
	send_part(&fixture.peers[0], RG_MESSAGE_PART_BODY,
		  rg_span_from_str("the proxy's"));
	send_part(&fixture.peers[0], RG_MESSAGE_PART_END, RG_SPAN("", 0));
	send_final_entry(&fixture.peers[0], &fixture.peers[0],
			 make_summary(&fixture.peers[0]));
}

static void test_bypass_response_unfinished_is_not_finalized(void **state)
{
	struct peer worker =
		start_bypass_worker(RG_BYPASS_RESPONSE, RG_BYPASS_RESPONSE);

	send_part(&worker, RG_MESSAGE_PART_HEAD, RG_SPAN("", 0));
	send_proxy_response();
	send_part(&worker, RG_MESSAGE_PART_BODY,
		  rg_span_from_str("the worker's"));
	assert_int_equal(read_downstream(), 4);
	assert_false(rg_channel_is_finalized(fixture.client));
	send_part(&worker, RG_MESSAGE_PART_END, RG_SPAN("", 0));
	assert_int_equal(read_downstream(), 1);
	assert_true(rg_channel_is_finalized(fixture.client));
	assert_string_equal(rg_buf_to_str(&fixture.body), "the worker's");
}

static void test_bypass_direction_not_requested_fails(void **state)
{
	struct peer worker;

	start_bypass_worker(RG_BYPASS_REQUEST, RG_BYPASS_RESPONSE);
	expect_error(read_downstream(), "bypass (response) was not requested");
	reset_fixture();
	worker = start_bypass_worker(RG_BYPASS_REQUEST, RG_BYPASS_REQUEST);
	send_part(&worker, RG_MESSAGE_PART_HEAD, RG_SPAN("", 0));
	expect_error(read_downstream(), "is not a sealed frame");
}

static void test_bypass_entry_from_worker_fails(void **state)
{
	struct peer worker =
		start_bypass_worker(RG_BYPASS_RESPONSE, RG_BYPASS_RESPONSE);
	size_t start;

	rg_chain_copy(&worker.chain, &fixture.peers[0].chain);
	send_entry(&worker, &lookup_event);
	expect_error(read_downstream(),
		     "the bypass: unexpected part of type 5");
	rg_chain_free(&worker.chain);

	reset_fixture();
	worker = start_bypass_worker(RG_BYPASS_RESPONSE, RG_BYPASS_RESPONSE);
	start = fixture.downstream.len;
	send_entry(&worker, &lookup_event);
	fixture.downstream.data[start + sizeof(uint32_t)] = RG_FRAME_SEALED;
	expect_error(read_downstream(), "frame 1 does not decrypt");
	rg_chain_free(&worker.chain);
}

int main(void)
{
	const struct CMUnitTest tests[] = {
		TEST(test_nack_invalid_or_repeated_fails),
		TEST(test_summary_with_any_wrong_field_fails),
		TEST(test_entry_invalid_fails),
		TEST(test_entries_in_one_frame_are_read_separately),
		TEST(test_entries_frame_with_extra_or_missing_bytes_fails),
		cmocka_unit_test(test_event_reserved_or_inexact_is_not_relayed),
		TEST(test_bypass_response_unfinished_is_not_finalized),
		TEST(test_bypass_direction_not_requested_fails),
		TEST(test_bypass_key_of_another_candidate_fails),
		TEST(test_bypass_entry_from_worker_fails),
	};

	return cmocka_run_group_tests(tests, NULL, NULL);
}

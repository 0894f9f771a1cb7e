// SPDX-License-Identifier: Apache-2.0
/* The client's exchange, against the fixture's nodes. */
#include "lib/protocol/exchange.h"

#include "channel_fixture.h"

#define MAX_EVENTS 32
#define EXCHANGE_TEST(name) \
	cmocka_unit_test_setup_teardown(name, set_up, free_exchange)

static struct rg_exchange *exchange;

static const struct rg_head request_head = {
	.method = { (const uint8_t *)"POST", 4 },
	.target = { (const uint8_t *)"/", 1 },
	.length = RG_LENGTH_STREAMED,
};
static const struct rg_rel_event member_event = { .kind = RG_EVENT_MEMBER };
static const struct rg_message_part request_body = {
	.kind = RG_MESSAGE_PART_BODY,
	.bytes = { (const uint8_t *)"tides", 5 },
};

static int free_exchange(void **state)
{
	rg_exchange_free(exchange);
	exchange = NULL;
	return tear_down(state);
}

/* Moves the exchange's output to fixture.upstream, and returns its size. */
static size_t drain_output(void)
{
	const struct rg_span output = rg_exchange_get_output(exchange);

	rg_buf_append(&fixture.upstream, output);
	rg_exchange_consume_output(exchange, output.len);
	return output.len;
}

/* Each candidate opens its wrap. fixture.upstream keeps what follows it. */
static void start_exchange(size_t candidate_count, bool defer_request)
{
	const struct rg_node *nodes[NODE_COUNT];
	struct rg_span frame;

	for (size_t i = 0; i < NODE_COUNT; i++)
		nodes[i] = &fixture.peers[i].node;
	exchange = rg_exchange_new(&(struct rg_exchange_options){
		.candidates = nodes,
		.candidate_count = candidate_count,
		.channel.now = NOW,
		.head = &request_head,
		.defer_request = defer_request,
	});
	drain_output();
	assert_int_equal(rg_frame_pop(&fixture.upstream, &frame), 1);
	fixture.hello_frame.len = 0;
	rg_buf_append(&fixture.hello_frame, frame);
	frame = rg_buf_to_span(&fixture.hello_frame);
	assert_int_equal(rg_hello_decode(&fixture.hello, frame), 0);
	assert_int_equal(fixture.hello.count, candidate_count);
	for (size_t i = 0; i < candidate_count; i++)
		assert_int_equal(open_wrap(&fixture.peers[i],
					   &fixture.hello.wraps[i]),
				 0);
}

/* Appends a letter for each event to @trace. */
static int read_events(struct rg_buf *trace)
{
	static const char *const letters[] = {
		[RG_EXCHANGE_NACK] = "N",	  [RG_EXCHANGE_ACCEPTED] = "A",
		[RG_EXCHANGE_MEMBER_ENTRY] = "M", [RG_EXCHANGE_WRITABLE] = "W",
		[RG_EXCHANGE_ENTRY] = "E",	  [RG_EXCHANGE_RESPONSE] = "R",
		[RG_EXCHANGE_ABORTED] = "X",
	};
	struct rg_exchange_event event;
	int err;

	while (!(err = rg_exchange_read(exchange, &event)) &&
	       event.kind != RG_EXCHANGE_NEED_INPUT) {
		assert_in_range(trace->len, 0, MAX_EVENTS);
		rg_buf_append_str(trace, letters[event.kind]);
		if (event.part.kind == RG_MESSAGE_PART_BODY)
			rg_buf_append(&fixture.body, event.part.bytes);
	}
	assert_int_equal(event.kind, RG_EXCHANGE_NEED_INPUT);
	return err;
}

/* Feeds all that the nodes have sent. */
static void expect_events(const char *expected_trace, int expected_result)
{
	rg_autobuf struct rg_buf trace = {};

	rg_exchange_feed(exchange, rg_buf_to_span(&fixture.downstream));
	fixture.downstream.len = 0;
	assert_int_equal(read_events(&trace), expected_result);
	assert_string_equal(rg_buf_to_str(&trace), expected_trace);
}

static void test_request_written_in_parts_reaches_node(void **state)
{
	start_exchange(NODE_COUNT, false);
	assert_true(rg_exchange_is_writable(exchange));
	rg_exchange_write(exchange, &request_body);
	rg_exchange_write(exchange, &(struct rg_message_part){
					    .kind = RG_MESSAGE_PART_END });
	assert_false(rg_exchange_is_writable(exchange));
	assert_false(rg_exchange_get_state(exchange)->is_request_aborted);
	drain_output();
	assert_int_equal(drain_output(), 0);
	assert_int_equal(
		read_all(accept_request(2)->channel, &fixture.upstream), 3);
	assert_string_equal(rg_buf_to_str(&fixture.body), "tides");
}

static void test_request_aborted_is_not_writable(void **state)
{
	start_exchange(1, false);
	rg_exchange_write(exchange, &(struct rg_message_part){
					    .kind = RG_MESSAGE_PART_ABORT });
	assert_false(rg_exchange_is_writable(exchange));
	assert_true(rg_exchange_get_state(exchange)->is_request_aborted);
}

static void test_response_fed_bytewise_returns_each_event_once(void **state)
{
	rg_autobuf struct rg_buf trace = {};

	start_exchange(NODE_COUNT, false);
	send_nack(0, 0, true);
	send_nack(2, 2, true);
	send_finalized_response(1);
	for (size_t i = 0; i < fixture.downstream.len; i++) {
		assert_int_equal(rg_exchange_check_end(exchange), -EBADMSG);
		rg_exchange_feed(exchange,
				 RG_SPAN(fixture.downstream.data + i, 1));
		assert_int_equal(read_events(&trace), 0);
	}
	assert_string_equal(rg_buf_to_str(&trace), "NNAERRRRE");
	assert_string_equal(rg_buf_to_str(&fixture.body), "high tide");
	assert_true(rg_exchange_get_state(exchange)->is_response_ended);
	assert_int_equal(rg_exchange_check_end(exchange), 0);
}

static void test_accept_before_invalid_frame_is_reported(void **state)
{
	struct rg_exchange_event event;

	start_exchange(NODE_COUNT, false);
	accept_request(1);
	rg_frame_append(&fixture.downstream, rg_span_from_str("\3invalid"));
	rg_exchange_feed(exchange, rg_buf_to_span(&fixture.downstream));
	assert_int_equal(rg_exchange_read(exchange, &event), 0);
	assert_int_equal(event.kind, RG_EXCHANGE_ACCEPTED);
	assert_true(rg_span_equal(event.part.bytes,
				  fixture.hello.wraps[1].encoded));
	for (int i = 0; i < 2; i++)
		expect_error(rg_exchange_read(exchange, &event),
			     "frame 0 does not decrypt");
	assert_true(rg_exchange_get_state(exchange)->is_accepted);
}

static void test_response_aborted_is_finalized_by_final_entry(void **state)
{
	struct peer *peer;

	start_exchange(1, false);
	peer = accept_request(0);
	send_part(peer, RG_MESSAGE_PART_ABORT, rg_span_from_str("no model"));
	expect_events("AX", 0);
	assert_true(rg_exchange_get_state(exchange)->is_response_ended);
	assert_false(rg_exchange_is_finalized(exchange));
	send_final_entry(peer, peer, make_summary(peer));
	expect_events("E", 0);
	assert_true(rg_exchange_is_finalized(exchange));
}

static void test_end_with_trailing_bytes_fails(void **state)
{
	start_exchange(1, false);
	send_finalized_response(0);
	rg_buf_append(&fixture.downstream, RG_SPAN("\0", 1));
	expect_events("AERRRRE", 0);
	assert_int_equal(rg_exchange_check_end(exchange), -EPROTO);
}

static void test_deferred_request_starts_after_accept(void **state)
{
	start_exchange(1, true);
	expect_events("", 0);
	assert_int_equal(fixture.upstream.len + drain_output(), 0);
	assert_false(rg_exchange_is_writable(exchange));
	accept_request(0);
	expect_events("AW", 0);
	assert_true(rg_exchange_is_writable(exchange));
	drain_output();
	assert_int_equal(read_all(fixture.peers[0].channel, &fixture.upstream),
			 1);
}

static void test_deferred_request_declined_sends_nothing(void **state)
{
	start_exchange(1, true);
	send_nack(0, 0, true);
	expect_events("", -ECONNREFUSED);
	assert_int_equal(fixture.upstream.len + drain_output(), 0);
}

static void test_deferred_request_starts_after_last_follower(void **state)
{
	struct peer *leader;

	fixture.policy.ensemble.size = 3;
	start_exchange(1, true);
	leader = accept_request(0);
	send_entry(leader, &member_event);
	expect_events("AM", 0);
	assert_int_equal(drain_output(), 0);
	send_entry(leader, &member_event);
	send_entry(leader, &member_event);
	expect_events("MWE", 0);
	assert_int_not_equal(drain_output(), 0);
}

static void test_deferred_request_with_late_follower_never_starts(void **state)
{
	struct peer *leader;

	fixture.policy.ensemble.size = 2;
	start_exchange(1, true);
	leader = accept_request(0);
	send_entry(leader, &lookup_event);
	send_entry(leader, &member_event);
	expect_events("AEE", 0);
	assert_int_equal(drain_output(), 0);
}

static void test_deferred_request_with_large_follower_never_starts(void **state)
{
	rg_autofree uint8_t *bundle = rg_zalloc(RG_MEMBER_ENTRY_MAX);
	struct rg_rel_event event = member_event;

	event.member.bundle = RG_SPAN(bundle, RG_MEMBER_ENTRY_MAX);
	fixture.policy.ensemble.size = 2;
	start_exchange(1, true);
	send_entry(accept_request(0), &event);
	expect_events("AE", 0);
	assert_int_equal(drain_output(), 0);
}

static int verify_last_frame(void)
{
	struct rg_span frame;

	assert_int_equal(rg_frame_pop(&fixture.downstream, &frame), 1);
	return rg_exchange_verify_nack(exchange, frame);
}

static void test_verify_nack_of_only_candidate_succeeds(void **state)
{
	start_exchange(1, false);
	send_nack(0, 0, true);
	assert_int_equal(verify_last_frame(), 0);
}

static void test_verify_nack_of_other_frame_or_signer_fails(void **state)
{
	start_exchange(NODE_COUNT, false);
	accept_request(0);
	expect_error(verify_last_frame(), "not a NACK");
	send_nack(1, 1, true);
	assert_int_equal(verify_last_frame(), 0);
	send_nack(2, 1, true);
	expect_error(verify_last_frame(), "the NACK of node2");
}

int main(void)
{
	const struct CMUnitTest tests[] = {
		EXCHANGE_TEST(test_request_written_in_parts_reaches_node),
		EXCHANGE_TEST(test_request_aborted_is_not_writable),
		EXCHANGE_TEST(
			test_response_fed_bytewise_returns_each_event_once),
		EXCHANGE_TEST(test_accept_before_invalid_frame_is_reported),
		EXCHANGE_TEST(
			test_response_aborted_is_finalized_by_final_entry),
		EXCHANGE_TEST(test_end_with_trailing_bytes_fails),
		EXCHANGE_TEST(test_deferred_request_starts_after_accept),
		EXCHANGE_TEST(test_deferred_request_declined_sends_nothing),
		EXCHANGE_TEST(test_deferred_request_starts_after_last_follower),
		EXCHANGE_TEST(
			test_deferred_request_with_late_follower_never_starts),
		EXCHANGE_TEST(
			test_deferred_request_with_large_follower_never_starts),
		EXCHANGE_TEST(test_verify_nack_of_only_candidate_succeeds),
		EXCHANGE_TEST(test_verify_nack_of_other_frame_or_signer_fails),
	};

	return cmocka_run_group_tests(tests, NULL, NULL);
}

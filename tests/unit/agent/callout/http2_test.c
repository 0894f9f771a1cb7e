// SPDX-License-Identifier: Apache-2.0
/* Bounds on the CPU time and memory that an app's HTTP/2 input can consume. */
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <sys/socket.h>
#include <unistd.h>

#include <cmocka.h>

#include "callout/fields.c" /* NOLINT(bugprone-suspicious-include) */
#include "callout/http2.c" /* NOLINT(bugprone-suspicious-include) */
#include "callout/peer.c" /* NOLINT(bugprone-suspicious-include) */

#define MAX_SERVE_COUNT 1000
/* "GET http://a/" in HPACK. */
#define REQUEST rg_span_from_str("\x82\x86\x84\x01\x01\x61")

static struct rg_stream app_stream;
static struct callout_request_state request_state;
static struct egress_request app_request = { .state = &request_state };
static struct peer app;
static unsigned int serve_count, refusal_count;
static int app_fd;

static void ignore_event(void *user_data)
{
}

/* A serve callback that responds to every request with 403. */
static void refuse_all_requests(struct peer *peer)
{
	const struct rg_head *head;
	struct exchange *exchange;
	int err;

	assert_in_range(++serve_count, 1, MAX_SERVE_COUNT);
	http2.receive(peer);
	peer_flush(peer);
	while ((exchange = http2.accept(peer, &head, &err))) {
		exchange_refuse(exchange, 403);
		exchange_close(exchange);
		refusal_count++;
	}
	peer_flush(peer);
}

static void inject_frame(uint8_t type, uint8_t flags, uint32_t id,
			 struct rg_span payload)
{
	const uint8_t header[FRAME_HEADER_SIZE] = {
		0,	  payload.len >> 8, payload.len, type, flags,
		id >> 24, id >> 16,	    id >> 8,	 id,
	};

	rg_buf_append(&app_stream.in, RG_SPAN_OF(header));
	rg_buf_append(&app_stream.in, payload);
}

static void run_loop(void)
{
	serve_count = 0;
	peer_schedule(&app);
	serve_scheduled_peers(-1, 0, NULL);
}

static int connect_app(void **state)
{
	int fds[2];

	assert_int_equal(
		socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, fds), 0);
	rg_stream_open(&app_stream, current_process.base, fds[0], ignore_event,
		       NULL);
	app_fd = fds[1];
	refusal_count = 0;
	app = (struct peer){ .stream = &app_stream,
			     .request = &app_request,
			     .serve = refuse_all_requests };
	peer_start(&app, &http2);
	rg_buf_append_str(&app_stream.in, NGHTTP2_CLIENT_MAGIC);
	inject_frame(NGHTTP2_SETTINGS, 0, 0, RG_SPAN(NULL, 0));
	return 0;
}

static int disconnect_app(void **state)
{
	peer_stop(&app);
	rg_stream_close(&app_stream);
	return close(app_fd);
}

static void test_http2_failure_while_paused_stops_scheduling(void **state)
{
	static const uint8_t cancel[] = { 0, 0, 0, NGHTTP2_CANCEL };

	for (uint32_t i = 0; i <= MAX_STREAMS; i++) {
		inject_frame(NGHTTP2_HEADERS, NGHTTP2_FLAG_END_HEADERS,
			     2 * i + 1, REQUEST);
		inject_frame(NGHTTP2_RST_STREAM, 0, 2 * i + 1,
			     RG_SPAN_OF(cancel));
	}
	inject_frame(NGHTTP2_DATA, 0, 0, rg_span_from_str("on no stream"));
	run_loop();
	assert_true(app.is_closing);
	assert_int_equal(refusal_count, MAX_STREAMS + 1);
}

static void test_http2_app_never_reads_queue_is_bounded(void **state)
{
	const struct http2 *connection = app.state;

	for (uint32_t i = 0; i < 100000 && !app.is_closing; i++) {
		inject_frame(NGHTTP2_HEADERS, NGHTTP2_FLAG_END_HEADERS,
			     2 * i + 1, REQUEST);
		run_loop();
	}
	assert_in_range(
		nghttp2_session_get_outbound_queue_size(connection->session), 1,
		5000);
	assert_true(app.is_closing);
}

static void test_http2_answered_open_stream_frees_request(void **state)
{
	const struct http2 *connection = app.state;
	const struct http2_stream *h2_stream;

	inject_frame(NGHTTP2_HEADERS, NGHTTP2_FLAG_END_HEADERS, 1, REQUEST);
	inject_frame(NGHTTP2_DATA, 0, 1,
		     rg_span_from_str("a body with no end"));
	run_loop();
	h2_stream = TAILQ_FIRST(&connection->h2_streams);
	assert_true(h2_stream && h2_stream->exchange_closed);
	assert_int_equal(h2_stream->head.text.size + h2_stream->body_in.size,
			 0);
}

#define TEST(name) \
	cmocka_unit_test_setup_teardown(name, connect_app, disconnect_app)

int main(void)
{
	const struct CMUnitTest tests[] = {
		TEST(test_http2_failure_while_paused_stops_scheduling),
		TEST(test_http2_app_never_reads_queue_is_bounded),
		TEST(test_http2_answered_open_stream_frees_request),
	};

	current_process.base = event_base_new();
	peer_init();
	return cmocka_run_group_tests(tests, NULL, NULL);
}

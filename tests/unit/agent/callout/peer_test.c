// SPDX-License-Identifier: Apache-2.0
/* peer_flush()'s ordering guarantee, and the reads that a stream skips. */
#include <poll.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <sys/socket.h>
#include <unistd.h>

#include <cmocka.h>

#include "callout/peer.c" /* NOLINT(bugprone-suspicious-include) */

#define TIMEOUT_MS 10000

static void ignore_event(void *user_data)
{
}

/* Opens @stream on one socket of a pair, and returns the other. */
static int open_socket_pair(struct rg_stream *stream)
{
	int fds[2];

	assert_int_equal(
		socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, fds), 0);
	rg_stream_open(stream, current_process.base, fds[0], ignore_event,
		       NULL);
	return fds[1];
}

static size_t drain_socket(int fd)
{
	char bytes[4096];
	size_t total = 0;
	ssize_t len;

	while ((len = recv(fd, bytes, sizeof(bytes), 0)) > 0)
		total += len;
	return total;
}

static void test_peer_flush_with_unsent_record_sends_nothing(void **state)
{
	struct egress_request request = { 0 };
	struct rg_stream stream;
	struct peer peer = { .stream = &stream,
			     .request = &request,
			     .is_tool = true };
	const int front = open_socket_pair(&request.channel);
	rg_autoclose int tool = open_socket_pair(&stream);

	do
		rg_buf_append_str(&request.channel.out, "record");
	while (egress_flush_records(&request));
	rg_buf_append_str(&stream.out, "call");
	peer_flush(&peer);
	assert_int_equal(drain_socket(tool), 0);

	drain_socket(front);
	event_base_loop(current_process.base, EVLOOP_NONBLOCK);
	peer_flush(&peer);
	assert_int_equal(drain_socket(front), strlen("record"));
	assert_int_equal(drain_socket(tool), strlen("call"));

	/* Once front has closed the channel, nothing can be recorded. */
	close(front);
	rg_buf_append_str(&request.channel.out, "record");
	rg_buf_append_str(&stream.out, "call");
	peer_flush(&peer);
	assert_int_equal(drain_socket(tool), 0);
	rg_stream_close(&stream);
	rg_stream_close(&request.channel);
}

/* Opens @stream on a loopback TCP connection, and returns the remote socket. */
static int open_tcp(struct rg_stream *stream)
{
	struct rg_endpoint endpoint = process_get_app_endpoint();
	union rg_sockaddr address;
	socklen_t len = sizeof(address);
	rg_autoclose int listener = -1;
	const int remote_fd = socket(AF_INET, SOCK_STREAM, 0);

	endpoint.port = 0;
	listener = rg_tcp_listen(&endpoint);
	assert_int_equal(getsockname(listener, &address.any, &len), 0);
	assert_int_equal(connect(remote_fd, &address.any, len), 0);
	poll(&(struct pollfd){ .fd = listener, .events = POLLIN }, 1,
	     TIMEOUT_MS);
	rg_stream_open(stream, current_process.base,
		       accept4(listener, NULL, NULL, SOCK_NONBLOCK),
		       ignore_event, NULL);
	return remote_fd;
}

static void wait_for_events(const struct rg_stream *stream, short events)
{
	struct pollfd poll_fd = { .fd = stream->fd, .events = events };

	assert_int_equal(poll(&poll_fd, 1, TIMEOUT_MS), 1);
	event_base_loop(current_process.base, EVLOOP_NONBLOCK);
}

static void test_stream_write_after_short_read_still_detects_eof(void **state)
{
	for (int reset = 0; reset < 2; reset++) {
		const struct linger linger = { .l_onoff = reset };
		struct rg_stream stream;
		const int remote_fd = open_tcp(&stream);

		assert_int_equal(send(remote_fd, "a", 1, 0), 1);
		wait_for_events(&stream, POLLIN);
		assert_true(rg_stream_fill(&stream));
		rg_buf_append_str(&stream.out, "b");
		rg_stream_flush(&stream);
		assert_false(stream.readable);

		assert_int_equal(recv(remote_fd, &(char){ 0 }, 1, 0), 1);
		assert_int_equal(send(remote_fd, "c", 1, 0), 1);
		setsockopt(remote_fd, SOL_SOCKET, SO_LINGER, &linger,
			   sizeof(linger));
		close(remote_fd);
		wait_for_events(&stream, POLLRDHUP);
		assert_true(rg_stream_fill(&stream));
		rg_buf_append_str(&stream.out, "d");
		rg_stream_flush(&stream);
		assert_true(rg_stream_fill(&stream));
		assert_true(stream.eof);
		assert_string_equal(rg_buf_to_str(&stream.in), "ac");
		rg_stream_close(&stream);
	}
}

int main(void)
{
	const struct CMUnitTest tests[] = {
		cmocka_unit_test(
			test_peer_flush_with_unsent_record_sends_nothing),
		cmocka_unit_test(
			test_stream_write_after_short_read_still_detects_eof),
	};

	current_process.base = event_base_new();
	return cmocka_run_group_tests(tests, NULL, NULL);
}

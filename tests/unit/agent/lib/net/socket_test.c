// SPDX-License-Identifier: Apache-2.0
/* The limit on socket descriptors, which reserves the rest for other uses. */
#include <limits.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stdlib.h>
#include <unistd.h>

#include <cmocka.h>

#include "lib/net/socket.h"

static int get_lowest_free_fd(void)
{
	const int fd = dup(STDERR_FILENO);

	close(fd);
	return fd;
}

static int reset_fd_limit(void **state)
{
	rg_socket_fd_limit = INT_MAX;
	return 0;
}

static void test_socket_at_fd_limit_fails(void **state)
{
	rg_autoclose int last = -1;

	rg_socket_fd_limit = get_lowest_free_fd() + 1;
	last = rg_socket_create(AF_UNIX, SOCK_STREAM);
	assert_int_equal(last, rg_socket_fd_limit - 1);
	assert_int_equal(rg_socket_create(AF_UNIX, SOCK_STREAM), -1);
	assert_int_equal(errno, EMFILE);
	assert_int_equal(get_lowest_free_fd(), rg_socket_fd_limit);
}

static void store_accepted_fd(void *accepted, int fd)
{
	*(int *)accepted = fd;
}

static int connect_to_listener(int listen_fd)
{
	const int fd = socket(AF_INET, SOCK_STREAM, 0);
	union rg_sockaddr address;
	socklen_t len = sizeof(address);

	assert_int_equal(getsockname(listen_fd, &address.any, &len), 0);
	assert_int_equal(connect(fd, &address.any, len), 0);
	return fd;
}

static void test_listener_at_fd_limit_pauses_then_resumes(void **state)
{
	rg_autoclose int first = -1, second = -1, accepted = -1;
	struct event_base *base = event_base_new();
	struct rg_endpoint loopback = { 0 };
	struct rg_listener *listener;
	int listen_fd;

	rg_address_parse("127.0.0.1", &loopback.address);
	listen_fd = rg_tcp_listen(&loopback);
	listener =
		rg_listener_new(base, listen_fd, store_accepted_fd, &accepted);
	first = connect_to_listener(listen_fd);
	second = connect_to_listener(listen_fd);

	rg_socket_fd_limit = get_lowest_free_fd();
	event_base_loop(base, EVLOOP_ONCE);
	assert_int_equal(accepted, -1);
	assert_int_equal(read(first, &(char){ 0 }, 1), 0);

	/* One iteration ends the pause; the next accepts the second client. */
	rg_socket_fd_limit++;
	event_base_loop(base, EVLOOP_ONCE);
	assert_int_equal(accepted, -1);
	event_base_loop(base, EVLOOP_ONCE);
	assert_int_equal(accepted, rg_socket_fd_limit - 1);
	rg_listener_free(listener);
	event_base_free(base);
}

int main(void)
{
	const struct CMUnitTest tests[] = {
		cmocka_unit_test_teardown(test_socket_at_fd_limit_fails,
					  reset_fd_limit),
		cmocka_unit_test_teardown(
			test_listener_at_fd_limit_pauses_then_resumes,
			reset_fd_limit),
	};

	return cmocka_run_group_tests(tests, NULL, NULL);
}

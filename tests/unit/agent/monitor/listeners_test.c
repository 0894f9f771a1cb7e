// SPDX-License-Identifier: Apache-2.0
/* Tests the parsing of listening sockets, using this process's own. */
#include <poll.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

#include <cmocka.h>

#include "monitor/listeners.h"

#define LOOPBACK(last_byte) \
	((struct in6_addr){ \
		.s6_addr = { [10] = 0xff, 0xff, 127, 0, 0, last_byte } })

/* Binds 127.0.0.@last_byte, and sets @destination to that port of 127.0.0.1. */
static int bind_socket(int family, uint8_t last_byte,
		       struct rg_endpoint *destination)
{
	const int fd = socket(family, SOCK_STREAM | SOCK_NONBLOCK, 0);
	union rg_sockaddr address = { 0 };
	socklen_t size = sizeof(address);

	address.any.sa_family = family;
	if (family == AF_INET)
		address.v4.sin_addr.s_addr = LOOPBACK(last_byte).s6_addr32[3];
	else
		address.v6.sin6_addr = LOOPBACK(last_byte);
	assert_int_equal(bind(fd, &address.any, size), 0);
	assert_int_equal(getsockname(fd, &address.any, &size), 0);
	destination->address = LOOPBACK(1);
	destination->port = ntohs(family == AF_INET ? address.v4.sin_port :
						      address.v6.sin6_port);
	return fd;
}

static void test_listeners_match_after_listen_makes_no_connection(void **state)
{
	static const int families[] = { AF_INET, AF_INET6 };

	for (size_t i = 0; i < ARRAY_SIZE(families); i++) {
		struct rg_endpoint destination;
		const int fd = bind_socket(families[i], 1, &destination);

		assert_false(listeners_match_endpoint(&destination));
		assert_int_equal(listen(fd, 1), 0);
		assert_true(listeners_match_endpoint(&destination));
		assert_int_equal(accept(fd, NULL, NULL), -1);
		assert_int_equal(errno, EAGAIN);
		close(fd);
		assert_false(listeners_match_endpoint(&destination));
	}
}

static void test_listeners_match_other_address_is_false(void **state)
{
	struct rg_endpoint reserved, destination;
	/* Prevents other processes from binding this port of 127.0.0.1. */
	rg_autoclose int reserved_fd = bind_socket(AF_INET, 1, &reserved);
	rg_autoclose int fd = socket(AF_INET, SOCK_STREAM, 0);
	const union rg_sockaddr address = {
		.v4 = { AF_INET,
			htons(reserved.port),
			{ LOOPBACK(2).s6_addr32[3] } },
	};

	destination = (struct rg_endpoint){ LOOPBACK(2), reserved.port };
	assert_int_equal(bind(fd, &address.any, sizeof(address.v4)), 0);
	assert_int_equal(listen(fd, 1), 0);
	assert_true(listeners_match_endpoint(&destination));
	assert_false(listeners_match_endpoint(&reserved));
}

static void test_listeners_read_queued_connection_is_counted(void **state)
{
	struct rg_endpoint destination;
	rg_autoclose int server = bind_socket(AF_INET, 1, &destination);
	rg_autoclose int client = socket(AF_INET, SOCK_STREAM, 0);
	struct pollfd queued = { .fd = server, .events = POLLIN };
	rg_autobuf struct rg_buf listeners = { 0 };
	union rg_sockaddr address;
	socklen_t size = sizeof(address);
	struct listener listener;
	uint64_t count = 0;

	assert_int_equal(listen(server, 1), 0);
	assert_int_equal(getsockname(server, &address.any, &size), 0);
	assert_int_equal(connect(client, &address.any, size), 0);
	assert_int_equal(poll(&queued, 1, 10000), 1);
	listeners_read(&listeners);
	for (size_t i = 0; i < listeners.len; i += sizeof(listener)) {
		memcpy(&listener, listeners.data + i, sizeof(listener));
		if (listener.endpoint.port == destination.port)
			count += listener.unaccepted_count;
	}
	assert_int_equal(count, 1);
}

int main(void)
{
	const struct CMUnitTest tests[] = {
		cmocka_unit_test(
			test_listeners_match_after_listen_makes_no_connection),
		cmocka_unit_test(test_listeners_match_other_address_is_false),
		cmocka_unit_test(
			test_listeners_read_queued_connection_is_counted),
	};

	return cmocka_run_group_tests(tests, NULL, NULL);
}

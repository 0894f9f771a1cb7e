// SPDX-License-Identifier: Apache-2.0
/* front's limits on the connections that admission control does not count. */
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>
#include <sys/socket.h>
#include <unistd.h>

#include <cmocka.h>

#include "common/process.h"
#include "front/activity.h"
#include "front/request.h"

/* For the lists' counts and limits. */
#include "front/eviction.c" /* NOLINT(bugprone-suspicious-include) */

#define UNADMITTED_LIMIT 32
#define ADMIN_COMMAND_LIMIT (UNADMITTED_LIMIT / ADMIN_COMMAND_LIMIT_DIVISOR)
#define CONNECTION_COUNT 100

static struct connection *open_connection(int *peer_fd)
{
	int pair[2];

	assert_int_equal(
		socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, pair), 0);
	*peer_fd = pair[1];
	return connection_new_http(pair[0], CONNECTION_TYPE_UNKNOWN);
}

/*
 * There is no keys process, so this sets up the state that follows an unwrap.
 */
static void open_admin_command(int *peer_fd)
{
	struct request *request = request_new(open_connection(peer_fd));

	request->connection->state = CONNECTION_ACTIVE;
	request->channel = rg_channel_new_bypass_server(&request->bypass);
	request_start_service(request, &admin_command_ops, "");
}

static int free_all_connections(void **state)
{
	admission_limits.max_unadmitted = 0;
	for (int class = 0; class < EVICTION_CLASS_COUNT; class ++)
		eviction_free_slot(class);
	admission_limits.max_unadmitted = UNADMITTED_LIMIT;
	assert_int_equal(activity.connection_count, 0);
	return 0;
}

static void test_eviction_excess_admin_commands_closes_oldest(void **state)
{
	int peer_fds[CONNECTION_COUNT];
	char byte;

	for (int i = 0; i < CONNECTION_COUNT; i++)
		open_admin_command(&peer_fds[i]);
	assert_int_equal(activity.connection_count, ADMIN_COMMAND_LIMIT);
	for (int i = 0; i < CONNECTION_COUNT; i++) {
		const bool is_evicted = i <
					CONNECTION_COUNT - ADMIN_COMMAND_LIMIT;

		assert_int_equal(read(peer_fds[i], &byte, 1),
				 is_evicted ? 0 : -1);
	}
}

static void test_eviction_excess_bypass_streams_keeps_commands(void **state)
{
	rg_autobuf struct rg_buf message = { 0 };
	int peer_fd;

	for (int i = 0; i < ADMIN_COMMAND_LIMIT; i++)
		open_admin_command(&peer_fd);
	rg_buf_append_str(
		&message,
		"POST " RG_PATH_BYPASS
		" HTTP/1.1\r\nhost: a\r\ncontent-length: 9999\r\n\r\n");
	rg_route_append(&message, &(struct rg_route){ 0 });
	for (int i = 0; i < CONNECTION_COUNT; i++) {
		const struct connection *connection = open_connection(&peer_fd);

		assert_int_equal(write(peer_fd, message.data, message.len),
				 message.len);
		event_base_loop(current_process.base, EVLOOP_NONBLOCK);
		/* The stream waits for its call. */
		assert_non_null(connection->bypass_stream);
		assert_int_equal(connection->state, CONNECTION_ACTIVE);
		assert_false(connection->has_framed_response);
	}
	assert_int_equal(activity.connection_count,
			 UNADMITTED_LIMIT + ADMIN_COMMAND_LIMIT);
	assert_int_equal(lists[EVICTION_ADMIN_COMMAND].count,
			 ADMIN_COMMAND_LIMIT);
}

static void test_eviction_excess_idle_connections_keeps_nack(void **state)
{
	int nack_peer_fd, peer_fd;
	struct connection *nack = open_connection(&nack_peer_fd);
	char byte;

	nack->type = CONNECTION_TYPE_NACK;
	eviction_handle_first_frame(nack);
	for (int i = 0; i < CONNECTION_COUNT; i++)
		open_connection(&peer_fd);
	assert_int_equal(read(nack_peer_fd, &byte, 1), -1);
}

int main(void)
{
	static struct rg_policy policy = { .role = RG_ROLE_WORKER };
	const struct CMUnitTest tests[] = {
		cmocka_unit_test_setup(
			test_eviction_excess_admin_commands_closes_oldest,
			free_all_connections),
		cmocka_unit_test_setup(
			test_eviction_excess_bypass_streams_keeps_commands,
			free_all_connections),
		cmocka_unit_test_setup(
			test_eviction_excess_idle_connections_keeps_nack,
			free_all_connections),
	};

	current_process.policy = &policy;
	current_process.base = event_base_new();
	return cmocka_run_group_tests(tests, NULL, NULL);
}

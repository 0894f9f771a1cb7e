// SPDX-License-Identifier: GPL-2.0-only
/* Tests which process gets a grant, what it allows, and how a lease ends. */
#include <linux/filter.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <pthread.h>
#include <sys/pidfd.h>
#include <sys/wait.h>

#include "fixture.h"

#include <kselftest_harness.h>

GATE_TEST_MAIN

static const uint8_t test_digest[RG_DIGEST_SIZE] = "a validated bundle";

static int request_grant(enum relgate_class class)
{
	rg_autoclose int fd = open_socket(PEER_ADDRESS, SOCK_STREAM);
	struct rg_grant grant = make_grant(fd, PEER_ADDRESS, PEER_PORT);

	grant.class = class;
	if (class >= RELGATE_CLASS_WORKER)
		grant.bundle_digest = test_digest;
	return rg_gate_grant(&grant);
}

/* With @should_drop, @peer drops all input and so acknowledges nothing. */
static void set_drop_filter(int peer, bool should_drop)
{
	struct sock_filter instruction =
		BPF_STMT(BPF_RET, should_drop ? 0 : UINT32_MAX);
	const struct sock_fprog filter = { 1, &instruction };

	must(setsockopt(peer, SOL_SOCKET, SO_ATTACH_FILTER, &filter,
			sizeof(filter)));
}

/* The reply acknowledges the request, so @fd has no unacknowledged data. */
static bool check_round_trip(int fd, int peer)
{
	return !send_text(fd, "ping") && receive_equals(peer, "ping") &&
	       !send_text(peer, "pong") && receive_equals(fd, "pong");
}

GATE_TEST(grant_valid_is_recorded_and_allows_connection)
{
	static const char *const addresses[] = { PEER_ADDRESS, PEER_ADDRESS6,
						 "::ffff:" PEER_ADDRESS };
	rg_autoclose int listener = open_peer_listener();

	for (size_t i = 0; i < ARRAY_SIZE(addresses); i++) {
		const struct rg_endpoint expected =
			make_endpoint(addresses[i], PEER_PORT);
		const int fd = open_socket(addresses[i], SOCK_STREAM);
		struct relgate_record record;

		EXPECT_EQ(-ECONNREFUSED,
			  connect_to(fd, addresses[i], PEER_PORT));
		ASSERT_EQ(0, grant_socket(fd, addresses[i], PEER_PORT));
		record = read_record();
		EXPECT_EQ(RELGATE_RECORD_GRANT, record.kind);
		EXPECT_EQ(RELGATE_CLASS_TOOL, record.class);
		EXPECT_EQ(request_id, record.request);
		EXPECT_EQ(IPPROTO_TCP, record.protocol);
		EXPECT_EQ(PEER_PORT, record.port);
		EXPECT_EQ(0, memcmp(record.address, &expected.address, 16));
		ASSERT_EQ(0, connect_to(fd, addresses[i], PEER_PORT));
		EXPECT_TRUE(check_round_trip(
			fd, must(accept(listener, NULL, NULL))));
	}
	EXPECT_EQ(ARRAY_SIZE(addresses), close_request().count);
}

GATE_TEST(grant_other_socket_or_destination_is_refused)
{
	const int fd = open_socket(PEER_ADDRESS, SOCK_DGRAM);
	const int other_fd = open_socket(PEER_ADDRESS, SOCK_DGRAM);

	ASSERT_EQ(0, grant_socket(fd, PEER_ADDRESS, 53));
	ASSERT_EQ(0, connect_to(fd, PEER_ADDRESS, 53));
	EXPECT_EQ(-ECONNREFUSED, send_to(other_fd, PEER_ADDRESS, 53, "query"));
	EXPECT_EQ(-ECONNREFUSED, send_to(fd, PEER_ADDRESS, 54, "query"));
	EXPECT_EQ(-ECONNREFUSED, send_to(fd, "198.51.100.3", 53, "query"));
	EXPECT_EQ(-EISCONN, grant_socket(fd, PEER_ADDRESS, 54));
	EXPECT_EQ(0, count_captured_packets("query"));
	EXPECT_EQ(0, send_text(fd, "query"));
	EXPECT_EQ(1, count_captured_packets("query"));
}

static int request_tool_grant(void)
{
	return request_grant(RELGATE_CLASS_TOOL);
}

GATE_TEST(grant_unregistered_process_is_refused)
{
	EXPECT_EQ(-EPERM, run_in_child(request_tool_grant));
	EXPECT_EQ(0, request_tool_grant());
}

GATE_TEST(grant_class_of_other_process_is_refused)
{
	must(rg_gate_down(gate));
	EXPECT_EQ(-ENETDOWN, request_grant(RELGATE_CLASS_TOOL));
	must(set_policy(RG_ROLE_PROXY, false, NULL, 0));
	must(rg_gate_claim(gate));
	must(rg_gate_request_open(gate, -1, &request_id));
	must(rg_gate_register(gate, RELGATE_PARTY_DISPATCH,
			      pidfd_open(getpid(), 0)));
	EXPECT_EQ(-EPERM, request_grant(RELGATE_CLASS_TOOL));
	EXPECT_EQ(-EPERM, request_grant(RELGATE_CLASS_LOOKUP));
	EXPECT_EQ(0, request_grant(RELGATE_CLASS_WORKER));
}

GATE_TEST(grant_class_outside_role_is_refused)
{
	EXPECT_EQ(-EACCES, request_grant(RELGATE_CLASS_MEMBER));
	ASSERT_EQ(0, request_grant(RELGATE_CLASS_WORKER));
	EXPECT_EQ(0, memcmp(read_record().bundle_digest, test_digest,
			    sizeof(test_digest)));

	must(set_policy(RG_ROLE_WORKER, false, NULL, 0));
	EXPECT_EQ(RELGATE_RECORD_CLOSED, read_record().kind);
	must(rg_gate_request_open(gate, -1, &request_id));
	EXPECT_EQ(-EACCES, request_grant(RELGATE_CLASS_WORKER));
	EXPECT_EQ(-EACCES, request_grant(RELGATE_CLASS_TOOL));
	EXPECT_EQ(-EACCES, request_grant(RELGATE_CLASS_LOOKUP));
	ASSERT_EQ(0, request_grant(RELGATE_CLASS_MEMBER));
	EXPECT_EQ(0, read_record().request);
}

GATE_TEST(grant_malformed_fails_with_specific_errno)
{
	const int fd = open_socket(PEER_ADDRESS, SOCK_STREAM);
	const struct rg_grant valid_grant =
		make_grant(fd, PEER_ADDRESS, PEER_PORT);
	const int listener = open_socket(PEER_ADDRESS, SOCK_STREAM);
	struct rg_grant invalid_grant;
	int duplicate_fd;

	must(listen(listener, 1));

#define EXPECT_REFUSAL(error, member, value) \
	invalid_grant = valid_grant;         \
	invalid_grant.member = (value);      \
	EXPECT_EQ(error, rg_gate_grant(&invalid_grant))

	EXPECT_REFUSAL(-EBADF, socket, 999);
	EXPECT_REFUSAL(-ENOTSOCK, socket, open("/dev/null", O_RDONLY));
	EXPECT_REFUSAL(-EPROTOTYPE, socket,
		       open_socket(PEER_ADDRESS, SOCK_DGRAM));
	EXPECT_REFUSAL(-EPROTOTYPE, socket,
		       socket(AF_INET, SOCK_RAW, IPPROTO_TCP));
	EXPECT_REFUSAL(-EOPNOTSUPP, socket, socket(AF_UNIX, SOCK_STREAM, 0));
	EXPECT_REFUSAL(-ENOPROTOOPT, socket,
		       open_peer_socket(AF_INET, SOCK_STREAM));
	EXPECT_REFUSAL(-EISCONN, socket, listener);
	EXPECT_REFUSAL(-ESRCH, request, request_id + 1);
	EXPECT_REFUSAL(-ERANGE, lifetime_ms, 0);
	EXPECT_REFUSAL(-ERANGE, lifetime_ms, RELGATE_MAX_LIFETIME_MS + 1);
	EXPECT_REFUSAL(-ERANGE, to.port, 0);
	EXPECT_REFUSAL(-EINVAL, class, RELGATE_CLASS_WORKER);
	EXPECT_REFUSAL(-EINVAL, class, RELGATE_CLASS_MEMBER + 1);
	EXPECT_REFUSAL(-EINVAL, bundle_digest, test_digest);
	duplicate_fd = dup(fd);
	EXPECT_EQ(-ETOOMANYREFS, rg_gate_grant(&valid_grant));
	close(duplicate_fd);
	EXPECT_EQ(-ENOTCONN, rg_gate_release(fd));
	EXPECT_EQ(0, drain_records());
	EXPECT_EQ(0, rg_gate_grant(&valid_grant));
}

static void *wait_for_cancel(void *unused)
{
	pause();
	return NULL;
}

GATE_TEST(grant_duplicate_fd_with_threads_is_refused)
{
	const int fd = open_socket(PEER_ADDRESS, SOCK_STREAM);
	const int duplicate_fd = dup(fd);
	pthread_t thread;

	ASSERT_EQ(0, pthread_create(&thread, NULL, wait_for_cancel, NULL));
	EXPECT_EQ(-ETOOMANYREFS, grant_socket(fd, PEER_ADDRESS, PEER_PORT));
	close(duplicate_fd);
	EXPECT_EQ(0, grant_socket(fd, PEER_ADDRESS, PEER_PORT));
	pthread_cancel(thread);
	pthread_join(thread, NULL);
}

GATE_TEST(request_closed_revokes_and_refuses_grants)
{
	const int fd = open_socket(PEER_ADDRESS, SOCK_DGRAM);

	ASSERT_EQ(0, grant_socket(fd, PEER_ADDRESS, 53));
	EXPECT_EQ(0, send_to(fd, PEER_ADDRESS, 53, "query"));
	EXPECT_EQ(1, count_captured_packets("query"));
	EXPECT_EQ(1, close_request().count);
	EXPECT_EQ(-ECONNREFUSED, send_to(fd, PEER_ADDRESS, 53, "query"));
	EXPECT_EQ(0, count_captured_packets("query"));
	EXPECT_EQ(-ESRCH, grant_socket(fd, PEER_ADDRESS, 53));
	EXPECT_EQ(-ESRCH, rg_gate_request_close(gate, request_id));
}

GATE_TEST(lease_renewed_expires_without_new_record)
{
	const int fd = open_socket(PEER_ADDRESS, SOCK_DGRAM);
	struct rg_grant short_grant = make_grant(fd, PEER_ADDRESS, 53);

	ASSERT_EQ(0, grant_socket(fd, PEER_ADDRESS, 53));
	EXPECT_EQ(0, send_to(fd, PEER_ADDRESS, 53, "query"));
	short_grant.lifetime_ms = 1;
	ASSERT_EQ(0, rg_gate_grant(&short_grant));
	EXPECT_EQ(1, drain_records());
	EXPECT_TRUE(WAIT_UNTIL(send_to(fd, PEER_ADDRESS, 53, "query") ==
			       -ECONNREFUSED));
	ASSERT_EQ(0, grant_socket(fd, PEER_ADDRESS, 53));
	EXPECT_EQ(1, drain_records());
	EXPECT_EQ(0, send_to(fd, PEER_ADDRESS, 53, "query"));
}

GATE_TEST(lease_second_request_needs_release_and_is_recorded)
{
	int peer, fd = open_granted_connection(&peer);

	EXPECT_TRUE(check_round_trip(fd, peer));
	must(rg_gate_request_open(gate, -1, &request_id));
	EXPECT_EQ(-EBUSY, grant_socket(fd, PEER_ADDRESS, PEER_PORT));
	EXPECT_EQ(0, rg_gate_release(fd));
	EXPECT_EQ(0, grant_socket(fd, PEER_ADDRESS, PEER_PORT));
	EXPECT_TRUE(check_round_trip(fd, peer));
	EXPECT_EQ(request_id - 1, read_record().request);
	EXPECT_EQ(request_id, read_record().request);
}

GATE_TEST(connection_released_can_close_but_not_send)
{
	int peer, fd = open_granted_connection(&peer);
	char byte;

	ASSERT_EQ(0, rg_gate_release(fd));
	close(fd);
	EXPECT_EQ(0, recv(peer, &byte, 1, 0));
	close(peer);

	fd = open_granted_connection(&peer);
	ASSERT_EQ(0, rg_gate_release(fd));
	EXPECT_EQ(0, send_text(fd, "unleased"));
	EXPECT_EQ(-ECONNABORTED, grant_socket(fd, PEER_ADDRESS, PEER_PORT));
	EXPECT_EQ(0, count_captured_packets("unleased"));
}

GATE_TEST(connection_peer_data_after_close_is_reset)
{
	const uint64_t initial_denied = get_counter(RELGATE_COUNTER_DENIED);
	int peer, fd = open_granted_connection(&peer);
	char byte;

	close(fd);
	ASSERT_EQ(0, recv(peer, &byte, 1, 0));
	/* Acknowledge the FIN now, separately from the next data. */
	must(setsockopt(peer, IPPROTO_TCP, TCP_QUICKACK, &(int){ 1 },
			sizeof(int)));
	EXPECT_EQ(0, send_text(peer, "one more"));
	EXPECT_EQ(1, poll(&(struct pollfd){ .fd = peer }, 1, TIMEOUT_MS));
	EXPECT_EQ(initial_denied, get_counter(RELGATE_COUNTER_DENIED));
}

GATE_TEST(lease_ended_with_unacknowledged_data_aborts_socket)
{
	const uint64_t initial_aborted = get_counter(RELGATE_COUNTER_ABORTED);

	for (int by_close = 0; by_close <= 1; by_close++) {
		int peer, fd = open_granted_connection(&peer);

		set_drop_filter(peer, true);
		EXPECT_EQ(0, send_text(fd, "leftover"));
		EXPECT_LE(1, count_captured_packets("leftover"));
		if (by_close)
			close_request();
		else
			EXPECT_EQ(-EBUSY, rg_gate_release(fd));
		count_captured_packets("leftover");
		set_drop_filter(peer, false);
		must(rg_gate_request_open(gate, -1, &request_id));
		EXPECT_EQ(-ECONNABORTED,
			  grant_socket(fd, PEER_ADDRESS, PEER_PORT));
		EXPECT_EQ(-ECONNABORTED, send_text(fd, "more"));
		EXPECT_EQ(0, count_captured_packets("leftover"));
	}
	EXPECT_EQ(initial_aborted + 2, get_counter(RELGATE_COUNTER_ABORTED));
}

GATE_TEST(grant_socket_closed_is_freed)
{
	int peer, fd = open_granted_connection(&peer);

	EXPECT_EQ(1, get_counter(RELGATE_COUNTER_SOCKETS));
	close(fd);
	close(peer);
	EXPECT_TRUE(WAIT_UNTIL(!get_counter(RELGATE_COUNTER_SOCKETS)));
}

/*
 * Claims the monitor role and opens a request. Returns -EPROTO unless closing a
 * request before the claim fails with -EPERM.
 */
static int try_claim(void)
{
	int err;

	must(rg_gate_open(&gate));
	if (rg_gate_request_close(gate, request_id) != -EPERM)
		return -EPROTO;
	err = rg_gate_claim(gate);
	return err ?: rg_gate_request_open(gate, -1, &request_id);
}

GATE_TEST(monitor_claim_is_exclusive_and_exit_closes_requests)
{
	EXPECT_EQ(-EBUSY, run_in_child(try_claim));
	EXPECT_EQ(-EBUSY, rg_gate_register(gate, RELGATE_PARTY_CALLOUT,
					   pidfd_open(getpid(), 0)));
	close_request();
	must(rg_gate_down(gate));
	must(set_policy(RG_ROLE_PROXY, false, NULL, 0));
	EXPECT_EQ(0, run_in_child(try_claim));
	EXPECT_EQ(RELGATE_RECORD_CLOSED, read_record().kind);

	EXPECT_EQ(0, rg_gate_claim(gate));
	EXPECT_EQ(-ECHILD, rg_gate_register(gate, RELGATE_PARTY_CALLOUT,
					    pidfd_open(getppid(), 0)));
}

/* Nothing accepts the connection, so the peer's receive window fills. */
static int fill_send_buffer(void)
{
	const int fd = open_socket(PEER_ADDRESS, SOCK_STREAM);
	static const char bytes[65536];

	if (!WAIT_UNTIL(!grant_socket(fd, PEER_ADDRESS, PEER_PORT)))
		return -EPERM;
	must(connect_to(fd, PEER_ADDRESS, PEER_PORT));
	for (int i = 0; i < 1024; i++)
		if (send(fd, bytes, sizeof(bytes), MSG_DONTWAIT) < 0)
			return 0;
	return -EFBIG;
}

GATE_TEST(grant_process_exit_aborts_connection)
{
	const uint64_t initial_aborted = get_counter(RELGATE_COUNTER_ABORTED);
	rg_autoclose int listener = open_peer_listener();
	int status;
	pid_t child;

	must(rg_gate_down(gate));
	must(set_policy(RG_ROLE_PROXY, false, NULL, 0));
	must(rg_gate_claim(gate));
	must(rg_gate_request_open(gate, -1, &request_id));
	child = must(fork());
	if (!child)
		_exit(-fill_send_buffer());
	must(rg_gate_register(gate, RELGATE_PARTY_CALLOUT,
			      pidfd_open(child, 0)));
	must(waitpid(child, &status, 0));
	EXPECT_EQ(0, status);
	EXPECT_TRUE(WAIT_UNTIL(get_counter(RELGATE_COUNTER_ABORTED) >
			       initial_aborted));
}

// SPDX-License-Identifier: GPL-2.0-only
/*
 * Stress tests: malformed messages, device creation and removal, and races.
 * RELGATE_CHURN multiplies the number of rounds. Most defects show as reports
 * from KASAN, lockdep or kmemleak, under debug-suite.
 */
#include <linux/genetlink.h>
#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdlib.h>

#include "lib/gate/netlink.h"
#include "fixture.h"

#include <kselftest_harness.h>

#define SEED 1
#define SHARED_SOCKET_COUNT 8

GATE_TEST_MAIN

static int scale_rounds(int base_count)
{
	const char *factor = getenv("RELGATE_CHURN");

	return base_count * (factor ? (int)strtol(factor, NULL, 10) : 1);
}

static void allow_all_cpus(void)
{
	cpu_set_t cpu_set;

	memset(&cpu_set, 0xff, sizeof(cpu_set));
	must(sched_setaffinity(0, sizeof(cpu_set), &cpu_set));
}

/* Returns a pseudorandom number in [0, @limit). */
static size_t pick_random(size_t limit)
{
	return (size_t)random() % limit;
}

/* Starts from a valid message, so that corruption reaches the later checks. */
static struct nlmsghdr *make_valid_message(void *buffer, int fd)
{
	const enum relgate_command command =
		pick_random(RELGATE_CMD_VERDICT_NTF + 2);
	struct nlmsghdr *message = gate_init_message(gate, buffer, command);
	const struct rg_endpoint destination = make_endpoint(PEER_ADDRESS, 53);
	struct nlattr *nest;

	switch (command) {
	case RELGATE_CMD_GET_RULES:
		message->nlmsg_flags |= NLM_F_DUMP;
		break;
	case RELGATE_CMD_SET_POLICY:
		mnl_attr_put_u8(message, RELGATE_A_STATE, 1 + pick_random(2));
		mnl_attr_put_u8(message, RELGATE_A_ROLE, !!pick_random(8));
		mnl_attr_put(message, RELGATE_A_DIGEST, RG_DIGEST_SIZE,
			     (uint8_t[RG_DIGEST_SIZE]){ 0 });
		nest = mnl_attr_nest_start(message, RELGATE_A_RULE);
		mnl_attr_put_strz(message, RELGATE_A_CGROUP, "/a/b");
		mnl_attr_put_u8(message, RELGATE_A_PROTOCOL, IPPROTO_UDP);
		mnl_attr_put_u16(message, RELGATE_A_PORT, destination.port);
		mnl_attr_put(message, RELGATE_A_ADDRESS, 16,
			     &destination.address);
		mnl_attr_put_u8(message, RELGATE_A_PREFIX_LEN, 128);
		mnl_attr_nest_end(message, nest);
		break;
	case RELGATE_CMD_SEAL:
		mnl_attr_put_u32(message, RELGATE_A_LINK_FD, fd);
		break;
	case RELGATE_CMD_REGISTER:
		mnl_attr_put_u8(message, RELGATE_A_PARTY, pick_random(2));
		mnl_attr_put_u32(message, RELGATE_A_PID, getpid());
		break;
	case RELGATE_CMD_OPEN:
		mnl_attr_put_u32(message, RELGATE_A_CGROUP_FD, pick_random(16));
		break;
	case RELGATE_CMD_CLOSE:
		mnl_attr_put_u64(message, RELGATE_A_REQUEST, request_id);
		break;
	default:
		break;
	}
	return message;
}

static void corrupt_message(struct nlmsghdr *message)
{
	const size_t preserved_len = NLMSG_HDRLEN + 1; /* header and command */
	uint8_t random_bytes[40];

	for (size_t i = 0; i < sizeof(random_bytes); i++)
		random_bytes[i] = pick_random(2) ? 0 : pick_random(256);
	if (!pick_random(3))
		mnl_attr_put(message, pick_random(RELGATE_A_MAX + 3),
			     pick_random(sizeof(random_bytes)), random_bytes);
	for (size_t i = pick_random(3); i; i--)
		((uint8_t *)message)[preserved_len +
				     pick_random(message->nlmsg_len -
						 preserved_len)] =
			pick_random(256);
	if (!pick_random(4))
		message->nlmsg_len =
			preserved_len +
			pick_random(message->nlmsg_len - preserved_len);
}

static void reset_gate(void)
{
	must(rg_gate_down(gate));
	must(set_policy(RG_ROLE_PROXY, false, NULL, 0));
	register_as_agent();
	drain_records();
}

GATE_TEST(netlink_malformed_messages_leave_gate_enforcing)
{
	_Alignas(struct nlmsghdr) static char buffer[GATE_BUFFER_SIZE];
	int accepted_count = 0, refused_count = 0;

	srandom(SEED);
	for (int round = scale_rounds(50); round; round--) {
		rg_autoclose int fd = open_socket(PEER_ADDRESS, SOCK_DGRAM);

		for (int i = 0; i < 40; i++) {
			struct nlmsghdr *message =
				make_valid_message(buffer, fd);

			corrupt_message(message);
			if (gate_call(gate, message, NULL, NULL))
				refused_count++;
			else
				accepted_count++;
			send_to(fd, PEER_ADDRESS, 53, "");
		}
		reset_gate();
	}
	EXPECT_LT(scale_rounds(50), accepted_count);
	EXPECT_LT(accepted_count, refused_count);
	EXPECT_EQ(-ECONNREFUSED, send_to(open_socket(PEER_ADDRESS, SOCK_DGRAM),
					 PEER_ADDRESS, 53, "secret"));
}

GATE_TEST(lease_corrupted_is_refused_or_recorded_verbatim)
{
	const struct rg_endpoint destination = make_endpoint(PEER_ADDRESS, 53);
	int accepted_count = 0;

	srandom(SEED);
	for (int round = scale_rounds(500); round; round--) {
		rg_autoclose int fd = open_socket(PEER_ADDRESS, SOCK_DGRAM);
		struct relgate_lease lease = { .request = request_id,
					       .lifetime_ms = TIMEOUT_MS,
					       .port = destination.port };
		const size_t size = pick_random(4) ? sizeof(lease) :
						     pick_random(64);
		struct relgate_record record;

		memcpy(lease.address, &destination.address,
		       sizeof(lease.address));
		((uint8_t *)&lease)[pick_random(sizeof(lease))] =
			pick_random(256);
		if (setsockopt(fd, IPPROTO_IP, RELGATE_SO_GRANT, &lease,
			       size)) {
			ASSERT_EQ(0, drain_records());
			ASSERT_EQ(-ECONNREFUSED,
				  send_to(fd, PEER_ADDRESS, 53, ""));
			continue;
		}
		accepted_count++;
		record = read_record();
		ASSERT_EQ(sizeof(lease), size);
		ASSERT_EQ(0, lease.reserved);
		ASSERT_EQ(request_id, record.request);
		ASSERT_EQ(lease.port, record.port);
		ASSERT_EQ(0, memcmp(lease.address, record.address, 16));
	}
	EXPECT_LT(scale_rounds(50), accepted_count);
	EXPECT_GT(scale_rounds(250), accepted_count);
}

static int create_devices(void)
{
	must(unshare(CLONE_NEWNET));
	run_shell("ip -batch - <<END\n"
		  "link add port type veth peer name other\n"
		  "link add switch type bridge\n"
		  "link set port master switch up\n"
		  "link set switch up\n"
		  "link set other name moved netns peer\n"
		  "link del port\n"
		  "link add left up type veth\n"
		  "END");
	return 0;
}

GATE_TEST(hooks_namespace_removed_are_released)
{
	const uint64_t initial_count = get_counter(RELGATE_COUNTER_DEVICES);

	allow_all_cpus();
	for (int round = scale_rounds(2); round; round--) {
		ASSERT_EQ(0, run_in_child(create_devices));
		/* Races with the asynchronous cleanup of the namespace. */
		if (round % 2)
			reset_gate();
	}
	EXPECT_TRUE(WAIT_UNTIL(get_counter(RELGATE_COUNTER_DEVICES) ==
			       initial_count));
}

static int shared_sockets[SHARED_SOCKET_COUNT];
static atomic_bool is_running;
static _Atomic uint64_t shared_request_id;
static atomic_int sent_count;

static void *run_sender(void *unused)
{
	for (size_t i = 0; is_running; i++)
		sent_count += !send_to(shared_sockets[i % SHARED_SOCKET_COUNT],
				       PEER_ADDRESS, 53, "raced");
	return NULL;
}

/*
 * The module permanently aborts a socket whose lease ends with a datagram in
 * flight, so @fd needs a new socket.
 */
static void replace_socket(int fd)
{
	rg_autoclose int new_fd = open_socket(PEER_ADDRESS, SOCK_DGRAM);

	must(dup2(new_fd, fd));
}

static void *run_granter(void *unused)
{
	for (size_t i = 0; is_running; i++) {
		rg_autoclose int stream_fd =
			open_socket(PEER_ADDRESS, SOCK_STREAM | SOCK_NONBLOCK);
		struct rg_grant grant =
			make_grant(stream_fd, PEER_ADDRESS, PEER_PORT);

		grant.request = shared_request_id;
		if (!rg_gate_grant(&grant))
			connect_to(stream_fd, PEER_ADDRESS, PEER_PORT);
		grant = make_grant(shared_sockets[i % SHARED_SOCKET_COUNT],
				   PEER_ADDRESS, 53);
		grant.request = shared_request_id;
		if (rg_gate_grant(&grant) == -ECONNABORTED)
			replace_socket(grant.socket);
	}
	return NULL;
}

GATE_TEST(request_close_racing_with_grants_has_exact_count)
{
	pthread_t sender, granter;

	allow_all_cpus();
	for (size_t i = 0; i < SHARED_SOCKET_COUNT; i++)
		shared_sockets[i] = open_socket(PEER_ADDRESS, SOCK_DGRAM);
	shared_request_id = request_id;
	is_running = true;
	ASSERT_EQ(0, pthread_create(&granter, NULL, run_granter, NULL));
	ASSERT_EQ(0, pthread_create(&sender, NULL, run_sender, NULL));

	for (int round = scale_rounds(30); round; round--) {
		struct relgate_record record = read_record();
		const int initial_sent_count = sent_count;
		uint64_t grant_count = 0, next_request_id;

		ASSERT_TRUE(WAIT_UNTIL(sent_count > initial_sent_count));
		ASSERT_EQ(0, rg_gate_request_close(gate, shared_request_id));
		for (; record.kind == RELGATE_RECORD_GRANT; grant_count++) {
			ASSERT_EQ((uint64_t)shared_request_id, record.request);
			record = read_record();
		}
		ASSERT_EQ(grant_count, record.count);
		/* After the CLOSED record, every send must be refused. */
		for (size_t i = 0; i < SHARED_SOCKET_COUNT; i++)
			ASSERT_EQ(-ECONNREFUSED, send_to(shared_sockets[i],
							 PEER_ADDRESS, 53, ""));
		must(rg_gate_request_open(gate, -1, &next_request_id));
		shared_request_id = next_request_id;
	}
	is_running = false;
	pthread_join(sender, NULL);
	pthread_join(granter, NULL);
}

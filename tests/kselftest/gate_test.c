// SPDX-License-Identifier: GPL-2.0-only
/* Tests default deny, infrastructure rules, observe mode and verdict events. */
#include <linux/if_ether.h>
#include <net/if.h>
#include <netinet/ip.h>
#include <netinet/udp.h>
#include <netpacket/packet.h>
#include <poll.h>
#include <sched.h>

#include "lib/fs/file.h"

#include "fixture.h"

#include <kselftest_harness.h>

#define UNIT_CGROUP "/system.slice/unit.service"
#define LOCAL_PORT (PEER_PORT + 1) /* the peer may connect here */

GATE_TEST_MAIN

static const char *const peer_addresses[] = { PEER_ADDRESS, PEER_ADDRESS6,
					      "::ffff:" PEER_ADDRESS };

static void set_single_rule(struct rg_rule rule)
{
	must(set_policy(RG_ROLE_PROXY, false, &rule, 1));
}

static int send_datagram(const char *address, uint16_t port, const char *text)
{
	rg_autoclose int fd = open_socket(address, SOCK_DGRAM);

	return send_to(fd, address, port, text);
}

/*
 * Sends a UDP datagram to the peer's port 67 through a packet socket.
 * @ethertype goes into the Ethernet header and @socket_protocol into
 * sll_protocol, so that the two can disagree.
 */
static void send_frame(uint16_t ethertype, uint16_t socket_protocol,
		       int skip_qdisc)
{
	struct {
		struct ethhdr link;
		struct iphdr ip;
		struct udphdr udp;
		char text[8];
	} __attribute__((packed)) frame = {
		.link = { .h_dest = "\xff\xff\xff\xff\xff\xff",
			  .h_proto = htons(ethertype) },
		.ip = { .version = 4,
			.ihl = 5,
			.protocol = IPPROTO_UDP,
			.daddr = make_endpoint(PEER_ADDRESS, 0)
					 .address.s6_addr32[3] },
		.udp.dest = htons(67),
		.text = "frame",
	};
	const struct sockaddr_ll destination = {
		.sll_family = AF_PACKET,
		.sll_protocol = htons(socket_protocol),
		.sll_ifindex = if_nametoindex("local0"),
	};
	rg_autoclose int fd = must(socket(AF_PACKET, SOCK_RAW, 0));

	must(setsockopt(fd, SOL_PACKET, PACKET_QDISC_BYPASS, &skip_qdisc,
			sizeof(skip_qdisc)));
	sendto(fd, &frame, sizeof(frame), 0, (const void *)&destination,
	       sizeof(destination));
}

GATE_TEST(egress_without_grant_is_refused_until_gate_is_off)
{
	rg_autoclose int listener = open_peer_listener();

	for (int is_off = 0; is_off <= 1; is_off++) {
		for (size_t i = 0; i < ARRAY_SIZE(peer_addresses); i++) {
			const char *destination = peer_addresses[i];
			rg_autoclose int fd =
				open_socket(destination, SOCK_STREAM);

			EXPECT_EQ(is_off ? 0 : -ECONNREFUSED,
				  connect_to(fd, destination, PEER_PORT));
			EXPECT_EQ(is_off ? 0 : -ECONNREFUSED,
				  send_datagram(destination, 53, "secret"));
			EXPECT_EQ(is_off, count_captured_packets("secret"));
		}
		ASSERT_EQ(0, rg_gate_down(gate));
	}
	EXPECT_EQ(0, get_counter(RELGATE_COUNTER_DEVICES));
}

GATE_TEST(loopback_without_grant_is_allowed)
{
	rg_autoclose int fd = open_socket(LOCAL_ADDRESS, SOCK_DGRAM);

	ASSERT_EQ(0, bind_to(fd, "0.0.0.0", 5300));
	EXPECT_EQ(0, send_datagram("127.0.0.1", 5300, "one"));
	EXPECT_TRUE(receive_equals(fd, "one"));
	EXPECT_EQ(0, send_datagram(LOCAL_ADDRESS, 5300, "two"));
	EXPECT_TRUE(receive_equals(fd, "two"));
}

GATE_TEST(arp_refused_destination_is_not_resolved)
{
	/* 198.51.100.77, as the bytes of an ARP request. */
	static const char *const target = "\xc6\x33\x64\x4d";

	EXPECT_EQ(-ECONNREFUSED, send_datagram("198.51.100.77", 123, "tick"));
	EXPECT_EQ(0, count_captured_packets(target));
	set_single_rule(
		make_rule(UNIT_CGROUP, IPPROTO_UDP, "198.51.100.77", 123));
	enter_cgroup(UNIT_CGROUP);
	EXPECT_EQ(0, send_datagram("198.51.100.77", 123, "tick"));
	EXPECT_LE(1, count_captured_packets(target));
}

GATE_TEST(broadcast_allowed_is_also_delivered_locally)
{
	rg_autoclose int listener = open_socket(LOCAL_ADDRESS, SOCK_DGRAM);
	int fd;

	set_single_rule(
		make_rule(UNIT_CGROUP, IPPROTO_UDP, "198.51.100.255", 5353));
	ASSERT_EQ(0, bind_to(listener, "0.0.0.0", 5353));
	enter_cgroup(UNIT_CGROUP);
	fd = open_socket(PEER_ADDRESS, SOCK_DGRAM);
	must(setsockopt(fd, SOL_SOCKET, SO_BROADCAST, &(int){ 1 },
			sizeof(int)));
	EXPECT_EQ(0, send_to(fd, "198.51.100.255", 5353, "hello"));
	EXPECT_EQ(1, count_captured_packets("hello"));
	EXPECT_TRUE(receive_equals(listener, "hello"));
}

GATE_TEST(rule_cgroup_peer_protocol_or_port_mismatch_is_refused)
{
	rg_autoclose int stream_fd = -1;

	set_single_rule(make_rule(UNIT_CGROUP, IPPROTO_UDP, PEER_ADDRESS, 123));
	EXPECT_EQ(-ECONNREFUSED, send_datagram(PEER_ADDRESS, 123, "tick"));
	enter_cgroup("/system.slice/unit");
	EXPECT_EQ(-ECONNREFUSED, send_datagram(PEER_ADDRESS, 123, "tick"));
	enter_cgroup(UNIT_CGROUP "2");
	EXPECT_EQ(-ECONNREFUSED, send_datagram(PEER_ADDRESS, 123, "tick"));
	enter_cgroup(UNIT_CGROUP "/child");
	EXPECT_EQ(-ECONNREFUSED, send_datagram(PEER_ADDRESS, 124, "tick"));
	EXPECT_EQ(-ECONNREFUSED, send_datagram("198.51.100.3", 123, "tick"));
	EXPECT_EQ(-ECONNREFUSED, send_datagram(PEER_ADDRESS6, 123, "tick"));
	stream_fd = open_socket(PEER_ADDRESS, SOCK_STREAM);
	EXPECT_EQ(-ECONNREFUSED, connect_to(stream_fd, PEER_ADDRESS, 123));
	EXPECT_EQ(0, count_captured_packets("tick"));

	EXPECT_EQ(0, send_datagram(PEER_ADDRESS, 123, "tick"));
	EXPECT_EQ(1, count_captured_packets("tick"));
}

GATE_TEST(rule_match_allows_fragments_but_no_ip_options)
{
	static const uint8_t source_route[] = { IPOPT_LSRR, 7,	 4, 198,
						51,	    100, 2, IPOPT_NOP };
	char text[4000] = { 0 };
	int fd;

	memset(text, '.', sizeof(text) - 5);
	memcpy(text + sizeof(text) - 5, "tail", 5);
	set_single_rule(make_rule(UNIT_CGROUP, IPPROTO_UDP, "::/0", 123));
	enter_cgroup(UNIT_CGROUP);
	EXPECT_EQ(0, send_datagram(PEER_ADDRESS, 123, text));
	EXPECT_EQ(0, send_datagram(PEER_ADDRESS6, 123, text));
	EXPECT_EQ(2, count_captured_packets("tail"));
	EXPECT_EQ(-ECONNREFUSED, send_datagram(PEER_ADDRESS, 124, text));

	fd = open_socket(PEER_ADDRESS, SOCK_DGRAM);
	ASSERT_EQ(0, setsockopt(fd, SOL_IP, IP_OPTIONS, source_route,
				sizeof(source_route)));
	EXPECT_EQ(-ECONNREFUSED, send_to(fd, "203.0.113.1", 123, "tail"));
	EXPECT_EQ(0, count_captured_packets("tail"));
}

GATE_TEST(packet_socket_frame_contents_determine_verdict)
{
	enter_cgroup(UNIT_CGROUP);
	send_frame(ETH_P_IP, ETH_P_IP, 0);
	send_frame(ETH_P_IP, ETH_P_IP, 1);
	send_frame(ETH_P_ARP, ETH_P_ARP, 0);
	EXPECT_EQ(0, count_captured_packets("frame"));

	set_single_rule(make_rule(UNIT_CGROUP, IPPROTO_UDP, PEER_ADDRESS, 67));
	send_frame(ETH_P_802_EX1, ETH_P_IP, 0);
	EXPECT_EQ(0, count_captured_packets("frame"));
	send_frame(ETH_P_IP, ETH_P_IP, 0);
	send_frame(ETH_P_IP, ETH_P_IP, 1);
	EXPECT_EQ(2, count_captured_packets("frame"));
}

/* Returns whether the peer can connect to a listener in @cgroup. */
static bool is_listener_reachable(const char *cgroup, int timeout_ms)
{
	rg_autoclose int client =
		open_peer_socket(AF_INET, SOCK_STREAM | SOCK_NONBLOCK);
	struct pollfd poll_fd = { .fd = client, .events = POLLOUT };
	rg_autoclose int listener = -1;

	enter_cgroup(cgroup);
	listener = open_socket(LOCAL_ADDRESS, SOCK_STREAM);
	must(bind_to(listener, LOCAL_ADDRESS, LOCAL_PORT));
	must(listen(listener, 1));
	connect_to(client, LOCAL_ADDRESS, LOCAL_PORT);
	count_captured_packets(PEER_ADDRESS);
	return poll(&poll_fd, 1, timeout_ms) == 1 && poll_fd.revents == POLLOUT;
}

GATE_TEST(listener_with_or_without_syncookies_needs_rule)
{
	static const char *const syncookie_modes[] = { "2", "1" };

	for (size_t i = 0; i < ARRAY_SIZE(syncookie_modes); i++) {
		must(rg_file_write_attribute(
			"/proc/sys/net/ipv4/tcp_syncookies",
			syncookie_modes[i]));
		must(set_policy(RG_ROLE_PROXY, false, NULL, 0));
		EXPECT_FALSE(is_listener_reachable(UNIT_CGROUP, 0));
		set_single_rule(
			make_rule(UNIT_CGROUP, IPPROTO_TCP, NULL, LOCAL_PORT));
		EXPECT_FALSE(is_listener_reachable("/other", 0));
		EXPECT_TRUE(is_listener_reachable(UNIT_CGROUP, TIMEOUT_MS));
	}
}

GATE_TEST(listen_rule_outbound_connection_is_refused)
{
	rg_autoclose int listener = open_peer_listener();
	int fd;

	set_single_rule(make_rule(UNIT_CGROUP, IPPROTO_TCP, NULL, 2222));
	enter_cgroup(UNIT_CGROUP);
	fd = open_socket(PEER_ADDRESS, SOCK_STREAM);
	ASSERT_EQ(0, bind_to(fd, LOCAL_ADDRESS, 2222));
	EXPECT_EQ(-ECONNREFUSED, connect_to(fd, PEER_ADDRESS, PEER_PORT));
	set_single_rule(
		make_rule(UNIT_CGROUP, IPPROTO_TCP, PEER_ADDRESS, PEER_PORT));
	EXPECT_EQ(0, connect_to(fd, PEER_ADDRESS, PEER_PORT));
}

GATE_TEST(connection_rule_removed_stops_sending)
{
	rg_autoclose int listener = open_peer_listener();
	int fd;

	set_single_rule(
		make_rule(UNIT_CGROUP, IPPROTO_TCP, PEER_ADDRESS, PEER_PORT));
	enter_cgroup(UNIT_CGROUP);
	fd = open_socket(PEER_ADDRESS, SOCK_STREAM);
	ASSERT_EQ(0, connect_to(fd, PEER_ADDRESS, PEER_PORT));
	EXPECT_EQ(0, send_text(fd, "early"));
	EXPECT_EQ(1, count_captured_packets("early"));
	must(set_policy(RG_ROLE_PROXY, false, NULL, 0));
	EXPECT_EQ(0, send_text(fd, "late"));
	EXPECT_EQ(0, count_captured_packets("late"));
}

GATE_TEST(set_policy_invalid_rule_preserves_old_policy)
{
	const struct rg_rule invalid_rules[] = {
		make_rule("/", IPPROTO_UDP, PEER_ADDRESS, 1),
		make_rule("unit", IPPROTO_UDP, PEER_ADDRESS, 1),
		make_rule("", IPPROTO_UDP, PEER_ADDRESS, 1),
		make_rule(RG_CGROUP, IPPROTO_UDP, PEER_ADDRESS, 1),
		make_rule(SANDBOX_CGROUP, IPPROTO_UDP, PEER_ADDRESS, 1),
		make_rule(UNIT_CGROUP, IPPROTO_SCTP, PEER_ADDRESS, 1),
		make_rule(UNIT_CGROUP, IPPROTO_TCP, PEER_ADDRESS, 0),
		make_rule(UNIT_CGROUP, IPPROTO_ICMP, PEER_ADDRESS, 1),
	};

	set_single_rule(make_rule(UNIT_CGROUP, IPPROTO_UDP, PEER_ADDRESS, 123));
	for (size_t i = 0; i < ARRAY_SIZE(invalid_rules); i++)
		EXPECT_EQ(-EINVAL, set_policy(RG_ROLE_PROXY, true,
					      &invalid_rules[i], 1));
	enter_cgroup(UNIT_CGROUP);
	EXPECT_EQ(0, send_datagram(PEER_ADDRESS, 123, "tick"));
	EXPECT_EQ(-ECONNREFUSED, send_datagram(PEER_ADDRESS, 124, "tick"));
}

GATE_TEST(device_in_new_namespace_is_gated)
{
	ASSERT_EQ(0, unshare(CLONE_NEWNET));
	run_shell("ip link add later type veth\n"
		  "ip address add 203.0.113.1/24 dev later\n"
		  "ip link set later up\n");
	EXPECT_EQ(-ECONNREFUSED, send_datagram("203.0.113.2", 53, "secret"));
	ASSERT_EQ(0, rg_gate_down(gate));
	EXPECT_EQ(0, send_datagram("203.0.113.2", 53, "secret"));
}

/* Copies @verdict to @context if their destination ports are equal. */
static void store_matching_verdict(void *context,
				   const struct rg_verdict *verdict)
{
	if (verdict->to.port == ((struct rg_verdict *)context)->to.port)
		*(struct rg_verdict *)context = *verdict;
}

GATE_TEST(observe_mode_denied_packet_is_sent_and_reported)
{
	static const struct rg_watch_ops ops = {
		.verdict = store_matching_verdict
	};
	struct rg_verdict reported;
	struct rg_watch *watch;

	ASSERT_EQ(0, rg_watch_open(&watch, &ops, &reported));
	enter_cgroup(UNIT_CGROUP);
	for (int observe = 0; observe <= 1; observe++) {
		const enum relgate_counter counter =
			observe ? RELGATE_COUNTER_OBSERVED :
				  RELGATE_COUNTER_DENIED;
		const uint64_t initial_count = get_counter(counter);

		must(set_policy(RG_ROLE_PROXY, observe, NULL, 0));
		reported = (struct rg_verdict){ .to.port = 7000 + observe };
		send_datagram(PEER_ADDRESS, reported.to.port, "secret");
		EXPECT_EQ(observe, count_captured_packets("secret"));
		EXPECT_LT(initial_count, get_counter(counter));
		ASSERT_TRUE(
			WAIT_UNTIL(!rg_watch_drain(watch) && reported.count));
		EXPECT_EQ(observe ? RELGATE_VERDICT_OBSERVED :
				    RELGATE_VERDICT_DENIED,
			  reported.verdict);
		EXPECT_EQ(1, reported.count);
		EXPECT_EQ(getpid(), reported.pid);
		EXPECT_STREQ(UNIT_CGROUP, reported.cgroup);
	}
}

/* Returns -EPERM only if every privileged operation fails with -EPERM. */
static int try_changes_unprivileged(void)
{
	static const struct rg_watch_ops ops = {
		.verdict = store_matching_verdict
	};
	struct rg_gate_status status;
	struct rg_watch *watch;

	must(setuid(65534));
	must(rg_gate_open(&gate));
	must(rg_gate_get_status(gate, &status));
	if (rg_gate_down(gate) != -EPERM || rg_gate_claim(gate) != -EPERM ||
	    rg_watch_open(&watch, &ops, NULL) != -EPERM)
		return 0;
	return set_policy(RG_ROLE_PROXY, true, NULL, 0);
}

GATE_TEST(netlink_unprivileged_caller_can_only_read_status)
{
	EXPECT_EQ(-EPERM, run_in_child(try_changes_unprivileged));
	EXPECT_EQ(0, set_policy(RG_ROLE_PROXY, true, NULL, 0));
}

GATE_TEST(status_tc_filter_is_reported_as_bypass)
{
	struct rg_gate_status status;

	run_shell("tc qdisc add dev local0 clsact");
	must(rg_gate_get_status(gate, &status));
	EXPECT_STREQ("", status.bypass);
	run_shell(
		"tc filter add dev local0 egress u32 match u8 0 0 classid 1:1");
	must(rg_gate_get_status(gate, &status));
	EXPECT_STREQ("local0 has a tc filter", status.bypass);
	run_shell("tc qdisc del dev local0 clsact");
}

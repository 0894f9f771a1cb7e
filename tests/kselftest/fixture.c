// SPDX-License-Identifier: GPL-2.0-only
/* The fixture shared by all kselftests; fixture.h describes the network. */
#include <linux/if_ether.h>
#include <net/if.h>
#include <netpacket/packet.h>
#include <poll.h>
#include <sched.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/pidfd.h>
#include <sys/wait.h>

#include "lib/cli/spawn.h"
#include "lib/fs/file.h"

#include "fixture.h"

#define PEER_NAMESPACE "/run/netns/peer"
#define FIXTURE_CGROUP "/fixture"
#define MARKER_PORT 9999
#define MARKER "<marker>"

struct rg_gate *gate;
uint64_t request_id;

static struct rg_ring *ring;
static struct rg_buf pending_records;
static int capture_socket, marker_sockets[2];
static const char *const marker_addresses[] = { PEER_ADDRESS, PEER_ADDRESS6 };

long encode_errno(long result)
{
	return result < 0 ? -errno : result;
}

int must(long result)
{
	if (result < 0)
		rg_die("fixture step failed (result %ld, errno: %m): %s",
		       result, rg_get_error());
	return (int)result;
}

void run_shell(const char *script)
{
	must(rg_spawn_run(RG_ARGV("sh", "-ec", script), NULL));
}

int open_cgroup(const char *path)
{
	rg_autofree char *directory = rg_asprintf(RG_CGROUP_MOUNT "%s", path);

	must(rg_create_directory(directory, 0755));
	return must(open(directory, O_RDONLY | O_DIRECTORY));
}

void enter_cgroup(const char *path)
{
	rg_autoclose int directory = open_cgroup(path);
	rg_autoclose int procs_file =
		must(openat(directory, "cgroup.procs", O_WRONLY));

	must(write(procs_file, "0", 1));
}

int run_in_child(int (*function)(void))
{
	const pid_t child = must(fork());
	int status;

	if (!child)
		_exit(-function());
	must(waitpid(child, &status, 0));
	return WIFEXITED(status) ? -WEXITSTATUS(status) : -EINTR;
}

struct rg_endpoint make_endpoint(const char *address, uint16_t port)
{
	struct rg_endpoint endpoint = { .port = port };

	must(rg_address_parse(address, &endpoint.address));
	return endpoint;
}

static int set_timeouts(int fd)
{
	const struct timeval timeout = { .tv_sec = 60 };

	must(setsockopt(fd, SOL_SOCKET, SO_RCVTIMEO, &timeout,
			sizeof(timeout)));
	must(setsockopt(fd, SOL_SOCKET, SO_SNDTIMEO, &timeout,
			sizeof(timeout)));
	return fd;
}

int open_socket(const char *address, int type)
{
	return set_timeouts(must(
		socket(strchr(address, ':') ? AF_INET6 : AF_INET, type, 0)));
}

int open_peer_socket(int family, int type)
{
	rg_autoclose int local_namespace =
		must(open("/proc/self/ns/net", O_RDONLY));
	rg_autoclose int peer_namespace = must(open(PEER_NAMESPACE, O_RDONLY));
	int fd;

	enter_cgroup(FIXTURE_CGROUP);
	must(setns(peer_namespace, CLONE_NEWNET));
	fd = must(socket(family, type,
			 family == AF_PACKET ? htons(ETH_P_ALL) : 0));
	must(setns(local_namespace, CLONE_NEWNET));
	enter_cgroup("");
	return set_timeouts(fd);
}

int open_peer_listener(void)
{
	const int fd = open_peer_socket(AF_INET6, SOCK_STREAM);

	must(bind_to(fd, "::", PEER_PORT));
	must(listen(fd, SOMAXCONN));
	return fd;
}

static socklen_t to_sockaddr(const char *address, uint16_t port,
			     union rg_sockaddr *out)
{
	const struct rg_endpoint endpoint = make_endpoint(address, port);

	if (!strchr(address, ':'))
		return rg_endpoint_to_sockaddr(&endpoint, out);
	/* Keep a v4-mapped address in AF_INET6 form, to match its socket. */
	out->v6 = (struct sockaddr_in6){ .sin6_family = AF_INET6,
					 .sin6_port = htons(port),
					 .sin6_addr = endpoint.address };
	return sizeof(out->v6);
}

int bind_to(int fd, const char *address, uint16_t port)
{
	union rg_sockaddr local;
	const socklen_t len = to_sockaddr(address, port, &local);

	must(setsockopt(fd, SOL_SOCKET, SO_REUSEADDR, &(int){ 1 },
			sizeof(int)));
	return ERRNO(bind(fd, &local.any, len));
}

int connect_to(int fd, const char *address, uint16_t port)
{
	union rg_sockaddr destination;
	const socklen_t len = to_sockaddr(address, port, &destination);

	return ERRNO(connect(fd, &destination.any, len));
}

int send_to(int fd, const char *address, uint16_t port, const char *text)
{
	union rg_sockaddr destination;
	const socklen_t len = to_sockaddr(address, port, &destination);

	return sendto(fd, text, strlen(text), 0, &destination.any, len) < 0 ?
		       -errno :
		       0;
}

int send_text(int fd, const char *text)
{
	return send(fd, text, strlen(text), MSG_NOSIGNAL) < 0 ? -errno : 0;
}

bool receive_equals(int fd, const char *text)
{
	char received[256] = { 0 };

	return recv(fd, received, sizeof(received) - 1, 0) > 0 &&
	       !strcmp(received, text);
}

/*
 * Sends one marker datagram per address family and reads the capture until both
 * arrive. fixture_setup() pins the process to one CPU, which keeps packets in
 * order, so every packet sent before this call precedes the markers.
 */
int count_captured_packets(const char *text)
{
	size_t pending_markers = ARRAY_SIZE(marker_sockets);
	static char packet[65536];
	int count = 0;

	for (size_t i = 0; i < ARRAY_SIZE(marker_sockets); i++)
		must(send_to(marker_sockets[i], marker_addresses[i],
			     MARKER_PORT, MARKER));
	while (pending_markers) {
		const int len =
			must(recv(capture_socket, packet, sizeof(packet), 0));

		pending_markers -=
			!!memmem(packet, len, MARKER, strlen(MARKER));
		count += !!memmem(packet, len, text, strlen(text));
	}
	return count;
}

struct rg_rule make_rule(const char *cgroup, uint8_t protocol, const char *peer,
			 uint16_t port)
{
	struct rg_rule rule = { .cgroup = (char *)cgroup,
				.protocol = protocol,
				.port = port,
				.listen = !peer };

	if (peer)
		must(rg_prefix_parse(peer, &rule.peer));
	return rule;
}

int set_policy(enum rg_role role, bool observe, const struct rg_rule *rules,
	       size_t count)
{
	const struct rg_rule fixture_rules[] = {
		make_rule(FIXTURE_CGROUP, IPPROTO_UDP, "::/0", MARKER_PORT),
		make_rule(FIXTURE_CGROUP, IPPROTO_TCP, LOCAL_ADDRESS,
			  PEER_PORT + 1),
		make_rule(FIXTURE_CGROUP, IPPROTO_TCP, NULL, PEER_PORT),
		make_rule(FIXTURE_CGROUP, IPPROTO_UDP, NULL, PEER_PORT),
	};
	rg_autofree struct rg_rule *all_rules = rg_realloc_array(
		NULL, count + ARRAY_SIZE(fixture_rules), sizeof(*all_rules));
	struct rg_policy policy = {
		.role = role,
		.rules = all_rules,
		.rule_count = count + ARRAY_SIZE(fixture_rules),
		.digest = "the test fixture's policy digest"
	};

	memcpy(all_rules, fixture_rules, sizeof(fixture_rules));
	for (size_t i = 0; i < count; i++)
		all_rules[ARRAY_SIZE(fixture_rules) + i] = rules[i];
	return rg_gate_set_policy(gate, &policy, observe);
}

uint64_t get_counter(enum relgate_counter counter)
{
	struct rg_gate_status status;

	must(rg_gate_get_status(gate, &status));
	return status.counters[counter];
}

struct rg_grant make_grant(int fd, const char *address, uint16_t port)
{
	socklen_t len = sizeof(int);
	int type = 0;

	getsockopt(fd, SOL_SOCKET, SO_TYPE, &type, &len);
	return (struct rg_grant){
		.request = request_id,
		.class = type == SOCK_DGRAM ? RELGATE_CLASS_LOOKUP :
					      RELGATE_CLASS_TOOL,
		.socket = fd,
		.to = make_endpoint(address, port),
		.lifetime_ms = RELGATE_MAX_LIFETIME_MS,
	};
}

int grant_socket(int fd, const char *address, uint16_t port)
{
	const struct rg_grant grant = make_grant(fd, address, port);

	return rg_gate_grant(&grant);
}

int open_granted_connection(int *peer)
{
	rg_autoclose int listener = open_peer_listener();
	const int fd = open_socket(PEER_ADDRESS, SOCK_STREAM);

	must(grant_socket(fd, PEER_ADDRESS, PEER_PORT));
	must(connect_to(fd, PEER_ADDRESS, PEER_PORT));
	*peer = must(accept(listener, NULL, NULL));
	return fd;
}

static void queue_record(void *context, const struct relgate_record *record)
{
	rg_buf_append(&pending_records, RG_SPAN(record, sizeof(*record)));
}

struct relgate_record read_record(void)
{
	struct pollfd readable = { .fd = rg_ring_get_fd(ring),
				   .events = POLLIN };
	struct relgate_record record;

	while (!pending_records.len) {
		if (poll(&readable, 1, TIMEOUT_MS) != 1)
			rg_die("no record in the ring after %d ms", TIMEOUT_MS);
		must(rg_ring_drain(ring));
	}
	memcpy(&record, pending_records.data, sizeof(record));
	rg_buf_consume(&pending_records, sizeof(record));
	return record;
}

struct relgate_record close_request(void)
{
	struct relgate_record record;

	must(rg_gate_request_close(gate, request_id));
	do
		record = read_record();
	while (record.kind != RELGATE_RECORD_CLOSED ||
	       record.request != request_id);
	return record;
}

size_t drain_records(void)
{
	size_t count;

	must(rg_ring_drain(ring));
	count = pending_records.len / sizeof(struct relgate_record);
	rg_buf_consume(&pending_records, pending_records.len);
	return count;
}

void fixture_init(uint32_t ring_size)
{
	if (access("/sys/module/relgate", F_OK))
		run_shell("modprobe relgate");
	if (ring_size != RG_RING_DEFAULT)
		must(rg_recorder_unload());
	must(rg_recorder_load_sized(ring_size));
	if (!access(PEER_NAMESPACE, F_OK))
		return;
	run_shell("echo 0 >/proc/sys/net/ipv6/conf/default/accept_dad\n"
		  "ip netns add peer\n"
		  "ip link add local0 type veth peer name peer0 netns peer\n"
		  "ip address add " LOCAL_ADDRESS "/24 dev local0\n"
		  "ip address add 2001:db8:1::1/64 dev local0 nodad\n"
		  "ip link set local0 up\n"
		  "ip -n peer address add " PEER_ADDRESS "/24 dev peer0\n"
		  "ip -n peer address add " PEER_ADDRESS6
		  "/64 dev peer0 nodad\n"
		  "ip -n peer link set peer0 up\n");
}

void register_as_agent(void)
{
	rg_autoclose int self = must(pidfd_open(getpid(), 0));

	must(rg_gate_claim(gate));
	must(rg_gate_register(gate, RELGATE_PARTY_CALLOUT, self));
	must(rg_gate_register(gate, RELGATE_PARTY_DISPATCH, self));
	must(rg_gate_request_open(gate, -1, &request_id));
}

void fixture_setup(void)
{
	cpu_set_t cpu_set = { 0 };

	CPU_SET(0, &cpu_set);
	must(sched_setaffinity(0, sizeof(cpu_set), &cpu_set));
	signal(SIGPIPE, SIG_IGN);
	must(rg_gate_open(&gate));
	must(rg_ring_open(&ring, queue_record, NULL));
	must(rg_gate_down(gate));
	if (!WAIT_UNTIL(!get_counter(RELGATE_COUNTER_REQUESTS)))
		rg_die("the previous test's requests are still open");
	drain_records();
	must(set_policy(RG_ROLE_PROXY, false, NULL, 0));
	register_as_agent();

	capture_socket = open_peer_socket(AF_PACKET, SOCK_RAW);
	must(setsockopt(capture_socket, SOL_PACKET, PACKET_IGNORE_OUTGOING,
			&(int){ 1 }, sizeof(int)));
	enter_cgroup(FIXTURE_CGROUP);
	for (size_t i = 0; i < ARRAY_SIZE(marker_sockets); i++)
		marker_sockets[i] =
			open_socket(marker_addresses[i], SOCK_DGRAM);
	enter_cgroup("");
	/* The markers also complete ARP and neighbour discovery. */
	count_captured_packets(MARKER);
}

void fixture_teardown(void)
{
	rg_gate_down(gate);
}

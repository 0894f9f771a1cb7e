/* SPDX-License-Identifier: GPL-2.0-only */
/*
 * The fixture shared by all kselftests. It builds this network in a guest:
 *
 *   initial namespace                    namespace "peer"
 *   local0 198.51.100.1  <--- veth --->  peer0 198.51.100.2 (packet capture)
 *          2001:db8:1::1                       2001:db8:1::2
 *
 * The gate covers both namespaces, so the peer's sockets are created in a
 * cgroup that has infrastructure rules. The test process acts as the monitor,
 * callout and dispatch. A helper whose result a test asserts on returns a
 * negative errno; any other failure terminates the test process.
 */
#ifndef KSELFTEST_FIXTURE_H
#define KSELFTEST_FIXTURE_H

#include <fcntl.h>
#include <sys/socket.h>
#include <unistd.h>

#include "lib/gate/gate.h"
#include "lib/gate/recorder.h"
#include "lib/node/ipc.h"

#define LOCAL_ADDRESS "198.51.100.1"
#define PEER_ADDRESS "198.51.100.2"
#define PEER_ADDRESS6 "2001:db8:1::2"
#define PEER_PORT 80 /* the peer may listen here, on TCP and UDP */
#define TIMEOUT_MS 60000
#define SANDBOX_CGROUP RG_CGROUP "/" RELGATE_CGROUP_SANDBOXES "/test"

/* The result of the system call @call, with -errno in place of -1. */
#define ERRNO(call) encode_errno(call)
/* Polls @condition every 10 ms. False if it is still false after 6000 polls. */
#define WAIT_UNTIL(condition)                        \
	({                                           \
		int polls_left = 6000;               \
		while (!(condition) && --polls_left) \
			usleep(10000);               \
		polls_left > 0;                      \
	})
/* The harness's default 30 s timeout is too short for emulation with KASAN. */
#define GATE_TEST(name) TEST_F_TIMEOUT(gate, name, 900)
/* Defines the fixture and the signature of main(); the body follows. */
#define GATE_TEST_CUSTOM_MAIN       \
	FIXTURE(gate){};            \
	FIXTURE_SETUP(gate)         \
	{                           \
		fixture_setup();    \
	}                           \
	FIXTURE_TEARDOWN(gate)      \
	{                           \
		fixture_teardown(); \
	}                           \
	int main(int argc, char **argv)
/* Defines the fixture and a main() that uses the default ring size. */
#define GATE_TEST_MAIN                               \
	GATE_TEST_CUSTOM_MAIN                        \
	{                                            \
		fixture_init(RG_RING_DEFAULT);       \
		return test_harness_run(argc, argv); \
	}

extern struct rg_gate *gate;
extern uint64_t request_id; /* fixture_setup() opens this request */

/**
 * encode_errno() - fold errno into a system call's result
 * @result: the system call's return value
 *
 * Return: @result, or -errno if @result is negative.
 */
long encode_errno(long result);

/**
 * must() - terminate the test process if a setup step failed
 * @result: the return value of the step; negative means failure
 *
 * Return: @result.
 */
int must(long result);

/**
 * run_shell() - run a setup script, which must succeed
 * @script: commands for "sh -e"
 */
void run_shell(const char *script);

/**
 * fixture_init() - load the module and the recorder, and create the network
 * @ring_size: size of the record ring in bytes
 *
 * Call it once per program. Programs share one boot, so it reuses what exists;
 * a @ring_size other than RG_RING_DEFAULT replaces the recorder.
 */
void fixture_init(uint32_t ring_size);

/**
 * fixture_setup() - prepare one test
 *
 * Sets an enforcing proxy policy, calls register_as_agent(), starts the packet
 * capture and pins the process to CPU 0.
 */
void fixture_setup(void);

/**
 * fixture_teardown() - turn the gate off, so that the test's connections can
 *   close
 */
void fixture_teardown(void);

/**
 * register_as_agent() - become the monitor, callout and dispatch
 *
 * Also opens a request, and stores its ID in request_id.
 */
void register_as_agent(void);

/**
 * set_policy() - set a policy with the fixture's rules followed by @rules
 * @role: the node's role
 * @observe: true for observe mode, false to enforce
 * @rules: additional rules
 * @count: number of @rules
 *
 * Return: the result of rg_gate_set_policy().
 */
int set_policy(enum rg_role role, bool observe, const struct rg_rule *rules,
	       size_t count);

/**
 * make_rule() - build an infrastructure rule
 * @cgroup: cgroup path, which the rule borrows
 * @protocol: IPPROTO_*
 * @peer: destination prefix, or NULL for a listen rule
 * @port: destination port, or the local port of a listen rule
 *
 * Return: the rule.
 */
struct rg_rule make_rule(const char *cgroup, uint8_t protocol, const char *peer,
			 uint16_t port);

/**
 * get_counter() - read one of the module's counters
 * @counter: the counter to read
 *
 * Return: the current value.
 */
uint64_t get_counter(enum relgate_counter counter);

/**
 * open_cgroup() - open a cgroup, creating it if necessary
 * @path: path below the cgroup2 root
 *
 * Return: a directory descriptor, which the caller owns.
 */
int open_cgroup(const char *path);

/**
 * enter_cgroup() - move this process to a cgroup, creating it if necessary
 * @path: path below the cgroup2 root, or "" for the root
 */
void enter_cgroup(const char *path);

/**
 * run_in_child() - call a function in a child process and wait for it
 * @function: returns 0 or a negative errno
 *
 * Return: the result of @function, or -EINTR if a signal killed the child.
 */
int run_in_child(int (*function)(void));

/**
 * make_endpoint() - build an endpoint
 * @address: IPv4 or IPv6 address, as text
 * @port: port in host order
 *
 * Return: the endpoint.
 */
struct rg_endpoint make_endpoint(const char *address, uint16_t port);

/**
 * open_socket() - create a socket with 60 s send and receive timeouts
 * @address: selects the address family only
 * @type: as for socket()
 *
 * Return: the descriptor, which the caller owns.
 */
int open_socket(const char *address, int type);

/**
 * open_peer_socket() - like open_socket(), in the peer namespace
 * @family: as for socket(); AF_PACKET receives all protocols
 * @type: as for socket()
 *
 * Leaves the calling process in the root cgroup.
 *
 * Return: the descriptor, which the caller owns.
 */
int open_peer_socket(int family, int type);

/**
 * open_peer_listener() - listen on TCP PEER_PORT in the peer namespace
 *
 * Return: a dual-stack listening socket, which the caller owns.
 */
int open_peer_listener(void);

/**
 * bind_to() - bind a socket, with SO_REUSEADDR
 * @fd: the socket
 * @address: local address
 * @port: local port
 *
 * Return: 0 or a negative errno.
 */
int bind_to(int fd, const char *address, uint16_t port);

/**
 * connect_to() - connect a socket
 * @fd: the socket
 * @address: destination address
 * @port: destination port
 *
 * Return: 0 or a negative errno.
 */
int connect_to(int fd, const char *address, uint16_t port);

/**
 * send_to() - send a datagram
 * @fd: the socket
 * @address: destination address
 * @port: destination port
 * @text: the payload, sent without its NUL
 *
 * Return: 0 or a negative errno.
 */
int send_to(int fd, const char *address, uint16_t port, const char *text);

/**
 * send_text() - send on a connected socket
 * @fd: the socket
 * @text: the payload, sent without its NUL
 *
 * Return: 0 or a negative errno.
 */
int send_text(int fd, const char *text);

/**
 * receive_equals() - receive once and compare the data
 * @fd: the socket
 * @text: the expected data, at most 255 bytes
 *
 * Return: true if the received data equals @text.
 */
bool receive_equals(int fd, const char *text);

/**
 * count_captured_packets() - consume the packets captured at the peer
 * @text: the bytes to search each packet for
 *
 * Return: the number of packets since the previous call that contain @text.
 */
int count_captured_packets(const char *text);

/**
 * make_grant() - build a grant for request_id, with the maximum lifetime
 * @fd: the socket
 * @address: destination address
 * @port: destination port
 *
 * Return: a lookup grant if @fd is a datagram socket, otherwise a tool grant.
 */
struct rg_grant make_grant(int fd, const char *address, uint16_t port);

/**
 * grant_socket() - request the grant that make_grant() builds
 * @fd: the socket
 * @address: destination address
 * @port: destination port
 *
 * Return: the result of rg_gate_grant().
 */
int grant_socket(int fd, const char *address, uint16_t port);

/**
 * open_granted_connection() - connect to the peer's PEER_PORT under a grant
 * @peer: receives the peer's end of the connection
 *
 * Return: the local end. The caller owns both descriptors.
 */
int open_granted_connection(int *peer);

/**
 * read_record() - wait up to TIMEOUT_MS for the next record in the ring
 *
 * Return: the record.
 */
struct relgate_record read_record(void);

/**
 * close_request() - close request_id and skip to its CLOSED record
 *
 * Return: the CLOSED record.
 */
struct relgate_record close_request(void);

/**
 * drain_records() - discard all pending records, without waiting
 *
 * Return: the number of records discarded.
 */
size_t drain_records(void);

#endif

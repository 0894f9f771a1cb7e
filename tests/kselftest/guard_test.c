// SPDX-License-Identifier: GPL-2.0-only
/*
 * Tests the BPF guards: sandbox confinement, address families that bypass the
 * gate, and transfer of a granted socket to another process.
 */
#include <sched.h>
#include <sys/mount.h>
#include <sys/pidfd.h>
#include <sys/stat.h>
#include <sys/un.h>

#include "fixture.h"

#include <kselftest_harness.h>

#define TEST_DIRECTORY "/run/guard"
#define SMC_PROTOCOL 256 /* IPPROTO_SMC, which older headers lack */

GATE_TEST_MAIN

static void open_sandbox_request(void)
{
	rg_autoclose int cgroup = open_cgroup(SANDBOX_CGROUP);

	must(rg_gate_request_open(gate, cgroup, &request_id));
}

static void enter_sandbox(void)
{
	must(unshare(CLONE_NEWNET));
	enter_cgroup(SANDBOX_CGROUP);
}

GATE_TEST(request_open_invalid_or_used_cgroup_is_refused)
{
	uint64_t id;

	EXPECT_EQ(-EINVAL, rg_gate_request_open(gate, open_cgroup("/x"), &id));
	EXPECT_EQ(-EBADF, rg_gate_request_open(gate, STDIN_FILENO, &id));
	open_sandbox_request();
	EXPECT_EQ(-EEXIST,
		  rg_gate_request_open(gate, open_cgroup(SANDBOX_CGROUP), &id));
	close_request();
	EXPECT_EQ(0,
		  rg_gate_request_open(gate, open_cgroup(SANDBOX_CGROUP), &id));
}

GATE_TEST(denials_same_destination_share_one_record)
{
	const struct rg_endpoint expected = make_endpoint(PEER_ADDRESS6, 0);
	struct relgate_record record;
	int fd;

	open_sandbox_request();
	enter_cgroup(SANDBOX_CGROUP);
	fd = open_socket(PEER_ADDRESS, SOCK_DGRAM);
	for (int i = 0; i < 3; i++)
		EXPECT_EQ(-ECONNREFUSED,
			  send_to(fd, PEER_ADDRESS, 9, "secret"));
	EXPECT_EQ(0, send_to(fd, "127.0.0.1", 9, "local"));
	EXPECT_EQ(-ECONNREFUSED,
		  connect_to(open_socket(PEER_ADDRESS6, SOCK_STREAM),
			     PEER_ADDRESS6, 443));
	EXPECT_EQ(0, drain_records());
	must(rg_gate_request_close(gate, request_id));

	record = read_record();
	EXPECT_EQ(RELGATE_RECORD_DENIED, record.kind);
	EXPECT_EQ(request_id, record.request);
	EXPECT_EQ(IPPROTO_UDP, record.protocol);
	EXPECT_EQ(9, record.port);
	EXPECT_EQ(3, record.count);
	record = read_record();
	EXPECT_EQ(IPPROTO_TCP, record.protocol);
	EXPECT_EQ(443, record.port);
	EXPECT_EQ(0, memcmp(record.address, &expected.address, 16));
	record = read_record();
	EXPECT_EQ(RELGATE_RECORD_CLOSED, record.kind);
	EXPECT_EQ(0, record.unrecorded);
}

GATE_TEST(denials_over_limit_are_counted_as_unrecorded)
{
	int fd;

	open_sandbox_request();
	enter_sandbox();
	fd = open_socket(PEER_ADDRESS, SOCK_DGRAM);
	for (int port = 1; port <= RELGATE_MAX_DENIALS + 5; port++)
		EXPECT_EQ(-ECONNREFUSED,
			  send_to(fd, PEER_ADDRESS, port, "secret"));
	EXPECT_EQ(5, close_request().unrecorded);
}

#define BACKEND_SLOT 7

/* Causes three denials. The loopback attempt does not count as one. */
static int run_backend(void)
{
	const uid_t uid = RELGATE_FIRST_SANDBOX_UID + BACKEND_SLOT;

	enter_sandbox();
	must(setresuid(uid, uid, uid));
	send_to(open_socket(PEER_ADDRESS, SOCK_DGRAM), PEER_ADDRESS, 9,
		"secret");
	connect_to(open_socket(PEER_ADDRESS6, SOCK_STREAM), PEER_ADDRESS6, 443);
	connect_to(open_socket(PEER_ADDRESS, SOCK_STREAM), "127.0.0.1", 9);
	return ERRNO(socket(AF_VSOCK, SOCK_STREAM, 0));
}

GATE_TEST(backend_denials_without_request_are_counted_by_slot)
{
	must(rg_backend_denials_open());
	EXPECT_EQ(-EPERM, run_in_child(run_backend));
	EXPECT_EQ(3, rg_backend_denials_read(BACKEND_SLOT));
	EXPECT_EQ(0, rg_backend_denials_read(BACKEND_SLOT + 1));
	EXPECT_EQ(0, drain_records());

	open_sandbox_request();
	EXPECT_EQ(-EPERM, run_in_child(run_backend));
	EXPECT_EQ(1, close_request().unrecorded);
	EXPECT_EQ(3, rg_backend_denials_read(BACKEND_SLOT));
}

GATE_TEST(socket_family_bypassing_hook_is_refused)
{
	static const int families[] = { AF_XDP, AF_VSOCK, AF_SMC, AF_RDS };

	for (size_t i = 0; i < ARRAY_SIZE(families); i++)
		EXPECT_EQ(-EPERM, ERRNO(socket(families[i], SOCK_RAW, 0)));
	EXPECT_EQ(-EPERM, ERRNO(socket(AF_INET, SOCK_STREAM, SMC_PROTOCOL)));
	must(set_policy(RG_ROLE_PROXY, true, NULL, 0));
	EXPECT_LE(0, socket(AF_XDP, SOCK_RAW, 0));
}

static int connect_unix(int type, const char *path)
{
	struct sockaddr_un address = { .sun_family = AF_UNIX };
	rg_autoclose int fd = must(socket(AF_UNIX, type, 0));

	snprintf(address.sun_path, sizeof(address.sun_path), "%s", path);
	return ERRNO(connect(fd, (const void *)&address, sizeof(address)));
}

static void listen_unix(int type, const char *path)
{
	struct sockaddr_un address = { .sun_family = AF_UNIX };
	const int fd = must(socket(AF_UNIX, type, 0));

	snprintf(address.sun_path, sizeof(address.sun_path), "%s", path);
	must(bind(fd, (const void *)&address, sizeof(address)));
	listen(fd, 4);
}

GATE_TEST(sandbox_socket_or_fifo_on_read_only_mount_is_refused)
{
	must(unshare(CLONE_NEWNS));
	must(mount(NULL, "/", NULL, MS_REC | MS_PRIVATE, NULL));
	mkdir(TEST_DIRECTORY, 0755);
	must(mount("tmpfs", TEST_DIRECTORY, "tmpfs", 0, NULL));
	must(mkfifo(TEST_DIRECTORY "/fifo", 0666));
	listen_unix(SOCK_STREAM, TEST_DIRECTORY "/stream");
	listen_unix(SOCK_DGRAM, TEST_DIRECTORY "/datagram");
	must(mount(NULL, TEST_DIRECTORY, NULL, MS_REMOUNT | MS_BIND | MS_RDONLY,
		   NULL));
	must(unshare(CLONE_NEWNET));
	EXPECT_EQ(0, connect_unix(SOCK_STREAM, TEST_DIRECTORY "/stream"));
	EXPECT_EQ(0, connect_unix(SOCK_DGRAM, TEST_DIRECTORY "/datagram"));
	EXPECT_LE(0, open(TEST_DIRECTORY "/fifo", O_RDWR));

	open_sandbox_request();
	enter_sandbox();
	EXPECT_EQ(-EPERM, connect_unix(SOCK_STREAM, TEST_DIRECTORY "/stream"));
	EXPECT_EQ(-EPERM, connect_unix(SOCK_DGRAM, TEST_DIRECTORY "/datagram"));
	EXPECT_EQ(-EPERM, ERRNO(open(TEST_DIRECTORY "/fifo", O_RDWR)));
	EXPECT_EQ(3, close_request().unrecorded);

	must(mount("tmpfs", TEST_DIRECTORY, "tmpfs", 0, NULL));
	must(mkfifo(TEST_DIRECTORY "/own-fifo", 0666));
	listen_unix(SOCK_STREAM, TEST_DIRECTORY "/own");
	EXPECT_EQ(0, connect_unix(SOCK_STREAM, TEST_DIRECTORY "/own"));
	EXPECT_LE(0, open(TEST_DIRECTORY "/own-fifo", O_RDWR));
}

static int open_socket_outside_sandbox(void)
{
	must(socket(AF_INET, SOCK_DGRAM, 0));
	enter_cgroup("/x");
	return socket(AF_INET, SOCK_DGRAM, 0) < 0 ? -errno : 0;
}

GATE_TEST(app_moved_out_of_cgroup_stays_confined)
{
	EXPECT_EQ(0, run_in_child(open_socket_outside_sandbox));
	enter_sandbox();
	EXPECT_EQ(-EPERM, run_in_child(open_socket_outside_sandbox));
}

static int return_success(void)
{
	return 0;
}

GATE_TEST(granted_socket_transfer_is_refused)
{
	const int self_pidfd = must(pidfd_open(getpid(), 0));
	const int fd = open_socket(PEER_ADDRESS, SOCK_DGRAM);
	pid_t child;

	EXPECT_EQ(0, run_in_child(return_success));
	EXPECT_EQ(0, close(pidfd_getfd(self_pidfd, fd, 0)));

	ASSERT_EQ(0, grant_socket(fd, PEER_ADDRESS, 53));
	EXPECT_EQ(-EPERM, ERRNO(pidfd_getfd(self_pidfd, fd, 0)));
	child = ERRNO(fork());
	if (!child)
		_exit(0);
	EXPECT_EQ(-EPERM, child);
	EXPECT_EQ(-EPERM, ERRNO(execl("/bin/false", "false", NULL)));
}

// SPDX-License-Identifier: GPL-2.0-only
/*
 * Tests that the module refuses a grant that it cannot record (full ring, two
 * recorders or none), and that user space cannot write the maps.
 */
#include <sys/mman.h>

#include <bpf/bpf.h>

#include "fixture.h"

#include <kselftest_harness.h>

GATE_TEST_CUSTOM_MAIN
{
	int status;

	fixture_init(RG_RING_SMALLEST);
	status = test_harness_run(argc, argv);
	must(rg_recorder_unload());
	return status;
}

/* Requests grants until one is refused. Returns the number that succeeded. */
static int fill_ring(int *refused_fd, int *error)
{
	int grant_count = -1;

	do {
		*refused_fd = open_socket(PEER_ADDRESS, SOCK_DGRAM);
		*error = grant_socket(*refused_fd, PEER_ADDRESS, 53);
	} while (++grant_count < RG_RING_SMALLEST && !*error);
	return grant_count;
}

GATE_TEST(ring_full_refuses_grants_until_drained)
{
	const uint64_t initial_count = get_counter(RELGATE_COUNTER_UNRECORDED);
	int fd, error;
	const int grant_count = fill_ring(&fd, &error);

	EXPECT_EQ(-ENOBUFS, error);
	EXPECT_EQ(initial_count + 1, get_counter(RELGATE_COUNTER_UNRECORDED));
	EXPECT_EQ(-ECONNREFUSED, send_to(fd, PEER_ADDRESS, 53, "query"));
	EXPECT_EQ(0, count_captured_packets("query"));

	EXPECT_EQ(grant_count, drain_records());
	EXPECT_EQ(0, grant_socket(fd, PEER_ADDRESS, 53));
	EXPECT_EQ(0, send_to(fd, PEER_ADDRESS, 53, "query"));
	EXPECT_EQ(1, count_captured_packets("query"));
}

GATE_TEST(request_close_with_full_ring_loses_no_record)
{
	int fd, error, grant_count, denied_records = 0, grant_records = 0;
	struct relgate_record record;

	must(rg_gate_request_open(gate, open_cgroup(SANDBOX_CGROUP),
				  &request_id));
	grant_count = fill_ring(&fd, &error);
	enter_cgroup(SANDBOX_CGROUP);
	for (int port = 1; port <= RELGATE_MAX_DENIALS; port++)
		send_to(fd, PEER_ADDRESS, port, "secret");
	ASSERT_EQ(0, rg_gate_request_close(gate, request_id));
	do {
		record = read_record();
		grant_records += record.kind == RELGATE_RECORD_GRANT;
		denied_records += record.kind == RELGATE_RECORD_DENIED;
	} while (record.kind != RELGATE_RECORD_CLOSED);
	EXPECT_EQ(grant_count, grant_records);
	EXPECT_EQ(grant_count, record.count);
	EXPECT_EQ(RELGATE_MAX_DENIALS, denied_records);
}

GATE_TEST(recorder_duplicate_refuses_grants)
{
	const struct bpf_insn return_zero[] = {
		{ .code = BPF_ALU64 | BPF_MOV | BPF_K },
		{ .code = BPF_JMP | BPF_EXIT },
	};
	const int program = must(bpf_prog_load(
		BPF_PROG_TYPE_RAW_TRACEPOINT_WRITABLE, NULL, "GPL", return_zero,
		ARRAY_SIZE(return_zero), NULL));
	const int link =
		must(bpf_raw_tracepoint_open(RELGATE_TRACEPOINT, program));
	const int fd = open_socket(PEER_ADDRESS, SOCK_DGRAM);

	EXPECT_EQ(2, get_counter(RELGATE_COUNTER_RECORDERS));
	EXPECT_EQ(-ENXIO, grant_socket(fd, PEER_ADDRESS, 53));
	close(link);
	ASSERT_TRUE(WAIT_UNTIL(get_counter(RELGATE_COUNTER_RECORDERS) == 1));
	EXPECT_EQ(0, grant_socket(fd, PEER_ADDRESS, 53));
}

GATE_TEST(state_map_update_is_refused)
{
	const int map = must(bpf_obj_get(RG_RECORDER_PINS "/gate_state"));
	const uint32_t key = 0, observe = RELGATE_STATE_OBSERVE;

	EXPECT_EQ(-EPERM, bpf_map_update_elem(map, &key, &observe, BPF_ANY));
}

GATE_TEST(backend_denials_writable_mapping_is_refused)
{
	const int map = must(bpf_obj_get(RG_RECORDER_PINS "/backend_denials"));
	void *counters = mmap(NULL, 4096, PROT_READ, MAP_SHARED, map, 0);

	ASSERT_NE(MAP_FAILED, counters);
	EXPECT_EQ(-EACCES,
		  ERRNO(mprotect(counters, 4096, PROT_READ | PROT_WRITE)));
	EXPECT_EQ(MAP_FAILED, mmap(NULL, 4096, PROT_WRITE, MAP_SHARED, map, 0));
}

/* Must be the last test in this file: it detaches the recorder. */
GATE_TEST(recorder_missing_refuses_grants)
{
	const int fd = open_socket(PEER_ADDRESS, SOCK_DGRAM);
	uint64_t id;

	EXPECT_EQ(0, grant_socket(open_socket(PEER_ADDRESS, SOCK_DGRAM),
				  PEER_ADDRESS, 53));
	must(unlink(RG_RECORDER_PINS "/rg_record"));
	ASSERT_TRUE(WAIT_UNTIL(!get_counter(RELGATE_COUNTER_RECORDERS)));
	EXPECT_EQ(-ENXIO, grant_socket(fd, PEER_ADDRESS, 53));
	EXPECT_EQ(-ENXIO, rg_gate_request_open(gate, -1, &id));
	EXPECT_EQ(-ECONNREFUSED, send_to(fd, PEER_ADDRESS, 53, "query"));
	EXPECT_EQ(0, count_captured_packets("query"));
}

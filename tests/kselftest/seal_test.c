// SPDX-License-Identifier: GPL-2.0-only
/*
 * Tests what blocks the seal and what the seal forbids. A seal lasts until
 * reboot, so this program must run last in its guest.
 */
#include <linux/perf_event.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/swap.h>
#include <sys/syscall.h>

#include <bpf/bpf.h>

#include "lib/base/text.h"
#include "lib/cli/spawn.h"
#include "lib/fs/file.h"

#include "fixture.h"

#include <kselftest_harness.h>

#define AGENT_CGROUP RG_CGROUP "/monitor"
#define FTRACE_SYSCTL "/proc/sys/kernel/ftrace_enabled"
#define INVALID_SWAP_FILE "/run/not-swap"

GATE_TEST_MAIN

static pid_t agent_pid;

/* Returns 0 or -errno for a system call, closing any descriptor it returned. */
static int close_and_get_status(long result)
{
	if (result < 0)
		return -errno;
	if (result > STDERR_FILENO)
		close(result);
	return 0;
}

static int load_program(enum bpf_prog_type type)
{
	const struct bpf_insn return_zero[] = {
		{ .code = BPF_ALU64 | BPF_MOV | BPF_K },
		{ .code = BPF_JMP | BPF_EXIT },
	};

	return bpf_prog_load(type, NULL, "GPL", return_zero,
			     ARRAY_SIZE(return_zero), NULL);
}

static int change_policy(void)
{
	return set_policy(RG_ROLE_PROXY, false, NULL, 0);
}

static int load_xdp(void)
{
	return close_and_get_status(load_program(BPF_PROG_TYPE_XDP));
}

static int read_map(void)
{
	rg_autoclose int map =
		must(bpf_obj_get(RG_RECORDER_PINS "/gate_state"));
	uint32_t key = 0, value;

	return bpf_map_lookup_elem(map, &key, &value);
}

static int map_ring(void)
{
	rg_autoclose int map = must(bpf_obj_get(RG_RECORDER_PINS "/records"));

	return mmap(NULL, 4096, PROT_READ, MAP_SHARED, map, 0) == MAP_FAILED ?
		       -errno :
		       0;
}

static int rename_pin(void)
{
	return ERRNO(rename(RG_RECORDER_PINS "/records", "/sys/fs/bpf/x")) ?:
		       ERRNO(rename("/sys/fs/bpf/x",
				    RG_RECORDER_PINS "/records"));
}

static int add_tc_filter(void)
{
	if (rg_spawn_run(
		    RG_ARGV("sh", "-c",
			    "tc filter add dev local0 egress u32 match u8 0 0 classid 1:1 2>&1"),
		    &(struct rg_buf){ 0 }))
		return -EPERM;
	run_shell("tc filter del dev local0 egress");
	return 0;
}

static int stop_ftrace(void)
{
	return rg_file_write_attribute(FTRACE_SYSCTL, "0") ?:
		       rg_file_write_attribute(FTRACE_SYSCTL, "1");
}

static int read_memory(void)
{
	rg_autofree char *path = rg_asprintf("/proc/%d/mem", agent_pid);

	return close_and_get_status(open(path, O_RDONLY));
}

static int allow_core_dump(void)
{
	return ERRNO(prlimit(agent_pid, RLIMIT_CORE, &(struct rlimit){ 9, 9 },
			     NULL));
}

static int sample_stacks(void)
{
	struct perf_event_attr attributes = { .type = PERF_TYPE_SOFTWARE,
					      .size = sizeof(attributes) };

	return close_and_get_status(
		syscall(SYS_perf_event_open, &attributes, -1, 0, -1, 0));
}

static int join_agent(void)
{
	return close_and_get_status(
		open(RG_CGROUP_MOUNT AGENT_CGROUP "/cgroup.procs", O_WRONLY));
}

static int open_tpm(void)
{
	return close_and_get_status(open("/dev/tpmrm0", O_RDWR));
}

/* Before the seal, swapon() reaches the format check and fails with EINVAL. */
static int start_swap(void)
{
	return swapon(INVALID_SWAP_FILE, 0) && errno != EINVAL ? -errno : 0;
}

static int remove_module(void)
{
	return syscall(SYS_delete_module, "absent", O_TRUNC) &&
			       errno != ENOENT ?
		       -errno :
		       0;
}

/* Each operation succeeds before the seal, and returns @error after it. */
static const struct {
	int (*run)(void);
	const char *name;
	int error;
} operations[] = {
#define OPERATION(function, error)         \
	{                                  \
		function, #function, error \
	}
	OPERATION(change_policy, -EROFS),
	OPERATION(load_xdp, -EPERM),
	OPERATION(read_map, -EPERM),
	OPERATION(map_ring, -EPERM),
	OPERATION(rename_pin, -EPERM),
	OPERATION(add_tc_filter, -EPERM),
	OPERATION(stop_ftrace, -EBUSY),
	OPERATION(read_memory, -EACCES),
	OPERATION(allow_core_dump, -EPERM),
	OPERATION(sample_stacks, -EPERM),
	OPERATION(join_agent, -EPERM),
	OPERATION(open_tpm, -EPERM),
	OPERATION(rg_backend_denials_open, -EPERM),
	OPERATION(start_swap, -EPERM),
	OPERATION(remove_module, -EPERM),
};

static int count_unexpected_results(bool sealed)
{
	int count = 0;

	for (size_t i = 0; i < ARRAY_SIZE(operations); i++) {
		const int result = operations[i].run();

		if (result == (sealed ? operations[i].error : 0))
			continue;
		ksft_print_msg("%s returned %d\n", operations[i].name, result);
		/* The debug kernel is built without swap. */
		count += result != -ENOSYS;
	}
	return count;
}

static bool pcr_equals(const uint8_t value[RG_DIGEST_SIZE])
{
	rg_autobuf struct rg_buf text = { 0 };
	uint8_t expected[RG_DIGEST_SIZE];

	memcpy(expected, value, sizeof(expected));
	must(rg_file_read("/sys/class/tpm/tpm0/pcr-sha256/13", 128, &text));
	return !strncasecmp(rg_buf_to_str(&text), RG_HEX(expected),
			    2 * sizeof(expected));
}

#define EXPECT_BLOCKED(error, expected_text)                   \
	EXPECT_EQ(error, rg_gate_seal(gate));                  \
	EXPECT_NE(NULL, strstr(rg_get_error(), expected_text)) \
	TH_LOG("%s", rg_get_error())

GATE_TEST(seal_blocked_reports_cause_and_changes_nothing)
{
	int program, link;

	must(set_policy(RG_ROLE_PROXY, true, NULL, 0));
	EXPECT_BLOCKED(-EINVAL, "observe");
	must(change_policy());

	run_shell(
		"tc qdisc add dev local0 clsact\n"
		"tc filter add dev local0 ingress u32 match u8 0 0 classid 1:1");
	EXPECT_BLOCKED(-EBUSY, "local0 has a tc filter");
	run_shell("tc qdisc del dev local0 clsact");

	must(rg_file_write_attribute(FTRACE_SYSCTL, "0"));
	EXPECT_BLOCKED(-EBUSY, "ftrace");
	must(rg_file_write_attribute(FTRACE_SYSCTL, "1"));

	close(open_cgroup(AGENT_CGROUP));
	program = must(load_program(BPF_PROG_TYPE_CGROUP_SKB));
	link = must(bpf_link_create(program, open_cgroup(RG_CGROUP),
				    BPF_CGROUP_INET_INGRESS, NULL));
	EXPECT_BLOCKED(-EBUSY, "packet filter");
	close(link);
	close(program);

	program = must(load_program(BPF_PROG_TYPE_XDP));
	EXPECT_BLOCKED(-EBUSY, "BPF program");
	close(program);

	EXPECT_EQ(0, remove_module());
	EXPECT_TRUE(pcr_equals((uint8_t[RG_DIGEST_SIZE]){ 0 }));
}

/* Performs the operations that a restarted agent needs after the seal. */
static int restart_agent(void)
{
	const int fd = open_socket(PEER_ADDRESS, SOCK_DGRAM);

	register_as_agent();
	must(open_tpm());
	must(map_ring());
	must(rg_backend_denials_open());
	return grant_socket(fd, PEER_ADDRESS, 53) ?:
		       send_to(fd, PEER_ADDRESS, 53, "query");
}

/*
 * Writes one byte to @channel when ready. Then, for each byte received, runs
 * restart_agent() in a child and replies with its errno.
 */
static _Noreturn void run_agent(int channel)
{
	char byte;

	enter_cgroup(AGENT_CGROUP);
	must(rg_gate_open(&gate));
	must(write(channel, "", 1));
	while (read(channel, &byte, 1) == 1) {
		byte = (char)-run_in_child(restart_agent);
		must(write(channel, &byte, 1));
	}
	_exit(0);
}

static int request_agent_restart(int channel)
{
	char status;

	must(write(channel, "", 1));
	must(read(channel, &status, 1));
	return -status;
}

static bool has_only_relgate_programs(void)
{
	for (uint32_t id = 0; !bpf_prog_get_next_id(id, &id);) {
		rg_autoclose int fd = bpf_prog_get_fd_by_id(id);
		struct bpf_prog_info info = { 0 };

		bpf_obj_get_info_by_fd(fd, &info, &(uint32_t){ sizeof(info) });
		if (strncmp(info.name, "rg_", 3))
			return false;
	}
	return true;
}

GATE_TEST(seal_applied_refuses_root_and_allows_agent)
{
	uint8_t extension[2 * RG_DIGEST_SIZE] = { 0 }, pcr[RG_DIGEST_SIZE];
	struct rg_gate_status status;
	int channel[2];
	char ready;

	must(rg_gate_down(gate));
	must(change_policy());
	run_shell("tc qdisc add dev local0 clsact; echo >" INVALID_SWAP_FILE);
	must(socketpair(AF_UNIX, SOCK_STREAM, 0, channel));
	agent_pid = must(fork());
	close(channel[agent_pid ? 0 : 1]);
	if (!agent_pid)
		run_agent(channel[0]);
	must(read(channel[1], &ready, 1));
	EXPECT_EQ(0, count_unexpected_results(false));

	ASSERT_TRUE(WAIT_UNTIL(has_only_relgate_programs()));
	must(rg_gate_seal(gate));
	must(rg_gate_get_status(gate, &status));
	EXPECT_EQ(RELGATE_STATE_SEALED, status.state);
	memcpy(extension + RG_DIGEST_SIZE, status.policy_digest,
	       RG_DIGEST_SIZE);
	rg_sha256(pcr, RG_SPAN_OF(extension));
	EXPECT_TRUE(pcr_equals(pcr));

	EXPECT_EQ(0, count_unexpected_results(true));
	EXPECT_EQ(-EROFS, rg_gate_down(gate));
	EXPECT_EQ(-EROFS, rg_gate_seal(gate));
	EXPECT_EQ(-EPERM, rg_gate_claim(gate));
	EXPECT_LE(0, load_program(BPF_PROG_TYPE_CGROUP_DEVICE));

	EXPECT_EQ(0, request_agent_restart(channel[1]));
	EXPECT_EQ(0, request_agent_restart(channel[1]));
	EXPECT_EQ(2, count_captured_packets("query"));
}

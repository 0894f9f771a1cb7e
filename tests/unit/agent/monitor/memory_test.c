// SPDX-License-Identifier: Apache-2.0
/*
 * Tests memory accounting, and what it reveals to operators, on a mock cgroup.
 */
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>
#include <stdio.h>
#include <sys/stat.h>

#include <cmocka.h>

/* Included for its static state, which memory_init() derives from the host. */
#include "monitor/memory.c" /* NOLINT(bugprone-suspicious-include) */

static char directory[] = "/tmp/relgate-memory-XXXXXX";
static struct rg_app app = { .memory_limit = 1024 * MIB };
static struct rg_policy policy = { .apps = &app, .app_count = 1 };
static struct memory_account *sandbox;
static uint64_t app_footprint;
static unsigned int examined_count;

int cgroup_open(const char *name)
{
	return open(directory, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
}

int cgroup_write_uint(int cgroup_fd, const char *file, uint64_t value)
{
	return 0;
}

/* The peer socket is closed, so every message is dropped. */
struct rg_ipc *child_get_ipc(enum process_kind kind)
{
	static struct rg_ipc *ipc;
	int pair[2];

	if (!ipc) {
		assert_int_equal(socketpair(AF_UNIX, SOCK_SEQPACKET, 0, pair),
				 0);
		close(pair[1]);
		ipc = rg_ipc_new(current_process.base, pair[0], NULL, NULL);
	}
	return ipc;
}

bool socket_memory_get_pressure(struct socket_pressure *pressure)
{
	*pressure = (struct socket_pressure){ .request_limit = MIB };
	return true;
}

uint64_t socket_memory_get_charged(int cgroup_fd)
{
	return 0;
}

uint64_t sandbox_count_unaccepted(const struct sandbox *examined)
{
	examined_count++;
	return 0;
}

void monitor_exit(void)
{
	abort();
}

static void write_number(const char *name, uint64_t value)
{
	rg_autoclose int fd =
		openat(pool_fd, name, O_WRONLY | O_CREAT | O_TRUNC, 0600);

	assert_true(dprintf(fd, "%" PRIu64 "\n", value) > 0);
}

static void test_capacity_backend_usage_is_coarse_and_monotonic(void **state)
{
	uint64_t last_capacity = UINT64_MAX;
	unsigned int change_count = 0;

	app.backend = true;
	for (uint64_t usage = MIB; usage < budget_bytes; usage += 16 * MIB) {
		write_number("memory.current", usage);
		change_count += get_sandbox_capacity() != last_capacity;
		last_capacity = get_sandbox_capacity();
		assert_true(last_capacity == 1 ||
			    last_capacity * SHARE_MIN + usage <= budget_bytes);
	}
	assert_in_range(change_count, 2, 16);
	write_number("memory.current", MIB);
	assert_int_equal(get_sandbox_capacity(), last_capacity);
}

static void test_share_similar_footprints_are_indistinguishable(void **state)
{
	app.backend = false;
	for (uint64_t usage = 112 * MIB; usage > 96 * MIB; usage -= MIB) {
		write_number("memory.current", usage);
		memory_sample_footprint(sandbox);
		assert_int_equal(get_request_share(), 224 * MIB);
	}
}

static void test_kill_reason_pool_exhausted_omits_usage(void **state)
{
	write_number("memory.current", 5555 * MIB);
	enforce_budget();
	assert_non_null(strstr(memory_get_kill_reason(sandbox), "4096 MiB"));
	assert_null(strstr(memory_get_kill_reason(sandbox), "5555"));
}

static void test_socket_check_under_pressure_examines_one_sandbox(void **state)
{
	struct memory_account *other =
		memory_open_account(NULL, cgroup_open("."), &app, &app);
	static const unsigned int expected_counts[] = { 0, 1, 2, 2, 3 };

	for (size_t i = 0; i < ARRAY_SIZE(expected_counts); i++) {
		check_socket_memory(-1, EV_TIMEOUT, NULL);
		assert_int_equal(examined_count, expected_counts[i]);
	}
	memory_close_account(other);
}

static int create_cgroup(void **state)
{
	assert_non_null(mkdtemp(directory));
	current_process.policy = &policy;
	current_process.base = event_base_new();
	pool_fd = cgroup_open(".");
	budget_bytes = 4096 * MIB;
	footprints = &app_footprint;
	socket_timer = process_new_event(check_socket_memory, NULL);
	write_number("memory.stat", 0);
	sandbox = memory_open_account(NULL, cgroup_open("."), &app, &app);
	return 0;
}

static int remove_cgroup(void **state)
{
	memory_close_account(sandbox);
	unlinkat(pool_fd, "memory.stat", 0);
	unlinkat(pool_fd, "memory.current", 0);
	return rmdir(directory);
}

int main(void)
{
	const struct CMUnitTest tests[] = {
		cmocka_unit_test(
			test_capacity_backend_usage_is_coarse_and_monotonic),
		cmocka_unit_test(
			test_share_similar_footprints_are_indistinguishable),
		cmocka_unit_test(test_kill_reason_pool_exhausted_omits_usage),
		cmocka_unit_test(
			test_socket_check_under_pressure_examines_one_sandbox),
	};

	return cmocka_run_group_tests(tests, create_cgroup, remove_cgroup);
}

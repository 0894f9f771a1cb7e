// SPDX-License-Identifier: Apache-2.0
/* Tests the polling of a backend for its listener, with a mock backend. */
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>
#include <stdlib.h>
#include <sys/socket.h>

#include <cmocka.h>

/* For start_backend(), and the state of the polling timer. */
#include "monitor/ensemble.c" /* NOLINT(bugprone-suspicious-include) */
#include "monitor/readiness.c" /* NOLINT(bugprone-suspicious-include) */

static struct rg_app app = { .name = "llm", .backend = true };
static struct rg_ipc *front_ipc;
static bool has_listener;

bool request_is_listening(const struct request *backend)
{
	return has_listener;
}

int request_start_backend(struct sandbox_config *config,
			  request_exit_fn on_exited, void *user_data,
			  struct request **request)
{
	return 0;
}

int request_create_backend_socket(const struct request *backend)
{
	abort();
}

void backend_announce(const struct rg_app *announced, uid_t uid)
{
}

struct rg_ipc *child_get_ipc(enum process_kind kind)
{
	return front_ipc;
}

void monitor_exit(void)
{
	abort();
}

static bool is_polling(void)
{
	return evtimer_pending(get_state(&app)->poll_timer, NULL);
}

static void run_poll_timer(void)
{
	evtimer_del(get_state(&app)->poll_timer);
	poll_backend(-1, EV_TIMEOUT, get_state(&app));
}

static void test_polling_after_listen_stops(void **state)
{
	readiness_watch(&app, NULL);
	for (int i = 0; i < 40; i++) {
		assert_true(is_polling());
		run_poll_timer();
	}
	assert_int_equal(get_state(&app)->poll_interval_ms,
			 POLL_INTERVAL_MAX_MS);
	has_listener = true;
	run_poll_timer();
	assert_true(get_state(&app)->is_listening);
	assert_false(is_polling());
}

static void test_polling_after_exit_stops(void **state)
{
	readiness_watch(&app, NULL);
	readiness_clear(&app);
	assert_false(get_state(&app)->is_listening);
	assert_false(is_polling());
}

static void test_polling_in_ensemble_covers_only_leader(void **state)
{
	own_rank = 1;
	assert_int_equal(start_backend(), 0);
	assert_false(is_polling());
	own_rank = 0;
	assert_int_equal(start_backend(), 0);
	assert_true(is_polling());
}

int main(void)
{
	static struct rg_policy policy = { .apps = &app,
					   .app_count = 1,
					   .ensemble.size = 2 };
	const struct CMUnitTest tests[] = {
		cmocka_unit_test(test_polling_after_listen_stops),
		cmocka_unit_test(test_polling_after_exit_stops),
		cmocka_unit_test(test_polling_in_ensemble_covers_only_leader),
	};
	int pair[2];

	current_process.policy = &policy;
	current_process.base = event_base_new();
	assert_int_equal(socketpair(AF_UNIX, SOCK_SEQPACKET, 0, pair), 0);
	front_ipc = rg_ipc_new(current_process.base, pair[0], NULL, NULL);
	return cmocka_run_group_tests(tests, NULL, NULL);
}

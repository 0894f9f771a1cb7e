// SPDX-License-Identifier: Apache-2.0
/* The gateway's ejection and back-off, on a simulated clock. */
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>

#include "lib/base/base.h"

#include "tools/relgate-gateway/health.h"

#define START_MS 1000

static bool record(struct health *health, enum outcome outcome, uint64_t now_ms)
{
	return health_record(health, OPERATION_ACCEPT, outcome, now_ms, now_ms);
}

static void test_health_success_between_failures_resets_count(void **state)
{
	struct health health = { 0 };

	for (int round = 0; round < 5; round++) {
		for (int i = 1; i < HEALTH_MAX_FAILURES; i++)
			assert_false(
				record(&health, OUTCOME_FAILURE, START_MS));
		record(&health, OUTCOME_SUCCESS, START_MS);
	}
}

static void test_health_unrelated_outcomes_keep_count(void **state)
{
	struct health health = { 0 };

	for (int i = 1; i < HEALTH_MAX_FAILURES; i++)
		record(&health, OUTCOME_FAILURE, START_MS);
	assert_false(record(&health, OUTCOME_REFUSED, START_MS));
	assert_false(record(&health, OUTCOME_INCONCLUSIVE, START_MS));
	health_record(&health, OPERATION_NACK, OUTCOME_SUCCESS, 0, START_MS);
	assert_true(record(&health, OUTCOME_FAILURE, START_MS));
	health_record(&health, OPERATION_NACK, OUTCOME_SUCCESS, 0, START_MS);
	assert_true(health_is_ejected(&health, START_MS));
}

static void test_health_timeout_after_other_answer_is_ignored(void **state)
{
	struct health health = { 0 };

	record(&health, OUTCOME_REFUSED, START_MS + 1);
	assert_false(health_record(&health, OPERATION_ACCEPT, OUTCOME_TIMEOUT,
				   START_MS, START_MS + 30000));
	assert_true(health_record(&health, OPERATION_ACCEPT, OUTCOME_TIMEOUT,
				  START_MS + 2, START_MS + 30002));
}

static void test_health_repeated_ejections_double_to_limit(void **state)
{
	static const uint64_t expected_seconds[] = { 10, 20, 40, 80, 160, 160 };
	struct health health = { 0 };
	uint64_t now_ms = START_MS;

	for (size_t i = 0; i < ARRAY_SIZE(expected_seconds); i++) {
		assert_true(record(&health, OUTCOME_TIMEOUT, now_ms));
		assert_false(record(&health, OUTCOME_TIMEOUT, now_ms + 1));
		now_ms += expected_seconds[i] * 1000;
		assert_true(health_is_ejected(&health, now_ms - 1));
		assert_false(health_is_ejected(&health, now_ms));
	}
	now_ms += HEALTH_BACKOFF_RESET_MS;
	assert_true(record(&health, OUTCOME_TIMEOUT, now_ms));
	assert_int_equal(health.ejection_ms, HEALTH_MIN_EJECTION_MS);
}

static void test_health_nack_wait_follows_recent_latency(void **state)
{
	struct health health = { 0 };

	health_record(&health, OPERATION_RESPONSE, OUTCOME_SUCCESS, 0, 4000);
	assert_int_equal(health_get_nack_stall_ms(&health, 4000),
			 HEALTH_MIN_NACK_STALL_MS);
	health_record(&health, OPERATION_ACCEPT, OUTCOME_SUCCESS, 0, 4000);
	health_record(&health, OPERATION_NACK, OUTCOME_SUCCESS, 4000, 4001);
	assert_int_equal(health_get_nack_stall_ms(&health, 5000), 12000);
	health_record(&health, OPERATION_NACK, OUTCOME_SUCCESS, 0, 9000);
	assert_int_equal(health_get_nack_stall_ms(&health, 9000),
			 HEALTH_MAX_NACK_STALL_MS);
	assert_int_equal(health_get_nack_stall_ms(
				 &health, 9000 + HEALTH_LATENCY_WINDOW_MS),
			 HEALTH_MIN_NACK_STALL_MS);
}

static void test_health_nack_timeout_shortens_wait_until_a_nack(void **state)
{
	struct health health = { 0 };

	health_record(&health, OPERATION_NACK, OUTCOME_TIMEOUT, 0, 12000);
	assert_int_equal(health_get_nack_stall_ms(&health, 60000),
			 HEALTH_HUNG_NACK_STALL_MS);
	assert_int_equal(health_get_nack_timeout_ms(&health, 60000),
			 2 * HEALTH_MIN_NACK_STALL_MS);
	health_record(&health, OPERATION_NACK, OUTCOME_SUCCESS, 60000, 63000);
	assert_int_equal(health_get_nack_stall_ms(&health, 63000), 9000);
}

int main(void)
{
	const struct CMUnitTest tests[] = {
		cmocka_unit_test(
			test_health_success_between_failures_resets_count),
		cmocka_unit_test(test_health_unrelated_outcomes_keep_count),
		cmocka_unit_test(
			test_health_timeout_after_other_answer_is_ignored),
		cmocka_unit_test(
			test_health_repeated_ejections_double_to_limit),
		cmocka_unit_test(test_health_nack_wait_follows_recent_latency),
		cmocka_unit_test(
			test_health_nack_timeout_shortens_wait_until_a_nack),
	};

	return cmocka_run_group_tests(tests, NULL, NULL);
}

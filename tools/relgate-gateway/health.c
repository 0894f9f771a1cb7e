// SPDX-License-Identifier: Apache-2.0
/* When to eject a node and for how long, and how long to wait for its NACKs. */
#include <sys/param.h>

#include "health.h"

bool health_is_ejected(const struct health *health, uint64_t now_ms)
{
	return now_ms < health->ejection_end_ms;
}

static unsigned int get_latency_limit_ms(const struct health *health,
					 uint64_t now_ms)
{
	const uint64_t peak_ms =
		now_ms < health->peak_expiry_ms ? health->peak_latency_ms : 0;

	return MIN(MAX(3 * peak_ms, HEALTH_MIN_NACK_STALL_MS),
		   HEALTH_MAX_NACK_STALL_MS);
}

unsigned int health_get_nack_stall_ms(const struct health *health,
				      uint64_t now_ms)
{
	return health->is_hung ? HEALTH_HUNG_NACK_STALL_MS :
				 get_latency_limit_ms(health, now_ms);
}

unsigned int health_get_nack_timeout_ms(const struct health *health,
					uint64_t now_ms)
{
	return 2 * get_latency_limit_ms(health, now_ms);
}

static void record_latency(struct health *health, uint64_t latency_ms,
			   uint64_t now_ms)
{
	if (latency_ms < health->peak_latency_ms &&
	    now_ms < health->peak_expiry_ms)
		return;
	health->peak_latency_ms = latency_ms;
	health->peak_expiry_ms = now_ms + HEALTH_LATENCY_WINDOW_MS;
}

static void start_ejection(struct health *health, enum operation operation,
			   uint64_t now_ms)
{
	if (!health->ejection_ms ||
	    now_ms - health->ejection_end_ms >= HEALTH_BACKOFF_RESET_MS)
		health->ejection_ms = HEALTH_MIN_EJECTION_MS;
	else
		health->ejection_ms =
			MIN(2 * health->ejection_ms, HEALTH_MAX_EJECTION_MS);
	health->ejection_end_ms = now_ms + health->ejection_ms;
	health->failed_operation = operation;
}

bool health_record(struct health *health, enum operation operation,
		   enum outcome outcome, uint64_t start_ms, uint64_t now_ms)
{
	struct operation_health *state = &health->operations[operation];

	switch (outcome) {
	case OUTCOME_SUCCESS:
		/* The duration of a response depends on the app. */
		if (operation != OPERATION_RESPONSE)
			record_latency(health, now_ms - start_ms, now_ms);
		if (operation == OPERATION_NACK)
			health->is_hung = false;
		state->failure_count = 0;
		state->last_reply_ms = now_ms;
		if (operation == health->failed_operation)
			health->ejection_end_ms =
				MIN(health->ejection_end_ms, now_ms);
		return false;
	case OUTCOME_REFUSED:
		state->last_reply_ms = now_ms;
		return false;
	case OUTCOME_TIMEOUT:
		/*
		 * A node that answered other calls meanwhile only has a queue.
		 */
		if (state->last_reply_ms > start_ms)
			return false;
		if (operation == OPERATION_NACK)
			health->is_hung = true;
		state->failure_count = HEALTH_MAX_FAILURES;
		break;
	case OUTCOME_FAILURE:
		state->failure_count =
			MIN(state->failure_count + 1, HEALTH_MAX_FAILURES);
		break;
	case OUTCOME_INCONCLUSIVE:
		return false;
	}
	/*
	 * failure_count is not reset when an ejection expires, so one more
	 * failure starts the next ejection.
	 */
	if (state->failure_count < HEALTH_MAX_FAILURES ||
	    health_is_ejected(health, now_ms))
		return false;
	start_ejection(health, operation, now_ms);
	return true;
}

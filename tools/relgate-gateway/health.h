/* SPDX-License-Identifier: Apache-2.0 */
/*
 * Passive health checking: the results of real requests eject a node. No I/O.
 */
#ifndef RELGATE_GATEWAY_HEALTH_H
#define RELGATE_GATEWAY_HEALTH_H

#include <stdbool.h>
#include <stdint.h>

#define HEALTH_MAX_FAILURES 3
#define HEALTH_MIN_EJECTION_MS 10000U
#define HEALTH_MAX_EJECTION_MS 160000U
/* The back-off starts again after this long without an ejection. */
#define HEALTH_BACKOFF_RESET_MS 300000U
/* How long a node may answer no NACK before requests stop waiting for it. */
#define HEALTH_MIN_NACK_STALL_MS 6000U
#define HEALTH_MAX_NACK_STALL_MS 15000U
#define HEALTH_HUNG_NACK_STALL_MS 1000U
/* How long the highest latency is remembered. */
#define HEALTH_LATENCY_WINDOW_MS 300000U

/* Counted separately, so that a working operation cannot mask a failing one. */
enum operation {
	OPERATION_ACCEPT,
	OPERATION_NACK,
	OPERATION_RESPONSE, /* after the accept */
	OPERATION_COUNT,
};

enum outcome {
	OUTCOME_SUCCESS,
	/*
	 * The node processed the hello or is overloaded; a client can cause
	 * both.
	 */
	OUTCOME_REFUSED,
	OUTCOME_FAILURE,
	OUTCOME_TIMEOUT,
	OUTCOME_INCONCLUSIVE,
};

struct operation_health {
	unsigned int failure_count; /* since the last success */
	uint64_t last_reply_ms; /* OUTCOME_SUCCESS or OUTCOME_REFUSED */
};

/* A zeroed structure is healthy. Times come from get_monotonic_ms(). */
struct health {
	struct operation_health operations[OPERATION_COUNT];
	enum operation failed_operation; /* that caused the last ejection */
	unsigned int ejection_ms; /* its duration */
	uint64_t ejection_end_ms;
	uint64_t peak_latency_ms; /* of a recent accept or NACK */
	uint64_t peak_expiry_ms;
	bool is_hung; /* a NACK timed out, and none has arrived since */
};

/**
 * health_record() - count the outcome of one call to a node
 * @health: The node's state.
 * @operation: What the call was for.
 * @outcome: How it ended.
 * @start_ms: When it started.
 * @now_ms: The current time.
 *
 * Return: True if this starts an ejection.
 */
bool health_record(struct health *health, enum operation operation,
		   enum outcome outcome, uint64_t start_ms, uint64_t now_ms);

/**
 * health_is_ejected() - check whether an ejection is in force
 * @health: The node's state.
 * @now_ms: The current time.
 *
 * Return: True until the ejection expires or the failed operation succeeds.
 */
bool health_is_ejected(const struct health *health, uint64_t now_ms);

/**
 * health_get_nack_stall_ms() - get how long requests wait for a silent node's
 *   NACK
 * @health: The node's state.
 * @now_ms: When the wait starts.
 *
 * Return: A duration that grows with the node's recent latency, or a short one
 * for a node that is hung.
 */
unsigned int health_get_nack_stall_ms(const struct health *health,
				      uint64_t now_ms);

/**
 * health_get_nack_timeout_ms() - get the timeout of a call for a NACK
 * @health: The node's state.
 * @now_ms: The current time.
 *
 * Return: A duration longer than requests wait, so that a late NACK still shows
 * that the node is slow and not hung.
 */
unsigned int health_get_nack_timeout_ms(const struct health *health,
					uint64_t now_ms);

#endif

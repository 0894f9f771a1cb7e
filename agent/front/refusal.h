/* SPDX-License-Identifier: Apache-2.0 */
/* The reasons for refusing or aborting a request, and their counters. */
#ifndef AGENT_FRONT_REFUSAL_H
#define AGENT_FRONT_REFUSAL_H

#include <stdint.h>

/* Documentation/sealed-nodes.rst lists the code and the meaning of each. */
enum refusal {
	REFUSAL_NONE,

	/* Sent as a plain HTTP status, before the channel exists. */
	REFUSAL_MALFORMED,
	REFUSAL_NOT_FOUND,
	REFUSAL_REPLAY,
	REFUSAL_UNKNOWN_KEY,
	REFUSAL_HEAD_TOO_LARGE,
	REFUSAL_CONNECTIONS,
	REFUSAL_KEYS_BUSY,
	REFUSAL_BUSY,
	REFUSAL_NO_BUNDLE,
	REFUSAL_DRAINING,
	REFUSAL_ENSEMBLE,
	REFUSAL_NOT_LISTENING,
	REFUSAL_NOT_LOGGED,
	REFUSAL_EXPIRED,
	REFUSAL_NO_SECRET,

	/* Sent only inside the channel, by request_abort(). */
	REFUSAL_UNKNOWN_SERVICE,
	REFUSAL_NO_SANDBOX,
	REFUSAL_BROKEN_REQUEST,
	REFUSAL_APP_FAILED,
	REFUSAL_TIME_LIMIT,
	REFUSAL_MEMORY_LIMIT,
	REFUSAL_ADMIN_COMMAND,

	REFUSAL_COUNT,
};

/**
 * refusal_record() - count a refusal, and prefix rg_get_error() with its code
 * @refusal: any but REFUSAL_NONE
 *
 * Return: the refusal's HTTP status, or 0 if it has none.
 */
unsigned int refusal_record(enum refusal refusal);

/**
 * refusal_get_code() - get the code that users and metrics see
 * @refusal: any but REFUSAL_NONE
 *
 * Return: a static string.
 */
const char *refusal_get_code(enum refusal refusal);

/**
 * refusal_get_count() - get a refusal's counter
 * @refusal: any but REFUSAL_NONE
 *
 * Return: the number of refusal_record() calls for @refusal.
 */
uint64_t refusal_get_count(enum refusal refusal);

#endif

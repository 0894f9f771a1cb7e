// SPDX-License-Identifier: Apache-2.0
/* The reasons for refusing or aborting a request, and their counters. */
#include "lib/base/base.h"

#include "refusal.h"

static const struct {
	const char *code;
	unsigned int http_status;
} refusals[REFUSAL_COUNT] = {
	[REFUSAL_MALFORMED] = { "malformed", 400 },
	[REFUSAL_NOT_FOUND] = { "not_found", 404 },
	[REFUSAL_REPLAY] = { "replay", 409 },
	[REFUSAL_UNKNOWN_KEY] = { "unknown_key", 410 },
	[REFUSAL_HEAD_TOO_LARGE] = { "head_too_large", 431 },
	[REFUSAL_CONNECTIONS] = { "too_many_connections", 503 },
	[REFUSAL_KEYS_BUSY] = { "keys_busy", 503 },
	[REFUSAL_BUSY] = { "busy", 503 },
	[REFUSAL_NO_BUNDLE] = { "no_bundle", 503 },
	[REFUSAL_DRAINING] = { "draining", 503 },
	[REFUSAL_ENSEMBLE] = { "ensemble", 503 },
	[REFUSAL_NOT_LISTENING] = { "not_listening", 503 },
	[REFUSAL_NOT_LOGGED] = { "not_logged", 503 },
	[REFUSAL_EXPIRED] = { "expired", 503 },
	[REFUSAL_NO_SECRET] = { "no_secret", 503 },
	[REFUSAL_UNKNOWN_SERVICE] = { "unknown_service" },
	[REFUSAL_NO_SANDBOX] = { "no_sandbox" },
	[REFUSAL_BROKEN_REQUEST] = { "broken_request" },
	[REFUSAL_APP_FAILED] = { "app_failed" },
	[REFUSAL_TIME_LIMIT] = { "time_limit" },
	[REFUSAL_MEMORY_LIMIT] = { "memory_limit" },
	[REFUSAL_ADMIN_COMMAND] = { "order_refused" },
};

static uint64_t counts[REFUSAL_COUNT];

unsigned int refusal_record(enum refusal refusal)
{
	counts[refusal]++;
	rg_prefix_error(-ECANCELED, "%s", refusals[refusal].code);
	return refusals[refusal].http_status;
}

const char *refusal_get_code(enum refusal refusal)
{
	return refusals[refusal].code;
}

uint64_t refusal_get_count(enum refusal refusal)
{
	return counts[refusal];
}

/* SPDX-License-Identifier: Apache-2.0 */
/* Exponential back-off between restarts of a process. */
#ifndef AGENT_MONITOR_BACKOFF_H
#define AGENT_MONITOR_BACKOFF_H

#include <sys/param.h>

#include "lib/base/base.h"

#define BACKOFF_MAX_MS (30 * 1000U)

struct backoff {
	unsigned int min_ms; /* the first delay that is not 0 */
	unsigned int stable_seconds; /* a run this long resets the delay */
	unsigned int next_ms;
	time_t start_time; /* set to rg_get_monotonic_seconds() at each start */
};

#define BACKOFF_AGENT ((struct backoff){ .min_ms = 50, .stable_seconds = 10 })
/* A backend can spend minutes loading weights before it fails. */
#define BACKOFF_BACKEND \
	((struct backoff){ .min_ms = 1000, .stable_seconds = 300 })

/**
 * backoff_get_next_delay() - account for a failure
 * @backoff: the state of the process that failed
 *
 * Return: milliseconds to wait before the restart. This is 0 after a stable
 * run, then doubles from @backoff->min_ms up to BACKOFF_MAX_MS.
 */
static inline unsigned int backoff_get_next_delay(struct backoff *backoff)
{
	const bool stable = rg_get_monotonic_seconds() - backoff->start_time >=
			    backoff->stable_seconds;
	const unsigned int delay_ms = stable ? 0 : backoff->next_ms;

	backoff->next_ms =
		MIN(MAX(2 * delay_ms, backoff->min_ms), BACKOFF_MAX_MS);
	return delay_ms;
}

#endif

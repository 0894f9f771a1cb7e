/* SPDX-License-Identifier: Apache-2.0 */
/* Node-wide counters and the drain flag, for limits, metrics and operators. */
#ifndef AGENT_FRONT_ACTIVITY_H
#define AGENT_FRONT_ACTIVITY_H

#include <stdbool.h>
#include <stdint.h>
#include <time.h>

struct activity {
	unsigned int connection_count;
	/* Requests to an app, from routing until their connection is freed. */
	unsigned int open_request_count;
	uint64_t total_request_count;
	/* Monotonic seconds at the last request or change of @is_draining. */
	time_t last_time;
	bool is_draining;
};

extern struct activity activity;

/**
 * activity_update_time() - set activity.last_time to the current time
 */
void activity_update_time(void);

#endif

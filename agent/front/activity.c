// SPDX-License-Identifier: Apache-2.0
/* Node-wide counters and the drain flag, for limits, metrics and operators. */
#include "lib/base/base.h"

#include "activity.h"

struct activity activity;

void activity_update_time(void)
{
	activity.last_time = rg_get_monotonic_seconds();
}

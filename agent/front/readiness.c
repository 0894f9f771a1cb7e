// SPDX-License-Identifier: Apache-2.0
/* Which of this node's backends listen on $PORT, according to the monitor. */
#include "readiness.h"
#include "common/process.h"

static bool *is_listening; /* in the order of the policy's apps */

int readiness_update(struct rg_cbor_reader *in)
{
	const struct rg_app *app = rg_policy_find_app(current_process.policy,
						      rg_cbor_get_text(in));
	const bool backend_is_listening = rg_cbor_get_uint(in, 1);

	if (rg_cbor_get_end(in) || !app || !app->backend)
		return -EPROTO;
	if (!is_listening)
		is_listening = rg_zalloc(current_process.policy->app_count *
					 sizeof(*is_listening));
	is_listening[app - current_process.policy->apps] = backend_is_listening;
	return 0;
}

/*
 * One bundle advertises all of the policy's apps, so every backend must listen.
 */
enum refusal readiness_get_refusal(void)
{
	for (size_t i = 0; i < current_process.policy->app_count; i++) {
		const struct rg_app *app = &current_process.policy->apps[i];

		if (!app->backend || (is_listening && is_listening[i]))
			continue;
		rg_set_error(
			-EAGAIN,
			"the backend of %s does not listen on $PORT: it is starting or being restarted",
			app->name);
		return REFUSAL_NOT_LISTENING;
	}
	return REFUSAL_NONE;
}

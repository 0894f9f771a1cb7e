// SPDX-License-Identifier: Apache-2.0
/* Restart counters. The monitor keeps them because front restarts too. */
#include "monitor.h"

/* PROCESS_MONITOR's entry counts restarts of the entire agent. */
static uint64_t process_counts[PROCESS_KIND_COUNT];
static uint64_t *backend_counts; /* in the order of the policy's apps */

void restarts_init(void)
{
	process_counts[PROCESS_MONITOR] = supervisor_get_restart_count();
	backend_counts = rg_zalloc(current_process.policy->app_count *
				   sizeof(*backend_counts));
}

void restarts_send(void)
{
	rg_autobuf struct rg_buf fields = { 0 };

	for (int kind = 0; kind < PROCESS_KIND_COUNT; kind++)
		rg_cbor_put_uint(&fields, process_counts[kind]);
	for (size_t i = 0; i < current_process.policy->app_count; i++)
		rg_cbor_put_uint(&fields, backend_counts[i]);
	rg_ipc_send(child_get_ipc(PROCESS_FRONT), RG_MSG_RESTARTS,
		    rg_buf_to_span(&fields), NULL, 0);
}

void restarts_count_process(enum process_kind kind)
{
	process_counts[kind]++;
	restarts_send();
}

void restarts_count_backend(const struct rg_app *app)
{
	backend_counts[app - current_process.policy->apps]++;
	restarts_send();
}

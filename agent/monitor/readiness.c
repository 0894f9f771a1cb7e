// SPDX-License-Identifier: Apache-2.0
/*
 * Reports to front which backends listen on $PORT. The kernel raises no event
 * for listen(), so each is polled until it does. Only its exit reverts the
 * state.
 */
#include <sys/param.h>

#include "monitor.h"

#define POLL_INTERVAL_MIN_MS 50U
#define POLL_INTERVAL_MAX_MS 1000U

struct readiness {
	const struct rg_app *app;
	const struct request *backend;
	struct event *poll_timer;
	unsigned int poll_interval_ms;
	bool is_listening;
};

static struct readiness *states; /* in the order of the policy's apps */

static void poll_backend(evutil_socket_t fd, short events, void *user_data)
{
	struct readiness *state = user_data;

	state->is_listening = request_is_listening(state->backend);
	if (state->is_listening) {
		readiness_send(state->app);
		return;
	}
	state->poll_interval_ms =
		MIN(2 * state->poll_interval_ms, POLL_INTERVAL_MAX_MS);
	rg_timer_set(state->poll_timer, state->poll_interval_ms);
}

static struct readiness *get_state(const struct rg_app *app)
{
	struct readiness *state;

	if (!states)
		states = rg_zalloc(current_process.policy->app_count *
				   sizeof(*states));
	state = &states[app - current_process.policy->apps];
	if (!state->app) {
		state->app = app;
		state->poll_timer = process_new_event(poll_backend, state);
	}
	return state;
}

void readiness_send(const struct rg_app *app)
{
	rg_autobuf struct rg_buf fields = { 0 };

	rg_cbor_put_str(&fields, app->name);
	rg_cbor_put_uint(&fields, get_state(app)->is_listening);
	rg_ipc_send(child_get_ipc(PROCESS_FRONT), RG_MSG_BACKEND_READINESS,
		    rg_buf_to_span(&fields), NULL, 0);
}

void readiness_watch(const struct rg_app *app, const struct request *backend)
{
	struct readiness *state = get_state(app);

	state->backend = backend;
	state->poll_interval_ms = POLL_INTERVAL_MIN_MS;
	rg_timer_set(state->poll_timer, state->poll_interval_ms);
}

void readiness_clear(const struct rg_app *app)
{
	struct readiness *state = get_state(app);

	evtimer_del(state->poll_timer);
	state->backend = NULL;
	state->is_listening = false;
	readiness_send(app);
}

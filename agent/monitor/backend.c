// SPDX-License-Identifier: Apache-2.0
/* Starts a worker's backends, and restarts each one that exits. */
#include <assert.h>

#include <uapi/relgate_record.h>

#include "backoff.h"
#include "monitor.h"
#include "sandbox.h"

struct backend {
	const struct rg_app *app;
	struct request *instance; /* NULL while a restart is pending */
	uid_t uid; /* of @instance */
	struct event *restart_timer;
	struct backoff backoff;
};

static struct backend *backends; /* in the order of the policy's apps */

static_assert(SANDBOX_UID(0) == RELGATE_FIRST_SANDBOX_UID &&
		      MAX_SANDBOXES <= RELGATE_MAX_SANDBOXES,
	      "the recorder finds a backend's denial counter by its uid");

void backend_announce(const struct rg_app *app, uid_t uid)
{
	rg_autobuf struct rg_buf fields = { 0 };

	rg_cbor_put_str(&fields, app->name);
	rg_cbor_put_uint(&fields, uid - RELGATE_FIRST_SANDBOX_UID);
	rg_ipc_send(child_get_ipc(PROCESS_FRONT), RG_MSG_BACKEND,
		    rg_buf_to_span(&fields), NULL, 0);
}

/* The caller has set rg_get_error() to the cause. */
static void schedule_restart(struct backend *backend)
{
	const unsigned int delay_ms = backoff_get_next_delay(&backend->backoff);

	rg_warn("%s; restarting it in %u ms", rg_get_error(), delay_ms);
	restarts_count_backend(backend->app);
	rg_timer_set(backend->restart_timer, delay_ms);
}

static void on_backend_exited(void *user_data, uint64_t id, int status)
{
	struct backend *backend = user_data;
	const char *memory_error = request_get_memory_error(backend->instance);

	rg_set_error(-ECHILD, "the backend of %s ended with status %d%s%s",
		     backend->app->name, status, *memory_error ? ": " : "",
		     memory_error);
	backend->instance = NULL;
	readiness_clear(backend->app);
	schedule_restart(backend);
}

static void start_backend(evutil_socket_t fd, short events, void *user_data)
{
	struct backend *backend = user_data;
	struct sandbox_config config = { .app = backend->app };

	backend->backoff.start_time = rg_get_monotonic_seconds();
	if (request_start_backend(&config, on_backend_exited, backend,
				  &backend->instance)) {
		rg_prefix_error(-ECHILD, "cannot start the backend of %s",
				backend->app->name);
		schedule_restart(backend);
		return;
	}
	backend->uid = config.uid;
	backend_announce(backend->app, backend->uid);
	readiness_watch(backend->app, backend->instance);
}

void backends_start(void)
{
	backends = rg_zalloc(current_process.policy->app_count *
			     sizeof(*backends));
	for (size_t i = 0; i < current_process.policy->app_count; i++) {
		if (!current_process.policy->apps[i].backend)
			continue;
		backends[i].app = &current_process.policy->apps[i];
		backends[i].restart_timer =
			process_new_event(start_backend, &backends[i]);
		backends[i].backoff = BACKOFF_BACKEND;
		start_backend(-1, EV_TIMEOUT, &backends[i]);
	}
}

void backends_announce_running(void)
{
	for (size_t i = 0; backends && i < current_process.policy->app_count;
	     i++) {
		if (!backends[i].instance)
			continue;
		backend_announce(backends[i].app, backends[i].uid);
		readiness_send(backends[i].app);
	}
}

const struct request *backend_find(const struct rg_app *app)
{
	const struct backend *backend =
		&backends[app - current_process.policy->apps];

	if (!backend->instance)
		rg_set_error(-EAGAIN, "the backend of %s is being restarted",
			     app->name);
	return backend->instance;
}

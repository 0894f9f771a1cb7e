// SPDX-License-Identifier: Apache-2.0
/*
 * The service for users' requests: gets a sandbox from the pool, connects to
 * the app in it, and relays the request and the response.
 */
#include <sys/param.h>

#include "activity.h"
#include "common/process.h"
#include "connection.h"
#include "members.h"
#include "pool.h"
#include "relay.h"
#include "request.h"

#define LISTEN_TIMEOUT_SECONDS 300
#define MAX_RETRY_DELAY_MS 50U

struct app_data {
	struct relay relay;
	struct event *retry_timer; /* for connect() */
	unsigned int total_delay_ms; /* so far; sets the next retry's delay */
	time_t listen_deadline; /* monotonic seconds */
	bool awaits_exit; /* the response ended with EOF or an error */
};

static const struct rg_app *find_app(const char *name)
{
	const struct rg_policy *policy = current_process.policy;
	const struct rg_app *app =
		rg_policy_find_app(policy, rg_span_from_str(name));

	if (!*name && policy->app_count == 1)
		return policy->apps;
	if (!*name)
		rg_set_error(-ENOENT,
			     "the node runs several services; name one");
	else if (!app)
		rg_set_error(-ENOENT,
			     "the node does not run the service \"%s\"", name);
	return app;
}

static void start_app_request(struct request *request, const char *name)
{
	if (!members_admit_request(request)) {
		request_abort(request, REFUSAL_ENSEMBLE, "%s", rg_get_error());
		return;
	}
	request->app = find_app(name);
	if (!request->app) {
		request_abort(request, REFUSAL_UNKNOWN_SERVICE, "%s",
			      rg_get_error());
		return;
	}
	activity_update_time();
	activity.total_request_count++;
	activity.open_request_count++;
	request->state = REQUEST_QUEUED;
	pool_enqueue_request(request);
}

static void stop_app_request(struct request *request)
{
	struct app_data *data = request->service_data;

	if (request->state == REQUEST_QUEUED)
		pool_dequeue_request(request);
	relay_close(&data->relay);
	if (data->retry_timer)
		event_free(data->retry_timer);
	*data = (struct app_data){ 0 };
}

/* Returns true if it aborted the request. */
static bool abort_if_out_of_memory(struct request *request)
{
	const char *error = request->sandbox->memory_error;

	if (error)
		request_abort(request, REFUSAL_MEMORY_LIMIT,
			      "%s was killed: %s", request->app->name, error);
	return error;
}

static void on_retry_timer(evutil_socket_t fd, short events, void *connection)
{
	connection_advance(connection);
}

/* An unmodified app does not announce that it listens, so poll with backoff. */
static void connect_to_app(struct request *request)
{
	struct app_data *data = request->service_data;
	struct sandbox *sandbox = request->sandbox;
	const unsigned int delay_ms =
		MIN(1 + data->total_delay_ms / 8, MAX_RETRY_DELAY_MS);

	if (!data->retry_timer) {
		data->retry_timer =
			process_new_event(on_retry_timer, request->connection);
		data->listen_deadline =
			rg_get_monotonic_seconds() + LISTEN_TIMEOUT_SECONDS;
	}
	if (process_connect_to_app(sandbox->app_fd, SANDBOX_APP_PORT)) {
		pool_sample_footprint(sandbox);
		admission_mark_started(request);
		relay_open(&data->relay, request, sandbox->app_fd);
		sandbox->app_fd = -1;
	} else if (sandbox->has_exited) {
		if (!abort_if_out_of_memory(request))
			request_abort(
				request, REFUSAL_APP_FAILED,
				"%s ended with status %d before it listened on $PORT",
				request->app->name, sandbox->exit_status);
	} else if (rg_get_monotonic_seconds() > data->listen_deadline) {
		request_abort(request, REFUSAL_APP_FAILED,
			      "%s did not listen on $PORT within %d seconds",
			      request->app->name, LISTEN_TIMEOUT_SECONDS);
	} else if (!evtimer_pending(data->retry_timer, NULL)) {
		data->total_delay_ms += delay_ms;
		rg_timer_set(data->retry_timer, delay_ms);
	}
}

static void transfer_messages(struct request *request)
{
	struct app_data *data = request->service_data;
	struct relay *relay = &data->relay;

	if (!relay_transfer(relay))
		return;
	if (!relay->error && !relay->stream.eof) {
		relay_end_response(relay, request->app->name);
		return;
	}
	/*
	 * A kill also closes the connection, which would even complete a body
	 * of no stated length. Only RG_MSG_EXITED distinguishes the two cases.
	 */
	data->awaits_exit = true;
	sandbox_destroy(request->sandbox);
}

/* A step that ends the response zeroes @data, which skips the later steps. */
static void advance_app_request(struct request *request)
{
	struct app_data *data = request->service_data;

	if (!data->relay.http)
		connect_to_app(request);
	if (data->relay.http && !data->awaits_exit)
		transfer_messages(request);
	if (data->awaits_exit && request->sandbox->has_exited &&
	    !abort_if_out_of_memory(request))
		relay_end_response(&data->relay, request->app->name);
}

static void handle_time_limit(struct request *request)
{
	request_abort(request, REFUSAL_TIME_LIMIT,
		      "%s reached its time limit of %u seconds",
		      request->app->name, request->app->time_limit);
}

const struct request_ops app_ops = {
	.data_size = sizeof(struct app_data),
	.max_frame_size = RG_FRAME_MAX,
	.start_service = start_app_request,
	.advance_service = advance_app_request,
	.handle_timeout = handle_time_limit,
	.stop_service = stop_app_request,
};

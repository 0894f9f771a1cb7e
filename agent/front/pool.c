// SPDX-License-Identifier: Apache-2.0
/* Each app's warm sandboxes, and the requests that wait for one. */
#include "pool.h"
#include "common/process.h"
#include "connection.h"
#include "request.h"

/* The number of each app's starts that the monitor measures. */
#define MAX_FOOTPRINT_SAMPLES 16

TAILQ_HEAD(request_list, request);

struct pool {
	struct sandbox_list warm_sandboxes; /* oldest first */
	struct request_list queue; /* oldest first */
	unsigned int spare_count; /* warm, or requested from the monitor */
	unsigned int queue_length;
	unsigned int footprint_sample_count;
	bool is_prewarm_deferred; /* until the node has capacity */
};

static struct pool *pools; /* in the order of the policy's apps */
static unsigned int serving_count; /* apps' sandboxes that have a request */

void pool_init(void)
{
	pools = rg_zalloc(current_process.policy->app_count * sizeof(*pools));
	for (size_t i = 0; i < current_process.policy->app_count; i++) {
		TAILQ_INIT(&pools[i].warm_sandboxes);
		TAILQ_INIT(&pools[i].queue);
	}
}

static struct pool *get_pool(const struct rg_app *app)
{
	return &pools[app - current_process.policy->apps];
}

static bool has_capacity(void)
{
	unsigned int count = serving_count;

	for (size_t i = 0; i < current_process.policy->app_count; i++)
		count += pools[i].spare_count;
	return count < admission_limits.max_requests;
}

static void remove_warm_sandbox(struct sandbox *sandbox)
{
	struct pool *pool = get_pool(sandbox->app);

	TAILQ_REMOVE(&pool->warm_sandboxes, sandbox, entry);
	pool->spare_count--;
}

/*
 * Destroys one warm sandbox, to free its memory share for an admitted request
 * of another app.
 */
static void evict_warm_sandbox(void)
{
	for (size_t i = 0; i < current_process.policy->app_count; i++) {
		struct sandbox *sandbox =
			TAILQ_LAST(&pools[i].warm_sandboxes, sandbox_list);

		if (!sandbox || sandbox->app->backend)
			continue;
		pools[i].is_prewarm_deferred = true;
		remove_warm_sandbox(sandbox);
		sandbox_destroy(sandbox);
		sandbox_free(sandbox);
		return;
	}
}

/*
 * Spawns a sandbox for each queued request, and prewarms while capacity lasts.
 */
static void refill_pool(const struct rg_app *app)
{
	rg_autobuf struct rg_buf fields = { 0 };
	struct pool *pool = get_pool(app);

	rg_cbor_put_str(&fields, app->name);
	pool->is_prewarm_deferred = false;
	while (pool->spare_count < pool->queue_length + app->prewarm) {
		if (!has_capacity()) {
			pool->is_prewarm_deferred = true;
			if (pool->spare_count >= pool->queue_length)
				return;
			evict_warm_sandbox();
		}
		rg_ipc_send(current_process.monitor, RG_MSG_SPAWN,
			    rg_buf_to_span(&fields), NULL, 0);
		pool->spare_count++;
	}
}

void pool_prewarm(void)
{
	for (size_t i = 0; i < current_process.policy->app_count; i++)
		refill_pool(&current_process.policy->apps[i]);
}

void pool_release_sandbox(struct sandbox *sandbox)
{
	const bool is_local = !sandbox->app;

	sandbox_free(sandbox);
	if (is_local)
		return;
	serving_count--;
	for (size_t i = 0; i < current_process.policy->app_count; i++)
		if (pools[i].is_prewarm_deferred)
			refill_pool(&current_process.policy->apps[i]);
}

void pool_sample_footprint(const struct sandbox *sandbox)
{
	struct pool *pool = get_pool(sandbox->app);

	if (sandbox->app->backend ||
	    pool->footprint_sample_count == MAX_FOOTPRINT_SAMPLES)
		return;
	pool->footprint_sample_count++;
	rg_ipc_send_uint(current_process.monitor, RG_MSG_LISTENING,
			 sandbox->id);
}

void pool_dequeue_request(struct request *request)
{
	struct pool *pool = get_pool(request->app);

	TAILQ_REMOVE(&pool->queue, request, pool_entry);
	pool->queue_length--;
}

/*
 * The oldest request gets the oldest sandbox, whose app is most likely ready.
 */
static void assign_sandbox(struct pool *pool)
{
	struct request *request = TAILQ_FIRST(&pool->queue);
	struct sandbox *sandbox = TAILQ_FIRST(&pool->warm_sandboxes);

	if (!request || !sandbox)
		return;
	pool_dequeue_request(request);
	remove_warm_sandbox(sandbox);
	serving_count++;
	if (!sandbox->app->backend)
		rg_ipc_send_uint(current_process.monitor, RG_MSG_SERVING,
				 sandbox->id);
	request_begin_serving(request, sandbox, request->app->time_limit);
}

void pool_enqueue_request(struct request *request)
{
	struct pool *pool = get_pool(request->app);

	TAILQ_INSERT_TAIL(&pool->queue, request, pool_entry);
	pool->queue_length++;
	assign_sandbox(pool);
	refill_pool(request->app);
}

static void on_record_channel_event(void *user_data)
{
	const struct sandbox *sandbox = user_data;

	if (sandbox->request)
		connection_advance(sandbox->request->connection);
}

int pool_add_sandbox(struct rg_ipc_message *message)
{
	const uint64_t id = rg_cbor_get_uint(&message->fields, UINT64_MAX);
	const struct rg_app *app = rg_policy_find_app(
		current_process.policy, rg_cbor_get_text(&message->fields));
	struct sandbox *sandbox;

	if (rg_cbor_get_end(&message->fields) ||
	    id <= sandbox_get_last_announced_id() || !message->fd_count ||
	    message->fd_count > 1 + MAX_RECORD_CHANNELS ||
	    !app != (message->type == RG_MSG_LOCAL_SANDBOX))
		return -EPROTO;
	sandbox = sandbox_mark_announced(id);
	for (size_t i = 1; i < message->fd_count; i++)
		rg_stream_open(&sandbox->channels[i - 1].stream,
			       current_process.base,
			       rg_ipc_message_steal_fd(message, i),
			       on_record_channel_event, sandbox);
	if (!app) {
		request_start_local(rg_ipc_message_steal_fd(message, 0),
				    sandbox);
		return 0;
	}
	sandbox->app = app;
	sandbox->app_fd = rg_ipc_message_steal_fd(message, 0);
	TAILQ_INSERT_TAIL(&get_pool(app)->warm_sandboxes, sandbox, entry);
	assign_sandbox(get_pool(app));
	return 0;
}

int pool_handle_spawn_failure(struct rg_cbor_reader *in)
{
	const struct rg_app *app = rg_policy_find_app(current_process.policy,
						      rg_cbor_get_text(in));
	const struct rg_span reason = rg_cbor_get_text(in);
	struct pool *pool;

	if (rg_cbor_get_end(in) || !app)
		return -EPROTO;
	pool = get_pool(app);
	if (--pool->spare_count < pool->queue_length)
		request_abort(TAILQ_LAST(&pool->queue, request_list),
			      REFUSAL_NO_SANDBOX,
			      "the node has no sandbox for %s: %.*s", app->name,
			      RG_SPAN_ARG(reason));
	else
		rg_warn("cannot start %s: %.*s", app->name,
			RG_SPAN_ARG(reason));
	return 0;
}

int pool_handle_exit(struct rg_cbor_reader *in)
{
	const uint64_t id =
		rg_cbor_get_uint(in, sandbox_get_last_announced_id());
	const int status = (int)rg_cbor_get_uint(in, UINT8_MAX);
	const struct rg_span memory_error = rg_cbor_get_text(in);
	struct sandbox *sandbox = sandbox_lookup(id);

	if (rg_cbor_get_end(in) || !sandbox)
		return in->error;
	sandbox->has_exited = true;
	sandbox->exit_status = status;
	if (memory_error.len)
		sandbox->memory_error = rg_span_dup(memory_error);
	if (sandbox->request) {
		connection_wake(sandbox->request->connection);
		return 0;
	}
	/*
	 * The pool is refilled only by the next request, so an app that cannot
	 * start is not restarted in a loop.
	 */
	rg_warn("%s ended with status %d before it had a request%s%.*s",
		sandbox->app->name, status, memory_error.len ? ": " : "",
		RG_SPAN_ARG(memory_error));
	remove_warm_sandbox(sandbox);
	sandbox_free(sandbox);
	return 0;
}

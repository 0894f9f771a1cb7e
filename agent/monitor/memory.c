// SPDX-License-Identifier: Apache-2.0
/*
 * Sandboxes share one pool of memory, and their limits may add up to more. The
 * kernel's OOM killer compares processes by RSS, which omits tmpfs pages,
 * socket buffers and kernel memory, so it could kill the wrong sandbox. The
 * pool's memory.high therefore throttles allocation first, and the monitor
 * chooses by cgroup usage.
 */
#include <fcntl.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>
#include <unistd.h>

#include "lib/fs/file.h"
#include "lib/gate/cgroup.h"

#include "memory.h"
#include "monitor.h"
#include "socket_memory.h"

#define KIB ((uint64_t)1024)
#define MIB (1024 * KIB)
#define MEMINFO_MAX (64 * KIB)

/*
 * The reserve for the agent and the kernel is RESERVE_MIN plus an eighth of the
 * available memory, up to RESERVE_MAX.
 */
#define RESERVE_MIN (32 * MIB)
#define RESERVE_MAX (4096 * MIB)
/* Part of the pool stays reclaimable, so that programs' pages stay cached. */
#define PAGE_CACHE_MAX (256 * MIB)
/* A request is admitted only if this much can be guaranteed to it. */
#define SHARE_MIN (16 * MIB)
#define SHARE_PER_FOOTPRINT 2
/*
 * The operator sees the node's capacity, so what apps and backends contribute
 * to it is rounded, and moves in one direction only.
 */
#define FOOTPRINT_SIGNIFICANT_BITS 3
#define BACKEND_USAGE_STEPS 16
/*
 * front's buffer sizes for an open request, and for a connection's HTTP head.
 */
#define FRONT_BYTES_PER_REQUEST MIB
#define FRONT_BYTES_PER_CONNECTION (256 * KIB)
/* Limits on the requests whose app does not listen yet. */
#define STARTING_PER_CPU 16
#define STARTING_UNMEASURED 4
#define SOCKET_CHECK_INTERVAL_MS 250
/* Counting one network's accept queues walks the node's TCP hash table. */
#define SOCKET_CHECK_MS_PER_SANDBOX 10
/* The default maximum of tcp_rmem, which a sandbox cannot change. */
#define RECEIVE_BUFFER_MAX (6 * MIB)

static LIST_HEAD(, memory_account) accounts;
static int pool_fd = -1; /* the cgroup that holds every sandbox */
static uint64_t reserve_bytes;
static uint64_t budget_bytes; /* for the pool's unreclaimable memory */
static uint64_t total_charge; /* the sum of all accounts' charges */
/* Counts the passes over all sandboxes' sockets. */
static uint64_t socket_round;
static uint64_t peak_backend_usage;
static uint64_t *footprints; /* for each app; 0 until it is measured */
static struct event *socket_timer;
static unsigned int serving_count;
static bool has_footprint_sample;
static bool has_backend, has_sandboxed_app;

static uint64_t get_unreclaimable_bytes(int cgroup_fd)
{
	rg_autobuf struct rg_buf current = { 0 }, stat = { 0 };
	uint64_t total, cache;

	if (rg_cgroup_read(cgroup_fd, "memory.stat", &stat) ||
	    rg_cgroup_read(cgroup_fd, "memory.current", &current))
		return 0;
	total = strtoull(rg_buf_to_str(&current), NULL, 10);
	/* tmpfs pages count as "file", but are on the anonymous LRU lists. */
	cache = rg_cgroup_parse_key(&stat, "active_file") +
		rg_cgroup_parse_key(&stat, "inactive_file");
	return total - MIN(total, cache);
}

/*
 * Returns the bytes guaranteed to each request. One value covers all apps,
 * because front admits a request before it knows the app.
 */
static uint64_t get_request_share(void)
{
	uint64_t share = SHARE_MIN;

	for (size_t i = 0; i < current_process.policy->app_count; i++)
		share = MAX(share,
			    MIN(SHARE_PER_FOOTPRINT * footprints[i],
				current_process.policy->apps[i].memory_limit));
	return share;
}

static uint64_t get_usage(const struct memory_account *account)
{
	return get_unreclaimable_bytes(account->cgroup_fd) +
	       account->charges[PROCESS_CALLOUT] +
	       account->charges[PROCESS_DISPATCH];
}

static char *format_sandbox_limit_error(const struct memory_account *account)
{
	return rg_asprintf(
		"the sandbox's memory limit of %" PRIu64
		" MiB (limits: memory) was reached; files in /tmp and the buffers of open calls count too",
		account->limits->memory_limit / MIB);
}

/*
 * The account takes ownership of @reason, the error for the sandbox's user. The
 * text also reaches the console, so it must contain no number that the sandbox
 * controls.
 */
static void kill_sandbox(struct memory_account *account, char *reason)
{
	account->kill_reason = reason;
	if (cgroup_write_uint(account->cgroup_fd, "cgroup.kill", 1))
		monitor_exit();
}

/*
 * If the pool exceeds budget_bytes, kills the sandbox with the highest usage. A
 * backend serves many requests, so a request above its share is preferred.
 */
static void enforce_budget(void)
{
	struct memory_account *account, *victim = NULL;
	uint64_t total = 0, victim_usage = 0;
	bool victim_is_preferred = false;
	const uint64_t share = get_request_share();

	if (get_unreclaimable_bytes(pool_fd) + total_charge <= budget_bytes)
		return;
	LIST_FOREACH(account, &accounts, entry) {
		/* The memory of a killed sandbox is about to be freed. */
		const uint64_t usage =
			account->kill_reason ? 0 : get_usage(account);
		const bool preferred = !account->limits->backend &&
				       usage > share;

		total += usage;
		if (preferred == victim_is_preferred ? usage > victim_usage :
						       preferred) {
			victim = account;
			victim_usage = usage;
			victim_is_preferred = preferred;
		}
	}
	if (victim && total > budget_bytes)
		kill_sandbox(
			victim,
			rg_asprintf(
				"the node's memory limit for all sandboxes, %" PRIu64
				" MiB, was reached, and this sandbox used the most",
				budget_bytes / MIB));
}

/*
 * The kernel notifies at most every 10 ms, for as long as the pool is
 * throttled.
 */
static void on_pool_event(evutil_socket_t fd, short events, void *unused)
{
	enforce_budget();
}

/*
 * Reading a namespace's socket tables blocks the event loop for milliseconds,
 * so each call examines one sandbox. Returns true once the round is complete.
 */
static bool examine_next_sandbox(void)
{
	struct memory_account *account;

	LIST_FOREACH(account, &accounts, entry) {
		if (account->examined_round == socket_round)
			continue;
		account->examined_round = socket_round;
		account->unaccepted_count =
			sandbox_count_unaccepted(account->sandbox);
		return false;
	}
	return true;
}

/*
 * A connection that was reset in an accept queue keeps its data, and is in no
 * table. So the memory that no cgroup is charged for is divided by the queues'
 * lengths.
 */
static void enforce_socket_limit(const struct socket_pressure *pressure)
{
	struct memory_account *account, *victim = NULL;
	uint64_t victim_usage = pressure->request_limit;
	uint64_t unaccepted_count = 0, bytes_per_connection;

	LIST_FOREACH(account, &accounts, entry)
		unaccepted_count += account->unaccepted_count;
	bytes_per_connection =
		MIN(pressure->uncharged_bytes / MAX(unaccepted_count, 1),
		    RECEIVE_BUFFER_MAX);
	LIST_FOREACH(account, &accounts, entry) {
		const uint64_t usage =
			socket_memory_get_charged(account->cgroup_fd) +
			account->unaccepted_count * bytes_per_connection;

		if (usage > victim_usage && !account->limits->backend) {
			victim = account;
			victim_usage = usage;
		}
	}
	/* If the largest is already killed, its memory is about to be freed. */
	if (victim && !victim->kill_reason)
		kill_sandbox(
			victim,
			rg_asprintf(
				"the node is short of socket memory, and its memory limit for one request's TCP and UDP buffers, %" PRIu64
				" MiB, was exceeded; read or close idle connections",
				pressure->request_limit / MIB));
}

static void check_socket_memory(evutil_socket_t fd, short events, void *unused)
{
	unsigned int delay_ms = SOCKET_CHECK_INTERVAL_MS;
	struct socket_pressure pressure;

	if (!socket_memory_get_pressure(&pressure)) {
		socket_round++;
	} else if (examine_next_sandbox()) {
		enforce_socket_limit(&pressure);
		socket_round++;
	} else {
		delay_ms = SOCKET_CHECK_MS_PER_SANDBOX;
	}
	if (serving_count)
		rg_timer_set(socket_timer, delay_ms);
}

void memory_set_serving(struct memory_account *account)
{
	if (!account || account->is_serving)
		return;
	account->is_serving = true;
	serving_count++;
	if (!evtimer_pending(socket_timer, NULL))
		rg_timer_set(socket_timer, SOCKET_CHECK_INTERVAL_MS);
}

void memory_set_charge(struct memory_account *account, enum process_kind kind,
		       uint64_t bytes)
{
	total_charge += bytes - account->charges[kind];
	account->charges[kind] = bytes;
	if (account->kill_reason)
		return;
	if (get_usage(account) > account->limits->memory_limit)
		kill_sandbox(account, format_sandbox_limit_error(account));
	else
		enforce_budget();
}

struct memory_account *memory_open_account(const struct sandbox *sandbox,
					   int cgroup_fd,
					   const struct rg_app *app,
					   const struct rg_app *limits)
{
	struct memory_account *account = rg_zalloc(sizeof(*account));

	account->sandbox = sandbox;
	account->cgroup_fd = cgroup_fd;
	/*
	 * Otherwise a stream of new sandboxes could keep a round from ending.
	 */
	account->examined_round = socket_round;
	account->app = app;
	account->limits = limits;
	LIST_INSERT_HEAD(&accounts, account, entry);
	if (!app)
		memory_set_serving(account);
	/* The backends' usage grows as they load their weights. */
	if (has_backend && has_sandboxed_app)
		memory_send_capacity();
	return account;
}

void memory_close_account(struct memory_account *account)
{
	if (!account)
		return;
	LIST_REMOVE(account, entry);
	serving_count -= account->is_serving;
	total_charge -= account->charges[PROCESS_CALLOUT] +
			account->charges[PROCESS_DISPATCH];
	close(account->cgroup_fd);
	free(account->kill_reason);
	free(account);
}

const char *memory_get_kill_reason(struct memory_account *account)
{
	rg_autobuf struct rg_buf events = { 0 };

	if (account->kill_reason)
		return account->kill_reason;
	if (rg_cgroup_read(account->cgroup_fd, "memory.events", &events) ||
	    !rg_cgroup_parse_key(&events, "oom_kill"))
		return "";
	/*
	 * "oom" counts only the times that this cgroup's own limit was reached.
	 */
	if (rg_cgroup_parse_key(&events, "oom"))
		account->kill_reason = format_sandbox_limit_error(account);
	else
		account->kill_reason = rg_asprintf(
			"the node ran out of memory; its memory limit for all sandboxes is %" PRIu64
			" MiB",
			budget_bytes / MIB);
	return account->kill_reason;
}

/* Returns how many shares fit beside the backends' peak usage, at least 1. */
static uint64_t get_sandbox_capacity(void)
{
	const struct memory_account *account;
	const uint64_t step = budget_bytes / BACKEND_USAGE_STEPS;
	uint64_t usage = 0;

	LIST_FOREACH(account, &accounts, entry)
		if (account->limits->backend)
			usage += get_unreclaimable_bytes(account->cgroup_fd);
	peak_backend_usage = MAX(peak_backend_usage, roundup(usage, step));
	return MAX((budget_bytes - MIN(budget_bytes, peak_backend_usage)) /
			   get_request_share(),
		   1);
}

void memory_send_capacity(void)
{
	rg_autobuf struct rg_buf fields = { 0 };
	/*
	 * Two slots are reserved for each app: for its backend, and for the
	 * kernel request that front opens in advance for that backend.
	 */
	const uint64_t slot_count =
		MAX_SANDBOXES -
		MIN(2 * current_process.policy->app_count, MAX_SANDBOXES / 2);
	uint64_t max_requests =
		MIN(reserve_bytes / FRONT_BYTES_PER_REQUEST, slot_count);
	uint64_t max_starting = max_requests;

	if (has_sandboxed_app) {
		const uint64_t sandbox_capacity = get_sandbox_capacity();

		max_requests = MIN(max_requests, sandbox_capacity);
		max_starting = has_footprint_sample ?
				       STARTING_PER_CPU *
					       sysconf(_SC_NPROCESSORS_ONLN) :
				       STARTING_UNMEASURED;
	}
	rg_cbor_put_uint(&fields, max_requests);
	rg_cbor_put_uint(&fields, max_starting);
	rg_cbor_put_uint(&fields, reserve_bytes / FRONT_BYTES_PER_CONNECTION);
	rg_ipc_send(child_get_ipc(PROCESS_FRONT), RG_MSG_CAPACITY,
		    rg_buf_to_span(&fields), NULL, 0);
}

/* Rounds @bytes up to FOOTPRINT_SIGNIFICANT_BITS significant bits. */
static uint64_t round_footprint(uint64_t bytes)
{
	uint64_t step = 1;

	while (bytes / step >> FOOTPRINT_SIGNIFICANT_BITS)
		step *= 2;
	return roundup(bytes, step);
}

/*
 * The app may already be working on its request. Keeping the minimum stops a
 * request from lowering the node's capacity for later ones.
 */
void memory_sample_footprint(const struct memory_account *account)
{
	if (account && account->app) {
		uint64_t *footprint = &footprints[account->app -
						  current_process.policy->apps];
		const uint64_t usage = round_footprint(
			get_unreclaimable_bytes(account->cgroup_fd));

		if (!*footprint || (usage && usage < *footprint))
			*footprint = usage;
	}
	has_footprint_sample = true;
	memory_send_capacity();
}

static int get_available_bytes(uint64_t *available)
{
	rg_autobuf struct rg_buf meminfo = { 0 };
	const int ret = rg_file_read("/proc/meminfo", MEMINFO_MAX, &meminfo);

	*available = rg_cgroup_parse_key(&meminfo, "MemAvailable:") * KIB;
	if (!ret && *available < 2 * (RESERVE_MIN + SHARE_MIN))
		return rg_set_error(
			-ENOMEM,
			"%" PRIu64
			" MiB of memory is available, and the agent needs %" PRIu64,
			*available / MIB, 2 * (RESERVE_MIN + SHARE_MIN) / MIB);
	return ret;
}

/* memory.min keeps the agent's executables cached under memory pressure. */
static int protect_agent_memory(void)
{
	int ret = 0;

	for (int kind = 0; !ret && kind <= PROCESS_KIND_COUNT; kind++) {
		rg_autoclose int cgroup_fd = cgroup_open(
			kind < PROCESS_KIND_COUNT ? process_names[kind] : ".");

		ret = cgroup_fd < 0 ? cgroup_fd :
				      cgroup_write_uint(cgroup_fd, "memory.min",
							reserve_bytes);
	}
	return ret;
}

/*
 * Sets the pool's memory.high to @high, and budget_bytes below it. From then
 * on, throttling triggers enforce_budget().
 */
static int watch_pool(uint64_t high)
{
	const int events =
		openat(pool_fd, "memory.events", O_RDONLY | O_CLOEXEC);

	/* The file is always readable, and each change is an edge. */
	if (events < 0 || event_add(event_new(current_process.base, events,
					      EV_READ | EV_ET | EV_PERSIST,
					      on_pool_event, NULL),
				    NULL))
		return rg_set_system_error(
			"cannot watch the sandboxes' memory.events");
	budget_bytes = high - MIN(high / 8, PAGE_CACHE_MAX);
	return cgroup_write_uint(pool_fd, "memory.high", high);
}

int memory_init(void)
{
	uint64_t available, limit;
	int ret = get_available_bytes(&available);

	if (ret)
		return ret;
	socket_timer = process_new_event(check_socket_memory, NULL);
	footprints = rg_zalloc(current_process.policy->app_count *
			       sizeof(*footprints));
	for (size_t i = 0; i < current_process.policy->app_count; i++) {
		has_backend |= current_process.policy->apps[i].backend;
		has_sandboxed_app |= !current_process.policy->apps[i].backend;
	}
	reserve_bytes = MIN(RESERVE_MIN + available / 8, RESERVE_MAX);
	limit = available - reserve_bytes;
	budget_bytes = limit;
	pool_fd = cgroup_open(RELGATE_CGROUP_SANDBOXES);
	if (pool_fd < 0)
		return pool_fd;
	ret = protect_agent_memory() ?:
		      cgroup_write_uint(pool_fd, "memory.max", limit);
	/* A single backend competes with no sandbox, so it is not throttled. */
	if (ret || (has_backend && current_process.policy->app_count == 1))
		return ret;
	return watch_pool(limit - limit / 16);
}

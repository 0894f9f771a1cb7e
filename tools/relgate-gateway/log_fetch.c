// SPDX-License-Identifier: Apache-2.0
/*
 * A thread pool for rg_fetch_get(). libcurl's multi interface would still block
 * the event loop, to parse root certificates and to abort a name lookup. The
 * threads share no state with the loop: pipes pass the ownership of each
 * log_fetch.
 */
#include <fcntl.h>
#include <pthread.h>
#include <stdatomic.h>
#include <unistd.h>

#include "tools/lib/fetch.h"

#include "gateway.h"
#include "log_fetch.h"

#define MAX_THREADS 8

static STAILQ_HEAD(, log_fetch) queue = STAILQ_HEAD_INITIALIZER(queue);
static unsigned int thread_count, running_count;
/* Each holds at most MAX_THREADS pointers, so a write never blocks. */
static int request_pipe[2], result_pipe[2];
static struct event *result_event;
static atomic_bool cancelled;

static void send_fetch(int fd, struct log_fetch *fetch)
{
	const void *pointer = fetch;

	if (TEMP_FAILURE_RETRY(write(fd, &pointer, sizeof(pointer))) < 0)
		rg_die("cannot write to the log thread pool's pipe: %m");
}

static struct log_fetch *receive_fetch(int fd)
{
	void *pointer;

	if (TEMP_FAILURE_RETRY(read(fd, &pointer, sizeof(pointer))) <= 0)
		rg_die("cannot read from the log thread pool's pipe: %m");
	return pointer;
}

static int check_cancelled(void)
{
	return cancelled ? rg_set_error(-ECANCELED, "the gateway is stopping") :
			   0;
}

/* The URLs that are left share the remaining time equally. */
static int fetch_from_url(struct log_fetch *fetch)
{
	rg_autofree char *url =
		rg_url_join(fetch->urls[fetch->url_index], fetch->path);
	const int64_t timeout_ms =
		(int64_t)(fetch->deadline_ms - get_monotonic_ms()) /
		(int64_t)(fetch->url_count - fetch->url_index);
	const struct rg_fetch_options options = {
		.max = fetch->max_size,
		.timeout_ms = timeout_ms,
		.direct = fetch->direct,
	};

	if (timeout_ms <= 0)
		return rg_set_error(-ETIMEDOUT, "%s: not started within %d ms",
				    url, LOG_FETCH_TIMEOUT_MS);
	return rg_fetch_get(url, &options, &fetch->body);
}

/* A 404 takes precedence, because a device then requests the full tile. */
static void run_fetch(struct log_fetch *fetch)
{
	for (; fetch->url_index < fetch->url_count; fetch->url_index++) {
		const int err = fetch_from_url(fetch);

		if (!err) {
			fetch->result = 0;
			return;
		}
		if (fetch->result == -ENOENT)
			continue;
		fetch->result = err;
		free(fetch->error);
		fetch->error = rg_strdup(rg_get_error());
	}
}

static void *run_thread(void *unused)
{
	struct log_fetch *fetch;

	while ((fetch = receive_fetch(request_pipe[0]))) {
		run_fetch(fetch);
		send_fetch(result_pipe[1], fetch);
	}
	return NULL;
}

static void dispatch_queue(void)
{
	while (running_count < thread_count && !STAILQ_EMPTY(&queue)) {
		struct log_fetch *fetch = STAILQ_FIRST(&queue);

		STAILQ_REMOVE_HEAD(&queue, link);
		running_count++;
		send_fetch(request_pipe[1], fetch);
	}
}

static void on_result(evutil_socket_t fd, short events, void *unused)
{
	const struct log_fetch *fetch = receive_fetch(fd);

	running_count--;
	fetch->on_done(fetch->user_data);
	dispatch_queue();
}

int log_fetch_init(void)
{
	/* Initialize libcurl before any thread uses it. */
	curl_global_init(CURL_GLOBAL_DEFAULT);
	if (pipe2(request_pipe, O_CLOEXEC) || pipe2(result_pipe, O_CLOEXEC))
		return rg_set_system_error("cannot create a pipe");
	result_event = event_new(event_loop, result_pipe[0],
				 EV_READ | EV_PERSIST, on_result, NULL);
	event_add(result_event, NULL);
	rg_fetch_set_cancel_check(check_cancelled);
	return 0;
}

static int add_thread(void)
{
	pthread_t thread;
	const int code = pthread_create(&thread, NULL, run_thread, NULL);

	if (code)
		return rg_set_error(-code, "cannot start a thread: %s",
				    strerror(code));
	thread_count++;
	return 0;
}

int log_fetch_start(struct log_fetch *fetch, void (*on_done)(void *user_data),
		    void *user_data)
{
	if (running_count == thread_count && thread_count < MAX_THREADS) {
		const int err = add_thread();

		if (err && !thread_count)
			return err;
	}
	fetch->deadline_ms = get_monotonic_ms() + LOG_FETCH_TIMEOUT_MS;
	fetch->on_done = on_done;
	fetch->user_data = user_data;
	STAILQ_INSERT_TAIL(&queue, fetch, link);
	dispatch_queue();
	return 0;
}

void log_fetch_free(struct log_fetch *fetch)
{
	for (size_t i = 0; i < fetch->url_count; i++)
		free(fetch->urls[i]);
	free(fetch->error);
	rg_buf_free(&fetch->body);
}

void log_fetch_cancel_all(void)
{
	cancelled = true;
	for (; running_count; running_count--)
		receive_fetch(result_pipe[0]);
}

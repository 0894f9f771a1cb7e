/* SPDX-License-Identifier: Apache-2.0 */
/* Downloads from a transparency log that do not block the event loop. */
#ifndef RELGATE_GATEWAY_LOG_FETCH_H
#define RELGATE_GATEWAY_LOG_FETCH_H

#include <sys/queue.h>

#include "lib/tlog/tiles.h"

/* Includes queueing. Below a device's timeout, so the device gets the cause. */
#define LOG_FETCH_TIMEOUT_MS (RG_TILE_TIMEOUT_MS - 2000)
#define LOG_FETCH_MAX_URLS 4

struct log_fetch {
	/*
	 * Set by the caller. The URLs are prefixes, owned, and tried in order.
	 */
	char *urls[LOG_FETCH_MAX_URLS];
	size_t url_count;
	const char *path;
	const char *content_type;
	size_t max_size;
	bool direct; /* as in struct rg_fetch_options */

	/* Valid once the callback runs. */
	int result; /* as rg_fetch_get(); -ENOENT if any URL gave 404 and none 200 */
	char *error;
	size_t url_index; /* of the URL that gave 200 */
	struct rg_buf body;

	uint64_t deadline_ms;
	void (*on_done)(void *user_data);
	void *user_data;
	STAILQ_ENTRY(log_fetch) link;
};

/**
 * log_fetch_init() - initialize libcurl and attach the thread pool to the loop
 *
 * Return: 0 or a negative errno.
 */
int log_fetch_init(void);

/**
 * log_fetch_start() - queue a download
 * @fetch: Owned by another thread until @on_done runs.
 * @on_done: Called from the event loop, never from this function.
 * @user_data: Its argument.
 *
 * Return: 0, or a negative errno if no thread could be started.
 */
int log_fetch_start(struct log_fetch *fetch, void (*on_done)(void *user_data),
		    void *user_data);

/**
 * log_fetch_free() - free the URLs and the results
 * @fetch: A download that has finished, or was never started.
 */
void log_fetch_free(struct log_fetch *fetch);

/**
 * log_fetch_cancel_all() - abort running downloads, and wait for their threads
 *
 * Call it before exit(), whose handlers free OpenSSL's state. No callback runs.
 */
void log_fetch_cancel_all(void);

#endif

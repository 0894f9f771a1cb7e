/* SPDX-License-Identifier: Apache-2.0 */
/*
 * front's state for each sandbox, indexed by the kernel's request ID.
 *
 * The monitor creates and destroys the real sandbox. This structure exists from
 * the first mention of the ID, by the kernel or by the monitor, until the
 * request's summary is complete or nobody is left to read the REL. The pool
 * owns it while it is warm, and its request afterwards.
 */
#ifndef AGENT_FRONT_SANDBOX_H
#define AGENT_FRONT_SANDBOX_H

#include <sys/queue.h>

#include "lib/net/stream.h"

#include "denials.h"

#define MAX_RECORD_CHANNELS 2
/* callout's channel has index 0. */
#define DISPATCH_CHANNEL_INDEX 1

struct request;

/* The socket on which callout or dispatch sends a request's events. */
struct record_channel {
	struct rg_stream stream; /* closed after RG_MSG_RECORDS_END */
	uint64_t event_count;
	unsigned int unpaused_read_count; /* reads left before the next pause */
};

struct sandbox {
	uint64_t id;
	const struct rg_app *app; /* NULL if local, or not yet announced */
	struct request *request; /* NULL while the sandbox is warm */
	TAILQ_ENTRY(sandbox) entry; /* in the unannounced list or a warm list */
	int app_fd; /* a socket inside the sandbox; -1 once the relay has it */

	/* From RG_MSG_EXITED. */
	bool has_exited;
	int exit_status;
	char *memory_error; /* NULL unless a memory limit killed the app */

	struct record_channel channels[MAX_RECORD_CHANNELS];
	struct rg_buf kernel_events; /* as frames; not yet in the REL */
	const char *gap_reason; /* why the REL is incomplete, or NULL */
	struct denials_tracker denials;

	/* From the kernel's RELGATE_RECORD_CLOSED. */
	bool is_closed;
	uint64_t grant_count;
	uint64_t unlisted_denial_count;
};

TAILQ_HEAD(sandbox_list, sandbox);

/**
 * sandbox_lookup() - find a sandbox, or create one that is not yet announced
 * @id: the kernel's request ID
 *
 * A BPF ring record for an ID can arrive before its RG_MSG_SANDBOX, so an ID
 * above sandbox_get_last_announced_id() always yields a sandbox.
 *
 * Return: the sandbox, or NULL if it has been freed.
 */
struct sandbox *sandbox_lookup(uint64_t id);

/**
 * sandbox_mark_announced() - get the sandbox that the monitor has announced
 * @id: an ID above sandbox_get_last_announced_id()
 *
 * Return: the sandbox, which the caller now owns.
 */
struct sandbox *sandbox_mark_announced(uint64_t id);

/**
 * sandbox_get_last_announced_id() - get the highest ID from the monitor
 *
 * Return: the ID, or 0.
 */
uint64_t sandbox_get_last_announced_id(void);

/**
 * sandbox_for_each_request() - visit every request that has a sandbox
 * @visit: the callback, which must not create or free a sandbox
 */
void sandbox_for_each_request(void (*visit)(struct request *request));

/**
 * sandbox_destroy() - have the monitor kill a sandbox, unless it has exited
 * @sandbox: the sandbox, which stays allocated; repeated calls are harmless
 */
void sandbox_destroy(const struct sandbox *sandbox);

/**
 * sandbox_free() - close a sandbox's sockets, and free it
 * @sandbox: a sandbox that is in no list; see also pool_release_sandbox()
 */
void sandbox_free(struct sandbox *sandbox);

#endif

/* SPDX-License-Identifier: Apache-2.0 */
/* The node's memory: the agent's reserve, and the pool that sandboxes share. */
#ifndef AGENT_MONITOR_MEMORY_H
#define AGENT_MONITOR_MEMORY_H

#include <sys/queue.h>

#include "sandbox.h"

/* One sandbox's use of the pool. */
struct memory_account {
	LIST_ENTRY(memory_account) entry;
	const struct rg_app *limits; /* @app, or rg_app_defaults */
	const struct rg_app *app; /* NULL for "relgatectl run" */
	const struct sandbox *sandbox;
	int cgroup_fd;
	uint64_t unaccepted_count; /* as of @examined_round */
	uint64_t examined_round; /* a value of socket_round */
	uint64_t charges[PROCESS_KIND_COUNT]; /* bytes held in each process */
	bool is_serving; /* false for warm sandboxes and backends */
	char *kill_reason; /* set once the monitor has killed it */
};

/**
 * memory_init() - divide the available memory, and start to watch the pool
 *
 * Call it after cgroups_reset(), when no earlier sandbox holds memory.
 *
 * Return: 0, or a negative errno.
 */
int memory_init(void);

/**
 * memory_open_account() - include a sandbox in the pool's accounting
 * @sandbox: the sandbox, which must outlive the account
 * @cgroup_fd: the sandbox's cgroup; the account closes it
 * @app: its app, or NULL
 * @limits: its limits
 *
 * Return: the account, to be freed with memory_close_account().
 */
struct memory_account *memory_open_account(const struct sandbox *sandbox,
					   int cgroup_fd,
					   const struct rg_app *app,
					   const struct rg_app *limits);

/**
 * memory_close_account() - free the account of a sandbox that has exited
 * @account: the account, or NULL
 */
void memory_close_account(struct memory_account *account);

/**
 * memory_set_charge() - count the agent's memory against a request's limits
 * @account: the request's account
 * @kind: the process that holds the memory
 * @bytes: how much it holds now
 */
void memory_set_charge(struct memory_account *account, enum process_kind kind,
		       uint64_t bytes);

/**
 * memory_get_kill_reason() - find out whether a memory limit killed a sandbox
 * @account: the sandbox's account
 *
 * Return: text that names the limit and lasts as long as @account, or "".
 */
const char *memory_get_kill_reason(struct memory_account *account);

/**
 * memory_set_serving() - poll socket memory until an account is closed
 * @account: the account of a sandbox that was assigned a request, or NULL
 *
 * Warm sandboxes and backends start no polling, so an idle node does not wake.
 */
void memory_set_serving(struct memory_account *account);

/**
 * memory_sample_footprint() - measure an app that has just started to listen
 * @account: its account, or NULL if it has already exited
 */
void memory_sample_footprint(const struct memory_account *account);

/**
 * memory_send_capacity() - send front the node's admission limits
 */
void memory_send_capacity(void);

#endif

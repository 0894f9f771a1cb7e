/* SPDX-License-Identifier: Apache-2.0 */
/* Each app's warm sandboxes, and the requests that wait for one. */
#ifndef AGENT_FRONT_POOL_H
#define AGENT_FRONT_POOL_H

#include "lib/node/ipc.h"

#include "sandbox.h"

/**
 * pool_init() - create an empty pool for each app of the policy
 */
void pool_init(void);

/**
 * pool_prewarm() - request each app's "prewarm" sandboxes from the monitor
 */
void pool_prewarm(void);

/**
 * pool_enqueue_request() - have a request wait for a sandbox of its app
 * @request: a request in REQUEST_QUEUED
 *
 * Leads to request_begin_serving(), possibly at once, or to request_abort().
 */
void pool_enqueue_request(struct request *request);

/**
 * pool_dequeue_request() - remove a request from its app's queue
 * @request: a request that is in the queue
 */
void pool_dequeue_request(struct request *request);

/**
 * pool_release_sandbox() - free a request's sandbox, and reuse its capacity
 * @sandbox: a sandbox that has a request
 */
void pool_release_sandbox(struct sandbox *sandbox);

/**
 * pool_sample_footprint() - have the monitor measure an app's memory footprint
 * @sandbox: a sandbox whose app has just accepted a connection
 *
 * Only the first few starts of each app are measured.
 */
void pool_sample_footprint(const struct sandbox *sandbox);

/**
 * pool_add_sandbox() - handle RG_MSG_SANDBOX or RG_MSG_LOCAL_SANDBOX
 * @message: the message, whose descriptors are taken over
 *
 * Return: 0 or -EPROTO.
 */
int pool_add_sandbox(struct rg_ipc_message *message);

/**
 * pool_handle_spawn_failure() - handle RG_MSG_SPAWN_FAILED
 * @in: the message's fields
 *
 * Aborts the newest queued request if no sandbox is left for it.
 *
 * Return: 0 or -EPROTO.
 */
int pool_handle_spawn_failure(struct rg_cbor_reader *in);

/**
 * pool_handle_exit() - handle RG_MSG_EXITED
 * @in: the message's fields
 *
 * Return: 0 or -EBADMSG.
 */
int pool_handle_exit(struct rg_cbor_reader *in);

#endif

/* SPDX-License-Identifier: Apache-2.0 */
/*
 * front's asynchronous calls to the keys process: unwrap, decline and sign.
 *
 * A reply is matched to its request by a tag, not by a pointer, so a request
 * can be freed while keys works on its call. keys holds state for each wrap
 * that it opened, until front sends exactly one RG_MSG_SIGN or RG_MSG_FORGET
 * for it. This module sends the latter for every request that ends without a
 * summary.
 */
#ifndef AGENT_FRONT_KEYS_CLIENT_H
#define AGENT_FRONT_KEYS_CLIENT_H

#include <sys/queue.h>

#include "lib/base/base.h"

#include "refusal.h"

struct request;

/* This module's part of a request. */
struct keys_call {
	struct rg_buf queued_wrap; /* until the wrap is sent to keys */
	uint64_t tag; /* of the call that awaits its reply, or 0 */
	TAILQ_ENTRY(request) entry; /* in unwrap_queue or pending_calls */
	bool summary_pending; /* keys expects RG_MSG_SIGN or RG_MSG_FORGET */
};

/**
 * keys_client_init() - open the IPC socket to keys, if keys is running
 */
void keys_client_init(void);

/**
 * keys_client_submit_hello() - have keys open or decline this node's wrap
 * @request: the request, whose key is set; CONNECTION_TYPE_NACK declines
 * @hello_frame: the hello, with one wrap for each candidate node
 *
 * On success, the event loop later calls request_handle_unwrapped(),
 * request_handle_declined() or request_refuse().
 *
 * Return: REFUSAL_NONE; or REFUSAL_MALFORMED, REFUSAL_UNKNOWN_KEY or
 * REFUSAL_KEYS_BUSY, with rg_get_error() set.
 */
enum refusal keys_client_submit_hello(struct request *request,
				      struct rg_span hello_frame);

/**
 * keys_client_sign() - have keys sign a request's summary
 * @request: a request whose wrap keys opened
 * @summary: the encoded summary
 *
 * The event loop later calls request_handle_signed() or request_refuse().
 */
void keys_client_sign(struct request *request, struct rg_span summary);

/**
 * keys_client_cancel() - cancel a request's call, and release its state in keys
 * @request: a request that is being freed, or whose wrap is still queued
 */
void keys_client_cancel(struct request *request);

/**
 * keys_client_set_commitments() - have keys issue a bundle with new commitments
 * @commitments: as in &rg_claims.secrets
 */
void keys_client_set_commitments(struct rg_span commitments);

#endif

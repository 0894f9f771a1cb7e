/* SPDX-License-Identifier: Apache-2.0 */
/*
 * Counts what the kernel denies each backend, for the RELs of the requests that
 * it serves. A backend chooses its destinations and could encode another user's
 * data in them, so a REL gets counts only.
 */
#ifndef AGENT_FRONT_DENIALS_H
#define AGENT_FRONT_DENIALS_H

#include "lib/base/cbor.h"

struct request;
struct rg_app;
struct sandbox;

enum denials_state {
	DENIALS_NONE, /* the REL needs no entry, or has it already */
	DENIALS_COUNTING,
	DENIALS_POLLING, /* waits for the counts of an ensemble's followers */
	DENIALS_COMPLETE, /* the entry can be appended */
};

/* This module's part of a sandbox. */
struct denials_tracker {
	enum denials_state state;
	uint64_t initial_count; /* the backend's total when the request began */
};

/**
 * denials_init() - on a worker, map the kernel's denial counters
 *
 * Call as root.
 *
 * Return: 0, or the error of rg_backend_denials_open().
 */
int denials_init(void);

/**
 * denials_set_backend_slot() - handle RG_MSG_BACKEND
 * @in: the message's fields
 *
 * Return: 0 or -EPROTO.
 */
int denials_set_backend_slot(struct rg_cbor_reader *in);

/**
 * denials_count_local() - count the denials of a backend on this node
 * @app: an app that has a backend
 *
 * Return: the count over all of the backend's restarts.
 */
uint64_t denials_count_local(const struct rg_app *app);

/**
 * denials_start_counting() - save the count before a backend gets a request
 * @sandbox: the request's sandbox; ignored unless its app has a backend
 */
void denials_start_counting(struct sandbox *sandbox);

/**
 * denials_append_entry() - append the backend's denial counts to the REL, once
 * @request: a request that the kernel has closed
 *
 * Return: false while a follower's count is awaited; @request is woken later.
 */
bool denials_append_entry(struct request *request);

#endif

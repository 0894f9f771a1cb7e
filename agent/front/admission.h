/* SPDX-License-Identifier: Apache-2.0 */
/*
 * Admission control. A hello waits here before its wrap is opened, so a refusal
 * is plain HTTP: the gateway can try another node, and get this node's NACK.
 */
#ifndef AGENT_FRONT_ADMISSION_H
#define AGENT_FRONT_ADMISSION_H

#include <sys/queue.h>

#include "lib/base/cbor.h"

struct request;

/* The monitor computes these from the node's memory and processors. */
struct admission_limits {
	unsigned int max_requests; /* starting or running */
	unsigned int max_starting;
	unsigned int max_unadmitted; /* connections; see eviction.h */
};

extern struct admission_limits admission_limits;

enum admission_state {
	ADMISSION_NONE, /* not counted */
	ADMISSION_QUEUED,
	ADMISSION_STARTING, /* admitted, and its app does not listen yet */
	ADMISSION_RUNNING,
};

/* Admission control's part of a request. */
struct admission_slot {
	enum admission_state state;
	/* These two are used in ADMISSION_QUEUED. */
	struct rg_buf hello_frame;
	TAILQ_ENTRY(request) queue_entry;
};

/**
 * admission_set_capacity() - handle RG_MSG_CAPACITY
 * @in: the message's fields
 *
 * Return: 0 or -EBADMSG.
 */
int admission_set_capacity(struct rg_cbor_reader *in);

/**
 * admission_submit() - pass a hello to keys, queue it, or refuse the request
 * @request: a new request
 * @hello_frame: its hello, which is copied if it has to wait
 */
void admission_submit(struct request *request, struct rg_span hello_frame);

/**
 * admission_handle_timeout() - refuse a request, unless keys has its wrap
 * @request: a request in REQUEST_ADMITTING or REQUEST_UNWRAPPING
 */
void admission_handle_timeout(struct request *request);

/**
 * admission_mark_started() - stop counting a request against max_starting
 * @request: a request whose app listens, or that no longer needs an app
 */
void admission_mark_started(struct request *request);

/**
 * admission_release() - stop counting a request against any limit
 * @request: a request in any state
 */
void admission_release(struct request *request);

/**
 * admission_get_queue_length() - count the requests that wait for admission
 *
 * Return: the count.
 */
unsigned int admission_get_queue_length(void);

#endif

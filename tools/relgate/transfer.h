/* SPDX-License-Identifier: Apache-2.0 */
/* One attested request through a gateway, for "request" and "serve". */
#ifndef RELGATE_TRANSFER_H
#define RELGATE_TRANSFER_H

#include "device.h"

struct transfer {
	const struct device *device;
	const char *service;
	const struct rg_head *head;
	/* Gets the request's next body part, or its end. It may block. */
	int (*read_request)(void *user_data, struct rg_message_part *part);
	/*
	 * Receives the response's parts. Anything that a client could read as
	 * the end is passed only if the transfer succeeds. After an error it is
	 * not called again.
	 */
	int (*write_response)(void *user_data,
			      const struct rg_message_part *part);
	/* Optional; polled about once a second. If true, it sets the error. */
	bool (*is_client_disconnected)(void *user_data);
	/* Optional; called with @report finished, before the response's end. */
	int (*on_report)(void *user_data);
	void *user_data;
	bool buffer_documents; /* as in struct holdback_options */

	/* Results. The caller frees @report; NULL if nothing was sent. */
	struct rg_report *report;
	/* The output so far is SSE, to which an error event can be appended. */
	bool is_between_events;
	/* The request provably did not run, and the cause may be temporary. */
	bool is_retryable;
	/* @report is incomplete only because this device disconnected. */
	bool is_cancelled;
};

/**
 * transfer_run() - select candidates, send one request, and build its report
 * @transfer: supplies the request and the callbacks, and receives the results
 *
 * It blocks, never retries, and sends nothing to a gateway that history_check()
 * refuses.
 *
 * Return: 0 if the response and its report are both complete, or a negative
 * errno.
 */
int transfer_run(struct transfer *transfer);

#endif

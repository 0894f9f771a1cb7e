/* SPDX-License-Identifier: Apache-2.0 */
/* A device's request, without I/O: an exchange and its report. */
#ifndef RELGATE_CLIENT_DEVICE_REQUEST_H
#define RELGATE_CLIENT_DEVICE_REQUEST_H

#include "candidates.h"
#include "lib/protocol/exchange.h"
#include "lib/report/report.h"

struct rg_device_request_options {
	struct rg_verifier *verifier; /* must outlive the report */
	const struct rg_candidates *candidates; /* must outlive the exchange */
	const char *service;
	const struct rg_head *head;
	unsigned int bypass_directions; /* RG_BYPASS_* flags */
};

/*
 * The caller writes to, drains and feeds @exchange directly, but reads events
 * only through rg_device_request_read(). It finishes @report when the transport
 * ends, and frees both.
 */
struct rg_device_request {
	struct rg_exchange *exchange;
	struct rg_report *report;
};

/**
 * rg_device_request_init() - create the exchange and the empty report
 * @request: receives both
 * @options: not retained
 *
 * Each wrap commits to the digest of the candidates' client metadata.
 */
void rg_device_request_init(struct rg_device_request *request,
			    const struct rg_device_request_options *options);

/**
 * rg_device_request_read() - get the next event, after adding it to the report
 * @request: the request
 * @event: as for rg_exchange_read()
 *
 * Return: 0, or an error of rg_exchange_read(), rg_report_add_entry() or
 * rg_report_add_nack(). Stop reading after an error.
 */
int rg_device_request_read(struct rg_device_request *request,
			   struct rg_exchange_event *event);

/**
 * rg_device_request_read_refusal() - process a response whose status is not 200
 * @request: has been fed nothing; its report gets each valid NACK
 * @status: the HTTP status
 * @body: untrusted: a line of text, then a line of base64 for each NACK
 *
 * Return: -ECONNREFUSED with the refusal's text, or -EBADMSG if a NACK is
 * invalid.
 */
int rg_device_request_read_refusal(struct rg_device_request *request,
				   long status, const char *body);

#endif

/* SPDX-License-Identifier: Apache-2.0 */
/* What a finished report tells a device about the result of its request. */
#ifndef RELGATE_CLIENT_RESULT_H
#define RELGATE_CLIENT_RESULT_H

#include "lib/report/report.h"

/* The outcome for each candidate. The names point into the report. */
struct rg_candidate_outcomes {
	/* Signed a NACK, or accepted and finalized the exchange. */
	const char *accounted_nodes[RG_MAX_CANDIDATES];
	size_t accounted_count;
	/* Neither accepted nor signed a NACK. */
	size_t missing_count;
	const char *missing_node; /* one of those */
	/* Accepted but did not finalize the exchange; or NULL. */
	const char *unfinished_node;
	bool is_declined; /* as rg_result_is_declined() */
};

/**
 * rg_result_is_declined() - test whether the request provably did not run
 * @report: a finished or loaded report
 *
 * Return: true if there are candidates, and each of them signed a NACK.
 */
bool rg_result_is_declined(const struct rg_report *report);

/**
 * rg_result_check_complete() - turn an incomplete report into an error
 * @report: a finished report
 *
 * Return: 0, -ECONNREFUSED if the request was declined, or -EBADMSG. The
 * message ends with the report's first problem.
 */
int rg_result_check_complete(const struct rg_report *report);

/**
 * rg_result_get_bypass() - get the directions that did bypass the proxy
 * @report: a finished report
 *
 * Return: RG_BYPASS_* flags.
 */
unsigned int rg_result_get_bypass(const struct rg_report *report);

/**
 * rg_result_get_outcomes() - classify the candidates
 * @report: a report from rg_device_request_init(), finished
 * @is_finalized: whether the request's exchange was finalized
 * @outcomes: receives the result
 */
void rg_result_get_outcomes(const struct rg_report *report, bool is_finalized,
			    struct rg_candidate_outcomes *outcomes);

#endif

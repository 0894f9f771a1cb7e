/* SPDX-License-Identifier: Apache-2.0 */
/* For each gateway, how often a candidate was not accounted for. */
#ifndef RELGATE_HISTORY_H
#define RELGATE_HISTORY_H

#include "lib/client/result.h"

/**
 * history_get_time_ms() - read the real-time clock
 *
 * Return: Unix time in milliseconds.
 */
int64_t history_get_time_ms(void);

/**
 * history_check() - check that requests may still go through a gateway
 * @gateway: its URL
 *
 * Return: 0; -EPERM, with the counts and the time at which sending resumes; or
 * an error if the history cannot be loaded.
 */
int history_check(const char *gateway);

/**
 * history_record() - add a request that was sent, under the directory's lock
 * @gateway: its URL
 * @start_ms: from history_get_time_ms(), when the request started
 * @outcomes: the outcomes of the request's candidates
 *
 * Return: 0, or an error if the history cannot be locked, loaded or saved.
 */
int history_record(const char *gateway, int64_t start_ms,
		   const struct rg_candidate_outcomes *outcomes);

/**
 * history_describe() - Get a gateway's counts.
 * @gateway: Its URL.
 * @description: Set to a new object, as "relgate gateway status --json" prints.
 *
 * Return: 0 or a negative errno.
 */
int history_describe(const char *gateway, json_t **description);

/**
 * history_reset() - Delete a gateway's history, even one that cannot be parsed.
 * @gateway: Its URL.
 *
 * Return: 0 or a negative errno.
 */
int history_reset(const char *gateway);

#endif

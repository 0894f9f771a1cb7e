/* SPDX-License-Identifier: Apache-2.0 */
/* Expiry times: POSIX seconds, written as RFC 3339 text in UTC. */
#ifndef RELGATE_TLOG_TIMESTAMP_H
#define RELGATE_TLOG_TIMESTAMP_H

#include "lib/base/base.h"

/* The end of the year 9999: no time in any format is later. */
#define RG_TIME_MAX 253402300799ULL
#define RG_TIME_TEXT_SIZE 21
/* rg_time_format() into a buffer that lasts until the enclosing block ends. */
#define RG_TIME_TEXT(seconds) \
	rg_time_format((char[RG_TIME_TEXT_SIZE]){ 0 }, seconds)

/**
 * rg_time_format() - format a time, such as 2030-01-31T12:00:00Z
 * @out: receives the text
 * @seconds: a POSIX time, which is clamped to RG_TIME_MAX
 *
 * Return: @out.
 */
char *rg_time_format(char out[RG_TIME_TEXT_SIZE], uint64_t seconds);

/**
 * rg_time_parse() - parse a time
 * @text: as from rg_time_format(), or a date alone for 00:00:00 on that day
 * @seconds: receives the POSIX time
 *
 * Return: 0 or -EINVAL.
 */
int rg_time_parse(const char *text, uint64_t *seconds);

#endif

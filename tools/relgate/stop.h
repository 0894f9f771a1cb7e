/* SPDX-License-Identifier: Apache-2.0 */
/* Stops a transfer on a signal or at its timeout, even in a blocked call. */
#ifndef RELGATE_STOP_H
#define RELGATE_STOP_H

#include "lib/base/base.h"

/**
 * stop_install_handlers() - catch SIGINT, SIGTERM, SIGHUP and SIGALRM
 *
 * Each then ends the current transfer or fetch, so that the report is still
 * saved. Of the first three, one that is ignored stays ignored.
 */
void stop_install_handlers(void);

/**
 * stop_is_interrupted() - test for SIGINT, SIGTERM or SIGHUP
 *
 * Return: true if one has arrived since stop_install_handlers().
 */
bool stop_is_interrupted(void);

/**
 * stop_set_timeout() - start or cancel the timer of --max-time
 * @ms: from now; 0 cancels the timer, and clears its expiry
 */
void stop_set_timeout(unsigned int ms);

/**
 * stop_check() - test whether the transfer must end
 *
 * Return: 0, -EINTR after a signal, or -ETIMEDOUT after the timeout.
 */
int stop_check(void);

/**
 * write_until_stopped() - like rg_write_all(), but never blocks past a stop
 * @fd: a blocking descriptor
 * @bytes: the data
 *
 * Return: 0, an error of write(), or an error of stop_check().
 */
int write_until_stopped(int fd, struct rg_span bytes);

#endif

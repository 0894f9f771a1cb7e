/* SPDX-License-Identifier: Apache-2.0 */
/* The node's Prometheus metrics. */
#ifndef AGENT_FRONT_METRICS_H
#define AGENT_FRONT_METRICS_H

#include "lib/base/cbor.h"

/**
 * metrics_init() - allocate the counters, and open the file of seal failures
 *
 * Call as root. Exits the process on failure.
 */
void metrics_init(void);

/**
 * metrics_set_restarts() - handle RG_MSG_RESTARTS
 * @in: the message's fields
 *
 * Return: 0 or -EBADMSG.
 */
int metrics_set_restarts(struct rg_cbor_reader *in);

/**
 * metrics_write() - format every metric in the Prometheus text format
 * @out: the buffer to append to
 */
void metrics_write(struct rg_buf *out);

#endif

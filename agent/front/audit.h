/* SPDX-License-Identifier: Apache-2.0 */
/* The last result of relgate-audit, which the monitor runs. */
#ifndef AGENT_FRONT_AUDIT_H
#define AGENT_FRONT_AUDIT_H

#include <jansson.h>
#include <time.h>

#include "lib/node/ipc.h"

/**
 * audit_read_output() - handle RG_MSG_AUDIT
 * @message: the message, whose descriptor is taken over and read until EOF
 *
 * Output that is not valid JSON leaves the previous result unchanged.
 *
 * Return: 0 or -EPROTO.
 */
int audit_read_output(struct rg_ipc_message *message);

/**
 * audit_get_checks() - get the "checks" array of the last result
 * @timestamp: receives the POSIX time of that result, or 0
 *
 * Return: a borrowed reference, or NULL if there is no result.
 */
const json_t *audit_get_checks(time_t *timestamp);

#endif

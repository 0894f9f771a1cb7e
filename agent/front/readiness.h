/* SPDX-License-Identifier: Apache-2.0 */
/* Which of this node's backends listen on $PORT, according to the monitor. */
#ifndef AGENT_FRONT_READINESS_H
#define AGENT_FRONT_READINESS_H

#include "lib/base/cbor.h"

#include "refusal.h"

/**
 * readiness_update() - handle RG_MSG_BACKEND_READINESS
 * @in: the message's fields
 *
 * Return: 0 or -EPROTO.
 */
int readiness_update(struct rg_cbor_reader *in);

/**
 * readiness_get_refusal() - check that every backend listens on $PORT
 *
 * Return: REFUSAL_NONE, or REFUSAL_NOT_LISTENING with the app's name in
 * rg_get_error().
 */
enum refusal readiness_get_refusal(void);

#endif

/* SPDX-License-Identifier: Apache-2.0 */
/*
 * Handles front's calls: open a wrap, decline a wrap, and sign a summary.
 *
 * Each wrap has one outcome. Opening or declining it adds its commitment to the
 * request key's replay cache, which is freed only together with the key. So a
 * signed NACK proves that this node never opens that wrap.
 *
 * Each opened wrap gets at most one signed summary, which must name the bundle
 * of the key that opened it and this node's policy. So even a compromised front
 * cannot get two RELs signed for one request, or decline a request that it
 * read.
 */
#ifndef AGENT_KEYS_UNWRAP_H
#define AGENT_KEYS_UNWRAP_H

#include "request_key.h"

/**
 * unwrap_handle_message() - handle a message from front
 * @message: the message
 *
 * A call that fails is answered with RG_MSG_KEYS_REFUSED, and is not an error.
 *
 * Return: 0, -EPROTO for an unexpected type, or -EBADMSG.
 */
int unwrap_handle_message(struct rg_ipc_message *message);

/**
 * unwrap_free_replay_cache() - free a key's replay cache
 * @key: a key that is being freed
 */
void unwrap_free_replay_cache(struct request_key *key);

#endif

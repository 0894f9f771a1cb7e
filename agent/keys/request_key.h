/* SPDX-License-Identifier: Apache-2.0 */
/*
 * Request keys and their bundles. A new pair is issued when the proofs or the
 * secrets' commitments change, and at a fixed interval. Older keys stay usable
 * until they expire.
 */
#ifndef AGENT_KEYS_REQUEST_KEY_H
#define AGENT_KEYS_REQUEST_KEY_H

#include <sys/queue.h>

#include "keys.h"

/* A request key, from its bundle's publication until it expires. */
struct request_key {
	struct rg_tpm_key tpm_key;
	uint8_t id[RG_DIGEST_SIZE];
	uint8_t bundle_digest[RG_DIGEST_SIZE];
	/* A tsearch() tree of the commitments of opened and declined wraps. */
	void *replay_cache;
	size_t replay_cache_count;
	struct event *expiry_timer;
	LIST_ENTRY(request_key) entry;
};

/**
 * request_key_init() - read the boot log, request proofs, and schedule a key
 * @scout_ipc: the IPC socket to scout
 *
 * Call as root, after the TPM is open.
 *
 * Return: 0, or a negative errno if the boot log cannot be read or replayed, or
 * if a timer cannot be created.
 */
int request_key_init(struct rg_ipc *scout_ipc);

/**
 * request_key_set_proofs() - handle scout's RG_MSG_PROOFS, and schedule a key
 * @message: a message from scout
 *
 * Return: 0, -EPROTO for another message type, or -EBADMSG.
 */
int request_key_set_proofs(struct rg_ipc_message *message);

/**
 * request_key_set_commitments() - handle RG_MSG_SECRET_COMMITMENTS
 * @in: the message's fields
 *
 * Schedules a key. Its bundle, and each later one, has these commitments.
 *
 * Return: 0 or -EBADMSG.
 */
int request_key_set_commitments(struct rg_cbor_reader *in);

/**
 * request_key_schedule_renewal() - issue a new key and bundle within a second
 */
void request_key_schedule_renewal(void);

/**
 * request_key_free_oldest() - free the oldest key early, with its replay cache
 *
 * At least one key must exist.
 */
void request_key_free_oldest(void);

/**
 * request_key_find() - look up a request key
 * @id: the key ID from a wrap
 *
 * Return: the key, or NULL if it is unknown or has expired.
 */
struct request_key *request_key_find(const uint8_t id[RG_DIGEST_SIZE]);

#endif

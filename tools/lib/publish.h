/* SPDX-License-Identifier: Apache-2.0 */
/* Writes a transparency log: a directory of static files in the C2SP layout. */
#ifndef RELGATE_TOOLS_PUBLISH_H
#define RELGATE_TOOLS_PUBLISH_H

#include "lib/tlog/entry.h"
#include "lib/tlog/merkle.h"

#define RG_LOG_WITNESSES_MAX 32

/* A checkpoint is published only after @quorum of the witnesses cosign it. */
struct rg_log_witnesses {
	const char *items[RG_LOG_WITNESSES_MAX]; /* "VKEY URL" */
	size_t count; /* 0 retains the log's current witnesses */
	uint64_t quorum;
};

/**
 * rg_log_create() - create an empty log, or reconfigure an existing one
 * @directory: the log's directory
 * @key_path: the signing key, outside @directory; created only for a new log
 * @origin: the log's name
 * @witnesses: replaces the log's witness list; NULL leaves it unchanged
 * @vkey: the buffer to append the log's verifier key to
 *
 * Return: 0; -EINVAL for an invalid argument; -EEXIST if the key has another
 * name or the log has lost its checkpoint; -ENOENT if an existing log's key is
 * missing; or another negative errno.
 */
int rg_log_create(const char *directory, const char *key_path,
		  const char *origin, const struct rg_log_witnesses *witnesses,
		  struct rg_buf *vkey);

/**
 * rg_log_publish() - append entries atomically and sign a new checkpoint
 * @directory: the log's directory
 * @key_path: the log's signing key
 * @entries: become the last entries of @revision
 * @count: may be 0, which only renews the cosignatures
 * @revision: receives the new revision
 *
 * Waits for other publishers, and also publishes the journaled entries of any
 * that failed or crashed. After a failure, @entries may be in the journal.
 *
 * Return: 0, -EINVAL if a size limit is exceeded, -EAGAIN without a quorum of
 * witnesses, or another negative errno.
 */
int rg_log_publish(const char *directory, const char *key_path,
		   const struct rg_tlog_entry *entries, size_t count,
		   struct rg_revision *revision);

/**
 * rg_log_rebuild_index() - rebuild the index if a node is missing or malformed
 * @directory: the log's directory
 * @key_path: the log's signing key, which authenticates the checkpoint
 *
 * Return: 0 or a negative errno.
 */
int rg_log_rebuild_index(const char *directory, const char *key_path);

#endif

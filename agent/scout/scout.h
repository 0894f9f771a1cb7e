/* SPDX-License-Identifier: Apache-2.0 */
/*
 * scout: fetches log proofs for keys, and workers' bundles and log tiles for
 * dispatch. scout is not trusted: dispatch verifies what it receives, and every
 * reader of a bundle verifies the proofs that keys put in it.
 */
#ifndef AGENT_SCOUT_SCOUT_H
#define AGENT_SCOUT_SCOUT_H

#include "lib/attest/verifier.h"
#include "lib/node/ipc.h"
#include "lib/policy/policy.h"
#include "lib/tlog/tiles.h"

/**
 * http_get_init() - create the event loop that http_get() uses
 */
void http_get_init(void);

/**
 * http_get() - fetch a URL, blocking until the response is complete
 * @url: an http or https URL whose host is an IP address
 * @max_size: the limit on the body, after decompression
 * @timeout_ms: the limit on the whole transfer
 * @out: the body of a 200 response is appended to it
 *
 * Redirects are not followed.
 *
 * Return: 0; -ENOENT for status 404; -EFBIG; -ETIMEDOUT; -EIO for any other
 * status or a failed connection; or the error of the URL or HTTP parser.
 */
int http_get(const char *url, size_t max_size, unsigned int timeout_ms,
	     struct rg_buf *out);

/* The transparency log, at the latest checkpoint that was accepted. */
struct follower {
	struct rg_tiles tiles;
	struct rg_buf checkpoint_bytes; /* empty before the first checkpoint */
	struct rg_checkpoint checkpoint; /* points into @checkpoint_bytes */
};

/**
 * follower_init() - initialize a follower that has no checkpoint yet
 * @log: the follower
 * @url: the log's base URL, which ends in a slash
 */
void follower_init(struct follower *log, const char *url);

/**
 * follower_refresh() - fetch the log's checkpoint, and adopt it if valid
 * @log: keeps its previous checkpoint on failure
 * @verifier: checks the signatures; if NULL, neither they nor consistency with
 *   the previous checkpoint are checked
 *
 * Return: 0, or a negative errno from fetching, parsing or verification.
 */
int follower_refresh(struct follower *log, struct rg_verifier *verifier);

/**
 * follower_prove() - build an entry's inclusion proof at the current checkpoint
 * @log: the follower
 * @kind: the entry's kind
 * @digest: the entry's key in the log's index
 * @out: the tlog-proof is appended to it, or nothing if the entry is absent
 *
 * Return: 0, also for an absent entry, or a negative errno from fetching or
 * verifying the index and tiles.
 */
int follower_prove(struct follower *log, enum rg_tlog_entry_kind kind,
		   const uint8_t digest[RG_DIGEST_SIZE], struct rg_buf *out);

/**
 * worker_list_init() - map the table of log branches that dispatch needs
 * @path: the table's file, which an earlier scout may have written
 *
 * Return: 0, or the negative errno of open(), ftruncate() or mmap().
 */
int worker_list_init(const char *path);

/**
 * worker_list_refresh() - poll the sources, and update dispatch on any change
 * @log: supplies the tiles
 * @policy: lists the sources: the ensemble's members, or else the gateways
 * @dispatch: receives the workers and tiles, unless it has a backlog
 *
 * A source that fails keeps its previous list, and the others are still polled.
 *
 * Return: 0, or the negative errno of the last step that failed.
 */
int worker_list_refresh(struct follower *log, const struct rg_policy *policy,
			struct rg_ipc *dispatch);

/**
 * worker_list_mark_stale() - make the next refresh send the list in any case
 */
void worker_list_mark_stale(void);

#endif

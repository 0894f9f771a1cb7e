/* SPDX-License-Identifier: Apache-2.0 */
/*
 * The largest checkpoint of a transparency log that a device or a log monitor
 * has accepted. It is stored on disk, so that a later fork is detected.
 */
#ifndef RELGATE_CLIENT_CHECKPOINT_STORE_H
#define RELGATE_CLIENT_CHECKPOINT_STORE_H

#include "lib/attest/verifier.h"
#include "lib/tlog/tiles.h"

#define RG_CHECKPOINT_STORE_EARLIER_MAX 64

struct rg_checkpoint_store {
	struct rg_verifier *verifier;
	const struct rg_tiles *tile_source;
	int lock_fd; /* negative after rg_checkpoint_store_unlock() */
	char *path;
	struct rg_buf checkpoint; /* the largest accepted; empty at first */
	struct rg_revision revision; /* of @checkpoint */
	struct rg_revision loaded_revision; /* @revision when @path was read */
	/* Proven prefixes of @revision, which need no second proof. */
	struct rg_revision earlier[RG_CHECKPOINT_STORE_EARLIER_MAX];
	size_t earlier_count;
	bool is_modified;
	/* Why the log was unreachable. Later proofs fail without waiting. */
	char *fetch_error;
};

#define rg_auto_checkpoint_store RG_CLEANUP(rg_checkpoint_store_close)

/**
 * rg_checkpoint_store_open() - lock a directory and load one log's checkpoint
 * @store: initialized even on failure; call rg_checkpoint_store_close()
 * @directory: created if it is missing
 * @verifier: names the log and its witnesses; must outlive @store
 * @tile_source: supplies the location, reader and fetch options for the log's
 *	tiles; must outlive @store. Its size and cache are not used.
 *
 * Return: 0, also if nothing is stored yet; -EPROTONOSUPPORT for a file of
 * another version; -EBADMSG for a damaged file; or a file system error.
 */
int rg_checkpoint_store_open(struct rg_checkpoint_store *store,
			     const char *directory,
			     struct rg_verifier *verifier,
			     const struct rg_tiles *tile_source);

/**
 * rg_checkpoint_store_unlock() - let other processes use the directory
 * @store: an open store
 *
 * rg_checkpoint_store_save() then checks @store for consistency with whatever
 * those processes have saved.
 */
void rg_checkpoint_store_unlock(struct rg_checkpoint_store *store);

/**
 * rg_checkpoint_store_verify_cosignatures() - verify a checkpoint's signatures
 * @store: an open store
 * @checkpoint: must have the log's signature and a quorum of cosignatures
 * @now: Unix time, at which the cosignatures must not be stale
 *
 * A checkpoint that has the log's signature but no such quorum is saved as
 * evidence, and rg_get_error() then names the evidence's directory.
 *
 * Return: 0, -EACCES if @checkpoint is evidence, or the verification's error.
 */
int rg_checkpoint_store_verify_cosignatures(
	const struct rg_checkpoint_store *store,
	const struct rg_checkpoint *checkpoint, uint64_t now);

/**
 * rg_checkpoint_store_accept() - prove a checkpoint consistent with the store
 * @store: an open store, which advances to @checkpoint if that is larger
 * @checkpoint: a checkpoint whose signatures the caller has verified
 *
 * Return: 0; -EACCES for a proven fork, after saving both checkpoints as
 * evidence; or -EIO for missing or wrong tiles, which prove nothing.
 */
int rg_checkpoint_store_accept(struct rg_checkpoint_store *store,
			       const struct rg_checkpoint *checkpoint);

/**
 * rg_checkpoint_store_accept_bundle() - accept each checkpoint of a bundle
 * @store: an open store
 * @bundle: a bundle that was verified and met the caller's requirements
 *
 * Return: as rg_checkpoint_store_accept().
 */
int rg_checkpoint_store_accept_bundle(struct rg_checkpoint_store *store,
				      struct rg_span bundle);

/**
 * rg_checkpoint_store_record_refused() - save evidence from a refused bundle
 * @store: an open store
 * @bundle: untrusted, and possibly malformed
 * @now: Unix time
 *
 * Runs rg_checkpoint_store_verify_cosignatures() on each checkpoint of
 * @bundle. The text of rg_get_error() is preserved.
 */
void rg_checkpoint_store_record_refused(const struct rg_checkpoint_store *store,
					struct rg_span bundle, uint64_t now);

/**
 * rg_checkpoint_store_save() - write the store to disk, if it was modified
 * @store: an open store
 *
 * Return: 0 or a file system error. After rg_checkpoint_store_unlock(), also
 * the errors of rg_checkpoint_store_open() and rg_checkpoint_store_accept().
 */
int rg_checkpoint_store_save(struct rg_checkpoint_store *store);

/**
 * rg_checkpoint_store_close() - unlock and free a store, without saving it
 * @store: an open, closed or zeroed store
 */
void rg_checkpoint_store_close(struct rg_checkpoint_store *store);

#endif

// SPDX-License-Identifier: Apache-2.0
/*
 * Stores the last accepted checkpoint of a log, and evidence of any checkpoint
 * that contradicts it.
 */
#include <inttypes.h>
#include <libgen.h>
#include <stdlib.h>
#include <string.h>

#include "lib/attest/claims.h"
#include "lib/base/cbor.h"
#include "lib/base/text.h"
#include "lib/fs/file.h"
#include "lib/tlog/tiles.h"
#include "checkpoint_store.h"

#define STORE_VERSION 1
#define STORE_SIZE_MAX ((size_t)2 * RG_NOTE_MAX)
#define NAME_DIGITS 16

static int decode_file(struct rg_checkpoint_store *store, struct rg_span bytes)
{
	struct rg_cbor_reader in = RG_CBOR_READER(bytes);
	struct rg_checkpoint checkpoint = { 0 };
	int err;

	rg_cbor_get_versioned(&in, STORE_VERSION, 3);
	rg_buf_append(&store->checkpoint, rg_cbor_get_bytes(&in));
	store->earlier_count =
		rg_cbor_get_array(&in, RG_CHECKPOINT_STORE_EARLIER_MAX);
	for (size_t i = 0; i < store->earlier_count; i++) {
		rg_cbor_get_tuple(&in, 2);
		store->earlier[i].size = rg_cbor_get_uint(&in, UINT64_MAX);
		rg_cbor_get_fixed(&in, store->earlier[i].root, RG_DIGEST_SIZE);
	}
	err = rg_cbor_get_end(&in);
	if (!err)
		err = rg_checkpoint_parse(&checkpoint,
					  rg_buf_to_span(&store->checkpoint));
	store->revision = checkpoint.revision;
	store->loaded_revision = checkpoint.revision;
	return err;
}

int rg_checkpoint_store_open(struct rg_checkpoint_store *store,
			     const char *directory,
			     struct rg_verifier *verifier,
			     const struct rg_tiles *tile_source)
{
	rg_autobuf struct rg_buf file = { 0 };
	uint8_t name[RG_DIGEST_SIZE];
	int err = rg_create_directory(directory, 0700);

	rg_sha256(name,
		  rg_span_from_str(rg_verifier_get_trust(verifier)->log.key));
	*store = (struct rg_checkpoint_store){
		.verifier = verifier,
		.tile_source = tile_source,
		.lock_fd = err ?: rg_lock_directory(directory),
		.path = rg_asprintf("%s/%.*s", directory, NAME_DIGITS,
				    RG_HEX(name)),
	};
	if (store->lock_fd < 0)
		return store->lock_fd;
	err = rg_file_read(store->path, STORE_SIZE_MAX, &file);
	if (err)
		return err == -ENOENT ? 0 : err;
	err = decode_file(store, rg_buf_to_span(&file));
	if (err == -EPROTONOSUPPORT)
		return rg_prefix_error(err, "%s", store->path);
	if (err)
		return rg_prefix_error(
			err,
			"%s is damaged; remove it to forget the log's history",
			store->path);
	return 0;
}

void rg_checkpoint_store_unlock(struct rg_checkpoint_store *store)
{
	rg_closep(&store->lock_fd);
}

static int write_file(const struct rg_checkpoint_store *store)
{
	rg_autobuf struct rg_buf file = { 0 };

	rg_cbor_put_array(&file, 3);
	rg_cbor_put_uint(&file, STORE_VERSION);
	rg_cbor_put_bytes(&file, rg_buf_to_span(&store->checkpoint));
	rg_cbor_put_array(&file, store->earlier_count);
	for (size_t i = 0; i < store->earlier_count; i++) {
		rg_cbor_put_array(&file, 2);
		rg_cbor_put_uint(&file, store->earlier[i].size);
		rg_cbor_put_bytes(&file, RG_SPAN_OF(store->earlier[i].root));
	}
	return rg_file_replace(store->path, rg_buf_to_span(&file), 0600);
}

/*
 * Another process may have saved since @store was loaded. Every revision that
 * @store accepted is a prefix of its checkpoint, so only that checkpoint needs
 * a consistency proof against the file.
 */
static int merge_and_write_file(const struct rg_checkpoint_store *store)
{
	rg_autofree char *path = rg_strdup(store->path);
	rg_auto_checkpoint_store struct rg_checkpoint_store latest = { 0 };
	struct rg_checkpoint checkpoint;
	int err = rg_checkpoint_store_open(&latest, dirname(path),
					   store->verifier, store->tile_source);

	if (err ||
	    rg_revision_equal(&latest.loaded_revision, &store->loaded_revision))
		return err ?: write_file(store);
	err = rg_checkpoint_parse(&checkpoint,
				  rg_buf_to_span(&store->checkpoint));
	if (!err)
		err = rg_checkpoint_store_accept(&latest, &checkpoint);
	if (err)
		return rg_prefix_error(err, "consistency");
	return latest.is_modified ? write_file(&latest) : 0;
}

int rg_checkpoint_store_save(struct rg_checkpoint_store *store)
{
	int err;

	if (!store->is_modified)
		return 0;
	err = store->lock_fd < 0 ? merge_and_write_file(store) :
				   write_file(store);
	if (!err)
		store->is_modified = false;
	return err;
}

void rg_checkpoint_store_close(struct rg_checkpoint_store *store)
{
	if (!store->path)
		return;
	rg_closep(&store->lock_fd);
	rg_buf_free(&store->checkpoint);
	free(store->fetch_error);
	free(store->path);
	store->path = NULL;
}

static int write_evidence_file(const char *directory, const char *name,
			       struct rg_span bytes)
{
	rg_autofree char *path = rg_asprintf("%s/%s", directory, name);

	return bytes.len ? rg_file_replace(path, bytes, 0644) : 0;
}

/*
 * Saves the accepted checkpoint, @checkpoint and rg_get_error(). Returns
 * -EACCES, with the evidence's directory appended to that error.
 */
static int save_evidence(const struct rg_checkpoint_store *store,
			 const struct rg_checkpoint *checkpoint)
{
	/*
	 * The directory is named after the signed text, which only the log can
	 * vary, so nobody else can fill the disk.
	 */
	const struct rg_span pair[] = { RG_SPAN_OF(store->revision.root),
					checkpoint->note.text };
	rg_autofree char *reason = rg_strdup(rg_get_error());
	rg_autofree char *line = rg_asprintf("%s\n", reason);
	rg_autofree char *directory = NULL;
	uint8_t name[RG_DIGEST_SIZE];

	rg_sha256_parts(name, pair, ARRAY_SIZE(pair));
	directory = rg_asprintf("%s.evidence/%.*s", store->path, NAME_DIGITS,
				RG_HEX(name));
	if (rg_create_directory(directory, 0700) ||
	    write_evidence_file(directory, "accepted.checkpoint",
				rg_buf_to_span(&store->checkpoint)) ||
	    write_evidence_file(directory, "refused.checkpoint",
				checkpoint->signed_note) ||
	    write_evidence_file(directory, "reason", rg_span_from_str(line)))
		return rg_prefix_error(
			-EACCES, "%s; the evidence cannot be saved", reason);
	return rg_set_error(-EACCES, "%s; the evidence is in %s", reason,
			    directory);
}

int rg_checkpoint_store_verify_cosignatures(
	const struct rg_checkpoint_store *store,
	const struct rg_checkpoint *checkpoint, uint64_t now)
{
	const struct rg_log_anchors log_key_only = {
		.key = rg_verifier_get_trust(store->verifier)->log.key,
	};
	uint64_t stale_time;
	int err = rg_verifier_check_checkpoint(store->verifier, checkpoint,
					       &stale_time);

	if (!err)
		err = rg_checkpoint_check_expiry(stale_time, now);
	if (!err ||
	    rg_checkpoint_verify(checkpoint, &log_key_only, &stale_time))
		return err;
	return save_evidence(store, checkpoint);
}

/*
 * Tiles are not signed: a gateway or a cache can withhold or change them. So
 * the result is -EACCES only if tiles that hash to @newer's root contradict
 * @older.
 */
static int prove_consistency(struct rg_checkpoint_store *store,
			     const struct rg_revision *older,
			     const struct rg_revision *newer)
{
	const struct rg_tiles *source = store->tile_source;
	struct rg_revision actual = { .size = older->size };
	rg_autotiles struct rg_tiles tiles = { 0 };
	struct rg_merkle_path path;
	int err;

	if (store->fetch_error)
		return rg_set_error(-EIO, "%s", store->fetch_error);
	rg_tiles_init_reader(&tiles, source->location, source->read);
	tiles.fetch_options = source->fetch_options;
	tiles.size = newer->size;
	err = rg_consistency_build(&tiles.tree, older->size, newer->size,
				   &path);
	if (!err)
		err = rg_tree_compute_root(&tiles.tree, actual.size,
					   actual.root);
	if (!err && rg_consistency_verify(&actual, newer, &path))
		err = rg_set_error(
			-EBADMSG,
			"the tiles at %s do not hash to the signed root at size %" PRIu64,
			source->location, newer->size);
	if (err) {
		rg_prefix_error(
			err,
			"cannot check that the log only grew from size %" PRIu64
			" to %" PRIu64,
			older->size, newer->size);
		/*
		 * Cache only a failure to reach the log. After a missing or
		 * wrong tile, another checkpoint's tiles may still be correct.
		 */
		if (err != -ENOENT && err != -EBADMSG)
			store->fetch_error = rg_strdup(rg_get_error());
		return -EIO;
	}
	if (!rg_revision_equal(&actual, older))
		return rg_set_error(
			-EACCES,
			"split view: the log at size %" PRIu64
			" does not start with the log at size %" PRIu64,
			newer->size, older->size);
	return 0;
}

/* Returns the accepted revision of @size entries, or NULL. */
static const struct rg_revision *
find_known_revision(const struct rg_checkpoint_store *store, uint64_t size)
{
	for (size_t i = 0; i < store->earlier_count; i++)
		if (store->earlier[i].size == size)
			return &store->earlier[i];
	return store->checkpoint.len && store->revision.size == size ?
		       &store->revision :
		       NULL;
}

/* Inserts @revision first. A full array loses its oldest element. */
static void add_earlier_revision(struct rg_checkpoint_store *store,
				 const struct rg_revision *revision)
{
	if (store->earlier_count < RG_CHECKPOINT_STORE_EARLIER_MAX)
		store->earlier_count++;
	memmove(store->earlier + 1, store->earlier,
		(store->earlier_count - 1) * sizeof(*revision));
	store->earlier[0] = *revision;
}

int rg_checkpoint_store_accept(struct rg_checkpoint_store *store,
			       const struct rg_checkpoint *checkpoint)
{
	const struct rg_revision *revision = &checkpoint->revision;
	const struct rg_revision *known =
		find_known_revision(store, revision->size);
	const bool is_newer = revision->size >= store->revision.size;
	const struct rg_revision *older = is_newer ? &store->revision :
						     revision;
	int err = 0;

	if (known && rg_revision_equal(known, revision))
		return 0;
	if (known)
		err = rg_set_error(
			-EACCES,
			"split view: the log has two roots at size %" PRIu64,
			revision->size);
	else if (older->size)
		err = prove_consistency(store, older,
					is_newer ? revision : &store->revision);
	if (err)
		return err == -EACCES ? save_evidence(store, checkpoint) : err;

	if (older->size)
		add_earlier_revision(store, older);
	if (is_newer) {
		store->revision = *revision;
		rg_buf_free(&store->checkpoint);
		rg_buf_append(&store->checkpoint, checkpoint->signed_note);
	}
	store->is_modified = true;
	return 0;
}

int rg_checkpoint_store_accept_bundle(struct rg_checkpoint_store *store,
				      struct rg_span bundle)
{
	struct rg_tpm_evidence tpm;
	struct rg_claims claims;
	int err = rg_bundle_decode(bundle, &claims, &tpm);

	for (size_t i = 0; !err && i < RG_TLOG_ENTRY_KINDS; i++) {
		rg_autoproof struct rg_proof proof = { 0 };

		err = rg_proof_parse(&proof, claims.proofs[i]);
		if (!err)
			err = rg_checkpoint_store_accept(store,
							 &proof.checkpoint);
	}
	return err ? rg_prefix_error(err, "consistency") : 0;
}

void rg_checkpoint_store_record_refused(const struct rg_checkpoint_store *store,
					struct rg_span bundle, uint64_t now)
{
	rg_autofree char *reason = rg_strdup(rg_get_error());
	struct rg_tpm_evidence tpm;
	struct rg_claims claims;
	const bool is_decoded = !rg_bundle_decode(bundle, &claims, &tpm);

	for (size_t i = 0; is_decoded && i < RG_TLOG_ENTRY_KINDS; i++) {
		rg_autoproof struct rg_proof proof = { 0 };

		if (!rg_proof_parse(&proof, claims.proofs[i]))
			rg_checkpoint_store_verify_cosignatures(
				store, &proof.checkpoint, now);
	}
	rg_set_error(-EACCES, "%s", reason);
}

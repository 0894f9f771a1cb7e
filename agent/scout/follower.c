// SPDX-License-Identifier: Apache-2.0
/* Tracks the transparency log's checkpoint, and builds inclusion proofs. */
#include "lib/attest/log_entry.h"
#include "lib/tlog/index.h"

#include "scout.h"

static int read_log_file(const struct rg_tiles *tiles, const char *path,
			 size_t max_size, struct rg_buf *out)
{
	rg_autofree char *url = rg_asprintf("%s%s", tiles->location, path);

	return http_get(url, max_size, RG_TILE_TIMEOUT_MS, out);
}

void follower_init(struct follower *log, const char *url)
{
	*log = (struct follower){ 0 };
	rg_tiles_init_reader(&log->tiles, url, read_log_file);
}

/*
 * Adopting a checkpoint that verifiers reject would take the node out of
 * service, so @next is verified first. Without @verifier, consistency is not
 * required either: one forged checkpoint would otherwise make every genuine one
 * look inconsistent.
 */
static int check_next_checkpoint(struct follower *log,
				 const struct rg_checkpoint *next,
				 struct rg_verifier *verifier)
{
	const struct rg_revision *current = &log->checkpoint.revision;
	struct rg_merkle_path path;
	uint64_t quorum_expiry;
	int err = verifier ? rg_verifier_check_checkpoint(verifier, next,
							  &quorum_expiry) :
			     0;

	if (err)
		return err;
	log->tiles.size = next->revision.size;
	err = rg_tiles_check_edge(&log->tiles, &next->revision);
	if (err || !verifier || !current->size)
		return err;
	err = rg_consistency_build(&log->tiles.tree, current->size,
				   next->revision.size, &path);
	return err ?: rg_consistency_verify(current, &next->revision, &path);
}

int follower_refresh(struct follower *log, struct rg_verifier *verifier)
{
	rg_autobuf struct rg_buf bytes = { 0 };
	struct rg_checkpoint next;
	int err = rg_tiles_read(&log->tiles, RG_CHECKPOINT_NAME, RG_NOTE_MAX,
				&bytes);

	if (!err)
		err = rg_checkpoint_parse(&next, rg_buf_to_span(&bytes));
	if (err || rg_span_equal(next.signed_note, log->checkpoint.signed_note))
		return err;
	err = check_next_checkpoint(log, &next, verifier);
	if (err) {
		rg_tiles_free(&log->tiles);
		log->tiles.size = log->checkpoint.revision.size;
		return err;
	}
	rg_buf_free(&log->checkpoint_bytes);
	log->checkpoint_bytes = bytes;
	log->checkpoint = next;
	bytes = (struct rg_buf){ 0 };
	return 0;
}

int follower_prove(struct follower *log, enum rg_tlog_entry_kind kind,
		   const uint8_t digest[RG_DIGEST_SIZE], struct rg_buf *out)
{
	rg_autoproof struct rg_proof proof = { 0 };
	struct rg_tlog_entry entry;
	int err = rg_index_find(&log->tiles, kind, digest, &proof) ?:
			  rg_log_entry_decode(&entry,
					      rg_buf_to_span(&proof.extra));

	if (!err)
		err = rg_tiles_prove(&log->tiles, &log->checkpoint, &proof);
	if (!err)
		rg_proof_format(out, &proof);
	else if (err != -ENODATA)
		rg_tiles_free(&log->tiles);
	return err == -ENODATA ? 0 : err;
}

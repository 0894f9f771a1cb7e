// SPDX-License-Identifier: Apache-2.0
/* Builds and verifies revision proofs: one Merkle path for each entry. */
#include <inttypes.h>
#include <string.h>

#include "lib/base/cbor.h"

#include "revision_proof.h"

#define REVISION_PROOF_VERSION 1

static int build_path(struct rg_merkle_path *path, struct rg_tree *tree,
		      const struct rg_log_inclusion *inclusion,
		      const struct rg_revision *trusted)
{
	path->count = 0;
	if (inclusion->revision.size < trusted->size)
		return rg_consistency_build(tree, inclusion->revision.size,
					    trusted->size, path);
	if (inclusion->revision.size > trusted->size &&
	    inclusion->index < trusted->size)
		return rg_inclusion_build(tree, inclusion->index, trusted->size,
					  path);
	return 0;
}

int rg_revision_proof_build(
	struct rg_buf *proof, struct rg_tree *tree,
	const struct rg_log_inclusion inclusions[RG_TLOG_ENTRY_KINDS],
	const struct rg_revision *trusted)
{
	struct rg_merkle_path paths[RG_TLOG_ENTRY_KINDS];
	size_t hash_count = 0;
	int first_error = 0;

	for (size_t i = 0; i < RG_TLOG_ENTRY_KINDS; i++) {
		int err = build_path(&paths[i], tree, &inclusions[i], trusted);

		first_error = first_error ?: err;
		hash_count += paths[i].count;
	}
	if (!hash_count)
		return first_error;
	rg_cbor_put_array(proof, 1 + RG_TLOG_ENTRY_KINDS);
	rg_cbor_put_uint(proof, REVISION_PROOF_VERSION);
	for (size_t i = 0; i < RG_TLOG_ENTRY_KINDS; i++) {
		rg_cbor_put_array(proof, paths[i].count);
		for (size_t j = 0; j < paths[i].count; j++)
			rg_cbor_put_bytes(proof,
					  RG_SPAN_OF(paths[i].hashes[j]));
	}
	return first_error;
}

static int decode_paths(struct rg_merkle_path paths[RG_TLOG_ENTRY_KINDS],
			struct rg_span proof)
{
	struct rg_cbor_reader in = RG_CBOR_READER(proof);
	int err;

	rg_cbor_get_versioned(&in, REVISION_PROOF_VERSION,
			      1 + RG_TLOG_ENTRY_KINDS);
	for (size_t i = 0; i < RG_TLOG_ENTRY_KINDS; i++) {
		paths[i].count =
			rg_cbor_get_array(&in, RG_MERKLE_PATH_MAX_HASHES);
		for (size_t j = 0; j < paths[i].count; j++)
			rg_cbor_get_fixed(&in, paths[i].hashes[j],
					  RG_DIGEST_SIZE);
	}
	err = rg_cbor_get_end(&in);
	return err ? rg_prefix_error(
			     err, "the revision proof (bridge) is malformed") :
		     0;
}

static int verify_path(const struct rg_log_inclusion *inclusion,
		       const struct rg_merkle_path *path,
		       const struct rg_revision *trusted)
{
	if (inclusion->revision.size <= trusted->size)
		return rg_consistency_verify(&inclusion->revision, trusted,
					     path);
	if (inclusion->index >= trusted->size)
		return rg_set_error(-EACCES,
				    "entry %" PRIu64 " was published later",
				    inclusion->index);
	return rg_inclusion_verify(trusted, inclusion->index, inclusion->leaf,
				   path);
}

int rg_revision_proof_verify(
	struct rg_span proof,
	const struct rg_log_inclusion inclusions[RG_TLOG_ENTRY_KINDS],
	const struct rg_revision *trusted)
{
	struct rg_merkle_path paths[RG_TLOG_ENTRY_KINDS] = { 0 };
	int err = proof.len ? decode_paths(paths, proof) : 0;

	for (size_t i = 0; i < RG_TLOG_ENTRY_KINDS && !err; i++) {
		err = verify_path(&inclusions[i], &paths[i], trusted);
		if (err)
			rg_prefix_error(
				err,
				"the %s, proved at log size %" PRIu64
				", is not shown to be in the trusted revision of size %" PRIu64,
				rg_tlog_entry_get_kind_title(i),
				inclusions[i].revision.size, trusted->size);
	}
	return err;
}

// SPDX-License-Identifier: Apache-2.0
/* Merkle proofs, revision proofs and tile paths. */
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <string.h>

#include <cmocka.h>

#include "lib/base/text.h"
#include "lib/tlog/revision_proof.h"
#include "lib/tlog/tiles.h"

#define MAX_LEAF_COUNT 40
#define TRUSTED_SIZE 21

/* Entry N is the byte N, except that a nonzero @altered_index has 0xff. */
struct fake_log {
	struct rg_tree tree;
	uint8_t altered_index;
};

static int get_subtree_root(struct rg_tree *tree, unsigned int height,
			    uint64_t index, uint8_t hash[RG_DIGEST_SIZE])
{
	const uint8_t altered_index = ((struct fake_log *)tree)->altered_index;
	const uint8_t entry = altered_index && index == altered_index ? 0xff :
									index;
	uint8_t right[RG_DIGEST_SIZE];

	if (!height) {
		rg_merkle_hash_leaf(hash, RG_SPAN(&entry, 1));
		return 0;
	}
	get_subtree_root(tree, height - 1, 2 * index, hash);
	get_subtree_root(tree, height - 1, 2 * index + 1, right);
	rg_merkle_hash_node(hash, hash, right);
	return 0;
}

static struct fake_log original_log = { { get_subtree_root }, 0 };
static struct fake_log forked_log = { { get_subtree_root }, 5 };

static struct rg_revision get_revision(struct fake_log *log, uint64_t size)
{
	struct rg_revision revision = { .size = size };

	assert_int_equal(rg_tree_compute_root(&log->tree, size, revision.root),
			 0);
	return revision;
}

static struct rg_log_inclusion get_inclusion(struct fake_log *log,
					     uint64_t index, uint64_t size)
{
	struct rg_log_inclusion logged = { get_revision(log, size),
					   index,
					   { 0 } };

	get_subtree_root(&log->tree, 0, index, logged.leaf);
	return logged;
}

static void test_tree_root_known_sizes_match_rfc6962(void **state)
{
	const struct rg_revision three = get_revision(&original_log, 3);
	const struct rg_revision seven = get_revision(&original_log, 7);

	assert_string_equal(
		RG_HEX(three.root),
		"3b6cccd7e3e023ff393006f030315ee7ad9eb111b022b41fba7e5b7a3973f688");
	assert_string_equal(
		RG_HEX(seven.root),
		"3560191803028444b232018ac047fdb561c09c23a7a6876c85e08b5e4d48e9f3");
}

static void test_inclusion_proof_other_index_or_leaf_fails(void **state)
{
	for (uint64_t size = 1; size <= MAX_LEAF_COUNT; size++) {
		for (uint64_t i = 0; i < size; i++) {
			struct rg_log_inclusion inclusion =
				get_inclusion(&original_log, i, size);
			struct rg_merkle_path path;

			assert_int_equal(rg_inclusion_build(&original_log.tree,
							    i, size, &path),
					 0);
			assert_int_equal(
				rg_inclusion_verify(&inclusion.revision, i,
						    inclusion.leaf, &path),
				0);
			assert_int_equal(
				rg_inclusion_verify(&inclusion.revision, i + 1,
						    inclusion.leaf, &path),
				-EACCES);
			inclusion.leaf[0] ^= 1;
			assert_int_equal(
				rg_inclusion_verify(&inclusion.revision, i,
						    inclusion.leaf, &path),
				-EACCES);
		}
	}
}

static void test_consistency_proof_other_old_root_fails(void **state)
{
	for (uint64_t n = 1; n <= MAX_LEAF_COUNT; n++) {
		const struct rg_revision newer = get_revision(&original_log, n);

		for (uint64_t m = 1; m <= n; m++) {
			struct rg_revision older =
				get_revision(&original_log, m);
			struct rg_merkle_path path;

			assert_int_equal(
				rg_consistency_build(&original_log.tree, m, n,
						     &path),
				0);
			assert_int_equal(rg_consistency_verify(&older, &newer,
							       &path),
					 0);
			older.root[0] ^= 1;
			assert_int_equal(rg_consistency_verify(&older, &newer,
							       &path),
					 -EACCES);
		}
	}
}

static void test_consistency_proof_size_zero_fails(void **state)
{
	const struct rg_revision empty = get_revision(&original_log, 0);
	const struct rg_revision nonempty = get_revision(&original_log, 8);
	struct rg_merkle_path path = { 0 };

	assert_int_equal(rg_consistency_verify(&empty, &nonempty, &path),
			 -EACCES);
	assert_non_null(strstr(rg_get_error(), "from size 0"));
	memcpy(path.hashes[path.count++], nonempty.root, RG_DIGEST_SIZE);
	assert_int_equal(rg_consistency_verify(&empty, &nonempty, &path),
			 -EACCES);
	assert_int_equal(rg_consistency_verify(&nonempty, &empty, &path),
			 -EACCES);
}

/* Verifies a proof built from @tiles, or an empty proof if @tiles is NULL. */
static int
build_and_verify(const struct rg_log_inclusion logged[RG_TLOG_ENTRY_KINDS],
		 struct fake_log *tiles)
{
	const struct rg_revision trusted =
		get_revision(&original_log, TRUSTED_SIZE);
	rg_autobuf struct rg_buf proof = { 0 };

	if (tiles)
		rg_revision_proof_build(&proof, &tiles->tree, logged, &trusted);
	return rg_revision_proof_verify(rg_buf_to_span(&proof), logged,
					&trusted);
}

static void assert_error_names_kind(enum rg_tlog_entry_kind kind, int result)
{
	assert_int_equal(result, -EACCES);
	if (!strstr(rg_get_error(), rg_tlog_entry_get_kind_title(kind)))
		fail_msg("the error does not name the %s: %s",
			 rg_tlog_entry_get_kind_title(kind), rg_get_error());
}

/* Replaces each entry in turn with one that the trusted revision lacks. */
static void check_revision_sizes(uint64_t identity_size, uint64_t release_size)
{
	const struct rg_log_inclusion valid[RG_TLOG_ENTRY_KINDS] = {
		get_inclusion(&original_log, 2, identity_size),
		get_inclusion(&original_log, 3, release_size),
		get_inclusion(&original_log, 9, release_size),
	};
	const bool equal = identity_size == TRUSTED_SIZE &&
			   release_size == TRUSTED_SIZE;

	assert_int_equal(build_and_verify(valid, &original_log), 0);
	assert_int_equal(build_and_verify(valid, NULL), equal ? 0 : -EACCES);
	for (size_t kind = 0; kind < RG_TLOG_ENTRY_KINDS; kind++) {
		const uint64_t size = valid[kind].revision.size;
		struct rg_log_inclusion invalid[RG_TLOG_ENTRY_KINDS];

		memcpy(invalid, valid, sizeof(invalid));
		invalid[kind] = get_inclusion(&forked_log,
					      forked_log.altered_index, size);
		assert_error_names_kind(kind, build_and_verify(invalid,
							       &original_log));
		assert_int_equal(build_and_verify(invalid, &forked_log),
				 -EACCES);
		if (size <= TRUSTED_SIZE)
			continue;
		invalid[kind] =
			get_inclusion(&original_log, TRUSTED_SIZE, size);
		assert_error_names_kind(kind, build_and_verify(invalid,
							       &original_log));
		invalid[kind] =
			get_inclusion(&original_log, TRUSTED_SIZE - 1, size);
		assert_int_equal(build_and_verify(invalid, &original_log), 0);
	}
}

static void test_revision_proof_entry_outside_revision_fails(void **state)
{
	static const uint64_t sizes[] = { 13, TRUSTED_SIZE, 34 };

	for (size_t i = 0; i < ARRAY_SIZE(sizes); i++)
		for (size_t j = 0; j < ARRAY_SIZE(sizes); j++)
			check_revision_sizes(sizes[i], sizes[j]);
}

static void assert_tile_path(int level, uint64_t index, uint64_t size,
			     const char *expected)
{
	rg_autofree char *path = rg_tile_format_path(
		level, index, rg_tile_get_width(level, index, size));

	assert_string_equal(path, expected);
}

static void test_tile_path_full_and_partial_match_c2sp(void **state)
{
	assert_tile_path(0, 272, 70000, "tile/0/272");
	assert_tile_path(0, 273, 70000, "tile/0/273.p/112");
	assert_tile_path(1, 1, 70000, "tile/1/001.p/17");
	assert_tile_path(2, 0, 70000, "tile/2/000.p/1");
	assert_tile_path(0, 1000, UINT64_MAX, "tile/0/x001/000");
	assert_tile_path(RG_TILE_ENTRIES, 1234067, UINT64_MAX,
			 "tile/entries/x001/x234/067");
}

int main(void)
{
	const struct CMUnitTest tests[] = {
		cmocka_unit_test(test_tree_root_known_sizes_match_rfc6962),
		cmocka_unit_test(
			test_inclusion_proof_other_index_or_leaf_fails),
		cmocka_unit_test(test_consistency_proof_other_old_root_fails),
		cmocka_unit_test(test_consistency_proof_size_zero_fails),
		cmocka_unit_test(
			test_revision_proof_entry_outside_revision_fails),
		cmocka_unit_test(test_tile_path_full_and_partial_match_c2sp),
	};

	return cmocka_run_group_tests(tests, NULL, NULL);
}

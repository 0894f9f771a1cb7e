// SPDX-License-Identifier: Apache-2.0
/*
 * RFC 6962 Merkle trees: verifies and builds inclusion and consistency proofs.
 */
#include <inttypes.h>
#include <string.h>

#include "merkle.h"

static bool hashes_equal(const uint8_t *a, const uint8_t *b)
{
	return !memcmp(a, b, RG_DIGEST_SIZE);
}

bool rg_revision_equal(const struct rg_revision *a, const struct rg_revision *b)
{
	return a->size == b->size && hashes_equal(a->root, b->root);
}

void rg_merkle_hash_leaf(uint8_t hash[RG_DIGEST_SIZE], struct rg_span entry)
{
	const struct rg_span parts[] = { RG_SPAN("\0", 1), entry };

	rg_sha256_parts(hash, parts, ARRAY_SIZE(parts));
}

void rg_merkle_hash_node(uint8_t hash[RG_DIGEST_SIZE],
			 const uint8_t left[RG_DIGEST_SIZE],
			 const uint8_t right[RG_DIGEST_SIZE])
{
	const struct rg_span parts[] = {
		RG_SPAN("\1", 1),
		RG_SPAN(left, RG_DIGEST_SIZE),
		RG_SPAN(right, RG_DIGEST_SIZE),
	};

	rg_sha256_parts(hash, parts, ARRAY_SIZE(parts));
}

/*
 * The state of a walk from one node up to the root, as in RFC 9162, section
 * 2.1.4.2, where @index is fn, @last_index sn, @prefix_root fr and @tree_root
 * sr.
 */
struct proof_cursor {
	uint64_t index; /* the node's index on its level */
	uint64_t last_index; /* the last index on that level */
	uint8_t prefix_root[RG_DIGEST_SIZE]; /* of the leaves up to the node */
	uint8_t tree_root[RG_DIGEST_SIZE];
};

static void move_to_parent(struct proof_cursor *cursor)
{
	cursor->index >>= 1;
	cursor->last_index >>= 1;
}

/* Walks to the root from the node hash @seed, using @path from index @first. */
static int apply_path(struct proof_cursor *cursor, const uint8_t *seed,
		      const struct rg_merkle_path *path, size_t first)
{
	memcpy(cursor->prefix_root, seed, RG_DIGEST_SIZE);
	memcpy(cursor->tree_root, seed, RG_DIGEST_SIZE);
	for (size_t i = first; i < path->count; i++) {
		const uint8_t *sibling = path->hashes[i];

		if (!cursor->last_index)
			return rg_set_error(-EACCES,
					    "the proof has too many hashes");
		if (cursor->index & 1 || cursor->index == cursor->last_index) {
			rg_merkle_hash_node(cursor->prefix_root, sibling,
					    cursor->prefix_root);
			rg_merkle_hash_node(cursor->tree_root, sibling,
					    cursor->tree_root);
			while (cursor->index && !(cursor->index & 1))
				move_to_parent(cursor);
		} else {
			rg_merkle_hash_node(cursor->tree_root,
					    cursor->tree_root, sibling);
		}
		move_to_parent(cursor);
	}
	return cursor->last_index ?
		       rg_set_error(-EACCES, "the proof has too few hashes") :
		       0;
}

static int check_index(uint64_t index, uint64_t size)
{
	if (index < size)
		return 0;
	return rg_set_error(-EACCES,
			    "entry %" PRIu64
			    " is beyond a log of size %" PRIu64,
			    index, size);
}

static int check_size_order(uint64_t older, uint64_t newer)
{
	if (!older)
		return rg_set_error(-EACCES,
				    "a proof from size 0 proves nothing");
	if (older > newer)
		return rg_set_error(-EACCES,
				    "the log shrank from size %" PRIu64
				    " to %" PRIu64,
				    older, newer);
	return 0;
}

int rg_inclusion_verify(const struct rg_revision *revision, uint64_t index,
			const uint8_t leaf[RG_DIGEST_SIZE],
			const struct rg_merkle_path *path)
{
	struct proof_cursor cursor = { .index = index,
				       .last_index = revision->size - 1 };
	int err = check_index(index, revision->size);

	if (!err)
		err = apply_path(&cursor, leaf, path, 0);
	if (!err && !hashes_equal(cursor.tree_root, revision->root))
		return rg_set_error(
			-EACCES,
			"the proof does not lead from the entry to the signed root");
	return err;
}

int rg_consistency_verify(const struct rg_revision *older,
			  const struct rg_revision *newer,
			  const struct rg_merkle_path *path)
{
	struct proof_cursor cursor = { .index = older->size - 1,
				       .last_index = newer->size - 1 };
	int err = check_size_order(older->size, newer->size);

	if (err)
		return err;
	if (older->size == newer->size) {
		if (!hashes_equal(older->root, newer->root))
			return rg_set_error(
				-EACCES,
				"the log has two roots at size %" PRIu64,
				older->size);
		return path->count ?
			       rg_set_error(-EACCES,
					    "the proof has too many hashes") :
			       0;
	}
	if (!path->count)
		return rg_set_error(-EACCES, "the proof is empty");

	while (cursor.index & 1)
		move_to_parent(&cursor);
	/* If the old root is a node of the new tree, the proof omits it. */
	err = cursor.index ? apply_path(&cursor, path->hashes[0], path, 1) :
			     apply_path(&cursor, older->root, path, 0);
	if (!err && !(hashes_equal(cursor.prefix_root, older->root) &&
		      hashes_equal(cursor.tree_root, newer->root)))
		return rg_set_error(
			-EACCES,
			"the proof does not lead from the root at size %" PRIu64
			" to the root at size %" PRIu64,
			older->size, newer->size);
	return err;
}

/* The leaves under one node of the tree. */
struct leaf_range {
	uint64_t start;
	uint64_t count;
};

/* Combines the perfect subtrees of @leaves from right (smallest) to left. */
static int compute_range_root(struct rg_tree *tree, struct leaf_range leaves,
			      uint8_t root[RG_DIGEST_SIZE])
{
	for (bool first = true; leaves.count; first = false) {
		unsigned int height = __builtin_ctzll(leaves.count);
		uint8_t left[RG_DIGEST_SIZE];
		int err;

		leaves.count &= leaves.count - 1;
		err = tree->get_subtree_root(
			tree, height, (leaves.start + leaves.count) >> height,
			first ? root : left);
		if (err)
			return err;
		if (!first)
			rg_merkle_hash_node(root, left, root);
	}
	return 0;
}

int rg_tree_compute_root(struct rg_tree *tree, uint64_t size,
			 uint8_t root[RG_DIGEST_SIZE])
{
	if (!size)
		rg_sha256(root, RG_SPAN("", 0));
	return compute_range_root(tree, (struct leaf_range){ 0, size }, root);
}

/* Narrows @node to its child that holds @leaf, and returns the other child. */
static struct leaf_range select_child(struct leaf_range *node, uint64_t leaf)
{
	/* The largest power of two below the leaf count. */
	uint64_t left_count = 1ULL << (63 - __builtin_clzll(node->count - 1));
	struct leaf_range left = { node->start, left_count };
	struct leaf_range right = { node->start + left_count,
				    node->count - left_count };

	*node = leaf < right.start ? left : right;
	return leaf < right.start ? right : left;
}

/* @nodes is ordered from the root down, and @path from the leaf up. */
static int hash_path_nodes(struct rg_tree *tree, const struct leaf_range *nodes,
			   size_t count, struct rg_merkle_path *path)
{
	int err = 0;

	for (size_t i = 0; i < count && !err; i++)
		err = compute_range_root(tree, nodes[i],
					 path->hashes[count - 1 - i]);
	path->count = err ? 0 : count;
	return err;
}

int rg_inclusion_build(struct rg_tree *tree, uint64_t index, uint64_t size,
		       struct rg_merkle_path *path)
{
	struct leaf_range nodes[RG_MERKLE_PATH_MAX_HASHES], node = { 0, size };
	int err = check_index(index, size);
	size_t count = 0;

	while (!err && node.count > 1)
		nodes[count++] = select_child(&node, index);
	return hash_path_nodes(tree, nodes, count, path) ?: err;
}

int rg_consistency_build(struct rg_tree *tree, uint64_t older, uint64_t newer,
			 struct rg_merkle_path *path)
{
	struct leaf_range nodes[RG_MERKLE_PATH_MAX_HASHES], node = { 0, newer };
	int err = check_size_order(older, newer);
	size_t count = 0;

	/* Descend to the first node that ends where the older tree ends. */
	while (!err && node.start + node.count > older)
		nodes[count++] = select_child(&node, older - 1);
	/* A node that starts at leaf 0 is the older root, which is omitted. */
	if (node.start)
		nodes[count++] = node;
	return hash_path_nodes(tree, nodes, count, path) ?: err;
}

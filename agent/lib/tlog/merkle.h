/* SPDX-License-Identifier: Apache-2.0 */
/*
 * RFC 6962 Merkle trees: verifies and builds inclusion and consistency proofs.
 */
#ifndef RELGATE_TLOG_MERKLE_H
#define RELGATE_TLOG_MERKLE_H

#include "lib/crypto/crypto.h"

#define RG_MERKLE_PATH_MAX_HASHES 65

/* A log at one size. Both fields must come from one signed checkpoint. */
struct rg_revision {
	uint64_t size;
	uint8_t root[RG_DIGEST_SIZE];
};

/* The hashes of an inclusion or consistency proof, from the leaf upward. */
struct rg_merkle_path {
	uint8_t hashes[RG_MERKLE_PATH_MAX_HASHES][RG_DIGEST_SIZE];
	size_t count;
};

/**
 * rg_revision_equal() - compare two revisions
 * @a: a revision
 * @b: another revision
 *
 * Return: true if both the sizes and the roots are equal.
 */
bool rg_revision_equal(const struct rg_revision *a,
		       const struct rg_revision *b);

/**
 * rg_merkle_hash_leaf() - compute the leaf hash of an entry
 * @hash: receives the hash
 * @entry: the encoded entry
 */
void rg_merkle_hash_leaf(uint8_t hash[RG_DIGEST_SIZE], struct rg_span entry);

/**
 * rg_merkle_hash_node() - compute the hash of an interior node
 * @hash: receives the hash; may alias @left or @right
 * @left: the left child's hash
 * @right: the right child's hash
 */
void rg_merkle_hash_node(uint8_t hash[RG_DIGEST_SIZE],
			 const uint8_t left[RG_DIGEST_SIZE],
			 const uint8_t right[RG_DIGEST_SIZE]);

/**
 * rg_inclusion_verify() - verify that a leaf is in a tree
 * @revision: the tree's size and root
 * @index: the leaf's index
 * @leaf: the leaf hash
 * @path: the inclusion proof
 *
 * Return: 0 or -EACCES.
 */
int rg_inclusion_verify(const struct rg_revision *revision, uint64_t index,
			const uint8_t leaf[RG_DIGEST_SIZE],
			const struct rg_merkle_path *path);

/**
 * rg_consistency_verify() - verify that one tree is a prefix of another
 * @older: the smaller tree; size 0 is refused, since any tree extends it
 * @newer: the larger tree, or an equal one
 * @path: the consistency proof; empty for equal sizes
 *
 * Return: 0 or -EACCES.
 */
int rg_consistency_verify(const struct rg_revision *older,
			  const struct rg_revision *newer,
			  const struct rg_merkle_path *path);

/* An untrusted source of subtree hashes: verify each proof built from it. */
struct rg_tree {
	/*
	 * Gets the root of the 2^@height leaves that start at leaf @index *
	 * 2^@height. Returns 0 or a negative errno.
	 */
	int (*get_subtree_root)(struct rg_tree *tree, unsigned int height,
				uint64_t index, uint8_t hash[RG_DIGEST_SIZE]);
};

/**
 * rg_tree_compute_root() - compute the root of a tree's first leaves
 * @tree: the source of hashes
 * @size: the number of leaves, which may be 0
 * @root: receives the root
 *
 * Return: 0, or an error of @tree.
 */
int rg_tree_compute_root(struct rg_tree *tree, uint64_t size,
			 uint8_t root[RG_DIGEST_SIZE]);

/**
 * rg_inclusion_build() - build an inclusion proof
 * @tree: the source of hashes
 * @index: the leaf's index
 * @size: the size of the tree to prove inclusion in
 * @path: receives the proof; empty on failure
 *
 * Return: 0, -EACCES if @index is not below @size, or an error of @tree.
 */
int rg_inclusion_build(struct rg_tree *tree, uint64_t index, uint64_t size,
		       struct rg_merkle_path *path);

/**
 * rg_consistency_build() - build a consistency proof
 * @tree: the source of hashes
 * @older: the smaller tree's size
 * @newer: the larger tree's size
 * @path: receives the proof; empty on failure
 *
 * Return: 0, -EACCES if @older is 0 or above @newer, or an error of @tree.
 */
int rg_consistency_build(struct rg_tree *tree, uint64_t older, uint64_t newer,
			 struct rg_merkle_path *path);

#endif

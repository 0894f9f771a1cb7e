/* SPDX-License-Identifier: Apache-2.0 */
/*
 * A log's index: static files that map a digest to the position of its entry.
 *
 * The index is a trie on the hex digits of the digest, with one file per node.
 * A leaf lists its records; a node with too many is split into 16 children.
 * Nothing signs the index, so a lookup proves nothing until rg_tiles_prove().
 */
#ifndef RELGATE_TLOG_INDEX_H
#define RELGATE_TLOG_INDEX_H

#include "tiles.h"

#define RG_INDEX_VERSION 1
#define RG_INDEX_NODE_MAX_RECORDS 512
#define RG_INDEX_FANOUT 16
#define RG_INDEX_MAX_DEPTH (2 * RG_DIGEST_SIZE)

struct rg_index_record {
	uint8_t digest[RG_DIGEST_SIZE];
	enum rg_tlog_entry_kind kind;
	uint64_t position; /* of the entry in the log */
};

struct rg_index_node {
	bool is_split; /* the node has children and no records */
	/* Sorted by digest, then by kind, then by descending position. */
	struct rg_index_record *records;
	size_t count;
};

/* Identifies a node: the first @depth hex digits of the digests below it. */
struct rg_index_prefix {
	char digits[RG_INDEX_MAX_DEPTH + 1];
	int depth;
};

/**
 * rg_index_find() - look up the latest entry of a kind and digest
 * @tiles: the log; entries at or beyond tiles->size are ignored
 * @kind: the entry's kind
 * @digest: the entry's digest
 * @proof: receives the position in its index and the entry in its extra
 *
 * Does not check the entry's firmware events: decode proof->extra with
 * rg_log_entry_decode(). rg_tiles_prove() completes @proof.
 *
 * Return: 0, -ENODATA if the index has no such record, -EBADMSG if the record
 * points at another entry, or an error of rg_index_read_node().
 */
int rg_index_find(const struct rg_tiles *tiles, enum rg_tlog_entry_kind kind,
		  const uint8_t digest[RG_DIGEST_SIZE], struct rg_proof *proof);

/**
 * rg_index_check_version() - check the format version of a log directory
 * @tiles: the log, whose index root holds the version of the whole directory
 *
 * Return: -EPROTONOSUPPORT for another version. Otherwise 0, even if the root
 * is missing or malformed.
 */
int rg_index_check_version(const struct rg_tiles *tiles);

/**
 * rg_index_check() - check that every node of the index can be read
 * @tiles: the log
 *
 * Return: 0, or the first error of rg_index_read_node().
 */
int rg_index_check(const struct rg_tiles *tiles);

/**
 * rg_index_get_node_path() - format the path of a node's file
 * @prefix: identifies the node
 *
 * Return: a path relative to the log's location, which the caller frees.
 */
char *rg_index_get_node_path(const struct rg_index_prefix *prefix);

/**
 * rg_index_read_node() - read and decode one node
 * @tiles: the log
 * @prefix: identifies the node
 * @node: zeroed, or a node to overwrite; free it on failure too
 *
 * Return: 0, -EBADMSG, -EPROTONOSUPPORT, or an error of rg_tiles_read().
 */
int rg_index_read_node(const struct rg_tiles *tiles,
		       const struct rg_index_prefix *prefix,
		       struct rg_index_node *node);

/**
 * rg_index_encode_node() - append the contents of a node's file
 * @out: the output buffer
 * @node: the node; if it is split, its records are omitted
 */
void rg_index_encode_node(struct rg_buf *out, const struct rg_index_node *node);

/**
 * rg_index_node_free() - free a node's records
 * @node: the node
 */
void rg_index_node_free(struct rg_index_node *node);

/**
 * rg_index_has_same_key() - compare the kind and digest of two records
 * @a: a record
 * @b: another record
 *
 * Return: true if both are equal.
 */
bool rg_index_has_same_key(const struct rg_index_record *a,
			   const struct rg_index_record *b);

#endif

/* SPDX-License-Identifier: Apache-2.0 */
/*
 * Reads a log in the C2SP tlog-tiles layout.
 *
 * A hash tile holds up to 256 consecutive hashes. Those of level 0 are leaf
 * hashes, and each hash of level N + 1 is the root of a full tile of level N.
 * An entry tile, the specification's "entry bundle", holds the entries of a
 * tile of level 0, each after a 16-bit length. The last tile of a level may be
 * partial; those partial tiles are the tree's right edge.
 *
 * Tiles are not signed, so they are authenticated from the top down: first the
 * edge against a signed root, then each full tile against its parent.
 */
#ifndef RELGATE_TLOG_TILES_H
#define RELGATE_TLOG_TILES_H

#include "checkpoint.h"
#include "entry.h"

#define RG_TILE_HEIGHT 8
#define RG_TILE_WIDTH (1U << RG_TILE_HEIGHT)
#define RG_TILE_SIZE ((size_t)RG_TILE_WIDTH * RG_DIGEST_SIZE)
#define RG_TILE_LEVELS 8
#define RG_TILE_TIMEOUT_MS 10000
/* A gateway serves a log at this prefix plus the hex SHA-256 of its origin. */
#define RG_PATH_LOG "/v1/log/"
/* As a level: selects the entry tile instead of a hash tile. */
#define RG_TILE_ENTRIES (-1)

struct rg_tile {
	unsigned int level;
	uint64_t index;
	struct rg_buf hashes;
	bool used; /* since the last rg_tiles_evict_unused() */
};

struct rg_fetch_options;
struct rg_tiles;

/*
 * Appends the file @path, relative to tiles->location, to @out. Returns 0,
 * -ENOENT if there is no such file, -EFBIG if it exceeds @max bytes, or another
 * negative errno.
 */
typedef int (*rg_tiles_reader)(const struct rg_tiles *tiles, const char *path,
			       size_t max, struct rg_buf *out);

/* A log's files, with a cache of hash tiles. Contents are untrusted. */
struct rg_tiles {
	struct rg_tree tree;
	/* A directory or a URL. If NULL, only rg_tiles_put() adds tiles. */
	const char *location;
	/* For a URL: optional headers and TLS roots. Its limits are ignored. */
	const struct rg_fetch_options *fetch_options;
	rg_tiles_reader read;
	uint64_t size; /* the log size that selects the partial tiles to read */
	struct rg_tile *cache;
	size_t count; /* of @cache */
};

#define rg_autotiles RG_CLEANUP(rg_tiles_free)

/**
 * rg_tiles_init_reader() - initialize an empty cache with a read callback
 * @tiles: the object to initialize
 * @location: borrowed, for @read; NULL if nothing is to be read
 * @read: reads one file; may be NULL if @location is
 */
void rg_tiles_init_reader(struct rg_tiles *tiles, const char *location,
			  rg_tiles_reader read);

/**
 * rg_tiles_free() - empty the cache
 * @tiles: stays usable
 */
void rg_tiles_free(struct rg_tiles *tiles);

/**
 * rg_tiles_put() - copy a hash tile into the cache, replacing any earlier copy
 * @tiles: the cache
 * @level: the tile's level
 * @index: the tile's index in its level
 * @hashes: the tile's contents
 *
 * Return: 0, or -EBADMSG for an invalid level or length.
 */
int rg_tiles_put(struct rg_tiles *tiles, unsigned int level, uint64_t index,
		 struct rg_span hashes);

/**
 * rg_tiles_evict_unused() - evict the tiles not used since the previous call
 * @tiles: the cache
 */
void rg_tiles_evict_unused(struct rg_tiles *tiles);

/**
 * rg_tile_format_path() - format the path of a tile
 * @level: the tile's level, or RG_TILE_ENTRIES
 * @index: the tile's index in its level
 * @width: the number of hashes or entries in the tile
 *
 * Return: a path relative to the log's location, which the caller frees.
 */
char *rg_tile_format_path(int level, uint64_t index, unsigned int width);

/**
 * rg_is_hash_tile_path() - validate a path from an untrusted client
 * @path: relative to a log's location
 *
 * Return: true only if rg_tile_format_path() gives exactly @path for a hash
 * tile.
 */
bool rg_is_hash_tile_path(const char *path);

/**
 * rg_tile_get_width() - count the hashes or entries in a tile
 * @level: the tile's level, or RG_TILE_ENTRIES
 * @index: the tile's index in its level
 * @size: the log's size
 *
 * Return: 0 if the log has no such tile, otherwise up to RG_TILE_WIDTH.
 */
unsigned int rg_tile_get_width(int level, uint64_t index, uint64_t size);

/**
 * rg_tile_compute_root() - compute the Merkle root of consecutive hashes
 * @root: receives the root
 * @hashes: a power of two of them, at most RG_TILE_WIDTH
 */
void rg_tile_compute_root(uint8_t root[RG_DIGEST_SIZE], struct rg_span hashes);

/**
 * rg_tiles_read() - append any file of the log
 * @tiles: the log
 * @path: relative to tiles->location
 * @max: the size limit in bytes
 * @out: the output buffer
 *
 * Return: 0, -ENOENT if @tiles has no location, or an error of tiles->read.
 */
int rg_tiles_read(const struct rg_tiles *tiles, const char *path, size_t max,
		  struct rg_buf *out);

/**
 * rg_tiles_read_tile() - append an unauthenticated tile, bypassing the cache
 * @tiles: the log, whose size determines the tile's width
 * @level: the tile's level, or RG_TILE_ENTRIES
 * @index: the tile's index in its level
 * @out: the output buffer; unchanged for a tile beyond the log's size
 *
 * Return: 0, -EBADMSG for a wrong length, or an error of rg_tiles_read().
 */
int rg_tiles_read_tile(const struct rg_tiles *tiles, int level, uint64_t index,
		       struct rg_buf *out);

/**
 * rg_tiles_read_checkpoint() - read and parse the checkpoint, unverified
 * @tiles: the log, whose size is set to the checkpoint's
 * @bytes: an empty buffer, which receives the file
 * @checkpoint: receives the result, which points into @bytes
 *
 * Return: 0, -EBADMSG, or an error of rg_tiles_read().
 */
int rg_tiles_read_checkpoint(struct rg_tiles *tiles, struct rg_buf *bytes,
			     struct rg_checkpoint *checkpoint);

/**
 * rg_tlog_entries_append() - append an entry, after its 16-bit length
 * @entries: a sequence in the format of an entry tile
 * @entry: at most RG_TLOG_ENTRY_MAX bytes
 */
void rg_tlog_entries_append(struct rg_buf *entries, struct rg_span entry);

/**
 * rg_tlog_entries_pop() - remove the first entry of a sequence
 * @entries: in the format of an entry tile; advanced past the entry
 * @entry: receives the entry
 *
 * Return: false if no complete entry is left.
 */
bool rg_tlog_entries_pop(struct rg_span *entries, struct rg_span *entry);

/**
 * rg_tiles_check_edge() - authenticate the partial tiles against a root
 * @tiles: the log, whose size must be that of @revision
 * @revision: from a verified checkpoint
 *
 * Return: 0, -EACCES on a mismatch, or an error of rg_tiles_read_tile().
 */
int rg_tiles_check_edge(struct rg_tiles *tiles,
			const struct rg_revision *revision);

/**
 * rg_tiles_check_branch() - authenticate a tile of level 0 and its ancestors
 * @tiles: the log, after rg_tiles_check_edge()
 * @index: the tile's index
 *
 * Return: 0, -EACCES on a mismatch, or an error of rg_tiles_read_tile().
 */
int rg_tiles_check_branch(struct rg_tiles *tiles, uint64_t index);

/**
 * rg_tiles_read_entries() - read and authenticate an entry tile
 * @tiles: the log, after rg_tiles_check_edge()
 * @index: the tile's index
 * @out: an empty buffer, which receives the tile
 *
 * Return: as rg_tiles_check_branch().
 */
int rg_tiles_read_entries(struct rg_tiles *tiles, uint64_t index,
			  struct rg_buf *out);

/* A nonzero result stops the walk. @entry is valid only during the call. */
typedef int (*rg_tlog_entry_visitor)(void *user_data, uint64_t index,
				     struct rg_span entry);

/**
 * rg_tiles_walk() - call a function on each entry, after authenticating it
 * @tiles: the log, whose size must be that of @revision
 * @revision: from a verified checkpoint
 * @first: the index of the first entry to visit
 * @visit: the callback
 * @user_data: passed to @visit
 *
 * Return: 0, the first nonzero result of @visit, or an error of
 * rg_tiles_read_entries().
 */
int rg_tiles_walk(struct rg_tiles *tiles, const struct rg_revision *revision,
		  uint64_t first, rg_tlog_entry_visitor visit, void *user_data);

/**
 * rg_tiles_prove() - build and verify an entry's inclusion proof
 * @tiles: the log
 * @checkpoint: to prove inclusion in; its bytes must outlive @proof
 * @proof: has its index and extra set; receives the path and the checkpoint
 *
 * Return: 0, -EACCES if the proof fails, or an error of rg_tiles_read_tile().
 */
int rg_tiles_prove(struct rg_tiles *tiles,
		   const struct rg_checkpoint *checkpoint,
		   struct rg_proof *proof);

#endif

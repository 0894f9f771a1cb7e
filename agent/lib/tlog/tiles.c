// SPDX-License-Identifier: Apache-2.0
/* Reads a log in the C2SP tile layout, and builds proofs from its tiles. */
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "tiles.h"

#define ENTRY_TILE_SIZE_MAX ((size_t)RG_TILE_WIDTH * (2 + RG_TLOG_ENTRY_MAX))

char *rg_tile_format_path(int level, uint64_t index, unsigned int width)
{
	rg_autobuf struct rg_buf path = { 0 };
	uint64_t divisor = 1;

	if (level == RG_TILE_ENTRIES)
		rg_buf_append_str(&path, "tile/entries");
	else
		rg_buf_printf(&path, "tile/%d", level);
	/* Groups of three digits: index 1234067 is "x001/x234/067". */
	while (index / divisor >= 1000)
		divisor *= 1000;
	for (; divisor; divisor /= 1000)
		rg_buf_printf(&path, "/%s%03" PRIu64, divisor > 1 ? "x" : "",
			      index / divisor % 1000);
	if (width < RG_TILE_WIDTH)
		rg_buf_printf(&path, ".p/%u", width);
	return rg_strdup(rg_buf_to_str(&path));
}

/* Parses loosely, then rejects whatever does not format back to @path. */
bool rg_is_hash_tile_path(const char *path)
{
	static const char prefix[] = "tile/";
	unsigned long level, width = RG_TILE_WIDTH;
	rg_autofree char *canonical = NULL;
	uint64_t index = 0;
	char *remaining;

	if (strncmp(path, prefix, strlen(prefix)) != 0)
		return false;
	level = strtoul(path + strlen(prefix), &remaining, 10);
	while (*remaining == '/')
		index = index * 1000 +
			strtoul(remaining + (remaining[1] == 'x' ? 2 : 1),
				&remaining, 10);
	if (!strncmp(remaining, ".p/", 3))
		width = strtoul(remaining + 3, NULL, 10);
	if (level >= RG_TILE_LEVELS || !width || width > RG_TILE_WIDTH)
		return false;
	canonical = rg_tile_format_path((int)level, index, width);
	return !strcmp(path, canonical);
}

unsigned int rg_tile_get_width(int level, uint64_t index, uint64_t size)
{
	uint64_t nodes = size;

	while (level-- > 0)
		nodes /= RG_TILE_WIDTH;
	if (index < nodes / RG_TILE_WIDTH)
		return RG_TILE_WIDTH;
	return index == nodes / RG_TILE_WIDTH ? nodes % RG_TILE_WIDTH : 0;
}

int rg_tiles_read(const struct rg_tiles *tiles, const char *path, size_t max,
		  struct rg_buf *out)
{
	if (!tiles->location)
		return rg_set_error(-ENOENT, "%s has not been fetched", path);
	return tiles->read(tiles, path, max, out);
}

void rg_tlog_entries_append(struct rg_buf *entries, struct rg_span entry)
{
	const uint8_t len[] = { entry.len >> 8, entry.len & 0xff };

	rg_buf_append(entries, RG_SPAN_OF(len));
	rg_buf_append(entries, entry);
}

bool rg_tlog_entries_pop(struct rg_span *entries, struct rg_span *entry)
{
	size_t len;

	if (entries->len < 2)
		return false;
	len = (size_t)entries->data[0] << 8 | entries->data[1];
	if (len > entries->len - 2)
		return false;
	*entry = RG_SPAN(entries->data + 2, len);
	*entries = RG_SPAN(entry->data + len, entries->len - 2 - len);
	return true;
}

/* The length of a tile's first @width items, or SIZE_MAX if it has fewer. */
static size_t get_prefix_length(int level, struct rg_span tile, size_t width)
{
	struct rg_span remaining = tile, entry;

	if (level != RG_TILE_ENTRIES)
		return width * RG_DIGEST_SIZE <= tile.len ?
			       width * RG_DIGEST_SIZE :
			       SIZE_MAX;
	while (width--)
		if (!rg_tlog_entries_pop(&remaining, &entry))
			return SIZE_MAX;
	return tile.len - remaining.len;
}

static int read_tile_of_width(const struct rg_tiles *tiles, int level,
			      uint64_t index, unsigned int width,
			      struct rg_buf *out)
{
	size_t max = level == RG_TILE_ENTRIES ? ENTRY_TILE_SIZE_MAX :
						RG_TILE_SIZE;
	rg_autofree char *path = rg_tile_format_path(level, index, width);
	int err = rg_tiles_read(tiles, path, max, out);

	if (!err &&
	    get_prefix_length(level, rg_buf_to_span(out), width) != out->len)
		return rg_set_error(-EBADMSG, "%s has the wrong length", path);
	return err;
}

int rg_tiles_read_tile(const struct rg_tiles *tiles, int level, uint64_t index,
		       struct rg_buf *out)
{
	unsigned int width = rg_tile_get_width(level, index, tiles->size);
	rg_autobuf struct rg_buf tile = { 0 };
	int err;

	if (!width)
		return 0;
	err = read_tile_of_width(tiles, level, index, width, &tile);
	/* A log may delete a partial tile once the full one exists. */
	if (err == -ENOENT && width < RG_TILE_WIDTH) {
		rg_autofree char *partial_tile_error =
			rg_strdup(rg_get_error());

		rg_buf_free(&tile);
		err = read_tile_of_width(tiles, level, index, RG_TILE_WIDTH,
					 &tile);
		if (err == -ENOENT)
			return rg_set_error(err, "%s", partial_tile_error);
	}
	if (!err)
		rg_buf_append(out, RG_SPAN(tile.data,
					   get_prefix_length(
						   level, rg_buf_to_span(&tile),
						   width)));
	return err;
}

int rg_tiles_read_checkpoint(struct rg_tiles *tiles, struct rg_buf *bytes,
			     struct rg_checkpoint *checkpoint)
{
	int err = rg_tiles_read(tiles, RG_CHECKPOINT_NAME, RG_NOTE_MAX, bytes);

	if (!err)
		err = rg_checkpoint_parse(checkpoint, rg_buf_to_span(bytes));
	if (!err)
		tiles->size = checkpoint->revision.size;
	return err;
}

/* Adds an empty tile if none is cached. Invalidates earlier slot pointers. */
static struct rg_tile *get_cache_slot(struct rg_tiles *tiles,
				      unsigned int level, uint64_t index)
{
	for (size_t i = 0; i < tiles->count; i++)
		if (tiles->cache[i].level == level &&
		    tiles->cache[i].index == index)
			return &tiles->cache[i];
	tiles->cache = rg_realloc_array(tiles->cache, tiles->count + 1,
					sizeof(*tiles->cache));
	tiles->cache[tiles->count] =
		(struct rg_tile){ .level = level, .index = index };
	return &tiles->cache[tiles->count++];
}

int rg_tiles_put(struct rg_tiles *tiles, unsigned int level, uint64_t index,
		 struct rg_span hashes)
{
	struct rg_tile *tile;

	if (level >= RG_TILE_LEVELS || hashes.len > RG_TILE_SIZE ||
	    hashes.len % RG_DIGEST_SIZE)
		return rg_set_error(
			-EBADMSG,
			"a tile has the wrong level or length: level %u, %zu bytes",
			level, hashes.len);
	tile = get_cache_slot(tiles, level, index);
	rg_buf_free(&tile->hashes);
	rg_buf_append(&tile->hashes, hashes);
	tile->used = true;
	return 0;
}

void rg_tiles_evict_unused(struct rg_tiles *tiles)
{
	size_t retained_count = 0;

	for (size_t i = 0; i < tiles->count; i++) {
		struct rg_tile *tile = &tiles->cache[i];

		if (tile->used) {
			tile->used = false;
			tiles->cache[retained_count++] = *tile;
		} else {
			rg_buf_free(&tile->hashes);
		}
	}
	tiles->count = retained_count;
}

void rg_tile_compute_root(uint8_t root[RG_DIGEST_SIZE], struct rg_span hashes)
{
	uint8_t row[RG_TILE_WIDTH][RG_DIGEST_SIZE];

	memcpy(row, hashes.data, hashes.len);
	for (size_t count = hashes.len / RG_DIGEST_SIZE; count > 1; count /= 2)
		for (size_t i = 0; i < count / 2; i++)
			rg_merkle_hash_node(row[i], row[2 * i], row[2 * i + 1]);
	memcpy(root, row[0], RG_DIGEST_SIZE);
}

/*
 * Gets at least @len bytes of a hash tile. Tiles are append-only, so a cached
 * one is read again only if it is too short.
 */
static int load_tile(struct rg_tiles *tiles, unsigned int level, uint64_t index,
		     size_t len, struct rg_span *hashes)
{
	struct rg_tile *tile = get_cache_slot(tiles, level, index);
	int err = 0;

	if (tile->hashes.len < len && tiles->location) {
		rg_buf_free(&tile->hashes);
		err = rg_tiles_read_tile(tiles, (int)level, index,
					 &tile->hashes);
	}
	if (err)
		return err;
	if (!tile->hashes.data || tile->hashes.len < len) {
		rg_set_error(-ENOENT,
			     "tile %" PRIu64 " of level %u lacks a hash", index,
			     level);
		return -ENOENT;
	}
	tile->used = true;
	*hashes = rg_buf_to_span(&tile->hashes);
	return 0;
}

/*
 * Implements &rg_tree.get_subtree_root. Tiles store only every
 * RG_TILE_HEIGHT-th level of the tree, so a node between two of those is
 * computed from consecutive hashes of the lower one.
 */
static int get_subtree_root(struct rg_tree *tree, unsigned int height,
			    uint64_t index, uint8_t hash[RG_DIGEST_SIZE])
{
	uint64_t first = index << height % RG_TILE_HEIGHT;
	size_t len = (size_t)RG_DIGEST_SIZE << height % RG_TILE_HEIGHT;
	size_t offset = first % RG_TILE_WIDTH * RG_DIGEST_SIZE;
	struct rg_span hashes;
	int err = load_tile((struct rg_tiles *)tree, height / RG_TILE_HEIGHT,
			    first / RG_TILE_WIDTH, offset + len, &hashes);

	if (!err)
		rg_tile_compute_root(hash, RG_SPAN(hashes.data + offset, len));
	return err;
}

_Static_assert(!offsetof(struct rg_tiles, tree),
	       "get_subtree_root() casts its tree argument to struct rg_tiles");

void rg_tiles_init_reader(struct rg_tiles *tiles, const char *location,
			  rg_tiles_reader read)
{
	*tiles = (struct rg_tiles){ .tree.get_subtree_root = get_subtree_root,
				    .location = location,
				    .read = read };
}

void rg_tiles_free(struct rg_tiles *tiles)
{
	while (tiles->count)
		rg_buf_free(&tiles->cache[--tiles->count].hashes);
	free(tiles->cache);
	tiles->cache = NULL;
}

int rg_tiles_check_edge(struct rg_tiles *tiles,
			const struct rg_revision *revision)
{
	uint8_t root[RG_DIGEST_SIZE];
	int err = rg_tree_compute_root(&tiles->tree, revision->size, root);

	if (!err && memcmp(root, revision->root, sizeof(root)) != 0)
		return rg_set_error(
			-EACCES,
			"the tiles do not give the signed root at size %" PRIu64,
			revision->size);
	return err;
}

int rg_tiles_check_branch(struct rg_tiles *tiles, uint64_t index)
{
	for (int level = 0;
	     rg_tile_get_width(level, index, tiles->size) == RG_TILE_WIDTH;
	     level++, index /= RG_TILE_WIDTH) {
		uint8_t root[RG_DIGEST_SIZE], parent_hash[RG_DIGEST_SIZE];
		struct rg_span hashes;
		int err = load_tile(tiles, level, index, RG_TILE_SIZE, &hashes);

		if (err)
			return err;
		rg_tile_compute_root(root, hashes);
		err = get_subtree_root(&tiles->tree,
				       (level + 1) * RG_TILE_HEIGHT, index,
				       parent_hash);
		if (err)
			return err;
		if (memcmp(root, parent_hash, sizeof(root)) != 0)
			return rg_set_error(
				-EACCES,
				"tile %" PRIu64
				" of level %d does not match the tile above it",
				index, level);
	}
	return 0;
}

int rg_tiles_read_entries(struct rg_tiles *tiles, uint64_t index,
			  struct rg_buf *out)
{
	uint64_t position = index * RG_TILE_WIDTH;
	int err = rg_tiles_check_branch(tiles, index);
	struct rg_span remaining, entry;

	if (!err)
		err = rg_tiles_read_tile(tiles, RG_TILE_ENTRIES, index, out);
	for (remaining = rg_buf_to_span(out);
	     !err && rg_tlog_entries_pop(&remaining, &entry); position++) {
		uint8_t leaf[RG_DIGEST_SIZE], expected[RG_DIGEST_SIZE];

		rg_merkle_hash_leaf(leaf, entry);
		err = get_subtree_root(&tiles->tree, 0, position, expected);
		if (!err && memcmp(leaf, expected, sizeof(leaf)) != 0)
			err = rg_set_error(
				-EACCES,
				"entry %" PRIu64
				" is not the one that the log signed",
				position);
	}
	return err;
}

int rg_tiles_walk(struct rg_tiles *tiles, const struct rg_revision *revision,
		  uint64_t first, rg_tlog_entry_visitor visit, void *user_data)
{
	uint64_t index = first - first % RG_TILE_WIDTH;
	int err = 0;

	while (!err && first < revision->size && index < revision->size) {
		rg_autobuf struct rg_buf entries = { 0 };
		struct rg_span remaining, entry;

		/* This also marks the edge as used, so it is not evicted. */
		err = rg_tiles_check_edge(tiles, revision);
		if (!err)
			err = rg_tiles_read_entries(
				tiles, index / RG_TILE_WIDTH, &entries);
		rg_tiles_evict_unused(tiles);
		for (remaining = rg_buf_to_span(&entries);
		     !err && rg_tlog_entries_pop(&remaining, &entry); index++)
			if (index >= first)
				err = visit(user_data, index, entry);
	}
	return err;
}

int rg_tiles_prove(struct rg_tiles *tiles,
		   const struct rg_checkpoint *checkpoint,
		   struct rg_proof *proof)
{
	uint8_t leaf[RG_DIGEST_SIZE];

	proof->checkpoint = *checkpoint;
	rg_merkle_hash_leaf(leaf, rg_buf_to_span(&proof->extra));
	return rg_inclusion_build(&tiles->tree, proof->index,
				  checkpoint->revision.size, &proof->path) ?:
		       rg_inclusion_verify(&checkpoint->revision, proof->index,
					   leaf, &proof->path);
}

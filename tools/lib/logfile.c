// SPDX-License-Identifier: Apache-2.0
/* Writes a log's files and tiles, and deletes obsolete partial tiles. */
#include <fcntl.h>
#include <libgen.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "lib/fs/file.h"

#include "logfile.h"

/* Unlike rg_create_directory(), syncs each parent and ignores the umask. */
static int create_parent_directories(const char *path)
{
	rg_autofree char *copy = rg_strdup(path);
	const char *directory = dirname(copy);
	rg_autofree char *parent_path = rg_asprintf("%s/..", directory);
	rg_autoclose int fd = -1;
	int err;

	if (!access(directory, F_OK))
		return 0;
	err = create_parent_directories(directory);
	if (err)
		return err;
	if (!mkdir(directory, 0755) && !chmod(directory, 0755))
		fd = open(parent_path, O_RDONLY | O_CLOEXEC);
	if (fd < 0 || fsync(fd))
		return rg_set_system_error("cannot make the directory %s",
					   directory);
	return 0;
}

int rg_logfile_write(const char *directory, const char *path,
		     struct rg_span bytes)
{
	rg_autofree char *full_path = rg_asprintf("%s/%s", directory, path);

	return create_parent_directories(full_path) ?:
		       rg_file_replace(full_path, bytes, 0644);
}

static int write_tile(const char *directory, int level, uint64_t index,
		      unsigned int width, struct rg_span bytes)
{
	rg_autofree char *path = rg_tile_format_path(level, index, width);

	return rg_logfile_write(directory, path, bytes);
}

/* Writes the entry tiles, and appends each entry's leaf hash to @leaves. */
static int extend_entry_tiles(struct rg_tiles *tiles, struct rg_span entries,
			      struct rg_buf *leaves)
{
	uint64_t index = tiles->size / RG_TILE_WIDTH;
	unsigned int width = tiles->size % RG_TILE_WIDTH;
	rg_autobuf struct rg_buf tile = { 0 };
	int err = rg_tiles_read_entries(tiles, index, &tile);
	struct rg_span entry;

	while (!err && rg_tlog_entries_pop(&entries, &entry)) {
		uint8_t leaf[RG_DIGEST_SIZE];

		rg_merkle_hash_leaf(leaf, entry);
		rg_buf_append(leaves, RG_SPAN_OF(leaf));
		rg_tlog_entries_append(&tile, entry);
		if (++width < RG_TILE_WIDTH && entries.len)
			continue;
		err = write_tile(tiles->location, RG_TILE_ENTRIES, index++,
				 width, rg_buf_to_span(&tile));
		rg_buf_consume(&tile, tile.len);
		width = 0;
	}
	return err;
}

/*
 * Appends @hashes to the tiles of @level, and replaces them with the roots of
 * the tiles that became full, which belong in the next level.
 */
static int extend_level(struct rg_tiles *tiles, int level,
			struct rg_buf *hashes)
{
	uint64_t count = tiles->size >> level * RG_TILE_HEIGHT;
	uint64_t index = count / RG_TILE_WIDTH;
	rg_autobuf struct rg_buf row = { 0 };
	uint8_t hash[RG_DIGEST_SIZE];
	int err = 0;

	/*
	 * Read the partial tile from the cache, in which rg_tiles_check_edge()
	 * has verified it.
	 */
	for (uint64_t i = index * RG_TILE_WIDTH; !err && i < count; i++) {
		err = tiles->tree.get_subtree_root(
			&tiles->tree, level * RG_TILE_HEIGHT, i, hash);
		rg_buf_append(&row, RG_SPAN_OF(hash));
	}
	rg_buf_append(&row, rg_buf_to_span(hashes));
	rg_buf_consume(hashes, hashes->len);

	for (; !err && row.len; index++) {
		struct rg_span tile = RG_SPAN(row.data, row.len < RG_TILE_SIZE ?
								row.len :
								RG_TILE_SIZE);

		err = write_tile(tiles->location, level, index,
				 tile.len / RG_DIGEST_SIZE, tile);
		if (tile.len == RG_TILE_SIZE) {
			rg_tile_compute_root(hash, tile);
			rg_buf_append(hashes, RG_SPAN_OF(hash));
		} else if (!err) {
			err = rg_tiles_put(tiles, level, index, tile);
		}
		rg_buf_consume(&row, tile.len);
	}
	return err;
}

int rg_logfile_extend(struct rg_tiles *tiles, const struct rg_revision *from,
		      struct rg_span entries, struct rg_revision *to)
{
	rg_autobuf struct rg_buf hashes = { 0 };
	/* Signing on top of a damaged tile would fork the log. */
	int err = rg_tiles_check_edge(tiles, from);

	if (!err)
		err = extend_entry_tiles(tiles, entries, &hashes);
	to->size = from->size + hashes.len / RG_DIGEST_SIZE;
	for (int level = 0; !err && hashes.len; level++)
		err = extend_level(tiles, level, &hashes);
	return err ?: rg_tree_compute_root(&tiles->tree, to->size, to->root);
}

static void prune_tile(const char *directory, int level, uint64_t index)
{
	rg_autofree char *path =
		rg_tile_format_path(level, index, RG_TILE_WIDTH);
	rg_autofree char *partial_directory =
		rg_asprintf("%s/%s.p", directory, path);

	if (access(partial_directory, F_OK))
		return;
	for (unsigned int width = 1; width < RG_TILE_WIDTH; width++) {
		rg_autofree char *partial_path =
			rg_asprintf("%s/%u", partial_directory, width);

		unlink(partial_path);
	}
	rmdir(partial_directory);
}

void rg_logfile_prune(const char *directory, uint64_t from, uint64_t to)
{
	for (int level = 0; to; level++) {
		from /= RG_TILE_WIDTH;
		to /= RG_TILE_WIDTH;
		for (uint64_t index = from; index < to; index++) {
			prune_tile(directory, level, index);
			if (!level)
				prune_tile(directory, RG_TILE_ENTRIES, index);
		}
	}
}

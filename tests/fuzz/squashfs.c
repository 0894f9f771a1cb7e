// SPDX-License-Identifier: Apache-2.0
/*
 * If squashfs_compute_digest() accepts a volume, libsquashfs's own reader finds
 * each name once, and the same bytes in each file.
 */
#include <sqfs/compressor.h>
#include <sqfs/data_reader.h>
#include <sqfs/dir_reader.h>
#include <sqfs/error.h>
#include <sqfs/id_table.h>
#include <sqfs/inode.h>
#include <sqfs/io.h>
#include <sqfs/super.h>
#include <sys/stat.h>

#include "tools/relgate-image/squashfs.h"
#include "fuzz.h"
#include "small_heap.h"

/* Four bytes encode a sparse block, so larger blocks only slow the fuzzer. */
#define BLOCK_SIZE_MAX 8192

static struct rg_span image;

static int read_at(sqfs_file_t *file, sqfs_u64 offset, void *out, size_t len)
{
	if (offset > image.len || len > image.len - offset)
		return SQFS_ERROR_OUT_OF_BOUNDS;
	memcpy(out, image.data + offset, len);
	return 0;
}

static void check_file(sqfs_data_reader_t *data_reader,
		       const sqfs_inode_generic_t *inode, const char *path)
{
	const size_t block_count = sqfs_inode_get_file_block_count(inode);
	uint8_t actual[RG_DIGEST_SIZE], expected[RG_DIGEST_SIZE];
	rg_autosha256 struct rg_sha256 hash = { 0 };

	if (squashfs_compute_digest(image, path, actual))
		rg_die("%s: %s", path, rg_get_error());
	for (size_t i = 0; i <= block_count; i++) {
		rg_autofree sqfs_u8 *bytes = NULL;
		size_t len;

		if (i < block_count ?
			    sqfs_data_reader_get_block(data_reader, inode, i,
						       &len, &bytes) :
			    sqfs_data_reader_get_fragment(data_reader, inode,
							  &len, &bytes))
			return;
		rg_sha256_add(&hash, RG_SPAN(bytes, len));
	}
	rg_sha256_peek_digest(expected, &hash);
	assert(!memcmp(actual, expected, sizeof(actual)));
}

static void check_tree(sqfs_data_reader_t *data_reader,
		       const sqfs_tree_node_t *node, const char *path)
{
	if (!S_ISDIR(node->inode->base.mode))
		check_file(data_reader, node->inode, path);
	for (node = node->children; node; node = node->next) {
		rg_autofree char *child_path =
			rg_asprintf("%s/%s", path, node->name);

		assert(!node->next ||
		       strcmp((const char *)node->name,
			      (const char *)node->next->name) < 0);
		check_tree(data_reader, node, child_path);
	}
}

static void compare_with_libsquashfs(sqfs_file_t *file,
				     const sqfs_super_t *super,
				     sqfs_compressor_t *decompressor)
{
	sqfs_data_reader_t *data_reader = sqfs_data_reader_create(
		file, super->block_size, decompressor, 0);
	sqfs_dir_reader_t *directories =
		sqfs_dir_reader_create(super, decompressor, file, 0);
	sqfs_id_table_t *ids = sqfs_id_table_create(0);
	sqfs_tree_node_t *root = NULL;

	if (!sqfs_id_table_read(ids, file, super, decompressor) &&
	    !sqfs_data_reader_load_fragment_table(data_reader, super) &&
	    !sqfs_dir_reader_get_full_hierarchy(directories, ids, "", 0, &root))
		check_tree(data_reader, root, "");
	sqfs_dir_tree_destroy(root);
	sqfs_destroy(ids);
	sqfs_destroy(directories);
	sqfs_destroy(data_reader);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
	sqfs_file_t file = { .read_at = read_at };
	uint8_t digest[RG_DIGEST_SIZE];
	sqfs_compressor_config_t config;
	sqfs_compressor_t *decompressor;
	sqfs_super_t super = { 0 };

	image = RG_SPAN(data, size);
	if (!sqfs_super_read(&super, &file) &&
	    super.block_size > BLOCK_SIZE_MAX)
		return 0;
	squashfs_compute_digest(image, "/a/b", digest);
	if (squashfs_compute_digest(image, "", digest))
		return 0;
	if (sqfs_compressor_config_init(&config, super.compression_id,
					super.block_size,
					SQFS_COMP_FLAG_UNCOMPRESS) ||
	    sqfs_compressor_create(&config, &decompressor))
		rg_die("cannot make a compressor");
	compare_with_libsquashfs(&file, &super, decompressor);
	sqfs_destroy(decompressor);
	return 0;
}

// SPDX-License-Identifier: Apache-2.0
/* Hashes a file or directory in a squashfs, without mounting it. */
#include <limits.h>
#include <sqfs/block.h>
#include <sqfs/compressor.h>
#include <sqfs/error.h>
#include <sqfs/frag_table.h>
#include <sqfs/inode.h>
#include <sqfs/io.h>
#include <sqfs/super.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>
#include <sys/stat.h>

#include "lib/base/text.h"
#include "lib/cli/progress.h"
#include "lib/volume/squashfs_list.h"

#include "squashfs.h"

#define NO_FRAGMENT UINT32_MAX

struct file_entry {
	char *path; /* relative to the directory being hashed */
	const sqfs_inode_generic_t *inode;
};

struct reader {
	struct rg_squashfs volume;
	sqfs_frag_table_t *fragments;
	uint8_t *block;

	struct file_entry *files;
	size_t file_count;
	uint64_t total_size;
	struct rg_progress progress;
};

static void reader_free(struct reader *reader)
{
	rg_progress_end(&reader->progress);
	while (reader->file_count)
		free(reader->files[--reader->file_count].path);
	free(reader->files);
	free(reader->block);
	sqfs_destroy(reader->fragments);
	rg_squashfs_close(&reader->volume);
}

static bool has_range(struct rg_span image, uint64_t offset, size_t len)
{
	return offset <= image.len && len <= image.len - offset;
}

static int open_volume(struct reader *reader, struct rg_span image)
{
	struct rg_squashfs *volume = &reader->volume;
	const int ret = rg_squashfs_open(volume, image);

	if (ret)
		return ret;
	reader->block = rg_zalloc(volume->super.block_size);
	reader->fragments = sqfs_frag_table_create(0);
	if (!reader->fragments)
		rg_die("out of memory");
	return rg_squashfs_convert_error(
		sqfs_frag_table_read(reader->fragments, &volume->file,
				     &volume->super, volume->decompressor));
}

static int collect_files(struct reader *reader,
			 const struct rg_squashfs_node *node, const char *path)
{
	sqfs_u64 size;
	int ret = 0;

	if (!(node->inode->base.mode & S_IROTH))
		return rg_set_error(-EACCES,
				    "an app cannot read %s; run chmod -R a+rX",
				    *path ? path : "the path");
	/* This also bounds the recursion. */
	if (strlen(path) >= PATH_MAX)
		return rg_set_error(
			-ENAMETOOLONG,
			"a path in the directory is too long for an app to open");
	for (size_t i = 0; !ret && i < node->child_count; i++) {
		const struct rg_squashfs_node *child =
			&reader->volume.nodes[node->first_child + i];
		rg_autofree char *child_path = rg_asprintf(
			"%s%s%s", path, *path ? "/" : "", child->name);

		ret = collect_files(reader, child, child_path);
	}
	if (S_ISDIR(node->inode->base.mode))
		return ret;
	/* A symbolic link's target may be outside the model. */
	if (sqfs_inode_get_file_size(node->inode, &size))
		return rg_set_error(
			-EINVAL,
			"%s is a link; replace the link with a regular file",
			*path ? path : "the path");
	/* sha256sum would escape these. */
	if (strpbrk(path, "\\\r\n"))
		return rg_set_error(
			-EINVAL, "%s has a backslash or line end in its name",
			path);
	reader->files = rg_realloc_array(reader->files, reader->file_count + 1,
					 sizeof(struct file_entry));
	reader->files[reader->file_count++] =
		(struct file_entry){ rg_strdup(path), node->inode };
	reader->total_size += size;
	return 0;
}

/*
 * libsquashfs's block reader is not used: for each block, it sums the sizes of
 * all earlier blocks.
 */
static int decompress_block(struct reader *reader, sqfs_u32 size_field,
			    uint64_t offset, struct rg_span *block)
{
	const size_t stored_size = SQFS_ON_DISK_BLOCK_SIZE(size_field);
	sqfs_s32 len;

	if (!stored_size || stored_size > reader->volume.super.block_size ||
	    !has_range(reader->volume.image, offset, stored_size))
		return SQFS_ERROR_OUT_OF_BOUNDS;
	*block = RG_SPAN(reader->volume.image.data + offset, stored_size);
	if (!SQFS_IS_BLOCK_COMPRESSED(size_field))
		return 0;
	len = reader->volume.decompressor->do_block(
		reader->volume.decompressor, block->data, stored_size,
		reader->block, reader->volume.super.block_size);
	if (len < 0)
		return len;
	*block = RG_SPAN(reader->block, len);
	return 0;
}

/* A @size_field of 0 is a sparse block, which reads as @len zeros. */
static int read_block(struct reader *reader, sqfs_u32 size_field,
		      uint64_t offset, size_t len, struct rg_span *block)
{
	int error = 0;

	if (size_field)
		error = decompress_block(reader, size_field, offset, block);
	else
		*block = RG_SPAN(memset(reader->block, 0, len), len);
	return error ?: block->len == len ? 0 : SQFS_ERROR_CORRUPTED;
}

/*
 * libsquashfs's fragment reader is not used: in 1.2.0, its bounds check of the
 * offset can overflow.
 */
static int read_tail(struct reader *reader, const sqfs_inode_generic_t *inode,
		     size_t len, struct rg_span *tail)
{
	sqfs_fragment_t fragment;
	struct rg_span block;
	sqfs_u32 index, fragment_offset;
	int error;

	sqfs_inode_get_frag_location(inode, &index, &fragment_offset);
	error = sqfs_frag_table_lookup(reader->fragments, index, &fragment);
	if (!error)
		error = decompress_block(reader, fragment.size,
					 fragment.start_offset, &block);
	if (error)
		return error;
	if (!has_range(block, fragment_offset, len))
		return SQFS_ERROR_OUT_OF_BOUNDS;
	*tail = RG_SPAN(block.data + fragment_offset, len);
	return 0;
}

static int hash_file(struct reader *reader, const sqfs_inode_generic_t *inode,
		     uint8_t digest[RG_DIGEST_SIZE])
{
	const size_t block_count = sqfs_inode_get_file_block_count(inode);
	const size_t block_size = reader->volume.super.block_size;
	rg_autosha256 struct rg_sha256 hash = { 0 };
	sqfs_u64 offset, remaining;
	sqfs_u32 fragment, fragment_offset;

	sqfs_inode_get_file_block_start(inode, &offset);
	sqfs_inode_get_file_size(inode, &remaining);
	sqfs_inode_get_frag_location(inode, &fragment, &fragment_offset);
	/*
	 * Require the kernel's block count. libsquashfs's count also depends on
	 * the fragment offset.
	 */
	if (block_count != remaining / block_size + (fragment == NO_FRAGMENT &&
						     remaining % block_size))
		return rg_squashfs_convert_error(SQFS_ERROR_CORRUPTED);
	for (size_t i = 0; remaining; i++) {
		const size_t len = MIN(remaining, block_size);
		struct rg_span block;
		int error;

		if (i < block_count) {
			error = read_block(reader, inode->extra[i], offset, len,
					   &block);
			offset += SQFS_ON_DISK_BLOCK_SIZE(inode->extra[i]);
		} else {
			error = read_tail(reader, inode, len, &block);
		}
		if (error)
			return rg_squashfs_convert_error(error);
		rg_sha256_add(&hash, block);
		rg_progress_add(&reader->progress, len);
		remaining -= len;
	}
	rg_sha256_peek_digest(digest, &hash);
	return 0;
}

static int compare_paths(const void *left, const void *right)
{
	return strcmp(((const struct file_entry *)left)->path,
		      ((const struct file_entry *)right)->path);
}

static int hash_directory(struct reader *reader, uint8_t digest[RG_DIGEST_SIZE])
{
	rg_autobuf struct rg_buf lines = { 0 };

	if (!reader->file_count)
		return rg_set_error(-ENOENT, "the directory holds no file");
	qsort(reader->files, reader->file_count, sizeof(struct file_entry),
	      compare_paths);
	for (size_t i = 0; i < reader->file_count; i++) {
		const struct file_entry *file_entry = &reader->files[i];
		uint8_t file_digest[RG_DIGEST_SIZE];
		const int ret =
			hash_file(reader, file_entry->inode, file_digest);

		if (ret)
			return ret;
		rg_buf_printf(&lines, "%s  %s\n", RG_HEX(file_digest),
			      file_entry->path);
	}
	rg_sha256(digest, rg_buf_to_span(&lines));
	return 0;
}

int squashfs_compute_digest(struct rg_span image, const char *path,
			    uint8_t digest[RG_DIGEST_SIZE])
{
	RG_CLEANUP(reader_free)
	struct reader reader = { 0 };
	int ret = open_volume(&reader, image);
	const struct rg_squashfs_node *node;

	if (ret)
		return ret;
	node = rg_squashfs_find(&reader.volume, path);
	if (!node)
		return rg_set_error(
			-ENOENT,
			"no such file, or the path has a symbolic link");
	ret = collect_files(&reader, node, "");
	if (ret)
		return ret;
	reader.progress =
		rg_progress_start(reader.total_size, "Hashing the model");
	if (S_ISDIR(node->inode->base.mode))
		return hash_directory(&reader, digest);
	return hash_file(&reader, node->inode, digest);
}

/* SPDX-License-Identifier: Apache-2.0 */
/* Lists every name and inode in an untrusted squashfs. */
#ifndef RELGATE_VOLUME_SQUASHFS_LIST_H
#define RELGATE_VOLUME_SQUASHFS_LIST_H

#include <sqfs/inode.h>
#include <sqfs/io.h>
#include <sqfs/super.h>

#include "lib/base/base.h"

struct rg_squashfs_node {
	char *name;
	sqfs_inode_generic_t *inode;
	size_t first_child, child_count; /* a range of rg_squashfs.nodes */
};

struct rg_squashfs {
	sqfs_file_t file; /* first: the library passes it to callbacks */
	struct rg_span image;
	sqfs_super_t super;
	sqfs_compressor_t *decompressor;
	/*
	 * Breadth first. A directory's children are adjacent, sorted by name.
	 */
	struct rg_squashfs_node *nodes;
	size_t node_count, capacity;
	/* Set by the caller, to bound time and memory. 0 means no limit. */
	size_t node_limit;
	uint64_t metadata_read_limit; /* a metadata block takes two reads */
	uint64_t metadata_read_count;
};

/**
 * rg_squashfs_open() - List a file system without mounting it.
 * @squashfs: Zeroed, except for its limits. Close it whatever the result.
 * @image: The file system, which outlives @squashfs.
 *
 * Return: 0; -EBADMSG if @image is malformed, or the kernel could resolve a
 * name to an inode that the list lacks; -E2BIG if a limit is exceeded.
 */
int rg_squashfs_open(struct rg_squashfs *squashfs, struct rg_span image);

/**
 * rg_squashfs_close() - Free what rg_squashfs_open() allocated.
 * @squashfs: The list.
 */
void rg_squashfs_close(struct rg_squashfs *squashfs);

/**
 * rg_squashfs_find() - Look a path up, following no symbolic link.
 * @squashfs: An open list.
 * @path: Relative to the file system's root.
 *
 * Return: The node, or NULL.
 */
const struct rg_squashfs_node *
rg_squashfs_find(const struct rg_squashfs *squashfs, const char *path);

/**
 * rg_squashfs_convert_error() - Convert a result of libsquashfs.
 * @error: 0 or an SQFS_ERROR value.
 *
 * Return: 0 or -EBADMSG.
 */
int rg_squashfs_convert_error(int error);

#endif

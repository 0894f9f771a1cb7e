// SPDX-License-Identifier: Apache-2.0
/*
 * Lists a squashfs, and rejects one in which the kernel could resolve a name to
 * a different file. libsquashfs's own traversal does not check that, and has no
 * resource limits.
 */
#include <inttypes.h>
#include <limits.h>
#include <sqfs/block.h>
#include <sqfs/compressor.h>
#include <sqfs/dir.h>
#include <sqfs/error.h>
#include <sqfs/meta_reader.h>
#include <sqfs/super.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#include "squashfs_list.h"

/* The bytes that a directory's size includes for "." and "..". */
#define DOT_ENTRIES_SIZE 3

struct walk {
	struct rg_squashfs *squashfs;
	const sqfs_super_t *super;
	sqfs_meta_reader_t *inodes, *entries;
};

/*
 * A position in a directory's entries, which are in runs with one header each.
 */
struct directory_cursor {
	uint64_t block, offset, size;
	uint64_t consumed_size;
	struct rg_span index; /* the index entries not yet checked */
	const char *last_name;
};

/*
 * The kernel caches inodes by number, so of two inodes with one number it could
 * return either. Require the breadth-first numbering of squashfs_write(), which
 * also excludes a loop and a directory that is listed twice.
 */
static int add_node(struct walk *walk, const char *name, uint32_t number,
		    uint64_t block, size_t offset)
{
	struct rg_squashfs *squashfs = walk->squashfs;
	sqfs_inode_generic_t *inode;
	const int error = sqfs_meta_reader_read_inode(walk->inodes, walk->super,
						      block, offset, &inode);

	if (error)
		return error;
	if (squashfs->node_count == squashfs->capacity) {
		squashfs->capacity = 2 * squashfs->capacity + 1;
		squashfs->nodes = rg_realloc_array(squashfs->nodes,
						   squashfs->capacity,
						   sizeof(*squashfs->nodes));
	}
	squashfs->nodes[squashfs->node_count++] =
		(struct rg_squashfs_node){ .name = rg_strdup(name),
					   .inode = inode };
	if (squashfs->node_limit && squashfs->node_count > squashfs->node_limit)
		return SQFS_ERROR_OVERFLOW;
	if (number != squashfs->node_count ||
	    inode->base.inode_number != number)
		return SQFS_ERROR_CORRUPTED;
	return 0;
}

static bool is_valid_name(const char *name, size_t len)
{
	return len <= NAME_MAX && strcspn(name, "/") == len &&
	       strcmp(name, ".") && strcmp(name, "..");
}

static int read_entry(struct walk *walk, struct directory_cursor *directory,
		      const sqfs_dir_header_t *header)
{
	rg_autofree sqfs_dir_entry_t *entry = NULL;
	int error = sqfs_meta_reader_read_dir_ent(walk->entries, &entry);
	const char *name;

	if (error)
		return error;
	name = (const char *)entry->name;
	directory->consumed_size += sizeof(*entry) + entry->size + 1;
	if (directory->consumed_size + DOT_ENTRIES_SIZE > directory->size ||
	    !is_valid_name(name, entry->size + 1) ||
	    strcmp(directory->last_name, name) >= 0)
		return SQFS_ERROR_CORRUPTED;
	error = add_node(walk, name, header->inode_number + entry->inode_diff,
			 header->start_block, entry->offset);
	if (!error)
		directory->last_name =
			walk->squashfs->nodes[walk->squashfs->node_count - 1]
				.name;
	return error;
}

/*
 * The kernel's lookup seeks by the directory index. If the next index entry
 * refers to the run of @header, check that it leads to that same header.
 */
static int check_index(struct walk *walk, struct directory_cursor *directory,
		       const sqfs_dir_header_t *header)
{
	sqfs_u64 block, indexed_block;
	size_t offset, indexed_offset, len;
	sqfs_dir_header_t indexed_header;
	sqfs_dir_index_t index_entry;
	int error;

	if (directory->index.len < sizeof(index_entry))
		return 0;
	memcpy(&index_entry, directory->index.data, sizeof(index_entry));
	if (index_entry.index != directory->consumed_size)
		return 0;
	len = sizeof(index_entry) + index_entry.size + 1;
	if (len > directory->index.len)
		return SQFS_ERROR_CORRUPTED;
	directory->index = RG_SPAN(directory->index.data + len,
				   directory->index.len - len);

	sqfs_meta_reader_get_position(walk->entries, &block, &offset);
	error = sqfs_meta_reader_seek(
		walk->entries,
		walk->super->directory_table_start + index_entry.start_block,
		(directory->offset + index_entry.index) % SQFS_META_BLOCK_SIZE);
	error = error ?:
			sqfs_meta_reader_read_dir_header(walk->entries,
							 &indexed_header);
	if (error)
		return error;
	sqfs_meta_reader_get_position(walk->entries, &indexed_block,
				      &indexed_offset);
	if (block != indexed_block || offset != indexed_offset ||
	    memcmp(header, &indexed_header, sizeof(indexed_header)))
		return SQFS_ERROR_CORRUPTED;
	return 0;
}

static int read_run(struct walk *walk, struct directory_cursor *directory)
{
	sqfs_dir_header_t header;
	int error = sqfs_meta_reader_read_dir_header(walk->entries, &header);

	error = error ?: check_index(walk, directory, &header);
	directory->consumed_size += sizeof(header);
	for (size_t i = 0; !error && i <= header.count; i++)
		error = read_entry(walk, directory, &header);
	return error;
}

static struct directory_cursor init_cursor(const sqfs_inode_generic_t *inode)
{
	const sqfs_inode_dir_ext_t *extended = &inode->data.dir_ext;
	const sqfs_inode_dir_t *basic = &inode->data.dir;

	if (inode->base.type == SQFS_INODE_DIR)
		return (struct directory_cursor){ basic->start_block,
						  basic->offset, basic->size,
						  .last_name = "" };
	return (struct directory_cursor){
		extended->start_block, extended->offset, extended->size,
		.index = RG_SPAN(inode->extra, inode->payload_bytes_used),
		.last_name = ""
	};
}

static int read_directory(struct walk *walk, struct directory_cursor directory)
{
	int error = 0;

	if (directory.size > DOT_ENTRIES_SIZE)
		error = sqfs_meta_reader_seek(
			walk->entries,
			walk->super->directory_table_start + directory.block,
			directory.offset);
	while (!error &&
	       directory.consumed_size + DOT_ENTRIES_SIZE < directory.size)
		error = read_run(walk, &directory);
	return error ?: directory.index.len ? SQFS_ERROR_CORRUPTED : 0;
}

static int read_nodes(struct rg_squashfs *squashfs)
{
	const sqfs_super_t *super = &squashfs->super;
	sqfs_compressor_t *decompressor = squashfs->decompressor;
	sqfs_file_t *file = &squashfs->file;
	struct walk walk = { .squashfs = squashfs, .super = super };
	int error;

	walk.inodes = sqfs_meta_reader_create(file, decompressor,
					      super->inode_table_start,
					      super->directory_table_start);
	walk.entries = sqfs_meta_reader_create(file, decompressor,
					       super->directory_table_start,
					       super->id_table_start);
	if (!walk.inodes || !walk.entries)
		rg_die("out of memory");
	error = add_node(&walk, "", 1, super->root_inode_ref >> 16,
			 super->root_inode_ref & UINT16_MAX);
	for (size_t i = 0; !error && i < squashfs->node_count; i++) {
		const sqfs_inode_generic_t *inode = squashfs->nodes[i].inode;
		const size_t first = squashfs->node_count;

		if (S_ISDIR(inode->base.mode))
			error = read_directory(&walk, init_cursor(inode));
		squashfs->nodes[i].first_child = first;
		squashfs->nodes[i].child_count = squashfs->node_count - first;
	}
	sqfs_destroy(walk.entries);
	sqfs_destroy(walk.inodes);
	return error;
}

static bool exceeds_read_limit(const struct rg_squashfs *squashfs)
{
	return squashfs->metadata_read_limit &&
	       squashfs->metadata_read_count > squashfs->metadata_read_limit;
}

static int read_at(sqfs_file_t *file, sqfs_u64 offset, void *out, size_t len)
{
	struct rg_squashfs *squashfs = (struct rg_squashfs *)file;
	const struct rg_span image = squashfs->image;

	squashfs->metadata_read_count++;
	if (offset > image.len || len > image.len - offset ||
	    exceeds_read_limit(squashfs))
		return SQFS_ERROR_OUT_OF_BOUNDS;
	memcpy(out, image.data + offset, len);
	return 0;
}

static sqfs_u64 get_size(const sqfs_file_t *file)
{
	return ((const struct rg_squashfs *)file)->image.len;
}

int rg_squashfs_convert_error(int error)
{
	if (error)
		return rg_set_error(
			-EBADMSG,
			"the volume is damaged (libsquashfs error %d)", error);
	return 0;
}

int rg_squashfs_open(struct rg_squashfs *squashfs, struct rg_span image)
{
	const sqfs_super_t *super = &squashfs->super;
	sqfs_compressor_config_t config;
	int error;

	squashfs->file =
		(sqfs_file_t){ .read_at = read_at, .get_size = get_size };
	squashfs->image = image;
	error = sqfs_super_read(&squashfs->super, &squashfs->file);
	if (!error)
		error = sqfs_compressor_config_init(&config,
						    super->compression_id,
						    super->block_size,
						    SQFS_COMP_FLAG_UNCOMPRESS);
	error = error ?:
			sqfs_compressor_create(&config,
					       &squashfs->decompressor);
	error = error ?: read_nodes(squashfs);
	if (squashfs->node_limit && squashfs->node_count > squashfs->node_limit)
		return rg_set_error(
			-E2BIG, "the volume has over %zu files and directories",
			squashfs->node_limit);
	if (exceeds_read_limit(squashfs))
		return rg_set_error(-E2BIG,
				    "listing the volume takes over %" PRIu64
				    " metadata reads",
				    squashfs->metadata_read_limit);
	return rg_squashfs_convert_error(error);
}

void rg_squashfs_close(struct rg_squashfs *squashfs)
{
	for (size_t i = 0; i < squashfs->node_count; i++) {
		free(squashfs->nodes[i].name);
		free(squashfs->nodes[i].inode);
	}
	free(squashfs->nodes);
	sqfs_destroy(squashfs->decompressor);
}

static int compare_name(const void *name, const void *node)
{
	return strcmp(name, ((const struct rg_squashfs_node *)node)->name);
}

const struct rg_squashfs_node *
rg_squashfs_find(const struct rg_squashfs *squashfs, const char *path)
{
	rg_autofree char *copy = rg_strdup(path);
	const struct rg_squashfs_node *node = squashfs->nodes;
	char *rest = copy, *name;

	while (node && (name = strsep(&rest, "/")))
		if (*name)
			node = bsearch(name,
				       squashfs->nodes + node->first_child,
				       node->child_count, sizeof(*node),
				       compare_name);
	return node;
}

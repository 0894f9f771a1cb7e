// SPDX-License-Identifier: Apache-2.0
/* Writes a tree as a reproducible squashfs. */
#include <fcntl.h>
#include <sqfs/block_processor.h>
#include <sqfs/block_writer.h>
#include <sqfs/compressor.h>
#include <sqfs/dir_writer.h>
#include <sqfs/error.h>
#include <sqfs/frag_table.h>
#include <sqfs/id_table.h>
#include <sqfs/inode.h>
#include <sqfs/io.h>
#include <sqfs/meta_writer.h>
#include <sqfs/super.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>
#include <sys/stat.h>
#include <sys/sysinfo.h>
#include <unistd.h>

#include "lib/cli/progress.h"
#include "lib/node/layout.h"

#include "squashfs.h"

#define DATA_BLOCK_SIZE ((size_t)SQFS_DEFAULT_BLOCK_SIZE)
#define THREADS_MAX 8
#define BLOCKS_IN_FLIGHT 64
#define NO_XATTRS UINT32_MAX

/*
 * Items are in breadth-first order, so a directory's children are adjacent and
 * follow it.
 */
struct item {
	const struct node *node;
	size_t parent, first_child;
	sqfs_inode_generic_t *inode;
	sqfs_u64 reference; /* where the inode was written */
};

struct writer {
	struct item *items;
	size_t item_count;
	uint64_t total_size;
	const char
		*source_path; /* of @source_fd; an archive's files share it */
	int source_fd;

	sqfs_super_t super;
	sqfs_file_t *file;
	sqfs_compressor_t *compressor, *decompressor;
	sqfs_block_writer_t *block_writer;
	sqfs_frag_table_t *fragments;
	sqfs_block_processor_t *block_processor;
	sqfs_id_table_t *ids;
	sqfs_meta_writer_t *inodes, *directory_table;
	sqfs_dir_writer_t *directory_writer;
};

static void writer_free(struct writer *writer)
{
	void *const objects[] = {
		writer->directory_writer, writer->directory_table,
		writer->inodes,		  writer->ids,
		writer->block_processor,  writer->fragments,
		writer->block_writer,	  writer->decompressor,
		writer->compressor,	  writer->file
	};

	for (size_t i = 0; i < ARRAY_SIZE(objects); i++)
		sqfs_destroy(objects[i]);
	for (size_t i = 0; i < writer->item_count; i++)
		free(writer->items[i].inode);
	free(writer->items);
	rg_closep(&writer->source_fd);
}

static int convert_error(int error)
{
	if (error == SQFS_ERROR_IO)
		return scratch_set_write_error();
	if (error < 0)
		return rg_set_error(-EIO, "libsquashfs failed with error %d",
				    error);
	return 0;
}

static void *check_allocation(void *object)
{
	if (!object)
		rg_die("out of memory");
	return object;
}

static size_t count_nodes(const struct node *node)
{
	size_t count = 1;

	for (size_t i = 0; i < node->child_count; i++)
		count += count_nodes(node->children[i]);
	return count;
}

static void list_items(struct writer *writer, const struct node *root)
{
	writer->items = rg_zalloc(count_nodes(root) * sizeof(struct item));
	writer->items[writer->item_count++].node = root;
	for (size_t index = 0; index < writer->item_count; index++) {
		const struct node *node = writer->items[index].node;

		writer->total_size += node->attributes.content.size;
		writer->items[index].first_child = writer->item_count;
		for (size_t i = 0; i < node->child_count; i++)
			writer->items[writer->item_count++] =
				(struct item){ node->children[i],
					       .parent = index };
	}
}

/* LZ4 is fast to decompress, which a node does again at every boot. */
static int create_compressor(sqfs_u16 flags, sqfs_compressor_t **out)
{
	sqfs_compressor_config_t config;

	return sqfs_compressor_config_init(&config, SQFS_COMP_LZ4, DATA_BLOCK_SIZE, flags) ?:
		       sqfs_compressor_create(&config, out);
}

static int write_superblock(struct writer *writer, const char *path)
{
	int error;

	writer->file = sqfs_open_file(path, SQFS_FILE_OPEN_OVERWRITE);
	if (!writer->file)
		return SQFS_ERROR_IO;
	error = create_compressor(0, &writer->compressor) ?:
			create_compressor(SQFS_COMP_FLAG_UNCOMPRESS,
					  &writer->decompressor);
	if (!error)
		error = sqfs_super_init(&writer->super, DATA_BLOCK_SIZE, 0,
					SQFS_COMP_LZ4);
	writer->super.flags |= SQFS_FLAG_COMPRESSOR_OPTIONS;
	error = error ?: sqfs_super_write(&writer->super, writer->file);
	return error ?:
		       writer->compressor->write_options(writer->compressor,
							 writer->file);
}

static int create_block_processor(struct writer *writer)
{
	/*
	 * With .file and .uncmp, deduplication compares bytes, not just hashes.
	 */
	sqfs_block_processor_desc_t description = {
		.size = sizeof(description),
		.max_block_size = DATA_BLOCK_SIZE,
		.num_workers = MIN(get_nprocs(), THREADS_MAX),
		.max_backlog = BLOCKS_IN_FLIGHT,
		.cmp = writer->compressor,
		.file = writer->file,
		.uncmp = writer->decompressor,
	};

	description.wr = writer->block_writer = check_allocation(
		sqfs_block_writer_create(writer->file, RG_LAYOUT_BLOCK_SIZE,
					 0));
	description.tbl = writer->fragments =
		check_allocation(sqfs_frag_table_create(0));
	return sqfs_block_processor_create_ex(&description,
					      &writer->block_processor);
}

static int append_content(struct writer *writer, struct extent remaining,
			  struct rg_progress *progress)
{
	static uint8_t chunk[DATA_BLOCK_SIZE];
	int ret = 0;

	if (writer->source_path != remaining.path) {
		rg_closep(&writer->source_fd);
		writer->source_fd = open(remaining.path, O_RDONLY | O_CLOEXEC);
		writer->source_path = remaining.path;
	}
	if (writer->source_fd < 0)
		return rg_set_system_error("cannot open %s", remaining.path);
	while (!ret && remaining.size) {
		const ssize_t len =
			pread(writer->source_fd, chunk,
			      MIN((size_t)remaining.size, sizeof(chunk)),
			      remaining.offset);

		if (len < 0)
			return rg_set_system_error("cannot read %s",
						   remaining.path);
		if (!len)
			return rg_set_error(-ENODATA, "%s is truncated",
					    remaining.path);
		ret = convert_error(sqfs_block_processor_append(
			writer->block_processor, chunk, len));
		remaining.offset += len;
		remaining.size -= len;
		rg_progress_add(progress, len);
	}
	return ret;
}

static int write_contents(struct writer *writer, const char *mount)
{
	rg_autoprogress struct rg_progress progress =
		rg_progress_start(writer->total_size, "Packing %s", mount);
	int ret = convert_error(create_block_processor(writer));

	for (size_t i = 0; !ret && i < writer->item_count; i++) {
		struct item *item = &writer->items[i];

		if (!S_ISREG(item->node->attributes.mode))
			continue;
		ret = convert_error(sqfs_block_processor_begin_file(
			writer->block_processor, &item->inode, NULL, 0));
		ret = ret   ?:
			      append_content(writer,
					     item->node->attributes.content,
					     &progress);
		ret = ret   ?:
			      convert_error(sqfs_block_processor_end_file(
				      writer->block_processor));
	}
	return ret   ?:
		       convert_error(sqfs_block_processor_finish(
			       writer->block_processor));
}

static sqfs_inode_generic_t *new_symlink_inode(const char *target)
{
	const size_t len = strlen(target);
	sqfs_inode_generic_t *inode = rg_zalloc(sizeof(*inode) + len + 1);

	inode->base.type = SQFS_INODE_SLINK;
	inode->data.slink = (sqfs_inode_slink_t){ 1, len };
	memcpy(inode->extra, target, len + 1);
	return inode;
}

/* squashfs_list.c accepts no other numbering. */
static sqfs_u32 get_inode_number(size_t index)
{
	return index + 1;
}

static int write_directory(struct writer *writer, struct item *directory)
{
	int error = sqfs_dir_writer_begin(writer->directory_writer, 0);

	for (size_t i = 0; !error && i < directory->node->child_count; i++) {
		const size_t index = directory->first_child + i;
		const struct item *child = &writer->items[index];

		error = sqfs_dir_writer_add_entry(writer->directory_writer,
						  child->node->name,
						  get_inode_number(index),
						  child->reference,
						  child->node->attributes.mode);
	}
	error = error ?: sqfs_dir_writer_end(writer->directory_writer);
	if (!error)
		directory->inode =
			check_allocation(sqfs_dir_writer_create_inode(
				writer->directory_writer, 0, NO_XATTRS,
				get_inode_number(directory->parent)));
	return error;
}

static int write_inode(struct writer *writer, size_t index)
{
	struct item *item = &writer->items[index];
	const struct file_attributes *attributes = &item->node->attributes;
	int error = S_ISDIR(attributes->mode) ? write_directory(writer, item) :
						0;
	sqfs_inode_t *base;
	sqfs_u32 offset;
	sqfs_u64 block;

	if (error)
		return error;
	if (S_ISLNK(attributes->mode))
		item->inode = new_symlink_inode(attributes->target);
	if (item->inode->base.type == SQFS_INODE_EXT_FILE)
		item->inode->data.file_ext.nlink = 1;
	base = &item->inode->base;
	base->mode = attributes->mode;
	base->mod_time = MIN(MAX(attributes->mtime, 0), UINT32_MAX);
	base->inode_number = get_inode_number(index);
	error = sqfs_id_table_id_to_index(writer->ids, attributes->uid, &base->uid_idx) ?:
			sqfs_id_table_id_to_index(writer->ids, attributes->gid,
						  &base->gid_idx);
	sqfs_meta_writer_get_position(writer->inodes, &block, &offset);
	item->reference = block << 16 | offset;
	return error ?:
		       sqfs_meta_writer_write_inode(writer->inodes,
						    item->inode);
}

static int write_tables(struct writer *writer)
{
	sqfs_super_t *super = &writer->super;
	sqfs_compressor_t *compressor = writer->compressor;
	sqfs_file_t *file = writer->file;
	int error = 0;

	writer->ids = check_allocation(sqfs_id_table_create(0));
	writer->inodes =
		check_allocation(sqfs_meta_writer_create(file, compressor, 0));
	writer->directory_table = check_allocation(sqfs_meta_writer_create(
		file, compressor, SQFS_META_WRITER_KEEP_IN_MEMORY));
	writer->directory_writer = check_allocation(
		sqfs_dir_writer_create(writer->directory_table, 0));

	super->inode_table_start = file->get_size(file);
	/* In reverse, because a directory needs its children's references. */
	for (size_t i = writer->item_count; !error && i > 0; i--)
		error = write_inode(writer, i - 1);
	error = error ?: sqfs_meta_writer_flush(writer->inodes);
	super->inode_count = writer->item_count;
	super->root_inode_ref = writer->items[0].reference;

	super->directory_table_start = file->get_size(file);
	error = error ?: sqfs_meta_writer_flush(writer->directory_table);
	error = error ?: sqfs_meta_write_write_to_file(writer->directory_table);
	error = error ?:
			sqfs_frag_table_write(writer->fragments, file, super,
					      compressor);
	error = error ?:
			sqfs_id_table_write(writer->ids, file, super,
					    compressor);
	super->bytes_used = file->get_size(file);
	error = error ?: sqfs_super_write(super, file);
	return error ?:
		       file->truncate(file, roundup(super->bytes_used,
						    RG_LAYOUT_BLOCK_SIZE));
}

int squashfs_write(const struct tree *tree, const struct scratch *image,
		   const char *mount)
{
	RG_CLEANUP(writer_free) struct writer writer = { .source_fd = -1 };
	int ret = convert_error(write_superblock(&writer, image->path));

	list_items(&writer, &tree->root);
	ret = ret ?: write_contents(&writer, mount);
	return ret ?: convert_error(write_tables(&writer));
}

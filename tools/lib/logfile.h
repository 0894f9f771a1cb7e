/* SPDX-License-Identifier: Apache-2.0 */
/* Internal interfaces of the log publisher. The caller holds the log's lock. */
#ifndef RELGATE_TOOLS_LOGFILE_H
#define RELGATE_TOOLS_LOGFILE_H

#include "lib/tlog/tiles.h"

#include "publish.h"

/* logfile.c */

/**
 * rg_logfile_write() - replace a file of the log atomically and durably
 * @directory: the log's directory
 * @path: relative to @directory; missing parents are created
 * @bytes: the contents; the file is world-readable
 *
 * Return: 0, or the errno of a failed file operation.
 */
int rg_logfile_write(const char *directory, const char *path,
		     struct rg_span bytes);

/**
 * rg_logfile_extend() - write the tiles for new entries
 * @tiles: the log at @from; its size is left unchanged
 * @from: the published revision
 * @entries: the new entries, in the format of an entry tile
 * @to: receives the new revision
 *
 * Return: 0, -EACCES if the existing tiles do not match @from, or an error of
 * rg_tiles_read_tile() or rg_logfile_write().
 */
int rg_logfile_extend(struct rg_tiles *tiles, const struct rg_revision *from,
		      struct rg_span entries, struct rg_revision *to);

/**
 * rg_logfile_prune() - delete the partial versions of tiles that became full
 * @directory: the log's directory
 * @from: the log's previous size
 * @to: the log's new size
 */
void rg_logfile_prune(const char *directory, uint64_t from, uint64_t to);

/* index_writer.c */

/**
 * rg_index_update() - add new entries to the index
 * @tiles: the log, whose size is the position of the first new entry
 * @entries: the new entries, in the format of an entry tile
 *
 * Idempotent, also after an interrupted update.
 *
 * Return: 0, or an error of rg_log_entry_decode(), rg_index_read_node() or
 * rg_logfile_write().
 */
int rg_index_update(const struct rg_tiles *tiles, struct rg_span entries);

/* cosign.c */

#define WITNESS_LIST_NAME "witnesses"

/**
 * rg_format_witness_list() - validate witnesses and format their list file
 * @list: the buffer to append the contents of WITNESS_LIST_NAME to
 * @tiles: the log, whose current witnesses are reused if @witnesses has none
 * @witnesses: the witnesses and the quorum
 *
 * Return: 0, -EINVAL, or an error from reading the current list.
 */
int rg_format_witness_list(struct rg_buf *list, const struct rg_tiles *tiles,
			   const struct rg_log_witnesses *witnesses);

/**
 * rg_collect_cosignatures() - have the log's witnesses cosign a checkpoint
 * @tiles: the log, whose size is that of @checkpoint
 * @old_size: the size that the witnesses most likely cosigned last
 * @checkpoint: the signed note, to which the cosignatures are appended
 *
 * Prints a warning for each witness that fails.
 *
 * Return: 0, -EAGAIN without a quorum, or an error from reading the list.
 */
int rg_collect_cosignatures(struct rg_tiles *tiles, uint64_t old_size,
			    struct rg_buf *checkpoint);

#endif

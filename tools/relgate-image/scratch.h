/* SPDX-License-Identifier: Apache-2.0 */
/* Anonymous temporary (scratch) files, and extents: byte ranges of files. */
#ifndef IMAGE_SCRATCH_H
#define IMAGE_SCRATCH_H

#include <sys/types.h>

#include "lib/cli/progress.h"

#define MIB ((off_t)1024 * 1024)

struct scratch {
	int fd;
	char path[40]; /* under /proc, so that other programs can open it too */
};

#define autoscratch RG_CLEANUP(scratch_close)

/**
 * scratch_open() - create an unlinked file in $TMPDIR, or else /var/tmp
 *
 * The kernel deletes the file however the process ends.
 *
 * Return: the file. Exits with RG_EXIT_USAGE if it cannot be created.
 */
struct scratch scratch_open(void);

/**
 * scratch_close() - close and thereby delete a scratch file
 * @scratch: the file
 */
void scratch_close(struct scratch *scratch);

/**
 * scratch_get_size() - get the size, and seek to the end
 * @scratch: the file
 *
 * Return: the size in bytes.
 */
off_t scratch_get_size(const struct scratch *scratch);

/**
 * scratch_write() - write at the current offset
 * @scratch: the file
 * @bytes: the data
 *
 * Return: 0, or an error of scratch_set_write_error().
 */
int scratch_write(const struct scratch *scratch, struct rg_span bytes);

/**
 * scratch_reserve() - extend a file with allocated zero blocks
 * @scratch: the file
 * @size: the minimum size
 *
 * Later writes to the new blocks cannot fail with ENOSPC.
 *
 * Return: 0, or an error of scratch_set_write_error().
 */
int scratch_reserve(const struct scratch *scratch, off_t size);

/**
 * scratch_set_write_error() - report errno as a failed scratch file write
 *
 * Also records the error for scratch_cli_fail().
 *
 * Return: a negative errno.
 */
int scratch_set_write_error(void);

/**
 * scratch_check_free_space() - detect ENOSPC after another program's write
 * @scratch: the file that the program wrote
 * @ret: the result of running the program
 *
 * Programs do not reliably report a full file system: mcopy exits with status
 * 0.
 *
 * Return: an error of scratch_set_write_error() if @scratch cannot grow by 1
 * MiB; otherwise @ret.
 */
int scratch_check_free_space(const struct scratch *scratch, int ret);

/**
 * scratch_cli_fail() - print the error that ends the command
 * @status: the exit status
 *
 * Like rg_cli_print_error(), but after a failed scratch file write it prints
 * only that error.
 *
 * Return: RG_EXIT_USAGE after such a write; otherwise @status.
 */
int scratch_cli_fail(int status);

/* A byte range of a file. @path is borrowed. */
struct extent {
	const char *path;
	off_t offset; /* a multiple of the page size */
	off_t size;
};

#define automap RG_CLEANUP(extent_unmap)

/**
 * scratch_get_extent() - describe the current contents of a scratch file
 * @scratch: the file, which must outlive the extent
 *
 * Return: the extent.
 */
struct extent scratch_get_extent(const struct scratch *scratch);

/**
 * extent_from_file() - describe a whole regular file
 * @path: the file; @extent borrows this string
 * @extent: receives the range
 *
 * Return: 0; -EINVAL if @path is not a regular file; or an error of stat().
 */
int extent_from_file(const char *path, struct extent *extent);

/**
 * extent_map() - map an extent read-only
 * @extent: the range
 * @bytes: receives the mapping, for extent_unmap(); empty after an error
 *
 * Return: 0; -ENODATA if the file ends before @extent does; or an error of
 * open() or mmap().
 */
int extent_map(struct extent extent, struct rg_span *bytes);

/**
 * extent_unmap() - release a mapping from extent_map()
 * @bytes: the mapping, which may be empty; reset to empty
 */
void extent_unmap(struct rg_span *bytes);

/**
 * extent_copy() - copy an extent to another file
 * @extent: the source
 * @fd: the destination
 * @offset: the offset in @fd
 * @progress: advanced by the bytes copied
 *
 * Return: 0; -ENODATA if the source ends before @extent does; or an I/O error.
 */
int extent_copy(struct extent extent, int fd, off_t offset,
		struct rg_progress *progress);

#endif

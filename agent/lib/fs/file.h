/* SPDX-License-Identifier: Apache-2.0 */
/* Reading and atomically replacing files; directories and paths. */
#ifndef RELGATE_FS_FILE_H
#define RELGATE_FS_FILE_H

#include <sys/types.h>

#include "lib/base/base.h"

/**
 * rg_file_read() - read a file or pipe to its end
 * @path: the file
 * @max: the size limit in bytes
 * @out: the contents are appended; partial on failure
 *
 * Return: 0, -EFBIG if the file exceeds @max, or the negative errno of open()
 * or read().
 */
int rg_file_read(const char *path, size_t max, struct rg_buf *out);

/**
 * rg_file_replace() - create or replace a file atomically and durably
 * @path: symbolic links are followed, but a dangling one is itself replaced
 * @bytes: the new contents
 * @mode: the permissions; the umask does not apply
 *
 * If the file system supports O_TMPFILE, a process that is killed while writing
 * leaves no temporary file. A pipe, a device, or the file open as standard
 * output or error is written in place.
 *
 * Return: 0, or the negative errno of the system call that failed.
 */
int rg_file_replace(const char *path, struct rg_span bytes, mode_t mode);

/**
 * rg_file_replace_with_callback() - like rg_file_replace(), with contents from
 *   a callback
 * @path: the file
 * @write_contents: writes to @fd. On failure it returns a negative errno and
 *   leaves errno set, as rg_write_all() does.
 * @user_data: passed to @write_contents
 * @mode: the permissions
 *
 * Return: 0 or a negative errno.
 */
int rg_file_replace_with_callback(const char *path,
				  int (*write_contents)(int fd,
							const void *user_data),
				  const void *user_data, mode_t mode);

/**
 * rg_file_check_writable() - predict whether rg_file_replace() can succeed
 * @path: the file, which is not modified
 *
 * Return: 0, -EISDIR, -ENOENT, or the negative errno of access().
 */
int rg_file_check_writable(const char *path);

/**
 * rg_file_check_distinct() - check that writing one path would not replace
 *   another
 * @output: the path to be written; may be NULL
 * @other: a path that the command also uses; may be NULL
 *
 * Return: 0, or -EEXIST if both name the same regular file, existing or not.
 */
int rg_file_check_distinct(const char *output, const char *other);

/**
 * rg_file_find_stdio_fd() - find the standard stream that a path refers to
 * @path: the path; a character device never matches
 *
 * Return: STDOUT_FILENO, STDERR_FILENO, or -1 for neither.
 */
int rg_file_find_stdio_fd(const char *path);

/**
 * rg_file_write_attribute() - write to a /proc or /sys file with one write()
 * @path: an existing file
 * @text: the value
 *
 * Return: 0, or the negative errno of open() or write().
 */
int rg_file_write_attribute(const char *path, const char *text);

/**
 * rg_write_all() - write a whole span, retrying after short writes and EINTR
 * @fd: a blocking descriptor
 * @bytes: the data
 *
 * Return: 0, or the negative errno of write().
 */
int rg_write_all(int fd, struct rg_span bytes);

/**
 * rg_create_directory() - create a directory and any missing parents
 * @path: an existing path is not an error
 * @mode: as for mkdir()
 *
 * Return: 0, or the negative errno of mkdir().
 */
int rg_create_directory(const char *path, mode_t mode);

/**
 * rg_lock_directory() - wait for an exclusive flock() on a directory
 * @path: the directory
 *
 * Return: a descriptor that the caller closes to unlock, or a negative errno.
 */
int rg_lock_directory(const char *path);

/**
 * rg_get_temp_directory() - get the directory for temporary files
 *
 * Return: $TMPDIR, or else /var/tmp, because /tmp is often backed by memory.
 */
const char *rg_get_temp_directory(void);

/**
 * rg_create_temp_file() - create an unlinked file in rg_get_temp_directory()
 *
 * Return: a read-write descriptor that the caller closes, or a negative errno.
 */
int rg_create_temp_file(void);

/**
 * rg_path_is_within() - compare two paths lexically
 * @path: a path
 * @directory: a path with no trailing slash
 *
 * Return: true if @path is @directory or is below it.
 */
bool rg_path_is_within(const char *path, const char *directory);

/**
 * rg_file_is_within() - compare two paths after resolving symbolic links
 * @path: a path whose last component need not exist
 * @directory: an existing directory
 *
 * Return: true if @path is @directory or is below it.
 */
bool rg_file_is_within(const char *path, const char *directory);

/**
 * rg_resolve_path_from_executable() - build a path from this program's
 *   directory
 * @relative: the path relative to that directory
 *
 * Return: the path, which the caller frees.
 */
char *rg_resolve_path_from_executable(const char *relative);

#endif

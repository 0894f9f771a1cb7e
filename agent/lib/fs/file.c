// SPDX-License-Identifier: Apache-2.0
/* Reading and atomically replacing files; directories and paths. */
#include <fcntl.h>
#include <libgen.h>
#include <signal.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include "file.h"

#define READ_SIZE ((size_t)16 * 1024)
#define PROC_SELF_FD "/proc/self/fd"

int rg_file_read(const char *path, size_t max, struct rg_buf *out)
{
	rg_autoclose int fd = open(path, O_RDONLY | O_CLOEXEC);
	size_t total = 0;

	if (fd < 0)
		return rg_set_system_error("cannot open %s", path);
	/* Pipes and /proc files report no size, so read until EOF. */
	while (total <= max) {
		const ssize_t len =
			read(fd, rg_buf_reserve(out, READ_SIZE), READ_SIZE);

		if (!len)
			return 0;
		if (len < 0 && errno == EINTR)
			continue;
		if (len < 0)
			return rg_set_system_error("cannot read %s", path);
		out->len += len;
		total += len;
	}
	return rg_set_error(-EFBIG, "%s is larger than the limit of %zu bytes",
			    path, max);
}

int rg_write_all(int fd, struct rg_span bytes)
{
	while (bytes.len) {
		const ssize_t len = write(fd, bytes.data, bytes.len);

		if (len < 0 && errno == EINTR)
			continue;
		if (len < 0)
			return rg_set_system_error("cannot write");
		bytes.data += len;
		bytes.len -= len;
	}
	return 0;
}

static int sync_parent_directory(const char *path)
{
	rg_autofree char *copy = rg_strdup(path);
	rg_autoclose int fd = open(dirname(copy), O_RDONLY | O_CLOEXEC);

	/* Tolerate a directory that is unreadable or lacks fsync(). */
	if (fd >= 0 && fsync(fd) && errno != EINVAL)
		return rg_set_system_error("cannot sync the directory of %s",
					   path);
	return 0;
}

static bool is_same_inode(const struct stat *a, const struct stat *b)
{
	return a->st_dev == b->st_dev && a->st_ino == b->st_ino;
}

int rg_file_find_stdio_fd(const char *path)
{
	struct stat file, stream;

	if (stat(path, &file) || S_ISCHR(file.st_mode))
		return -1;
	for (int fd = STDOUT_FILENO; fd <= STDERR_FILENO; fd++)
		if (!fstat(fd, &stream) && is_same_inode(&file, &stream))
			return fd;
	return -1;
}

/* For paths that need not exist: compares the parents and the base names. */
static bool would_be_same_file(const char *first, const char *other)
{
	const char *names[] = { first, other };
	struct stat directories[ARRAY_SIZE(names)];

	for (size_t i = 0; i < ARRAY_SIZE(names); i++) {
		const char *slash = strrchr(names[i], '/');
		rg_autofree char *copy = rg_strdup(names[i]);

		if (stat(dirname(copy), &directories[i]))
			return false;
		names[i] = slash ? slash + 1 : names[i];
	}
	return is_same_inode(directories, directories + 1) &&
	       !strcmp(names[0], names[1]);
}

int rg_file_check_distinct(const char *output, const char *other)
{
	struct stat output_status, other_status;

	if (!output || !other || rg_file_find_stdio_fd(output) >= 0)
		return 0;
	if (stat(output, &output_status) ?
		    would_be_same_file(output, other) :
		    S_ISREG(output_status.st_mode) &&
			    !stat(other, &other_status) &&
			    is_same_inode(&output_status, &other_status))
		return rg_set_error(
			-EEXIST,
			"writing %s would replace %s, which this command also uses",
			output, other);
	return 0;
}

static int write_span(int fd, const void *bytes)
{
	return rg_write_all(fd, *(const struct rg_span *)bytes);
}

int rg_file_replace(const char *path, struct rg_span bytes, mode_t mode)
{
	return rg_file_replace_with_callback(path, write_span, &bytes, mode);
}

/*
 * Opens an O_TMPFILE in the directory of @path. Returns -1 if that is not
 * supported, as on NFS and 9p.
 */
static int open_tmpfile(const char *path)
{
	rg_autofree char *copy = rg_strdup(path);

	/* Without privileges, linkat() can name the file only through /proc. */
	if (access(PROC_SELF_FD, X_OK))
		return -1;
	return open(dirname(copy), O_TMPFILE | O_RDWR | O_CLOEXEC, 0600);
}

/* Returns 0 or -errno, and does not set the error message. */
static int rename_or_unlink(const char *temp_path, const char *path)
{
	const int ret = rename(temp_path, path) ? -errno : 0;

	if (ret)
		unlink(temp_path);
	return ret;
}

/*
 * Names an O_TMPFILE @path. linkat() cannot replace an existing file, so that
 * case links a temporary name and renames it, with signals blocked in between.
 * Returns 0 or -errno, and does not set the error message.
 */
static int link_tmpfile(int fd, const char *path)
{
	rg_autofree char *fd_path = rg_asprintf(PROC_SELF_FD "/%d", fd);
	rg_autofree char *temp_path = NULL;
	struct stat status;
	sigset_t all_signals, old_mask;
	int ret;

	if (!linkat(AT_FDCWD, fd_path, AT_FDCWD, path, AT_SYMLINK_FOLLOW))
		return 0;
	if (errno != EEXIST || fstat(fd, &status))
		return -errno;
	temp_path = rg_asprintf("%s.%jx", path, (uintmax_t)status.st_ino);
	sigfillset(&all_signals);
	sigprocmask(SIG_BLOCK, &all_signals, &old_mask);
	if (linkat(AT_FDCWD, fd_path, AT_FDCWD, temp_path, AT_SYMLINK_FOLLOW))
		ret = -errno;
	else
		ret = rename_or_unlink(temp_path, path);
	sigprocmask(SIG_SETMASK, &old_mask, NULL);
	return ret;
}

/* Returns 0 or -errno; the caller sets the error message. */
static int replace_regular_file(const char *path,
				int (*write_contents)(int fd,
						      const void *user_data),
				const void *user_data, mode_t mode)
{
	rg_autoclose int fd = open_tmpfile(path);
	rg_autofree char *temp_path = NULL;
	int ret;

	if (fd < 0) {
		temp_path = rg_asprintf("%s.XXXXXX", path);
		fd = mkostemp(temp_path, O_CLOEXEC);
	}
	if (fd < 0)
		return -errno;
	ret = fchmod(fd, mode) ? -errno : write_contents(fd, user_data);
	if (!ret && fsync(fd))
		ret = -errno;
	if (!ret)
		return temp_path ? rename_or_unlink(temp_path, path) :
				   link_tmpfile(fd, path);
	if (temp_path)
		unlink(temp_path);
	return ret;
}

int rg_file_replace_with_callback(const char *path,
				  int (*write_contents)(int fd,
							const void *user_data),
				  const void *user_data, mode_t mode)
{
	rg_autofree char *real_path = realpath(path, NULL);
	const int stream = rg_file_find_stdio_fd(path);
	rg_autoclose int fd = -1;
	struct stat status;

	/* rename() would replace a pipe, or the file behind /dev/stdout. */
	if (stream >= 0 || (!stat(path, &status) && !S_ISREG(status.st_mode))) {
		fd = stream >= 0 ? dup(stream) :
				   open(path, O_WRONLY | O_CLOEXEC);
		if (fd < 0 || write_contents(fd, user_data))
			return rg_set_system_error("cannot write %s", path);
		return 0;
	}
	errno = -replace_regular_file(real_path ?: path, write_contents,
				      user_data, mode);
	if (errno)
		return rg_set_system_error("cannot write %s", path);
	return sync_parent_directory(real_path ?: path);
}

int rg_file_check_writable(const char *path)
{
	rg_autofree char *real_path = realpath(path, NULL);
	rg_autofree char *copy = rg_strdup(real_path ? real_path : path);
	struct stat status;

	if (rg_file_find_stdio_fd(path) >= 0)
		return 0;
	if (!stat(path, &status) && !S_ISREG(status.st_mode)) {
		if (S_ISDIR(status.st_mode))
			errno = EISDIR;
		else if (!access(path, W_OK))
			return 0;
	} else if (!*path || path[strlen(path) - 1] == '/') {
		errno = ENOENT;
	} else if (!access(dirname(copy), W_OK | X_OK)) {
		return 0;
	}
	return rg_set_system_error("cannot write %s", path);
}

int rg_file_write_attribute(const char *path, const char *text)
{
	rg_autoclose int fd = open(path, O_WRONLY | O_CLOEXEC);

	if (fd < 0 || write(fd, text, strlen(text)) < 0)
		return rg_set_system_error("cannot write \"%s\" to %s", text,
					   path);
	return 0;
}

int rg_create_directory(const char *path, mode_t mode)
{
	rg_autofree char *copy = NULL;
	int ret;

	if (!mkdir(path, mode) || errno == EEXIST)
		return 0;
	if (errno == ENOENT && *path) {
		copy = rg_strdup(path);
		ret = rg_create_directory(dirname(copy), mode);
		if (ret || !mkdir(path, mode) || errno == EEXIST)
			return ret;
	}
	return rg_set_system_error("cannot create the directory %s", path);
}

int rg_lock_directory(const char *path)
{
	int fd = open(path, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
	int ret;

	if (fd >= 0 && !flock(fd, LOCK_EX))
		return fd;
	ret = rg_set_system_error("cannot lock the directory %s", path);
	rg_closep(&fd);
	return ret;
}

const char *rg_get_temp_directory(void)
{
	const char *directory = secure_getenv("TMPDIR");

	return directory && *directory ? directory : "/var/tmp";
}

int rg_create_temp_file(void)
{
	const char *directory = rg_get_temp_directory();
	rg_autofree char *name = rg_asprintf("%s/relgate.XXXXXX", directory);
	int fd = open_tmpfile(name);

	if (fd >= 0)
		return fd;
	fd = mkostemp(name, O_CLOEXEC);
	if (fd < 0)
		return rg_set_system_error(
			"cannot create a file in %s (set TMPDIR to use another directory)",
			directory);
	unlink(name);
	return fd;
}

/* Like realpath(), but the last component need not exist. */
static char *resolve_path(const char *path)
{
	const char *slash = strrchr(path, '/');
	rg_autofree char *copy = rg_strdup(path);
	rg_autofree char *directory = NULL;
	char *real_path = realpath(path, NULL);

	if (real_path)
		return real_path;
	directory = realpath(dirname(copy), NULL);
	if (!directory)
		return NULL;
	return rg_asprintf("%s/%s", directory[1] ? directory : "",
			   slash ? slash + 1 : path);
}

bool rg_file_is_within(const char *path, const char *directory)
{
	rg_autofree char *real_path = resolve_path(path);
	rg_autofree char *real_directory = realpath(directory, NULL);

	/* "/" contains every path, but rg_path_is_within() does not take it. */
	return real_path && real_directory &&
	       (!real_directory[1] ||
		rg_path_is_within(real_path, real_directory));
}

bool rg_path_is_within(const char *path, const char *directory)
{
	const size_t len = strlen(directory);

	return !strncmp(path, directory, len) &&
	       (!path[len] || path[len] == '/');
}

char *rg_resolve_path_from_executable(const char *relative)
{
	rg_autofree char *executable = realpath("/proc/self/exe", NULL);

	if (!executable)
		rg_die("cannot find this program's file: %m");
	return rg_asprintf("%s/%s", dirname(executable), relative);
}

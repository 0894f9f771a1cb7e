// SPDX-License-Identifier: Apache-2.0
/* Anonymous temporary (scratch) files, and extents: byte ranges of files. */
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/param.h>
#include <sys/sendfile.h>
#include <sys/stat.h>
#include <unistd.h>

#include "lib/cli/cli.h"
#include "lib/fs/file.h"

#include "scratch.h"

#define COPY_CHUNK_SIZE (8 * MIB)
#define FREE_SPACE_PROBE_SIZE MIB

/* The errno of a failed scratch file write, or 0. Such a failure is fatal. */
static int write_error;

int scratch_set_write_error(void)
{
	write_error = errno ?: EIO;
	return rg_set_system_error(
		"cannot write a working file in %s (TMPDIR names another directory)",
		rg_get_temp_directory());
}

int scratch_cli_fail(int status)
{
	if (!write_error)
		return rg_cli_print_error(status);
	/* Drop the prefixes, which name input files that are not the cause. */
	errno = write_error;
	scratch_set_write_error();
	return rg_cli_print_error(RG_EXIT_USAGE);
}

struct scratch scratch_open(void)
{
	struct scratch scratch = { .fd = rg_create_temp_file() };

	if (scratch.fd < 0)
		exit(rg_cli_print_error(RG_EXIT_USAGE));
	snprintf(scratch.path, sizeof(scratch.path), "/proc/%d/fd/%d", getpid(),
		 scratch.fd);
	return scratch;
}

void scratch_close(struct scratch *scratch)
{
	rg_closep(&scratch->fd);
}

off_t scratch_get_size(const struct scratch *scratch)
{
	return lseek(scratch->fd, 0, SEEK_END);
}

int scratch_write(const struct scratch *scratch, struct rg_span bytes)
{
	errno = -rg_write_all(scratch->fd, bytes);
	return errno ? scratch_set_write_error() : 0;
}

int scratch_reserve(const struct scratch *scratch, off_t size)
{
	const off_t end = scratch_get_size(scratch);

	errno = size > end ? posix_fallocate(scratch->fd, end, size - end) : 0;
	return errno ? scratch_set_write_error() : 0;
}

int scratch_check_free_space(const struct scratch *scratch, int ret)
{
	const off_t size = scratch_get_size(scratch);

	if (scratch_reserve(scratch, size + FREE_SPACE_PROBE_SIZE))
		return -write_error;
	return ftruncate(scratch->fd, size) ? scratch_set_write_error() : ret;
}

struct extent scratch_get_extent(const struct scratch *scratch)
{
	return (struct extent){ scratch->path, 0, scratch_get_size(scratch) };
}

int extent_from_file(const char *path, struct extent *extent)
{
	struct stat status;

	if (stat(path, &status))
		return rg_set_system_error("cannot open %s", path);
	if (!S_ISREG(status.st_mode))
		return rg_set_error(-EINVAL, "%s is not a regular file", path);
	*extent = (struct extent){ path, 0, status.st_size };
	return 0;
}

int extent_map(struct extent extent, struct rg_span *bytes)
{
	rg_autoclose int fd = open(extent.path, O_RDONLY | O_CLOEXEC);
	void *start;

	*bytes = RG_SPAN(NULL, 0);
	if (fd < 0)
		return rg_set_system_error("cannot open %s", extent.path);
	if (!extent.size)
		return 0;
	if (lseek(fd, 0, SEEK_END) - extent.offset < extent.size)
		return rg_set_error(-ENODATA, "%s is truncated", extent.path);
	start = mmap(NULL, extent.size, PROT_READ, MAP_PRIVATE, fd,
		     extent.offset);
	if (start == MAP_FAILED)
		return rg_set_system_error("cannot read %s", extent.path);
	*bytes = RG_SPAN(start, extent.size);
	return 0;
}

void extent_unmap(struct rg_span *bytes)
{
	if (bytes->len)
		munmap((void *)bytes->data, bytes->len);
	*bytes = RG_SPAN(NULL, 0);
}

int extent_copy(struct extent extent, int fd, off_t offset,
		struct rg_progress *progress)
{
	rg_autoclose int source_fd = open(extent.path, O_RDONLY | O_CLOEXEC);

	if (source_fd < 0)
		return rg_set_system_error("cannot open %s", extent.path);
	if (lseek(fd, offset, SEEK_SET) < 0)
		return rg_set_system_error("cannot write");
	for (ssize_t len; extent.size; extent.size -= len) {
		len = sendfile(fd, source_fd, &extent.offset,
			       MIN(extent.size, COPY_CHUNK_SIZE));
		if (len < 0)
			return rg_set_system_error("cannot write");
		if (!len)
			return rg_set_error(-ENODATA, "%s is truncated",
					    extent.path);
		rg_progress_add(progress, len);
	}
	return 0;
}

// SPDX-License-Identifier: Apache-2.0
/*
 * Checks a volume that is marked as data. The image's builder is not trusted.
 */
#include <dirent.h>
#include <fcntl.h>
#include <setjmp.h>
#include <signal.h>
#include <sys/mman.h>
#include <sys/stat.h>

#include "lib/volume/volume.h"

#include "data.h"

static sigjmp_buf read_failure;

int data_check_mount_point(const struct rg_volume *volume,
			   const char *directory)
{
	DIR *stream = opendir(directory);
	const struct dirent *entry;
	int ret = 0;

	if (!stream)
		return rg_set_system_error("cannot list %s", volume->mount);
	while (!ret && (entry = readdir(stream)))
		if (strcmp(entry->d_name, ".") && strcmp(entry->d_name, ".."))
			ret = rg_set_error(
				-ENOTEMPTY,
				"the data volume %s would hide the root's %s/%s",
				volume->mount, volume->mount, entry->d_name);
	closedir(stream);
	return ret;
}

/* Only the pages that a checker reads are loaded, and all are reclaimable. */
static int map_bytes(int fd, size_t len, struct rg_span *bytes)
{
	void *start = len ? mmap(NULL, len, PROT_READ, MAP_SHARED, fd, 0) :
			    NULL;

	if (start == MAP_FAILED)
		return rg_set_system_error("cannot map %zu bytes", len);
	*bytes = RG_SPAN(start, len);
	return 0;
}

static void unmap_bytes(struct rg_span *bytes)
{
	if (bytes->len)
		munmap((void *)bytes->data, bytes->len);
}

static int map_file(void *directory, const char *path, struct rg_span *content)
{
	rg_autofree char *full_path =
		rg_asprintf("%s%s", (const char *)directory, path);
	rg_autoclose int fd =
		open(full_path, O_RDONLY | O_NOFOLLOW | O_NONBLOCK | O_CLOEXEC);
	struct stat status;

	if (fd < 0 || fstat(fd, &status))
		return rg_set_system_error("cannot open the file");
	if (!S_ISREG(status.st_mode))
		return rg_set_error(-EACCES,
				    "mode %o is not that of a regular file",
				    status.st_mode);
	return map_bytes(fd, status.st_size, content);
}

static int check_device(const struct rg_volume *volume, const char *device,
			const char *directory)
{
	const struct rg_data_reader reader = { map_file, unmap_bytes,
					       (void *)directory };
	rg_autoclose int fd = open(device, O_RDONLY | O_CLOEXEC);
	RG_CLEANUP(unmap_bytes) struct rg_span image = { 0 };

	if (fd < 0)
		return rg_set_system_error("cannot open %s", device);
	return map_bytes(fd, volume->blocks * RG_LAYOUT_BLOCK_SIZE, &image) ?:
		       rg_data_check_volume(volume->mount, image, &reader);
}

static void handle_sigbus(int signal_number)
{
	siglongjmp(read_failure, 1);
}

int data_check_files(const struct rg_volume *volume, const char *device,
		     const char *directory)
{
	int ret;

	/*
	 * A block that fails dm-verity raises SIGBUS, which in process 1 is a
	 * kernel panic. The jump leaks memory, but the boot ends with this
	 * error.
	 */
	if (sigsetjmp(read_failure, 1))
		return rg_set_error(
			-EIO,
			"the data volume %s is unreadable, or does not match its hash",
			volume->mount);
	signal(SIGBUS, handle_sigbus);
	ret = check_device(volume, device, directory);
	signal(SIGBUS, SIG_DFL);
	return ret ? rg_prefix_error(ret, "the volume %s is marked as data",
				     volume->mount) :
		     0;
}

// SPDX-License-Identifier: Apache-2.0
/* Finds a volume's partition and mounts it through dm-verity. */
#include <fcntl.h>
#include <glob.h>
#include <inttypes.h>
#include <linux/dm-ioctl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/mount.h>
#include <sys/stat.h>
#include <unistd.h>

#include "lib/fs/file.h"

#include "data.h"
#include "init.h"

#define SECTOR_SIZE 512
#define UEVENT_MAX 4096

struct dm_request {
	struct dm_ioctl header;
	struct dm_target_spec target;
	char parameters[512];
};

/*
 * Returns the device's path, which the caller frees, if the file at
 * @uevent_path contains @partname_line; otherwise NULL.
 */
static char *match_partition(const char *uevent_path, const char *partname_line)
{
	rg_autobuf struct rg_buf text = { 0 };
	const char *name;

	if (rg_file_read(uevent_path, UEVENT_MAX, &text) ||
	    !strstr(rg_buf_to_str(&text), partname_line))
		return NULL;
	name = strstr(rg_buf_to_str(&text), "\nDEVNAME=");
	if (!name)
		return NULL;
	name += strlen("\nDEVNAME=");
	return rg_asprintf("/dev/%.*s", (int)strcspn(name, "\n"), name);
}

/*
 * Returns the path of @volume's partition, which the caller frees, or NULL
 * after DEVICE_TIMEOUT_SECONDS. The GPT name is untrusted: dm-verity checks the
 * contents against the hash.
 */
static char *wait_for_partition(const struct rg_volume *volume)
{
	rg_autofree char *partname_line = rg_asprintf(
		"\nPARTNAME=" RG_LAYOUT_PARTITION_NAME "\n", volume->hash);
	const time_t deadline =
		rg_get_monotonic_seconds() + DEVICE_TIMEOUT_SECONDS;
	char *device = NULL;

	while (rg_get_monotonic_seconds() <= deadline) {
		glob_t matches = { 0 };

		glob("/sys/class/block/*/uevent", 0, NULL, &matches);
		for (size_t i = 0; !device && i < matches.gl_pathc; i++)
			device = match_partition(matches.gl_pathv[i],
						 partname_line);
		globfree(&matches);
		if (device)
			break;
		usleep(DEVICE_POLL_INTERVAL_US);
	}
	return device;
}

static int call_device_mapper(int control_fd, unsigned long command,
			      unsigned int index, struct dm_request *request)
{
	request->header = (struct dm_ioctl){
		.version = { DM_VERSION_MAJOR },
		.data_size = sizeof(*request),
		.data_start = offsetof(struct dm_request, target),
		.target_count = command == DM_TABLE_LOAD,
		.flags = DM_READONLY_FLAG,
	};
	snprintf(request->header.name, sizeof(request->header.name), "volume%u",
		 index);
	return ioctl(control_fd, command, request);
}

static int map_volume(const struct rg_volume *volume, unsigned int index,
		      const char *partition, const char *device_path)
{
	rg_autoclose int control_fd =
		open("/dev/mapper/control", O_RDWR | O_CLOEXEC);
	struct dm_request request = { 0 };
	struct dm_request table = {
		.target.length =
			volume->blocks * (RG_LAYOUT_BLOCK_SIZE / SECTOR_SIZE),
		.target.target_type = "verity",
	};

	/*
	 * Version, data and hash devices, their block sizes, data block count,
	 * first hash block, algorithm, root hash, and no salt.
	 */
	snprintf(table.parameters, sizeof(table.parameters),
		 "1 %s %s %d %d %" PRIu64 " %" PRIu64 " sha256 %s -", partition,
		 partition, RG_LAYOUT_BLOCK_SIZE, RG_LAYOUT_BLOCK_SIZE,
		 volume->blocks, volume->blocks, volume->hash);
	/* Without DM_SUSPEND_FLAG, DM_DEV_SUSPEND activates the table. */
	if (control_fd < 0 ||
	    call_device_mapper(control_fd, DM_DEV_CREATE, index, &request) ||
	    call_device_mapper(control_fd, DM_TABLE_LOAD, index, &table) ||
	    call_device_mapper(control_fd, DM_DEV_SUSPEND, index, &request) ||
	    mknod(device_path, S_IFBLK | 0400, request.header.dev))
		return rg_set_system_error(
			"cannot set up dm-verity for the volume %s",
			volume->mount);
	return 0;
}

int volume_mount(const struct rg_volume *volume, unsigned int index)
{
	rg_autofree char *partition = wait_for_partition(volume);
	rg_autofree char *device_path =
		rg_asprintf("/dev/mapper/volume%u", index);
	rg_autofree char *path =
		rg_asprintf(RG_LAYOUT_NEW_ROOT "%s", volume->mount);
	rg_autofree char *resolved = realpath(path, NULL);
	const unsigned long flags = MS_RDONLY | MS_NOSUID | MS_NODEV |
				    (volume->is_data ? MS_NOEXEC : 0);
	int ret;

	/*
	 * Through a symbolic link, the mount could hide files that
	 * "relgate-image measure" has checked. Volume 0 is the root itself.
	 */
	if (index && (!resolved || strcmp(resolved, path)))
		return rg_set_error(
			-ENOTDIR,
			"%s is not a directory of the root, or a link leads to it",
			volume->mount);
	if (!partition)
		return rg_set_error(
			-ENODEV,
			"no disk holds the volume %s; name the disk's driver with relgate-image build --boot-module",
			volume->mount);
	ret = volume->is_data ? data_check_mount_point(volume, path) : 0;
	ret = ret ?: map_volume(volume, index, partition, device_path);
	if (ret)
		return ret;
	if (mount(device_path, path, "squashfs", flags, NULL))
		return rg_set_system_error("cannot mount the volume %s",
					   volume->mount);
	return volume->is_data ? data_check_files(volume, device_path, path) :
				 0;
}

// SPDX-License-Identifier: Apache-2.0
/* The devices that a sealed node's guards treat specially. */
#include <fcntl.h>
#include <glob.h>
#include <linux/dm-ioctl.h>
#include <linux/major.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/stat.h>
#include <sys/sysmacros.h>

#include <bpf/bpf.h>

#include "lib/fs/file.h"

#include "seal.h"

#define TUN_MINOR 200
#define MAPPER_MINOR 236
#define TABLE_SIZE 4096

static int add_device(int map, enum relgate_device_kind kind, dev_t number)
{
	const struct relgate_device device = {
		.kind = kind,
		.number = major(number) << RELGATE_MINOR_BITS | minor(number),
	};

	if (bpf_map_update_elem(map, &device, &(uint8_t){ 1 }, BPF_ANY))
		return rg_set_system_error(
			"cannot list device %u:%u for the guards",
			major(number), minor(number));
	return 0;
}

static int clear_map(int map)
{
	struct relgate_device device;

	while (!bpf_map_get_next_key(map, NULL, &device))
		if (bpf_map_delete_elem(map, &device))
			return rg_set_system_error(
				"cannot clear the guards' devices");
	return 0;
}

/* Visits the number in each of sysfs's "dev" files that @pattern matches. */
static int visit_devices(const char *pattern,
			 int (*visit)(int map, dev_t number), int map)
{
	RG_CLEANUP(globfree) glob_t paths = { 0 };
	int ret = glob(pattern, 0, NULL, &paths);

	if (ret && ret != GLOB_NOMATCH)
		return rg_set_error(-EIO, "cannot list %s", pattern);
	for (size_t i = 0; i < paths.gl_pathc; i++) {
		rg_autobuf struct rg_buf text = { 0 };
		unsigned long major_number;
		char *colon;

		ret = rg_file_read(paths.gl_pathv[i], TABLE_SIZE, &text);
		if (ret)
			return ret;
		major_number = strtoul(rg_buf_to_str(&text), &colon, 10);
		if (*colon != ':')
			return rg_set_error(-EIO, "%s holds no device number",
					    paths.gl_pathv[i]);
		ret = visit(map, makedev(major_number,
					 strtoul(colon + 1, NULL, 10)));
		if (ret)
			return ret;
	}
	return 0;
}

static int reserve_device(int map, dev_t number)
{
	return add_device(map, RELGATE_DEVICE_RESERVED, number);
}

static int add_volume_if_verity(int map, dev_t number)
{
	rg_autoclose int control =
		open("/dev/" DM_DIR "/" DM_CONTROL_NODE, O_RDWR | O_CLOEXEC);
	struct {
		struct dm_ioctl head;
		struct dm_target_spec target;
		char status[TABLE_SIZE];
	} table = { .head = { .version = { DM_VERSION_MAJOR },
			      .data_size = sizeof(table),
			      .data_start = sizeof(table.head),
			      .dev = number } };
	struct stat root;

	if (control < 0 || ioctl(control, DM_TABLE_STATUS, &table) ||
	    stat("/", &root))
		return rg_set_system_error("cannot examine device %u:%u",
					   major(number), minor(number));
	if (table.head.target_count != 1 ||
	    strcmp(table.target.target_type, "verity"))
		return 0;
	/* Volume number 0 makes the guards restrict code to listed volumes. */
	if (root.st_dev == number && add_device(map, RELGATE_DEVICE_VOLUME, 0))
		return -EIO;
	return add_device(map, RELGATE_DEVICE_VOLUME, number);
}

int seal_fill_device_map(void)
{
	rg_autoclose int map = recorder_pin_open("devices");
	int ret = map < 0 ? map : clear_map(map);

	ret = ret   ?:
		      visit_devices("/sys/class/tpm*/*/dev", reserve_device,
				    map);
	/* A tun device that is moved into a sandbox exposes its namespace. */
	ret = ret ?: reserve_device(map, makedev(MISC_MAJOR, TUN_MINOR));
	/* A new device-mapper table could replace the code on a volume. */
	ret = ret ?: reserve_device(map, makedev(MISC_MAJOR, MAPPER_MINOR));
	return ret   ?:
		       visit_devices("/sys/block/dm-*/dev",
				     add_volume_if_verity, map);
}

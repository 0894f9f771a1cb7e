// SPDX-License-Identifier: Apache-2.0
/* Checks that a device with an accelerator's name is one. */
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/sysmacros.h>

#include "lib/fs/file.h"
#include "lib/policy/policy.h"

#include "accelerator.h"

#define DEVICE_LIST_MAX ((size_t)64 * 1024)
/* nvidia-modeset shares its major with the GPUs, and drives displays. */
#define NVIDIA_MODESET_MINOR 254

/* The first matching prefix applies. Lists have a space around each name. */
static const struct accelerator_class {
	const char *path_prefix;
	const char *major_names; /* as in /proc/devices */
	const char *drivers; /* in sysfs; NULL if the major has only one use */
} accelerator_classes[] = {
	{ "/dev/accel/", " accel ", NULL },
	/* Not virtio_gpu or vmwgfx, which send every buffer to the host. */
	{ "/dev/dri/", " drm ", " amdgpu i915 nouveau nvidia xe " },
	{ "/dev/kfd", " kfd ", NULL },
	{ "/dev/nvidia-caps/", " nvidia-caps ", NULL },
	{ "/dev/nvidia-uvm", " nvidia-uvm ", NULL },
	{ "/dev/nvidia", " nvidia nvidiactl nvidia-frontend ", NULL },
};

static bool is_listed(const char *list, const char *name)
{
	rg_autofree char *token = rg_asprintf(" %s ", name);

	return strstr(list, token);
}

/* Several drivers can register minors of one major, each on its own line. */
static int check_major(const char *root, const char *path, dev_t number,
		       const struct accelerator_class *class)
{
	rg_autofree char *list_path = rg_asprintf("%s/proc/devices", root);
	rg_autobuf struct rg_buf list = { 0 };
	const char *driver_name = "no driver";
	const int ret = rg_file_read(list_path, DEVICE_LIST_MAX, &list);
	char *remaining, *line, *name;

	if (ret)
		return ret;
	remaining = (char *)rg_buf_to_str(&list);
	/* An empty line precedes the block devices. */
	while ((line = strsep(&remaining, "\n")) && *line) {
		if (strtoul(line, &name, 10) != major(number) || name == line ||
		    *name != ' ')
			continue;
		driver_name = name + 1;
		if (is_listed(class->major_names, driver_name))
			return 0;
	}
	return rg_set_error(
		-ENODEV,
		"%s is not an accelerator: device %u:%u belongs to %s, expected one of:%s",
		path, major(number), minor(number), driver_name,
		class->major_names);
}

/* Returns the last component of a sysfs link's target, or "none". */
static char *resolve_sysfs_name(const char *root, dev_t number,
				const char *suffix)
{
	rg_autofree char *path = rg_asprintf("%s/sys/dev/char/%u:%u%s", root,
					     major(number), minor(number),
					     suffix);
	rg_autofree char *target = realpath(path, NULL);

	return rg_strdup(target ? basename(target) : "none");
}

/* DRM's major also has display nodes, and virtual devices. */
static int check_sysfs(const char *root, const char *path, dev_t number,
		       const struct accelerator_class *class)
{
	rg_autofree char *name = resolve_sysfs_name(root, number, "");
	rg_autofree char *driver =
		resolve_sysfs_name(root, number, "/device/driver");

	if (strcmp(name, basename(path)) != 0)
		return rg_set_error(
			-ENODEV,
			"%s is not an accelerator: the kernel's name for device %u:%u is %s",
			path, major(number), minor(number), name);
	if (!is_listed(class->drivers, driver))
		return rg_set_error(
			-ENODEV,
			"%s is not an accelerator: the driver is %s, expected one of:%s",
			path, driver, class->drivers);
	return 0;
}

int accelerator_check_driver(const char *root, const char *path, dev_t number)
{
	for (size_t i = 0; i < ARRAY_SIZE(accelerator_classes); i++) {
		const struct accelerator_class *class = &accelerator_classes[i];
		int ret;

		if (strncmp(path, class->path_prefix,
			    strlen(class->path_prefix)) != 0)
			continue;
		ret = check_major(root, path, number, class);
		if (!ret && class->drivers)
			return check_sysfs(root, path, number, class);
		if (!ret && is_listed(class->major_names, "nvidia") &&
		    minor(number) == NVIDIA_MODESET_MINOR)
			return rg_set_error(
				-ENODEV,
				"%s is not an accelerator: device %u:%u is nvidia-modeset",
				path, major(number), minor(number));
		return ret;
	}
	return rg_set_error(-ENODEV, "no accelerator driver is known for %s",
			    path);
}

int device_get_number(const char *path, dev_t *number)
{
	struct stat device;

	if (stat(path, &device))
		return rg_set_system_error("cannot find the device %s", path);
	/* A disk would be storage that outlasts the request. */
	if (!S_ISCHR(device.st_mode))
		return rg_set_error(-ENODEV, "%s is not a character device",
				    path);
	/*
	 * The sandbox's device node is created from this number, even if @path
	 * is a symbolic link.
	 */
	*number = device.st_rdev;
	if (!rg_device_path_is_accelerator(path))
		return 0;
	return accelerator_check_driver("", path, *number);
}

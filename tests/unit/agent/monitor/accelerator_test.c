// SPDX-License-Identifier: Apache-2.0
/* Tests the driver check for a backend's devices, on a mock /proc and /sys. */
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <sys/sysmacros.h>
#include <unistd.h>

#include <cmocka.h>

#include "lib/cli/spawn.h"
#include "lib/fs/file.h"

#include "monitor/accelerator.h"

static const char device_list[] =
	"Character devices:\n  1 mem\n  4 tty\n  4 ttyS\n"
	"195 nvidia-modeset\n195 nvidia\n195 nvidiactl\n226 drm\n"
	"234 kfd\n261 accel\n508 nvidia-uvm\n511 nvidia-caps\n"
	"\nBlock devices:\n  8 nvidia\n";

static char root[] = "/tmp/relgate-accelerator-XXXXXX";

static void add_drm_node(unsigned int minor_number, const char *name,
			 const char *driver)
{
	rg_autofree char *node = rg_asprintf("%s/sys/devices/%s", root, name);
	rg_autofree char *device = rg_asprintf("%s/device", node);
	rg_autofree char *driver_link = rg_asprintf("%s/driver", device);
	rg_autofree char *driver_directory =
		rg_asprintf("%s/sys/drivers/%s", root, driver);
	rg_autofree char *number_link =
		rg_asprintf("%s/sys/dev/char/226:%u", root, minor_number);

	assert_int_equal(rg_create_directory(device, 0755), 0);
	assert_int_equal(rg_create_directory(driver_directory, 0755), 0);
	assert_int_equal(symlink(driver_directory, driver_link), 0);
	assert_int_equal(symlink(node, number_link), 0);
}

static int create_root(void **state)
{
	if (!mkdtemp(root) || chdir(root) ||
	    rg_create_directory("proc", 0755) ||
	    rg_create_directory("sys/dev/char", 0755) ||
	    rg_file_replace("proc/devices", rg_span_from_str(device_list),
			    0644))
		return -1;
	add_drm_node(0, "card0", "amdgpu");
	add_drm_node(128, "renderD128", "amdgpu");
	add_drm_node(129, "renderD129", "virtio_gpu");
	return 0;
}

static int remove_root(void **state)
{
	return rg_spawn_run(RG_ARGV("rm", "-r", root), NULL);
}

static void test_accelerator_matching_driver_is_accepted(void **state)
{
	static const struct {
		const char *path;
		unsigned int major, minor;
	} devices[] = {
		{ "/dev/nvidia0", 195, 0 },
		{ "/dev/nvidiactl", 195, 255 },
		{ "/dev/nvidia-uvm", 508, 0 },
		{ "/dev/nvidia-uvm-tools", 508, 1 },
		{ "/dev/nvidia-caps/nvidia-cap2", 511, 2 },
		{ "/dev/kfd", 234, 0 },
		{ "/dev/accel/accel0", 261, 0 },
		{ "/dev/dri/renderD128", 226, 128 },
	};

	for (size_t i = 0; i < ARRAY_SIZE(devices); i++)
		if (accelerator_check_driver(root, devices[i].path,
					     makedev(devices[i].major,
						     devices[i].minor)))
			fail_msg("%s", rg_get_error());
}

static void test_accelerator_other_driver_is_refused(void **state)
{
	static const struct {
		const char *path;
		unsigned int major, minor;
		const char *error;
	} devices[] = {
		{ "/dev/nvidia0", 1, 11, "1:11 belongs to mem" },
		{ "/dev/nvidia0", 8, 0, "belongs to no driver" },
		{ "/dev/nvidia0", 0, 0, "belongs to no driver" },
		{ "/dev/nvidia0", 195, 254, "is nvidia-modeset" },
		{ "/dev/nvidia-uvm", 195, 0, "belongs to nvidiactl" },
		{ "/dev/kfd", 4, 64, "belongs to ttyS" },
		{ "/dev/accel/accel0", 226, 128, "belongs to drm" },
		{ "/dev/dri/renderD128", 226, 0, "226:0 is card0" },
		{ "/dev/dri/renderD129", 226, 129, "driver is virtio_gpu" },
		{ "/dev/dri/renderD130", 226, 130, "226:130 is none" },
	};

	for (size_t i = 0; i < ARRAY_SIZE(devices); i++) {
		const dev_t number =
			makedev(devices[i].major, devices[i].minor);

		assert_int_equal(accelerator_check_driver(root, devices[i].path,
							  number),
				 -ENODEV);
		if (!strstr(rg_get_error(), devices[i].error))
			fail_msg("%s", rg_get_error());
	}
}

int main(void)
{
	const struct CMUnitTest tests[] = {
		cmocka_unit_test(test_accelerator_matching_driver_is_accepted),
		cmocka_unit_test(test_accelerator_other_driver_is_refused),
	};

	return cmocka_run_group_tests(tests, create_root, remove_root);
}

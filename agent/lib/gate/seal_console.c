// SPDX-License-Identifier: Apache-2.0
/*
 * Stops a sealed node from writing the kernel's log to a console or to firmware
 * storage. The log has process names, addresses and registers that apps choose.
 */
#include <sys/mount.h>
#include <unistd.h>

#include "lib/fs/file.h"

#include "seal.h"

static const struct {
	const char *path;
	const char *value;
} console_settings[] = {
	/* SysRq raises the console's level while it runs a command. */
	{ "/proc/sys/kernel/sysrq", "0" },
	{ "/sys/module/printk/parameters/ignore_loglevel", "0" },
	/*
	 * An oops or a panic raises every level but 0: see console_verbose().
	 */
	{ "/proc/sys/kernel/printk", "0" },
	{ "/proc/sys/kernel/hyperv_record_panic_msg", "0" },
};

/*
 * On a crash, pstore copies the log's last kmsg_bytes to firmware storage, such
 * as ACPI ERST. Only a mount option changes that size at run time.
 */
static int disable_pstore_dumps(void)
{
	rg_autoclose int context = fsopen("pstore", FSOPEN_CLOEXEC);
	rg_autoclose int detached_mount = -1;

	if (context < 0 && errno == ENODEV)
		return 0;
	if (context >= 0 &&
	    !fsconfig(context, FSCONFIG_CMD_CREATE, NULL, NULL, 0))
		detached_mount = fsmount(context, FSMOUNT_CLOEXEC, 0);
	/* Reconfiguring also works where the superblock existed already. */
	if (detached_mount < 0 ||
	    fsconfig(context, FSCONFIG_SET_STRING, "kmsg_bytes", "0", 0) ||
	    fsconfig(context, FSCONFIG_CMD_RECONFIGURE, NULL, NULL, 0))
		return rg_set_system_error(
			"cannot set pstore's kmsg_bytes to 0");
	return 0;
}

int seal_silence_kernel_log(void)
{
	int ret = disable_pstore_dumps();

	/* A kernel built without a feature has no setting for it. */
	for (size_t i = 0; !ret && i < ARRAY_SIZE(console_settings); i++)
		if (!access(console_settings[i].path, F_OK))
			ret = rg_file_write_attribute(
				console_settings[i].path,
				console_settings[i].value);
	return ret;
}

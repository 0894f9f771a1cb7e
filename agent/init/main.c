// SPDX-License-Identifier: Apache-2.0
/* Process 1 of a node image. boot_node() describes the sequence. */
#include <fcntl.h>
#include <glob.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mount.h>
#include <sys/reboot.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <termios.h>
#include <unistd.h>

#include "lib/cli/spawn.h"
#include "lib/fs/file.h"
#include "lib/node/ipc.h"

#include "init.h"

#define RELGATECTL RG_LAYOUT_AGENT "/bin/relgatectl"
#define POLICY_COPY_PATH "/run/policy.json"
#define MODULE_PATTERN "/*-*.ko"
#define FILE_SIZE_MAX ((size_t)4 * 1024 * 1024)
/* Only verity volumes may hold programs. */
#define RESTRICTED_MOUNT_FLAGS (MS_NOSUID | MS_NODEV | MS_NOEXEC)

static const struct kernel_mount {
	const char *type;
	const char *path;
	unsigned long flags;
	const char *options;
} kernel_mounts[] = {
	{ "proc", "/proc", RESTRICTED_MOUNT_FLAGS, NULL },
	{ "sysfs", "/sys", RESTRICTED_MOUNT_FLAGS, NULL },
	{ "devtmpfs", "/dev", MS_NOSUID | MS_NOEXEC, "mode=755" },
}, node_mounts[] = {
	{ "cgroup2", "/sys/fs/cgroup", RESTRICTED_MOUNT_FLAGS, "nsdelegate" },
	{ "bpf", "/sys/fs/bpf", RESTRICTED_MOUNT_FLAGS, "mode=700" },
	{ "securityfs", "/sys/kernel/security", RESTRICTED_MOUNT_FLAGS, NULL },
	{ "tmpfs", "/run", RESTRICTED_MOUNT_FLAGS, "mode=755" },
	{ "tmpfs", "/tmp", RESTRICTED_MOUNT_FLAGS, "mode=1777" },
};

static const struct {
	const char *path;
	const char *value;
} sysctls[] = {
	/* Console access would otherwise allow dumping tasks and registers. */
	{ "/proc/sys/kernel/sysrq", "0" },
	{ "/proc/sys/kernel/panic_on_oops", "1" },
	/* Reboot after a panic: no operator can log in to do so. */
	{ "/proc/sys/kernel/panic", "10" },
	{ "/proc/sys/kernel/core_pattern", "\n" },
	{ "/proc/sys/kernel/core_uses_pid", "0" },
};

static struct rg_buf command_line;

static int mount_filesystems(const struct kernel_mount *mounts, size_t count)
{
	for (const struct kernel_mount *entry = mounts; entry < mounts + count;
	     entry++)
		if (mount(entry->type, entry->path, entry->type, entry->flags,
			  entry->options))
			return rg_set_system_error("cannot mount %s",
						   entry->path);
	return 0;
}

static int apply_sysctls(void)
{
	int ret = 0;

	/* A kernel built without a feature has no setting for it. */
	for (size_t i = 0; !ret && i < ARRAY_SIZE(sysctls); i++)
		if (!access(sysctls[i].path, F_OK))
			ret = rg_file_write_attribute(sysctls[i].path,
						      sysctls[i].value);
	return ret;
}

/*
 * The kernel applies NAME.PARAMETER=VALUE from its command line only to
 * built-in modules. @path ends in NUMBER-NAME.ko.
 */
static void append_module_parameters(struct rg_buf *out, const char *path)
{
	const char *name = strchr(basename(path), '-') + 1;
	rg_autofree char *prefix =
		rg_asprintf("%.*s.", (int)strcspn(name, "."), name);
	rg_autofree char *arguments = rg_strdup(rg_buf_to_str(&command_line));
	const char *argument;

	for (char *remaining = arguments;
	     (argument = strsep(&remaining, " \n"));)
		if (!strncmp(argument, prefix, strlen(prefix)))
			rg_buf_printf(out, "%s ", argument + strlen(prefix));
}

static int load_module(const char *path)
{
	rg_autoclose int fd = open(path, O_RDONLY | O_CLOEXEC);
	rg_autobuf struct rg_buf parameters = { 0 };

	append_module_parameters(&parameters, path);
	/* ENODEV means that the module's device or CPU feature is absent. */
	if (fd < 0 ||
	    (syscall(SYS_finit_module, fd, rg_buf_to_str(&parameters), 0) &&
	     errno != ENODEV))
		return rg_set_system_error("cannot load %s", path);
	return 0;
}

static int load_modules(const char *pattern)
{
	glob_t matches = { 0 };
	int ret = 0;

	glob(pattern, 0, NULL, &matches);
	for (size_t i = 0; !ret && i < matches.gl_pathc; i++)
		ret = load_module(matches.gl_pathv[i]);
	globfree(&matches);
	return ret;
}

static int mount_volumes(void)
{
	struct rg_volume volumes[RG_LAYOUT_VOLUMES_MAX];
	const int count =
		rg_layout_parse_volumes(rg_buf_to_str(&command_line), volumes);
	int ret = count < 0 ? count : 0;

	for (int i = 0; !ret && i < count; i++)
		ret = volume_mount(&volumes[i], i);
	return ret;
}

static int switch_root(void)
{
	if (chdir(RG_LAYOUT_NEW_ROOT))
		return rg_set_system_error("cannot enter " RG_LAYOUT_NEW_ROOT);
	for (size_t i = 0; i < ARRAY_SIZE(kernel_mounts); i++) {
		const char *path = kernel_mounts[i].path;

		if (mount(path, path + 1, NULL, MS_MOVE, NULL))
			return rg_set_system_error("cannot move %s", path);
	}
	if (mount(".", "/", NULL, MS_MOVE, NULL) || chroot(".") || chdir("/"))
		return rg_set_system_error(
			"cannot switch the root to " RG_LAYOUT_NEW_ROOT);
	return mount_filesystems(node_mounts, ARRAY_SIZE(node_mounts));
}

/* The root is read-only, and the resolvers come with the lease. */
static int bind_resolv_conf(void)
{
	int ret = rg_file_replace(RESOLV_CONF, RG_SPAN("", 0), 0644);

	if (!ret && mount(RESOLV_CONF, "/etc/resolv.conf", NULL, MS_BIND, NULL))
		return rg_set_system_error("cannot mount /etc/resolv.conf");
	return ret;
}

/* The console is output-only: no process may inherit it as input. */
static int close_console_input(void)
{
	rg_autoclose int null_fd = open("/dev/null", O_RDONLY);

	if (null_fd < 0 || dup2(null_fd, STDIN_FILENO) < 0)
		return rg_set_system_error("cannot close the console's input");
	return 0;
}

static int start_and_seal(struct rg_span policy)
{
	int ret = rg_file_replace(POLICY_COPY_PATH, policy, 0644);

	ret = ret   ?:
		      rg_spawn_run(RG_ARGV(RELGATECTL, "up", POLICY_COPY_PATH),
				   NULL);
	if (ret)
		return ret;
	ret = rg_spawn_run(RG_ARGV(RELGATECTL, "seal"), NULL);
	rg_warn(ret ? "not sealed" : "sealed");
	/*
	 * If the seal failed, the node gets no request key. With a metrics
	 * port, for which this file exists, it keeps running in order to report
	 * the failure.
	 */
	return access(RG_SEAL_FAILURES_PATH, F_OK) ? ret : 0;
}

/*
 * Returns only on failure, after which main() powers the node off. The order
 * provides these guarantees:
 *
 * 1. Console input, SysRq and core dumps are disabled before any other program
 *    or module runs.
 * 2. The policy and the volumes' root hashes come from the initramfs and the
 *    command line, which the boot measurement covers. They are read before
 *    switch_root() hides the initramfs.
 * 3. Every later program and module is read through dm-verity. The writable
 *    filesystems mounted here are noexec.
 * 4. All modules load before the seal, which forbids loading more.
 * 5. No network device is up until the gate enforces the policy and the seal
 *    has been attempted, so no packet can bypass the gate or influence the
 *    state that is sealed.
 */
static int boot_node(void)
{
	rg_autobuf struct rg_buf policy = { 0 };
	rg_autobuf struct rg_buf cgroup = { 0 };
	int ret = mount_filesystems(kernel_mounts, ARRAY_SIZE(kernel_mounts));

	ret = ret ?: close_console_input();
	ret = ret ?: apply_sysctls();
	ret = ret   ?:
		      rg_file_read("/proc/cmdline", FILE_SIZE_MAX,
				   &command_line);
	ret = ret ?: rg_file_read(RG_LAYOUT_POLICY, FILE_SIZE_MAX, &policy);
	ret = ret   ?:
		      rg_file_read(RG_LAYOUT_DHCP_CGROUP, FILE_SIZE_MAX,
				   &cgroup);
	ret = ret ?: load_modules(RG_LAYOUT_BOOT_MODULES MODULE_PATTERN);
	ret = ret ?: mount_volumes();
	ret = ret ?: switch_root();
	ret = ret ?: bind_resolv_conf();
	ret = ret ?: load_modules(RG_LAYOUT_MODULES MODULE_PATTERN);
	ret = ret ?: start_and_seal(rg_buf_to_span(&policy));
	return ret ?: network_run(rg_buf_to_str(&cgroup));
}

int main(void)
{
	if (getpid() != 1)
		rg_die("init boots a node image, and runs only as process 1");
	umask(022);
	clearenv();
	boot_node();

	rg_warn("boot failed: %s", rg_get_error());
	tcdrain(STDERR_FILENO);
	reboot(RB_POWER_OFF);
	return EXIT_FAILURE;
}

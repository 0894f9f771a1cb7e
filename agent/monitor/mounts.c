// SPDX-License-Identifier: Apache-2.0
/*
 * A sandbox's mount tree: the node's files read-only, with one private tmpfs
 * for everything that is writable or specific to the sandbox.
 */
#include <fcntl.h>
#include <inttypes.h>
#include <libgen.h>
#include <string.h>
#include <sys/mount.h>
#include <sys/stat.h>
#include <sys/sysmacros.h>
#include <unistd.h>

#include "lib/fs/file.h"

#include "accelerator.h"
#include "mounts.h"
#include "statistics.h"

/* Relative to RG_RUNTIME_DIRECTORY, the working directory during setup. */
#define DEVICES "dev"
#define SCRATCH DEVICES "/shm" /* SANDBOX_HOME */
#define HOSTS "hosts"
#define RESOLV_CONF "resolv.conf"
#define RESTRICTED_MOUNT_FLAGS (MS_NOSUID | MS_NODEV | MS_NOEXEC)

/*
 * Only callout resolves names. An app's own DNS query goes to the IPv4 dummy
 * address (RFC 7600), so it fails immediately and appears in the report.
 */
static const char resolv_conf[] = "nameserver 192.0.0.8\n";

/* All three resolve to SCRATCH, the last through the /dev mount. */
static const char *const scratch_directories[] = { "/tmp", "/var/tmp",
						   "/dev/shm" };

/* For clients that ignore the CA variables, such as those using GnuTLS. */
static const char *const system_ca_bundles[] = {
	"/etc/ssl/certs/ca-certificates.crt",
	"/etc/pki/tls/certs/ca-bundle.crt",
};

static int mount_filesystem(const char *type, const char *target,
			    unsigned long flags, const char *options)
{
	if (mount(type, target, type, flags, options))
		return rg_set_system_error("cannot mount %s on %s", type,
					   target);
	return 0;
}

static int clone_mount(const char *path)
{
	const int tree_fd =
		open_tree(AT_FDCWD, path, OPEN_TREE_CLONE | OPEN_TREE_CLOEXEC);

	return tree_fd < 0 ? rg_set_system_error("cannot bind %s", path) :
			     tree_fd;
}

/*
 * If @target is a symbolic link, mounts over the link itself. A missing @target
 * is not an error. A negative @tree_fd is returned unchanged.
 */
static int attach_mount(int tree_fd, const char *target)
{
	if (tree_fd < 0)
		return tree_fd;
	if (move_mount(tree_fd, "", AT_FDCWD, target,
		       MOVE_MOUNT_F_EMPTY_PATH) &&
	    errno != ENOENT)
		return rg_set_system_error("cannot mount on %s", target);
	return 0;
}

static int mount_over_file(const char *source, const char *target)
{
	rg_autoclose int tree_fd = clone_mount(source);

	return attach_mount(tree_fd, target);
}

int sandbox_bind_mount(const char *source, const char *target)
{
	if (mount(source, target, NULL, MS_BIND, NULL) && errno != ENOENT)
		return rg_set_system_error("cannot mount on %s", target);
	return 0;
}

/* Most nodes have only one bundle, and lstat() is far cheaper than a mount. */
static int replace_system_ca_bundles(void)
{
	struct stat file;
	int ret = 0;

	for (size_t i = 0; !ret && i < ARRAY_SIZE(system_ca_bundles); i++)
		if (!lstat(system_ca_bundles[i], &file))
			ret = mount_over_file(SANDBOX_CA, system_ca_bundles[i]);
	return ret;
}

int sandbox_create_file(const char *path, struct rg_span contents)
{
	rg_autoclose int fd =
		open(path, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0644);

	if (fd < 0 || rg_write_all(fd, contents))
		return rg_set_system_error("cannot write %s", path);
	return 0;
}

static int create_hosts_file(const struct rg_app *app)
{
	rg_autobuf struct rg_buf hosts = { 0 };

	rg_buf_append_str(&hosts, "127.0.0.1 localhost\n");
	for (size_t i = 0; app && i < app->workers.count; i++)
		rg_buf_printf(&hosts, SANDBOX_DISPATCH_ADDRESS " %s.worker\n",
			      app->workers.items[i]);
	return transparent_proxy_listen(app, &hosts) ?:
		       sandbox_create_file(HOSTS, rg_buf_to_span(&hosts));
}

static int create_devices(void)
{
	static const struct {
		const char *path;
		unsigned int minor;
	} nodes[] = {
		{ DEVICES "/null", 3 },	   { DEVICES "/zero", 5 },
		{ DEVICES "/full", 7 },	   { DEVICES "/random", 8 },
		{ DEVICES "/urandom", 9 },
	};
	static const char *const links[][2] = {
		{ DEVICES "/fd", "/proc/self/fd" },
		{ DEVICES "/stdin", "fd/0" },
		{ DEVICES "/stdout", "fd/1" },
		{ DEVICES "/stderr", "fd/2" },
	};
	bool failed = mkdir(DEVICES, 0755);

	for (size_t i = 0; !failed && i < ARRAY_SIZE(nodes); i++)
		failed = mknod(nodes[i].path, S_IFCHR | 0666,
			       makedev(1, nodes[i].minor));
	for (size_t i = 0; !failed && i < ARRAY_SIZE(links); i++)
		failed = symlink(links[i][1], links[i][0]);
	return failed ? rg_set_system_error(
				"cannot populate the sandbox's /dev") :
			0;
}

static int create_scratch_directory(uid_t uid)
{
	if (mkdir(SCRATCH, 0700) || chown(SCRATCH, uid, uid))
		return rg_set_system_error("cannot create %s", SANDBOX_HOME);
	return 0;
}

static int copy_device(const char *path)
{
	rg_autofree char *copy = rg_asprintf(RG_RUNTIME_DIRECTORY "%s", path);
	rg_autofree char *directory = rg_strdup(copy);
	dev_t number;
	const int ret = device_get_number(path, &number);

	if (ret)
		return ret;
	if (rg_create_directory(dirname(directory), 0755) ||
	    (mknod(copy, S_IFCHR | 0666, number) && errno != EEXIST))
		return rg_set_system_error("cannot create the device %s", path);
	return 0;
}

/* Everything is on one tmpfs, in which the app owns only SANDBOX_HOME. */
static int populate_runtime_directory(const struct sandbox_config *config)
{
	rg_autofree char *options = rg_asprintf("mode=755,size=%" PRIu64,
						config->limits->memory_limit);
	int ret = mount_filesystem("tmpfs", "/run", MS_NOSUID, options);

	if (ret)
		return ret;
	if (mkdir(RG_RUNTIME_DIRECTORY, 0755) || chdir(RG_RUNTIME_DIRECTORY))
		return rg_set_system_error(
			"cannot create " RG_RUNTIME_DIRECTORY);
	ret = sandbox_create_file(SANDBOX_CA, config->ca) ?:
		      create_hosts_file(config->app);
	ret = ret   ?:
		      sandbox_create_file(SANDBOX_JAVA_STORE,
					  config->java_store);
	ret = ret   ?:
		      sandbox_create_file(RESOLV_CONF,
					  rg_span_from_str(resolv_conf));
	ret = ret ?: create_devices();
	ret = ret ?: create_scratch_directory(config->uid);
	for (size_t i = 0; !ret && i < config->limits->devices.count; i++)
		ret = copy_device(config->limits->devices.items[i]);
	return ret;
}

static bool is_in_scratch(const char *path)
{
	for (size_t i = 0; i < ARRAY_SIZE(scratch_directories); i++)
		if (rg_path_is_within(path, scratch_directories[i]))
			return true;
	return false;
}

static int replace_shared_directories(const struct sandbox_config *config)
{
	int ret = populate_runtime_directory(config) ?:
			  sandbox_bind_mount(DEVICES, "/dev");

	ret = ret ?: sandbox_bind_mount(SCRATCH, "/tmp");
	ret = ret ?: sandbox_bind_mount(SCRATCH, "/var/tmp");
	if (!ret && config->ca.len)
		ret = replace_system_ca_bundles();
	ret = ret ?: mount_over_file(HOSTS, "/etc/hosts");
	ret = ret ?: mount_over_file(RESOLV_CONF, "/etc/resolv.conf");
	ret = ret   ?:
		      mount_filesystem("proc", "/proc", RESTRICTED_MOUNT_FLAGS,
				       "hidepid=invisible");
	ret = ret   ?:
		      mount_filesystem("sysfs", "/sys",
				       RESTRICTED_MOUNT_FLAGS | MS_RDONLY,
				       NULL);
	/*
	 * A backend serves every request, and its drivers' libraries need the
	 * unmasked /proc and /sys.
	 */
	if (ret || config->limits->backend)
		return ret;
	return statistics_mask();
}

int sandbox_mount_filesystems(const struct sandbox_config *config)
{
	struct mount_attr read_only = {
		.attr_set = MOUNT_ATTR_RDONLY | MOUNT_ATTR_NOSUID |
			    MOUNT_ATTR_NODEV,
		.propagation = MS_PRIVATE,
	};
	const mode_t old_umask = umask(0);
	rg_autoclose int directory = -1;
	int ret;

	if (mount_setattr(AT_FDCWD, "/", AT_RECURSIVE, &read_only,
			  sizeof(read_only)))
		return rg_set_system_error("cannot make the root read-only");
	/*
	 * The scratch mounts would hide a working directory below them, so
	 * clone it now and attach it again afterwards.
	 */
	if (is_in_scratch(config->directory)) {
		directory = clone_mount(config->directory);
		if (directory < 0)
			return directory;
	}
	ret = replace_shared_directories(config);
	if (!ret && directory >= 0)
		ret = rg_create_directory(config->directory, 0755) ?:
			      attach_mount(directory, config->directory);
	umask(old_umask);
	return ret;
}

// SPDX-License-Identifier: Apache-2.0
/* Checks relgate's kernel requirements before "up" changes anything. */
#include <linux/magic.h>
#include <string.h>
#include <sys/utsname.h>
#include <sys/vfs.h>
#include <unistd.h>

#include "lib/fs/file.h"

#include "relgatectl.h"

#define LINUX_VERSION_MIN "6.1"
#define SECURITY_MOUNT "/sys/kernel/security"
#define LIST_MAX 4096

static const struct {
	const char *path;
	const char *type;
	unsigned long magic;
} required_mounts[] = {
	{ RG_CGROUP_MOUNT, "cgroup2", CGROUP2_SUPER_MAGIC },
	{ "/sys/fs/bpf", "bpf", BPF_FS_MAGIC },
	{ SECURITY_MOUNT, "securityfs", SECURITYFS_MAGIC },
};

static const struct {
	const char *path;
	const char *token;
	const char *error_message;
} required_features[] = {
	{ SECURITY_MOUNT "/lsm", "bpf",
	  "the BPF LSM is not active: add bpf to lsm= on the command line of a kernel with CONFIG_BPF_LSM" },
	{ RG_CGROUP_MOUNT "/cgroup.controllers", "cpu",
	  "cgroup2 has no cpu controller: use a kernel with CONFIG_FAIR_GROUP_SCHED" },
	{ RG_CGROUP_MOUNT "/cgroup.controllers", "memory",
	  "cgroup2 has no memory controller: boot with cgroup_enable=memory" },
	{ RG_CGROUP_MOUNT "/cgroup.controllers", "pids",
	  "cgroup2 has no pids controller: use a kernel with CONFIG_CGROUP_PIDS" },
};

static bool file_contains_token(const char *path, const char *token)
{
	rg_autobuf struct rg_buf list = { 0 };
	char *remaining;

	if (rg_file_read(path, LIST_MAX, &list))
		return false;
	remaining = (char *)rg_buf_to_str(&list);
	while (remaining)
		if (!strcmp(strsep(&remaining, ", \n"), token))
			return true;
	return false;
}

int kernel_check(void)
{
	struct utsname kernel;
	struct statfs filesystem;

	uname(&kernel);
	if (strverscmp(kernel.release, LINUX_VERSION_MIN) < 0)
		return rg_set_error(
			-ENOSYS,
			"Linux %s is too old: boot " LINUX_VERSION_MIN
			" or later",
			kernel.release);
	for (size_t i = 0; i < ARRAY_SIZE(required_mounts); i++)
		if (statfs(required_mounts[i].path, &filesystem) ||
		    (unsigned long)filesystem.f_type !=
			    required_mounts[i].magic)
			return rg_set_error(
				-ENOSYS,
				"%s is not mounted: run \"mount -t %s none %s\"",
				required_mounts[i].type,
				required_mounts[i].type,
				required_mounts[i].path);
	for (size_t i = 0; i < ARRAY_SIZE(required_features); i++)
		if (!file_contains_token(required_features[i].path,
					 required_features[i].token))
			return rg_set_error(-ENOSYS, "%s",
					    required_features[i].error_message);
	if (access("/sys/kernel/btf/vmlinux", R_OK))
		return rg_set_error(
			-ENOSYS,
			"the kernel has no BTF: use one with CONFIG_DEBUG_INFO_BTF");
	return 0;
}

// SPDX-License-Identifier: Apache-2.0
/*
 * The userspace side of the seal. All checks, including a dry run in the
 * module, come before the first step that cannot be undone, so a refused seal
 * leaves the node usable.
 */
#include <fcntl.h>
#include <string.h>
#include <unistd.h>

#include <bpf/bpf.h>

#include "lib/fs/file.h"
#include "lib/policy/cgroup_paths.h"

#include "netlink.h"
#include "seal.h"

#define LOCKDOWN "/sys/kernel/security/lockdown"
#define SETTING_MAX 4096

struct setting {
	const char *path;
	const char *text;
	const char *error_message;
};

/* Each file, if the kernel has it, must start with the text. */
static const struct setting required_settings[] = {
	{ "/proc/sys/kernel/ftrace_enabled", "1",
	  "ftrace is off, and the guards with it: set kernel.ftrace_enabled to 1" },
	{ "/sys/kernel/kexec_loaded", "0",
	  "a kernel is loaded for kexec: run \"kexec -u\"" },
	{ "/sys/kernel/kexec_crash_loaded", "0",
	  "a crash kernel is loaded, which would save memory: run \"kexec -p -u\"" },
};

/*
 * Each can transmit without the device hook, or drive hardware from userspace.
 */
static const char *const bypassing_modules[] = {
	"ib_core", "pktgen", "sch_teql", "smc", "uio", "vfio", "vsock",
};

static bool file_contains(const char *path, const char *text, bool at_start)
{
	rg_autobuf struct rg_buf contents = { 0 };
	const char *match;

	if (rg_file_read(path, SETTING_MAX, &contents))
		return false;
	match = strstr(rg_buf_to_str(&contents), text);
	return match && (!at_start || match == rg_buf_to_str(&contents));
}

static int check_settings(void)
{
	for (size_t i = 0; i < ARRAY_SIZE(required_settings); i++)
		if (!access(required_settings[i].path, F_OK) &&
		    !file_contains(required_settings[i].path,
				   required_settings[i].text, true))
			return rg_set_error(-EBUSY, "%s",
					    required_settings[i].error_message);
	if (file_contains("/proc/swaps", "\n/", false))
		return rg_set_error(-EBUSY, "swap is on: run \"swapoff -a\"");
	if (access(LOCKDOWN, W_OK))
		return rg_set_error(
			-EOPNOTSUPP,
			"the lockdown LSM is not active: add lockdown to lsm= and mount securityfs");
	return 0;
}

static int check_modules(void)
{
	for (size_t i = 0; i < ARRAY_SIZE(bypassing_modules); i++) {
		rg_autofree char *path =
			rg_asprintf("/sys/module/%s", bypassing_modules[i]);

		if (!access(path, F_OK))
			return rg_set_error(
				-EBUSY,
				"the module %s has a way around the gate: unload it",
				bypassing_modules[i]);
	}
	return 0;
}

int rg_seal_check_kernel(void)
{
	return check_settings() ?: check_modules();
}

bool rg_seal_tolerates(unsigned int type)
{
	return type == BPF_PROG_TYPE_CGROUP_DEVICE ||
	       type == BPF_PROG_TYPE_CGROUP_SKB ||
	       type == BPF_PROG_TYPE_CGROUP_SOCK_ADDR ||
	       type == BPF_PROG_TYPE_CGROUP_SYSCTL ||
	       type == BPF_PROG_TYPE_SOCKET_FILTER || type == BPF_PROG_TYPE_LSM;
}

static bool is_own_program(const struct recorder_links *links, uint32_t id)
{
	for (size_t i = 0; i < links->count; i++)
		if (links->entries[i].program_id == id)
			return true;
	return false;
}

static int check_programs(const struct recorder_links *links)
{
	for (uint32_t id = 0; !bpf_prog_get_next_id(id, &id);) {
		rg_autoclose int fd = bpf_prog_get_fd_by_id(id);
		struct bpf_prog_info info = { 0 };
		uint32_t size = sizeof(info);

		if (fd == -ENOENT || is_own_program(links, id))
			continue;
		if (fd < 0 || bpf_obj_get_info_by_fd(fd, &info, &size))
			return rg_set_system_error(
				"cannot examine BPF program %u", id);
		if (!rg_seal_tolerates(info.type))
			return rg_set_error(
				-EBUSY,
				"BPF program %u (%s) could redirect packets or read memory: unload it",
				id, info.name);
	}
	return 0;
}

/*
 * Only the monitor's cgroup needs the check: the monitor creates each sandbox's
 * listeners, and the agent's other cgroups are recreated after the seal.
 */
static int check_packet_filters(void)
{
	static const enum bpf_attach_type hooks[] = { BPF_CGROUP_INET_INGRESS,
						      BPF_CGROUP_INET_EGRESS };
	rg_autoclose int cgroup = open(RG_CGROUP_MOUNT RG_CGROUP "/monitor",
				       O_RDONLY | O_DIRECTORY | O_CLOEXEC);

	for (size_t i = 0; i < ARRAY_SIZE(hooks); i++) {
		uint32_t count = 0;

		if (cgroup < 0 ||
		    bpf_prog_query(cgroup, hooks[i], BPF_F_QUERY_EFFECTIVE,
				   NULL, NULL, &count))
			return rg_set_system_error(
				"cannot examine the agent's cgroup");
		if (count)
			return rg_set_error(
				-EBUSY,
				"a cgroup packet filter could read the agent's traffic: see \"bpftool cgroup tree\", and detach it");
	}
	return 0;
}

static int check_gate(struct rg_gate *gate)
{
	struct rg_gate_status status;
	const int ret = rg_gate_get_status(gate, &status);

	if (ret)
		return ret;
	if (status.state == RELGATE_STATE_SEALED)
		return rg_set_error(-EROFS, "the node is sealed already");
	if (status.bypass[0])
		return rg_set_error(
			-EBUSY, "%s, which is a way around the gate: remove it",
			status.bypass);
	return 0;
}

static int send_seal(struct rg_gate *gate, const struct recorder_links *links,
		     bool dry_run)
{
	struct nlmsghdr *request =
		gate_init_message(gate, gate->buffer, RELGATE_CMD_SEAL);

	for (size_t i = 0; i < links->count; i++)
		mnl_attr_put_u32(request, RELGATE_A_LINK_FD,
				 links->entries[i].fd);
	if (dry_run)
		mnl_attr_put(request, RELGATE_A_DRY_RUN, 0, "");
	return gate_call(gate, request, NULL, NULL);
}

static int set_disable_flag(const char *path)
{
	return access(path, F_OK) ? 0 : rg_file_write_attribute(path, "1");
}

/*
 * Lockdown alone is not enough: "rmmod -f" ignores the module's reference
 * count, and a signed kernel can still be loaded with kexec.
 */
static int lock_kernel(void)
{
	int ret = 0;

	if (!file_contains(LOCKDOWN, "[confidentiality]", false))
		ret = rg_file_write_attribute(LOCKDOWN, "confidentiality");
	ret = ret ?: set_disable_flag("/proc/sys/kernel/kexec_load_disabled");
	return ret ?: set_disable_flag("/proc/sys/kernel/modules_disabled");
}

int rg_gate_seal(struct rg_gate *gate)
{
	RG_CLEANUP(recorder_links_close) struct recorder_links links = { 0 };
	int ret = check_gate(gate);

	ret = ret ?: recorder_links_open(&links);
	ret = ret ?: send_seal(gate, &links, true);
	ret = ret ?: rg_seal_check_kernel();
	ret = ret ?: check_programs(&links);
	ret = ret ?: check_packet_filters();
	ret = ret ?: seal_fill_device_map();
	ret = ret ?: recorder_links_attach(&links);

	/* The remaining steps cannot be undone. */
	ret = ret ?: seal_silence_kernel_log();
	ret = ret ?: lock_kernel();
	ret = ret ?: recorder_links_pin(&links);
	return ret ?: send_seal(gate, &links, false);
}

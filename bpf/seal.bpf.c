// SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause
/* LSM guards that restrict root once the module reports the node as sealed. */
#include <linux/magic.h>
#include <linux/mman.h>
#include <linux/netlink.h>
#include <linux/rtnetlink.h>

#include "shared.h"

#define MAX_BATCH 256

/* swapon() has no hook of its own, but it opens a file. */
#define NR_SWAPON 167
#define NR_SWAPON_IA32 87
#define X32_SYSCALL_BIT 0x40000000

struct {
	__uint(type, BPF_MAP_TYPE_HASH);
	__uint(max_entries, RELGATE_MAX_DEVICES);
	__type(key, struct relgate_device);
	__type(value, __u8);
} devices SEC(".maps");

static __always_inline bool is_sealed(void)
{
	return is_gate_state(RELGATE_STATE_SEALED);
}

static __always_inline bool is_device_listed(enum relgate_device_kind kind,
					     __u32 number)
{
	const struct relgate_device device = { kind, number };

	return bpf_map_lookup_elem(&devices, &device);
}

/* The seal lists volume number 0 if the root filesystem is on dm-verity. */
static __always_inline bool has_verity_root(void)
{
	return is_device_listed(RELGATE_DEVICE_VOLUME, 0);
}

/*
 * Denies a task outside the agent's cgroup tree. Apps pass, but have no
 * capability and a uid of their own, so ordinary permissions stop them.
 */
static __always_inline int require_agent(void)
{
	if (classify_task_cgroup(bpf_get_current_task_btf()) == CGROUP_OUTSIDE)
		return return_error(-EPERM);
	return 0;
}

static __always_inline int check_task_access(struct task_struct *task)
{
	if (is_sealed() && (get_tags(task) & TAG_PRIVATE ||
			    classify_task_cgroup(task) != CGROUP_OUTSIDE))
		return require_agent();
	return 0;
}

/*
 * Allows only read-only queries, which the audit needs, and systemd's device
 * filters. Packet filters are denied: one on a sandbox's cgroup could read its
 * traffic.
 */
SEC("lsm/bpf")
int BPF_PROG(rg_seal_bpf, int command, union bpf_attr *attr)
{
	if (!is_sealed())
		return 0;
	switch (command) {
	case BPF_OBJ_GET:
	case BPF_OBJ_GET_INFO_BY_FD:
	case BPF_PROG_GET_NEXT_ID:
	case BPF_PROG_GET_FD_BY_ID:
	case BPF_MAP_GET_NEXT_ID:
	case BPF_MAP_GET_FD_BY_ID:
	case BPF_LINK_GET_NEXT_ID:
	case BPF_LINK_GET_FD_BY_ID:
	case BPF_BTF_GET_NEXT_ID:
	case BPF_BTF_GET_FD_BY_ID:
	case BPF_PROG_QUERY:
	case BPF_TASK_FD_QUERY:
		return 0;
	case BPF_PROG_LOAD:
		/*
		 * Even these can write to a map, so a node image, which has no
		 * systemd, loads none.
		 */
		if (attr->prog_type == BPF_PROG_TYPE_CGROUP_DEVICE &&
		    !has_verity_root())
			return 0;
		break;
	case BPF_PROG_ATTACH:
	case BPF_PROG_DETACH:
		if (attr->attach_type == BPF_CGROUP_DEVICE)
			return 0;
		break;
	}
	return return_error(-EPERM);
}

/*
 * A tc filter or action can send a packet past the hook, or rewrite it after. A
 * batch that is malformed, or has MAX_BATCH messages or more, is denied too.
 */
SEC("lsm/netlink_send")
int BPF_PROG(rg_seal_tc, struct sock *sk, struct sk_buff *skb)
{
	const unsigned char *data = BPF_CORE_READ(skb, data);
	const __u32 len = skb->len;
	struct nlmsghdr header;
	__u64 offset = 0;

	if (sk->sk_protocol != NETLINK_ROUTE || !is_sealed())
		return 0;
	for (int i = 0; i < MAX_BATCH; i++) {
		if (offset + sizeof(header) > len)
			return 0;
		if (bpf_probe_read_kernel(&header, sizeof(header),
					  data + offset) ||
		    header.nlmsg_len < sizeof(header) ||
		    header.nlmsg_type == RTM_NEWTFILTER ||
		    header.nlmsg_type == RTM_NEWACTION ||
		    header.nlmsg_type == RTM_NEWCHAIN)
			break;
		offset += NLMSG_ALIGN(header.nlmsg_len);
	}
	return return_error(-EPERM);
}

/*
 * Covers access to memory, descriptors and namespaces by ptrace(), /proc or a
 * pidfd.
 */
SEC("lsm/ptrace_access_check")
int BPF_PROG(rg_seal_ptrace, struct task_struct *task)
{
	return check_task_access(task);
}

/* A raised limit would let a signal dump the task's core. */
SEC("lsm/task_setrlimit")
int BPF_PROG(rg_seal_rlimit, struct task_struct *task)
{
	if (task == bpf_get_current_task_btf()->group_leader)
		return 0;
	return check_task_access(task);
}

/* Lockdown still allows sampling every task's user stack. */
SEC("lsm/perf_event_open")
int BPF_PROG(rg_seal_perf)
{
	if (is_sealed())
		return return_error(-EPERM);
	return 0;
}

static __always_inline bool is_in_swapon(void)
{
	struct task_struct *task = bpf_get_current_task_btf();
	const struct pt_regs *regs = (void *)bpf_task_pt_regs(task);
	const __u32 number = regs->orig_ax & ~X32_SYSCALL_BIT;

	if (task->thread_info.status & TS_COMPAT)
		return number == NR_SWAPON_IA32;
	return number == NR_SWAPON;
}

SEC("lsm/file_open")
int BPF_PROG(rg_seal_open, struct file *file)
{
	const struct inode *inode = file->f_inode;

	if (!is_sealed())
		return 0;
	if (is_in_swapon())
		return return_error(-EPERM);
	if ((inode->i_mode & S_IFMT) == S_IFCHR &&
	    is_device_listed(RELGATE_DEVICE_RESERVED, inode->i_rdev))
		return require_agent();
	return 0;
}

/* Both a write to cgroup.procs and CLONE_INTO_CGROUP reach this hook. */
SEC("lsm/inode_permission")
int BPF_PROG(rg_seal_write, struct inode *inode, int mask)
{
	if (!(mask & MAY_WRITE) || !is_sealed())
		return 0;
	switch (inode->i_sb->s_magic) {
	case CGROUP2_SUPER_MAGIC:
		if (classify_cgroup_node(BPF_CORE_READ(inode, i_private)) ==
		    CGROUP_OUTSIDE)
			return 0;
		return require_agent();
	case BPF_FS_MAGIC:
		/* Keeps the pins, by which a restarted agent finds its ring. */
		if ((inode->i_mode & S_IFMT) == S_IFDIR)
			return return_error(-EPERM);
		return 0;
	case BINFMTFS_MAGIC:
		/* A registered interpreter would run inside the agent. */
		return return_error(-EPERM);
	default:
		return 0;
	}
}

/* On a node image, code runs only from the listed dm-verity volumes. */
static __always_inline int check_executable_file(const struct file *file)
{
	if (is_sealed() && has_verity_root() &&
	    !is_device_listed(RELGATE_DEVICE_VOLUME,
			      file->f_inode->i_sb->s_dev))
		return return_error(-EPERM);
	return 0;
}

SEC("lsm/bprm_check_security")
int BPF_PROG(rg_seal_exec, struct linux_binprm *program)
{
	return check_executable_file(program->file);
}

SEC("lsm/mmap_file")
int BPF_PROG(rg_seal_mmap, struct file *file,
	     unsigned long requested_protection, unsigned long protection)
{
	const void *map;

	if (!file || !is_sealed())
		return 0;
	/*
	 * A mapping of the ring can read its records, or skip them. A backend
	 * could signal a user's data to the operator through its counter.
	 */
	map = BPF_CORE_READ(file, private_data);
	if (map == &records || map == &backend_denials)
		return require_agent();
	return protection & PROT_EXEC ? check_executable_file(file) : 0;
}

SEC("lsm/file_mprotect")
int BPF_PROG(rg_seal_protect, struct vm_area_struct *area,
	     unsigned long requested_protection, unsigned long protection)
{
	const struct file *file = area->vm_file;

	return file && protection & PROT_EXEC ? check_executable_file(file) : 0;
}

/* A mount could replace the measured files. */
static __always_inline int check_mount_change(void)
{
	return is_sealed() && has_verity_root() ? require_agent() : 0;
}

SEC("lsm/sb_mount")
int BPF_PROG(rg_seal_mount)
{
	return check_mount_change();
}

SEC("lsm/move_mount")
int BPF_PROG(rg_seal_move)
{
	return check_mount_change();
}

SEC("lsm/sb_umount")
int BPF_PROG(rg_seal_umount)
{
	return check_mount_change();
}

SEC("lsm/sb_pivotroot")
int BPF_PROG(rg_seal_pivot)
{
	return check_mount_change();
}

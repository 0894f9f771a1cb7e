// SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause
/*
 * Guards against signalling between sandboxes. Sandboxes share the inodes of
 * the node's files, and the kernel keeps locks, watches and futex queues per
 * inode. These programs refuse the operations by which one sandbox could
 * observe the state that another has set. Shared locks and watches for
 * modification stay allowed, since no sandbox can observe or trigger them.
 */
#include <asm/signal.h>
#include <asm/unistd.h>
#include <linux/fcntl.h>
#include <linux/inotify.h>
#include <linux/magic.h>

#include "shared.h"

/*
 * The events that only a writer causes, and FS_DN_MULTISHOT, FS_ISDIR and
 * FS_EVENT_ON_CHILD, which are flags. fanotify and dnotify use the same bits.
 */
#define MODIFICATION_EVENTS                                             \
	(IN_MODIFY | IN_ATTRIB | IN_CLOSE_WRITE | IN_MOVE | IN_CREATE | \
	 IN_DELETE | IN_DELETE_SELF | IN_MOVE_SELF | IN_UNMOUNT | 0x78000000)

/* Linux 6.7 added these, after the oldest supported headers. */
#define NR_FUTEX_WAKE 454
#define NR_FUTEX_REQUEUE 456

#pragma clang attribute push(__attribute__((preserve_access_index)), \
			     apply_to = record)

typedef struct {
	__u32 val;
} kuid_t;

struct inode___uid {
	kuid_t i_uid;
};

struct address_space {
	struct inode___uid *host;
};

struct page {
	struct address_space *mapping;
};

struct dentry {
	struct super_block *d_sb;
};

struct path___dentry {
	struct dentry *dentry;
};

#pragma clang attribute pop

static __always_inline bool is_in_sandbox(void)
{
	return get_tags(bpf_get_current_task_btf()) & TAG_CONFINED;
}

/*
 * Whether other sandboxes can open the same inode. Writable mounts are private
 * to a sandbox. All eventfd, epoll, timerfd and signalfd files share one inode,
 * and each namespace has one.
 */
static __always_inline bool is_shared_path(const struct path *path)
{
	const unsigned long magic = BPF_CORE_READ(
		(const struct path___dentry *)path, dentry, d_sb, s_magic);

	return BPF_CORE_READ(path, mnt, mnt_flags) & MNT_READONLY ||
	       magic == ANON_INODE_FS_MAGIC || magic == NSFS_MAGIC;
}

/* An exclusive lock fails or waits if another sandbox holds any lock. */
SEC("lsm/file_lock")
int BPF_PROG(rg_lock, struct file *file, unsigned int type)
{
	if (type == F_WRLCK && is_in_sandbox() && is_shared_path(&file->f_path))
		return return_error(-ENOLCK);
	return 0;
}

SEC("lsm/file_fcntl")
int BPF_PROG(rg_fcntl, struct file *file, unsigned int command)
{
	switch (command) {
	/* agent/monitor/emulation.c answers these two before they get here. */
	case F_GETLK:
	case F_OFD_GETLK:
	case F_SETLEASE:
	/* The hint is stored in the inode, and needs no write permission. */
	case F_SET_RW_HINT:
		if (is_in_sandbox() && is_shared_path(&file->f_path))
			return return_error(-ENOLCK);
	}
	return 0;
}

SEC("lsm/path_notify")
int BPF_PROG(rg_watch, const struct path *path, __u64 events)
{
	if (events & ~(__u64)MODIFICATION_EVENTS && is_in_sandbox() &&
	    is_shared_path(path))
		return return_error(-EACCES);
	return 0;
}

static __always_inline bool is_in_futex_call(void)
{
	const struct pt_regs *regs =
		(void *)bpf_task_pt_regs(bpf_get_current_task_btf());
	const __u32 number = regs->orig_ax;

	return number == __NR_futex || number == __NR_futex_waitv ||
	       number == __NR_restart_syscall ||
	       (number >= NR_FUTEX_WAKE && number <= NR_FUTEX_REQUEUE);
}

/*
 * A process-shared futex in a file's page is keyed by the inode. A sandbox can
 * map a shared inode's pages only read-only, and only for such a mapping does
 * get_futex_key() pin the page without FOLL_WRITE. Futexes have no LSM hook, so
 * the call cannot be refused: SIGKILL keeps it from sleeping or returning.
 */
SEC("fexit/get_user_pages_fast")
int BPF_PROG(rg_futex, unsigned long address, int page_count,
	     unsigned int flags, void *pages, int pinned_count)
{
	struct page *page = NULL;
	__u64 page_array = 0;

	if (flags || pinned_count != 1 || !is_in_sandbox() ||
	    !is_in_futex_call())
		return 0;
	/* The verifier refuses direct access to a pointer to a pointer. */
	bpf_get_func_arg(ctx, 3, &page_array);
	bpf_probe_read_kernel(&page, sizeof(page), (void *)page_array);
	/* A failed read gives uid 0, which is no sandbox's. */
	if (BPF_CORE_READ(page, mapping, host, i_uid.val) !=
	    (__u32)bpf_get_current_uid_gid())
		bpf_send_signal(SIGKILL);
	return 0;
}

// SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause
/*
 * LSM guards for the egress paths that netfilter cannot see. They apply as soon
 * as they are loaded.
 */
#include <linux/in.h>
#include <linux/magic.h>
#include <linux/sched.h>

#include "shared.h"

#define RDMA_MAJOR 231

static __always_inline bool is_confined(void)
{
	struct task_struct *task = bpf_get_current_task_btf();

	return get_tags(task) & TAG_CONFINED ||
	       classify_task_cgroup(task) == CGROUP_SANDBOX;
}

/* Denies an attempt that has no address, and counts it for its sandbox. */
static __always_inline int count_and_deny(void)
{
	const __u64 *request = get_current_request();
	__u64 *backend_count = request ? NULL : find_backend_denials();
	struct denial_totals *totals;

	totals = request ? bpf_map_lookup_elem(&request_totals, request) : NULL;
	if (totals)
		__sync_fetch_and_add(&totals->unrecorded, 1);
	if (backend_count)
		__sync_fetch_and_add(backend_count, 1);
	return return_error(-EPERM);
}

/* Whether such a socket is local-only, or transmits through the device hook. */
static __always_inline bool is_gated(int family, int protocol)
{
	switch (family) {
	case AF_INET:
	case AF_INET6:
		return protocol != IPPROTO_SMC;
	case AF_UNIX:
	case AF_NETLINK:
	case AF_PACKET:
	case AF_ALG:
		return true;
	default:
		return false;
	}
}

static __always_inline bool is_tcp_or_udp(int type, int protocol)
{
	return (type == SOCK_STREAM &&
		(!protocol || protocol == IPPROTO_TCP)) ||
	       (type == SOCK_DGRAM && (!protocol || protocol == IPPROTO_UDP));
}

SEC("lsm/socket_create")
int BPF_PROG(rg_socket, int family, int type, int protocol, int kern)
{
	struct task_struct *task = bpf_get_current_task_btf();

	if (kern)
		return 0;
	if (!is_gated(family, protocol))
		return is_gate_state(RELGATE_STATE_OBSERVE) ? 0 :
							      count_and_deny();
	if ((family != AF_INET && family != AF_INET6) ||
	    !(get_tags(task) & TAG_CONFINED))
		return 0;
	/* An app that was moved to another cgroup must not gain its rules. */
	if (classify_task_cgroup(task) != CGROUP_SANDBOX)
		return return_error(-EPERM);
	/* Some runtimes try this for every listener, and then use TCP. */
	if (protocol == IPPROTO_MPTCP)
		return return_error(-EPROTONOSUPPORT);
	/* The cgroup hooks record attempts only for TCP and UDP. */
	return is_tcp_or_udp(type, protocol) ? 0 : count_and_deny();
}

/*
 * Keeps a sandbox from reaching a Unix socket of another network namespace,
 * which is possible by path, though not by abstract name.
 */
static __always_inline int check_unix_peer(const struct sock *from,
					   const struct sock *to)
{
	if (from->__sk_common.skc_net.net == to->__sk_common.skc_net.net)
		return 0;
	return is_confined() ? count_and_deny() : 0;
}

SEC("lsm/unix_stream_connect")
int BPF_PROG(rg_unix_connect, struct sock *from, struct sock *to)
{
	return check_unix_peer(from, to);
}

SEC("lsm/unix_may_send")
int BPF_PROG(rg_unix_send, struct socket *from, struct socket *to)
{
	const struct sock *sender = from->sk, *receiver = to->sk;

	return sender && receiver ? check_unix_peer(sender, receiver) : 0;
}

SEC("lsm/file_open")
int BPF_PROG(rg_open, struct file *file)
{
	const struct inode *inode = file->f_inode;

	switch (inode->i_mode & S_IFMT) {
	case S_IFIFO:
		/* A read-only mount does not stop writes to a FIFO on it. */
		if (file->f_path.mnt->mnt_flags & MNT_READONLY && is_confined())
			return count_and_deny();
		return 0;
	case S_IFCHR:
		if (inode->i_rdev >> RELGATE_MINOR_BITS == RDMA_MAJOR &&
		    !is_gate_state(RELGATE_STATE_OBSERVE))
			return count_and_deny();
		return 0;
	default:
		return 0;
	}
}

/* Refuses to pass a granted socket, which the module marks S_IMMUTABLE. */
SEC("lsm/file_receive")
int BPF_PROG(rg_receive, struct file *file)
{
	const struct inode *inode = file->f_inode;

	if (inode->i_sb->s_magic == SOCKFS_MAGIC &&
	    inode->i_flags & S_IMMUTABLE)
		return return_error(-EPERM);
	return 0;
}

/*
 * Propagates tags to a new task. A process that has had a grant may create
 * threads but no process, which would inherit its granted sockets.
 */
SEC("lsm/task_alloc")
int BPF_PROG(rg_fork, struct task_struct *child, unsigned long flags)
{
	struct task_struct *task = bpf_get_current_task_btf();
	__u32 tags = get_tags(task) & ~TAG_GRANTED;
	const enum cgroup_class cgroup_class = classify_task_cgroup(task);

	if (!(flags & CLONE_THREAD) &&
	    get_tags(task->group_leader) & TAG_GRANTED)
		return return_error(-EPERM);
	if (cgroup_class == CGROUP_SANDBOX)
		tags |= TAG_CONFINED;
	if (cgroup_class != CGROUP_OUTSIDE &&
	    is_gate_state(RELGATE_STATE_SEALED))
		tags |= TAG_PRIVATE;
	if (tags && !(add_tags(task, tags) && add_tags(child, tags)))
		return return_error(-ENOMEM);
	return 0;
}

/* A new program would inherit the granted sockets too. */
SEC("lsm/bprm_check_security")
int BPF_PROG(rg_exec)
{
	if (get_tags(bpf_get_current_task_btf()->group_leader) & TAG_GRANTED)
		return return_error(-EPERM);
	return 0;
}

// SPDX-License-Identifier: GPL-2.0-only
/*
 * The socket options RELGATE_SO_GRANT and RELGATE_SO_RELEASE, and their
 * permission checks. Every connection needs a grant, and a netlink command
 * would cost more than the grant itself.
 */
#include <linux/fdtable.h>
#include <linux/file.h>
#include <linux/module.h>

#include "grant.h"

static_assert(sizeof(struct relgate_lease) == 64);

static int check_lease(const struct relgate_lease *lease)
{
	const bool has_bundle_digest = memchr_inv(lease->bundle_digest, 0,
						  sizeof(lease->bundle_digest));

	if (lease->class > RELGATE_CLASS_MEMBER || lease->reserved ||
	    has_bundle_digest != (relgate_class_to_process(lease->class) ==
				  RELGATE_PARTY_DISPATCH))
		return -EINVAL;
	if (!lease->port)
		return -ERANGE;
	if (lease->class == RELGATE_CLASS_MEMBER)
		return lease->request || lease->lifetime_ms ? -EINVAL : 0;
	if (!lease->lifetime_ms || lease->lifetime_ms > RELGATE_MAX_LIFETIME_MS)
		return -ERANGE;
	return 0;
}

static int check_caller(enum relgate_class class)
{
	const bool is_proxy = relgate_policy_get()->role == RELGATE_ROLE_PROXY;

	if (!relgate_process_is_current(relgate_class_to_process(class)))
		return -EPERM;
	/* A proxy is in no ensemble, and a worker calls no tool or worker. */
	return is_proxy == (class == RELGATE_CLASS_MEMBER) ? -EACCES : 0;
}

/*
 * Checks the socket's type, and that no other process can write to it: a second
 * descriptor, or a descriptor table shared outside this thread group, could
 * send data that the caller has not recorded.
 */
static int check_socket(const struct sock *sk, enum relgate_class class)
{
	const int fdtable_users = atomic_read(&current->files->count);
	/*
	 * One for the descriptor; fdget() takes another if the table is shared.
	 */
	const long own_references = fdtable_users > 1 ? 2 : 1;
	const bool is_udp = sk->sk_type == SOCK_DGRAM &&
			    sk->sk_protocol == IPPROTO_UDP;

	/* MPTCP and SMC pass options on to kernel sockets of their own. */
	if (sk->sk_kern_sock ||
	    !(sk_is_tcp(sk) || (is_udp && class == RELGATE_CLASS_LOOKUP)))
		return -EPROTOTYPE;
	if (file_count(sk->sk_socket->file) > own_references ||
	    fdtable_users > get_nr_threads(current))
		return -ETOOMANYREFS;
	return 0;
}

static int handle_grant(struct sock *sk, const struct relgate_lease *lease)
{
	struct relgate_request *request = NULL;
	int err;

	err = check_lease(lease) ?: check_caller(lease->class);
	if (err)
		return err;
	if (lease->class != RELGATE_CLASS_MEMBER) {
		request = relgate_request_find(lease->request);
		if (!request)
			return -ESRCH;
	}
	return check_socket(sk, lease->class) ?:
		       relgate_grant_lease(sk, request, lease);
}

static int handle_release(const struct sock *sk)
{
	struct relgate_grant *grant = relgate_grant_find(sk);

	if (!grant)
		return -ENOTCONN;
	if (!relgate_process_is_current(relgate_class_to_process(grant->class)))
		return -EPERM;
	return relgate_grant_release(grant);
}

static int set_option(struct sock *sk, int name, sockptr_t value,
		      unsigned int size)
{
	struct relgate_lease lease;
	int err;

	/*
	 * Only the initial namespace, so that a sandbox cannot contend for
	 * relgate_lock.
	 */
	if (!net_eq(sock_net(sk), &init_net))
		return -ENOPROTOOPT;
	if (size != (name == RELGATE_SO_GRANT ? sizeof(lease) : 0))
		return -EINVAL;
	if (size && copy_from_sockptr(&lease, value, sizeof(lease)))
		return -EFAULT;

	mutex_lock(&relgate_lock);
	if (relgate_get_state() == RELGATE_STATE_OFF)
		err = -ENETDOWN;
	else
		err = size ? handle_grant(sk, &lease) : handle_release(sk);
	mutex_unlock(&relgate_lock);
	return err;
}

struct nf_sockopt_ops relgate_sockopts = {
	.pf = PF_INET,
	.set_optmin = RELGATE_SO_GRANT,
	.set_optmax = RELGATE_SO_RELEASE + 1,
	.set = set_option,
	.owner = THIS_MODULE,
};

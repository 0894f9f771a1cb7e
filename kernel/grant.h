/* SPDX-License-Identifier: GPL-2.0-only */
/* The table of granted sockets, and its lookup on the packet path. */
#ifndef _RELGATE_GRANT_H
#define _RELGATE_GRANT_H

#include <linux/hash.h>
#include <linux/jiffies.h>

#include "relgate.h"

/**
 * struct relgate_grant - a socket, from its first grant until it is closed
 * @by_socket: in relgate_grants
 * @sk: the socket; the reference keeps its address from being reused
 * @expires: the end of the lease in jiffies; 0 after end_lease()
 * @address: the only permitted destination; IPv4 is v4-mapped
 * @ethertype: ETH_P_IP or ETH_P_IPV6, to match @address
 * @port: the only permitted destination port
 * @protocol: IPPROTO_TCP or IPPROTO_UDP
 * @class: an enum relgate_class
 * @revoked: no further lease is possible, because the socket was aborted or its
 *   process was unregistered
 * @request: the request that has the lease; NULL if idle, or for a member link
 * @lease_node: in @request->leases
 * @sweep_node: in the list of all grants, in sweep order
 * @rcu: for kfree_rcu()
 *
 * The socket is leased until @expires, and idle afterwards. The hooks read the
 * members down to @protocol under RCU, and of those only @expires changes.
 * relgate_lock guards the rest.
 */
struct relgate_grant {
	struct hlist_node by_socket;
	struct sock *sk;
	u64 expires;
	struct in6_addr address;
	__be16 ethertype;
	__be16 port;
	u8 protocol;

	u8 class;
	bool revoked;
	struct relgate_request *request;
	struct list_head lease_node;
	struct list_head sweep_node;
	struct rcu_head rcu;
};

/* One bucket per possible grant, so that a full table does not slow lookups. */
#define RELGATE_GRANT_HASH_BITS const_ilog2(RELGATE_MAX_GRANTS)

extern struct hlist_head relgate_grants[RELGATE_MAX_GRANTS];

/**
 * relgate_grant_get_bucket() - hash a socket's address
 * @sk: the socket; not dereferenced
 *
 * Return: its bucket in relgate_grants.
 */
static inline struct hlist_head *relgate_grant_get_bucket(const struct sock *sk)
{
	return &relgate_grants[hash_32((unsigned long)sk,
				       RELGATE_GRANT_HASH_BITS)];
}

/**
 * relgate_grant_find() - look up the grant of a socket
 * @sk: the socket, or NULL; not dereferenced
 *
 * Context: under RCU or relgate_lock.
 * Return: the grant, leased or idle, or NULL.
 */
static __always_inline struct relgate_grant *
relgate_grant_find(const struct sock *sk)
{
	struct relgate_grant *grant;

	hlist_for_each_entry_rcu(grant, relgate_grant_get_bucket(sk), by_socket,
				 rcu_read_lock_bh_held() ||
					 lockdep_is_held(&relgate_lock))
		if (likely(grant->sk == sk))
			return grant;
	return NULL;
}

/**
 * relgate_grant_is_leased() - test whether a socket may send payload
 * @grant: the socket's grant
 *
 * Return: true until the lease expires or is ended.
 */
static inline bool relgate_grant_is_leased(const struct relgate_grant *grant)
{
	return time_before64(get_jiffies_64(), READ_ONCE(grant->expires));
}

/**
 * relgate_class_to_process() - get the process that may use a grant class
 * @class: the class
 *
 * Return: callout for lookups and tools; dispatch for workers and members.
 */
static inline enum relgate_party
	relgate_class_to_process(enum relgate_class class)
{
	return class == RELGATE_CLASS_LOOKUP || class == RELGATE_CLASS_TOOL ?
		       RELGATE_PARTY_CALLOUT :
		       RELGATE_PARTY_DISPATCH;
}

/**
 * relgate_grant_lease() - record and start a lease, or renew one
 * @sk: a socket that only the caller has open
 * @request: the request to lease @sk to, or NULL for a member link
 * @lease: validated parameters, from the process registered for their class
 *
 * The caller holds relgate_lock, as it does for the next four functions.
 *
 * Return: 0, -EISCONN if @sk is already connected or has another destination,
 * -EBUSY if another request has the lease, -ECONNABORTED if the grant is
 * revoked, -ENOSPC, -ENOMEM, or an error from relgate_emit_event_checked().
 */
int relgate_grant_lease(struct sock *sk, struct relgate_request *request,
			const struct relgate_lease *lease);

/**
 * relgate_grant_release() - end a lease before it expires
 * @grant: the grant
 *
 * Return: 0 if the socket can be leased again, or -EBUSY if the grant is
 * revoked, as it is when the socket had unacknowledged data.
 */
int relgate_grant_release(struct relgate_grant *grant);

/**
 * relgate_grants_revoke_request() - end all leases of a request
 * @request: the request that is being closed
 */
void relgate_grants_revoke_request(struct relgate_request *request);

/**
 * relgate_grants_revoke_process() - permanently revoke a process's grants
 * @process: callout or dispatch
 */
void relgate_grants_revoke_process(enum relgate_party process);

/**
 * relgate_grants_clear() - free all grants, after the hooks are removed
 */
void relgate_grants_clear(void);

/**
 * relgate_grants_init() - register the notifier that ends leases at suspend
 *
 * Return: 0, or the error from register_pm_notifier().
 */
int relgate_grants_init(void);

/**
 * relgate_grants_exit() - unregister that notifier and stop the sweep
 */
void relgate_grants_exit(void);

#endif

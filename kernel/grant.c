// SPDX-License-Identifier: GPL-2.0-only
/*
 * Grants. A grant binds one socket to one destination, and is leased to one
 * request at a time.
 *
 * No record, no packet. The hooks accept payload from a granted socket only
 * while grant->expires is in the future, and relgate_grant_lease() holds the
 * only store of a nonzero value to it. For a new lease, that store comes after
 * the recorder has copied the GRANT record into its ring and marked the event
 * as done. The tracepoint runs synchronously and relgate_lock is held
 * throughout, so the request cannot close in between. If the ring is full or
 * the recorder is missing, the function returns first and the socket stays
 * unable to send. A renewal writes no record, because it cannot change the
 * request or the destination.
 */
#include <linux/suspend.h>
#include <net/ipv6.h>
#include <net/tcp.h>

#include "grant.h"

/*
 * A module gets no notification when a socket closes, so grants are swept:
 * SWEEP_PER_GRANT for each new grant, which keeps up with any creation rate,
 * and SWEEP_PER_TICK each second.
 */
#define SWEEP_PER_GRANT 2
#define SWEEP_PER_TICK 1024

static void on_sweep_timer(struct work_struct *work);

struct hlist_head relgate_grants[RELGATE_MAX_GRANTS];
static LIST_HEAD(all_grants);
static unsigned int grant_count;
static DECLARE_DELAYED_WORK(sweep_work, on_sweep_timer);

/* Whether @sk has queued data that it would later transmit or retransmit. */
static bool has_unacknowledged_data(struct sock *sk)
{
	const int fin_queued = TCPF_FIN_WAIT1 | TCPF_CLOSING | TCPF_LAST_ACK;
	u32 pending_bytes;

	if (sk->sk_protocol != IPPROTO_TCP)
		return sk_wmem_alloc_get(sk);
	if (sk->sk_state == TCP_CLOSE)
		return false;
	pending_bytes = tcp_sk(sk)->write_seq - tcp_sk(sk)->snd_una;
	/* A queued FIN takes one sequence number, but is not data. */
	return pending_bytes > !!(BIT(sk->sk_state) & fin_queued);
}

/*
 * Clearing grant->expires is not enough. TCP would keep the dropped data and
 * retransmit it during the next lease, under another request's record. So a
 * socket that still has data is aborted, and its grant revoked for good.
 */
static void end_lease(struct relgate_grant *grant)
{
	struct sock *sk = grant->sk;
	bool must_abort;

	lockdep_assert_held(&relgate_lock);

	WRITE_ONCE(grant->expires, 0);
	grant->request = NULL;
	list_del_init(&grant->lease_node);

	lock_sock(sk);
	must_abort = has_unacknowledged_data(sk);
	release_sock(sk);
	if (!must_abort)
		return;
	if (!grant->revoked)
		relgate_counter_add(RELGATE_COUNTER_ABORTED, 1);
	grant->revoked = true;
	if (sk->sk_protocol == IPPROTO_TCP)
		tcp_abort(sk, ECONNABORTED);
}

/*
 * The socket may be freed before the grace period ends. That is safe because
 * the hooks only compare its address: a lookup that still finds this grant
 * started before the unlink, and so before a new socket could reuse the
 * address.
 */
static void grant_remove(struct relgate_grant *grant)
{
	hlist_del_rcu(&grant->by_socket);
	list_del(&grant->lease_node);
	list_del(&grant->sweep_node);
	grant_count--;
	relgate_counter_add(RELGATE_COUNTER_SOCKETS, -1);
	sock_put(grant->sk);
	kfree_rcu(grant, rcu);
}

/* Closed by its process and by its protocol, with no packet still queued. */
static bool is_socket_finished(struct sock *sk)
{
	return sock_flag(sk, SOCK_DEAD) && !sk_wmem_alloc_get(sk) &&
	       (sk->sk_protocol != IPPROTO_TCP ||
		READ_ONCE(sk->sk_state) == TCP_CLOSE);
}

/* Visits up to @budget grants: frees finished ones, and ends expired leases. */
static void sweep_grants(unsigned int budget)
{
	struct relgate_grant *grant;

	for (budget = min(budget, grant_count); budget; budget--) {
		grant = list_first_entry(&all_grants, typeof(*grant),
					 sweep_node);
		list_move_tail(&grant->sweep_node, &all_grants);
		if (is_socket_finished(grant->sk))
			grant_remove(grant);
		else if (!relgate_grant_is_leased(grant))
			end_lease(grant);
	}
}

static void on_sweep_timer(struct work_struct *work)
{
	mutex_lock(&relgate_lock);
	sweep_grants(SWEEP_PER_TICK);
	if (grant_count)
		queue_delayed_work(relgate_wq, &sweep_work, HZ);
	mutex_unlock(&relgate_lock);
}

/* Returns an idle grant that is not yet in the table, or an ERR_PTR(). */
static struct relgate_grant *grant_new(struct sock *sk,
				       const struct relgate_lease *lease)
{
	struct relgate_grant *grant;

	/* An existing connection was opened without a record. */
	if (sk->sk_protocol == IPPROTO_TCP &&
	    READ_ONCE(sk->sk_state) != TCP_CLOSE)
		return ERR_PTR(-EISCONN);
	sweep_grants(SWEEP_PER_GRANT);
	if (grant_count == RELGATE_MAX_GRANTS)
		sweep_grants(grant_count);
	if (grant_count == RELGATE_MAX_GRANTS)
		return ERR_PTR(-ENOSPC);
	grant = kzalloc(sizeof(*grant), GFP_KERNEL);
	if (!grant)
		return ERR_PTR(-ENOMEM);
	grant->sk = sk;
	memcpy(&grant->address, lease->address, sizeof(grant->address));
	grant->ethertype = ipv6_addr_v4mapped(&grant->address) ?
				   htons(ETH_P_IP) :
				   htons(ETH_P_IPV6);
	grant->port = htons(lease->port);
	grant->protocol = sk->sk_protocol;
	grant->class = lease->class;
	INIT_LIST_HEAD(&grant->lease_node);
	return grant;
}

static void grant_insert(struct relgate_grant *grant)
{
	struct inode *inode = SOCK_INODE(grant->sk->sk_socket);

	/*
	 * Marks the socket for rg_receive() in bpf/guards.bpf.c. No system call
	 * sets or clears S_IMMUTABLE on a socket.
	 */
	inode_set_flags(inode, S_IMMUTABLE, S_IMMUTABLE);
	sock_hold(grant->sk);
	hlist_add_head_rcu(&grant->by_socket,
			   relgate_grant_get_bucket(grant->sk));
	list_add_tail(&grant->sweep_node, &all_grants);
	relgate_counter_add(RELGATE_COUNTER_SOCKETS, 1);
	if (!grant_count++)
		queue_delayed_work(relgate_wq, &sweep_work, HZ);
}

/* Checks that an existing grant can be leased to, or renewed for, @request. */
static int grant_prepare_reuse(struct relgate_grant *grant,
			       const struct relgate_request *request,
			       const struct relgate_lease *lease)
{
	if (grant->class != lease->class || grant->port != htons(lease->port) ||
	    memcmp(&grant->address, lease->address, sizeof(grant->address)))
		return -EISCONN;
	if (!relgate_grant_is_leased(grant))
		end_lease(grant);
	else if (grant->request != request)
		return -EBUSY;
	return grant->revoked ? -ECONNABORTED : 0;
}

static int record_grant(const struct relgate_lease *lease, u8 protocol)
{
	struct relgate_event event = {
		.kind = RELGATE_EVENT_GRANT,
		.record.kind = RELGATE_RECORD_GRANT,
		.record.class = lease->class,
		.record.protocol = protocol,
		.record.port = lease->port,
		.record.request = lease->request,
	};

	memcpy(event.record.address, lease->address, sizeof(lease->address));
	memcpy(event.record.bundle_digest, lease->bundle_digest,
	       sizeof(lease->bundle_digest));
	return relgate_emit_event_checked(&event, NULL);
}

static void queue_granted_verdict(const struct relgate_grant *grant)
{
	const struct relgate_flow flow = {
		.address = grant->address,
		.port = ntohs(grant->port),
		.ethertype = ntohs(grant->ethertype),
		.protocol = grant->protocol,
	};

	rcu_read_lock();
	relgate_verdict_queue(RELGATE_VERDICT_GRANTED, &flow, grant->sk, NULL,
			      1);
	rcu_read_unlock();
}

int relgate_grant_lease(struct sock *sk, struct relgate_request *request,
			const struct relgate_lease *lease)
{
	struct relgate_grant *grant = relgate_grant_find(sk);
	const bool is_new = !grant;
	u64 expires = S64_MAX;
	int err;

	if (is_new) {
		grant = grant_new(sk, lease);
		err = PTR_ERR_OR_ZERO(grant);
	} else {
		err = grant_prepare_reuse(grant, request, lease);
	}
	if (err)
		return err;

	/* A renewal is covered by the record that started its lease. */
	if (!grant->expires) {
		err = record_grant(lease, grant->protocol);
		if (err) {
			relgate_counter_add(RELGATE_COUNTER_UNRECORDED, 1);
			if (is_new)
				kfree(grant);
			return err;
		}
		if (is_new)
			grant_insert(grant);
		if (request) {
			grant->request = request;
			list_add(&grant->lease_node, &request->leases);
			request->grant_count++;
		}
		relgate_counter_add(RELGATE_COUNTER_GRANTS, 1);
		queue_granted_verdict(grant);
	}
	if (request)
		expires =
			get_jiffies_64() + msecs_to_jiffies(lease->lifetime_ms);
	WRITE_ONCE(grant->expires, expires);
	return 0;
}

int relgate_grant_release(struct relgate_grant *grant)
{
	end_lease(grant);
	return grant->revoked ? -EBUSY : 0;
}

void relgate_grants_revoke_request(struct relgate_request *request)
{
	struct relgate_grant *grant, *next;

	list_for_each_entry_safe(grant, next, &request->leases, lease_node) {
		if (is_socket_finished(grant->sk))
			grant_remove(grant);
		else
			end_lease(grant);
		cond_resched();
	}
}

void relgate_grants_revoke_process(enum relgate_party process)
{
	struct relgate_grant *grant;

	list_for_each_entry(grant, &all_grants, sweep_node) {
		if (relgate_class_to_process(grant->class) != process)
			continue;
		end_lease(grant);
		grant->revoked = true;
		cond_resched();
	}
}

void relgate_grants_clear(void)
{
	struct relgate_grant *grant, *next;

	list_for_each_entry_safe(grant, next, &all_grants, sweep_node)
		grant_remove(grant);
}

/* Jiffies stop during suspend and would extend leases, so end them first. */
static int on_power_event(struct notifier_block *block, unsigned long event,
			  void *unused)
{
	struct relgate_grant *grant;

	if (event != PM_SUSPEND_PREPARE && event != PM_HIBERNATION_PREPARE)
		return NOTIFY_DONE;
	mutex_lock(&relgate_lock);
	list_for_each_entry(grant, &all_grants, sweep_node)
		if (grant->request)
			end_lease(grant);
	mutex_unlock(&relgate_lock);
	return NOTIFY_OK;
}

static struct notifier_block power_notifier = {
	.notifier_call = on_power_event,
};

int relgate_grants_init(void)
{
	return register_pm_notifier(&power_notifier);
}

void relgate_grants_exit(void)
{
	unregister_pm_notifier(&power_notifier);
	cancel_delayed_work_sync(&sweep_work);
}

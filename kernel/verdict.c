// SPDX-License-Identifier: GPL-2.0-only
/*
 * Verdict notifications for "relgatectl monitor" and "learn". Verdicts with the
 * same key are merged for MERGE_INTERVAL, so a flood uses bounded memory.
 */
#include <linux/hashtable.h>
#include <linux/jhash.h>
#include <net/inet_hashtables.h>
#include <net/tcp.h>

#include "relgate.h"

#define MAX_PENDING 4096
#define MERGE_INTERVAL (HZ / 10)
#define LOWEST_EPHEMERAL_PORT 32768

/* Hashed and compared as bytes, so it has no padding. */
struct verdict_key {
	struct in6_addr address;
	u64 cgroup;
	u16 ethertype;
	u16 port;
	u16 local_port;
	u8 protocol;
	u8 verdict;
};

struct verdict {
	struct hlist_node node;
	struct list_head queue_node;
	struct verdict_key key;
	u32 count;
	u32 pid;
	bool listen;
	char comm[RELGATE_COMM_SIZE];
	char cgroup[RELGATE_PATH_SIZE];
};

static void send_pending(struct work_struct *work);

static DEFINE_SPINLOCK(pending_lock); /* guards the next three */
static DEFINE_HASHTABLE(pending, 10);
static LIST_HEAD(pending_queue);
static unsigned int pending_count;
static DECLARE_DELAYED_WORK(send_work, send_pending);

/*
 * Guesses whether allowing @flow would take a "listen" rule. The result is a
 * hint in the notification and never affects the verdict.
 */
static bool is_probable_reply(const struct relgate_flow *flow,
			      const struct sock *sk,
			      const struct net_device *dev)
{
	struct relgate_flow any_peer = *flow;
	struct sock *listener;

	if (!sk || !dev)
		return false;
	if (flow->protocol == IPPROTO_UDP)
		return sk->sk_userlocks & SOCK_BINDPORT_LOCK &&
		       flow->port >= LOWEST_EPHEMERAL_PORT &&
		       flow->local_port < LOWEST_EPHEMERAL_PORT;
	/* A SYN-ACK is a reply. tcp_flags is 0 for other protocols. */
	if (flow->protocol != IPPROTO_TCP || flow->tcp_flags & TCPHDR_SYN)
		return flow->tcp_flags & TCPHDR_ACK;
	/* No connection has port 0, so only a listener can match. */
	any_peer.port = 0;
	listener = relgate_flow_lookup_socket(&any_peer, dev);
	if (listener)
		sock_gen_put(listener);
	return listener;
}

/* Called with pending_lock held. Returns NULL if no entry can be added. */
static struct verdict *find_or_create_verdict(const struct verdict_key *key)
{
	const u32 hash = jhash(key, sizeof(*key), 0);
	struct verdict *entry;

	hash_for_each_possible(pending, entry, node, hash)
		if (!memcmp(&entry->key, key, sizeof(*key)))
			return entry;
	if (pending_count == MAX_PENDING)
		return NULL;
	entry = kzalloc(sizeof(*entry), GFP_ATOMIC | __GFP_NOWARN);
	if (!entry)
		return NULL;
	entry->key = *key;
	hash_add(pending, &entry->node, hash);
	list_add_tail(&entry->queue_node, &pending_queue);
	if (!pending_count++)
		queue_delayed_work(relgate_wq, &send_work, MERGE_INTERVAL);
	return entry;
}

void relgate_verdict_queue(enum relgate_verdict verdict,
			   const struct relgate_flow *flow, struct sock *sk,
			   const struct net_device *dev, unsigned int packets)
{
	struct cgroup *cgrp = NULL;
	struct verdict_key key;
	struct verdict *entry;
	bool listen, is_sender_current;

	if (!genl_has_listeners(&relgate_family, &init_net,
				RELGATE_MCGRP_VERDICTS) ||
	    relgate_get_state() == RELGATE_STATE_SEALED)
		return;
	if (sk)
		cgrp = relgate_sock_get_cgroup(sk);
	if (cgrp && relgate_cgroup_is_within(cgrp, RELGATE_SANDBOXES_PATH))
		return;
	key = (struct verdict_key){
		.address = flow->address,
		.cgroup = cgrp ? cgroup_id(cgrp) : 0,
		.ethertype = flow->ethertype,
		.port = flow->port,
		.local_port = flow->local_port,
		.protocol = flow->protocol,
		.verdict = verdict,
	};
	listen = is_probable_reply(flow, sk, dev);
	is_sender_current = in_task() && !(current->flags & PF_KTHREAD) &&
			    task_dfl_cgroup(current) == cgrp;

	spin_lock_bh(&pending_lock);
	entry = find_or_create_verdict(&key);
	if (entry) {
		entry->count += packets;
		entry->listen |= listen;
		if (cgrp && !entry->cgroup[0])
			cgroup_path(cgrp, entry->cgroup, sizeof(entry->cgroup));
		if (is_sender_current && !entry->pid) {
			entry->pid = task_tgid_nr(current);
			strscpy(entry->comm, current->comm,
				sizeof(entry->comm));
		}
	} else {
		relgate_counter_add(RELGATE_COUNTER_VERDICTS_LOST, packets);
	}
	spin_unlock_bh(&pending_lock);
}

static int send_verdict(const struct verdict *entry)
{
	const struct verdict_key *key = &entry->key;
	const bool is_ip = key->ethertype == ETH_P_IP ||
			   key->ethertype == ETH_P_IPV6;
	struct sk_buff *msg = relgate_message_new(NULL, RELGATE_CMD_VERDICT_NTF,
						  2 * RELGATE_PATH_SIZE);

	if (!msg)
		return -ENOMEM;
	if (nla_put_u8(msg, RELGATE_A_VERDICT, key->verdict) ||
	    nla_put_u32(msg, RELGATE_A_COUNT, entry->count ?: 1) ||
	    nla_put_u32(msg, RELGATE_A_PID, entry->pid) ||
	    nla_put_string(msg, RELGATE_A_COMM, entry->comm) ||
	    nla_put_string(msg, RELGATE_A_CGROUP, entry->cgroup) ||
	    nla_put_u8(msg, RELGATE_A_PROTOCOL, key->protocol) ||
	    nla_put_in6_addr(msg, RELGATE_A_ADDRESS, &key->address) ||
	    nla_put_u16(msg, RELGATE_A_PORT, key->port) ||
	    nla_put_u16(msg, RELGATE_A_LOCAL_PORT, key->local_port) ||
	    (entry->listen && nla_put_flag(msg, RELGATE_A_LISTEN)) ||
	    (!is_ip && nla_put_u16(msg, RELGATE_A_ETHERTYPE, key->ethertype))) {
		nlmsg_free(msg);
		return -EMSGSIZE;
	}
	return relgate_message_multicast(msg, RELGATE_MCGRP_VERDICTS);
}

static void detach_pending(struct list_head *batch)
{
	spin_lock_bh(&pending_lock);
	list_splice_init(&pending_queue, batch);
	hash_init(pending);
	pending_count = 0;
	spin_unlock_bh(&pending_lock);
}

static void send_pending(struct work_struct *work)
{
	struct verdict *entry, *next;
	LIST_HEAD(batch);
	int err;

	detach_pending(&batch);
	list_for_each_entry_safe(entry, next, &batch, queue_node) {
		err = send_verdict(entry);
		/* -ESRCH means that the last listener has left. */
		if (err && err != -ESRCH)
			relgate_counter_add(RELGATE_COUNTER_VERDICTS_LOST,
					    entry->count ?: 1);
		kfree(entry);
		cond_resched();
	}
}

void relgate_verdicts_exit(void)
{
	struct verdict *entry, *next;
	LIST_HEAD(batch);

	cancel_delayed_work_sync(&send_work);
	detach_pending(&batch);
	list_for_each_entry_safe(entry, next, &batch, queue_node)
		kfree(entry);
}

// SPDX-License-Identifier: GPL-2.0-only
/*
 * Registers the hooks on every device but loopback, in every namespace, and
 * detects device configuration that could bypass them.
 */
#include <linux/hashtable.h>
#include <linux/netfilter.h>
#include <linux/rtnetlink.h>
#include <net/netns/generic.h>
#include <net/sch_generic.h>
#ifdef CONFIG_NET_XGRESS
#include <net/tcx.h>
#endif

#include "relgate.h"

/* The RTNL guards everything here. */
struct hooked_device {
	struct hlist_node node;
	struct nf_hook_ops ops;
};

struct hooked_net {
	unsigned int device_count;
};

static DEFINE_HASHTABLE(devices, 8);
static unsigned int net_id;

static struct pernet_operations net_ops = {
	.id = &net_id,
	.size = sizeof(struct hooked_net),
};

/* Among hooks of equal priority, the first one registered runs last. */
#define LAST_PRIORITY INT_MAX

/*
 * POST_ROUTING, because AppArmor and SELinux already hook there: a packet then
 * enters netfilter no more often than before.
 */
static const struct nf_hook_ops ip_hooks[] = {
	{
		.hook = relgate_ip_hook,
		.pf = NFPROTO_IPV4,
		.hooknum = NF_INET_POST_ROUTING,
		.priority = LAST_PRIORITY,
	},
	{
		.hook = relgate_ip_hook,
		.pf = NFPROTO_IPV6,
		.hooknum = NF_INET_POST_ROUTING,
		.priority = LAST_PRIORITY,
	},
};

/*
 * Registers the IP hooks with a namespace's first device, so that one with only
 * loopback, such as a sandbox's, has none.
 */
static int hook_net(struct net *net)
{
	struct hooked_net *hooked = net_generic(net, net_id);
	int err = 0;

	if (!hooked->device_count)
		err = nf_register_net_hooks(net, ip_hooks,
					    ARRAY_SIZE(ip_hooks));
	if (!err)
		hooked->device_count++;
	return err;
}

static void unhook_net(struct net *net)
{
	struct hooked_net *hooked = net_generic(net, net_id);

	if (!--hooked->device_count)
		nf_unregister_net_hooks(net, ip_hooks, ARRAY_SIZE(ip_hooks));
}

static struct hooked_device *find_hooked_device(const struct net_device *dev)
{
	struct hooked_device *hooked;

	ASSERT_RTNL();
	hash_for_each_possible(devices, hooked, node, (unsigned long)dev)
		if (hooked->ops.dev == dev)
			return hooked;
	return NULL;
}

static int hook_device(struct net_device *dev)
{
	struct hooked_device *hooked;
	int err;

	if (find_hooked_device(dev))
		return 0;
	hooked = kzalloc(sizeof(*hooked), GFP_KERNEL);
	if (!hooked)
		return -ENOMEM;
	hooked->ops = (struct nf_hook_ops){
		.hook = relgate_device_hook,
		.dev = dev,
		.pf = NFPROTO_NETDEV,
		.hooknum = NF_NETDEV_EGRESS,
		.priority = LAST_PRIORITY,
	};
	err = hook_net(dev_net(dev));
	if (err)
		goto err_free;
	err = nf_register_net_hook(dev_net(dev), &hooked->ops);
	if (err)
		goto err_net;
	hash_add(devices, &hooked->node, (unsigned long)dev);
	relgate_counter_add(RELGATE_COUNTER_DEVICES, 1);
	return 0;

err_net:
	unhook_net(dev_net(dev));
err_free:
	kfree(hooked);
	return err;
}

static void unhook_device(struct net_device *dev)
{
	struct hooked_device *hooked = find_hooked_device(dev);

	/* NETDEV_UNREGISTER can come more than once. */
	if (!hooked)
		return;
	nf_unregister_net_hook(dev_net(dev), &hooked->ops);
	unhook_net(dev_net(dev));
	hash_del(&hooked->node);
	relgate_counter_add(RELGATE_COUNTER_DEVICES, -1);
	/* No grace period is needed: packets use netfilter's copy of ops. */
	kfree(hooked);
}

static int on_device_event(struct notifier_block *block, unsigned long event,
			   void *info)
{
	struct net_device *dev = netdev_notifier_info_to_dev(info);

	if (dev->flags & IFF_LOOPBACK)
		return NOTIFY_DONE;
	switch (event) {
	/*
	 * A move between namespaces ignores an error from NETDEV_REGISTER, but
	 * leaves the device down. NETDEV_PRE_UP retries, and can refuse.
	 */
	case NETDEV_REGISTER:
	case NETDEV_PRE_UP:
		return notifier_from_errno(hook_device(dev));
	case NETDEV_UNREGISTER:
		unhook_device(dev);
		return NOTIFY_OK;
	default:
		return NOTIFY_DONE;
	}
}

static struct notifier_block device_notifier = {
	.notifier_call = on_device_event,
};

/*
 * Registering or unregistering a notifier replays events for existing devices.
 */
int relgate_devices_hook(void)
{
	int err = register_pernet_subsys(&net_ops);

	if (err)
		return err;
	err = register_netdevice_notifier(&device_notifier);
	if (err)
		unregister_pernet_subsys(&net_ops);
	return err;
}

void relgate_devices_unhook(void)
{
	unregister_netdevice_notifier(&device_notifier);
	unregister_pernet_subsys(&net_ops);
}

static bool qdisc_has_filters(typeof(noop_qdisc) *qdisc)
{
	const struct tcf_block *block = NULL;

	if (qdisc->ops->cl_ops && qdisc->ops->cl_ops->tcf_block)
		block = qdisc->ops->cl_ops->tcf_block(qdisc, 0, NULL);
	return block && !list_empty(&block->chain_list);
}

#ifdef CONFIG_NET_XGRESS
static bool tcx_is_used(struct bpf_mprog_entry *entry)
{
	return entry && (bpf_mprog_total(entry) ||
			 rcu_access_pointer(tcx_entry(entry)->miniq));
}
#endif

static bool has_tc_filters(struct net_device *dev)
{
#ifdef CONFIG_NET_SCHED
	typeof(noop_qdisc) *qdisc;
	unsigned int bucket;

	hash_for_each(dev->qdisc_hash, bucket, qdisc, hash)
		if (qdisc_has_filters(qdisc))
			return true;
#endif
#if defined(CONFIG_NET_XGRESS)
	if (tcx_is_used(rtnl_dereference(dev->tcx_ingress)) ||
	    tcx_is_used(rtnl_dereference(dev->tcx_egress)))
		return true;
#elif defined(CONFIG_NET_CLS_ACT)
	if (rcu_access_pointer(dev->miniq_ingress) ||
	    rcu_access_pointer(dev->miniq_egress))
		return true;
#endif
	return qdisc_has_filters(rtnl_dereference(dev->qdisc));
}

static bool has_xdp_socket(const struct net_device *dev)
{
#ifdef CONFIG_XDP_SOCKETS
	unsigned int queue;

	for (queue = 0; queue < dev->real_num_tx_queues; queue++)
		if (netdev_get_tx_queue(dev, queue)->pool)
			return true;
#endif
	return false;
}

static bool has_later_hook(const struct net_device *dev)
{
	const struct nf_hook_entries *entries;
	bool is_later;

	rcu_read_lock();
	entries = rcu_dereference(dev->nf_hooks_egress);
	is_later = entries &&
		   entries->hooks[entries->num_hook_entries - 1].hook !=
			   relgate_device_hook;
	rcu_read_unlock();
	return is_later;
}

/* Names what on @dev can transmit without the hook, or rewrite after it. */
static const char *find_device_bypass(struct net_device *dev)
{
	if (dev_xdp_prog_count(dev))
		return "an XDP program";
	if (has_xdp_socket(dev))
		return "an AF_XDP socket";
	if (has_tc_filters(dev))
		return "a tc filter";
#ifdef CONFIG_NETPOLL
	if (rcu_access_pointer(dev->npinfo))
		return "netpoll";
#endif
	if (find_hooked_device(dev) && has_later_hook(dev))
		return "a later netfilter egress chain";
	return NULL;
}

bool relgate_devices_find_bypass(char text[RELGATE_BYPASS_SIZE])
{
	const char *cause = NULL;
	struct net_device *dev;
	struct net *net;

	rtnl_lock();
	down_read(&net_rwsem);
	for_each_net(net) {
		for_each_netdev(net, dev) {
			cause = find_device_bypass(dev);
			if (cause)
				goto found;
		}
	}
found:
	if (cause)
		snprintf(text, RELGATE_BYPASS_SIZE, "%s has %s", dev->name,
			 cause);
	up_read(&net_rwsem);
	rtnl_unlock();
	return cause;
}

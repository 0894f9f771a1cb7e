// SPDX-License-Identifier: GPL-2.0-only
/*
 * The netfilter hooks, which decide the verdict on each outbound packet.
 *
 * The device hook enforces the gate: it sees every frame that a socket, bridge
 * or router sends, after any rewriting. The IP hook only refuses the same
 * packets earlier, while the error can still reach the system call and before
 * the destination is revealed by ARP or neighbour solicitation.
 */
#include <linux/icmpv6.h>
#include <linux/if_arp.h>
#include <linux/netfilter.h>
#include <net/ip.h>
#include <net/ndisc.h>
#include <net/tcp.h>

#include "grant.h"

/*
 * Fast path: true for an unfragmented packet without IP options, with linear
 * headers, from a leased socket to its destination. False is not a denial:
 * get_verdict() then decides.
 */
static __always_inline bool is_granted_fast(const struct sk_buff *skb)
{
	const struct relgate_grant *grant = relgate_grant_find(skb->sk);
	const void *header = skb_network_header(skb);
	const struct udphdr *ports; /* TCP has its ports at the same offsets */
	const struct ipv6hdr *ip6 = header;
	const struct iphdr *ip = header;

	if (unlikely(!grant || !relgate_grant_is_leased(grant) ||
		     skb->protocol != grant->ethertype))
		return false;
	if (likely(grant->ethertype == htons(ETH_P_IP))) {
		ports = header + sizeof(*ip);
		return (const u8 *)(ports + 1) <= skb_tail_pointer(skb) &&
		       *(const u8 *)ip == (IPVERSION << 4 | sizeof(*ip) / 4) &&
		       !ip_is_fragment(ip) && ip->protocol == grant->protocol &&
		       ip->daddr == grant->address.s6_addr32[3] &&
		       ports->dest == grant->port;
	}
	ports = header + sizeof(*ip6);
	return (const u8 *)(ports + 1) <= skb_tail_pointer(skb) &&
	       ip6->nexthdr == grant->protocol &&
	       ipv6_addr_equal(&ip6->daddr, &grant->address) &&
	       ports->dest == grant->port;
}

/* Without a lease, only empty ACK, FIN and RST segments may be sent. */
static bool grant_allows(const struct relgate_grant *grant,
			 const struct relgate_flow *flow)
{
	if (!flow->has_valid_destination || flow->is_fragment ||
	    flow->protocol != grant->protocol ||
	    flow->port != ntohs(grant->port) ||
	    !ipv6_addr_equal(&flow->address, &grant->address))
		return false;
	return relgate_grant_is_leased(grant) ||
	       (flow->is_empty_segment && !(flow->tcp_flags & TCPHDR_SYN));
}

/* Returns the socket whose grant or cgroup applies, or NULL for the kernel. */
static struct sock *get_sender_socket(const struct sk_buff *skb)
{
	struct sock *sk = skb->sk;

	if (sk && sk->sk_state == TCP_NEW_SYN_RECV)
		sk = inet_reqsk(sk)->rsk_listener;
	if (!sk || !sk_fullsock(sk) ||
	    (sk->sk_kern_sock && sk->sk_type == SOCK_RAW))
		return NULL;
	return sk;
}

/* An ARP request or reply as the kernel builds it, with no trailing bytes. */
static bool is_standard_arp(const struct sk_buff *skb,
			    const struct net_device *dev)
{
	const int offset = skb_network_offset(skb);
	struct arphdr arp;

	return skb->len == offset + arp_hdr_len(dev) &&
	       !skb_copy_bits(skb, offset, &arp, sizeof(arp)) &&
	       arp.ar_pro == htons(ETH_P_IP) && arp.ar_hln == dev->addr_len &&
	       arp.ar_pln == sizeof(__be32) &&
	       (arp.ar_op == htons(ARPOP_REQUEST) ||
		arp.ar_op == htons(ARPOP_REPLY));
}

/* The ARP, NDP and MLD packets that the kernel needs to use a link at all. */
static bool is_neighbor_discovery_or_mld(const struct relgate_flow *flow,
					 const struct sk_buff *skb,
					 const struct net_device *dev)
{
	if (flow->ethertype == ETH_P_ARP)
		return !skb->sk && is_standard_arp(skb, dev);
	/*
	 * The kernel sends these from a control socket. Only the copies that a
	 * bridge floods to its ports have no skb->sk.
	 */
	if (!flow->has_valid_destination || flow->protocol != IPPROTO_ICMPV6 ||
	    (!skb->sk && !netif_is_bridge_port(dev)))
		return false;
	switch (flow->icmp_type) {
	case NDISC_ROUTER_SOLICITATION:
	case NDISC_NEIGHBOUR_SOLICITATION:
	case NDISC_NEIGHBOUR_ADVERTISEMENT:
	case ICMPV6_MGM_REPORT:
	case ICMPV6_MGM_REDUCTION:
	case ICMPV6_MLD2_REPORT:
		return true;
	default:
		return false;
	}
}

/*
 * TCP sends resets, SYN cookies and TIME_WAIT ACKs without the connection's
 * socket. Such an empty segment passes if a rule covers the connection that it
 * belongs to, or if that connection is in TIME_WAIT. A reset may have no
 * connection, so a rule of any cgroup allows it.
 */
static bool is_tcp_control_segment(const struct relgate_flow *flow,
				   const struct net_device *dev)
{
	struct sock *sk;
	bool allowed;

	if (!flow->has_valid_destination || !flow->is_empty_segment)
		return false;
	if (flow->tcp_flags & TCPHDR_RST && relgate_rules_allow(flow, NULL))
		return true;
	sk = relgate_flow_lookup_socket(flow, dev);
	if (!sk)
		return false;
	if (sk_fullsock(sk))
		allowed =
			relgate_rules_allow(flow, relgate_sock_get_cgroup(sk));
	else
		allowed = sk->sk_state == TCP_TIME_WAIT;
	sock_gen_put(sk);
	return allowed;
}

/*
 * RELGATE_VERDICT_GRANTED also covers the kernel's own link and TCP control
 * packets, which are not reported to the operator either.
 */
static enum relgate_verdict get_verdict(const struct relgate_flow *flow,
					const struct sk_buff *skb,
					struct sock *sk,
					const struct net_device *dev)
{
	const struct relgate_grant *grant;

	/* A received packet is being forwarded, even if it has a socket. */
	if (skb->skb_iif)
		return RELGATE_VERDICT_DENIED;
	if (!sk && (is_neighbor_discovery_or_mld(flow, skb, dev) ||
		    is_tcp_control_segment(flow, dev)))
		return RELGATE_VERDICT_GRANTED;
	if (!sk)
		return RELGATE_VERDICT_DENIED;
	grant = relgate_grant_find(sk);
	if (grant)
		return grant_allows(grant, flow) ? RELGATE_VERDICT_GRANTED :
						   RELGATE_VERDICT_DENIED;
	return relgate_rules_allow(flow, relgate_sock_get_cgroup(sk)) ?
		       RELGATE_VERDICT_RULE :
		       RELGATE_VERDICT_DENIED;
}

/*
 * Slow path of both hooks. An accepted packet is counted once, at the device.
 * The IP hook queues its verdict too, with a count of 0, because only there is
 * current reliably the sending task, whose pid the operator needs.
 */
static noinline unsigned int filter_packet(const struct sk_buff *skb,
					   const struct net_device *dev,
					   bool at_device)
{
	struct sock *sk = get_sender_socket(skb);
	enum relgate_verdict verdict;
	struct relgate_flow flow;
	bool is_counted;

	relgate_flow_parse(&flow, skb, at_device);
	rcu_read_lock();
	verdict = get_verdict(&flow, skb, sk, dev);
	if (verdict == RELGATE_VERDICT_DENIED &&
	    relgate_get_state() < RELGATE_STATE_ENFORCE)
		verdict = RELGATE_VERDICT_OBSERVED;
	is_counted = at_device || verdict == RELGATE_VERDICT_DENIED;
	if (verdict != RELGATE_VERDICT_GRANTED)
		relgate_verdict_queue(verdict, &flow, sk, dev, is_counted);
	rcu_read_unlock();

	if (verdict == RELGATE_VERDICT_OBSERVED)
		relgate_counter_add(RELGATE_COUNTER_OBSERVED, is_counted);
	if (verdict != RELGATE_VERDICT_DENIED)
		return NF_ACCEPT;
	relgate_counter_add(RELGATE_COUNTER_DENIED, 1);
	return at_device ? NF_DROP : NF_DROP_ERR(-ECONNREFUSED);
}

unsigned int relgate_device_hook(void *priv, struct sk_buff *skb,
				 const struct nf_hook_state *state)
{
	if (likely(is_granted_fast(skb)))
		return NF_ACCEPT;
	return filter_packet(skb, skb->dev, true);
}

unsigned int relgate_ip_hook(void *priv, struct sk_buff *skb,
			     const struct nf_hook_state *state)
{
	const struct sock *sk = skb->sk;

	/*
	 * Leave to the device hook what no system call would get an error for:
	 * segments of established connections, and packets without a socket,
	 * such as the local copy of a multicast.
	 */
	if (unlikely(!sk) || likely(sk->sk_state == TCP_ESTABLISHED &&
				    sk->sk_protocol == IPPROTO_TCP))
		return NF_ACCEPT;
	if (is_granted_fast(skb) || state->out->flags & IFF_LOOPBACK)
		return NF_ACCEPT;
	return filter_packet(skb, state->out, false);
}

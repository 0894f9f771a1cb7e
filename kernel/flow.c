// SPDX-License-Identifier: GPL-2.0-only
/* Parses the untrusted headers of an outbound packet into a relgate_flow. */
#include <linux/if_arp.h>
#include <net/inet6_hashtables.h>
#include <net/ip.h>
#include <net/ipv6.h>
#include <net/tcp.h>

#include "relgate.h"

#define MAX_EXTENSION_HEADERS 8

/* Returns false if the transport header at @offset is truncated. */
static bool parse_transport(struct relgate_flow *flow,
			    const struct sk_buff *skb, int offset)
{
	struct tcphdr tcp;
	struct udphdr udp;

	if (flow->is_later_fragment)
		return true;
	switch (flow->protocol) {
	case IPPROTO_TCP:
		if (skb_copy_bits(skb, offset, &tcp, sizeof(tcp)))
			return false;
		flow->port = ntohs(tcp.dest);
		flow->local_port = ntohs(tcp.source);
		flow->tcp_flags = tcp_flag_byte(&tcp);
		flow->is_empty_segment = !flow->is_fragment &&
					 skb->len ==
						 offset + __tcp_hdrlen(&tcp);
		return true;
	case IPPROTO_UDP:
		if (skb_copy_bits(skb, offset, &udp, sizeof(udp)))
			return false;
		flow->port = ntohs(udp.dest);
		flow->local_port = ntohs(udp.source);
		return true;
	case IPPROTO_ICMPV6:
		return !skb_copy_bits(skb, offset, &flow->icmp_type, 1);
	default:
		return true;
	}
}

static void parse_ipv4(struct relgate_flow *flow, const struct sk_buff *skb,
		       int offset)
{
	struct iphdr ip;

	if (skb_copy_bits(skb, offset, &ip, sizeof(ip)) || ip.version != 4)
		return;
	ipv6_addr_set_v4mapped(ip.daddr, &flow->address);
	ipv6_addr_set_v4mapped(ip.saddr, &flow->local_address);
	flow->protocol = ip.protocol;
	flow->is_fragment = ip_is_fragment(&ip);
	flow->is_later_fragment = !!(ip.frag_off & htons(IP_OFFSET));
	/* An option could be a source route, which hides the destination. */
	flow->has_valid_destination =
		parse_transport(flow, skb, offset + ip.ihl * 4) &&
		ip.ihl * 4 == sizeof(ip);
}

static void parse_ipv6(struct relgate_flow *flow, const struct sk_buff *skb,
		       int offset)
{
	unsigned int extension_count = 0;
	bool has_routing_header = false;
	struct ipv6hdr ip;

	if (skb_copy_bits(skb, offset, &ip, sizeof(ip)) || ip.version != 6)
		return;
	flow->address = ip.daddr;
	flow->local_address = ip.saddr;
	flow->protocol = ip.nexthdr;
	offset += sizeof(ip);

	while (!flow->is_later_fragment &&
	       (flow->protocol == NEXTHDR_HOP ||
		flow->protocol == NEXTHDR_DEST ||
		flow->protocol == NEXTHDR_ROUTING ||
		flow->protocol == NEXTHDR_FRAGMENT)) {
		union {
			struct ipv6_opt_hdr any;
			struct frag_hdr fragment;
		} header;

		if (++extension_count > MAX_EXTENSION_HEADERS ||
		    skb_copy_bits(skb, offset, &header, sizeof(header)))
			return;
		if (flow->protocol == NEXTHDR_FRAGMENT) {
			flow->is_fragment = true;
			flow->is_later_fragment = !!(header.fragment.frag_off &
						     htons(IP6_OFFSET));
			offset += sizeof(header.fragment);
		} else {
			offset += ipv6_optlen(&header.any);
		}
		has_routing_header |= flow->protocol == NEXTHDR_ROUTING;
		flow->protocol = header.any.nexthdr;
	}
	/*
	 * An IPv6 packet to a v4-mapped address does not go to that IPv4 host,
	 * so it must not match the host's grant or rule.
	 */
	flow->has_valid_destination = parse_transport(flow, skb, offset) &&
				      !has_routing_header &&
				      !ipv6_addr_v4mapped(&flow->address);
	flow->is_empty_segment &= !extension_count;
}

void relgate_flow_parse(struct relgate_flow *flow, const struct sk_buff *skb,
			bool has_link_header)
{
	int offset = skb_network_offset(skb);
	__be16 ethertype = skb->protocol;

	memset(flow, 0, sizeof(*flow));
	/*
	 * A packet socket can set any skb->protocol, so read the ethertype from
	 * the frame.
	 */
	if (has_link_header && skb->dev->type == ARPHRD_ETHER) {
		offset = ETH_HLEN;
		if (skb_copy_bits(skb, offsetof(struct ethhdr, h_proto),
				  &ethertype, sizeof(ethertype)))
			return;
	}
	flow->ethertype = ntohs(ethertype);
	if (flow->ethertype == ETH_P_IP)
		parse_ipv4(flow, skb, offset);
	else if (flow->ethertype == ETH_P_IPV6)
		parse_ipv6(flow, skb, offset);
}

struct sock *relgate_flow_lookup_socket(const struct relgate_flow *flow,
					const struct net_device *dev)
{
	struct net *net = dev_net(dev);
	struct inet_hashinfo *table = net->ipv4.tcp_death_row.hashinfo;

	if (flow->ethertype == ETH_P_IP)
		return inet_lookup(net, table, NULL, 0,
				   flow->address.s6_addr32[3],
				   htons(flow->port),
				   flow->local_address.s6_addr32[3],
				   htons(flow->local_port), dev->ifindex);
	if (!IS_REACHABLE(CONFIG_IPV6))
		return NULL;
	return inet6_lookup(net, table, NULL, 0, &flow->address,
			    htons(flow->port), &flow->local_address,
			    htons(flow->local_port), dev->ifindex);
}

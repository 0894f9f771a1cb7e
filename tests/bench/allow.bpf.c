// SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause
/* A baseline: a cgroup address allow-list, like systemd's IPAddressAllow=. */
#include <stddef.h>

#include <linux/bpf.h>
#include <linux/if_ether.h>
#include <linux/ip.h>

#include <bpf/bpf_endian.h>
#include <bpf/bpf_helpers.h>

struct prefix {
	__u32 length;
	__be32 address;
};

struct {
	__uint(type, BPF_MAP_TYPE_LPM_TRIE);
	__uint(map_flags, BPF_F_NO_PREALLOC);
	__uint(max_entries, 1024);
	__type(key, struct prefix);
	__type(value, __u8);
} allowed SEC(".maps");

SEC("cgroup_skb/egress")
int allow(struct __sk_buff *skb)
{
	struct prefix destination = { .length = 32 };

	if (skb->protocol != bpf_htons(ETH_P_IP) ||
	    bpf_skb_load_bytes(skb, offsetof(struct iphdr, daddr),
			       &destination.address,
			       sizeof(destination.address)))
		return SK_DROP;
	return bpf_map_lookup_elem(&allowed, &destination) ? SK_PASS : SK_DROP;
}

char LICENSE[] SEC("license") = "Dual BSD/GPL";

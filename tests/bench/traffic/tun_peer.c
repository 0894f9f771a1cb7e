// SPDX-License-Identifier: Apache-2.0
/* A minimal TCP server on a tun device: it only acknowledges SYNs and data. */
#include <fcntl.h>
#include <linux/if_tun.h>
#include <net/if.h>
#include <netinet/ip.h>
#include <netinet/tcp.h>
#include <stdio.h>
#include <string.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include "traffic.h"

struct segment {
	struct iphdr ip;
	struct tcphdr tcp;
};

static int tun_fd;

void tun_peer_open(const char *device)
{
	struct ifreq request = { .ifr_flags = IFF_TUN | IFF_NO_PI };

	snprintf(request.ifr_name, sizeof(request.ifr_name), "%s", device);
	tun_fd = open("/dev/net/tun", O_RDWR | O_NONBLOCK | O_CLOEXEC);
	if (tun_fd < 0 || ioctl(tun_fd, TUNSETIFF, &request))
		rg_die("cannot attach to %s: %m", device);
}

static uint16_t compute_checksum(const struct segment *segment, size_t start,
				 size_t end, uint32_t sum)
{
	const uint8_t *bytes = (const uint8_t *)segment;

	for (size_t offset = start; offset < end; offset += 2)
		sum += bytes[offset] << 8 | bytes[offset + 1];
	while (sum >> 16)
		sum = (sum & 0xffff) + (sum >> 16);
	return htons(~sum);
}

static void send_ack(const struct segment *in, uint32_t length)
{
	struct segment out = {
		.ip = { .version = 4,
			.ihl = sizeof(out.ip) / 4,
			.tot_len = htons(sizeof(out)),
			.ttl = IPDEFTTL,
			.protocol = IPPROTO_TCP,
			.saddr = in->ip.daddr,
			.daddr = in->ip.saddr },
		.tcp = { .source = in->tcp.dest,
			 .dest = in->tcp.source,
			 .seq = in->tcp.ack_seq,
			 .ack_seq = htonl(ntohl(in->tcp.seq) + length),
			 .doff = sizeof(out.tcp) / 4,
			 .syn = in->tcp.syn,
			 .ack = 1,
			 .window = htons(UINT16_MAX) },
	};

	out.ip.check = compute_checksum(&out, 0, sizeof(out.ip), 0);
	out.tcp.check = compute_checksum(&out, offsetof(struct iphdr, saddr),
					 sizeof(out),
					 IPPROTO_TCP + sizeof(out.tcp));
	if (write(tun_fd, &out, sizeof(out)) < 0)
		rg_die("cannot write an ACK to the tun device: %m");
}

unsigned int tun_peer_acknowledge(void)
{
	union {
		struct segment head;
		uint8_t bytes[ETH_DATA_LEN];
	} in;
	unsigned int count = 0;
	ssize_t size;

	while ((size = read(tun_fd, &in, sizeof(in))) > 0) {
		uint32_t length;

		if (in.head.ip.version != 4 ||
		    in.head.ip.protocol != IPPROTO_TCP)
			continue;
		length = size - sizeof(in.head.ip) - in.head.tcp.doff * 4 +
			 in.head.tcp.syn;
		if (length) {
			send_ack(&in.head, length);
			count++;
		}
	}
	return count;
}

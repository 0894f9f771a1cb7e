// SPDX-License-Identifier: Apache-2.0
/* Encodes a DHCP client's requests and parses replies (RFC 2131). */
#include <net/if_arp.h>
#include <string.h>
#include <sys/param.h>

#include "dhcp_message.h"

#define MAGIC_COOKIE 0x63825363
#define FLAG_BROADCAST 0x8000

enum {
	BOOT_REQUEST = 1,
	BOOT_REPLY
};
enum {
	OPTION_PAD = 0,
	OPTION_MASK = 1,
	OPTION_ROUTER = 3,
	OPTION_RESOLVERS = 6,
	OPTION_MTU = 26,
	OPTION_ADDRESS = 50,
	OPTION_LEASE_TIME = 51,
	OPTION_TYPE = 53,
	OPTION_SERVER = 54,
	OPTION_PARAMETER_LIST = 55,
	OPTION_END = 255,
};

/* The fixed part of a message, in network byte order. Options follow. */
struct dhcp_header {
	uint8_t op, htype, hlen, hops;
	uint32_t xid;
	uint16_t secs, flags;
	struct in_addr ciaddr, yiaddr, siaddr, giaddr;
	uint8_t chaddr[16], sname[64], file[128];
	uint32_t cookie;
};

static uint8_t *put_option(uint8_t *cursor, uint8_t code, const void *value,
			   uint8_t len)
{
	*cursor++ = code;
	*cursor++ = len;
	return mempcpy(cursor, value, len);
}

void dhcp_encode_request(uint8_t packet[DHCP_REQUEST_SIZE],
			 const struct dhcp_exchange *exchange, uint8_t type,
			 struct in_addr client_address,
			 const struct dhcp_reply *selected_reply)
{
	static const uint8_t requested_options[] = { OPTION_MASK, OPTION_ROUTER,
						     OPTION_RESOLVERS,
						     OPTION_MTU };
	struct dhcp_header header = {
		.op = BOOT_REQUEST,
		.htype = ARPHRD_ETHER,
		.hlen = ETH_ALEN,
		.xid = exchange->xid,
		.ciaddr = client_address,
		.cookie = htonl(MAGIC_COOKIE),
	};
	uint8_t *cursor;

	/* Without an address, the client's socket receives only broadcasts. */
	if (!client_address.s_addr)
		header.flags = htons(FLAG_BROADCAST);
	memcpy(header.chaddr, exchange->mac, ETH_ALEN);
	memset(packet, 0, DHCP_REQUEST_SIZE);
	cursor = mempcpy(packet, &header, sizeof(header));
	cursor = put_option(cursor, OPTION_TYPE, &type, 1);
	cursor = put_option(cursor, OPTION_PARAMETER_LIST, requested_options,
			    sizeof(requested_options));
	if (selected_reply) {
		cursor = put_option(cursor, OPTION_ADDRESS,
				    &selected_reply->lease.address, 4);
		cursor = put_option(cursor, OPTION_SERVER,
				    &selected_reply->server, 4);
	}
	*cursor = OPTION_END;
}

/*
 * Copies complete elements of option @code to @out, up to @capacity bytes.
 * Leaves @out unchanged if the option is absent or truncated.
 */
static void get_option(struct rg_span options, uint8_t code, void *out,
		       size_t element_size, size_t capacity)
{
	size_t offset = 0;

	while (offset + 2 <= options.len &&
	       options.data[offset] != OPTION_END) {
		const size_t len = options.data[offset + 1];

		if (options.data[offset] == OPTION_PAD) {
			offset++;
			continue;
		}
		if (len > options.len - offset - 2)
			return;
		if (options.data[offset] == code) {
			memcpy(out, options.data + offset + 2,
			       MIN(len - len % element_size, capacity));
			return;
		}
		offset += 2 + len;
	}
}

bool dhcp_parse_reply(struct rg_span packet,
		      const struct dhcp_exchange *exchange,
		      struct dhcp_reply *reply)
{
	struct lease *lease = &reply->lease;
	struct rg_span options;
	struct dhcp_header header;

	if (packet.len < sizeof(header))
		return false;
	memcpy(&header, packet.data, sizeof(header));
	if (header.op != BOOT_REPLY || header.xid != exchange->xid ||
	    header.cookie != htonl(MAGIC_COOKIE) ||
	    memcmp(header.chaddr, exchange->mac, ETH_ALEN))
		return false;
	options = RG_SPAN(packet.data + sizeof(header),
			  packet.len - sizeof(header));
	memset(reply, 0, sizeof(*reply));
	lease->address = header.yiaddr;
	lease->mask.s_addr = INADDR_BROADCAST;
	get_option(options, OPTION_TYPE, &reply->type, 1, 1);
	get_option(options, OPTION_SERVER, &reply->server, 4, 4);
	get_option(options, OPTION_LEASE_TIME, &reply->lease_seconds, 4, 4);
	get_option(options, OPTION_MASK, &lease->mask, 4, 4);
	get_option(options, OPTION_ROUTER, &lease->router, 4, 4);
	get_option(options, OPTION_RESOLVERS, lease->resolvers, 4,
		   sizeof(lease->resolvers));
	get_option(options, OPTION_MTU, &lease->mtu, 2, 2);
	reply->lease_seconds =
		MAX(ntohl(reply->lease_seconds), DHCP_LEASE_MIN_SECONDS);
	lease->mtu = ntohs(lease->mtu) < DHCP_MTU_MIN ? 0 : ntohs(lease->mtu);
	return reply->type == DHCP_NAK || lease->address.s_addr;
}

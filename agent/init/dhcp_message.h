/* SPDX-License-Identifier: Apache-2.0 */
/* Encodes a DHCP client's requests and parses replies (RFC 2131). */
#ifndef INIT_DHCP_MESSAGE_H
#define INIT_DHCP_MESSAGE_H

#include <net/ethernet.h>

#include "init.h"

/* BOOTP's minimum message size, which some relays enforce. */
#define DHCP_REQUEST_SIZE 300
#define DHCP_REPLY_MAX 1500
#define DHCP_MTU_MIN 576
#define DHCP_LEASE_MIN_SECONDS 8

enum {
	DHCP_DISCOVER = 1,
	DHCP_OFFER,
	DHCP_REQUEST,
	DHCP_ACK = 5,
	DHCP_NAK
};

/* The fields that match a reply to its request. */
struct dhcp_exchange {
	uint8_t mac[ETH_ALEN];
	uint32_t xid;
};

struct dhcp_reply {
	uint8_t type;
	struct in_addr server;
	uint32_t lease_seconds;
	struct lease lease; /* without its device */
};

/**
 * dhcp_encode_request() - build a DHCPDISCOVER or DHCPREQUEST
 * @packet: receives the message, padded with zeros
 * @exchange: the client's MAC address and transaction ID
 * @type: DHCP_DISCOVER or DHCP_REQUEST
 * @client_address: the leased address, or zero to request a broadcast reply
 * @selected_reply: the DHCPOFFER to accept; NULL to discover or to renew
 */
void dhcp_encode_request(uint8_t packet[DHCP_REQUEST_SIZE],
			 const struct dhcp_exchange *exchange, uint8_t type,
			 struct in_addr client_address,
			 const struct dhcp_reply *selected_reply);

/**
 * dhcp_parse_reply() - parse an untrusted packet
 * @packet: the UDP payload
 * @exchange: the transaction that the reply must belong to
 * @reply: receives the fields; can be overwritten even if the result is false
 *
 * The lease time is raised to DHCP_LEASE_MIN_SECONDS, and an MTU below
 * DHCP_MTU_MIN is ignored.
 *
 * Return: whether @packet belongs to @exchange, and is a NAK or has an address.
 */
bool dhcp_parse_reply(struct rg_span packet,
		      const struct dhcp_exchange *exchange,
		      struct dhcp_reply *reply);

#endif

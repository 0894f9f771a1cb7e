// SPDX-License-Identifier: Apache-2.0
/*
 * Fuzzes dhcp_parse_reply(). An accepted reply matches only its own exchange,
 * has values within bounds, and parses identically with a pad option added.
 */
#include "fuzz.h"
#include "init/dhcp_message.h"

#define OPTIONS_OFFSET 240

static const struct dhcp_exchange exchange = { { 2, 0, 0, 0, 0, 1 },
					       0x01010101 };

static void check_padded_reply(struct rg_span packet,
			       const struct dhcp_reply *reply)
{
	rg_autobuf struct rg_buf padded = { 0 };
	const uint8_t pad[1] = { 0 };
	struct dhcp_reply reparsed;

	rg_buf_append(&padded, RG_SPAN(packet.data, OPTIONS_OFFSET));
	rg_buf_append(&padded, RG_SPAN_OF(pad));
	rg_buf_append(&padded, RG_SPAN(packet.data + OPTIONS_OFFSET,
				       packet.len - OPTIONS_OFFSET));
	assert(dhcp_parse_reply(rg_buf_to_span(&padded), &exchange, &reparsed));
	assert(rg_span_equal(RG_SPAN(reply, sizeof(*reply)),
			     RG_SPAN(&reparsed, sizeof(reparsed))));
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
	const struct rg_span packet = RG_SPAN(data, size);
	struct dhcp_exchange other_exchange = exchange;
	uint8_t request[DHCP_REQUEST_SIZE];
	struct dhcp_reply reply;

	if (!dhcp_parse_reply(packet, &exchange, &reply))
		return 0;
	assert(reply.type == DHCP_NAK || reply.lease.address.s_addr);
	assert(reply.lease_seconds >= DHCP_LEASE_MIN_SECONDS);
	assert(!reply.lease.mtu || reply.lease.mtu >= DHCP_MTU_MIN);
	check_padded_reply(packet, &reply);

	/* A client receives its own broadcasts, and must reject them. */
	dhcp_encode_request(request, &exchange, DHCP_REQUEST,
			    reply.lease.address, &reply);
	assert(!dhcp_parse_reply(RG_SPAN_OF(request), &exchange, &reply));
	other_exchange.xid++;
	assert(!dhcp_parse_reply(packet, &other_exchange, &reply));
	return 0;
}

// SPDX-License-Identifier: Apache-2.0
/* Encodes and parses bypass parameters and route frames. */
#include <string.h>

#include "channel.h"
#include "rel.h"

#define ROUTE_VERSION 1
#define BOTH_DIRECTIONS (RG_BYPASS_REQUEST | RG_BYPASS_RESPONSE)

void rg_cbor_put_bypass(struct rg_buf *out, const struct rg_bypass *bypass)
{
	if (!bypass->directions) {
		rg_cbor_put_null(out);
		return;
	}
	rg_cbor_put_array(out, 4);
	rg_cbor_put_uint(out, bypass->directions);
	rg_cbor_put_bytes(out, RG_SPAN_OF(bypass->payload_key));
	rg_cbor_put_bytes(out, RG_SPAN_OF(bypass->response_key));
	rg_cbor_put_bytes(out, RG_SPAN_OF(bypass->nonce));
}

void rg_cbor_get_bypass(struct rg_cbor_reader *in, struct rg_bypass *bypass)
{
	*bypass = (struct rg_bypass){};
	if (rg_cbor_get_null(in))
		return;
	rg_cbor_get_tuple(in, 4);
	bypass->directions =
		(unsigned int)rg_cbor_get_uint(in, BOTH_DIRECTIONS);
	if (!bypass->directions)
		rg_cbor_set_error(in, "a bypass has no direction");
	rg_cbor_get_fixed(in, bypass->payload_key, sizeof(bypass->payload_key));
	rg_cbor_get_fixed(in, bypass->response_key,
			  sizeof(bypass->response_key));
	rg_cbor_get_fixed(in, bypass->nonce, sizeof(bypass->nonce));
}

const char *rg_bypass_get_name(unsigned int directions)
{
	static const char *const names[] = { "", "request", "response",
					     "request,response" };

	return names[directions & BOTH_DIRECTIONS];
}

int rg_bypass_parse(struct rg_span text, unsigned int *directions)
{
	rg_autofree char *list = rg_span_dup(text);
	char *token, *rest;

	*directions = 0;
	for (char *next = list; (token = strtok_r(next, ", ", &rest));
	     next = NULL) {
		if (!strcmp(token, rg_bypass_get_name(RG_BYPASS_REQUEST)))
			*directions |= RG_BYPASS_REQUEST;
		else if (!strcmp(token, rg_bypass_get_name(RG_BYPASS_RESPONSE)))
			*directions |= RG_BYPASS_RESPONSE;
		else
			break;
	}
	if (!token && *directions)
		return 0;
	return rg_set_error(-EINVAL, "a bypass is request, response or %s",
			    rg_bypass_get_name(BOTH_DIRECTIONS));
}

void rg_bypass_compute_ticket(uint8_t ticket[RG_DIGEST_SIZE],
			      const struct rg_bypass *bypass)
{
	rg_sha256(ticket, RG_SPAN_OF(bypass->nonce));
}

void rg_route_append(struct rg_buf *out, const struct rg_route *route)
{
	rg_autobuf struct rg_buf frame = {};

	rg_cbor_put_uint(&frame, RG_FRAME_ROUTE);
	rg_cbor_put_array(&frame, 3);
	rg_cbor_put_uint(&frame, ROUTE_VERSION);
	rg_cbor_put_endpoint(&frame, &route->worker);
	rg_cbor_put_bytes(&frame, RG_SPAN_OF(route->ticket));
	rg_frame_append(out, rg_buf_to_span(&frame));
}

int rg_route_decode(struct rg_route *route, struct rg_span frame)
{
	struct rg_cbor_reader in = RG_CBOR_READER(frame);
	int err;

	rg_cbor_get_frame_type(&in, RG_FRAME_ROUTE);
	rg_cbor_get_versioned(&in, ROUTE_VERSION, 3);
	rg_cbor_get_endpoint(&in, &route->worker);
	rg_cbor_get_fixed(&in, route->ticket, sizeof(route->ticket));
	err = rg_cbor_get_end(&in);
	return err ? rg_prefix_error(err, "the route") : 0;
}

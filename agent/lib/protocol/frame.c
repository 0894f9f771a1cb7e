// SPDX-License-Identifier: Apache-2.0
/* Writes and parses length-prefixed frames. */
#include <endian.h>
#include <string.h>

#include "channel.h"

void rg_cbor_get_frame_type(struct rg_cbor_reader *in, enum rg_frame_type type)
{
	const unsigned int actual = rg_cbor_get_uint(in, UINT8_MAX);

	if (actual != type)
		rg_cbor_set_error(in, "frame type is %u, expected %u", actual,
				  type);
}

void rg_frame_begin(struct rg_buf *out, size_t len)
{
	uint32_t prefix = htobe32((uint32_t)len);

	rg_buf_reserve(out, sizeof(prefix) + len);
	rg_buf_append(out, RG_SPAN(&prefix, sizeof(prefix)));
}

void rg_frame_append(struct rg_buf *out, struct rg_span payload)
{
	rg_frame_begin(out, payload.len);
	rg_buf_append(out, payload);
}

int rg_frame_peek(struct rg_span in, size_t max, struct rg_span *payload)
{
	uint32_t len;

	if (in.len < sizeof(len))
		return 0;
	memcpy(&len, in.data, sizeof(len));
	len = be32toh(len);
	if (len > max)
		return rg_set_error(
			-EMSGSIZE,
			"a frame of %u bytes is over the limit of %zu", len,
			max);
	if (in.len - sizeof(len) < len)
		return 0;
	*payload = RG_SPAN(in.data + sizeof(len), len);
	return 1;
}

int rg_frame_pop(struct rg_buf *in, struct rg_span *payload)
{
	int found = rg_frame_peek(rg_buf_to_span(in), RG_FRAME_MAX, payload);

	if (found > 0)
		rg_buf_consume(in, sizeof(uint32_t) + payload->len);
	return found;
}

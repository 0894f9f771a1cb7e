// SPDX-License-Identifier: Apache-2.0
/* Messages parse identically in a single read and byte by byte. */
#include "lib/http/http.h"

#include "fuzz.h"

enum role {
	SERVER,
	CLIENT,
	WEBSOCKET_CLIENT,
	ROLE_COUNT
};

/* Appends @part to @transcript, and writes this side of each exchange. */
static void handle_part(struct rg_http *http, enum role role,
			const struct rg_message_part *part,
			struct rg_buf *transcript)
{
	const struct rg_head get = { .method = rg_span_from_str("GET"),
				     .target = rg_span_from_str("/"),
				     .length = role == CLIENT ?
						       RG_LENGTH_NO_BODY :
						       RG_LENGTH_WEBSOCKET };

	if (part->kind == RG_MESSAGE_PART_END)
		rg_cbor_put_headers(transcript, rg_http_get_trailers(http));
	if (part->kind == RG_MESSAGE_PART_HEAD) {
		assert(!rg_head_check(part->head));
		rg_cbor_put_head(transcript, part->head);
	} else if (part->kind == RG_MESSAGE_PART_BODY) {
		rg_buf_append(transcript, part->bytes);
	} else if (role == SERVER) {
		rg_http_respond(http, 200, "text/plain", rg_span_from_str("."));
	} else {
		rg_http_write(http, &(struct rg_message_part){
					    .kind = RG_MESSAGE_PART_HEAD,
					    .head = &get });
		rg_http_write(http, &(struct rg_message_part){
					    .kind = RG_MESSAGE_PART_END });
	}
}

/* Returns false if the parser rejected the input. */
static bool read_in_chunks(enum role role, struct rg_span rest,
			   size_t chunk_size, struct rg_buf *transcript)
{
	rg_autobuf struct rg_buf in = { 0 }, out = { 0 };
	struct rg_http *http = role == SERVER ? rg_http_new_server(&out) :
						rg_http_new_client(&out);
	struct rg_message_part part = { .kind = RG_MESSAGE_PART_END };
	int err;

	rg_http_allow_websocket(http);
	if (role != SERVER)
		handle_part(http, role, &part, transcript);
	while (!(err = rg_http_read(http, &in, !rest.len, &part))) {
		if (part.kind == RG_MESSAGE_PART_END &&
		    !rg_http_keeps_alive(http))
			break;
		if (part.kind != RG_MESSAGE_PART_NONE) {
			handle_part(http, role, &part, transcript);
			continue;
		}
		if (!rest.len)
			break;
		rg_buf_append(&in, RG_SPAN(rest.data, chunk_size));
		rest = RG_SPAN(rest.data + chunk_size, rest.len - chunk_size);
	}
	rg_http_free(http);
	return !err;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
	const struct rg_span bytes = RG_SPAN(data, size);

	for (enum role role = 0; role < ROLE_COUNT; role++) {
		rg_autobuf struct rg_buf single_read = { 0 }, bytewise = { 0 };
		const bool single_read_ok =
			read_in_chunks(role, bytes, size, &single_read);
		const bool bytewise_ok =
			read_in_chunks(role, bytes, 1, &bytewise);

		assert(single_read_ok == bytewise_ok);
		assert(!single_read_ok ||
		       rg_span_equal(rg_buf_to_span(&single_read),
				     rg_buf_to_span(&bytewise)));
	}
	return 0;
}

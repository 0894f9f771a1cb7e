// SPDX-License-Identifier: Apache-2.0
/* Decodes message streams into rows: WebSocket, and gRPC with protobuf. */
#include <inttypes.h>
#include <string.h>

#include "lib/base/text.h"

#include "decode.h"

#define WS_FINAL 0x80
#define WS_COMPRESSED 0x40
#define WS_EXTENSIONS 0x30
#define WS_CONTROL 0x08
#define WS_MASKED 0x80
#define WS_LENGTH_16 126
#define WS_LENGTH_64 127
#define WS_MASK_SIZE 4

/* A message's heading and its rows cost about as much as this many fields. */
#define MESSAGE_PARTS 2
/*
 * The limit on all messages of one body. A protobuf field takes at least two
 * bytes, so they have at most DECODE_MAX_PARTS fields.
 */
#define GRPC_SIZE_MAX ((size_t)2 * DECODE_MAX_PARTS)
#define PROTOBUF_MAX_DEPTH 8

enum wire_type {
	WIRE_VARINT = 0,
	WIRE_FIXED_64 = 1,
	WIRE_BYTES = 2,
	WIRE_FIXED_32 = 5,
};

static bool read_bytes(struct rg_span *in, uint64_t len, struct rg_span *bytes)
{
	if (len > in->len)
		return false;
	*bytes = RG_SPAN(in->data, len);
	*in = RG_SPAN(in->data + len, in->len - len);
	return true;
}

static bool read_big_endian(struct rg_span *in, size_t len, uint64_t *value)
{
	struct rg_span bytes;

	if (!read_bytes(in, len, &bytes))
		return false;
	*value = 0;
	for (size_t i = 0; i < len; i++)
		*value = *value << 8 | bytes.data[i];
	return true;
}

static void add_message(json_t *messages, const char *kind, json_t *rows)
{
	json_array_append_new(
		messages,
		json_pack("{sossso}", "call",
			  json_sprintf("%zu", json_array_size(messages) + 1),
			  "kind", kind, "rows", rows));
}

/* Charges @budget for one message and, if @compressed, for its output size. */
static bool charge_message(struct decode_budget *budget, struct rg_span message,
			   bool compressed)
{
	if (compressed && message.len > budget->output_size) {
		budget->exceeded = true;
		return false;
	}
	if (compressed)
		budget->output_size -= message.len;
	return render_charge_parts(budget, MESSAGE_PARTS);
}

/* Reads a frame's length, mask and payload, and appends the unmasked bytes. */
static bool read_masked_payload(struct rg_span *in, struct rg_buf *out)
{
	struct rg_span mask, payload;
	uint64_t len;
	uint8_t *plain;

	if (!read_big_endian(in, 1, &len) || !(len & WS_MASKED))
		return false;
	len &= ~(uint64_t)WS_MASKED;
	if (len >= WS_LENGTH_16 &&
	    !read_big_endian(in, len == WS_LENGTH_64 ? 8 : 2, &len))
		return false;
	if (!read_bytes(in, WS_MASK_SIZE, &mask) ||
	    !read_bytes(in, len, &payload))
		return false;
	plain = rg_buf_reserve(out, len);
	for (size_t i = 0; i < len; i++)
		plain[i] = payload.data[i] ^ mask.data[i % WS_MASK_SIZE];
	out->len += len;
	return true;
}

bool render_decode_websocket(json_t *rows, struct rg_span body,
			     struct decode_budget *budget)
{
	json_auto_t *messages = json_array();
	rg_autobuf struct rg_buf message = {};
	rg_autobuf struct rg_buf control = {};
	RG_CLEANUP(render_inflater_free)
	struct z_stream_s *inflater = render_inflater_new();
	bool compressed = false;
	uint64_t first_byte;

	while (read_big_endian(&body, 1, &first_byte)) {
		struct rg_buf *payload = first_byte & WS_CONTROL ? &control :
								   &message;
		bool inflating;
		json_t *children;

		if (first_byte & WS_EXTENSIONS ||
		    !read_masked_payload(&body, payload))
			return false;
		compressed |= payload == &message && first_byte & WS_COMPRESSED;
		if (!(first_byte & WS_FINAL))
			continue;
		inflating = payload == &message && compressed;
		if (inflating && !render_inflate_message(inflater, &message,
							 budget->output_size))
			return false;
		if (!charge_message(budget, rg_buf_to_span(payload), inflating))
			return false;
		if (inflating)
			compressed = false;
		if (!payload->len)
			continue;
		children = json_array();
		if (!render_decode_json(children, rg_buf_to_span(payload),
					budget))
			render_add_row(children, rg_span_from_str(""),
				       rg_buf_to_span(payload));
		add_message(messages,
			    payload == &control ? "control frame" : "message",
			    children);
		payload->len = 0;
	}
	return !message.len && !control.len &&
	       !json_array_extend(rows, messages);
}

/*
 * Accepts only the shortest encoding of a 64-bit value. A row would show
 * neither padding nor bits beyond the 64th.
 */
static bool read_varint(struct rg_span *in, uint64_t *value)
{
	uint64_t byte;

	*value = 0;
	for (int shift = 0; shift < 64 && read_big_endian(in, 1, &byte);
	     shift += 7) {
		if ((shift && !byte) || (shift == 63 && byte > 1))
			return false;
		*value |= (byte & 0x7f) << shift;
		if (!(byte & 0x80))
			return true;
	}
	return false;
}

static bool looks_like_text(struct rg_span bytes)
{
	for (size_t i = 0; i < bytes.len; i++)
		if (bytes.data[i] < ' ' &&
		    (!i || !memchr("\t\n\r", bytes.data[i], 3)))
			return false;
	return rg_is_utf8(bytes);
}

static void decode_protobuf(json_t *rows, const char *path,
			    struct rg_span bytes, int depth,
			    struct decode_budget *budget);

static bool decode_protobuf_field(json_t *rows, const char *path,
				  struct rg_span *in, int depth,
				  struct decode_budget *budget)
{
	rg_autofree char *name = NULL, *number = NULL;
	struct rg_span bytes;
	uint64_t tag, value;

	if (!read_varint(in, &tag) || !(tag >> 3) ||
	    !render_charge_parts(budget, 1))
		return false;
	name = rg_asprintf("%s%s%" PRIu64, path, *path ? "." : "field ",
			   tag >> 3);
	switch (tag & 7) {
	case WIRE_VARINT:
		if (!read_varint(in, &value))
			return false;
		number = rg_asprintf("%" PRIu64, value);
		bytes = rg_span_from_str(number);
		break;
	case WIRE_FIXED_64:
	case WIRE_FIXED_32:
		if (!read_bytes(in, (tag & 7) == WIRE_FIXED_64 ? 8 : 4, &bytes))
			return false;
		break;
	case WIRE_BYTES:
		if (!read_varint(in, &value) || !read_bytes(in, value, &bytes))
			return false;
		if (depth == PROTOBUF_MAX_DEPTH || looks_like_text(bytes))
			break;
		decode_protobuf(rows, name, bytes, depth + 1, budget);
		return true;
	default:
		return false;
	}
	render_add_row(rows, rg_span_from_str(name), bytes);
	return true;
}

/*
 * With no schema, fields are named by number, and bytes are treated as a nested
 * message if they parse as one. Otherwise they become a single row.
 */
static void decode_protobuf(json_t *rows, const char *path,
			    struct rg_span bytes, int depth,
			    struct decode_budget *budget)
{
	json_auto_t *fields = json_array();

	for (struct rg_span rest = bytes; rest.len;) {
		if (decode_protobuf_field(fields, path, &rest, depth, budget))
			continue;
		render_add_row(rows, rg_span_from_str(path), bytes);
		return;
	}
	json_array_extend(rows, fields);
}

bool render_decode_grpc(json_t *rows, struct rg_span coding,
			struct rg_span body, struct decode_budget *budget)
{
	json_auto_t *messages = json_array();
	uint64_t compressed, len;
	size_t total = 0;

	while (read_big_endian(&body, 1, &compressed)) {
		rg_autobuf struct rg_buf plain = {};
		struct rg_span message;
		json_t *children;

		if (compressed > 1 || !read_big_endian(&body, 4, &len) ||
		    !read_bytes(&body, len, &message) ||
		    (compressed &&
		     !render_decompress(&plain, coding, message, budget)))
			return false;
		if (compressed)
			message = rg_buf_to_span(&plain);
		total += message.len;
		budget->exceeded |= total > GRPC_SIZE_MAX;
		if (total > GRPC_SIZE_MAX ||
		    !charge_message(budget, message, compressed))
			return false;
		children = json_array();
		if (!render_decode_json(children, message, budget))
			decode_protobuf(children, "", message, 0, budget);
		add_message(messages, "message", children);
	}
	return !json_array_extend(rows, messages);
}

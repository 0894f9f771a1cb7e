// SPDX-License-Identifier: Apache-2.0
/*
 * Masks each message of a WebSocket or gRPC stream as a text of its own. The
 * app may have to answer a message before the next comes, so no byte of one can
 * be held back past its end.
 */
#include <inttypes.h>
#include <sys/param.h>

#include "lib/base/gzip.h"

#include "mask_framed.h"

/* RFC 6455, section 5.2. */
#define WEBSOCKET_HEADER_MIN 2
#define WEBSOCKET_FINAL 0x80
#define WEBSOCKET_RESERVED 0x70
#define WEBSOCKET_OPCODE 0x0f
#define WEBSOCKET_CONTROL 0x08
#define WEBSOCKET_MASKED 0x80
#define WEBSOCKET_LENGTH_16 126
#define WEBSOCKET_LENGTH_64 127

#define GRPC_HEADER_SIZE 5
#define GRPC_COMPRESSED 0x01
/* Connect's end of stream, and gRPC-Web's trailers. */
#define GRPC_KNOWN_FLAGS (GRPC_COMPRESSED | 0x02 | 0x80)
/*
 * The length prefix is not searched for the secret, so its first byte must be
 * below 0x20, which rules out text.
 */
#define GRPC_LENGTH_MAX 0x1fffffffU

/* The steps of mask_frame() that depend on the protocol. */
struct framing {
	/* Sets in_payload and remaining_length once the header is complete. */
	int (*read_header)(struct framed_stream *stream, struct rg_span *input,
			   struct rg_buf *out);
	/* @flags is the header's first byte. The last piece has !in_payload. */
	int (*mask_payload)(struct framed_stream *stream, uint8_t flags,
			    struct rg_span bytes, struct rg_buf *out);
};

static struct rg_span pop_bytes(struct rg_span *input, uint64_t max_length)
{
	const struct rg_span bytes =
		RG_SPAN(input->data, MIN(input->len, max_length));

	*input = RG_SPAN(input->data + bytes.len, input->len - bytes.len);
	return bytes;
}

/* True once the header has at least @size bytes. */
static bool fill_header(struct framed_stream *stream, struct rg_span *input,
			size_t size)
{
	if (stream->header.len < size)
		rg_buf_append(&stream->header,
			      pop_bytes(input, size - stream->header.len));
	return stream->header.len >= size;
}

static struct rg_span pop_payload(struct framed_stream *stream,
				  struct rg_span *input)
{
	const struct rg_span bytes = pop_bytes(input, stream->remaining_length);

	stream->remaining_length -= bytes.len;
	stream->in_payload = stream->remaining_length;
	if (!stream->in_payload)
		stream->header.len = 0;
	return bytes;
}

/* Consumes @input up to the end of the current frame. */
static int mask_frame(const struct framing *framing,
		      struct framed_stream *stream, struct rg_span *input,
		      struct rg_buf *out)
{
	const int err = stream->in_payload ?
				0 :
				framing->read_header(stream, input, out);
	uint8_t flags;

	if (err || !stream->in_payload)
		return err;
	/* Read first: pop_payload() clears the header at the frame's end. */
	flags = stream->header.data[0];
	return framing->mask_payload(stream, flags, pop_payload(stream, input),
				     out);
}

static uint64_t read_big_endian(const uint8_t *bytes, size_t size)
{
	uint64_t value = 0;

	for (size_t i = 0; i < size; i++)
		value = value << CHAR_BIT | bytes[i];
	return value;
}

static void append_big_endian(struct rg_buf *out, uint64_t value, size_t size)
{
	while (size--)
		rg_buf_append(out,
			      RG_SPAN(&(uint8_t){ value >> size * CHAR_BIT },
				      1));
}

static size_t get_extended_length_size(uint8_t length)
{
	return length == WEBSOCKET_LENGTH_64 ? sizeof(uint64_t) :
	       length == WEBSOCKET_LENGTH_16 ? sizeof(uint16_t) :
					       0;
}

static void append_websocket_header(struct rg_buf *out, uint8_t flags,
				    uint64_t length)
{
	const uint8_t header[] = {
		flags,
		length < WEBSOCKET_LENGTH_16 ? length :
		length <= UINT16_MAX	     ? WEBSOCKET_LENGTH_16 :
					       WEBSOCKET_LENGTH_64,
	};

	rg_buf_append(out, RG_SPAN_OF(header));
	append_big_endian(out, length, get_extended_length_size(header[1]));
}

/* Only the first frame that is written for a message has its opcode. */
static void append_data_header(struct framed_stream *stream, struct rg_buf *out,
			       uint8_t final_flag, uint64_t length)
{
	append_websocket_header(out, final_flag | stream->pending_opcode,
				length);
	stream->pending_opcode = 0;
}

static int read_websocket_header(struct framed_stream *stream,
				 struct rg_span *input, struct rg_buf *out)
{
	uint8_t flags, length;
	size_t size;

	if (!fill_header(stream, input, WEBSOCKET_HEADER_MIN))
		return 0;
	flags = stream->header.data[0];
	length = stream->header.data[1];
	if (flags & WEBSOCKET_RESERVED || length & WEBSOCKET_MASKED ||
	    (flags & WEBSOCKET_CONTROL && length >= WEBSOCKET_LENGTH_16))
		return rg_set_error(
			-EBADMSG,
			"a WebSocket frame is compressed, masked or an oversized control frame");
	size = get_extended_length_size(length);
	if (!fill_header(stream, input, WEBSOCKET_HEADER_MIN + size))
		return 0;
	stream->remaining_length =
		size ? read_big_endian(stream->header.data +
					       WEBSOCKET_HEADER_MIN,
				       size) :
		       length;
	if (stream->remaining_length > INT64_MAX)
		return rg_set_error(
			-EBADMSG, "a WebSocket frame's length is over 63 bits");
	stream->in_payload = true;
	if (flags & WEBSOCKET_CONTROL)
		return 0;
	stream->pending_opcode = flags & WEBSOCKET_OPCODE ?:
					 stream->pending_opcode;
	/* The final frame also carries what earlier fragments held back. */
	if (flags & WEBSOCKET_FINAL)
		append_data_header(
			stream, out, WEBSOCKET_FINAL,
			stream->remaining_length +
				mask_stream_get_held_length(&stream->payload));
	return 0;
}

/* A control frame may come between the fragments of a message. */
static void mask_control_frame(struct framed_stream *stream, uint8_t flags,
			       struct rg_span bytes, struct rg_buf *out)
{
	rg_buf_append(&stream->buffered, bytes);
	if (stream->in_payload)
		return;
	append_websocket_header(out, flags, stream->buffered.len);
	mask_append(stream->payload.mask, out,
		    rg_buf_to_span(&stream->buffered));
	stream->buffered.len = 0;
}

static int mask_websocket_payload(struct framed_stream *stream, uint8_t flags,
				  struct rg_span bytes, struct rg_buf *out)
{
	if (flags & WEBSOCKET_CONTROL) {
		mask_control_frame(stream, flags, bytes, out);
		return 0;
	}
	bytes = mask_stream_push(&stream->payload, bytes,
				 flags & WEBSOCKET_FINAL &&
					 !stream->in_payload);
	if (!(flags & WEBSOCKET_FINAL) && bytes.len)
		append_data_header(stream, out, 0, bytes.len);
	rg_buf_append(out, bytes);
	return 0;
}

int mask_websocket_frames(struct framed_stream *stream, struct rg_span *input,
			  struct rg_buf *out)
{
	static const struct framing websocket = {
		.read_header = read_websocket_header,
		.mask_payload = mask_websocket_payload,
	};

	return mask_frame(&websocket, stream, input, out);
}

static int read_grpc_header(struct framed_stream *stream, struct rg_span *input,
			    struct rg_buf *out)
{
	uint8_t flags;

	if (!fill_header(stream, input, GRPC_HEADER_SIZE))
		return 0;
	flags = stream->header.data[0];
	stream->remaining_length =
		read_big_endian(stream->header.data + 1, sizeof(uint32_t));
	if (flags & ~GRPC_KNOWN_FLAGS ||
	    stream->remaining_length > GRPC_LENGTH_MAX)
		return rg_set_error(
			-EBADMSG,
			"a gRPC message has unknown flags, or over %u bytes",
			GRPC_LENGTH_MAX);
	if (flags & GRPC_COMPRESSED &&
	    stream->remaining_length > GRPC_COMPRESSED_MESSAGE_MAX)
		return rg_set_error(-EBADMSG,
				    "a compressed gRPC message has %" PRIu64
				    " bytes, and the limit is %zu",
				    stream->remaining_length,
				    GRPC_COMPRESSED_MESSAGE_MAX);
	stream->in_payload = true;
	if (!(flags & GRPC_COMPRESSED))
		rg_buf_append(out, rg_buf_to_span(&stream->header));
	return 0;
}

static int mask_compressed_message(struct framed_stream *stream, uint8_t flags,
				   struct rg_buf *out)
{
	rg_autobuf struct rg_buf compressed = stream->buffered, message = { 0 };

	stream->buffered = (struct rg_buf){ 0 };
	if (!rg_gunzip(&message, rg_buf_to_span(&compressed),
		       GRPC_COMPRESSED_MESSAGE_MAX))
		return rg_set_error(
			-EBADMSG,
			"a compressed gRPC message is neither gzip nor deflate, or expands past %zu bytes",
			GRPC_COMPRESSED_MESSAGE_MAX);
	append_big_endian(out, flags & ~GRPC_COMPRESSED, 1);
	append_big_endian(out, message.len, sizeof(uint32_t));
	mask_append(stream->payload.mask, out, rg_buf_to_span(&message));
	return 0;
}

static int mask_grpc_payload(struct framed_stream *stream, uint8_t flags,
			     struct rg_span bytes, struct rg_buf *out)
{
	if (!(flags & GRPC_COMPRESSED)) {
		rg_buf_append(out, mask_stream_push(&stream->payload, bytes,
						    !stream->in_payload));
		return 0;
	}
	if (stream->sibling_bytes >= GRPC_SIBLING_BYTES_MAX)
		return rg_set_error(
			-EBADMSG,
			"a gRPC message is compressed, and the request's other responses have reached the limit of %zu buffered bytes; read those first",
			GRPC_SIBLING_BYTES_MAX);
	rg_buf_append(&stream->buffered, bytes);
	return stream->in_payload ? 0 :
				    mask_compressed_message(stream, flags, out);
}

int mask_grpc_messages(struct framed_stream *stream, struct rg_span *input,
		       struct rg_buf *out)
{
	static const struct framing grpc = {
		.read_header = read_grpc_header,
		.mask_payload = mask_grpc_payload,
	};

	return mask_frame(&grpc, stream, input, out);
}

void framed_stream_free(struct framed_stream *stream)
{
	mask_stream_free(&stream->payload);
	rg_buf_free(&stream->header);
	rg_buf_free(&stream->buffered);
}

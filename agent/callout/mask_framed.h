/* SPDX-License-Identifier: Apache-2.0 */
/* Masks each message of a WebSocket or gRPC stream as a text of its own. */
#ifndef CALLOUT_MASK_FRAMED_H
#define CALLOUT_MASK_FRAMED_H

#include "mask.h"

/* gRPC's default limit on a message that is received. */
#define GRPC_COMPRESSED_MESSAGE_MAX ((size_t)4 * 1024 * 1024)
/*
 * A compressed message is refused while the request's other calls have buffered
 * this many bytes.
 */
#define GRPC_SIBLING_BYTES_MAX ((size_t)32 * 1024 * 1024)

/* Parser state for a framed body. Zero it, then set @payload.mask. */
struct framed_stream {
	struct mask_stream payload;
	struct rg_buf header; /* of the current frame, until that ends */
	bool in_payload;
	uint64_t remaining_length; /* of the current frame's payload */
	/* A control frame or compressed message, until it is complete. */
	struct rg_buf buffered;
	/* A WebSocket message's opcode, until its first frame is written. */
	uint8_t pending_opcode;
	size_t sibling_bytes; /* buffered by the request's other calls */
};

/**
 * mask_websocket_frames() - Mask a piece of what a WebSocket server sent.
 * @stream: The frames so far.
 * @input: Advanced past what was consumed, which is at most one frame.
 * @out: Receives frames. Only a fragmented message is framed differently.
 *
 * Return: 0, or -EBADMSG for a frame that cannot be searched.
 */
int mask_websocket_frames(struct framed_stream *stream, struct rg_span *input,
			  struct rg_buf *out);

/**
 * mask_grpc_messages() - Mask a piece of a gRPC, gRPC-Web or Connect stream.
 * @stream: The messages so far.
 * @input: Advanced past what was consumed, which is at most one message.
 * @out: Receives length-prefixed messages, none of them compressed.
 *
 * Return: 0, or -EBADMSG for a message that cannot be searched.
 */
int mask_grpc_messages(struct framed_stream *stream, struct rg_span *input,
		       struct rg_buf *out);

/**
 * framed_stream_free() - Wipe and free the bytes that are held back.
 * @stream: The stream.
 */
void framed_stream_free(struct framed_stream *stream);

#endif

/* SPDX-License-Identifier: Apache-2.0 */
/*
 * Decodes a call's query and body into rows for display. A row is one of:
 *
 * - {"name", "value"}: an argument or, with an empty name, a whole text
 * - {"call", "kind", "rows"}: a function call or message within the body
 *
 * A row with a truncated value also has "remainder" and "lowerBound". A row's
 * strings are raw bytes, which a view must escape. Rows are never stored.
 *
 * A decoder either accounts for all of its input or adds no row, so that
 * decoding cannot hide an argument.
 */
#ifndef RELGATE_RENDER_DECODE_H
#define RELGATE_RENDER_DECODE_H

#include "lib/report/fields.h"

/* A longer body, before or after decompression, is truncated for display. */
#define DECODE_MAX RG_REPORT_PRINT_BODY_MAX
/* A row costs far more than its source, so a larger body is not split. */
#define DECODE_MAX_PARTS 100000

/*
 * The resource limits for decoding one call. They depend only on that call's
 * size and on the number of calls, so the total is bounded and no call can
 * exhaust another's budget.
 */
struct decode_budget {
	size_t output_size; /* the most bytes to decompress */
	size_t part_count; /* fields, items and messages that remain */
	bool exceeded;
};

/* How many bytes of a value follow those that were kept. */
struct remainder {
	uint64_t size;
	bool is_lower_bound;
};

struct decoded_call {
	json_t *query;
	json_t *rows;
	struct rg_buf sent; /* the body as sent, possibly truncated */
	struct rg_buf format; /* such as "gzip, JSON" */
	bool partial; /* @rows show only the body's start */
	bool over_budget; /* decoding stopped at a limit */
	struct remainder sent_remainder;
};

/**
 * render_decode_call() - decode the query and body of a call
 * @out: receives the result, for render_free_decoded_call()
 * @report: the report that contains @call
 * @call: an item of "outboundCalls"
 */
void render_decode_call(struct decoded_call *out,
			const struct rg_report *report, const json_t *call);

/**
 * render_free_decoded_call() - free the contents of a decoded call
 * @decoded: from render_decode_call()
 */
void render_free_decoded_call(struct decoded_call *decoded);
#define decoded_autofree RG_CLEANUP(render_free_decoded_call)

/**
 * render_charge_parts() - deduct parts from a budget
 * @budget: is marked as exceeded, and otherwise unchanged, on failure
 * @count: the number of parts
 *
 * Return: true if @budget had @count parts left.
 */
bool render_charge_parts(struct decode_budget *budget, size_t count);

/**
 * render_charge_separators() - deduct one part for each separator in a text
 * @budget: as for render_charge_parts()
 * @text: the text that is about to be split
 * @separators: the bytes that start a new part
 *
 * Return: true if @budget had that many parts left.
 */
bool render_charge_separators(struct decode_budget *budget, struct rg_span text,
			      const char *separators);

/**
 * render_get_remainder() - get how much of a row's value was not kept
 * @row: a decoded row
 *
 * Return: zeros if the row has its whole value.
 */
struct remainder render_get_remainder(const json_t *row);

/**
 * render_add_row() - append a name and value row
 * @rows: the array to append to
 * @name: copied; may be empty
 * @value: copied
 */
void render_add_row(json_t *rows, struct rg_span name, struct rg_span value);

/**
 * render_decode_json() - decode a JSON object or array
 * @rows: the array to append to
 * @text: the JSON text
 * @budget: charged for the work
 *
 * Return: false, with @rows unchanged, if @text is malformed or over budget.
 */
bool render_decode_json(json_t *rows, struct rg_span text,
			struct decode_budget *budget);

/**
 * render_decode_multipart() - decode multipart/form-data, one row per part
 * @rows: the array to append to
 * @type: the Content-Type value, which has the boundary
 * @body: the body
 * @budget: charged for the work
 *
 * Return: false, with @rows unchanged, if @body is malformed or over budget.
 */
bool render_decode_multipart(json_t *rows, struct rg_span type,
			     struct rg_span body, struct decode_budget *budget);

/**
 * render_decode_grpc() - decode a sequence of gRPC messages
 * @rows: the array to append to
 * @coding: the grpc-encoding value
 * @body: the body
 * @budget: charged for the work
 *
 * Return: false, with @rows unchanged, if @body is malformed or over budget.
 */
bool render_decode_grpc(json_t *rows, struct rg_span coding,
			struct rg_span body, struct decode_budget *budget);

/**
 * render_decode_websocket() - decode a client's WebSocket frames
 * @rows: the array to append to
 * @body: the masked frames
 * @budget: charged for the work
 *
 * Return: false, with @rows unchanged, if @body is malformed or over budget.
 */
bool render_decode_websocket(json_t *rows, struct rg_span body,
			     struct decode_budget *budget);

/**
 * render_decode_form() - decode a URL query or URL-encoded form
 * @rows: the array to append to
 * @text: the encoded pairs
 * @budget: charged for the work
 *
 * Return: false, with @rows unchanged, if @text is over budget.
 */
bool render_decode_form(json_t *rows, struct rg_span text,
			struct decode_budget *budget);

/**
 * render_decompress() - decode one HTTP content coding
 * @out: an empty buffer that receives the output
 * @coding: gzip, deflate, zstd or br, in any case
 * @in: the compressed bytes
 * @budget: decoding stops once @out exceeds its output_size. Nothing is
 *   deducted.
 *
 * Return: true if all of @in was decoded, or if @out exceeded the limit.
 */
bool render_decompress(struct rg_buf *out, struct rg_span coding,
		       struct rg_span in, struct decode_budget *budget);

/**
 * render_inflater_new() - create a decompressor for WebSocket (RFC 7692)
 *
 * The messages of one connection may share a window, so use one for all.
 *
 * Return: the decompressor, for render_inflater_free().
 */
struct z_stream_s *render_inflater_new(void);

/**
 * render_inflater_free() - free a decompressor; usable with RG_CLEANUP()
 * @inflater: points to the result of render_inflater_new()
 */
void render_inflater_free(struct z_stream_s **inflater);

/**
 * render_inflate_message() - decompress one WebSocket message
 * @inflater: the connection's decompressor
 * @message: the compressed payload, which is replaced by the output
 * @max: decompression stops once the output exceeds this size
 *
 * Return: false if @message is malformed.
 */
bool render_inflate_message(struct z_stream_s *inflater, struct rg_buf *message,
			    size_t max);

#endif

// SPDX-License-Identifier: Apache-2.0
/* Decodes HTTP content codings, with a limit on the output size. */
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#include <brotli/decode.h>
#define ZLIB_CONST
#include <zlib.h>
#include <zstd.h>

#include "lib/base/gzip.h"

#include "decode.h"

/* Enough for Brotli's Huffman tables in a small stream. */
#define BROTLI_TABLES_SIZE ((size_t)64 * 1024)
/* 8 MiB, the most that RFC 9659 allows in HTTP. */
#define ZSTD_WINDOW_LOG 23

static bool decompress_gzip(struct rg_buf *out, struct rg_span in,
			    struct decode_budget *budget)
{
	return rg_gunzip(out, in, budget->output_size);
}

z_stream *render_inflater_new(void)
{
	z_stream *stream = rg_zalloc(sizeof(*stream));

	if (inflateInit2(stream, -MAX_WBITS) != Z_OK)
		rg_die("cannot start zlib");
	return stream;
}

void render_inflater_free(z_stream **inflater)
{
	inflateEnd(*inflater);
	free(*inflater);
}

bool render_inflate_message(z_stream *inflater, struct rg_buf *message,
			    size_t max)
{
	static const uint8_t omitted_trailer[] = { 0x00, 0x00, 0xff, 0xff };
	rg_autobuf struct rg_buf compressed = *message;
	int status;

	*message = (struct rg_buf){};
	rg_buf_append(&compressed, RG_SPAN_OF(omitted_trailer));
	inflater->next_in = compressed.data;
	inflater->avail_in = (uInt)compressed.len;
	do {
		const size_t step = rg_get_decompress_step(message, max);

		inflater->next_out = rg_buf_reserve(message, step);
		inflater->avail_out = (uInt)step;
		status = inflate(inflater, Z_SYNC_FLUSH);
		message->len += step - inflater->avail_out;
		if (status == Z_STREAM_END)
			status = inflateReset(inflater);
	} while (status == Z_OK && message->len <= max);
	/*
	 * Z_BUF_ERROR means that all input is consumed and no output is left.
	 */
	return status == Z_BUF_ERROR || message->len > max;
}

static bool decompress_zstd(struct rg_buf *out, struct rg_span in,
			    struct decode_budget *budget)
{
	ZSTD_inBuffer input = { .src = in.data, .size = in.len };
	ZSTD_DCtx *context = ZSTD_createDCtx();
	size_t result;
	bool has_more;

	if (!context)
		return false;
	ZSTD_DCtx_setParameter(context, ZSTD_d_windowLogMax, ZSTD_WINDOW_LOG);
	do {
		const size_t step =
			rg_get_decompress_step(out, budget->output_size);
		ZSTD_outBuffer output = { .dst = rg_buf_reserve(out, step),
					  .size = step };

		result = ZSTD_decompressStream(context, &output, &input);
		out->len += output.pos;
		has_more = input.pos < input.size ||
			   (result && output.pos == step);
	} while (has_more && !ZSTD_isError(result) &&
		 out->len <= budget->output_size);
	ZSTD_freeDCtx(context);
	return !result;
}

/*
 * Brotli fills its ring buffer, of up to 16 MiB, before it returns any output.
 * The buffer's size is the next power of two above the data's, so a limit on
 * allocations also limits the work.
 */
static void *allocate_for_brotli(void *user_data, size_t size)
{
	struct decode_budget *budget = user_data;

	if (size <= 4 * budget->output_size + BROTLI_TABLES_SIZE)
		return malloc(size);
	budget->exceeded = true;
	return NULL;
}

static void free_for_brotli(void *user_data, void *memory)
{
	free(memory);
}

static bool decompress_brotli(struct rg_buf *out, struct rg_span in,
			      struct decode_budget *budget)
{
	BrotliDecoderState *state = BrotliDecoderCreateInstance(
		allocate_for_brotli, free_for_brotli, budget);
	BrotliDecoderResult result;

	if (!state)
		return false;
	do {
		const size_t step =
			rg_get_decompress_step(out, budget->output_size);
		uint8_t *output = rg_buf_reserve(out, step);
		size_t capacity = step;

		result = BrotliDecoderDecompressStream(
			state, &in.len, &in.data, &capacity, &output, NULL);
		out->len += step - capacity;
	} while (result == BROTLI_DECODER_RESULT_NEEDS_MORE_OUTPUT &&
		 out->len <= budget->output_size);
	BrotliDecoderDestroyInstance(state);
	return result == BROTLI_DECODER_RESULT_SUCCESS && !in.len;
}

bool render_decompress(struct rg_buf *out, struct rg_span coding,
		       struct rg_span in, struct decode_budget *budget)
{
	static const struct {
		const char *name;
		bool (*decompress)(struct rg_buf *out, struct rg_span in,
				   struct decode_budget *budget);
	} codings[] = {
		{ "gzip", decompress_gzip },
		{ "deflate", decompress_gzip },
		{ "zstd", decompress_zstd },
		{ "br", decompress_brotli },
	};

	for (size_t i = 0; i < ARRAY_SIZE(codings); i++)
		if (coding.len == strlen(codings[i].name) &&
		    !strncasecmp((const char *)coding.data, codings[i].name,
				 coding.len))
			return codings[i].decompress(out, in, budget) ||
			       out->len > budget->output_size;
	return false;
}

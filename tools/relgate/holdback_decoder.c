// SPDX-License-Identifier: Apache-2.0
/* Decompresses a stream for the scanner. The client gets the original bytes. */
#include <strings.h>

#include <brotli/decode.h>
#define ZLIB_CONST
#include <zlib.h>
#include <zstd.h>

#include "holdback.h"

#define OUTPUT_SIZE ((size_t)64 * 1024)
/* Accepts both a gzip and a zlib header. */
#define ZLIB_WINDOW_BITS (MAX_WBITS + 32)
/* 8 MiB, the limit in RFC 9659. */
#define ZSTD_WINDOW_LOG 23

struct decoder {
	/* Advances @input and fills @output. Returns false on an error. */
	bool (*decode)(struct decoder *decoder, struct rg_span *input);
	struct rg_buf output;
	z_stream zlib;
	BrotliDecoderState *brotli;
	ZSTD_DCtx *zstd;
};

static bool decode_zlib(struct decoder *decoder, struct rg_span *input)
{
	z_stream *stream = &decoder->zlib;
	int status;

	stream->next_in = input->data;
	stream->avail_in = (uInt)input->len;
	stream->next_out = rg_buf_reserve(&decoder->output, OUTPUT_SIZE);
	stream->avail_out = OUTPUT_SIZE;
	status = inflate(stream, Z_SYNC_FLUSH);
	decoder->output.len = OUTPUT_SIZE - stream->avail_out;
	*input = RG_SPAN(stream->next_in, stream->avail_in);
	/* A gzip body may have several members. */
	if (status == Z_STREAM_END)
		status = inflateReset(stream);
	return status == Z_OK || (status == Z_BUF_ERROR && !input->len);
}

static bool decode_brotli(struct decoder *decoder, struct rg_span *input)
{
	uint8_t *next = rg_buf_reserve(&decoder->output, OUTPUT_SIZE);
	size_t capacity = OUTPUT_SIZE;
	const BrotliDecoderResult result = BrotliDecoderDecompressStream(
		decoder->brotli, &input->len, &input->data, &capacity, &next,
		NULL);

	decoder->output.len = OUTPUT_SIZE - capacity;
	return result != BROTLI_DECODER_RESULT_ERROR &&
	       (result != BROTLI_DECODER_RESULT_SUCCESS || !input->len);
}

static bool decode_zstd(struct decoder *decoder, struct rg_span *input)
{
	ZSTD_inBuffer source = { .src = input->data, .size = input->len };
	ZSTD_outBuffer destination = {
		.dst = rg_buf_reserve(&decoder->output, OUTPUT_SIZE),
		.size = OUTPUT_SIZE,
	};
	const size_t result =
		ZSTD_decompressStream(decoder->zstd, &destination, &source);

	decoder->output.len = destination.pos;
	*input = RG_SPAN(input->data + source.pos, input->len - source.pos);
	return !ZSTD_isError(result);
}

struct decoder *decoder_new(const char *coding)
{
	struct decoder *decoder = rg_zalloc(sizeof(*decoder));

	if (!strcasecmp(coding, "gzip") || !strcasecmp(coding, "deflate")) {
		if (inflateInit2(&decoder->zlib, ZLIB_WINDOW_BITS) == Z_OK)
			decoder->decode = decode_zlib;
	} else if (!strcasecmp(coding, "br")) {
		decoder->brotli = BrotliDecoderCreateInstance(NULL, NULL, NULL);
		if (decoder->brotli)
			decoder->decode = decode_brotli;
	} else if (!strcasecmp(coding, "zstd")) {
		decoder->zstd = ZSTD_createDCtx();
		if (decoder->zstd && !ZSTD_isError(ZSTD_DCtx_setParameter(
					     decoder->zstd, ZSTD_d_windowLogMax,
					     ZSTD_WINDOW_LOG)))
			decoder->decode = decode_zstd;
	}
	if (decoder->decode)
		return decoder;
	decoder_free(decoder);
	return NULL;
}

bool decoder_add(struct decoder *decoder, struct rg_span input,
		 struct scanner *scanner, uint64_t *length)
{
	/* A full output buffer may have left output in the library. */
	do {
		decoder->output.len = 0;
		if (!decoder->decode(decoder, &input))
			return false;
		scanner_add(scanner, rg_buf_to_span(&decoder->output));
		*length += decoder->output.len;
	} while (input.len || decoder->output.len == OUTPUT_SIZE);
	return true;
}

void decoder_free(struct decoder *decoder)
{
	if (!decoder)
		return;
	if (decoder->decode == decode_zlib)
		inflateEnd(&decoder->zlib);
	if (decoder->brotli)
		BrotliDecoderDestroyInstance(decoder->brotli);
	ZSTD_freeDCtx(decoder->zstd);
	rg_buf_free(&decoder->output);
	free(decoder);
}

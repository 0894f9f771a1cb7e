// SPDX-License-Identifier: Apache-2.0
/* Decodes an HTTP content coding as a stream, in steps of bounded size. */
#include <malloc.h>

#include <brotli/decode.h>
#define ZLIB_CONST
#include <zlib.h>
#include <zstd.h>

#include "decoder.h"
#include "header_list.h"

#define OUTPUT_STEP ((size_t)32 * 1024)
/* 8 MiB, the most that RFC 9659 allows in HTTP. */
#define ZSTD_WINDOW_LOG 23
/* Added to windowBits, makes zlib detect a zlib or gzip header. */
#define ZLIB_DETECT_HEADER 32
#define ZLIB_HEADER_SIZE 2
#define ZLIB_HEADER_DIVISOR 31
/* From zconf.h: the window, plus about 7 KiB of state. */
#define ZLIB_MEMORY_SIZE ((size_t)40 * 1024)
#define GZIP_MAGIC 0x1f8b

struct decoder {
	const struct coding *coding;
	struct rg_buf input;
	struct rg_buf output;
	bool in_stream; /* a compressed stream has started and not ended */
	bool output_was_full; /* the library may have more output */
	z_stream zlib; /* .state is NULL until the header has been seen */
	ZSTD_DCtx *zstd;
	BrotliDecoderState *brotli;
	size_t brotli_size; /* bytes allocated; Brotli has no query for it */
};

struct coding {
	const char *name;
	/* Decodes one step and updates in_stream. Returns false if corrupt. */
	bool (*decode)(struct decoder *decoder, uint8_t *output);
};

/* Some servers send "deflate" with no zlib header, and clients accept that. */
static int detect_window_bits(const uint8_t header[ZLIB_HEADER_SIZE])
{
	const unsigned int magic = header[0] << 8 | header[1];

	if (magic == GZIP_MAGIC || ((header[0] & 0x0f) == Z_DEFLATED &&
				    !(magic % ZLIB_HEADER_DIVISOR)))
		return MAX_WBITS + ZLIB_DETECT_HEADER;
	return -MAX_WBITS;
}

static bool decode_zlib(struct decoder *decoder, uint8_t *output)
{
	z_stream *zlib = &decoder->zlib;
	int status;

	decoder->in_stream = true;
	if (!zlib->state && decoder->input.len < ZLIB_HEADER_SIZE)
		return true;
	if (!zlib->state &&
	    inflateInit2(zlib, detect_window_bits(decoder->input.data)) != Z_OK)
		rg_die("cannot initialize zlib");
	zlib->next_in = decoder->input.data;
	zlib->avail_in = (uInt)decoder->input.len;
	zlib->next_out = output;
	zlib->avail_out = OUTPUT_STEP;
	status = inflate(zlib, Z_SYNC_FLUSH);
	rg_buf_consume(&decoder->input, decoder->input.len - zlib->avail_in);
	decoder->output.len = OUTPUT_STEP - zlib->avail_out;
	if (status != Z_STREAM_END)
		return status == Z_OK || status == Z_BUF_ERROR;
	/* Another gzip member may follow. */
	decoder->in_stream = false;
	return inflateReset(zlib) == Z_OK;
}

static bool decode_zstd(struct decoder *decoder, uint8_t *output)
{
	ZSTD_inBuffer in_buffer = { .src = decoder->input.data,
				    .size = decoder->input.len };
	ZSTD_outBuffer out_buffer = { .dst = output, .size = OUTPUT_STEP };
	size_t status;

	if (!decoder->zstd) {
		decoder->zstd = ZSTD_createDCtx();
		if (!decoder->zstd)
			rg_die("cannot initialize zstd");
		ZSTD_DCtx_setParameter(decoder->zstd, ZSTD_d_windowLogMax,
				       ZSTD_WINDOW_LOG);
	}
	status = ZSTD_decompressStream(decoder->zstd, &out_buffer, &in_buffer);
	rg_buf_consume(&decoder->input, in_buffer.pos);
	decoder->output.len = out_buffer.pos;
	decoder->in_stream = status;
	return !ZSTD_isError(status);
}

static void *allocate_for_brotli(void *opaque, size_t size)
{
	struct decoder *decoder = opaque;
	void *memory = malloc(size);

	decoder->brotli_size += malloc_usable_size(memory);
	return memory;
}

static void free_for_brotli(void *opaque, void *memory)
{
	struct decoder *decoder = opaque;

	decoder->brotli_size -= malloc_usable_size(memory);
	free(memory);
}

static bool decode_brotli(struct decoder *decoder, uint8_t *output)
{
	struct rg_span input = rg_buf_to_span(&decoder->input);
	size_t capacity = OUTPUT_STEP;
	BrotliDecoderResult status;

	if (!decoder->brotli)
		decoder->brotli = BrotliDecoderCreateInstance(
			allocate_for_brotli, free_for_brotli, decoder);
	if (!decoder->brotli)
		rg_die("cannot initialize Brotli");
	status = BrotliDecoderDecompressStream(decoder->brotli, &input.len,
					       &input.data, &capacity, &output,
					       NULL);
	rg_buf_consume(&decoder->input, decoder->input.len - input.len);
	decoder->output.len = OUTPUT_STEP - capacity;
	decoder->in_stream = status != BROTLI_DECODER_RESULT_SUCCESS;
	return decoder->in_stream ? status != BROTLI_DECODER_RESULT_ERROR :
				    !input.len;
}

struct decoder *decoder_new(struct rg_span coding)
{
	static const struct coding codings[] = {
		{ "gzip", decode_zlib },    { "x-gzip", decode_zlib },
		{ "deflate", decode_zlib }, { "zstd", decode_zstd },
		{ "br", decode_brotli },
	};

	for (size_t i = 0; i < ARRAY_SIZE(codings); i++) {
		if (header_token_is(coding, codings[i].name)) {
			struct decoder *decoder = rg_zalloc(sizeof(*decoder));

			decoder->coding = &codings[i];
			return decoder;
		}
	}
	return NULL;
}

bool decoder_has_large_window(const struct decoder *decoder)
{
	return decoder->coding->decode != decode_zlib;
}

size_t decoder_get_memory_size(const struct decoder *decoder)
{
	if (!decoder)
		return 0;
	return decoder->input.size + decoder->output.size +
	       (decoder->zlib.state ? ZLIB_MEMORY_SIZE : 0) +
	       ZSTD_sizeof_DCtx(decoder->zstd) + decoder->brotli_size;
}

void decoder_write(struct decoder *decoder, struct rg_span bytes)
{
	rg_buf_append(&decoder->input, bytes);
}

int decoder_read(struct decoder *decoder, struct rg_span *bytes)
{
	size_t previous_length = SIZE_MAX;

	decoder->output.len = 0;
	while (!decoder->output.len && decoder->input.len < previous_length &&
	       (decoder->input.len ||
		(decoder->output_was_full && decoder->in_stream))) {
		previous_length = decoder->input.len;
		if (!decoder->coding->decode(decoder,
					     rg_buf_reserve(&decoder->output,
							    OUTPUT_STEP)))
			return rg_set_error(-EBADMSG,
					    "the body is not valid %s",
					    decoder->coding->name);
		decoder->output_was_full = decoder->output.len == OUTPUT_STEP;
	}
	*bytes = rg_buf_to_span(&decoder->output);
	return 0;
}

int decoder_check_end(const struct decoder *decoder)
{
	if (decoder->in_stream)
		return rg_set_error(-EBADMSG,
				    "the body ends inside its %s stream",
				    decoder->coding->name);
	return 0;
}

void decoder_free(struct decoder *decoder)
{
	if (!decoder)
		return;
	if (decoder->zlib.state)
		inflateEnd(&decoder->zlib);
	ZSTD_freeDCtx(decoder->zstd);
	if (decoder->brotli)
		BrotliDecoderDestroyInstance(decoder->brotli);
	rg_buf_free(&decoder->input);
	rg_buf_free(&decoder->output);
	free(decoder);
}

// SPDX-License-Identifier: Apache-2.0
/* gzip and zlib decompression, with a limit on the output size. */
#include <sys/param.h>

#define ZLIB_CONST
#include <zlib.h>

#include "gzip.h"

#define STEP_MIN ((size_t)256)
#define STEP_MAX ((size_t)64 * 1024)
/* Added to windowBits, makes zlib accept a zlib or a gzip header. */
#define AUTODETECT_HEADER 32

size_t rg_get_decompress_step(const struct rg_buf *out, size_t max)
{
	const size_t step = MIN(MAX(out->len, STEP_MIN), STEP_MAX);

	return MIN(step - 1, max - out->len) + 1;
}

bool rg_gunzip(struct rg_buf *out, struct rg_span in, size_t max)
{
	z_stream stream = { .next_in = in.data, .avail_in = (uInt)in.len };
	int status = inflateInit2(&stream, MAX_WBITS + AUTODETECT_HEADER);

	while (status == Z_OK && out->len <= max) {
		const size_t step = rg_get_decompress_step(out, max);

		stream.next_out = rg_buf_reserve(out, step);
		stream.avail_out = (uInt)step;
		status = inflate(&stream, Z_NO_FLUSH);
		out->len += step - stream.avail_out;
		if (status == Z_STREAM_END && stream.avail_in)
			status = inflateReset(&stream);
	}
	inflateEnd(&stream);
	return status == Z_STREAM_END;
}

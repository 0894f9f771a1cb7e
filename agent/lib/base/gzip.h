/* SPDX-License-Identifier: Apache-2.0 */
/* Decompression with a limit on the output size. */
#ifndef RELGATE_BASE_GZIP_H
#define RELGATE_BASE_GZIP_H

#include "base.h"

/**
 * rg_gunzip() - decompress concatenated gzip or zlib streams
 * @out: the output is appended, even on failure
 * @in: the compressed bytes
 * @max: decompression stops once @out->len exceeds this, by at most one byte
 *
 * Return: true if all of @in was decompressed. Does not set the error message.
 */
bool rg_gunzip(struct rg_buf *out, struct rg_span in, size_t max);

/**
 * rg_get_decompress_step() - size the next read from any decompressor
 * @out: the output so far, of at most @max bytes
 * @max: the output limit
 *
 * Buffers are wiped when freed, so small output must not reserve a large one.
 *
 * Return: a size that grows with @out, and ends at most one byte past @max.
 */
size_t rg_get_decompress_step(const struct rg_buf *out, size_t max);

#endif

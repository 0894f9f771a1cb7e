/* SPDX-License-Identifier: Apache-2.0 */
/* Decodes an HTTP content coding as a stream, in steps of bounded size. */
#ifndef CALLOUT_DECODER_H
#define CALLOUT_DECODER_H

#include "lib/base/base.h"

struct decoder;

/**
 * decoder_new() - Create a decoder.
 * @coding: "gzip", "x-gzip", "deflate", "br" or "zstd", in any case.
 *
 * Return: A decoder for decoder_free(), or NULL for any other coding.
 */
struct decoder *decoder_new(struct rg_span coding);

/**
 * decoder_has_large_window() - Check whether decoding can need megabytes.
 * @decoder: The decoder.
 *
 * Return: true for Brotli and zstd.
 */
bool decoder_has_large_window(const struct decoder *decoder);

/**
 * decoder_get_memory_size() - Get a decoder's memory usage.
 * @decoder: May be NULL.
 *
 * Return: The bytes allocated.
 */
size_t decoder_get_memory_size(const struct decoder *decoder);

/**
 * decoder_write() - Queue encoded bytes.
 * @decoder: The decoder.
 * @bytes: Copied.
 */
void decoder_write(struct decoder *decoder, struct rg_span bytes);

/**
 * decoder_read() - Decode some of the queued input.
 * @decoder: The decoder.
 * @bytes: Set to the output, which is valid until the next call. Empty if more
 *   input is needed.
 *
 * Return: 0, or -EBADMSG for corrupt input.
 */
int decoder_read(struct decoder *decoder, struct rg_span *bytes);

/**
 * decoder_check_end() - Check that the input was empty or a complete stream.
 * @decoder: The decoder, whose last read returned no bytes.
 *
 * Return: 0 or -EBADMSG.
 */
int decoder_check_end(const struct decoder *decoder);

/**
 * decoder_free() - Free a decoder.
 * @decoder: May be NULL.
 */
void decoder_free(struct decoder *decoder);

#endif

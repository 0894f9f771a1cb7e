/* SPDX-License-Identifier: Apache-2.0 */
/* Splitting and normalizing line-based text. */
#ifndef RELGATE_BASE_LINES_H
#define RELGATE_BASE_LINES_H

#include "base.h"

/**
 * rg_span_split() - split a span at the first occurrence of a separator
 * @rest: the input; advanced past the separator
 * @separator: the byte to find
 * @token: receives the bytes before the separator
 *
 * Return: false, with nothing changed, if @rest has no @separator.
 */
bool rg_span_split(struct rg_span *rest, char separator, struct rg_span *token);

/**
 * rg_span_skip_prefix() - remove a prefix from a span
 * @span: advanced past @prefix if it starts with it
 * @prefix: the prefix
 *
 * Return: true if the prefix was removed.
 */
bool rg_span_skip_prefix(struct rg_span *span, const char *prefix);

/**
 * rg_buf_normalize_lines() - normalize the line endings of a text file
 * @out: the text is appended, with LF after every line, including the last
 * @text: the input; a leading UTF-8 BOM and each line's final CR are dropped
 */
void rg_buf_normalize_lines(struct rg_buf *out, struct rg_span text);

#endif

/* SPDX-License-Identifier: Apache-2.0 */
/*
 * A progress line on standard error. Nothing is written unless that is a
 * terminal with this process in its foreground process group.
 */
#ifndef RELGATE_CLI_PROGRESS_H
#define RELGATE_CLI_PROGRESS_H

#include "lib/base/base.h"

struct rg_progress {
	char *label; /* NULL if standard error is not a terminal */
	uint64_t completed; /* bytes */
	uint64_t total; /* bytes; 0 if unknown */
	int64_t drawn_ms; /* monotonic time of the last redraw */
};

/* Erases the line at the end of the scope, before any error is printed. */
#define rg_autoprogress RG_CLEANUP(rg_progress_end)

/**
 * rg_progress_start() - draw a progress line
 * @total: the number of bytes to process, or 0 if unknown
 * @format: printf format of the label, which is escaped for the terminal
 * @...: arguments for @format
 *
 * Return: the line's state, which the caller releases with rg_progress_end().
 */
struct rg_progress rg_progress_start(uint64_t total, const char *format, ...)
	RG_PRINTF(2, 3);

/**
 * rg_progress_add() - count processed bytes
 * @progress: the line; redraws are rate-limited, so frequent calls are cheap
 * @bytes: bytes processed since the previous call
 */
void rg_progress_add(struct rg_progress *progress, uint64_t bytes);

/**
 * rg_progress_end() - erase the line and free its label
 * @progress: the line
 */
void rg_progress_end(struct rg_progress *progress);

#endif

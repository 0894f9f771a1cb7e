// SPDX-License-Identifier: Apache-2.0
/* A progress line on the terminal, for long operations. */
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>
#include <time.h>
#include <unistd.h>

#include "progress.h"
#include "lib/base/text.h"

#define REDRAW_MS 100
#define MIB (1024.0 * 1024)

#define ERASE "\r\033[K"
/* Disables auto-wrap, because ERASE clears only one row. */
#define UNWRAPPED(text) "\033[?7l" text "\033[?7h"

static bool is_foreground_terminal(void)
{
	const pid_t foreground = tcgetpgrp(STDERR_FILENO);

	return isatty(STDERR_FILENO) &&
	       strcmp(getenv("TERM") ?: "dumb", "dumb") != 0 &&
	       (foreground < 0 || foreground == getpgrp());
}

static int64_t get_coarse_time_ms(void)
{
	struct timespec now;

	clock_gettime(CLOCK_MONOTONIC_COARSE, &now);
	return now.tv_sec * 1000 + now.tv_nsec / 1000000;
}

static void draw_line(struct rg_progress *progress)
{
	const double completed = (double)progress->completed;
	const double total = (double)progress->total;
	char amount[64] = "";

	progress->drawn_ms = get_coarse_time_ms();
	if (progress->total)
		snprintf(amount, sizeof(amount), ": %d%% of %.1f MiB",
			 (int)(100 * MIN(completed / total, 1)), total / MIB);
	else if (progress->completed)
		snprintf(amount, sizeof(amount), ": %.1f MiB", completed / MIB);
	/* The trailing space separates any output of a child process. */
	if (is_foreground_terminal())
		fprintf(stderr, ERASE UNWRAPPED("%s%s "), progress->label,
			amount);
}

struct rg_progress rg_progress_start(uint64_t total, const char *format, ...)
{
	struct rg_progress progress = { .total = total };
	rg_autobuf struct rg_buf label = { 0 };
	char text[256];
	va_list args;

	if (!isatty(STDERR_FILENO))
		return progress;
	va_start(args, format);
	vsnprintf(text, sizeof(text), format, args);
	va_end(args);
	rg_buf_append_escaped(&label, rg_span_from_str(text));
	progress.label = rg_strdup(rg_buf_to_str(&label));
	draw_line(&progress);
	return progress;
}

void rg_progress_add(struct rg_progress *progress, uint64_t bytes)
{
	progress->completed += bytes;
	if (progress->label &&
	    ((bytes && progress->completed == progress->total) ||
	     get_coarse_time_ms() - progress->drawn_ms >= REDRAW_MS))
		draw_line(progress);
}

void rg_progress_end(struct rg_progress *progress)
{
	if (progress->label && is_foreground_terminal())
		fputs(ERASE, stderr);
	free(progress->label);
	progress->label = NULL;
}

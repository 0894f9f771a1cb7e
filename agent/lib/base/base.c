// SPDX-License-Identifier: Apache-2.0
/* Error messages, allocation, byte spans and byte buffers. */
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "text.h"

#define ERROR_SIZE 1024
#define STORE_SIZE_MIN 256

static _Thread_local char last_error[ERROR_SIZE];

/* Formats into a copy, because @cause or an argument may be last_error. */
RG_PRINTF(1, 0)
static void set_error(const char *format, va_list args, const char *cause)
{
	char text[ERROR_SIZE];
	size_t len;

	vsnprintf(text, sizeof(text), format, args);
	len = strlen(text);
	if (cause)
		snprintf(text + len, sizeof(text) - len, ": %s", cause);
	/* Messages are sent as CBOR text, which must be valid UTF-8. */
	for (len = 0; text[len];) {
		len += rg_get_utf8_prefix_length(rg_span_from_str(text + len));
		if (text[len])
			text[len] = '?';
	}
	memcpy(last_error, text, len + 1);
}

int rg_set_error(int code, const char *format, ...)
{
	va_list args;

	va_start(args, format);
	set_error(format, args, NULL);
	va_end(args);
	return code;
}

int rg_set_system_error(const char *format, ...)
{
	const int code = errno ? errno : EIO;
	va_list args;

	va_start(args, format);
	set_error(format, args, strerror(code));
	va_end(args);
	return -code;
}

int rg_prefix_error(int code, const char *format, ...)
{
	va_list args;

	va_start(args, format);
	set_error(format, args, last_error);
	va_end(args);
	return code;
}

const char *rg_get_error(void)
{
	return last_error;
}

void rg_warn(const char *format, ...)
{
	rg_autobuf struct rg_buf line = { 0 };
	char text[2 * ERROR_SIZE];
	va_list args;

	va_start(args, format);
	vsnprintf(text, sizeof(text), format, args);
	va_end(args);
	rg_buf_append_escaped(&line, rg_span_from_str(text));
	fprintf(stderr, "%s: %s\n", program_invocation_short_name,
		rg_buf_to_str(&line));
}

void rg_die(const char *format, ...)
{
	va_list args;

	va_start(args, format);
	set_error(format, args, NULL);
	va_end(args);
	rg_warn("%s", last_error);
	exit(EXIT_FAILURE);
}

static void *check_allocation(void *memory)
{
	if (!memory) {
		fprintf(stderr, "%s: out of memory\n",
			program_invocation_short_name);
		_exit(EXIT_FAILURE);
	}
	return memory;
}

void *rg_zalloc(size_t size)
{
	return check_allocation(calloc(1, size ? size : 1));
}

void *rg_realloc_array(void *array, size_t count, size_t size)
{
	return check_allocation(reallocarray(array, count ? count : 1, size));
}

char *rg_strdup(const char *text)
{
	return check_allocation(strdup(text));
}

RG_PRINTF(1, 0) static char *format_text(const char *format, va_list args)
{
	char *text;

	return check_allocation(vasprintf(&text, format, args) < 0 ? NULL :
								     text);
}

char *rg_asprintf(const char *format, ...)
{
	va_list args;
	char *text;

	va_start(args, format);
	text = format_text(format, args);
	va_end(args);
	return text;
}

time_t rg_get_monotonic_seconds(void)
{
	struct timespec now;

	clock_gettime(CLOCK_MONOTONIC, &now);
	return now.tv_sec;
}

void rg_freep(void *pointer)
{
	free(*(void **)pointer);
}

void rg_closep(int *fd)
{
	if (*fd >= 0)
		close(*fd);
	*fd = -1;
}

char *rg_span_dup(struct rg_span span)
{
	char *text = rg_zalloc(span.len + 1);

	if (span.len)
		memcpy(text, span.data, span.len);
	return text;
}

static void wipe_and_free_store(const struct rg_buf *buf)
{
	if (buf->store)
		explicit_bzero(buf->store, buf->size);
	free(buf->store);
}

uint8_t *rg_buf_grow(struct rg_buf *buf, size_t len)
{
	const size_t consumed = (uintptr_t)buf->data - (uintptr_t)buf->store;
	uint8_t *store;
	size_t size;

	/* Compact only if buf->len <= consumed, for amortized O(1) cost. */
	if (buf->store && consumed >= buf->len && len <= buf->size - buf->len) {
		buf->data = memmove(buf->store, buf->data, buf->len);
		return buf->data + buf->len;
	}

	if (len > SIZE_MAX / 4)
		check_allocation(NULL);
	size = 2 * buf->len + len;
	if (size < STORE_SIZE_MIN)
		size = STORE_SIZE_MIN;
	/* realloc() could leave an unwiped copy of the contents. */
	store = check_allocation(malloc(size));
	if (buf->len)
		memcpy(store, buf->data, buf->len);
	wipe_and_free_store(buf);
	buf->data = store;
	buf->store = store;
	buf->size = size;
	return buf->data + buf->len;
}

void rg_buf_printf(struct rg_buf *buf, const char *format, ...)
{
	va_list args;
	char *text;

	va_start(args, format);
	text = format_text(format, args);
	va_end(args);
	rg_buf_append_str(buf, text);
	explicit_bzero(text, strlen(text));
	free(text);
}

void rg_buf_consume(struct rg_buf *buf, size_t len)
{
	if (len > buf->len)
		abort();
	if (len) {
		buf->data += len;
		buf->len -= len;
	}
}

void rg_buf_free(struct rg_buf *buf)
{
	wipe_and_free_store(buf);
	*buf = (struct rg_buf){ 0 };
}

const char *rg_buf_to_str(struct rg_buf *buf)
{
	*rg_buf_reserve(buf, 1) = '\0';
	return (const char *)buf->data;
}

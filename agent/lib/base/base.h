/* SPDX-License-Identifier: Apache-2.0 */
/*
 * Error messages, allocation, byte spans and byte buffers.
 *
 * A function that can fail returns a negative errno and sets a thread-local
 * error message, which rg_get_error() returns. Callers bound sizes before they
 * allocate, so running out of memory exits the process, which closes the gate.
 * No allocation function returns NULL.
 */
#ifndef RELGATE_BASE_H
#define RELGATE_BASE_H

#include <errno.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#define ARRAY_SIZE(a) (sizeof(a) / sizeof((a)[0]))
#define RG_PRINTF(f, a) __attribute__((format(printf, f, a)))
#define RG_CLEANUP(fn) __attribute__((cleanup(fn)))

/**
 * rg_set_error() - set this thread's error message
 * @code: a negative errno
 * @format: printf format; the result is truncated to 1023 bytes, and bytes that
 *   are not UTF-8 become '?'
 * @...: arguments for @format; may include rg_get_error()
 *
 * Return: @code.
 */
int rg_set_error(int code, const char *format, ...) RG_PRINTF(2, 3);

/**
 * rg_set_system_error() - set the error message after a failed system call
 * @format: printf format; ": " and strerror(errno) are appended
 * @...: arguments for @format
 *
 * Return: -errno, or -EIO if errno is 0.
 */
int rg_set_system_error(const char *format, ...) RG_PRINTF(1, 2);

/**
 * rg_prefix_error() - prepend "PREFIX: " to the current error message
 * @code: a negative errno
 * @format: printf format of the prefix
 * @...: arguments for @format
 *
 * Return: @code.
 */
int rg_prefix_error(int code, const char *format, ...) RG_PRINTF(2, 3);

/**
 * rg_get_error() - get this thread's error message
 *
 * Return: a UTF-8 string that the next error overwrites. It is not escaped for
 * terminals.
 */
const char *rg_get_error(void);

/**
 * rg_warn() - print "PROGRAM: MESSAGE" on standard error
 * @format: printf format; the result is escaped by rg_buf_append_escaped()
 * @...: arguments for @format
 */
void rg_warn(const char *format, ...) RG_PRINTF(1, 2);

/**
 * rg_die() - set the error message, print it and call exit(EXIT_FAILURE)
 * @format: printf format
 * @...: arguments for @format
 */
_Noreturn void rg_die(const char *format, ...) RG_PRINTF(1, 2);

/**
 * rg_zalloc() - allocate zeroed memory
 * @size: in bytes; may be 0
 *
 * Return: the memory, which the caller frees.
 */
void *rg_zalloc(size_t size);

/**
 * rg_realloc_array() - resize an array, leaving new elements uninitialized
 * @array: may be NULL
 * @count: the new number of elements; may be 0
 * @size: of one element
 *
 * Return: the array, which the caller frees.
 */
void *rg_realloc_array(void *array, size_t count, size_t size);

/**
 * rg_strdup() - duplicate a string
 * @text: the string
 *
 * Return: the copy, which the caller frees.
 */
char *rg_strdup(const char *text);

/**
 * rg_asprintf() - format a new string
 * @format: printf format
 * @...: arguments for @format
 *
 * Return: the string, which the caller frees.
 */
char *rg_asprintf(const char *format, ...) RG_PRINTF(1, 2);

/**
 * rg_get_monotonic_seconds() - read CLOCK_MONOTONIC
 *
 * Return: the time in whole seconds.
 */
time_t rg_get_monotonic_seconds(void);

/**
 * rg_freep() - free a pointer variable's memory, for rg_autofree
 * @pointer: the address of the variable
 */
void rg_freep(void *pointer);

/**
 * rg_closep() - close a descriptor, for rg_autoclose
 * @fd: ignored if negative; set to -1
 */
void rg_closep(int *fd);

#define rg_autofree RG_CLEANUP(rg_freep)
#define rg_autoclose RG_CLEANUP(rg_closep)

/* A read-only view of bytes that the span does not own. */
struct rg_span {
	const uint8_t *data;
	size_t len;
};

#define RG_SPAN(p, n) ((struct rg_span){ (const uint8_t *)(p), (n) })
#define RG_SPAN_OF(array) RG_SPAN(array, sizeof(array))
/* The printf arguments for "%.*s". */
#define RG_SPAN_ARG(s) (int)(s).len, (const char *)(s).data

/**
 * rg_span_from_str() - view a string as a span
 * @text: may be NULL
 *
 * Inline, like the functions below, so that a literal's length is a constant.
 *
 * Return: a span without the terminating NUL.
 */
static inline struct rg_span rg_span_from_str(const char *text)
{
	return RG_SPAN(text, text ? strlen(text) : 0);
}

/**
 * rg_span_equal() - compare two spans, not in constant time
 * @a: a span
 * @b: a span
 *
 * Return: true if they have the same length and bytes.
 */
static inline bool rg_span_equal(struct rg_span a, struct rg_span b)
{
	return a.len == b.len && (!b.len || !memcmp(a.data, b.data, b.len));
}

/**
 * rg_span_equal_str() - compare a span with a string
 * @span: a span
 * @text: a string
 *
 * Return: true if they are equal.
 */
static inline bool rg_span_equal_str(struct rg_span span, const char *text)
{
	return rg_span_equal(span, rg_span_from_str(text));
}

/**
 * rg_span_dup() - copy a span into a NUL-terminated string
 * @span: the bytes
 *
 * Return: the string, which the caller frees.
 */
char *rg_span_dup(struct rg_span span);

/*
 * A growable byte queue. It is empty when zeroed, and wiped when freed or
 * reallocated. Consumed bytes stay readable until the next append or reserve.
 */
struct rg_buf {
	uint8_t *data;
	size_t len;
	uint8_t *store; /* the allocation, which contains @data */
	size_t size; /* of @store */
};

#define rg_autobuf RG_CLEANUP(rg_buf_free)

/**
 * rg_buf_grow() - compact or reallocate a buffer; rg_buf_reserve()'s slow path
 * @buf: the buffer
 * @len: the number of bytes to reserve
 *
 * Return: as rg_buf_reserve().
 */
uint8_t *rg_buf_grow(struct rg_buf *buf, size_t len);

/**
 * rg_buf_printf() - append formatted text
 * @buf: the buffer
 * @format: printf format
 * @...: arguments for @format
 */
void rg_buf_printf(struct rg_buf *buf, const char *format, ...) RG_PRINTF(2, 3);

/**
 * rg_buf_consume() - remove bytes from the front of a buffer, without wiping
 *   them
 * @buf: the buffer
 * @len: at most @buf->len, or the process aborts
 */
void rg_buf_consume(struct rg_buf *buf, size_t len);

/**
 * rg_buf_free() - wipe and free a buffer's memory
 * @buf: left empty, so it can be used again
 */
void rg_buf_free(struct rg_buf *buf);

/**
 * rg_buf_to_str() - view a buffer as a string
 * @buf: gets a terminating NUL that @buf->len does not count
 *
 * Return: the contents, valid until the buffer changes.
 */
const char *rg_buf_to_str(struct rg_buf *buf);

/**
 * rg_buf_reserve() - reserve space at the end of a buffer
 * @buf: the buffer; its contents may move
 * @len: the number of bytes
 *
 * Return: the start of the space. The caller writes there and then increases
 * @buf->len.
 */
static inline uint8_t *rg_buf_reserve(struct rg_buf *buf, size_t len)
{
	if (!buf->len)
		buf->data = buf->store;
	if (!buf->store ||
	    len > (size_t)(buf->store + buf->size - buf->data) - buf->len)
		return rg_buf_grow(buf, len);
	return buf->data + buf->len;
}

/**
 * rg_buf_append() - append bytes
 * @buf: the buffer; its contents may move
 * @bytes: must not point into @buf
 */
static inline void rg_buf_append(struct rg_buf *buf, struct rg_span bytes)
{
	if (!bytes.len)
		return;
	/* NOLINTNEXTLINE(*NonNullParamChecker): an errno is never a length. */
	memcpy(rg_buf_reserve(buf, bytes.len), bytes.data, bytes.len);
	buf->len += bytes.len;
}

/**
 * rg_buf_append_str() - append a string, without its NUL
 * @buf: the buffer; its contents may move
 * @text: may be NULL
 */
static inline void rg_buf_append_str(struct rg_buf *buf, const char *text)
{
	rg_buf_append(buf, rg_span_from_str(text));
}

/**
 * rg_buf_to_span() - view a buffer as a span
 * @buf: the buffer
 *
 * Return: the contents, valid until the next append, reserve or free.
 */
static inline struct rg_span rg_buf_to_span(const struct rg_buf *buf)
{
	return RG_SPAN(buf->data, buf->len);
}

#endif

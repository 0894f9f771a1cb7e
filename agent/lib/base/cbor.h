/* SPDX-License-Identifier: Apache-2.0 */
/*
 * Deterministic CBOR (RFC 8949, section 4.2). All CBOR is encoded and decoded
 * through this header.
 */
#ifndef RELGATE_BASE_CBOR_H
#define RELGATE_BASE_CBOR_H

#include "base.h"

#define RG_CBOR_MAX_DEPTH 16

/**
 * rg_cbor_put_uint() - encode an unsigned integer
 * @out: the encoding is appended
 * @value: the integer
 */
void rg_cbor_put_uint(struct rg_buf *out, uint64_t value);

/**
 * rg_cbor_put_int() - encode a signed integer
 * @out: the encoding is appended
 * @value: the integer
 */
void rg_cbor_put_int(struct rg_buf *out, int64_t value);

/**
 * rg_cbor_put_bool() - encode a boolean
 * @out: the encoding is appended
 * @value: the boolean
 */
void rg_cbor_put_bool(struct rg_buf *out, bool value);

/**
 * rg_cbor_put_null() - encode null
 * @out: the encoding is appended
 */
void rg_cbor_put_null(struct rg_buf *out);

/**
 * rg_cbor_put_bytes() - encode a byte string
 * @out: the encoding is appended
 * @bytes: the contents
 */
void rg_cbor_put_bytes(struct rg_buf *out, struct rg_span bytes);

/**
 * rg_cbor_put_text() - encode a span as a text string
 * @out: the encoding is appended
 * @utf8: not validated; readers reject invalid UTF-8 and NUL
 */
void rg_cbor_put_text(struct rg_buf *out, struct rg_span utf8);

/**
 * rg_cbor_put_str() - encode a C string as a text string
 * @out: the encoding is appended
 * @utf8: not validated; NULL is encoded as the empty string
 */
void rg_cbor_put_str(struct rg_buf *out, const char *utf8);

/**
 * rg_cbor_put_array() - encode the head of an array
 * @out: the encoding is appended
 * @count: the number of items, which the caller encodes next
 */
void rg_cbor_put_array(struct rg_buf *out, size_t count);

/**
 * rg_cbor_put_map() - encode the head of a map
 * @out: the encoding is appended
 * @pairs: the number of pairs, which the caller encodes next, sorted by encoded
 *   key
 */
void rg_cbor_put_map(struct rg_buf *out, size_t pairs);

/* CBOR's major types, by their numbers. */
enum rg_cbor_type {
	RG_CBOR_UINT,
	RG_CBOR_NEGATIVE,
	RG_CBOR_BYTES,
	RG_CBOR_TEXT,
	RG_CBOR_ARRAY,
	RG_CBOR_MAP,
	RG_CBOR_TAG,
	RG_CBOR_SIMPLE,
	RG_CBOR_END_OF_INPUT, /* the end of the input */
};

/*
 * A decoding cursor. It allocates nothing and accepts only definite lengths and
 * shortest forms. Returned spans point into the input.
 *
 * The first error is sticky: it sets the error message, and later reads return
 * zero or an empty span. A decoder therefore reads every field and checks
 * rg_cbor_get_end() once.
 */
struct rg_cbor_reader {
	struct rg_span rest; /* the unread input */
	int error; /* the first error, as a negative errno */
};

#define RG_CBOR_READER(span) ((struct rg_cbor_reader){ .rest = (span) })

/**
 * rg_cbor_peek() - get the next item's type without consuming it
 * @in: the reader
 *
 * Return: the type; RG_CBOR_END_OF_INPUT at the end or after an error.
 */
enum rg_cbor_type rg_cbor_peek(const struct rg_cbor_reader *in);

/**
 * rg_cbor_get_uint() - decode an unsigned integer
 * @in: the reader
 * @max: a larger value is an error
 *
 * Return: the value.
 */
uint64_t rg_cbor_get_uint(struct rg_cbor_reader *in, uint64_t max);

/**
 * rg_cbor_get_int() - decode an integer that fits in int64_t
 * @in: the reader
 *
 * Return: the value.
 */
int64_t rg_cbor_get_int(struct rg_cbor_reader *in);

/**
 * rg_cbor_get_bool() - decode a boolean
 * @in: the reader
 *
 * Return: the value.
 */
bool rg_cbor_get_bool(struct rg_cbor_reader *in);

/**
 * rg_cbor_get_null() - consume the next item if it is null
 * @in: the reader
 *
 * Return: true if it was null. Another item is not an error.
 */
bool rg_cbor_get_null(struct rg_cbor_reader *in);

/**
 * rg_cbor_get_bytes() - decode a byte string
 * @in: the reader
 *
 * Return: the contents.
 */
struct rg_span rg_cbor_get_bytes(struct rg_cbor_reader *in);

/**
 * rg_cbor_get_fixed() - decode and copy a byte string of a fixed length
 * @in: the reader
 * @out: output; zeroed on error
 * @len: any other length is an error
 */
void rg_cbor_get_fixed(struct rg_cbor_reader *in, void *out, size_t len);

/**
 * rg_cbor_get_text() - decode a text string
 * @in: the reader
 *
 * Return: the contents, which are valid UTF-8 with no NUL.
 */
struct rg_span rg_cbor_get_text(struct rg_cbor_reader *in);

/**
 * rg_cbor_get_array() - decode the head of an array
 * @in: the reader
 * @max: more items are an error
 *
 * Return: the item count, which never exceeds the number of unread bytes.
 */
size_t rg_cbor_get_array(struct rg_cbor_reader *in, size_t max);

/**
 * rg_cbor_get_tuple() - decode the head of an array of a fixed length
 * @in: the reader
 * @count: any other item count is an error
 */
void rg_cbor_get_tuple(struct rg_cbor_reader *in, size_t count);

/**
 * rg_cbor_get_versioned() - decode a tuple's head and its version, the first
 *   item
 * @in: the reader
 * @expected_version: any other is the error -EPROTONOSUPPORT, whatever the item
 *   count
 * @count: the item count, including the version
 */
void rg_cbor_get_versioned(struct rg_cbor_reader *in, uint64_t expected_version,
			   size_t count);

/**
 * rg_cbor_get_map() - decode the head of a map; the caller checks key order
 * @in: the reader
 * @max: more pairs are an error
 *
 * Return: the pair count, which never exceeds the number of unread bytes.
 */
size_t rg_cbor_get_map(struct rg_cbor_reader *in, size_t max);

/**
 * rg_cbor_get_tag() - decode a tag, but not the tagged item
 * @in: the reader
 *
 * Return: the tag number.
 */
uint64_t rg_cbor_get_tag(struct rg_cbor_reader *in);

/**
 * rg_cbor_get_item() - validate and consume one complete item of any type
 * @in: the reader
 *
 * Map keys must be sorted and unique, and nesting within RG_CBOR_MAX_DEPTH.
 *
 * Return: the item's encoding.
 */
struct rg_span rg_cbor_get_item(struct rg_cbor_reader *in);

/**
 * rg_cbor_set_error() - fail a reader with -EBADMSG, unless it has already
 *   failed
 * @in: the reader
 * @format: printf format of the error message
 * @...: arguments for @format
 */
void rg_cbor_set_error(struct rg_cbor_reader *in, const char *format, ...)
	RG_PRINTF(2, 3);

/**
 * rg_cbor_get_end() - finish decoding
 * @in: the reader
 *
 * Return: 0; the first error, -EBADMSG or -EPROTONOSUPPORT; or -EBADMSG if
 * input remains.
 */
int rg_cbor_get_end(struct rg_cbor_reader *in);

#endif

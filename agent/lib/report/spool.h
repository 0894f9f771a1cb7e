/* SPDX-License-Identifier: Apache-2.0 */
/*
 * A report's long strings. Their bytes are kept in a spool, and the JSON tree
 * holds only a reference to each, so memory does not grow with a body's size.
 */
#ifndef RELGATE_REPORT_SPOOL_H
#define RELGATE_REPORT_SPOOL_H

#include <jansson.h>

#include "lib/base/base.h"

#define SPOOL_PIECE_SIZE ((size_t)64 * 1024)

struct spool;

struct spool_extent {
	uint64_t offset;
	uint64_t len;
};

/* A concatenation of extents of the spool. Zero-initialize it. */
struct spool_string {
	struct spool_extent *extents;
	size_t count;
	uint64_t len;
	bool base64; /* reads return the base64 of the bytes */
};

/**
 * spool_new() - create an empty spool
 *
 * Return: the spool, for spool_free().
 */
struct spool *spool_new(void);

/**
 * spool_free() - free a spool, its registered strings and its temporary file
 * @spool: the spool
 */
void spool_free(struct spool *spool);

/**
 * spool_get_size() - count the bytes in a spool
 * @spool: the spool
 *
 * Return: the size, which is the offset of the next appended byte.
 */
uint64_t spool_get_size(const struct spool *spool);

/**
 * spool_append() - store bytes at the end of a spool
 * @spool: the spool
 * @string: extended by the stored bytes on success
 * @bytes: the bytes
 *
 * Return: 0, or a negative errno if the temporary file cannot be written.
 */
int spool_append(struct spool *spool, struct spool_string *string,
		 struct rg_span bytes);

/**
 * spool_string_extend() - extend a string by bytes that are already spooled
 * @string: the string
 * @offset: of the bytes in the spool
 * @len: their length
 */
void spool_string_extend(struct spool_string *string, uint64_t offset,
			 uint64_t len);

/**
 * spool_register_string() - transfer a string to the spool
 * @spool: the spool
 * @string: left empty
 *
 * Return: a new JSON string that serves as a reference to the bytes.
 */
json_t *spool_register_string(struct spool *spool, struct spool_string *string);

/**
 * spool_set_base64() - make reads of a string return its base64 encoding
 * @spool: the spool
 * @reference: from spool_register_string()
 */
void spool_set_base64(struct spool *spool, const json_t *reference);

/* Equal strings are split into equal pieces, whether spooled or inline. */
struct spool_reader {
	const struct spool *spool;
	const struct spool_string *string; /* NULL for an inline string */
	struct rg_span rest; /* the unread part of an inline string */
	size_t extent; /* index of the current extent */
	uint64_t extent_offset; /* bytes read from that extent */
	struct rg_buf raw; /* input to the base64 encoder */
	struct rg_buf text; /* output that was not returned yet */
	int error; /* the negative errno of a failed read */
};

/**
 * spool_open() - start reading a string
 * @spool: the spool
 * @value: a reference or an inline JSON string; anything else reads as empty
 *
 * Return: a reader, for spool_close().
 */
struct spool_reader spool_open(const struct spool *spool, const json_t *value);

/**
 * spool_read() - read the next piece of a string
 * @reader: the reader
 * @piece: receives at most SPOOL_PIECE_SIZE bytes, ending at a UTF-8 character
 *   boundary and valid until the next call
 *
 * Return: false at the end, or with @reader->error set.
 */
bool spool_read(struct spool_reader *reader, struct rg_span *piece);

/**
 * spool_close() - free a reader's buffers
 * @reader: the reader
 */
void spool_close(struct spool_reader *reader);
#define spool_autoclose RG_CLEANUP(spool_close)

#endif

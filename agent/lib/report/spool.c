// SPDX-License-Identifier: Apache-2.0
/*
 * An append-only byte store. The first MEMORY_MAX bytes are in memory. The rest
 * is in an unlinked file, encrypted under a key that exists only in this
 * process, so that user data never reaches a disk as plaintext.
 */
#include <endian.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>
#include <unistd.h>

#include <openssl/evp.h>

#include "lib/base/lines.h"
#include "lib/base/text.h"
#include "lib/crypto/crypto.h"
#include "lib/fs/file.h"

#include "fields.h"

#define MEMORY_MAX ((size_t)4 * 1024 * 1024)
#define AES_BLOCK_LENGTH 16
#define PREFIX_SIZE 16
/* A multiple of three, so that the pieces' base64 can be concatenated. */
#define RAW_PIECE_SIZE (SPOOL_PIECE_SIZE / 4 * 3)

struct spool {
	struct rg_buf memory;
	int fd;
	uint64_t size;
	uint8_t key[32];
	/* Starts each reference. It is random, so a file cannot forge one. */
	char prefix[2 * PREFIX_SIZE + 1];
	struct spool_string *strings;
	size_t string_count;
};

struct spool *spool_new(void)
{
	struct spool *spool = rg_zalloc(sizeof(*spool));
	uint8_t prefix[PREFIX_SIZE];

	spool->fd = -1;
	rg_get_random_bytes(spool->key, sizeof(spool->key));
	rg_get_random_bytes(prefix, sizeof(prefix));
	rg_format_hex(spool->prefix, RG_SPAN_OF(prefix));
	return spool;
}

void spool_free(struct spool *spool)
{
	for (size_t i = 0; i < spool->string_count; i++)
		free(spool->strings[i].extents);
	free(spool->strings);
	rg_buf_free(&spool->memory);
	rg_closep(&spool->fd);
	explicit_bzero(spool->key, sizeof(spool->key));
	free(spool);
}

uint64_t spool_get_size(const struct spool *spool)
{
	return spool->size;
}

/* Counter mode works from any offset, and is its own inverse. */
static void apply_cipher(const struct spool *spool, uint64_t offset,
			 uint8_t *out, struct rg_span in)
{
	const uint64_t counter[2] = { 0, htobe64(offset / AES_BLOCK_LENGTH) };
	EVP_CIPHER_CTX *cipher = EVP_CIPHER_CTX_new();
	uint8_t skipped[AES_BLOCK_LENGTH] = {};
	int len;

	if (!cipher ||
	    !EVP_EncryptInit_ex2(cipher, EVP_aes_256_ctr(), spool->key,
				 (const uint8_t *)counter, NULL) ||
	    !EVP_EncryptUpdate(cipher, skipped, &len, skipped,
			       (int)(offset % AES_BLOCK_LENGTH)) ||
	    !EVP_EncryptUpdate(cipher, out, &len, in.data, (int)in.len))
		rg_die("cannot encrypt a temporary file");
	EVP_CIPHER_CTX_free(cipher);
}

static int set_store_error(void)
{
	return rg_set_system_error(
		"cannot store a large report in %s (set TMPDIR to use another directory)",
		rg_get_temp_directory());
}

static int write_file(struct spool *spool, struct rg_span bytes)
{
	rg_autobuf struct rg_buf ciphertext = {};

	if (spool->fd < 0)
		spool->fd = rg_create_temp_file();
	if (spool->fd < 0) {
		errno = -spool->fd;
		return set_store_error();
	}
	apply_cipher(spool, spool->size, rg_buf_reserve(&ciphertext, bytes.len),
		     bytes);
	if (rg_write_all(spool->fd, RG_SPAN(ciphertext.data, bytes.len)))
		return set_store_error();
	spool->size += bytes.len;
	return 0;
}

int spool_append(struct spool *spool, struct spool_string *string,
		 struct rg_span bytes)
{
	const size_t memory_len =
		MIN(bytes.len, MEMORY_MAX - spool->memory.len);
	const uint64_t start = spool->size;
	int err = 0;

	rg_buf_append(&spool->memory, RG_SPAN(bytes.data, memory_len));
	spool->size += memory_len;
	if (memory_len < bytes.len)
		err = write_file(spool, RG_SPAN(bytes.data + memory_len,
						bytes.len - memory_len));
	if (!err)
		spool_string_extend(string, start, bytes.len);
	return err;
}

void spool_string_extend(struct spool_string *string, uint64_t offset,
			 uint64_t len)
{
	struct spool_extent *last =
		string->count ? &string->extents[string->count - 1] : NULL;

	string->len += len;
	if (last && last->offset + last->len == offset) {
		last->len += len;
		return;
	}
	string->extents = report_grow_array(string->extents, string->count,
					    sizeof(*last));
	string->extents[string->count++] = (struct spool_extent){ offset, len };
}

json_t *spool_register_string(struct spool *spool, struct spool_string *string)
{
	spool->strings = report_grow_array(spool->strings, spool->string_count,
					   sizeof(*string));
	spool->strings[spool->string_count] = *string;
	*string = (struct spool_string){};
	return json_sprintf("%s%zu", spool->prefix, spool->string_count++);
}

static struct spool_string *find_string(const struct spool *spool,
					const json_t *value)
{
	struct rg_span text = report_to_span(value);
	uint64_t index;

	if (!spool->string_count ||
	    !rg_span_skip_prefix(&text, spool->prefix) ||
	    rg_parse_uint(text, spool->string_count - 1, &index))
		return NULL;
	return &spool->strings[index];
}

void spool_set_base64(struct spool *spool, const json_t *reference)
{
	find_string(spool, reference)->base64 = true;
}

struct spool_reader spool_open(const struct spool *spool, const json_t *value)
{
	return (struct spool_reader){
		.spool = spool,
		.string = find_string(spool, value),
		.rest = report_to_span(value),
	};
}

/* Appends at least one, and at most @max, of the bytes at @offset. */
static ssize_t read_bytes(const struct spool *spool, uint64_t offset,
			  size_t max, struct rg_buf *out)
{
	uint8_t *destination = rg_buf_reserve(out, max);
	ssize_t len;

	if (offset < spool->memory.len) {
		len = MIN(max, spool->memory.len - offset);
		memcpy(destination, spool->memory.data + offset, len);
	} else {
		errno = 0;
		len = pread(spool->fd, destination, max,
			    offset - spool->memory.len);
		if (len <= 0)
			return rg_set_system_error(
				"cannot read a temporary file");
		apply_cipher(spool, offset, destination,
			     RG_SPAN(destination, len));
	}
	out->len += len;
	return len;
}

/* Appends RAW_PIECE_SIZE bytes, unless the string ends first. */
static void read_raw_piece(struct spool_reader *reader, struct rg_buf *out)
{
	size_t remaining = RAW_PIECE_SIZE;

	while (remaining && reader->extent < reader->string->count) {
		const struct spool_extent *extent =
			&reader->string->extents[reader->extent];
		const size_t max =
			MIN(remaining, extent->len - reader->extent_offset);
		const ssize_t len =
			max ? read_bytes(reader->spool,
					 extent->offset + reader->extent_offset,
					 max, out) :
			      0;

		if (len < 0) {
			reader->error = (int)len;
			return;
		}
		remaining -= len;
		reader->extent_offset += len;
		if (reader->extent_offset == extent->len) {
			reader->extent++;
			reader->extent_offset = 0;
		}
	}
}

bool spool_read(struct spool_reader *reader, struct rg_span *piece)
{
	const struct spool_string *string = reader->string;

	if (!string) {
		*piece = report_truncate_utf8(reader->rest, SPOOL_PIECE_SIZE);
		reader->rest.data += piece->len;
		reader->rest.len -= piece->len;
		return piece->len;
	}
	while (!reader->error && reader->text.len <= SPOOL_PIECE_SIZE &&
	       reader->extent < string->count) {
		reader->raw.len = 0;
		read_raw_piece(reader,
			       string->base64 ? &reader->raw : &reader->text);
		rg_buf_append_base64(&reader->text,
				     rg_buf_to_span(&reader->raw));
	}
	*piece = report_truncate_utf8(rg_buf_to_span(&reader->text),
				      SPOOL_PIECE_SIZE);
	rg_buf_consume(&reader->text, piece->len);
	return piece->len && !reader->error;
}

void spool_close(struct spool_reader *reader)
{
	rg_buf_free(&reader->raw);
	rg_buf_free(&reader->text);
}

/* SPDX-License-Identifier: Apache-2.0 */
/* The subcommands of relgate-log, and the helpers that they share. */
#ifndef LOG_LOG_H
#define LOG_LOG_H

#include "lib/attest/verifier.h"
#include "lib/cli/cli.h"
#include "lib/tlog/tiles.h"

#define DAY_SECONDS ((uint64_t)24 * 60 * 60)
#define DAYS_MAX 36500

extern const struct rg_command init_command, publish_command, renew_command,
	list_command, prove_command, verify_command, monitor_command,
	witness_command;

/* reader.c: a log at its current checkpoint. */
struct reader {
	struct rg_trust *trust; /* if NULL, no signature is verified */
	struct rg_verifier *verifier; /* for @trust */
	struct rg_tiles tiles;
	struct rg_buf checkpoint_bytes;
	struct rg_checkpoint checkpoint;
};

#define auto_reader RG_CLEANUP(reader_close)

/**
 * reader_open() - load the trust file and read a log's checkpoint, unverified
 * @reader: the object to initialize; close it on failure too
 * @log: a directory or a URL; borrowed
 * @trust_path: the trust file, or NULL
 *
 * Return: 0, or an error of rg_trust_load() or rg_tiles_read_checkpoint().
 */
int reader_open(struct reader *reader, const char *log, const char *trust_path);

/**
 * reader_check() - verify the checkpoint, and the log's edge tiles against it
 * @reader: an open reader; without a trust file, only the tiles are checked
 *
 * Return: 0, or an error of rg_checkpoint_verify_at() or rg_tiles_check_edge().
 */
int reader_check(struct reader *reader);

/**
 * reader_find() - look up the latest entry of a kind and digest, and prove it
 * @reader: an open reader
 * @entry: supplies the kind and digest; receives the entry, which points into
 *   @proof
 * @proof: a zeroed proof, which receives the inclusion proof; the caller frees
 *   it
 *
 * Return: 0, -ENODATA if the log has no such entry, or another negative errno.
 */
int reader_find(struct reader *reader, struct rg_tlog_entry *entry,
		struct rg_proof *proof);

/**
 * reader_close() - free a reader's members
 * @reader: an open or zeroed reader
 */
void reader_close(struct reader *reader);

/**
 * report_failure() - print rg_get_error() and choose the exit status
 * @err: a negative errno
 *
 * Return: RG_EXIT_USAGE if @err indicates bad input, otherwise RG_EXIT_FAILURE.
 */
int report_failure(int err);

/**
 * describe_entry() - convert an entry to JSON
 * @index: the entry's position in the log
 * @entry: the entry
 * @state: such as "valid"; omitted if NULL
 *
 * Return: a new reference.
 */
json_t *describe_entry(uint64_t index, const struct rg_tlog_entry *entry,
		       const char *state);

/**
 * print_entry() - print an entry as one line on standard output
 * @index: the entry's position in the log
 * @entry: the entry
 * @state: such as "valid"; omitted if NULL
 * @json: print describe_entry() instead of text
 */
void print_entry(uint64_t index, const struct rg_tlog_entry *entry,
		 const char *state, bool json);

#endif

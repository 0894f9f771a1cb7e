// SPDX-License-Identifier: Apache-2.0
/* relgate-log publish and renew: append entries to a log. */
#include <getopt.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>
#include <time.h>

#include <openssl/err.h>
#include <openssl/pem.h>

#include "lib/attest/identity.h"
#include "lib/base/lines.h"
#include "lib/base/text.h"
#include "lib/base/url.h"
#include "lib/fs/file.h"
#include "tools/lib/publish.h"

#include "firmware.h"
#include "log.h"

#define DEFAULT_DAYS 30
#define INPUT_MAX ((size_t)1 << 30)
#define CERTIFICATE_FILE_MAX ((size_t)4 * RG_TLOG_ENTRY_MAX)

struct batch {
	const char *directory;
	const char *key_path;
	const char *location;
	uint64_t expires; /* 0: the default for each kind */
	bool json;
	/* Parses one command-line item into @entry. */
	int (*read_item)(struct batch *batch, struct rg_span item,
			 struct rg_tlog_entry *entry);
	struct reader reader; /* for entries that are already in the log */
	bool reader_is_open;
	struct rg_buf entries; /* an array of struct rg_tlog_entry */
	/* An array of struct rg_buf, which @entries point into. */
	struct rg_buf buffers;
};

static void batch_free(struct batch *batch)
{
	struct rg_buf *buffers = (struct rg_buf *)batch->buffers.data;

	for (size_t i = 0; i < batch->buffers.len / sizeof(*buffers); i++)
		rg_buf_free(&buffers[i]);
	rg_buf_free(&batch->buffers);
	rg_buf_free(&batch->entries);
	reader_close(&batch->reader);
}

/* Moves @bytes into @batch, which frees it. */
static void adopt_buffer(struct batch *batch, struct rg_buf *bytes)
{
	rg_buf_append(&batch->buffers, RG_SPAN(bytes, sizeof(*bytes)));
	*bytes = (struct rg_buf){ 0 };
}

/* Decodes a PEM file. Any other file is assumed to be DER. */
static int read_certificate(const char *path, struct rg_buf *der)
{
	int err = rg_file_read(path, CERTIFICATE_FILE_MAX, der);
	BIO *in = err ? NULL :
			BIO_new_mem_buf(rg_buf_to_str(der), (int)der->len);
	uint8_t *bytes = NULL;
	long len;

	if (in && PEM_bytes_read_bio(&bytes, &len, NULL, PEM_STRING_X509, in,
				     NULL, NULL)) {
		rg_buf_consume(der, der->len);
		rg_buf_append(der, RG_SPAN(bytes, len));
	}
	OPENSSL_free(bytes);
	BIO_free(in);
	ERR_clear_error();
	return err;
}

/*
 * Sets the location and expiry of @entry, and an identity's digest. By default,
 * a renewal lasts at least as long as the entry that it replaces. An identity's
 * entry lasts no longer than its certificate.
 */
static int complete_entry(const struct batch *batch,
			  struct rg_tlog_entry *entry)
{
	const uint64_t now = time(NULL);
	struct rg_identity identity;
	int err;

	if (batch->location)
		entry->location = rg_span_from_str(batch->location);
	entry->expires =
		batch->expires ?:
			MAX(entry->expires, now + DEFAULT_DAYS * DAY_SECONDS);
	if (entry->kind != RG_TLOG_ENTRY_IDENTITY)
		return 0;
	err = rg_identity_read(entry->certificate, &identity);
	if (err)
		return err;
	if (identity.expires <= now)
		return rg_set_error(
			-EINVAL,
			"the certificate expired at %s; enrol the node again",
			RG_TIME_TEXT(identity.expires));
	memcpy(entry->digest, identity.digest, sizeof(entry->digest));
	if (!batch->expires || identity.expires < entry->expires)
		entry->expires = identity.expires;
	return 0;
}

static int read_identity(struct batch *batch, struct rg_span file,
			 struct rg_tlog_entry *entry)
{
	rg_autofree char *path = rg_span_dup(file);
	struct rg_buf der = { 0 };
	int err = read_certificate(path, &der);

	entry->kind = RG_TLOG_ENTRY_IDENTITY;
	entry->certificate = rg_buf_to_span(&der);
	adopt_buffer(batch, &der);
	if (err)
		return err;
	err = complete_entry(batch, entry);
	return err ? rg_prefix_error(err, "%s", path) : 0;
}

static int read_firmware(struct batch *batch, struct rg_span file,
			 struct rg_tlog_entry *entry)
{
	rg_autofree char *path = rg_span_dup(file);
	struct rg_buf events = { 0 };
	const int err = read_firmware_events(path, &events, entry->digest);

	entry->kind = RG_TLOG_ENTRY_FIRMWARE;
	entry->events = rg_buf_to_span(&events);
	adopt_buffer(batch, &events);
	if (err == -ENOENT)
		return rg_prefix_error(
			err,
			"firmware: takes a boot log, a bundle or 64 hex digits");
	return err ?: complete_entry(batch, entry);
}

/*
 * Data copied from the log gets signed again, so the checkpoint's signature is
 * verified first.
 */
static int open_own_log(struct batch *batch)
{
	rg_autokey struct rg_note_key key = { 0 };
	int err;

	if (batch->reader_is_open)
		return 0;
	err = rg_log_rebuild_index(batch->directory, batch->key_path);
	err = err ?: reader_open(&batch->reader, batch->directory, NULL);
	err = err ?: rg_note_key_load(&key, batch->key_path, RG_NOTE_ED25519);
	err = err ?: rg_checkpoint_verify_log(&batch->reader.checkpoint, &key);
	batch->reader_is_open = !err;
	return err;
}

/* Replaces @entry by the latest logged entry of its kind and digest. */
static int find_logged_entry(struct batch *batch, struct rg_tlog_entry *entry)
{
	struct rg_proof proof = { 0 };
	const int err = open_own_log(batch) ?:
				reader_find(&batch->reader, entry, &proof);

	adopt_buffer(batch, &proof.extra);
	return err;
}

/* Nodes prove the latest entry, so it must retain an earlier one's events. */
static int inherit_events(struct batch *batch, struct rg_tlog_entry *entry)
{
	const struct rg_tlog_entry *pending = (const void *)batch->entries.data;
	struct rg_tlog_entry logged = *entry;
	int err;

	for (size_t i = batch->entries.len / sizeof(*pending); i--;) {
		if (pending[i].kind == entry->kind &&
		    !memcmp(pending[i].digest, entry->digest, RG_DIGEST_SIZE)) {
			entry->events = pending[i].events;
			return 0;
		}
	}
	err = find_logged_entry(batch, &logged);
	if (!err)
		entry->events = logged.events;
	return err == -ENODATA ? 0 : err;
}

static int read_new_item(struct batch *batch, struct rg_span item,
			 struct rg_tlog_entry *entry)
{
	int err;

	if (rg_span_skip_prefix(&item, "identity:"))
		return read_identity(batch, item, entry);
	err = rg_tlog_entry_parse_name(entry, item);
	if (err && rg_span_skip_prefix(&item, "firmware:"))
		return read_firmware(batch, item, entry);
	if (!err && entry->kind == RG_TLOG_ENTRY_FIRMWARE)
		err = inherit_events(batch, entry);
	return err ?: complete_entry(batch, entry);
}

static int read_logged_item(struct batch *batch, struct rg_span item,
			    struct rg_tlog_entry *entry)
{
	int err = rg_tlog_entry_parse_name(entry, item);

	err = err ?: find_logged_entry(batch, entry);
	return err ?: complete_entry(batch, entry);
}

static int add_item(struct batch *batch, struct rg_span item)
{
	struct rg_tlog_entry entry = { 0 };
	int err = batch->read_item(batch, item, &entry);

	rg_buf_append(&batch->entries, RG_SPAN(&entry, sizeof(entry)));
	return err;
}

static int add_standard_input(struct batch *batch)
{
	rg_autobuf struct rg_buf normalized = { 0 };
	rg_autobuf struct rg_buf input = { 0 };
	int err = rg_file_read("/dev/stdin", INPUT_MAX, &input);
	struct rg_span text, line;

	rg_buf_normalize_lines(&normalized, rg_buf_to_span(&input));
	text = rg_buf_to_span(&normalized);
	for (size_t number = 1; !err && rg_span_split(&text, '\n', &line);
	     number++) {
		err = line.len ? add_item(batch, line) : 0;
		if (err)
			rg_prefix_error(err, "line %zu", number);
	}
	return err;
}

static int add_items(struct batch *batch, char *const *items)
{
	int err = 0;

	for (; !err && *items; items++)
		err = strcmp(*items, "-") ?
			      add_item(batch, rg_span_from_str(*items)) :
			      add_standard_input(batch);
	return err;
}

/* Warns once for each kind, since a batch can have a million entries. */
static void warn_unpublished(const struct rg_tlog_entry *entries, size_t count,
			     enum rg_tlog_entry_kind kind, const char *fix)
{
	const struct rg_tlog_entry *first = NULL;
	rg_autobuf struct rg_buf count_suffix = { 0 };
	size_t unpublished_count = 0;

	for (size_t i = 0; i < count; i++)
		if (entries[i].kind == kind &&
		    rg_tlog_entry_is_unpublished(&entries[i]) &&
		    !unpublished_count++)
			first = &entries[i];
	if (!first)
		return;
	if (unpublished_count > 1)
		rg_buf_printf(&count_suffix, " (and %zu more)",
			      unpublished_count - 1);
	rg_warn("%s:%s%s is unpublished, so devices refuse it unless their trust file accepts \"unpublished\"; %s",
		rg_tlog_entry_get_kind_name(kind), RG_HEX(first->digest),
		rg_buf_to_str(&count_suffix), fix);
}

static int publish_batch(const struct batch *batch)
{
	const struct rg_tlog_entry *entries = (const void *)batch->entries.data;
	const size_t count = batch->entries.len / sizeof(*entries);
	struct rg_revision revision;
	int err = rg_log_publish(batch->directory, batch->key_path, entries,
				 count, &revision);

	if (err)
		return report_failure(err);
	for (size_t i = 0; i < count; i++)
		print_entry(revision.size - count + i, &entries[i], NULL,
			    batch->json);
	warn_unpublished(
		entries, count, RG_TLOG_ENTRY_FIRMWARE,
		"publish firmware:FILE, with a boot log or a node's bundle");
	warn_unpublished(entries, count, RG_TLOG_ENTRY_SOFTWARE,
			 "publish it with --location URL");
	return RG_EXIT_SUCCESS;
}

static int read_option(struct batch *batch, int option)
{
	RG_CLEANUP(rg_url_free) struct rg_url url = { 0 };
	const uint64_t now = time(NULL);
	uint64_t days = 0;
	int err = 0;

	if (option == 'k') {
		batch->key_path = optarg;
	} else if (option == 'j') {
		batch->json = true;
	} else if (option == 'l') {
		batch->location = optarg;
		err = rg_url_parse(&url, rg_span_from_str(optarg));
	} else if (option == 'd') {
		err = rg_parse_uint(rg_span_from_str(optarg), DAYS_MAX, &days);
		batch->expires = now + days * DAY_SECONDS;
	} else {
		err = rg_time_parse(optarg, &batch->expires);
	}
	if (!err && strchr("de", option) && batch->expires <= now)
		return rg_set_error(-EINVAL,
				    "the expiry must lie in the future");
	return err;
}

/* Returns an exit status, and leaves optind at the items. */
static int read_options(struct batch *batch, int argc, char **argv)
{
	static const struct option options[] = {
		{ "key", required_argument, NULL, 'k' },
		{ "days", required_argument, NULL, 'd' },
		{ "expires", required_argument, NULL, 'e' },
		{ "location", required_argument, NULL, 'l' },
		{ "json", no_argument, NULL, 'j' },
		{ 0 },
	};
	int option, option_index = 0;

	while ((option = getopt_long(argc, argv, "", options, &option_index)) !=
	       -1) {
		if (option == '?')
			return rg_cli_print_usage(NULL);
		if (read_option(batch, option))
			return rg_cli_print_usage("--%s: %s",
						  options[option_index].name,
						  rg_get_error());
	}
	if (!batch->key_path || optind == argc)
		return rg_cli_print_usage("give --key and the log's directory");
	batch->directory = argv[optind++];
	return RG_EXIT_SUCCESS;
}

static int run_publish(int argc, char **argv)
{
	RG_CLEANUP(batch_free)
	struct batch batch = { .read_item = read_new_item };
	int ret = read_options(&batch, argc, argv);

	if (ret)
		return ret;
	if (add_items(&batch, argv + optind))
		return rg_cli_print_error(RG_EXIT_USAGE);
	if (!batch.entries.len)
		return rg_cli_print_usage(
			"nothing to publish: give at least one ITEM");
	return publish_batch(&batch);
}

static int run_renew(int argc, char **argv)
{
	RG_CLEANUP(batch_free)
	struct batch batch = { .read_item = read_logged_item };
	int ret = read_options(&batch, argc, argv);

	if (ret)
		return ret;
	if (optind == argc && (batch.expires || batch.location))
		return rg_cli_print_usage("name the entries to renew");
	ret = open_own_log(&batch) ?: add_items(&batch, argv + optind);
	return ret ? report_failure(ret) : publish_batch(&batch);
}

#define OPTIONS_HELP                                                          \
	"  --key FILE      the log's signing key\n"                           \
	"  --days N        how long the entries last; by default 30 days,\n"  \
	"                  or for an identity as long as its certificate\n"   \
	"  --expires TIME  the same, as 2030-01-31 or 2030-01-31T12:00:00Z\n" \
	"  --location URL  where anyone can download the disk or boot log\n"  \
	"  --json          print a line of JSON for each entry\n"

const struct rg_command publish_command = {
	"publish",
	run_publish,
	"--key FILE [OPTION...] DIRECTORY ITEM...",
	"Add releases and identities to a log: all of them, or none.",
	"An ITEM is software:HEX, identity:CERTIFICATE-FILE or firmware:FILE, where FILE\n"
	"is a boot log or a node's bundle, whose firmware events go into the entry.\n"
	"firmware:HEX keeps the events of that release's previous entry.\n"
	"\"-\" reads an item from each line of standard input.\n\n"
	"Devices refuse software with no location and firmware with no events, unless\n"
	"their trust file accepts \"unpublished\".\n\n" OPTIONS_HELP,
};

const struct rg_command renew_command = {
	"renew",
	run_renew,
	"--key FILE [OPTION...] DIRECTORY [KIND:HEX...]",
	"Publish entries again with a new expiry, and get fresh cosignatures.",
	"Without --days or --expires, no entry ends sooner than it did. It also\n"
	"finishes a publication that was interrupted, and repairs the index.\n"
	"\"-\" reads an entry's name from each line of standard input.\n\n" OPTIONS_HELP,
};

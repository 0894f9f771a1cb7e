// SPDX-License-Identifier: Apache-2.0
/*
 * Publishes to a transparency log.
 *
 * Entries are written to a journal first, and whichever publisher next holds
 * the lock publishes the journal's entries before its own. A position therefore
 * never gets two different entries, and no crash makes the log sign two
 * histories.
 */
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "lib/attest/log_entry.h"
#include "lib/base/cbor.h"
#include "lib/base/text.h"
#include "lib/fs/file.h"
#include "lib/tlog/index.h"

#include "logfile.h"
#include "publish.h"
#include "tiles_location.h"

#define JOURNAL_NAME ".journal"
#define JOURNAL_VERSION 1
#define JOURNAL_MAX ((size_t)1 << 30)

struct publisher {
	int lock;
	struct rg_note_key key;
	struct rg_tiles tiles;
	struct rg_revision published;
	bool is_new; /* if so, no witness knows its key yet */
	char *journal_path;
	struct rg_buf pending; /* entries after @published, as in a tile */
};

static void publisher_free(struct publisher *log)
{
	rg_closep(&log->lock);
	rg_note_key_free(&log->key);
	rg_tiles_free(&log->tiles);
	free(log->journal_path);
	rg_buf_free(&log->pending);
}

static int lock_log(struct publisher *log, const char *directory)
{
	*log = (struct publisher){ .lock = rg_lock_directory(directory) };
	rg_tiles_init(&log->tiles, directory);
	log->journal_path = rg_asprintf("%s/" JOURNAL_NAME, directory);
	return log->lock < 0 ? log->lock : rg_index_check_version(&log->tiles);
}

static int read_checkpoint(struct publisher *log)
{
	rg_autobuf struct rg_buf bytes = { 0 };
	struct rg_checkpoint checkpoint = { 0 };
	int err = rg_tiles_read_checkpoint(&log->tiles, &bytes, &checkpoint);

	log->published = checkpoint.revision;
	return err ?: rg_checkpoint_verify_log(&checkpoint, &log->key);
}

static int open_log(struct publisher *log, const char *directory,
		    const char *key_path)
{
	int err = lock_log(log, directory);

	if (!err)
		err = rg_note_key_load(&log->key, key_path, RG_NOTE_ED25519);
	return err ?: read_checkpoint(log);
}

/*
 * The journal is signed, since write access to the directory must not be enough
 * to get an entry into the log. The signed text has two lines, so it cannot be
 * mistaken for a checkpoint.
 */
static void sign_journal(struct rg_buf *signature, const struct publisher *log,
			 struct rg_span entries)
{
	const struct rg_span parts[] = { RG_SPAN_OF(log->published.root),
					 entries };
	rg_autofree char *text = NULL;
	uint8_t digest[RG_DIGEST_SIZE];

	rg_sha256_parts(digest, parts, ARRAY_SIZE(parts));
	text = rg_asprintf("relgate journal v1\n%s\n", RG_HEX(digest));
	rg_note_sign(signature, rg_span_from_str(text), &log->key, 0);
}

static int read_journal(struct publisher *log)
{
	rg_autobuf struct rg_buf expected = { 0 };
	rg_autobuf struct rg_buf file = { 0 };
	int err = rg_file_read(log->journal_path, 2 * JOURNAL_MAX, &file);
	struct rg_cbor_reader in = RG_CBOR_READER(rg_buf_to_span(&file));
	struct rg_span entries, signature;
	uint64_t start;

	if (err)
		return err == -ENOENT ? 0 : err;
	rg_cbor_get_versioned(&in, JOURNAL_VERSION, 4);
	start = rg_cbor_get_uint(&in, UINT64_MAX);
	entries = rg_cbor_get_bytes(&in);
	signature = rg_cbor_get_bytes(&in);
	err = rg_cbor_get_end(&in);
	if (err)
		return rg_prefix_error(err, "%s", log->journal_path);
	/* The entries are published; their publisher exited before unlink(). */
	if (start < log->published.size)
		return 0;
	sign_journal(&expected, log, entries);
	if (!rg_span_equal(signature, rg_buf_to_span(&expected)))
		return rg_set_error(
			-EACCES,
			"%s was not written with this key for this checkpoint",
			log->journal_path);
	rg_buf_append(&log->pending, entries);
	return 0;
}

static int write_journal(const struct publisher *log)
{
	rg_autobuf struct rg_buf signature = { 0 };
	rg_autobuf struct rg_buf file = { 0 };

	sign_journal(&signature, log, rg_buf_to_span(&log->pending));
	rg_cbor_put_array(&file, 4);
	rg_cbor_put_uint(&file, JOURNAL_VERSION);
	rg_cbor_put_uint(&file, log->published.size);
	rg_cbor_put_bytes(&file, rg_buf_to_span(&log->pending));
	rg_cbor_put_bytes(&file, rg_buf_to_span(&signature));
	return rg_file_replace(log->journal_path, rg_buf_to_span(&file), 0644);
}

static int add_entry(struct publisher *log, const struct rg_tlog_entry *entry)
{
	rg_autobuf struct rg_buf bytes = { 0 };
	struct rg_tlog_entry decoded;

	rg_tlog_entry_encode(&bytes, entry);
	if (bytes.len > RG_TLOG_ENTRY_MAX)
		return rg_set_error(-EINVAL, "an entry holds at most %d bytes",
				    RG_TLOG_ENTRY_MAX);
	if (log->pending.len > JOURNAL_MAX)
		return rg_set_error(-EINVAL,
				    "publish at most %zu bytes at a time",
				    JOURNAL_MAX);
	rg_tlog_entries_append(&log->pending, rg_buf_to_span(&bytes));
	/* An entry cannot be removed, so refuse one that readers reject. */
	return rg_log_entry_decode(&decoded, rg_buf_to_span(&bytes));
}

static int collect_entry(void *entries, uint64_t index, struct rg_span entry)
{
	rg_tlog_entries_append(entries, entry);
	return 0;
}

static bool is_index_damage_error(int err)
{
	return err == -ENOENT || err == -EBADMSG || err == -EFBIG;
}

/*
 * The root node is written last, so the next publisher detects an interrupted
 * rebuild and repeats it.
 */
static int rebuild_index(const struct publisher *log)
{
	rg_autobuf struct rg_buf entries = { 0 };
	rg_autotiles struct rg_tiles tiles;
	int err;

	rg_tiles_init(&tiles, log->tiles.location);
	tiles.size = log->published.size;
	err = rg_tiles_walk(&tiles, &log->published, 0, collect_entry,
			    &entries);
	/* With size 0, rg_index_update() overwrites every node unread. */
	tiles.size = 0;
	return err ?: rg_index_update(&tiles, rg_buf_to_span(&entries));
}

static int update_index(const struct publisher *log, struct rg_span entries)
{
	const int err = rg_index_update(&log->tiles, entries);

	if (!is_index_damage_error(err))
		return err;
	return rebuild_index(log) ?: rg_index_update(&log->tiles, entries);
}

/* The checkpoint is written last. Until then readers see the old revision. */
static int publish_pending(struct publisher *log, struct rg_revision *revision)
{
	const struct rg_span entries = rg_buf_to_span(&log->pending);
	const char *directory = log->tiles.location;
	rg_autobuf struct rg_buf checkpoint = { 0 };
	int err = rg_logfile_extend(&log->tiles, &log->published, entries,
				    revision);

	if (!err)
		err = update_index(log, entries);
	if (err)
		return err;
	log->tiles.size = revision->size;
	rg_checkpoint_sign(&checkpoint, revision, &log->key);
	if (!log->is_new)
		err = rg_collect_cosignatures(&log->tiles, log->published.size,
					      &checkpoint);
	if (!err)
		err = rg_logfile_write(directory, RG_CHECKPOINT_NAME,
				       rg_buf_to_span(&checkpoint));
	if (err)
		return err;
	rg_logfile_prune(directory, log->published.size, revision->size);
	unlink(log->journal_path);
	return 0;
}

int rg_log_publish(const char *directory, const char *key_path,
		   const struct rg_tlog_entry *entries, size_t count,
		   struct rg_revision *revision)
{
	RG_CLEANUP(publisher_free) struct publisher log;
	int err = open_log(&log, directory, key_path) ?: read_journal(&log);

	for (size_t i = 0; !err && i < count; i++)
		err = add_entry(&log, &entries[i]);
	if (!err && count)
		err = write_journal(&log);
	if (err)
		return err;
	err = publish_pending(&log, revision);
	if (err && log.pending.len)
		return rg_set_error(
			err,
			"%s; the entries are saved, and \"relgate-log renew\" publishes them once the cause is fixed",
			rg_get_error());
	return err;
}

int rg_log_rebuild_index(const char *directory, const char *key_path)
{
	RG_CLEANUP(publisher_free) struct publisher log;
	int err = open_log(&log, directory, key_path);

	if (err)
		return err;
	err = rg_index_check(&log.tiles);
	return is_index_damage_error(err) ? rebuild_index(&log) : err;
}

static int check_key_location(const char *directory, const char *key_path)
{
	if (rg_file_is_within(key_path, directory))
		return rg_set_error(
			-EINVAL,
			"%s would be served with the log; keep it outside %s",
			key_path, directory);
	return 0;
}

static bool is_file_missing(const char *directory, const char *name)
{
	rg_autofree char *path = rg_asprintf("%s/%s", directory, name);

	return access(path, F_OK) && errno == ENOENT;
}

/* Only a new log gets a new key. */
static int load_or_create_key(struct publisher *log, const char *key_path,
			      const char *origin)
{
	const char *directory = log->tiles.location;

	log->is_new = is_file_missing(directory, RG_CHECKPOINT_NAME);
	/* Starting again after the checkpoint was lost would fork the log. */
	if (log->is_new && !is_file_missing(directory, "tile"))
		return rg_set_error(
			-EEXIST,
			"%s has tiles but no checkpoint; restore the latest one",
			directory);
	if (!log->is_new && access(key_path, F_OK) && errno == ENOENT)
		return rg_set_error(
			-ENOENT, "%s is missing; name the key of the log in %s",
			key_path, directory);
	return rg_note_key_load_or_create(&log->key, key_path, RG_NOTE_ED25519,
					  origin);
}

static int publish_empty_log(struct publisher *log)
{
	struct rg_revision empty;

	return rg_tree_compute_root(&log->tiles.tree, 0, log->published.root) ?:
		       publish_pending(log, &empty);
}

int rg_log_create(const char *directory, const char *key_path,
		  const char *origin, const struct rg_log_witnesses *witnesses,
		  struct rg_buf *vkey)
{
	RG_CLEANUP(publisher_free) struct publisher log = { .lock = -1 };
	rg_autobuf struct rg_buf witness_list = { 0 };
	int err = rg_create_directory(directory, 0755);

	err = err ?: check_key_location(directory, key_path);
	err = err ?: lock_log(&log, directory);
	if (!err && witnesses)
		err = rg_format_witness_list(&witness_list, &log.tiles,
					     witnesses);
	err = err ?: load_or_create_key(&log, key_path, origin);
	if (err)
		return err;
	rg_note_key_format(vkey, &log.key);
	err = log.is_new ? publish_empty_log(&log) : read_checkpoint(&log);
	if (err && !log.is_new)
		return rg_prefix_error(err, "%s holds another log", directory);
	if (err || !witnesses)
		return err;
	return rg_logfile_write(directory, WITNESS_LIST_NAME,
				rg_buf_to_span(&witness_list));
}

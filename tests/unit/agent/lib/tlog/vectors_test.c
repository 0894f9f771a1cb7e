// SPDX-License-Identifier: Apache-2.0
/*
 * Proofs, tiles and checkpoints against the test vectors in $RELGATE_VECTORS.
 */
#include <glob.h>
#include <libgen.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdlib.h>
#include <string.h>

#include <cmocka.h>
#include <jansson.h>

#include "lib/base/lines.h"
#include "lib/base/text.h"
#include "lib/fs/file.h"
#include "lib/tlog/tiles.h"
#include "tools/lib/tiles_location.h"

#define FILE_MAX ((size_t)1024 * 1024)
#define KEYS_MAX 32

static char *get_vector_path(const char *name)
{
	const char *directory = getenv("RELGATE_VECTORS");

	if (!directory || !*directory)
		skip();
	return rg_asprintf("%s/%s", directory, name);
}

static struct rg_span read_file(struct rg_buf *out, const char *directory,
				const char *name)
{
	rg_autofree char *path = rg_asprintf("%s/%s", directory, name);

	if (rg_file_read(path, FILE_MAX, out))
		fail_msg("%s", rg_get_error());
	return rg_buf_to_span(out);
}

/* Numbers are read as reals, since Jansson's integers stop at 2^63. */
static json_t *load_json(const char *directory, const char *name)
{
	rg_autobuf struct rg_buf text = { 0 };
	json_t *json;

	read_file(&text, directory, name);
	json = json_loads(rg_buf_to_str(&text), JSON_DECODE_INT_AS_REAL, NULL);
	assert_non_null(json);
	return json;
}

static uint64_t get_number(const json_t *object, const char *key)
{
	const double value = json_number_value(json_object_get(object, key));

	return value >= 0x1p64 ? UINT64_MAX : (uint64_t)value;
}

static const char *get_string(const json_t *object, const char *key)
{
	return json_string_value(json_object_get(object, key));
}

/* Zero-pads a short value. Returns true if it had the full length. */
static bool get_hash(uint8_t hash[RG_DIGEST_SIZE], const json_t *object,
		     const char *key)
{
	rg_autobuf struct rg_buf bytes = { 0 };

	assert_int_equal(
		rg_buf_decode_base64(&bytes,
				     rg_span_from_str(get_string(object, key))),
		0);
	assert_in_range(bytes.len, 0, RG_DIGEST_SIZE);
	memset(hash, 0, RG_DIGEST_SIZE);
	memcpy(hash, rg_buf_to_str(&bytes), bytes.len);
	return bytes.len == RG_DIGEST_SIZE;
}

/* Uses the proof file parser, which must reject malformed hashes. */
static bool read_path(struct rg_merkle_path *path, const json_t *probe)
{
	rg_autobuf struct rg_buf lines = { 0 };
	struct rg_span text;
	const json_t *hash;
	size_t i;

	json_array_foreach(json_object_get(probe, "proof"), i, hash)
		rg_buf_printf(&lines, "%s\n", json_string_value(hash));
	rg_buf_append_str(&lines, "\n");
	text = rg_buf_to_span(&lines);
	return !rg_merkle_path_parse(path, &text) && !text.len;
}

static bool verify_inclusion_probe(const json_t *probe)
{
	struct rg_revision revision = { .size = get_number(probe, "treeSize") };
	uint8_t leaf[RG_DIGEST_SIZE];
	struct rg_merkle_path path;

	return get_hash(revision.root, probe, "root") &&
	       get_hash(leaf, probe, "leafHash") && read_path(&path, probe) &&
	       !rg_inclusion_verify(&revision, get_number(probe, "leafIdx"),
				    leaf, &path);
}

/* Some of these roots are short placeholders, even in a valid case. */
static bool verify_consistency_probe(const json_t *probe)
{
	struct rg_revision older = { .size = get_number(probe, "size1") };
	struct rg_revision newer = { .size = get_number(probe, "size2") };
	struct rg_merkle_path path;

	get_hash(older.root, probe, "root1");
	get_hash(newer.root, probe, "root2");
	return read_path(&path, probe) &&
	       !rg_consistency_verify(&older, &newer, &path);
}

static void check_probes(const char *name, bool (*accepts)(const json_t *))
{
	rg_autofree char *directory = get_vector_path("merkle");
	json_t *probes = load_json(directory, name), *probe;
	size_t i;

	assert_true(json_array_size(probes) > 0);
	json_array_foreach(probes, i, probe)
		if (accepts(probe) ==
		    json_is_true(json_object_get(probe, "wantErr")))
			fail_msg("%s gave the wrong result",
				 get_string(probe, "file"));
	json_decref(probes);
}

static void test_inclusion_verify_probes_match_expected(void **state)
{
	check_probes("inclusion.json", verify_inclusion_probe);
}

static void test_consistency_verify_probes_match_expected(void **state)
{
	check_probes("consistency.json", verify_consistency_probe);
}

static struct rg_revision check_log_at_size(const char *log,
					    const struct rg_note_key *key,
					    unsigned int size,
					    const struct rg_revision *last)
{
	rg_autofree char *name = rg_asprintf("checkpoint.%u", size);
	rg_autobuf struct rg_buf entries = { 0 };
	rg_autobuf struct rg_buf bytes = { 0 };
	rg_autotiles struct rg_tiles tiles;
	struct rg_checkpoint checkpoint;
	struct rg_span rest, entry;
	struct rg_merkle_path path;
	uint64_t count = 0;

	rg_tiles_init(&tiles, log);
	tiles.size = size;
	assert_int_equal(rg_checkpoint_parse(&checkpoint,
					     read_file(&bytes, log, name)),
			 0);
	assert_int_equal(rg_checkpoint_verify_log(&checkpoint, key), 0);
	assert_int_equal(checkpoint.revision.size, size);
	assert_int_equal(rg_tiles_check_edge(&tiles, &checkpoint.revision), 0);
	assert_int_equal(rg_tiles_read_entries(&tiles, 0, &entries), 0);
	for (rest = rg_buf_to_span(&entries);
	     rg_tlog_entries_pop(&rest, &entry); count++) {
		rg_autoproof struct rg_proof proof = { .index = count };

		rg_buf_append(&proof.extra, entry);
		assert_int_equal(rg_tiles_prove(&tiles, &checkpoint, &proof),
				 0);
	}
	assert_int_equal(count, size);
	if (last->size) {
		assert_int_equal(rg_consistency_build(&tiles.tree, last->size,
						      size, &path),
				 0);
		assert_int_equal(rg_consistency_verify(
					 last, &checkpoint.revision, &path),
				 0);
	}
	return checkpoint.revision;
}

static void test_tiles_from_other_implementation_verify(void **state)
{
	rg_autofree char *directory = get_vector_path("tiles");
	rg_autofree char *log = get_vector_path("tiles/log");
	rg_autokey struct rg_note_key key = { 0 };
	rg_autobuf struct rg_buf file = { 0 };
	struct rg_span vkey = read_file(&file, directory, "log.vkey");
	struct rg_revision last = { 0 };

	vkey.len = strcspn(rg_buf_to_str(&file), "\n");
	assert_int_equal(rg_note_key_parse(&key, vkey), 0);
	for (unsigned int size = 0; size <= 15; size++)
		last = check_log_at_size(log, &key, size, &last);
}

/* Returns the result for one signature line, as expected.json spells it. */
static const char *verify_signature_line(const struct rg_note *line,
					 struct rg_span keys, uint64_t *time)
{
	struct rg_span vkey;

	while (rg_span_split(&keys, '\n', &vkey)) {
		rg_autokey struct rg_note_key key = { 0 };
		int err;

		assert_int_equal(rg_note_key_parse(&key, vkey), 0);
		err = rg_note_verify(line, &key, time);
		if (err != -ENOKEY)
			return err ? "invalid" : "valid";
	}
	return "unknown key";
}

static void check_signatures(const char *directory)
{
	json_t *expected = load_json(directory, "expected.json"), *signature;
	rg_autobuf struct rg_buf bytes = { 0 };
	rg_autobuf struct rg_buf keys = { 0 };
	struct rg_note note = { 0 };
	size_t i;

	/* A malformed note has no signature lines, so none may be expected. */
	rg_note_parse(&note, read_file(&bytes, directory, "checkpoint"));
	read_file(&keys, directory, "keys.txt");
	json_array_foreach(json_object_get(expected, "signatures"), i,
			   signature) {
		struct rg_note line = note;
		uint64_t time = 0;

		assert_true(rg_span_split(&note.signatures, '\n',
					  &line.signatures));
		line.signatures.len++;
		assert_string_equal(verify_signature_line(&line,
							  rg_buf_to_span(&keys),
							  &time),
				    get_string(signature, "result"));
		assert_int_equal(time, get_number(signature, "timestamp"));
	}
	assert_int_equal(note.signatures.len, 0);
	json_decref(expected);
}

static void check_each_directory(const char *pattern)
{
	rg_autofree char *full_pattern = get_vector_path(pattern);
	glob_t found;

	assert_int_equal(glob(full_pattern, 0, NULL, &found), 0);
	for (size_t i = 0; i < found.gl_pathc; i++)
		check_signatures(dirname(found.gl_pathv[i]));
	globfree(&found);
}

static void test_note_verify_public_checkpoints_match_expected(void **state)
{
	check_each_directory("checkpoint/*/expected.json");
	check_each_directory("rekor/*/expected.json");
}

static void test_checkpoint_quorum_expired_or_duplicated_fails(void **state)
{
	rg_autofree char *directory =
		get_vector_path("checkpoint/sigsum-barreleye");
	const uint64_t expiry = 1794401044 + RG_COSIGNATURE_LIFETIME;
	rg_autobuf struct rg_buf bytes = { 0 };
	rg_autobuf struct rg_buf keys = { 0 };
	struct rg_checkpoint checkpoint;
	char *witnesses[KEYS_MAX], *rest;
	struct rg_log_anchors anchors = { .witnesses = witnesses, .quorum = 6 };

	read_file(&keys, directory, "keys.txt");
	anchors.key = strtok_r((char *)rg_buf_to_str(&keys), "\n", &rest);
	for (; anchors.witness_count < anchors.quorum; anchors.witness_count++)
		witnesses[anchors.witness_count] = strtok_r(NULL, "\n", &rest);
	assert_int_equal(
		rg_checkpoint_parse(&checkpoint,
				    read_file(&bytes, directory, "checkpoint")),
		0);
	assert_int_equal(
		rg_checkpoint_verify_at(&checkpoint, &anchors, expiry - 1), 0);
	assert_int_equal(rg_checkpoint_verify_at(&checkpoint, &anchors, expiry),
			 -EKEYEXPIRED);
	witnesses[5] = witnesses[0];
	assert_int_equal(rg_checkpoint_verify_at(&checkpoint, &anchors,
						 expiry - 1),
			 -EACCES);
}

int main(void)
{
	const struct CMUnitTest tests[] = {
		cmocka_unit_test(test_inclusion_verify_probes_match_expected),
		cmocka_unit_test(test_consistency_verify_probes_match_expected),
		cmocka_unit_test(test_tiles_from_other_implementation_verify),
		cmocka_unit_test(
			test_note_verify_public_checkpoints_match_expected),
		cmocka_unit_test(
			test_checkpoint_quorum_expired_or_duplicated_fails),
	};

	return cmocka_run_group_tests(tests, NULL, NULL);
}

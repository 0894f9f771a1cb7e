// SPDX-License-Identifier: Apache-2.0
/* front's check of the log proofs in its own bundle. */
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include <cmocka.h>

#include "lib/tlog/checkpoint.h"

#include "common/process.h"
#include "front/log_status.h"

#define COSIGNATURE_TIME 1800000000
#define QUORUM_EXPIRY (COSIGNATURE_TIME + RG_COSIGNATURE_LIFETIME)
#define EARLY_EXPIRY (COSIGNATURE_TIME + 60)
#define LATE_EXPIRY (QUORUM_EXPIRY + 60)

static struct rg_buf log_vkey, witness_vkey, checkpoint,
	proofs[RG_TLOG_ENTRY_KINDS];
static char *witnesses[1];
static struct rg_trust trust = {
	.log = { .witnesses = witnesses, .witness_count = 1, .quorum = 1 },
};
static struct rg_policy policy;
static struct rg_claims claims;

static char *create_key(struct rg_note_key *key, enum rg_note_key_type type,
			const char *name, struct rg_buf *vkey)
{
	char directory[] = "/tmp/relgate-log-status-XXXXXX";
	rg_autofree char *path = NULL;

	assert_non_null(mkdtemp(directory));
	path = rg_asprintf("%s/key", directory);
	assert_int_equal(rg_note_key_load_or_create(key, path, type, name), 0);
	unlink(path);
	rmdir(directory);
	rg_note_key_format(vkey, key);
	return (char *)rg_buf_to_str(vkey);
}

static int create_checkpoint(void **state)
{
	rg_autokey struct rg_note_key log_key = { 0 };
	rg_autokey struct rg_note_key witness_key = { 0 };
	rg_autobuf struct rg_buf cosignature = { 0 };
	struct rg_note note;

	trust.log.key =
		create_key(&log_key, RG_NOTE_ED25519, "log.test", &log_vkey);
	witnesses[0] = create_key(&witness_key, RG_NOTE_COSIGNATURE,
				  "witness.test", &witness_vkey);
	rg_checkpoint_sign(&checkpoint, &(struct rg_revision){ .size = 1 },
			   &log_key);
	assert_int_equal(rg_note_parse(&note, rg_buf_to_span(&checkpoint)), 0);
	rg_note_sign(&cosignature, note.text, &witness_key, COSIGNATURE_TIME);
	rg_buf_append(&checkpoint, rg_buf_to_span(&cosignature));
	return 0;
}

static void set_entry(enum rg_tlog_entry_kind kind, uint64_t expiry)
{
	struct rg_tlog_entry entry = { .kind = kind, .expires = expiry };
	rg_autoproof struct rg_proof proof = { 0 };

	if (kind == RG_TLOG_ENTRY_IDENTITY)
		entry.certificate = rg_span_from_str("certificate");
	rg_tlog_entry_encode(&proof.extra, &entry);
	proof.checkpoint.signed_note = rg_buf_to_span(&checkpoint);
	proofs[kind].len = 0;
	rg_proof_format(&proofs[kind], &proof);
	claims.proofs[kind] = rg_buf_to_span(&proofs[kind]);
	log_status_update(&claims);
}

static int reset_bundle(void **state)
{
	policy = (struct rg_policy){ .trust = &trust };
	claims = (struct rg_claims){ 0 };
	current_process.policy = &policy;
	for (int kind = 0; kind < RG_TLOG_ENTRY_KINDS; kind++)
		set_entry(kind, LATE_EXPIRY);
	return 0;
}

static void assert_error_contains(const char *expected)
{
	if (!strstr(rg_get_error(), expected))
		fail_msg("expected \"%s\" in \"%s\"", expected, rg_get_error());
}

static void test_log_status_expired_cosignatures_fails(void **state)
{
	assert_int_equal(log_status_check(QUORUM_EXPIRY - 1), 0);
	assert_int_equal(log_status_check(QUORUM_EXPIRY), -EKEYEXPIRED);
	assert_error_contains("the cosignatures on the log's checkpoint");

	policy.trust = NULL;
	log_status_update(&claims);
	assert_int_equal(log_status_check(QUORUM_EXPIRY), 0);
}

static void test_log_status_expired_entry_fails_until_renewed(void **state)
{
	for (int kind = 0; kind < RG_TLOG_ENTRY_KINDS; kind++) {
		set_entry(kind, EARLY_EXPIRY);
		assert_int_equal(log_status_check(EARLY_EXPIRY - 1), 0);
		assert_int_equal(log_status_check(EARLY_EXPIRY), -EKEYEXPIRED);
		assert_error_contains(rg_tlog_entry_get_kind_title(kind));
		set_entry(kind, LATE_EXPIRY);
		assert_int_equal(log_status_check(EARLY_EXPIRY), 0);
	}
}

static void test_log_status_unlogged_release_names_it(void **state)
{
	struct rg_span *release_proofs = &claims.proofs[RG_TLOG_ENTRY_KINDS];

	claims.release_count = policy.releases.count = 2;
	memset(policy.releases.digests[1], 0xab, RG_DIGEST_SIZE);
	release_proofs[0] = claims.proofs[RG_TLOG_ENTRY_SOFTWARE];
	log_status_update(&claims);
	assert_int_equal(log_status_check(COSIGNATURE_TIME), -ENOENT);
	assert_error_contains("software:abababab");

	release_proofs[1] = release_proofs[0];
	log_status_update(&claims);
	assert_int_equal(log_status_check(COSIGNATURE_TIME), 0);
}

int main(void)
{
	const struct CMUnitTest tests[] = {
		cmocka_unit_test_setup(
			test_log_status_expired_cosignatures_fails,
			reset_bundle),
		cmocka_unit_test_setup(
			test_log_status_expired_entry_fails_until_renewed,
			reset_bundle),
		cmocka_unit_test_setup(
			test_log_status_unlogged_release_names_it,
			reset_bundle),
	};

	return cmocka_run_group_tests(tests, create_checkpoint, NULL);
}

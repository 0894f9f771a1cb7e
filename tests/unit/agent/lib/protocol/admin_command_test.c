// SPDX-License-Identifier: Apache-2.0
/* Signing, opening and committing to admin commands. */
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>
#include <stdlib.h>
#include <unistd.h>

#include <cmocka.h>

#include "lib/base/text.h"
#include "lib/protocol/admin_command.h"

static struct rg_note_key operator_key, unlisted_key;
static struct rg_policy *policy;

static int make_key(struct rg_note_key *key)
{
	char directory[] = "/tmp/relgate-XXXXXX";
	rg_autofree char *path = rg_asprintf("%s/key", mkdtemp(directory));

	return rg_note_key_load_or_create(key, path, RG_NOTE_ED25519, "operator") ?:
		       unlink(path) ?:
				      rmdir(directory);
}

static int set_up(void **state)
{
	rg_autobuf struct rg_buf text = { 0 };

	if (make_key(&operator_key) || make_key(&unlisted_key))
		return -1;
	rg_buf_append_str(
		&text,
		"role: proxy\nlog: http://192.0.2.1/\napps: {a: {command: [x]}}\n"
		"tools: {t: {url: 'https://t.test', credential: {query: k, secret: s}}}\n"
		"operators:\n- ");
	rg_note_key_format(&text, &operator_key);
	return rg_policy_parse(rg_buf_to_span(&text), &policy);
}

static int tear_down(void **state)
{
	rg_note_key_free(&operator_key);
	rg_note_key_free(&unlisted_key);
	rg_policy_free(policy);
	return 0;
}

static void sign_secret(struct rg_buf *note, const struct rg_note_key *key,
			const char *name, const char *value)
{
	struct rg_admin_command command = { .kind = RG_ADMIN_COMMAND_SECRET,
					    .key_id = { 7 },
					    .time = 42,
					    .salt = { 9 },
					    .name = rg_span_from_str(name) };

	note->len = 0;
	rg_buf_append_str(&command.value, value);
	rg_admin_command_sign(note, &command, key);
	rg_buf_free(&command.value);
}

static int try_open(const struct rg_buf *note)
{
	struct rg_admin_command command;
	const int err =
		rg_admin_command_open(&command, rg_buf_to_span(note), policy);

	rg_buf_free(&command.value);
	return err;
}

static void test_command_opens_only_unmodified(void **state)
{
	rg_autobuf struct rg_buf note = { 0 };
	struct rg_admin_command command;

	sign_secret(&note, &operator_key, "s",
		    "\xef\xbb\xbf"
		    "a b\r\n");
	assert_int_equal(rg_admin_command_open(&command, rg_buf_to_span(&note),
					       policy),
			 0);
	assert_int_equal(command.kind, RG_ADMIN_COMMAND_SECRET);
	assert_int_equal(command.key_id[0], 7);
	assert_int_equal(command.time, 42);
	assert_int_equal(command.salt[0], 9);
	assert_string_equal(rg_buf_to_str(&command.value), "a b");
	rg_buf_free(&command.value);
	for (size_t i = 0; i < note.len; i++) {
		note.data[i] ^= 1;
		assert_int_not_equal(try_open(&note), 0);
		note.data[i] ^= 1;
	}
}

static void test_command_with_bad_signer_or_secret_fails(void **state)
{
	rg_autobuf struct rg_buf note = { 0 };

	sign_secret(&note, &unlisted_key, "s", "value");
	assert_int_equal(try_open(&note), -EACCES);
	sign_secret(&note, &operator_key, "other", "value");
	assert_int_equal(try_open(&note), -ENOENT);
	sign_secret(&note, &operator_key, "s", "two\r\nlines");
	assert_int_equal(try_open(&note), -EINVAL);
}

static void test_command_secret_without_salt_fails(void **state)
{
	const uint8_t key_id[RG_DIGEST_SIZE] = { 7 };

	for (int version = 1; version <= 2; version++) {
		rg_autofree char *text = rg_asprintf(
			"relgate order %d\n%s\n42\nsecret\ns\nYQ==\n", version,
			RG_HEX(key_id));
		rg_autobuf struct rg_buf note = { 0 };

		rg_buf_printf(&note, "%s\n", text);
		rg_note_sign(&note, rg_span_from_str(text), &operator_key, 0);
		assert_int_equal(try_open(&note), -EBADMSG);
	}
}

static void test_commitment_of_other_input_differs(void **state)
{
	static const struct {
		uint8_t seed[RG_SALT_SIZE];
		const char *name, *value;
	} inputs[] = {
		{ { 1 }, "ab", "c" }, { { 1 }, "ab", "c" },
		{ { 2 }, "ab", "c" }, { { 1 }, "a", "bc" },
		{ { 1 }, "ab", "d" },
	};
	uint8_t commitments[ARRAY_SIZE(inputs)][RG_DIGEST_SIZE];

	for (size_t i = 0; i < ARRAY_SIZE(inputs); i++) {
		struct rg_admin_command command = { .name = rg_span_from_str(
							    inputs[i].name) };

		rg_buf_append_str(&command.value, inputs[i].value);
		rg_admin_command_derive_salt(&command, inputs[i].seed);
		rg_admin_command_compute_commitment(commitments[i], &command);
		rg_admin_command_wipe(&command);
		assert_int_equal(!memcmp(commitments[i], commitments[0],
					 RG_DIGEST_SIZE),
				 i <= 1);
	}
}

int main(void)
{
	const struct CMUnitTest tests[] = {
		cmocka_unit_test(test_command_opens_only_unmodified),
		cmocka_unit_test(test_command_with_bad_signer_or_secret_fails),
		cmocka_unit_test(test_command_secret_without_salt_fails),
		cmocka_unit_test(test_commitment_of_other_input_differs),
	};

	return cmocka_run_group_tests(tests, set_up, tear_down);
}

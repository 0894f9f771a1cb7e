// SPDX-License-Identifier: Apache-2.0
/*
 * Opens the input as a signed note, and then as the text of a note that the
 * operator signed. An admin command must open only with that signature, and
 * must be unchanged by a round trip.
 */
#include <ctype.h>

#include <openssl/evp.h>

#include "lib/protocol/admin_command.h"

#include "fuzz.h"

/* Always the same, so that the inputs can hold its signatures. */
static const uint8_t private_key[32];
static struct rg_note_key key = {
	.name = "operator",
	.id = { 0x5f, 0x27, 0xc9, 0x92 },
	.type = RG_NOTE_ED25519,
};
static struct rg_policy *policy;

static void set_up(void)
{
	rg_autobuf struct rg_buf text = { 0 };

	key.key = EVP_PKEY_new_raw_private_key(
		EVP_PKEY_ED25519, NULL, private_key, sizeof(private_key));
	rg_buf_append_str(
		&text,
		"role: proxy\nlog: http://192.0.2.1/\napps: {a: {command: [x]}}\n"
		"tools: {t: {url: 'https://t.test', credential: {query: k, secret: s}}}\n"
		"operators:\n- ");
	rg_note_key_format(&text, &key);
	if (rg_policy_parse(rg_buf_to_span(&text), &policy))
		rg_die("%s", rg_get_error());
}

static void check_signed(struct rg_span bytes)
{
	rg_autobuf struct rg_buf line = { 0 };
	struct rg_note note;

	if (rg_note_parse(&note, bytes))
		rg_die("%s", rg_get_error());
	rg_note_sign(&line, note.text, &key, 0);
	assert(memmem(note.signatures.data, note.signatures.len, line.data,
		      line.len));
}

static void check_round_trip(const struct rg_admin_command *command)
{
	rg_autobuf struct rg_buf note = { 0 };
	struct rg_admin_command reopened;

	rg_admin_command_sign(&note, command, &key);
	if (rg_admin_command_open(&reopened, rg_buf_to_span(&note), policy))
		rg_die("%s", rg_get_error());
	assert(reopened.kind == command->kind &&
	       reopened.time == command->time);
	assert(!memcmp(reopened.key_id, command->key_id, RG_DIGEST_SIZE));
	assert(rg_span_equal(rg_buf_to_span(&reopened.value),
			     rg_buf_to_span(&command->value)));
	rg_buf_free(&reopened.value);
}

static void try_open(struct rg_span note)
{
	struct rg_admin_command command;

	if (!rg_admin_command_open(&command, note, policy)) {
		check_signed(note);
		check_round_trip(&command);
		assert((command.kind == RG_ADMIN_COMMAND_SECRET) ==
		       rg_span_equal_str(command.name, "s"));
		/* A secret goes into a header. */
		for (size_t i = 0; i < command.value.len; i++)
			assert(!iscntrl(command.value.data[i]));
	}
	rg_buf_free(&command.value);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
	const struct rg_span bytes = RG_SPAN(data, size);
	rg_autobuf struct rg_buf note = { 0 };

	if (!policy)
		set_up();
	try_open(bytes);
	rg_buf_append(&note, bytes);
	rg_buf_append_str(&note, "\n");
	rg_note_sign(&note, bytes, &key, 0);
	try_open(rg_buf_to_span(&note));
	return 0;
}

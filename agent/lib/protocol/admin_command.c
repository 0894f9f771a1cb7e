// SPDX-License-Identifier: Apache-2.0
/* Signs, verifies and parses an operator's admin commands. */
#include <ctype.h>
#include <inttypes.h>
#include <string.h>

#include "lib/base/cbor.h"
#include "lib/base/lines.h"
#include "admin_command.h"
#include "lib/base/text.h"

/* Only RG_ADMIN_COMMAND_SECRET has version 2, which includes the salt. */
#define FIRST_LINE(kind)                                         \
	((kind) == RG_ADMIN_COMMAND_SECRET ? "relgate order 2" : \
					     "relgate order 1")
#define UTF8_BOM "\xef\xbb\xbf"

static const char *const kind_names[RG_ADMIN_COMMAND_KINDS] = {
	[RG_ADMIN_COMMAND_DRAIN] = "drain",
	[RG_ADMIN_COMMAND_RESUME] = "resume",
	[RG_ADMIN_COMMAND_SECRET] = "secret",
};

void rg_admin_command_sign(struct rg_buf *out,
			   const struct rg_admin_command *command,
			   const struct rg_note_key *key)
{
	rg_autobuf struct rg_buf text = { 0 };

	rg_buf_printf(&text, "%s\n%s\n%" PRIu64 "\n%s\n",
		      FIRST_LINE(command->kind), RG_HEX(command->key_id),
		      command->time, kind_names[command->kind]);
	if (command->kind == RG_ADMIN_COMMAND_SECRET) {
		rg_buf_printf(&text, "%.*s\n", RG_SPAN_ARG(command->name));
		rg_buf_append_base64(&text, rg_buf_to_span(&command->value));
		rg_buf_printf(&text, "\n%s\n", RG_HEX(command->salt));
	}
	rg_buf_append(out, rg_buf_to_span(&text));
	rg_buf_append_str(out, "\n");
	rg_note_sign(out, rg_buf_to_span(&text), key, 0);
}

static bool is_signed_by_operator(const struct rg_note *note,
				  const struct rg_strings *operators)
{
	for (size_t i = 0; i < operators->count; i++) {
		rg_autokey struct rg_note_key key = { 0 };

		if (!rg_note_key_parse(&key,
				       rg_span_from_str(operators->items[i])) &&
		    rg_note_find_valid_signature(note, &key).len)
			return true;
	}
	return false;
}

static bool parse_hex_line(struct rg_span *text, uint8_t out[RG_DIGEST_SIZE])
{
	rg_autobuf struct rg_buf bytes = { 0 };
	struct rg_span line;

	if (!rg_span_split(text, '\n', &line) ||
	    rg_buf_decode_hex(&bytes, line) || bytes.len != RG_DIGEST_SIZE)
		return false;
	memcpy(out, bytes.data, RG_DIGEST_SIZE);
	return true;
}

static bool parse_command_text(struct rg_admin_command *command,
			       struct rg_span text)
{
	struct rg_span first_line, line;

	if (!rg_span_split(&text, '\n', &first_line) ||
	    !parse_hex_line(&text, command->key_id) ||
	    !rg_span_split(&text, '\n', &line) ||
	    rg_parse_uint(line, UINT64_MAX, &command->time) ||
	    !rg_span_split(&text, '\n', &line))
		return false;
	while (command->kind < RG_ADMIN_COMMAND_KINDS &&
	       !rg_span_equal_str(line, kind_names[command->kind]))
		command->kind++;
	if (command->kind == RG_ADMIN_COMMAND_SECRET &&
	    (!rg_span_split(&text, '\n', &command->name) ||
	     !rg_span_split(&text, '\n', &line) ||
	     rg_buf_decode_base64(&command->value, line) ||
	     !parse_hex_line(&text, command->salt)))
		return false;
	return command->kind < RG_ADMIN_COMMAND_KINDS && !text.len &&
	       rg_span_equal_str(first_line, FIRST_LINE(command->kind));
}

int rg_admin_command_open(struct rg_admin_command *command,
			  struct rg_span signed_note,
			  const struct rg_policy *policy)
{
	struct rg_note note;
	const int err = rg_note_parse(&note, signed_note);

	*command = (struct rg_admin_command){ 0 };
	if (err)
		return rg_prefix_error(err, "the admin command is malformed");
	if (!is_signed_by_operator(&note, &policy->operators))
		return rg_set_error(
			-EACCES,
			"none of the policy's 'operators' signed the admin command");
	if (!parse_command_text(command, note.text))
		return rg_set_error(
			-EBADMSG,
			"the admin command is malformed, or of another version of relgate");
	if (command->kind != RG_ADMIN_COMMAND_SECRET)
		return 0;
	if (!rg_policy_has_credential(policy, command->name))
		return rg_set_error(
			-ENOENT, "no tool of the policy uses the secret '%.*s'",
			RG_SPAN_ARG(command->name));
	return rg_secret_clean(&command->value);
}

static void hash_secret(uint8_t digest[RG_DIGEST_SIZE], const char *label,
			const uint8_t key[RG_SALT_SIZE],
			const struct rg_admin_command *command)
{
	rg_autobuf struct rg_buf input = { 0 };

	rg_cbor_put_array(&input, 4);
	rg_cbor_put_str(&input, label);
	rg_cbor_put_bytes(&input, RG_SPAN(key, RG_SALT_SIZE));
	rg_cbor_put_text(&input, command->name);
	rg_cbor_put_bytes(&input, rg_buf_to_span(&command->value));
	rg_sha256(digest, rg_buf_to_span(&input));
}

/*
 * The salt depends on the value, so a leaked salt does not reveal the salt of
 * the secret's next value.
 */
void rg_admin_command_derive_salt(struct rg_admin_command *command,
				  const uint8_t seed[RG_SALT_SIZE])
{
	hash_secret(command->salt, "relgate secret salt v1", seed, command);
}

void rg_admin_command_compute_commitment(uint8_t commitment[RG_DIGEST_SIZE],
					 const struct rg_admin_command *command)
{
	hash_secret(commitment, "relgate secret commitment v1", command->salt,
		    command);
}

void rg_admin_command_wipe(struct rg_admin_command *command)
{
	rg_buf_free(&command->value);
	explicit_bzero(command->salt, sizeof(command->salt));
}

int rg_secret_clean(struct rg_buf *text)
{
	struct rg_span rest = rg_buf_to_span(text);

	/* Idempotent, because both the sender and the node clean a secret. */
	do {
		while (rest.len && isspace(rest.data[0]))
			rest = RG_SPAN(rest.data + 1, rest.len - 1);
	} while (rg_span_skip_prefix(&rest, UTF8_BOM));
	rg_buf_consume(text, text->len - rest.len);
	while (text->len && isspace(text->data[text->len - 1]))
		text->len--;
	if (!text->len)
		return rg_set_error(-EINVAL, "the value is empty");
	for (size_t i = 0; i < text->len; i++)
		if (iscntrl(text->data[i]))
			return rg_set_error(
				-EINVAL, "the value must be one line of text");
	return 0;
}

bool rg_policy_has_credential(const struct rg_policy *policy,
			      struct rg_span secret)
{
	for (size_t i = 0; i < policy->tool_count; i++)
		if (policy->tools[i].credential.secret &&
		    rg_span_equal_str(secret,
				      policy->tools[i].credential.secret))
			return true;
	return false;
}

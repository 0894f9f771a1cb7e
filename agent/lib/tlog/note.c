// SPDX-License-Identifier: Apache-2.0
/* Reads, verifies and signs C2SP signed notes. */
#include <endian.h>
#include <inttypes.h>
#include <openssl/evp.h>
#include <string.h>

#include "lib/base/lines.h"
#include "lib/base/text.h"

#include "note.h"

#define SIGNATURE_MARK "\xe2\x80\x94 "
#define ED25519_SIGNATURE_SIZE 64

/* Replaces @decoded with the line's key ID and signature. */
static int parse_signature(struct rg_span line, struct rg_span *name,
			   struct rg_buf *decoded)
{
	rg_buf_consume(decoded, decoded->len);
	if (!rg_span_skip_prefix(&line, SIGNATURE_MARK) ||
	    !rg_span_split(&line, ' ', name) || !name->len ||
	    memchr(name->data, '+', name->len) ||
	    rg_buf_decode_base64(decoded, line) ||
	    decoded->len <= RG_NOTE_KEY_ID_SIZE)
		return rg_set_error(-EBADMSG, "a signature line is malformed");
	return 0;
}

static int check_signature_lines(struct rg_span lines)
{
	rg_autobuf struct rg_buf decoded = { 0 };
	struct rg_span line, name;
	int err = 0;

	if (!lines.len)
		return rg_set_error(-EBADMSG, "the note has no signature");
	for (size_t count = 0; !err && lines.len; count++) {
		if (count == RG_NOTE_MAX_SIGNATURES)
			return rg_set_error(-EBADMSG,
					    "the note has over %d signatures",
					    RG_NOTE_MAX_SIGNATURES);
		if (!rg_span_split(&lines, '\n', &line))
			return rg_set_error(
				-EBADMSG,
				"the note's last line has no newline");
		err = parse_signature(line, &name, &decoded);
	}
	return err;
}

int rg_note_parse(struct rg_note *note, struct rg_span bytes)
{
	size_t separator_offset = 0;

	if (bytes.len > RG_NOTE_MAX)
		return rg_set_error(-EBADMSG, "the note is over %d bytes",
				    RG_NOTE_MAX);
	if (!rg_is_utf8(bytes))
		return rg_set_error(-EBADMSG, "the note is not UTF-8");
	for (size_t i = 0; i < bytes.len; i++) {
		if (bytes.data[i] < ' ' && bytes.data[i] != '\n')
			return rg_set_error(
				-EBADMSG,
				"the note holds a control character at offset %zu",
				i);
		if (i && bytes.data[i] == '\n' && bytes.data[i - 1] == '\n')
			separator_offset = i;
	}
	if (!separator_offset)
		return rg_set_error(
			-EBADMSG,
			"the note has no empty line before its signatures");
	note->text = RG_SPAN(bytes.data, separator_offset);
	note->signatures = RG_SPAN(bytes.data + separator_offset + 1,
				   bytes.len - separator_offset - 1);
	return check_signature_lines(note->signatures);
}

static void append_signed_message(struct rg_buf *out, struct rg_span text,
				  const struct rg_note_key *key, uint64_t time)
{
	if (key->type == RG_NOTE_COSIGNATURE)
		rg_buf_printf(out, "cosignature/v1\ntime %" PRIu64 "\n", time);
	rg_buf_append(out, text);
}

/*
 * Consumes the timestamp at the start of a cosignature, and raises @latest_time
 * to it.
 */
static bool is_signature_valid(struct rg_span text,
			       const struct rg_note_key *key,
			       struct rg_buf *signature, uint64_t *latest_time)
{
	rg_autobuf struct rg_buf message = { 0 };
	uint64_t time = 0;

	if (key->type == RG_NOTE_COSIGNATURE) {
		if (signature->len < sizeof(time))
			return false;
		memcpy(&time, signature->data, sizeof(time));
		rg_buf_consume(signature, sizeof(time));
		time = be64toh(time);
	}
	if (time > *latest_time)
		*latest_time = time;
	append_signed_message(&message, text, key, time);
	return time <= INT64_MAX &&
	       rg_signature_is_valid(
		       key->key,
		       key->type == RG_NOTE_ECDSA ? EVP_sha256() : NULL,
		       rg_buf_to_span(&message), rg_buf_to_span(signature));
}

int rg_note_verify(const struct rg_note *note, const struct rg_note_key *key,
		   uint64_t *time)
{
	struct rg_span lines = note->signatures, line, name = { 0 };
	rg_autobuf struct rg_buf decoded = { 0 };
	bool found = false;

	*time = 0;
	while (rg_span_split(&lines, '\n', &line)) {
		if (parse_signature(line, &name, &decoded) ||
		    !rg_span_equal_str(name, key->name) ||
		    memcmp(decoded.data, key->id, sizeof(key->id)) != 0)
			continue;
		rg_buf_consume(&decoded, sizeof(key->id));
		if (!is_signature_valid(note->text, key, &decoded, time))
			return rg_set_error(-EACCES,
					    "the signature of %s is not valid",
					    key->name);
		found = true;
	}
	return found ? 0 :
		       rg_set_error(-ENOKEY, "key %s+%s did not sign the note",
				    key->name, RG_HEX(key->id));
}

struct rg_span rg_note_find_valid_signature(const struct rg_note *note,
					    const struct rg_note_key *key)
{
	struct rg_span lines = note->signatures, line;

	while (rg_span_split(&lines, '\n', &line)) {
		const struct rg_note single_line = {
			note->text, RG_SPAN(line.data, line.len + 1)
		};
		uint64_t time;

		if (!rg_note_verify(&single_line, key, &time))
			return single_line.signatures;
	}
	return RG_SPAN(NULL, 0);
}

void rg_note_sign(struct rg_buf *line, struct rg_span text,
		  const struct rg_note_key *key, uint64_t time)
{
	rg_autobuf struct rg_buf message = { 0 };
	rg_autobuf struct rg_buf decoded = { 0 };
	EVP_MD_CTX *context = EVP_MD_CTX_new();
	size_t len = ED25519_SIGNATURE_SIZE;
	uint64_t big_endian_time = htobe64(time);

	append_signed_message(&message, text, key, time);
	rg_buf_append(&decoded, RG_SPAN_OF(key->id));
	if (key->type == RG_NOTE_COSIGNATURE)
		rg_buf_append(&decoded, RG_SPAN(&big_endian_time,
						sizeof(big_endian_time)));
	if (!context ||
	    EVP_DigestSignInit(context, NULL, NULL, NULL, key->key) <= 0 ||
	    EVP_DigestSign(context, rg_buf_reserve(&decoded, len), &len,
			   message.data, message.len) <= 0)
		rg_die("cannot sign with the key %s", key->name);
	EVP_MD_CTX_free(context);
	decoded.len += len;

	rg_buf_printf(line, SIGNATURE_MARK "%s ", key->name);
	rg_buf_append_base64(line, rg_buf_to_span(&decoded));
	rg_buf_append_str(line, "\n");
}

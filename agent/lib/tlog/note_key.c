// SPDX-License-Identifier: Apache-2.0
/* The keys of signed notes: verifier keys, and signing keys in files. */
#include <fcntl.h>
#include <openssl/evp.h>
#include <openssl/x509.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "lib/base/lines.h"
#include "lib/base/text.h"
#include "lib/fs/file.h"

#include "note.h"

#define ED25519_KEY_SIZE 32
#define KEY_NAME_MAX 255
#define KEY_FILE_MAX 1024
/* The signing key format of Go's note package and the tools built on it. */
#define PRIVATE_PREFIX "PRIVATE+KEY+"

static int set_name(struct rg_note_key *key, struct rg_span name)
{
	bool valid = name.len && name.len <= KEY_NAME_MAX && rg_is_utf8(name);

	for (size_t i = 0; i < name.len; i++)
		valid = valid && name.data[i] > ' ' && name.data[i] != '+';
	if (!valid)
		return rg_set_error(
			-EINVAL,
			"a key's name is 1 to %d bytes of text, with no space or \"+\"",
			KEY_NAME_MAX);
	key->name = rg_span_dup(name);
	return 0;
}

/* Encodes the type byte followed by the raw public key. */
static void encode_ed25519(const struct rg_note_key *key,
			   uint8_t typed_key[1 + ED25519_KEY_SIZE])
{
	size_t len = ED25519_KEY_SIZE;

	typed_key[0] = key->type;
	if (!EVP_PKEY_get_raw_public_key(key->key, typed_key + 1, &len))
		rg_die("cannot read an Ed25519 key");
}

static void set_ed25519_id(struct rg_note_key *key)
{
	uint8_t typed_key[1 + ED25519_KEY_SIZE], digest[RG_DIGEST_SIZE];
	const struct rg_span parts[] = { rg_span_from_str(key->name),
					 rg_span_from_str("\n"),
					 RG_SPAN_OF(typed_key) };

	encode_ed25519(key, typed_key);
	rg_sha256_parts(digest, parts, ARRAY_SIZE(parts));
	memcpy(key->id, digest, sizeof(key->id));
}

static int set_ed25519(struct rg_note_key *key, struct rg_span bytes,
		       bool is_private)
{
	key->key = (is_private ? EVP_PKEY_new_raw_private_key :
				 EVP_PKEY_new_raw_public_key)(
		EVP_PKEY_ED25519, NULL, bytes.data, bytes.len);
	if (!key->key)
		return rg_set_openssl_error(
			-EINVAL, "the key data is not an Ed25519 key");
	set_ed25519_id(key);
	return 0;
}

static int set_ecdsa(struct rg_note_key *key, struct rg_span spki)
{
	const uint8_t *end = spki.data;
	uint8_t digest[RG_DIGEST_SIZE];

	key->key = d2i_PUBKEY(NULL, &end, (long)spki.len);
	if (!key->key || end != spki.data + spki.len ||
	    !EVP_PKEY_is_a(key->key, "EC"))
		return rg_set_openssl_error(-EINVAL,
					    "the key data is not an ECDSA key");
	rg_sha256(digest, spki);
	memcpy(key->id, digest, sizeof(key->id));
	return 0;
}

/* Parses NAME+ID+BASE64, and checks the ID against the name and the key. */
static int parse_key(struct rg_note_key *key, struct rg_span text,
		     bool is_private)
{
	rg_autobuf struct rg_buf typed_key = { 0 };
	rg_autobuf struct rg_buf id = { 0 };
	struct rg_span name, hex, bytes;
	int err;

	if (!rg_span_split(&text, '+', &name) ||
	    !rg_span_split(&text, '+', &hex) || rg_buf_decode_hex(&id, hex) ||
	    rg_buf_decode_base64(&typed_key, text) || !typed_key.len)
		return rg_set_error(
			-EINVAL,
			"the key does not have the form NAME+ID+BASE64");
	err = set_name(key, name);
	if (err)
		return err;
	key->type = typed_key.data[0];
	bytes = RG_SPAN(typed_key.data + 1, typed_key.len - 1);
	if (key->type == RG_NOTE_ED25519 || key->type == RG_NOTE_COSIGNATURE)
		err = set_ed25519(key, bytes, is_private);
	else if (key->type == RG_NOTE_ECDSA && !is_private)
		err = set_ecdsa(key, bytes);
	else
		err = rg_set_error(-EINVAL, "key type %u is not supported",
				   key->type);
	if (!err && !rg_span_equal(rg_buf_to_span(&id), RG_SPAN_OF(key->id)))
		return rg_set_error(
			-EINVAL,
			"the key's ID does not match its name and key data");
	return err;
}

int rg_note_key_parse(struct rg_note_key *key, struct rg_span vkey)
{
	*key = (struct rg_note_key){ 0 };
	if (rg_span_skip_prefix(&vkey, PRIVATE_PREFIX))
		return rg_set_error(
			-EINVAL,
			"the key is a signing key; give its verifier key");
	return parse_key(key, vkey, false);
}

int rg_note_key_load(struct rg_note_key *key, const char *path,
		     enum rg_note_key_type type)
{
	rg_autobuf struct rg_buf normalized = { 0 };
	rg_autobuf struct rg_buf file = { 0 };
	struct rg_span text, line;
	int err;

	*key = (struct rg_note_key){ 0 };
	err = rg_file_read(path, KEY_FILE_MAX, &file);
	if (err)
		return err;
	rg_buf_normalize_lines(&normalized, rg_buf_to_span(&file));
	text = rg_buf_to_span(&normalized);
	if (!rg_span_split(&text, '\n', &line) ||
	    !rg_span_skip_prefix(&line, PRIVATE_PREFIX))
		return rg_set_error(-EINVAL, "%s does not hold a signing key",
				    path);
	err = parse_key(key, line, true);
	if (!err && key->type != type)
		err = rg_set_error(-EINVAL,
				   "a log and a witness cannot share a key");
	return err ? rg_prefix_error(err, "%s", path) : 0;
}

static void format_key(struct rg_buf *out, const struct rg_note_key *key,
		       struct rg_span typed_key)
{
	rg_buf_printf(out, "%s+%s+", key->name, RG_HEX(key->id));
	rg_buf_append_base64(out, typed_key);
}

static int create_key_file(struct rg_note_key *key, const char *path,
			   enum rg_note_key_type type, const char *name)
{
	rg_autobuf struct rg_buf typed_key = { 0 };
	rg_autobuf struct rg_buf text = { 0 };
	rg_autoclose int fd = -1;
	int err;

	*key = (struct rg_note_key){ .type = type };
	rg_get_random_bytes(rg_buf_reserve(&typed_key, 1 + ED25519_KEY_SIZE),
			    1 + ED25519_KEY_SIZE);
	typed_key.len = 1 + ED25519_KEY_SIZE;
	typed_key.data[0] = type;
	err = set_name(key, rg_span_from_str(name));
	if (!err)
		err = set_ed25519(key,
				  RG_SPAN(typed_key.data + 1, ED25519_KEY_SIZE),
				  true);
	if (err)
		return err;
	rg_buf_append_str(&text, PRIVATE_PREFIX);
	format_key(&text, key, rg_buf_to_span(&typed_key));
	rg_buf_append_str(&text, "\n");

	/* O_EXCL reserves @path, so that an existing key is never replaced. */
	fd = open(path, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0600);
	if (fd < 0)
		return rg_set_system_error("cannot create %s", path);
	err = rg_file_replace(path, rg_buf_to_span(&text), 0600);
	if (err)
		unlink(path);
	return err;
}

int rg_note_key_load_or_create(struct rg_note_key *key, const char *path,
			       enum rg_note_key_type type, const char *name)
{
	int err = rg_note_key_load(key, path, type);

	if (err == -ENOENT)
		return create_key_file(key, path, type, name);
	if (!err && strcmp(key->name, name) != 0)
		return rg_set_error(-EEXIST,
				    "%s is the key of %s; name a new file",
				    path, key->name);
	return err;
}

void rg_note_key_format(struct rg_buf *out, const struct rg_note_key *key)
{
	uint8_t typed_key[1 + ED25519_KEY_SIZE];

	encode_ed25519(key, typed_key);
	format_key(out, key, RG_SPAN_OF(typed_key));
}

void rg_note_key_free(struct rg_note_key *key)
{
	free(key->name);
	EVP_PKEY_free(key->key);
	*key = (struct rg_note_key){ 0 };
}

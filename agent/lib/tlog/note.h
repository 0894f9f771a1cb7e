/* SPDX-License-Identifier: Apache-2.0 */
/*
 * C2SP signed notes (c2sp.org/signed-note): a text followed by signature lines.
 * A verifier key, or vkey, is a public key in the form NAME+ID+BASE64.
 */
#ifndef RELGATE_TLOG_NOTE_H
#define RELGATE_TLOG_NOTE_H

#include "lib/crypto/crypto.h"

#define RG_NOTE_MAX (256 * 1024)
#define RG_NOTE_MAX_SIGNATURES 100
#define RG_NOTE_KEY_ID_SIZE 4

/* The values are the signature type bytes of the specification. */
enum rg_note_key_type {
	RG_NOTE_ED25519 = 1,
	RG_NOTE_ECDSA = 2,
	RG_NOTE_COSIGNATURE = 4, /* a witness's timestamped Ed25519 signature */
};

struct rg_note_key {
	char *name;
	uint8_t id[RG_NOTE_KEY_ID_SIZE];
	enum rg_note_key_type type;
	EVP_PKEY *key;
};

#define rg_autokey RG_CLEANUP(rg_note_key_free)

/**
 * rg_note_key_parse() - parse a verifier key
 * @key: receives the key; free it on failure too
 * @vkey: the text NAME+ID+BASE64
 *
 * Return: 0 or -EINVAL.
 */
int rg_note_key_parse(struct rg_note_key *key, struct rg_span vkey);

/**
 * rg_note_key_load() - read an Ed25519 signing key from a file
 * @key: receives the key; free it on failure too
 * @path: the key file
 * @type: the type that the key must have
 *
 * Return: 0, -EINVAL, or an error of rg_file_read().
 */
int rg_note_key_load(struct rg_note_key *key, const char *path,
		     enum rg_note_key_type type);

/**
 * rg_note_key_load_or_create() - load a signing key, or create it
 * @key: receives the key; free it on failure too
 * @path: the key file, which is created with mode 0600 if it is missing
 * @type: RG_NOTE_ED25519 or RG_NOTE_COSIGNATURE
 * @name: the name that the key must have
 *
 * Return: 0, -EEXIST if @path has a key of another name, an error of
 * rg_note_key_load(), or the errno of creating the file.
 */
int rg_note_key_load_or_create(struct rg_note_key *key, const char *path,
			       enum rg_note_key_type type, const char *name);

/**
 * rg_note_key_format() - append the verifier key of an Ed25519 key
 * @out: the output buffer
 * @key: a public or signing key
 */
void rg_note_key_format(struct rg_buf *out, const struct rg_note_key *key);

/**
 * rg_note_key_free() - free a key's members and zero it
 * @key: the key, which may already be zeroed
 */
void rg_note_key_free(struct rg_note_key *key);

struct rg_note {
	struct rg_span text; /* the signed part, with its final newline */
	struct rg_span signatures; /* one on each line */
};

/**
 * rg_note_parse() - split a signed note into its text and signature lines
 * @note: receives spans that point into @bytes
 * @bytes: the untrusted note; no signature is verified
 *
 * Return: 0 or -EBADMSG.
 */
int rg_note_parse(struct rg_note *note, struct rg_span bytes);

/**
 * rg_note_verify() - verify every signature of one key
 * @note: a parsed note
 * @key: selects the signature lines, by name and ID
 * @time: receives the latest cosignature's POSIX time; 0 for other key types
 *
 * Return: 0, -ENOKEY if no line names @key, or -EACCES if any such line is
 * invalid.
 */
int rg_note_verify(const struct rg_note *note, const struct rg_note_key *key,
		   uint64_t *time);

/**
 * rg_note_find_valid_signature() - find the first valid signature of a key
 * @note: a parsed note
 * @key: the signer's key
 *
 * Return: the line with its newline, inside @note; or an empty span.
 */
struct rg_span rg_note_find_valid_signature(const struct rg_note *note,
					    const struct rg_note_key *key);

/**
 * rg_note_sign() - sign a note's text
 * @line: the buffer to append the signature line to
 * @text: the text, with its final newline
 * @key: an Ed25519 signing key
 * @time: the POSIX time of a cosignature; ignored for other key types
 */
void rg_note_sign(struct rg_buf *line, struct rg_span text,
		  const struct rg_note_key *key, uint64_t time);

#endif

// SPDX-License-Identifier: Apache-2.0
/* relgate inspect proof: checks a C2SP tlog-proof file of any log. */
#include <getopt.h>
#include <inttypes.h>
#include <stdio.h>

#include "lib/base/lines.h"
#include "lib/base/text.h"
#include "lib/fs/file.h"
#include "lib/tlog/checkpoint.h"

#include "inspect.h"

#define PROOF_MAX ((size_t)4 * RG_NOTE_MAX)

static void print_proof(const struct rg_proof *proof, bool json)
{
	const struct rg_checkpoint *checkpoint = &proof->checkpoint;
	rg_autofree char *origin = rg_span_dup(checkpoint->origin);
	rg_autobuf struct rg_buf escaped = { 0 };

	if (json) {
		rg_cli_print_json(
			json_pack("{sb ss sI sI ss}", "valid", true, "origin",
				  origin, "index", (json_int_t)proof->index,
				  "size", (json_int_t)checkpoint->revision.size,
				  "root", RG_HEX(checkpoint->revision.root)));
		return;
	}
	rg_buf_append_escaped(&escaped, checkpoint->origin);
	printf("valid: entry %" PRIu64 " of %" PRIu64 " in %s\n", proof->index,
	       checkpoint->revision.size, rg_buf_to_str(&escaped));
}

/*
 * The origin is printed but not checked, because in several public logs it
 * differs from the name of the key.
 */
static int check_proof(const char *path, const struct rg_note_key *key,
		       const uint8_t leaf[RG_DIGEST_SIZE], bool json)
{
	rg_autoproof struct rg_proof proof = { 0 };
	rg_autobuf struct rg_buf text = { 0 };
	rg_autobuf struct rg_buf file = { 0 };
	uint64_t time;
	int err;

	if (rg_file_read(path, PROOF_MAX, &file))
		return rg_cli_print_error(RG_EXIT_USAGE);
	rg_buf_normalize_lines(&text, rg_buf_to_span(&file));
	err = rg_proof_parse(&proof, rg_buf_to_span(&text));
	if (err)
		return inspect_print_failure(rg_prefix_error(err, "%s", path),
					     json);
	err = rg_note_verify(&proof.checkpoint.note, key, &time);
	if (err)
		return inspect_print_failure(
			rg_prefix_error(err, "the checkpoint"), json);
	err = rg_inclusion_verify(&proof.checkpoint.revision, proof.index, leaf,
				  &proof.path);
	if (err)
		return inspect_print_failure(err, json);
	print_proof(&proof, json);
	return RG_EXIT_SUCCESS;
}

static int inspect_proof(int argc, char **argv)
{
	static const struct option options[] = {
		{ "key", required_argument, NULL, 'k' },
		{ "leaf-hash", required_argument, NULL, 'l' },
		{ "json", no_argument, NULL, 'j' },
		{ 0 },
	};
	rg_autokey struct rg_note_key key = { 0 };
	rg_autobuf struct rg_buf leaf = { 0 };
	const char *vkey = NULL, *hex = NULL;
	bool json = false;
	int option;

	while ((option = getopt_long(argc, argv, "", options, NULL)) != -1) {
		if (option == 'k')
			vkey = optarg;
		else if (option == 'l')
			hex = optarg;
		else if (option == 'j')
			json = true;
		else
			return rg_cli_print_usage(NULL);
	}
	if (!vkey || !hex || argc - optind != 1)
		return rg_cli_print_usage(
			"give --key, --leaf-hash and one proof");
	if (rg_note_key_parse(&key, rg_span_from_str(vkey)))
		return rg_cli_print_usage("--key: %s", rg_get_error());
	if (key.type == RG_NOTE_COSIGNATURE)
		return rg_cli_print_usage(
			"--key: expected a log's key, got a witness's key");
	if (rg_buf_decode_hex(&leaf, rg_span_from_str(hex)) ||
	    leaf.len != RG_DIGEST_SIZE)
		return rg_cli_print_usage("--leaf-hash takes 64 hex digits");
	return check_proof(argv[optind], &key, leaf.data, json);
}

const struct rg_command inspect_proof_command = {
	"proof",
	inspect_proof,
	"--key VKEY --leaf-hash HEX [--json] FILE",
	"Check a C2SP tlog-proof file against a log's key.",
	"  --key VKEY       the log's verifier key, NAME+ID+BASE64: Ed25519 or ECDSA\n"
	"  --leaf-hash HEX  the SHA-256 of a zero byte and the entry\n",
};

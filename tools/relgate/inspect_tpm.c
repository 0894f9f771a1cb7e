// SPDX-License-Identifier: Apache-2.0
/* relgate inspect eventlog and quote: replay a boot log, or verify a quote. */
#include <getopt.h>
#include <stdio.h>

#include <openssl/pem.h>

#include "lib/base/lines.h"
#include "lib/base/text.h"
#include "lib/evidence/quote.h"
#include "lib/evidence/tcg_log.h"
#include "lib/fs/file.h"

#include "inspect.h"

#define PART_MAX ((size_t)256 * 1024)

/* Appends the PCRs to the array @json, or prints them if it is NULL. */
static void print_bank(const struct rg_bank *bank, json_t *json)
{
	for (unsigned int i = 0; i < RG_PCR_COUNT; i++) {
		char hex[2 * RG_PCR_SIZE_MAX + 1];

		if (!(bank->listed & 1U << i))
			continue;
		rg_format_hex(hex, RG_SPAN(bank->values[i], bank->hash->size));
		if (json)
			json_array_append_new(
				json, json_pack("{ss si ss}", "bank",
						bank->hash->name, "index", i,
						"value", hex));
		else
			printf("%s %u %s\n", bank->hash->name, i, hex);
	}
}

/* SHA-256 comes first, because release digests are computed from that bank. */
static void print_pcrs(const struct rg_pcrs *pcrs, bool as_json)
{
	const struct rg_bank *first = rg_pcrs_find(pcrs, TPM2_ALG_SHA256);
	json_t *json = as_json ? json_array() : NULL;

	if (first)
		print_bank(first, json);
	for (size_t i = 0; i < pcrs->count; i++)
		if (&pcrs->banks[i] != first)
			print_bank(&pcrs->banks[i], json);
	if (json)
		rg_cli_print_json(json_pack("{so}", "pcrs", json));
}

static int inspect_eventlog(int argc, char **argv)
{
	static const struct option options[] = {
		{ "json", no_argument, NULL, 'j' },
		{ 0 },
	};
	rg_autobuf struct rg_buf log = { 0 };
	struct rg_pcrs pcrs;
	bool json = false;
	int option;

	while ((option = getopt_long(argc, argv, "", options, NULL)) != -1) {
		if (option != 'j')
			return rg_cli_print_usage(NULL);
		json = true;
	}
	if (argc - optind != 1)
		return rg_cli_print_usage("give one boot log");
	if (rg_file_read(argv[optind], RG_TCG_LOG_MAX, &log))
		return rg_cli_print_error(RG_EXIT_USAGE);
	if (rg_tcg_log_replay(rg_buf_to_span(&log), &pcrs)) {
		rg_prefix_error(-EBADMSG, "%s", argv[optind]);
		return rg_cli_print_error(RG_EXIT_USAGE);
	}
	print_pcrs(&pcrs, json);
	return RG_EXIT_SUCCESS;
}

const struct rg_command inspect_eventlog_command = {
	"eventlog",
	inspect_eventlog,
	"[--json] FILE",
	"Replay a TCG boot log, and print BANK INDEX HEX for each PCR it extends.",
	"Linux has the log in /sys/kernel/security/tpm0/binary_bios_measurements.\n",
};

/* The inputs of "inspect quote", in the order of its options. */
enum part {
	PART_AK,
	PART_ATTEST,
	PART_SIGNATURE,
	PART_PCRS,
	PART_NONCE,
	PART_COUNT
};

struct quote_parts {
	const char *arguments[PART_COUNT];
	struct rg_buf bytes[PART_COUNT];
	EVP_PKEY *key;
};

static void quote_parts_free(struct quote_parts *parts)
{
	for (size_t i = 0; i < PART_COUNT; i++)
		rg_buf_free(&parts->bytes[i]);
	EVP_PKEY_free(parts->key);
}

static int read_parts(struct quote_parts *parts, struct rg_pcrs *pcrs)
{
	struct rg_span nonce = rg_span_from_str(parts->arguments[PART_NONCE]);
	struct rg_buf *pem = &parts->bytes[PART_AK];
	int err = 0;
	BIO *in;

	for (size_t i = 0; !err && i < PART_NONCE; i++)
		err = rg_file_read(parts->arguments[i], PART_MAX,
				   &parts->bytes[i]);
	if (err)
		return err;
	rg_span_skip_prefix(&nonce, "0x");
	if (rg_buf_decode_hex(&parts->bytes[PART_NONCE], nonce))
		return rg_prefix_error(-EINVAL, "--nonce");
	if (rg_pcrs_parse(pcrs, rg_buf_to_span(&parts->bytes[PART_PCRS])))
		return rg_prefix_error(-EINVAL, "%s",
				       parts->arguments[PART_PCRS]);
	in = BIO_new_mem_buf(rg_buf_to_str(pem), (int)pem->len);
	parts->key = PEM_read_bio_PUBKEY(in, NULL, NULL, "");
	BIO_free(in);
	if (!parts->key)
		return rg_set_error(-EINVAL, "%s holds no public key in PEM",
				    parts->arguments[PART_AK]);
	return 0;
}

static int inspect_quote(int argc, char **argv)
{
	static const struct option options[] = {
		{ "ak", required_argument, NULL, PART_AK },
		{ "attest", required_argument, NULL, PART_ATTEST },
		{ "signature", required_argument, NULL, PART_SIGNATURE },
		{ "pcrs", required_argument, NULL, PART_PCRS },
		{ "nonce", required_argument, NULL, PART_NONCE },
		{ "json", no_argument, NULL, 'j' },
		{ 0 },
	};
	RG_CLEANUP(quote_parts_free) struct quote_parts parts = { 0 };
	struct rg_tpm_signed_attest quote;
	struct rg_pcrs pcrs;
	bool json = false;
	int option, err;

	while ((option = getopt_long(argc, argv, "", options, NULL)) != -1) {
		if (option == 'j')
			json = true;
		else if (option < PART_COUNT)
			parts.arguments[option] = optarg;
		else
			return rg_cli_print_usage(NULL);
	}
	for (size_t i = 0; i < PART_COUNT; i++)
		if (!parts.arguments[i])
			return rg_cli_print_usage("--%s is missing",
						  options[i].name);
	if (optind != argc)
		return rg_cli_print_usage("\"%s\" belongs to no option",
					  argv[optind]);
	if (read_parts(&parts, &pcrs))
		return rg_cli_print_error(RG_EXIT_USAGE);

	quote.attest = rg_buf_to_span(&parts.bytes[PART_ATTEST]);
	quote.signature = rg_buf_to_span(&parts.bytes[PART_SIGNATURE]);
	err = rg_quote_verify(&quote, parts.key,
			      rg_buf_to_span(&parts.bytes[PART_NONCE]), &pcrs);
	if (err)
		return inspect_print_failure(err, json);
	if (json)
		rg_cli_print_json(json_pack("{sb}", "valid", true));
	else
		puts("valid: the key signed this nonce and exactly these PCRs");
	return RG_EXIT_SUCCESS;
}

const struct rg_command inspect_quote_command = {
	"quote",
	inspect_quote,
	"--ak PEM --attest FILE --signature FILE --nonce HEX --pcrs FILE [--json]",
	"Check a TPM 2.0 quote against a list of PCR values.",
	"  --ak PEM          the attestation key, RSA or ECDSA\n"
	"  --attest FILE     the TPMS_ATTEST, as from tpm2_quote --message\n"
	"  --signature FILE  the TPMT_SIGNATURE, as from tpm2_quote --signature\n"
	"  --nonce HEX       the qualifying data; may be empty\n"
	"  --pcrs FILE       lines of BANK INDEX HEX: exactly the PCRs quoted\n",
};

// SPDX-License-Identifier: Apache-2.0
/* relgate-image enrol: issues an identity certificate for a TPM and logs it. */
#include <getopt.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <tss2/tss2_tctildr.h>

#include "lib/base/text.h"
#include "tools/lib/publish.h"

#include "endorse.h"
#include "image.h"

#define DAY_SECONDS (24 * 3600)
#define DAYS_MAX 36500

/* Indexes into enrol.values. The required options come first. */
enum {
	OPTION_TRUST,
	OPTION_AUTHORITY,
	OPTION_AUTHORITY_KEY,
	OPTION_LOG,
	OPTION_LOG_KEY,
	OPTION_TCTI,
	OPTION_CHAIN,
	OPTION_DAYS,
	OPTION_JSON
};
#define REQUIRED_OPTION_COUNT OPTION_TCTI

struct enrol {
	const char *values[OPTION_JSON + 1];
	uint64_t days;
	struct rg_trust *trust;
	struct signer authority;
	STACK_OF(X509) * intermediates;

	TSS2_TCTI_CONTEXT *tcti;
	struct rg_tpm tpm;
	struct endorsement endorsement;
	struct rg_buf certificate;
	struct rg_identity identity;
};

static void enrol_free(struct enrol *enrol)
{
	rg_buf_free(&enrol->certificate);
	X509_free(enrol->endorsement.chain[0]);
	rg_tpm_close(&enrol->tpm);
	if (enrol->tcti)
		Tss2_TctiLdr_Finalize(&enrol->tcti);
	sk_X509_pop_free(enrol->intermediates, X509_free);
	signer_free(&enrol->authority);
	rg_trust_free(enrol->trust);
}

static int parse_options(struct enrol *enrol, int argc, char **argv)
{
	static const struct option options[] = {
		{ "trust", required_argument, NULL, OPTION_TRUST },
		{ "authority", required_argument, NULL, OPTION_AUTHORITY },
		{ "authority-key", required_argument, NULL,
		  OPTION_AUTHORITY_KEY },
		{ "log", required_argument, NULL, OPTION_LOG },
		{ "log-key", required_argument, NULL, OPTION_LOG_KEY },
		{ "tcti", required_argument, NULL, OPTION_TCTI },
		{ "chain", required_argument, NULL, OPTION_CHAIN },
		{ "days", required_argument, NULL, OPTION_DAYS },
		{ "json", no_argument, NULL, OPTION_JSON },
		{ 0 },
	};
	int option;

	while ((option = getopt_long(argc, argv, "", options, NULL)) != -1) {
		if (option > OPTION_JSON)
			return rg_cli_print_usage(NULL);
		enrol->values[option] = optarg ?: "";
	}
	if (optind < argc)
		return rg_cli_print_usage("unexpected argument \"%s\"",
					  argv[optind]);
	for (option = 0; option < REQUIRED_OPTION_COUNT; option++)
		if (!enrol->values[option])
			return rg_cli_print_usage("--%s is needed",
						  options[option].name);
	if (rg_parse_uint(rg_span_from_str(enrol->values[OPTION_DAYS]),
			  DAYS_MAX, &enrol->days) ||
	    !enrol->days)
		return rg_cli_print_usage("--days takes a number from 1 to %d",
					  DAYS_MAX);
	return RG_EXIT_SUCCESS;
}

static int load_files(struct enrol *enrol)
{
	int ret = rg_trust_load(enrol->values[OPTION_TRUST], &enrol->trust);

	enrol->intermediates = sk_X509_new_null();
	if (!ret)
		ret = signer_load(&enrol->authority,
				  enrol->values[OPTION_AUTHORITY],
				  enrol->values[OPTION_AUTHORITY_KEY]);
	if (ret || !enrol->values[OPTION_CHAIN])
		return ret;
	return certificates_load(enrol->values[OPTION_CHAIN],
				 enrol->intermediates);
}

static int open_tpm(struct enrol *enrol)
{
	setenv("TSS2_LOG", "all+none", 0);
	if (Tss2_TctiLdr_Initialize(enrol->values[OPTION_TCTI], &enrol->tcti))
		return rg_set_error(-ENODEV, "found no TPM at %s; check --tcti",
				    enrol->values[OPTION_TCTI]);
	return rg_tpm_open(&enrol->tpm, enrol->tcti);
}

/*
 * Also verifies the certificate as a device will, so no invalid one is logged.
 */
static int issue_certificate(struct enrol *enrol)
{
	const uint64_t now = time(NULL);
	const struct rg_enrolment enrolment = {
		.attestation_key = rg_buf_to_span(&enrol->tpm.attestation_key),
		.chain = enrol->endorsement.chain,
		.chain_count = enrol->endorsement.count,
		.now = now,
		.expires = now + enrol->days * DAY_SECONDS,
	};
	rg_auto_verifier struct rg_verifier *verifier =
		rg_verifier_new(enrol->trust);
	const int ret =
		rg_identity_issue(&enrolment, enrol->authority.certificate,
				  enrol->authority.key, &enrol->certificate);

	if (ret)
		return ret;
	return rg_identity_verify(rg_buf_to_span(&enrol->certificate),
				  enrolment.attestation_key, verifier,
				  &enrol->identity);
}

static int publish_identity(const struct enrol *enrol)
{
	struct rg_tlog_entry entry = {
		.kind = RG_TLOG_ENTRY_IDENTITY,
		.expires = enrol->identity.expires,
		.certificate = rg_buf_to_span(&enrol->certificate),
	};
	struct rg_revision revision;

	memcpy(entry.digest, enrol->identity.digest, RG_DIGEST_SIZE);
	return rg_log_publish(enrol->values[OPTION_LOG],
			      enrol->values[OPTION_LOG_KEY], &entry, 1,
			      &revision);
}

static void print_result(const struct enrol *enrol)
{
	const struct rg_identity *identity = &enrol->identity;
	const char *kind = rg_root_kind_get_name(identity->root_kind);
	const char *expires = RG_TIME_TEXT(identity->expires);
	char name[RG_NODE_NAME_SIZE];

	rg_identity_format_name(name, identity->digest);
	if (enrol->values[OPTION_JSON])
		rg_cli_print_json(
			json_pack("{ssssssss}", "node", name, "identity",
				  RG_HEX(identity->digest), "rootOfTrust", kind,
				  "expires", expires));
	else
		printf("Enrolled node %s, with a %s TPM, until %s.\n", name,
		       kind, expires);
}

int run_enrol_command(int argc, char **argv)
{
	RG_CLEANUP(enrol_free)
	struct enrol enrol = {
		.values = { [OPTION_TCTI] = "device:/dev/tpmrm0",
			    [OPTION_DAYS] = "365" },
	};
	int ret = parse_options(&enrol, argc, argv);

	if (ret)
		return ret;
	if (load_files(&enrol) || open_tpm(&enrol))
		return rg_cli_print_error(RG_EXIT_USAGE);
	ret = endorsement_verify_tpm(&enrol.tpm, enrol.trust,
				     enrol.intermediates, &enrol.endorsement);
	if (ret || issue_certificate(&enrol))
		return rg_cli_print_error(RG_EXIT_FAILURE);
	if (publish_identity(&enrol))
		return rg_cli_print_error(RG_EXIT_USAGE);
	print_result(&enrol);
	return RG_EXIT_SUCCESS;
}

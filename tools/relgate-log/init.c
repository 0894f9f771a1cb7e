// SPDX-License-Identifier: Apache-2.0
/* relgate-log init: creates a log, or changes its witnesses. */
#include <getopt.h>
#include <stdio.h>

#include "lib/base/text.h"
#include "tools/lib/publish.h"

#include "log.h"

static int run_init(int argc, char **argv)
{
	static const struct option options[] = {
		{ "key", required_argument, NULL, 'k' },
		{ "origin", required_argument, NULL, 'o' },
		{ "witness", required_argument, NULL, 'w' },
		{ "quorum", required_argument, NULL, 'q' },
		{ 0 },
	};
	const char *key_path = NULL, *origin = NULL, *quorum_text = NULL;
	struct rg_log_witnesses witnesses = { 0 };
	rg_autobuf struct rg_buf vkey = { 0 };
	int option, err;

	while ((option = getopt_long(argc, argv, "", options, NULL)) != -1) {
		if (option == 'k')
			key_path = optarg;
		else if (option == 'o')
			origin = optarg;
		else if (option == 'q')
			quorum_text = optarg;
		else if (option != 'w')
			return rg_cli_print_usage(NULL);
		else if (witnesses.count < RG_LOG_WITNESSES_MAX)
			witnesses.items[witnesses.count++] = optarg;
		else
			return rg_cli_print_usage(
				"a log has at most %d witnesses",
				RG_LOG_WITNESSES_MAX);
	}
	if (!key_path || !origin || argc - optind != 1)
		return rg_cli_print_usage(
			"give --key, --origin and one directory");
	witnesses.quorum = witnesses.count;
	if (quorum_text &&
	    rg_parse_uint(rg_span_from_str(quorum_text), RG_LOG_WITNESSES_MAX,
			  &witnesses.quorum))
		return rg_cli_print_usage("--quorum: %s", rg_get_error());

	err = rg_log_create(argv[optind], key_path, origin,
			    witnesses.count || quorum_text ? &witnesses : NULL,
			    &vkey);
	if (err)
		return report_failure(err);
	puts(rg_buf_to_str(&vkey));
	return RG_EXIT_SUCCESS;
}

const struct rg_command init_command = {
	"init",
	run_init,
	"--key FILE --origin NAME [--witness 'VKEY URL']... [--quorum N] DIRECTORY",
	"Make an empty log, and print its verifier key.",
	"Run it again on the same directory to replace the witnesses or the quorum.\n\n"
	"  --key FILE            the signing key, outside DIRECTORY; made for a new log\n"
	"  --origin NAME         the log's name, such as log.example.com/prod\n"
	"  --witness 'VKEY URL'  ask this witness to cosign each checkpoint\n"
	"  --quorum N            how many must do so; all by default\n",
};

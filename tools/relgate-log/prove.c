// SPDX-License-Identifier: Apache-2.0
/* relgate-log prove: prints an entry's inclusion proof, built from tiles. */
#include <getopt.h>
#include <stdio.h>

#include "log.h"

static int run_prove(int argc, char **argv)
{
	static const struct option options[] = {
		{ "trust", required_argument, NULL, 't' },
		{ 0 },
	};
	rg_autoproof struct rg_proof proof = { 0 };
	auto_reader struct reader reader = { 0 };
	rg_autobuf struct rg_buf text = { 0 };
	const char *trust_path = NULL;
	struct rg_tlog_entry entry;
	int option, err;

	while ((option = getopt_long(argc, argv, "", options, NULL)) != -1) {
		if (option != 't')
			return rg_cli_print_usage(NULL);
		trust_path = optarg;
	}
	if (argc - optind != 2)
		return rg_cli_print_usage("give a log and an entry's name");
	err = rg_tlog_entry_parse_name(&entry,
				       rg_span_from_str(argv[optind + 1]));
	if (!err)
		err = reader_open(&reader, argv[optind], trust_path);
	if (!err)
		err = reader_check(&reader) ?:
			      reader_find(&reader, &entry, &proof);
	if (err)
		return report_failure(err);
	rg_proof_format(&text, &proof);
	fputs(rg_buf_to_str(&text), stdout);
	return RG_EXIT_SUCCESS;
}

const struct rg_command prove_command = {
	"prove",
	run_prove,
	"[--trust FILE] LOG KIND:HEX",
	"Print a C2SP tlog-proof for the latest entry of that name.",
	"LOG is a directory or a URL. The proof's extra data is the entry.\n\n"
	"  --trust FILE  check the log's signature and its witnesses\n",
};

// SPDX-License-Identifier: Apache-2.0
/* relgate report: show, verify and list saved reports. */
#include <getopt.h>
#include <unistd.h>

#include "lib/fs/file.h"
#include "lib/render/render.h"

#include "commands.h"
#include "device.h"

struct options {
	const char *path;
	const char *trust;
	const char *output;
	enum rg_report_style style;
	bool json;
	bool strict;
};

static int parse_options(int argc, char **argv, const char *short_options,
			 const struct option *long_options,
			 struct options *options)
{
	int option, style_count = 0;

	while ((option = getopt_long(argc, argv, short_options, long_options,
				     NULL)) != -1) {
		style_count += option == 'f' || option == 'H' || option == 'j';
		if (option == 't')
			options->trust = optarg;
		else if (option == 'o')
			options->output = optarg;
		else if (option == 'f')
			options->style = RG_REPORT_FULL;
		else if (option == 'H')
			options->style = RG_REPORT_HTML;
		else if (option == 'j')
			options->json = true;
		else if (option == 's')
			options->strict = true;
		else
			return rg_cli_print_usage(NULL);
	}
	if (style_count > 1)
		return rg_cli_print_usage("choose one form of output");
	if (argc - optind > 1 && options->style == RG_REPORT_HTML)
		return rg_cli_print_usage(
			"name one report, and the page with --output FILE");
	if (argc - optind != 1)
		return rg_cli_print_usage("name one report");
	options->path = argv[optind];
	return RG_EXIT_SUCCESS;
}

struct show_context {
	const struct options *options;
	struct rg_report *report;
	enum rg_report_verification_status verification;
};

static int write_output(int fd, const void *data)
{
	const struct show_context *context = data;
	FILE *out;
	bool failed;

	if (context->options->json)
		return rg_report_write(context->report, fd);
	out = fdopen(dup(fd), "w");
	if (!out)
		return rg_set_system_error("cannot write the report");
	rg_report_print(out, context->report, context->options->style,
			context->verification);
	failed = ferror(out);
	return fclose(out) || failed ?
		       rg_set_system_error("cannot write the report") :
		       0;
}

/* Returns an exit status. On failure, rg_get_error() has the reason. */
static int verify_report(struct rg_report *report,
			 const struct options *options)
{
	struct rg_trust *trust = NULL;
	int err;

	/* An unattested report fails under any trust file, so it needs none. */
	if ((options->trust ||
	     json_is_true(json_object_get(rg_report_get_json(report),
					  "attested"))) &&
	    device_load_trust(options->trust, &trust))
		return RG_EXIT_USAGE;
	err = rg_report_verify(report, trust);
	rg_trust_free(trust);
	return err ? RG_EXIT_FAILURE : RG_EXIT_SUCCESS;
}

static int run_show(int argc, char **argv)
{
	static const struct option long_options[] = {
		{ "full", no_argument, NULL, 'f' },
		{ "html", no_argument, NULL, 'H' },
		{ "json", no_argument, NULL, 'j' },
		{ "output", required_argument, NULL, 'o' },
		{ "trust", required_argument, NULL, 't' },
		{},
	};
	rg_autoreport struct rg_report *report = NULL;
	struct options options = {};
	struct show_context context = { &options, NULL, RG_REPORT_UNCHECKED };
	int status = parse_options(argc, argv, "o:", long_options, &options);

	if (status)
		return status;
	if (rg_file_check_distinct(options.output, options.path) ||
	    rg_file_check_distinct(options.output, options.trust) ||
	    rg_report_load(options.path,
			   options.trust || options.json ? RG_REPORT_TO_VERIFY :
							   RG_REPORT_TO_PRINT,
			   &report))
		return rg_cli_print_error(RG_EXIT_USAGE);
	context.report = report;
	if (options.trust) {
		status = verify_report(report, &options);
		context.verification = status ? RG_REPORT_REJECTED :
						RG_REPORT_VERIFIED;
	}
	/* The JSON output has no field for a failed verification. */
	if (status == RG_EXIT_USAGE || (status && options.json))
		return rg_cli_print_error(status);
	/* The JSON has the file's warnings, which may be outdated or edited. */
	if (options.json &&
	    !json_equal(rg_report_get_warnings(report),
			json_object_get(rg_report_get_json(report),
					"warnings")))
		warnings_log(rg_report_get_warnings(report), NULL);
	if (status && options.output)
		rg_warn("%s: not verified: %s", options.path, rg_get_error());
	if (options.output ?
		    rg_file_replace_with_callback(options.output, write_output,
						  &context, 0600) :
		    write_output(STDOUT_FILENO, &context))
		return rg_cli_print_error(RG_EXIT_FAILURE);
	return status;
}

static int run_verify(int argc, char **argv)
{
	static const struct option long_options[] = {
		{ "json", no_argument, NULL, 'j' },
		{ "strict", no_argument, NULL, 's' },
		{ "trust", required_argument, NULL, 't' },
		{},
	};
	rg_autoreport struct rg_report *report = NULL;
	struct options options = {};
	const json_t *json, *warnings, *warning;
	int status = parse_options(argc, argv, "", long_options, &options);
	size_t i;

	if (status)
		return status;
	if (rg_report_load(options.path, RG_REPORT_TO_VERIFY, &report))
		return rg_cli_print_error(RG_EXIT_USAGE);
	json = rg_report_get_json(report);
	status = verify_report(report, &options);
	if (status == RG_EXIT_USAGE)
		return rg_cli_print_error(status);
	if (!status && options.strict &&
	    !json_is_true(json_object_get(json, "allCandidatesAccounted")))
		status = rg_set_error(RG_EXIT_FAILURE,
				      "a candidate's NACK is missing");
	if (status && options.json) {
		rg_cli_print_json(json_pack("{sbss}", "verified", false,
					    "reason", rg_get_error()));
		return status;
	}
	if (status)
		return rg_cli_print_error(rg_prefix_error(
			status, "%s: not verified", options.path));

	warnings = rg_report_get_warnings(report);
	if (options.json) {
		rg_cli_print_json(json_pack(
			"{sb sO sO sO}", "verified", true, "request",
			json_object_get(json, "request"), "time",
			json_object_get(json, "time"), "warnings", warnings));
		return RG_EXIT_SUCCESS;
	}
	printf("Verified: the signed evidence gives exactly this report, as of %s.\n",
	       json_string_value(json_object_get(json, "time")));
	json_array_foreach(warnings, i, warning)
		printf("Warning: %s\n",
		       json_string_value(json_object_get(warning, "message")));
	return RG_EXIT_SUCCESS;
}

static int run_report(int argc, char **argv)
{
	const struct rg_command commands[] = {
		{ "show", run_show,
		  "[--full | --html | --json] [--trust FILE] [-o FILE] REPORT",
		  "Show where a request's data went",
		  "  --full             every header, and whole values\n"
		  "  --html             one self-contained page\n"
		  "  --json             the report itself\n"
		  "  --trust FILE       verify the report first\n"
		  "  -o, --output FILE  write there, with mode 0600\n" },
		{ "verify", run_verify,
		  "[--trust FILE] [--strict] [--json] REPORT",
		  "Check a report against its signed evidence, offline",
		  "  --trust FILE  the trust file; by default $RELGATE_TRUST,\n"
		  "                or ~/.config/relgate/trust.yaml\n"
		  "  --strict      also fail if a candidate's NACK is missing\n"
		  "  --json        print the result as JSON\n" },
		report_list_command,
	};

	return rg_cli_dispatch(commands, ARRAY_SIZE(commands), argc, argv);
}

const struct rg_command report_command = {
	.name = "report",
	.run = run_report,
	.arguments = "COMMAND ...",
	.summary = "Show, verify or list saved reports",
};

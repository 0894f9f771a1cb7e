// SPDX-License-Identifier: Apache-2.0
/* relgate report list: summarizes reports, and the rate of missing NACKs. */
#include <dirent.h>
#include <fnmatch.h>
#include <getopt.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>
#include <unistd.h>

#include "lib/base/text.h"
#include "lib/report/report.h"

#include "commands.h"
#include "device.h"

struct listing {
	json_t **rows;
	size_t count;
	json_int_t nacks_expected;
	json_int_t nacks_missing;
	bool has_unreadable_file;
};

static json_int_t count_candidates(const json_t *report, const char *state)
{
	const json_t *candidates = json_object_get(report, "candidates"), *node;
	json_int_t count = 0;
	size_t i;

	json_array_foreach(candidates, i, node)
		count += rg_span_equal_str(
			rg_span_from_str(json_string_value(
				json_object_get(node, "state"))),
			state);
	return count;
}

static json_int_t count_items(const json_t *report, const char *list)
{
	return (json_int_t)json_array_size(json_object_get(report, list));
}

static json_t *new_escaped_string(const char *text)
{
	rg_autobuf struct rg_buf escaped = {};

	rg_buf_append_escaped(&escaped, rg_span_from_str(text));
	return json_string(rg_buf_to_str(&escaped));
}

static void add_file(struct listing *listing, const char *path)
{
	rg_autoreport struct rg_report *report = NULL;
	json_int_t missing, expected;
	const json_t *json;

	if (rg_report_load(path, RG_REPORT_TO_LIST, &report)) {
		rg_warn("%s", rg_get_error());
		listing->has_unreadable_file = true;
		return;
	}
	json = rg_report_get_json(report);
	missing = count_candidates(json, "missing");
	expected = missing + count_candidates(json, "nack");
	listing->nacks_missing += missing;
	listing->nacks_expected += expected;
	listing->rows = rg_realloc_array(listing->rows, listing->count + 1,
					 sizeof(json_t *));
	listing->rows[listing->count++] = json_pack(
		"{so so sb sb sI sI sI sI sI sO}", "file",
		new_escaped_string(path), "time",
		new_escaped_string(
			json_string_value(json_object_get(json, "time"))),
		"complete", rg_report_is_complete(report), "attested",
		json_is_true(json_object_get(json, "attested")), "toolCalls",
		count_items(json, "outboundCalls"), "workers",
		count_items(json, "attestations"), "stopped",
		count_items(json, "denied") +
			count_items(json, "refusedCalls") +
			count_items(json, "refusedWorkers"),
		"nacksDue", expected, "nacksMissing", missing, "warnings",
		rg_report_get_warnings(report));
}

static int is_report_name(const struct dirent *entry)
{
	return !fnmatch("*.json", entry->d_name, FNM_PERIOD);
}

/* Returns false if @path is not a directory that can be read. */
static bool add_directory(struct listing *listing, const char *path)
{
	rg_autofree struct dirent **entries = NULL;
	const int count = scandir(path, &entries, is_report_name, NULL);

	for (int i = 0; i < count; i++) {
		rg_autofree char *file =
			rg_asprintf("%s/%s", path, entries[i]->d_name);

		add_file(listing, file);
		free(entries[i]);
	}
	return count >= 0;
}

/* Adds one report, or those in a directory and its evidence subdirectory. */
static void add_path(struct listing *listing, const char *path)
{
	rg_autofree char *evidence =
		rg_asprintf("%s/" EVIDENCE_DIRECTORY, path);

	if (!add_directory(listing, path))
		add_file(listing, path);
	else if (!add_directory(listing, evidence) && errno != ENOENT &&
		 errno != ENOTDIR)
		add_file(listing, evidence);
}

static const char *get_string(const json_t *row, const char *name)
{
	return json_string_value(json_object_get(row, name));
}

static json_int_t get_integer(const json_t *row, const char *name)
{
	return json_integer_value(json_object_get(row, name));
}

static int compare_rows(const void *left, const void *right)
{
	const json_t *a = *(json_t *const *)left, *b = *(json_t *const *)right;

	return strcmp(get_string(a, "time"), get_string(b, "time")) ?:
		       strcmp(get_string(a, "file"), get_string(b, "file"));
}

static const char *get_state_label(const json_t *row)
{
	if (!json_is_true(json_object_get(row, "complete")))
		return "INCOMPLETE";
	return json_is_true(json_object_get(row, "attested")) ? "complete" :
								"not attested";
}

static double compute_missing_rate(const struct listing *listing)
{
	return (double)listing->nacks_missing / (double)listing->nacks_expected;
}

static char *format_warnings(const json_t *row)
{
	const json_t *warnings = json_object_get(row, "warnings");

	return json_array_size(warnings) ? warnings_join_codes(warnings, ",") :
					   rg_strdup("-");
}

static int measure_warnings_column(const struct listing *listing)
{
	size_t width = strlen("WARNINGS");

	for (size_t i = 0; i < listing->count; i++) {
		rg_autofree char *codes = format_warnings(listing->rows[i]);

		width = MAX(width, strlen(codes));
	}
	return (int)width;
}

static void print_table(const struct listing *listing)
{
	const int width = measure_warnings_column(listing);

	if (listing->count)
		printf("%-20s  %-12s  CALLS  WORKERS  STOPPED  NACKS  %-*s  FILE\n",
		       "TIME", "STATE", width, "WARNINGS");
	for (size_t i = 0; i < listing->count; i++) {
		const json_t *row = listing->rows[i];
		const json_int_t expected = get_integer(row, "nacksDue");
		rg_autofree char *codes = format_warnings(row);

		printf("%-20s  %-12s  %5lld  %7lld  %7lld  %3lld/%lld  %-*s  %s\n",
		       get_string(row, "time"), get_state_label(row),
		       get_integer(row, "toolCalls"),
		       get_integer(row, "workers"), get_integer(row, "stopped"),
		       expected - get_integer(row, "nacksMissing"), expected,
		       width, codes, get_string(row, "file"));
	}
	printf("%zu report%s; ", listing->count,
	       listing->count == 1 ? "" : "s");
	if (listing->nacks_expected)
		printf("%lld of %lld NACKs missing (%.1f%%)\n",
		       listing->nacks_missing, listing->nacks_expected,
		       100 * compute_missing_rate(listing));
	else
		printf("no NACK was due\n");
}

static void print_json(const struct listing *listing)
{
	json_t *rows = json_array();

	for (size_t i = 0; i < listing->count; i++)
		json_array_append(rows, listing->rows[i]);
	rg_cli_print_json(
		json_pack("{so sI sI so}", "reports", rows, "nacksDue",
			  listing->nacks_expected, "nacksMissing",
			  listing->nacks_missing, "missingNackRate",
			  listing->nacks_expected ?
				  json_real(compute_missing_rate(listing)) :
				  json_null()));
}

static int run_list(int argc, char **argv)
{
	static const struct option long_options[] = {
		{ "json", no_argument, NULL, 'j' },
		{},
	};
	rg_autofree char *default_directory = NULL;
	struct listing listing = {};
	bool json = false;
	int option;

	while ((option = getopt_long(argc, argv, "", long_options, NULL)) !=
	       -1) {
		if (option != 'j')
			return rg_cli_print_usage(NULL);
		json = true;
	}
	if (optind == argc) {
		default_directory = device_get_state_path("reports");
		if (!default_directory)
			return rg_cli_print_error(RG_EXIT_USAGE);
		if (!access(default_directory, F_OK) || errno != ENOENT)
			add_path(&listing, default_directory);
	}
	for (int i = optind; i < argc; i++)
		add_path(&listing, argv[i]);
	if (listing.count)
		qsort(listing.rows, listing.count, sizeof(json_t *),
		      compare_rows);
	(json ? print_json : print_table)(&listing);
	for (size_t i = 0; i < listing.count; i++)
		json_decref(listing.rows[i]);
	free(listing.rows);
	return listing.has_unreadable_file ? RG_EXIT_USAGE : RG_EXIT_SUCCESS;
}

const struct rg_command report_list_command = {
	.name = "list",
	.run = run_list,
	.arguments = "[--json] [REPORT | DIRECTORY]...",
	.summary =
		"List reports, with their warnings and the rate of missing NACKs",
	.help = "With no argument, it lists those that \"relgate serve\" saved.\n"
		"It verifies none of them.\n\n"
		"  --json  print the list as JSON\n",
};

// SPDX-License-Identifier: Apache-2.0
/* relgate-log list: prints a log's entries with their expiry and state. */
#include <getopt.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include "lib/attest/log_entry.h"
#include "lib/base/text.h"

#include "log.h"

#define DEFAULT_EXPIRING_DAYS 7

struct row {
	uint64_t index;
	/*
	 * Owns its location. Has no certificate, and only the events' length.
	 */
	struct rg_tlog_entry entry;
};

struct listing {
	uint64_t expiring_seconds; /* an entry with less left is "expiring" */
	bool show_all;
	bool only_expiring;
	bool json;
	struct rg_buf rows; /* an array of struct row */
};

static int add_row(void *user_data, uint64_t index, struct rg_span bytes)
{
	struct listing *listing = user_data;
	struct row row = { .index = index };
	int err = rg_log_entry_decode(&row.entry, bytes);

	if (err)
		return rg_prefix_error(err, "entry %" PRIu64, index);
	row.entry.certificate = RG_SPAN(NULL, 0);
	row.entry.events.data = NULL;
	row.entry.location.data = (uint8_t *)rg_span_dup(row.entry.location);
	rg_buf_append(&listing->rows, RG_SPAN(&row, sizeof(row)));
	return 0;
}

static int compare_entry_names(const struct row *a, const struct row *b)
{
	if (a->entry.kind != b->entry.kind)
		return (int)a->entry.kind - (int)b->entry.kind;
	return memcmp(a->entry.digest, b->entry.digest, RG_DIGEST_SIZE);
}

static int compare_rows(const void *left, const void *right)
{
	const struct row *a = left, *b = right;

	return compare_entry_names(a, b) ?:
		       (a->index > b->index) - (a->index < b->index);
}

/*
 * Prints the rows @first to @latest, which have the same kind and digest. Nodes
 * prove the latest entry, so its expiry determines when they are refused. A
 * device accepts any entry, though, so an earlier one that expires later is
 * printed too.
 */
static void print_rows_of_name(const struct listing *listing,
			       const struct row *first,
			       const struct row *latest, uint64_t now)
{
	const bool is_valid = latest->entry.expires > now;
	const bool is_expiring = is_valid &&
				 latest->entry.expires <=
					 now + listing->expiring_seconds;
	const char *state = is_valid ? "valid" : "expired";
	const struct row *last_to_expire = latest, *row;
	bool is_provable;

	for (row = first; row < latest; row++)
		if (row->entry.expires > last_to_expire->entry.expires)
			last_to_expire = row;
	is_provable = last_to_expire->entry.expires > now;
	for (row = first; !listing->only_expiring && row < latest; row++) {
		if (row == last_to_expire && is_provable)
			print_entry(row->index, &row->entry, "provable",
				    listing->json);
		else if (listing->show_all)
			print_entry(row->index, &row->entry, "superseded",
				    listing->json);
	}
	if (listing->only_expiring ? is_expiring :
				     is_provable || listing->show_all)
		print_entry(latest->index, &latest->entry,
			    is_expiring ? "expiring" : state, listing->json);
}

static int print_log(struct listing *listing, struct reader *reader)
{
	int err = rg_tiles_walk(&reader->tiles, &reader->checkpoint.revision, 0,
				add_row, listing);
	struct row *rows = (struct row *)listing->rows.data;
	const size_t count = listing->rows.len / sizeof(*rows);
	const uint64_t now = time(NULL);

	if (count)
		qsort(rows, count, sizeof(*rows), compare_rows);
	for (size_t first = 0, i = 0; !err && i < count; i++) {
		if (i + 1 < count &&
		    !compare_entry_names(&rows[i], &rows[i + 1]))
			continue;
		print_rows_of_name(listing, &rows[first], &rows[i], now);
		first = i + 1;
	}
	for (size_t i = 0; i < count; i++)
		free((void *)rows[i].entry.location.data);
	rg_buf_free(&listing->rows);
	return err;
}

static int run_list(int argc, char **argv)
{
	static const struct option options[] = {
		{ "trust", required_argument, NULL, 't' },
		{ "expiring", required_argument, NULL, 'e' },
		{ "all", no_argument, NULL, 'a' },
		{ "json", no_argument, NULL, 'j' },
		{ 0 },
	};
	auto_reader struct reader reader = { 0 };
	uint64_t days = DEFAULT_EXPIRING_DAYS;
	struct listing listing = { 0 };
	const char *trust_path = NULL;
	int option, err;

	while ((option = getopt_long(argc, argv, "", options, NULL)) != -1) {
		if (option == '?')
			return rg_cli_print_usage(NULL);
		if (option == 't')
			trust_path = optarg;
		if (option == 'e' &&
		    rg_parse_uint(rg_span_from_str(optarg), DAYS_MAX, &days))
			return rg_cli_print_usage("--expiring: %s",
						  rg_get_error());
		listing.only_expiring |= option == 'e';
		listing.show_all |= option == 'a';
		listing.json |= option == 'j';
	}
	if (argc - optind != 1)
		return rg_cli_print_usage(
			"give one log, as a directory or a URL");
	if (listing.show_all && listing.only_expiring)
		return rg_cli_print_usage("give --all or --expiring, not both");
	listing.expiring_seconds = days * DAY_SECONDS;
	err = reader_open(&reader, argv[optind], trust_path);
	if (!err)
		err = reader_check(&reader) ?: print_log(&listing, &reader);
	return err ? report_failure(err) : RG_EXIT_SUCCESS;
}

const struct rg_command list_command = {
	"list",
	run_list,
	"[--trust FILE] [--all | --expiring DAYS] [--json] LOG",
	"List a log's valid entries, and mark those that expire within a week.",
	"LOG is a directory or a URL. Each line reads: index, KIND:HEX, expiry, state\n"
	"and location. Nodes prove the latest entry of each name; an earlier one that\n"
	"outlasts it is marked \"provable\". A release with neither a location nor\n"
	"events is marked \"(unpublished)\".\n\n"
	"  --trust FILE     check the log's signature and its witnesses\n"
	"  --all            include expired and superseded entries\n"
	"  --expiring DAYS  only what expires within so many days\n"
	"  --json           print a line of JSON for each entry\n",
};

// SPDX-License-Identifier: Apache-2.0
/*
 * relgate-log monitor: prints a log's new entries, and verifies that each
 * checkpoint is consistent with the previous one.
 */
#include <getopt.h>
#include <inttypes.h>
#include <stdio.h>
#include <time.h>
#include <unistd.h>

#include "lib/attest/log_entry.h"
#include "lib/base/text.h"
#include "lib/client/checkpoint_store.h"

#include "log.h"

struct monitor {
	const char *log;
	const char *trust_path;
	const char *state_directory;
	bool json;
};

/* Only warns of a malformed entry, which must not hide those after it. */
static int print_new_entry(void *user_data, uint64_t index,
			   struct rg_span bytes)
{
	const struct monitor *monitor = user_data;
	struct rg_tlog_entry entry;

	if (rg_log_entry_decode(&entry, bytes))
		rg_warn("entry %" PRIu64 ": %s", index, rg_get_error());
	else
		print_entry(index, &entry, NULL, monitor->json);
	return 0;
}

/*
 * A stale cache can serve an old checkpoint with expired cosignatures. A
 * smaller size is therefore saved as evidence only if
 * rg_checkpoint_store_accept() finds that it belongs to another history.
 */
static int report_shrinkage(struct rg_checkpoint_store *store,
			    const struct reader *reader)
{
	const struct rg_log_anchors log_key_only = {
		.key = reader->trust->log.key
	};
	const struct rg_checkpoint *checkpoint = &reader->checkpoint;
	uint64_t expiry;
	int err = rg_checkpoint_verify(checkpoint, &log_key_only, &expiry);

	if (err)
		return err;
	err = rg_checkpoint_store_accept(store, checkpoint);
	if (!err)
		rg_set_error(
			-EACCES,
			"the checkpoint is an earlier one of the same history, which a stale cache can serve");
	return rg_prefix_error(-EACCES,
			       "the log shrank from size %" PRIu64
			       " to %" PRIu64,
			       store->revision.size, checkpoint->revision.size);
}

static int check_consistency(struct rg_checkpoint_store *store,
			     const struct reader *reader)
{
	const struct rg_checkpoint *checkpoint = &reader->checkpoint;
	const uint64_t now = time(NULL);
	int err;

	if (checkpoint->revision.size < store->revision.size)
		return report_shrinkage(store, reader);
	/*
	 * A stale cache can also serve the accepted checkpoint with expired
	 * cosignatures. That is an error, but is not saved as evidence.
	 */
	if (store->checkpoint.len &&
	    rg_revision_equal(&checkpoint->revision, &store->revision))
		return rg_checkpoint_verify_at(checkpoint, &reader->trust->log,
					       now);
	err = rg_checkpoint_store_verify_cosignatures(store, checkpoint, now);
	return err ?: rg_checkpoint_store_accept(store, checkpoint);
}

static int poll_log(struct monitor *monitor)
{
	auto_reader struct reader reader = { 0 };
	rg_auto_checkpoint_store struct rg_checkpoint_store store = { 0 };
	int err = reader_open(&reader, monitor->log, monitor->trust_path);
	uint64_t previous_size;

	if (!err)
		err = rg_checkpoint_store_open(&store, monitor->state_directory,
					       reader.verifier, &reader.tiles);
	previous_size = store.revision.size;
	if (!err)
		err = check_consistency(&store, &reader);
	if (!err)
		err = rg_tiles_walk(&reader.tiles, &reader.checkpoint.revision,
				    previous_size, print_new_entry, monitor);
	/* Flush before saving: an entry may be repeated, but never skipped. */
	if (!err && (fflush(stdout) || ferror(stdout)))
		err = rg_set_error(
			-EPIPE,
			"cannot write the new entries to standard output");
	return err ?: rg_checkpoint_store_save(&store);
}

static int run_monitor(int argc, char **argv)
{
	static const struct option options[] = {
		{ "trust", required_argument, NULL, 't' },
		{ "state", required_argument, NULL, 's' },
		{ "follow", required_argument, NULL, 'f' },
		{ "json", no_argument, NULL, 'j' },
		{ 0 },
	};
	struct monitor settings = { 0 };
	uint64_t interval = 0;
	int option, err;

	while ((option = getopt_long(argc, argv, "", options, NULL)) != -1) {
		if (option == 't')
			settings.trust_path = optarg;
		else if (option == 's')
			settings.state_directory = optarg;
		else if (option == 'j')
			settings.json = true;
		else if (option != 'f')
			return rg_cli_print_usage(NULL);
		else if (rg_parse_uint(rg_span_from_str(optarg), DAY_SECONDS,
				       &interval) ||
			 !interval)
			return rg_cli_print_usage("--follow takes 1 to %" PRIu64
						  " seconds",
						  DAY_SECONDS);
	}
	if (!settings.trust_path || !settings.state_directory ||
	    argc - optind != 1)
		return rg_cli_print_usage("give --trust, --state and one log");
	settings.log = argv[optind];

	/* An unreachable log has not misbehaved, so --follow retries. */
	for (err = poll_log(&settings);
	     interval && (!err || err == -EIO || err == -ETIMEDOUT);
	     err = poll_log(&settings)) {
		if (err)
			rg_warn("%s", rg_get_error());
		sleep(interval);
	}
	return err ? report_failure(err) : RG_EXIT_SUCCESS;
}

const struct rg_command monitor_command = {
	"monitor",
	run_monitor,
	"--trust FILE --state DIRECTORY [--follow SECONDS] [--json] LOG",
	"Print a log's new entries, and prove that it has only grown.",
	"LOG is a directory or a URL. If it forks or shrinks, the exit status is 1. After\n"
	"a fork, both checkpoints are kept as evidence.\n\n"
	"  --trust FILE       names the log's key and its witnesses\n"
	"  --state DIRECTORY  holds the last checkpoint, and any evidence\n"
	"  --follow SECONDS   keep polling at this interval\n"
	"  --json             print a line of JSON for each entry\n",
};

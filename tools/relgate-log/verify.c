// SPDX-License-Identifier: Apache-2.0
/*
 * relgate-log verify: measures a release's artifact, and compares the result
 * with the release's log entry.
 */
#include <fcntl.h>
#include <getopt.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#include "lib/attest/log_entry.h"
#include "lib/base/text.h"
#include "lib/cli/progress.h"
#include "lib/cli/spawn.h"
#include "lib/fs/file.h"
#include "tools/lib/fetch.h"

#include "firmware.h"
#include "log.h"

#define REDIRECTS_MAX 5L
#define STALL_TIMEOUT_S 60L

static size_t on_curl_write(char *data, size_t size, size_t count, void *fd)
{
	return rg_write_all(*(int *)fd, RG_SPAN(data, count)) ? 0 : count;
}

static int on_curl_progress(void *user_data, curl_off_t total,
			    curl_off_t received, curl_off_t to_send,
			    curl_off_t sent)
{
	struct rg_progress *progress = user_data;

	progress->total = total;
	rg_progress_add(progress, received - progress->completed);
	return 0;
}

/*
 * Returns the descriptor of an unlinked file, so that no exit leaves it behind;
 * or a negative errno.
 */
static int download_artifact(struct rg_span location)
{
	rg_autofree char *url = rg_span_dup(location);
	rg_autoprogress struct rg_progress progress =
		rg_progress_start(0, "Downloading the artifact");
	char error[CURL_ERROR_SIZE];
	int fd = rg_create_temp_file();
	CURLcode code;
	CURL *curl;

	if (fd < 0)
		return fd;
	/* relgate-image and the programs that it runs inherit it. */
	fcntl(fd, F_SETFD, 0);
	curl = rg_curl_new(url, &(struct rg_fetch_options){ 0 }, error);
	curl_easy_setopt(curl, CURLOPT_FAILONERROR, 1L);
	curl_easy_setopt(curl, CURLOPT_FOLLOWLOCATION, 1L);
	curl_easy_setopt(curl, CURLOPT_MAXREDIRS, REDIRECTS_MAX);
	curl_easy_setopt(curl, CURLOPT_LOW_SPEED_LIMIT, 1L);
	curl_easy_setopt(curl, CURLOPT_LOW_SPEED_TIME, STALL_TIMEOUT_S);
	curl_easy_setopt(curl, CURLOPT_WRITEFUNCTION, on_curl_write);
	curl_easy_setopt(curl, CURLOPT_WRITEDATA, &fd);
	curl_easy_setopt(curl, CURLOPT_NOPROGRESS, 0L);
	curl_easy_setopt(curl, CURLOPT_XFERINFOFUNCTION, on_curl_progress);
	curl_easy_setopt(curl, CURLOPT_XFERINFODATA, &progress);
	code = curl_easy_perform(curl);
	rg_curl_free(curl);
	if (!code)
		return fd;
	close(fd);
	if (code == CURLE_WRITE_ERROR)
		return rg_prefix_error(
			-ENOSPC, "%s cannot hold the download; set TMPDIR",
			rg_get_temp_directory());
	return rg_curl_set_error(code, url, error);
}

/* Sets "measured" and fills "unpublished", from "relgate-image measure". */
static int measure_disk(const char *path, json_t *result)
{
	rg_autofree char *program =
		rg_resolve_path_from_executable("relgate-image");
	rg_autobuf struct rg_buf output = { 0 };
	json_auto_t *measurement = NULL;
	const int err = rg_spawn_run(
		RG_ARGV(program, "measure", "--json", "--", path), &output);

	if (err)
		return err;
	measurement = json_loads(rg_buf_to_str(&output), JSON_REJECT_DUPLICATES,
				 NULL);
	if (!json_is_string(json_object_get(measurement, "software")))
		return rg_set_error(-EPROTO, "%s printed no release", program);
	json_object_set(result, "measured",
			json_object_get(measurement, "software"));
	json_array_extend(json_object_get(result, "unpublished"),
			  json_object_get(measurement, "unpublished"));
	return 0;
}

/*
 * Sets "measured". If @entry has no events, summarizes those of the boot log.
 */
static int measure_boot_log(const struct rg_tlog_entry *entry, const char *path,
			    json_t *result)
{
	rg_autobuf struct rg_buf events = { 0 };
	uint8_t release[RG_DIGEST_SIZE];
	const int err = read_firmware_events(path, &events, release);

	if (err && err != -E2BIG)
		return err;
	json_object_set_new(result, "measured", json_string(RG_HEX(release)));
	if (!err && !entry->events.len &&
	    !memcmp(release, entry->digest, sizeof(release)))
		add_firmware_summary(result, rg_buf_to_span(&events));
	return 0;
}

/* Sets "measured", if there is anything to measure, and fills "unpublished". */
static int measure_release(const struct rg_tlog_entry *entry,
			   const char *artifact, json_t *result)
{
	rg_autofree char *path = NULL;
	rg_autoclose int fd = -1;
	int err;

	if (entry->events.len)
		add_firmware_summary(result, entry->events);
	if (!artifact && !entry->location.len && !entry->events.len) {
		json_array_append_new(json_object_get(result, "unpublished"),
				      json_string("the whole release"));
		return 0;
	}
	if (!artifact && !entry->location.len) {
		/* rg_log_entry_decode() replayed the events to this digest. */
		json_object_set_new(result, "measured",
				    json_string(RG_HEX(entry->digest)));
		return 0;
	}
	if (!artifact) {
		fd = download_artifact(entry->location);
		if (fd < 0)
			return fd;
		path = rg_asprintf("/proc/self/fd/%d", fd);
	}
	if (entry->kind == RG_TLOG_ENTRY_FIRMWARE)
		err = measure_boot_log(entry, artifact ?: path, result);
	else
		err = measure_disk(artifact ?: path, result);
	return err ? rg_prefix_error(err, "the artifact cannot be measured") :
		     0;
}

static void print_result(const json_t *result, const char *measured,
			 bool matches, bool has_artifact)
{
	const json_t *asset;
	size_t i;

	print_firmware_summary(result);
	json_array_foreach(json_object_get(result, "unpublished"), i, asset) {
		rg_autobuf struct rg_buf name = { 0 };

		rg_buf_append_escaped(
			&name, rg_span_from_str(json_string_value(asset)));
		printf("measured but unpublished: %s\n", rg_buf_to_str(&name));
	}
	if (matches)
		puts(has_artifact ? "the artifact gives this release" :
				    "the events give this release");
	else if (measured)
		printf("MISMATCH: the artifact gives %s\n", measured);
}

/* Prints the comparison, and returns the exit status. */
static int verify_release(const struct rg_tlog_entry *entry, uint64_t index,
			  const char *artifact, bool json)
{
	const bool expired = entry->expires <= (uint64_t)time(NULL);
	const char *state = expired ? "expired" : "valid", *measured;
	json_t *result = describe_entry(index, entry, state);
	bool matches, has_output;
	int err;

	json_object_set_new(result, "unpublished", json_array());
	err = measure_release(entry, artifact, result);
	measured = json_string_value(json_object_get(result, "measured"));
	matches = measured && !strcmp(measured, RG_HEX(entry->digest));
	json_object_set_new(result, "matches", json_boolean(matches));
	if (err)
		rg_warn("%s", rg_get_error());
	/* The entry's events are useful even if its location is unreachable. */
	has_output = !err || entry->events.len;
	if (has_output && json) {
		rg_cli_print_json(json_incref(result));
	} else if (has_output) {
		print_entry(index, entry, state, false);
		print_result(result, measured, matches,
			     artifact || entry->location.len);
	}
	json_decref(result);
	return matches ? RG_EXIT_SUCCESS : RG_EXIT_FAILURE;
}

/* Reports name a software release by its digest alone. */
static int parse_release(struct rg_tlog_entry *entry, const char *text)
{
	rg_autofree char *name =
		rg_asprintf("%s%s", strchr(text, ':') ? "" : "software:", text);
	int err = rg_tlog_entry_parse_name(entry, rg_span_from_str(name));

	if (!err && entry->kind == RG_TLOG_ENTRY_IDENTITY)
		return rg_set_error(-EINVAL,
				    "an identity has no artifact to measure");
	return err;
}

static int run_verify(int argc, char **argv)
{
	static const struct option options[] = {
		{ "trust", required_argument, NULL, 't' },
		{ "artifact", required_argument, NULL, 'a' },
		{ "json", no_argument, NULL, 'j' },
		{ 0 },
	};
	rg_autoproof struct rg_proof proof = { 0 };
	const char *trust_path = NULL, *artifact = NULL;
	auto_reader struct reader reader = { 0 };
	struct rg_tlog_entry entry;
	bool json = false;
	int option, err;

	while ((option = getopt_long(argc, argv, "", options, NULL)) != -1) {
		if (option == 't')
			trust_path = optarg;
		else if (option == 'a')
			artifact = optarg;
		else if (option == 'j')
			json = true;
		else
			return rg_cli_print_usage(NULL);
	}
	if (!trust_path || argc - optind != 2)
		return rg_cli_print_usage("give --trust, a log and a release");
	err = parse_release(&entry, argv[optind + 1]);
	if (!err)
		err = reader_open(&reader, argv[optind], trust_path);
	if (!err)
		err = reader_check(&reader) ?:
			      reader_find(&reader, &entry, &proof);
	return err ? report_failure(err) :
		     verify_release(&entry, proof.index, artifact, json);
}

const struct rg_command verify_command = {
	"verify",
	run_verify,
	"--trust FILE [--artifact FILE] [--json] LOG RELEASE",
	"Download a release's artifact, measure it again and compare.",
	"LOG is a directory or a URL. RELEASE is [software:]HEX, whose artifact is a disk,\n"
	"or firmware:HEX, whose artifact is a boot log. For a firmware release, prints\n"
	"the Secure Boot state and one line for each event, to compare with diff.\n\n"
	"  --trust FILE     names the log's key and its witnesses\n"
	"  --artifact FILE  measure this copy, or a rebuild, and download nothing\n"
	"  --json           print JSON\n",
};

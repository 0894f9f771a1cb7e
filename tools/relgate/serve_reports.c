// SPDX-License-Identifier: Apache-2.0
/*
 * The directory of reports that "relgate serve" keeps. Pruning moves evidence
 * of misbehaviour to a subdirectory, where nothing deletes it: otherwise a
 * gateway could flush it with further reports. When that is full, requests are
 * refused.
 */
#include <dirent.h>
#include <fcntl.h>
#include <fnmatch.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

#include "lib/base/text.h"
#include "lib/client/result.h"
#include "lib/fs/file.h"

#include "commands.h"
#include "serve.h"

#define SECONDS_PER_DAY (24 * 60 * 60)
#define TIMESTAMP_SIZE sizeof("20000101T000000")
#define NAME_PATTERN "[0-9]???????T??????.??????Z-????????.json"

struct report_file {
	char *name;
	uint64_t size;
};

/* Oldest first. */
struct report_files {
	struct report_file *items;
	size_t count;
	uint64_t total_size;
};

static char *format_timestamp(char out[TIMESTAMP_SIZE], time_t seconds)
{
	struct tm fields;

	strftime(out, TIMESTAMP_SIZE, "%Y%m%dT%H%M%S",
		 gmtime_r(&seconds, &fields));
	return out;
}

char *reports_create_name(void)
{
	char text[TIMESTAMP_SIZE];
	struct timespec now;
	uint8_t random[4];

	clock_gettime(CLOCK_REALTIME, &now);
	rg_get_random_bytes(random, sizeof(random));
	return rg_asprintf("%s.%06ldZ-%s.json",
			   format_timestamp(text, now.tv_sec),
			   now.tv_nsec / 1000, RG_HEX(random));
}

static int is_report_file(const struct dirent *entry)
{
	return !fnmatch(NAME_PATTERN, entry->d_name, 0);
}

static void free_files(struct report_files *files)
{
	for (size_t i = 0; i < files->count; i++)
		free(files->items[i].name);
	free(files->items);
}

/* Other connections prune too, so here and below a file may already be gone. */
static struct report_files list_files(const char *directory)
{
	rg_autoclose int fd = open(directory, O_PATH | O_DIRECTORY | O_CLOEXEC);
	rg_autofree struct dirent **entries = NULL;
	const int count =
		scandir(directory, &entries, is_report_file, alphasort);
	struct report_files files = {};
	struct stat status;

	if (count <= 0)
		return files;
	files.items = rg_realloc_array(NULL, count, sizeof(*files.items));
	for (int i = 0; i < count; i++) {
		if (!fstatat(fd, entries[i]->d_name, &status, 0)) {
			files.items[files.count++] = (struct report_file){
				rg_strdup(entries[i]->d_name), status.st_size
			};
			files.total_size += status.st_size;
		}
		free(entries[i]);
	}
	return files;
}

static char *get_evidence_directory(const struct server *server)
{
	return rg_asprintf("%s/" EVIDENCE_DIRECTORY, server->directory);
}

static uint64_t measure_evidence(const struct server *server)
{
	rg_autofree char *directory = get_evidence_directory(server);
	RG_CLEANUP(free_files)
	struct report_files files = list_files(directory);

	return files.total_size;
}

int reports_check_capacity(const struct server *server)
{
	const uint64_t size = measure_evidence(server);

	if (size < server->max_total_bytes)
		return 0;
	return rg_set_error(
		-ENOSPC,
		"nothing was sent: %s/" EVIDENCE_DIRECTORY " holds %" PRIu64
		" bytes of evidence, and --keep-bytes is %" PRIu64
		". Review it with \"relgate report list\", then move it elsewhere or raise the limit",
		server->directory, size, server->max_total_bytes);
}

/*
 * An empty file marks a cancelled request. The report's text cannot show that
 * reliably, because it includes error messages from the gateway.
 */
static char *get_marker_path(const char *report_path)
{
	return rg_asprintf("%s.cancelled", report_path);
}

static int create_marker(const char *report_path)
{
	rg_autofree char *path = get_marker_path(report_path);

	return rg_file_replace(path, rg_span_from_str(""), 0600);
}

static bool has_marker(const char *report_path)
{
	rg_autofree char *path = get_marker_path(report_path);

	return !access(path, F_OK);
}

/*
 * Does nothing while the report exists: without its marker, another process
 * would classify the report as evidence.
 */
static void delete_marker(const char *report_path)
{
	rg_autofree char *path = get_marker_path(report_path);

	if (access(report_path, F_OK))
		unlink(path);
}

/* Uses only the files, so it also covers other processes' reports. */
static bool is_evidence(const char *path)
{
	rg_autoreport struct rg_report *report = NULL;
	const int err = rg_report_load(path, RG_REPORT_TO_LIST, &report);

	/* After any error but a parser's, the file may still be evidence. */
	if (err)
		return err != -EINVAL && err != -ENOENT;
	if (rg_result_is_declined(report))
		return false;
	return (!rg_report_is_complete(report) && !has_marker(path)) ||
	       warnings_contain(rg_report_get_warnings(report),
				"missing-candidate") ||
	       warnings_contain(rg_report_get_warnings(report),
				"secret-mismatch");
}

static int move_to_evidence(const struct server *server, const char *path,
			    const char *name)
{
	rg_autofree char *directory = get_evidence_directory(server);
	rg_autofree char *destination = rg_asprintf("%s/%s", directory, name);
	const int err = rg_create_directory(directory, 0700);

	if (!err && rename(path, destination) && errno != ENOENT)
		return rg_set_system_error("cannot move %s to %s", path,
					   directory);
	return err;
}

static int prune_reports(const struct server *server, const char *newest_name)
{
	/*
	 * In this order, a file that is moved meanwhile is not counted twice.
	 */
	const uint64_t evidence_size = measure_evidence(server);
	RG_CLEANUP(free_files)
	struct report_files files = list_files(server->directory);
	uint64_t total_size = evidence_size + files.total_size;
	char oldest_timestamp[TIMESTAMP_SIZE];
	int err = 0;

	format_timestamp(oldest_timestamp,
			 time(NULL) - (time_t)server->max_age_days *
					      SECONDS_PER_DAY);
	for (size_t i = 0; !err && i < files.count; i++) {
		const char *name = files.items[i].name;
		rg_autofree char *path = NULL;

		if (files.count - i <= server->max_report_count &&
		    strcmp(name, oldest_timestamp) >= 0 &&
		    total_size < server->max_total_bytes)
			break;
		path = rg_asprintf("%s/%s", server->directory, name);
		if (is_evidence(path)) {
			err = move_to_evidence(server, path, name);
		} else if (strcmp(name, newest_name) != 0) {
			if (unlink(path) && errno != ENOENT)
				rg_warn("cannot delete %s: %m", path);
			total_size -= files.items[i].size;
		}
		delete_marker(path);
	}
	return err;
}

int reports_save(const struct server *server, const char *name,
		 const struct rg_report *report, bool is_cancelled)
{
	rg_autofree char *path = rg_asprintf("%s/%s", server->directory, name);
	const int err = rg_create_directory(server->directory, 0700)	 ?:
				(is_cancelled ? create_marker(path) : 0) ?:
				rg_report_save(report, path);

	if (err)
		delete_marker(path);
	else if (prune_reports(server, name))
		rg_warn("%s", rg_get_error());
	return err;
}

// SPDX-License-Identifier: Apache-2.0
/*
 * Stops sending to a gateway that leaves candidates unaccounted for too often.
 * Such a candidate may have run the request without a record, or may just be
 * down. relgate(1) gives the reasons for the thresholds.
 */
#include <sys/param.h>
#include <unistd.h>

#include "lib/base/text.h"
#include "lib/base/url.h"
#include "lib/crypto/crypto.h"
#include "lib/fs/file.h"
#include "lib/tlog/entry.h"

#include "commands.h"
#include "history.h"

#define HISTORY_VERSION 1
#define HISTORY_FILE_MAX ((size_t)64 * 1024)
#define LONGEST_WINDOW 1000
#define MS_PER_MINUTE ((int64_t)60 * 1000)
#define MINUTES_PER_DAY ((int64_t)24 * 60)
/* The limit for one outage, and for all outages of one day together. */
#define OUTAGE_MINUTES 60
/* One failure expires in each interval, so this is also the longest stop. */
#define EXPIRY_INTERVAL_MS (15 * MS_PER_MINUTE)
#define LOCK_ATTEMPTS 10

/* The characters of history.outcomes. */
#define OUTCOME_ACCOUNTED '.'
#define OUTCOME_MISSING_NACK 'n'
#define OUTCOME_NO_FINAL_ENTRY 'f'

/* The device stops at @limit failures among the last @size requests. */
static const struct window {
	size_t size;
	size_t limit;
} windows[] = {
	{ 100, 20 },
	{ LONGEST_WINDOW, 50 },
};

struct history {
	char *directory;
	char *path;
	struct rg_buf file_content; /* empty if there is no file */

	/*
	 * One for each request, from the oldest failure in the longest window.
	 */
	struct rg_buf outcomes;
	json_int_t next_expiry_ms; /* meaningful while there are outcomes */
	/* The last node that was the only failure of a request. */
	char *outage_node;
	json_int_t outage_start_ms;
	json_int_t outage_end_ms; /* 0 until the node signs something again */
	/* Minutes of one day in which a failure was attributed to an outage. */
	json_int_t excused_minutes;
	json_int_t last_excused_minute;
};

struct counts {
	size_t requests;
	size_t missing_nack;
	size_t no_final_entry;
};

int64_t history_get_time_ms(void)
{
	struct timespec now;

	clock_gettime(CLOCK_REALTIME, &now);
	return now.tv_sec * 1000 + now.tv_nsec / 1000000;
}

static void free_history(struct history *history)
{
	free(history->directory);
	free(history->path);
	free(history->outage_node);
	rg_buf_free(&history->file_content);
	rg_buf_free(&history->outcomes);
}

/* Different spellings of one URL share a file. */
static int locate_history(struct history *history, const char *gateway)
{
	rg_autofree char *canonical = NULL;
	uint8_t digest[RG_DIGEST_SIZE];
	struct rg_url url;
	size_t length;

	if (rg_url_parse(&url, rg_span_from_str(gateway))) {
		rg_prefix_error(-EINVAL, "the gateway");
		return -EINVAL;
	}
	for (length = strlen(url.target); length; length--)
		if (url.target[length - 1] != '/')
			break;
	canonical = rg_asprintf("%s %u %.*s", url.host, url.port, (int)length,
				url.target);
	rg_url_free(&url);
	rg_sha256(digest, rg_span_from_str(canonical));
	history->directory = device_get_state_path("gateways");
	if (!history->directory)
		return -ENOENT;
	history->path =
		rg_asprintf("%s/%s.json", history->directory, RG_HEX(digest));
	return 0;
}

static int parse_history(struct history *history)
{
	const char *outcomes, *node;
	json_int_t version;
	json_error_t error;
	json_auto_t *json = json_loadb(rg_buf_to_str(&history->file_content),
				       history->file_content.len, 0, &error);

	if (!json ||
	    json_unpack_ex(json, &error, 0, "{sI}", "version", &version))
		return rg_set_error(-EINVAL, "%s", error.text);
	if (version != HISTORY_VERSION)
		return rg_set_error(
			-EINVAL,
			"the file has version %lld, and this relgate reads version %d",
			version, HISTORY_VERSION);
	if (json_unpack_ex(json, &error, 0, "{ss sI ss sI sI sI sI}",
			   "outcomes", &outcomes, "nextExpiryMs",
			   &history->next_expiry_ms, "outageNode", &node,
			   "outageStartMs", &history->outage_start_ms,
			   "outageEndMs", &history->outage_end_ms,
			   "excusedMinutes", &history->excused_minutes,
			   "lastExcusedMinute", &history->last_excused_minute))
		return rg_set_error(-EINVAL, "%s", error.text);
	rg_buf_append_str(&history->outcomes, outcomes);
	history->outage_node = rg_strdup(node);
	return 0;
}

static void trim_outcomes(struct rg_buf *outcomes)
{
	while (outcomes->len > LONGEST_WINDOW ||
	       (outcomes->len && *outcomes->data == OUTCOME_ACCOUNTED))
		rg_buf_consume(outcomes, 1);
}

/*
 * Turns one failure into OUTCOME_ACCOUNTED for each elapsed EXPIRY_INTERVAL_MS.
 * The newest expires first: it is in every window, so one expiry always ends a
 * stop.
 */
static void expire_failures(struct history *history)
{
	struct rg_buf *outcomes = &history->outcomes;
	const int64_t now = history_get_time_ms();

	/* A clock that was set back must not prolong a stop. */
	if (history->next_expiry_ms > now + EXPIRY_INTERVAL_MS)
		history->next_expiry_ms = now;
	for (size_t i = outcomes->len; i && history->next_expiry_ms <= now;
	     i--) {
		if (outcomes->data[i - 1] == OUTCOME_ACCOUNTED)
			continue;
		outcomes->data[i - 1] = OUTCOME_ACCOUNTED;
		history->next_expiry_ms += EXPIRY_INTERVAL_MS;
	}
	trim_outcomes(outcomes);
}

/* In Unix seconds, rounded up. */
static uint64_t get_resume_time(const struct history *history)
{
	return (history->next_expiry_ms + 999) / 1000;
}

/* Needs no lock, because the file is replaced atomically. */
static int load_history(struct history *history, const char *gateway)
{
	const int err =
		rg_file_read(history->path, HISTORY_FILE_MAX, &history->file_content) ?:
			parse_history(history);

	if (!err)
		expire_failures(history);
	if (!err || err == -ENOENT)
		return 0;
	return rg_prefix_error(
		err,
		"cannot load %s, which \"relgate gateway reset %s\" deletes",
		history->path, gateway);
}

static int save_history(struct history *history)
{
	json_auto_t *json = json_pack(
		"{si ss sI ss sI sI sI sI}", "version", HISTORY_VERSION,
		"outcomes", rg_buf_to_str(&history->outcomes), "nextExpiryMs",
		history->next_expiry_ms, "outageNode",
		history->outage_node ?: "", "outageStartMs",
		history->outage_start_ms, "outageEndMs", history->outage_end_ms,
		"excusedMinutes", history->excused_minutes, "lastExcusedMinute",
		history->last_excused_minute);
	rg_autofree char *text = json_dumps(json, JSON_INDENT(2));

	if (rg_span_equal_str(rg_buf_to_span(&history->file_content), text))
		return 0;
	return rg_file_replace(history->path, rg_span_from_str(text), 0600);
}

/* The timer of --max-time keeps interrupting flock() once it has expired. */
static int lock_history(const struct history *history)
{
	int ret = rg_create_directory(history->directory, 0700) ?: -EINTR;

	for (int i = 0; ret == -EINTR && i < LOCK_ATTEMPTS; i++)
		ret = rg_lock_directory(history->directory);
	return ret;
}

static struct counts count_outcomes(const struct history *history,
				    const struct window *window)
{
	const struct rg_buf *outcomes = &history->outcomes;
	struct counts counts = { .requests = MIN(outcomes->len, window->size) };

	for (size_t i = outcomes->len - counts.requests; i < outcomes->len;
	     i++) {
		counts.missing_nack += outcomes->data[i] ==
				       OUTCOME_MISSING_NACK;
		counts.no_final_entry += outcomes->data[i] ==
					 OUTCOME_NO_FINAL_ENTRY;
	}
	return counts;
}

static const struct window *find_exceeded_window(const struct history *history)
{
	for (size_t i = 0; i < ARRAY_SIZE(windows); i++) {
		const struct counts counts =
			count_outcomes(history, &windows[i]);

		if (counts.missing_nack + counts.no_final_entry >=
		    windows[i].limit)
			return &windows[i];
	}
	return NULL;
}

int history_check(const char *gateway)
{
	RG_CLEANUP(free_history) struct history history = {};
	const int err = locate_history(&history, gateway) ?:
				load_history(&history, gateway);
	const struct window *window = find_exceeded_window(&history);
	struct counts counts;

	if (err || !window)
		return err;
	counts = count_outcomes(&history, window);
	return rg_set_error(
		-EPERM,
		"%zu of the last %zu requests through this gateway had a missing NACK (%zu) or no final entry (%zu), and the limit is %zu in %zu. The gateway may be having requests processed unseen. See \"relgate report list\". Sending resumes at %s, or after \"relgate gateway reset %s\"",
		counts.missing_nack + counts.no_final_entry, counts.requests,
		counts.missing_nack, counts.no_final_entry, window->limit,
		window->size, RG_TIME_TEXT(get_resume_time(&history)), gateway);
}

static bool is_outage_node(const struct history *history, const char *node)
{
	return history->outage_node && !strcmp(history->outage_node, node);
}

/*
 * Ends the outage if its node signed something for this request. Requests
 * finish out of order, so only one with @start_ms after outage_start_ms shows
 * that the node is up again.
 */
static void detect_outage_end(struct history *history, int64_t start_ms,
			      const struct rg_candidate_outcomes *candidates)
{
	if (history->outage_end_ms || start_ms <= history->outage_start_ms)
		return;
	for (size_t i = 0; i < candidates->accounted_count; i++)
		if (is_outage_node(history, candidates->accounted_nodes[i]))
			history->outage_end_ms = start_ms;
}

static bool is_within_outage(const struct history *history, int64_t start_ms,
			     const struct rg_candidate_outcomes *candidates,
			     int64_t now)
{
	/* A node that accepts a new request is not down. */
	const int64_t end_ms = candidates->unfinished_node ?
				       history->outage_start_ms :
				       history->outage_end_ms;

	return now >= history->outage_start_ms &&
	       now - OUTAGE_MINUTES * MS_PER_MINUTE <
		       history->outage_start_ms &&
	       (!end_ms || start_ms < end_ms);
}

/*
 * Adds the current minute to excused_minutes, or returns false if the day's
 * OUTAGE_MINUTES are used up. Without a daily total, a gateway could simulate
 * one outage after another.
 */
static bool charge_outage_minute(struct history *history, int64_t now)
{
	const int64_t minute = now / MS_PER_MINUTE;

	if (minute == history->last_excused_minute)
		return true;
	if (minute / MINUTES_PER_DAY !=
	    history->last_excused_minute / MINUTES_PER_DAY)
		history->excused_minutes = 0;
	if (history->excused_minutes >= OUTAGE_MINUTES)
		return false;
	history->excused_minutes++;
	history->last_excused_minute = minute;
	return true;
}

/*
 * A node's first failure counts, and starts an outage. Returns true for a later
 * failure within that outage, which does not count.
 */
static bool attribute_to_outage(struct history *history, int64_t start_ms,
				const struct rg_candidate_outcomes *candidates)
{
	const char *unfinished = candidates->unfinished_node;
	const char *node = unfinished ?: candidates->missing_node;
	const int64_t now = history_get_time_ms();

	if (candidates->missing_count + !!unfinished != 1)
		return false;
	if (is_outage_node(history, node) &&
	    is_within_outage(history, start_ms, candidates, now))
		return charge_outage_minute(history, now);
	free(history->outage_node);
	history->outage_node = rg_strdup(node);
	history->outage_start_ms = now;
	history->outage_end_ms = 0;
	return false;
}

static uint8_t classify_outcome(const struct rg_candidate_outcomes *candidates)
{
	if (candidates->missing_count)
		return OUTCOME_MISSING_NACK;
	return candidates->unfinished_node ? OUTCOME_NO_FINAL_ENTRY :
					     OUTCOME_ACCOUNTED;
}

static void append_outcome(struct history *history, uint8_t outcome)
{
	if (!history->outcomes.len && outcome != OUTCOME_ACCOUNTED)
		history->next_expiry_ms =
			history_get_time_ms() + EXPIRY_INTERVAL_MS;
	rg_buf_append(&history->outcomes, RG_SPAN(&outcome, 1));
	trim_outcomes(&history->outcomes);
}

int history_record(const char *gateway, int64_t start_ms,
		   const struct rg_candidate_outcomes *candidates)
{
	RG_CLEANUP(free_history) struct history history = {};
	const uint8_t outcome = classify_outcome(candidates);
	int err = locate_history(&history, gateway);
	rg_autoclose int lock = -1;

	/* No file is written for a gateway that has never failed. */
	if (err || (outcome == OUTCOME_ACCOUNTED &&
		    access(history.path, F_OK) && errno == ENOENT))
		return err;
	lock = lock_history(&history);
	err = lock < 0 ? lock : load_history(&history, gateway);
	/* Requests that were still open must not lift a stop. */
	if (err || find_exceeded_window(&history))
		return err;
	detect_outage_end(&history, start_ms, candidates);
	/* Otherwise refusals, which clients retry, would flush the windows. */
	if (!candidates->is_declined &&
	    !attribute_to_outage(&history, start_ms, candidates))
		append_outcome(&history, outcome);
	return save_history(&history);
}

int history_describe(const char *gateway, json_t **description)
{
	RG_CLEANUP(free_history) struct history history = {};
	const int err = locate_history(&history, gateway) ?:
				load_history(&history, gateway);
	json_t *list;

	if (err)
		return err;
	list = json_array();
	for (size_t i = 0; i < ARRAY_SIZE(windows); i++) {
		const struct counts counts =
			count_outcomes(&history, &windows[i]);

		json_array_append_new(
			list,
			json_pack("{si si si si}", "size", (int)windows[i].size,
				  "limit", (int)windows[i].limit, "missingNack",
				  (int)counts.missing_nack, "noFinalEntry",
				  (int)counts.no_final_entry));
	}
	*description = json_pack("{sb so}", "stopped",
				 !!find_exceeded_window(&history), "windows",
				 list);
	if (find_exceeded_window(&history))
		json_object_set_new(
			*description, "resumesAt",
			json_string(RG_TIME_TEXT(get_resume_time(&history))));
	return 0;
}

int history_reset(const char *gateway)
{
	RG_CLEANUP(free_history) struct history history = {};
	const int err = locate_history(&history, gateway);
	rg_autoclose int lock = -1;

	if (err)
		return err;
	lock = lock_history(&history);
	if (lock < 0)
		return lock;
	if (unlink(history.path) && errno != ENOENT)
		return rg_set_system_error("cannot delete %s", history.path);
	return 0;
}

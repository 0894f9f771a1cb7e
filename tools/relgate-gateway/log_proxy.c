// SPDX-License-Identifier: Apache-2.0
/*
 * Serves a transparency log's checkpoint and hash tiles, so that devices need
 * no route to the log. Nothing is verified here: a device checks each tile
 * against a signed root.
 */
#include "lib/base/text.h"
#include "lib/tlog/tiles.h"

#include "gateway.h"
#include "log_fetch.h"

#define MAX_PENDING_FILES 256
#define ORIGIN_HASH_DIGITS ((size_t)2 * RG_DIGEST_SIZE)

/* A file that is being fetched, for all clients that request it meanwhile. */
struct pending_file {
	struct log_fetch fetch;
	char *target; /* below RG_PATH_LOG */
	LIST_HEAD(, client) clients;
	LIST_ENTRY(pending_file) link;
};

static LIST_HEAD(, pending_file) pending_files;
static unsigned int pending_count;
static const char *configured_url;
/* Tried first, so that an unreachable mirror delays one fetch only. */
static char *last_working_url;
static bool outage_logged;

int log_proxy_set_url(const char *url)
{
	RG_CLEANUP(rg_url_free) struct rg_url parsed = {};

	if (rg_url_parse(&parsed, rg_span_from_str(url)))
		return rg_prefix_error(-EINVAL,
				       "--log takes an http or https URL");
	if (strchr(parsed.target, '?'))
		return rg_set_error(
			-EINVAL,
			"--log takes a URL without a query, not \"%s\"", url);
	configured_url = url;
	return 0;
}

static void add_url(struct log_fetch *fetch, const char *url)
{
	for (size_t i = 0; i < fetch->url_count; i++)
		if (!strcmp(fetch->urls[i], url))
			return;
	if (fetch->url_count < ARRAY_SIZE(fetch->urls))
		fetch->urls[fetch->url_count++] = rg_strdup(url);
}

/* Lower is tried first. */
enum url_priority {
	PRIORITY_LAST_WORKING,
	PRIORITY_ADVERTISED_NODE,
	PRIORITY_OTHER_NODE,
	PRIORITY_COUNT,
};

static enum url_priority get_url_priority(const struct node *node)
{
	if (last_working_url && !strcmp(node->policy->log, last_working_url))
		return PRIORITY_LAST_WORKING;
	return node->is_advertised ? PRIORITY_ADVERTISED_NODE :
				     PRIORITY_OTHER_NODE;
}

static void add_node_urls(struct log_fetch *fetch, struct rg_span origin_hash)
{
	size_t node_count;
	struct node *const *nodes = nodes_get_all(&node_count);

	for (enum url_priority priority = 0; priority < PRIORITY_COUNT;
	     priority++) {
		for (size_t i = 0; i < node_count; i++) {
			const struct node *node = nodes[i];

			if (node->policy && node->policy->log &&
			    rg_span_equal(RG_SPAN_OF(node->log_origin_hash),
					  origin_hash) &&
			    get_url_priority(node) == priority)
				add_url(fetch, node->policy->log);
		}
	}
}

/*
 * Warns once for each outage. Any client can cause a 404, so that is not
 * logged.
 */
static void record_result(const struct log_fetch *fetch)
{
	if (!fetch->result) {
		free(last_working_url);
		last_working_url = rg_strdup(fetch->urls[fetch->url_index]);
		outage_logged = false;
	} else if (fetch->result != -ENOENT && !outage_logged) {
		outage_logged = true;
		rg_warn("cannot read the log: %s; --log URL sets its address",
			fetch->error);
	}
}

/* The log's URL may be private, so only the gateway's own stderr has it. */
static void write_response(struct rg_http *http, const struct log_fetch *fetch)
{
	if (!fetch->result)
		rg_http_respond(http, 200, fetch->content_type,
				rg_buf_to_span(&fetch->body));
	else if (fetch->result == -ENOENT)
		rg_http_refuse(http, 404, "the log has no file %s",
			       fetch->path);
	else if (fetch->result == -ETIMEDOUT)
		rg_http_refuse(
			http, 504,
			"the log did not send %s to the gateway within %d s",
			fetch->path, LOG_FETCH_TIMEOUT_MS / 1000);
	else
		rg_http_refuse(
			http, 502,
			"the gateway cannot read %s from the log; the gateway's standard error has the cause",
			fetch->path);
}

static void free_pending_file(struct pending_file *file)
{
	log_fetch_free(&file->fetch);
	free(file->target);
	free(file);
}

static void on_fetch_done(void *user_data)
{
	struct pending_file *file = user_data;
	struct client *client;

	record_result(&file->fetch);
	while ((client = LIST_FIRST(&file->clients))) {
		log_proxy_remove_client(client);
		write_response(client->http, &file->fetch);
		rg_stream_wake(&client->stream);
	}
	LIST_REMOVE(file, link);
	pending_count--;
	free_pending_file(file);
}

/* Only canonical paths pass, so no other byte of a client's reaches the log. */
static int parse_target(const char *target, struct rg_buf *origin_hash,
			struct log_fetch *fetch)
{
	if (strspn(target, "0123456789abcdef") != ORIGIN_HASH_DIGITS ||
	    target[ORIGIN_HASH_DIGITS] != '/')
		return -EINVAL;
	fetch->path = target + ORIGIN_HASH_DIGITS + 1;
	if (!strcmp(fetch->path, RG_CHECKPOINT_NAME)) {
		fetch->max_size = RG_NOTE_MAX;
		fetch->content_type = "text/plain; charset=utf-8";
	} else if (rg_is_hash_tile_path(fetch->path)) {
		fetch->max_size = RG_TILE_SIZE;
		fetch->content_type = "application/octet-stream";
	} else {
		return -EINVAL;
	}
	return rg_buf_decode_hex(origin_hash,
				 RG_SPAN(target, ORIGIN_HASH_DIGITS));
}

/* Returns 0, or an HTTP status with rg_get_error() set. */
static unsigned int start_fetch(struct pending_file *file)
{
	struct log_fetch *fetch = &file->fetch;
	rg_autobuf struct rg_buf origin_hash = {};

	if (parse_target(file->target, &origin_hash, fetch))
		return rg_set_error(404,
				    "a gateway serves only " RG_PATH_LOG
				    "ORIGIN_HASH/checkpoint and " RG_PATH_LOG
				    "ORIGIN_HASH/tile/LEVEL/INDEX[.p/WIDTH]");
	if (pending_count == MAX_PENDING_FILES)
		return rg_set_error(
			503,
			"busy: the gateway is fetching %d files of the log, which is the limit",
			MAX_PENDING_FILES);
	/*
	 * As on a node, a policy's address is not reached through http_proxy.
	 */
	fetch->direct = !configured_url;
	if (configured_url)
		add_url(fetch, configured_url);
	else
		add_node_urls(fetch, rg_buf_to_span(&origin_hash));
	if (!fetch->url_count)
		return rg_set_error(
			503,
			"no node of this gateway has a URL for this log; start relgate-gateway with --log URL");
	return log_fetch_start(fetch, on_fetch_done, file) ? 503 : 0;
}

unsigned int log_proxy_add_client(struct client *client, const char *target)
{
	struct pending_file *file;

	LIST_FOREACH(file, &pending_files, link)
		if (!strcmp(file->target, target))
			break;
	if (!file) {
		unsigned int status;

		file = rg_zalloc(sizeof(*file));
		file->target = rg_strdup(target);
		status = start_fetch(file);
		if (status) {
			free_pending_file(file);
			return status;
		}
		LIST_INSERT_HEAD(&pending_files, file, link);
		pending_count++;
	}
	LIST_INSERT_HEAD(&file->clients, client, log_link);
	client->awaits_log = true;
	return 0;
}

void log_proxy_remove_client(struct client *client)
{
	if (client->awaits_log)
		LIST_REMOVE(client, log_link);
	client->awaits_log = false;
}

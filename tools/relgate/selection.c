// SPDX-License-Identifier: Apache-2.0
/* The I/O of candidate selection: the node list, the tiles and the store. */
#include <string.h>
#include <time.h>

#include "lib/base/text.h"
#include "tools/lib/tiles_location.h"

#include "commands.h"
#include "device.h"

#define LIST_TIMEOUT_MS (60 * 1000)

static struct rg_fetch_options get_gateway_options(const struct device *device)
{
	return (struct rg_fetch_options){
		.ca_file = device->ca_file,
		.headers = device->gateway_headers,
	};
}

/*
 * Never the "log" of a node's policy: that address may be internal, and is the
 * operator's choice. The caller frees the result.
 */
static char *get_log_url(const struct device *device)
{
	const char *key = device->trust->log.key;
	uint8_t origin_hash[RG_DIGEST_SIZE];
	rg_autofree char *path = NULL;

	if (device->trust->log_url)
		return rg_strdup(device->trust->log_url);
	/* A verifier key starts with its name, which is the log's origin. */
	rg_sha256(origin_hash, RG_SPAN(key, strcspn(key, "+")));
	path = rg_asprintf(RG_PATH_LOG "%s/", RG_HEX(origin_hash));
	return rg_url_join(device->gateway, path);
}

static int fetch_node_list(const struct device *device, const char *service,
			   struct rg_buf *out)
{
	rg_autofree char *path =
		rg_asprintf(RG_PATH_BUNDLES "?service=%s", service);
	rg_autofree char *url = rg_url_join(device->gateway, path);
	struct rg_fetch_options options = get_gateway_options(device);
	int err;

	options.max = RG_NODE_LIST_MAX;
	options.timeout_ms = device->timeout_ms ? 0 : LIST_TIMEOUT_MS;
	err = rg_fetch_get(url, &options, out);
	return err ? rg_prefix_error(err, "cannot list the gateway's nodes") :
		     0;
}

static int select_from_list(const struct device *device, const char *service,
			    struct rg_node_list *list,
			    struct rg_candidates *candidates)
{
	const struct rg_fetch_options gateway_options =
		get_gateway_options(device);
	rg_autofree char *log_url = get_log_url(device);
	rg_autofree char *directory = device_get_state_path("logs");
	struct rg_tiles tile_source;
	rg_auto_checkpoint_store struct rg_checkpoint_store store = { 0 };
	struct rg_selection_options options = {
		.verifier = device->verifier,
		.store = &store,
		.service = service,
		.max_count = device->candidate_count,
		.requires_proxy = device->bypass_directions,
	};
	int err;

	if (!directory)
		return -ENOENT;
	rg_tiles_init(&tile_source, log_url);
	/* The gateway's credentials must not reach another server. */
	if (!device->trust->log_url)
		tile_source.fetch_options = &gateway_options;
	err = rg_checkpoint_store_open(&store, directory, device->verifier,
				       &tile_source);
	if (err)
		return err;
	/* A slow log must not block this user's other requests. */
	rg_checkpoint_store_unlock(&store);
	options.now = time(NULL);
	return rg_candidates_select(candidates, list, &options) ?:
		       rg_checkpoint_store_save(&store);
}

int device_select_candidates(const struct device *device, const char *service,
			     struct rg_candidates *candidates)
{
	RG_CLEANUP(rg_node_list_free) struct rg_node_list list = {};
	rg_autobuf struct rg_buf encoded = {};

	return fetch_node_list(device, service, &encoded)		    ?:
		       rg_node_list_decode(&list, rg_buf_to_span(&encoded)) ?:
		       select_from_list(device, service, &list, candidates);
}

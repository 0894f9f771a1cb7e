// SPDX-License-Identifier: Apache-2.0
/* A policy's "releases": the trusted release set of a proxy. */
#include <stdlib.h>
#include <string.h>

#include "lib/base/text.h"
#include "lib/tlog/entry.h"

#include "private.h"

static int compare_digests(const void *left, const void *right)
{
	return memcmp(left, right, RG_DIGEST_SIZE);
}

bool rg_release_set_has(const struct rg_release_set *set,
			const uint8_t release[RG_DIGEST_SIZE])
{
	return bsearch(release, set->digests, set->count, RG_DIGEST_SIZE,
		       compare_digests);
}

static int read_release(const struct rg_yaml_node *node, void *user_data)
{
	struct rg_release_set *set = user_data;
	int err = rg_yaml_expect(node, RG_YAML_TEXT);
	struct rg_tlog_entry entry;

	if (err)
		return err;
	if (rg_tlog_entry_parse_name(&entry, rg_span_from_str(node->text)) ||
	    entry.kind != RG_TLOG_ENTRY_SOFTWARE)
		return rg_yaml_set_error(
			node,
			"expected software:HEX, as relgate-image prints it");
	if (rg_release_set_has(set, entry.digest))
		return 0;
	if (set->count == RG_RELEASES_MAX)
		return rg_yaml_set_error(node, "more than %d releases",
					 RG_RELEASES_MAX);
	memcpy(set->digests[set->count++], entry.digest, RG_DIGEST_SIZE);
	qsort(set->digests, set->count, RG_DIGEST_SIZE, compare_digests);
	return 0;
}

int rg_releases_read(const struct rg_yaml_node *node, struct rg_policy *policy)
{
	int err = rg_yaml_for_each(node, RG_YAML_LIST, read_release,
				   &policy->releases);

	if (err || !node)
		return err;
	if (policy->role != RG_ROLE_PROXY)
		return rg_yaml_set_error(node,
					 "only a proxy forwards to releases");
	/*
	 * An empty list suggests "none", but an empty set allows any release.
	 */
	if (!policy->releases.count)
		return rg_yaml_set_error(
			node,
			"list a release, or leave the key out to trust every release in the log");
	return 0;
}

json_t *rg_releases_to_json(const struct rg_release_set *set)
{
	json_t *array = json_array();

	for (size_t i = 0; i < set->count; i++)
		json_array_append_new(array,
				      json_sprintf("software:%s",
						   RG_HEX(set->digests[i])));
	return array;
}

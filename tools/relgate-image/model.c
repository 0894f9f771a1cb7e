// SPDX-License-Identifier: Apache-2.0
/*
 * Verifies the model digests in a policy, which reports show to users, against
 * the contents of the volumes.
 */
#include <string.h>

#include "lib/base/text.h"
#include "lib/fs/file.h"

#include "image.h"
#include "squashfs.h"

static const struct rg_volume *find_volume(const struct rg_volume *volumes,
					   size_t count, const char *path)
{
	for (size_t i = count - 1; i > 0; i--)
		if (rg_path_is_within(path, volumes[i].mount))
			return &volumes[i];
	return volumes;
}

static int check_model(const struct rg_model *model,
		       const struct rg_volume *volumes, size_t count,
		       size_t index, struct rg_span partition)
{
	const struct rg_volume *volume = &volumes[index];
	uint8_t digest[RG_DIGEST_SIZE];
	int ret;

	if (find_volume(volumes, count, model->path) != volume)
		return 0;
	for (size_t i = index + 1; i < count; i++)
		if (rg_path_is_within(volumes[i].mount, model->path))
			return rg_set_error(
				-EINVAL,
				"the volume %s is mounted inside the model",
				volumes[i].mount);
	/* The verity hash covers only the data blocks. */
	partition.len = volume->blocks * RG_LAYOUT_BLOCK_SIZE;
	ret = squashfs_compute_digest(
		partition, model->path + strlen(volume->mount), digest);
	if (!ret && memcmp(digest, model->digest, RG_DIGEST_SIZE))
		return rg_set_error(-EACCES,
				    "the SHA-256 is %s, but the policy has %s",
				    RG_HEX(digest), RG_HEX(model->digest));
	return ret;
}

void models_list_on_volume(const struct rg_policy *policy, const char *mount,
			   json_t *names)
{
	for (size_t i = 0; i < policy->app_count; i++) {
		const char *path = policy->apps[i].model.path;

		if (path && rg_path_is_within(path, mount))
			json_array_append_new(
				names, json_sprintf("the model %s", path));
	}
}

int models_check(const struct rg_policy *policy,
		 const struct rg_volume *volumes, size_t count, size_t index,
		 struct rg_span partition)
{
	for (size_t i = 0; i < policy->app_count; i++) {
		const struct rg_model *model = &policy->apps[i].model;

		if (model->path &&
		    check_model(model, volumes, count, index, partition))
			return rg_prefix_error(-EACCES, "the model %s",
					       model->path);
	}
	return 0;
}

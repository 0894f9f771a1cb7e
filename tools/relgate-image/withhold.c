// SPDX-License-Identifier: Apache-2.0
/* Decides which volumes are marked as data, and so may be withheld. */
#include "lib/fs/file.h"
#include "lib/volume/volume.h"

#include "image.h"

int withhold_check_mount(const struct rg_policy *policy, const char *mount)
{
	const int ret = rg_data_check_mount(mount);

	if (ret || !strcmp(mount, RG_LAYOUT_SECRETS))
		return ret;
	for (size_t i = 0; i < policy->app_count; i++) {
		const char *path = policy->apps[i].model.path;

		if (path && rg_path_is_within(path, mount))
			return 0;
	}
	return rg_set_error(
		-EACCES,
		"%s is not " RG_LAYOUT_SECRETS
		" and holds no model that the policy declares; give an app \"model: {path: ..., sha256: ...}\"",
		mount);
}

static int map_file(void *files, const char *path, struct rg_span *content)
{
	return extent_map(tree_find_nofollow(files, path)->attributes.content,
			  content);
}

int withhold_check_volume(const struct rg_policy *policy, struct tree *root,
			  const struct rg_volume *volume, struct tree *files,
			  const struct scratch *image)
{
	const struct rg_data_reader reader = { map_file, extent_unmap, files };
	const struct node *mount_point = tree_find(root, volume->mount);
	automap struct rg_span bytes = { 0 };
	int ret = withhold_check_mount(policy, volume->mount);

	if (!ret && mount_point->child_count)
		return rg_set_error(
			-EACCES,
			"the volume would hide the root's %s/%s; remove that from the root",
			volume->mount, mount_point->children[0]->name);
	ret = ret ?: extent_map(scratch_get_extent(image), &bytes);
	return ret ?: rg_data_check_volume(volume->mount, bytes, &reader);
}

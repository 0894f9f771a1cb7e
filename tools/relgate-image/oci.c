// SPDX-License-Identifier: Apache-2.0
/* Unpacks a container image's layers, and verifies each against its digests. */
#include <string.h>
#include <sys/param.h>
#include <sys/stat.h>

#include "lib/base/text.h"
#include "lib/crypto/crypto.h"

#include "oci.h"

static int map_file(struct tree *layout, const char *path,
		    struct rg_span *bytes)
{
	const struct node *node = tree_find(layout, path);

	if (!node || !S_ISREG(node->attributes.mode))
		return rg_set_error(-ENOENT, "%s is missing", path);
	return extent_map(node->attributes.content, bytes);
}

static void hash_blob(uint8_t digest[RG_DIGEST_SIZE], struct rg_span blob)
{
	rg_autoprogress struct rg_progress progress =
		rg_progress_start(blob.len, "Checking an OCI blob");
	rg_autosha256 struct rg_sha256 hash = { 0 };

	for (size_t offset = 0; offset < blob.len; offset += MIB) {
		const size_t len = MIN(blob.len - offset, (size_t)MIB);

		rg_sha256_add(&hash, RG_SPAN(blob.data + offset, len));
		rg_progress_add(&progress, len);
	}
	rg_sha256_peek_digest(digest, &hash);
}

int oci_map_blob(struct tree *layout, const json_t *descriptor,
		 struct rg_span *bytes)
{
	const char *name = oci_get_string(descriptor, "digest");
	rg_autofree char *path = NULL;
	uint8_t digest[RG_DIGEST_SIZE];
	int ret;

	if (json_is_string(descriptor))
		return map_file(layout, json_string_value(descriptor), bytes);
	if (strncmp(name, OCI_ALGORITHM, strlen(OCI_ALGORITHM)))
		return rg_set_error(-EINVAL, "\"%s\" is not a SHA-256 digest",
				    name);
	name += strlen(OCI_ALGORITHM);
	path = rg_asprintf("blobs/sha256/%s", name);
	ret = map_file(layout, path, bytes);
	if (ret)
		return ret;
	hash_blob(digest, *bytes);
	if (strcmp(name, RG_HEX(digest)))
		return rg_set_error(-EBADMSG, "%s does not match its digest",
				    path);
	return 0;
}

/*
 * @diff_id is the only integrity check of a Docker archive's layer. It also
 * verifies the order of the layers.
 */
static int add_layer(struct tree *tree, struct tree *layout,
		     const json_t *descriptor, const json_t *diff_id)
{
	automap struct rg_span bytes = { 0 };
	rg_autofree char *actual = NULL;
	uint8_t digest[RG_DIGEST_SIZE];
	const char *expected = json_string_value(diff_id) ?: "";
	const int ret = oci_map_blob(layout, descriptor, &bytes) ?:
				tree_add_layer(tree, bytes, digest);

	if (ret || !diff_id)
		return ret;
	actual = rg_asprintf(OCI_ALGORITHM "%s", RG_HEX(digest));
	if (strcmp(actual, expected))
		return rg_set_error(
			-EBADMSG,
			"the uncompressed digest is %s, but the image's diff_ids has %s",
			actual, expected);
	return 0;
}

static int add_layers(struct tree *tree, struct tree *layout,
		      const json_t *image)
{
	const json_t *layers = json_object_get(image, "layers"), *descriptor;
	const json_t *config = json_object_get(image, "config");
	const json_t *diff_ids =
		json_object_get(json_object_get(config, "rootfs"), "diff_ids");
	size_t i;

	if (diff_ids && json_array_size(diff_ids) != json_array_size(layers))
		return rg_set_error(-EBADMSG,
				    "the image has %zu layers but %zu diff_ids",
				    json_array_size(layers),
				    json_array_size(diff_ids));
	json_array_foreach(layers, i, descriptor) {
		const int ret = add_layer(tree, layout, descriptor,
					  json_array_get(diff_ids, i));

		if (ret)
			return rg_prefix_error(ret, "layer %zu", i + 1);
	}
	return 0;
}

int tree_add_oci(struct tree *tree, struct tree *layout, const char *tag)
{
	/*
	 * A separate tree confines the image's links and whiteouts to its own
	 * files.
	 */
	autotree struct tree *files = tree_new();
	json_auto_t *image = NULL;
	int ret = oci_select_image(layout, tag, &image);

	ret = ret ?: add_layers(files, layout, image);
	return ret ?: tree_merge(tree, &files);
}

/* SPDX-License-Identifier: Apache-2.0 */
/*
 * Container images: OCI layouts, and the archives of docker save and podman
 * save.
 */
#ifndef IMAGE_OCI_H
#define IMAGE_OCI_H

#include <jansson.h>

#include "tree.h"

#define OCI_MARKER "oci-layout"
#define OCI_ALGORITHM "sha256:"

/**
 * oci_map_blob() - Map a file of a saved image.
 * @layout: The saved image's files.
 * @descriptor: An OCI descriptor, whose digest is verified; or a string, the
 *   path.
 * @bytes: The file, to be unmapped by the caller whatever the result.
 *
 * Return: 0 or a negative errno.
 */
int oci_map_blob(struct tree *layout, const json_t *descriptor,
		 struct rg_span *bytes);

/**
 * oci_is_docker_archive() - Detect the format of docker save and podman save.
 * @layout: A source's files.
 *
 * Return: Whether @layout has a manifest.json of that format.
 */
bool oci_is_docker_archive(struct tree *layout);

/**
 * oci_select_image() - Find the one image for linux/amd64.
 * @layout: An OCI layout or a Docker archive.
 * @tag: Limits the search to images of this name, unless NULL.
 * @image: Set to a new reference: {"layers": [DESCRIPTOR...], "config":
 *   OBJECT}. "config" is absent if the manifest has none.
 *
 * Return: 0, or a negative errno if there is no such image, or more than one.
 */
int oci_select_image(struct tree *layout, const char *tag, json_t **image);

/**
 * oci_get_string() - Get a string member of a JSON object.
 * @object: The object, or NULL.
 * @key: The name of the member.
 *
 * Return: The string, which @object owns; or "" if there is no such string.
 */
static inline const char *oci_get_string(const json_t *object, const char *key)
{
	return json_string_value(json_object_get(object, key)) ?: "";
}

#endif

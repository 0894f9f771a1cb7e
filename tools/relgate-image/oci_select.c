// SPDX-License-Identifier: Apache-2.0
/*
 * Chooses one image, by tag and platform, from an OCI layout or a Docker
 * archive.
 */
#include "oci.h"

#define PLATFORM "linux/amd64"
#define NESTING_MAX 4
#define MANIFESTS_MAX 1024
#define DOCUMENT_MAX ((size_t)4 * MIB)

struct selection {
	struct tree *layout;
	json_t *images; /* by digest: an image with two tags counts once */
	json_t *other_platforms; /* a set, for the error message */
	size_t manifest_count;
};

static int load_document(struct tree *layout, const json_t *descriptor,
			 json_t **document)
{
	const char *name = json_string_value(descriptor) ?:
				   oci_get_string(descriptor, "digest");
	automap struct rg_span bytes = { 0 };
	const int ret = oci_map_blob(layout, descriptor, &bytes);
	json_error_t error;

	if (ret)
		return ret;
	if (!bytes.len || bytes.len > DOCUMENT_MAX)
		return rg_set_error(-EINVAL,
				    "%s has %zu bytes; expected 1 to %zu", name,
				    bytes.len, DOCUMENT_MAX);
	*document = json_loadb((const char *)bytes.data, bytes.len,
			       JSON_REJECT_DUPLICATES | JSON_ALLOW_NUL, &error);
	return *document ? 0 :
			   rg_set_error(-EINVAL, "%s is not JSON: %s", name,
					error.text);
}

static int load_file(struct tree *layout, const char *path, json_t **document)
{
	json_auto_t *descriptor = json_string(path);

	return load_document(layout, descriptor, document);
}

/*
 * @platform is a descriptor's platform or an image's configuration; NULL is
 * accepted. A rejected platform is recorded for the error message.
 */
static bool accept_platform(struct selection *selection, const json_t *platform)
{
	rg_autofree char *name =
		rg_asprintf("%s/%s", oci_get_string(platform, "os"),
			    oci_get_string(platform, "architecture"));

	if (!platform || !strcmp(name, PLATFORM))
		return true;
	json_object_set_new(selection->other_platforms,
			    strcmp(name, "/") ? name : "no platform",
			    json_true());
	return false;
}

static int add_image(struct selection *selection, const char *id,
		     const json_t *config_descriptor, json_t *layers)
{
	json_auto_t *config = NULL;
	const int ret = config_descriptor ?
				load_document(selection->layout,
					      config_descriptor, &config) :
				0;

	if (!ret && accept_platform(selection, config))
		json_object_set_new(selection->images, id,
				    json_pack("{sOsO*}", "layers", layers,
					      "config", config));
	return ret;
}

/*
 * Whether the image needs instructions beyond those of every x86-64 processor.
 */
static bool has_variant(const json_t *descriptor)
{
	const char *variant = oci_get_string(
		json_object_get(descriptor, "platform"), "variant");

	return *variant && strcmp(variant, "v1");
}

static int add_descriptor(struct selection *selection, const json_t *descriptor,
			  unsigned int depth);

/* Adds an index's manifests, but skips variants if one has no variant. */
static int add_index(struct selection *selection, const json_t *manifests,
		     unsigned int depth)
{
	const json_t *descriptor;
	bool has_baseline = false;
	int ret = 0;
	size_t i;

	if (depth == NESTING_MAX)
		return rg_set_error(-ELOOP, "indexes nest more than %d deep",
				    NESTING_MAX);
	json_array_foreach(manifests, i, descriptor)
		has_baseline |= accept_platform(selection,
						json_object_get(descriptor,
								"platform")) &&
				!has_variant(descriptor);
	json_array_foreach(manifests, i, descriptor)
		if (!ret && !(has_baseline && has_variant(descriptor)))
			ret = add_descriptor(selection, descriptor, depth + 1);
	return ret;
}

static int add_descriptor(struct selection *selection, const json_t *descriptor,
			  unsigned int depth)
{
	const char *media_type = oci_get_string(descriptor, "mediaType");
	const char *digest = oci_get_string(descriptor, "digest");
	json_auto_t *document = NULL;
	json_t *layers, *manifests;
	int ret;

	/* The OCI specification has readers ignore unknown media types. */
	if (*media_type && !strstr(media_type, ".manifest.") &&
	    !strstr(media_type, ".index."))
		return 0;
	if (!accept_platform(selection,
			     json_object_get(descriptor, "platform")))
		return 0;
	if (++selection->manifest_count > MANIFESTS_MAX)
		return rg_set_error(
			-E2BIG,
			"the layout lists over %d manifests; choose one with " OCI_PREFIX
			"PATH:TAG",
			MANIFESTS_MAX);
	ret = load_document(selection->layout, descriptor, &document);
	if (ret)
		return ret;
	layers = json_object_get(document, "layers");
	manifests = json_object_get(document, "manifests");
	if (json_is_array(layers))
		return add_image(selection, digest,
				 json_object_get(document, "config"), layers);
	if (json_is_array(manifests))
		return add_index(selection, manifests, depth);
	return rg_set_error(-EINVAL, "%s lists neither layers nor manifests",
			    digest);
}

static int add_docker_entry(struct selection *selection, const json_t *entry)
{
	const char *config_path = oci_get_string(entry, "Config");
	json_t *layers = json_object_get(entry, "Layers");

	if (!*config_path || !json_is_array(layers))
		return rg_set_error(
			-EINVAL,
			"an entry of manifest.json lacks Config or Layers");
	if (++selection->manifest_count > MANIFESTS_MAX)
		return rg_set_error(
			-E2BIG,
			"manifest.json lists over %d images; choose one with " OCI_PREFIX
			"PATH:TAG",
			MANIFESTS_MAX);
	return add_image(selection, config_path,
			 json_object_get(entry, "Config"), layers);
}

/* The names of an entry in index.json or in manifest.json, as a new array. */
static json_t *get_tags(const json_t *entry)
{
	static const char *const keys[] = { "org.opencontainers.image.ref.name",
					    "io.containerd.image.name" };
	const json_t *annotations = json_object_get(entry, "annotations");
	json_t *tags = json_array();

	json_array_extend(tags, json_object_get(entry, "RepoTags"));
	for (size_t i = 0; i < ARRAY_SIZE(keys); i++)
		json_array_append(tags, json_object_get(annotations, keys[i]));
	return tags;
}

/* With @allow_suffix, "app:1" and "1" both match "docker.io/library/app:1". */
static bool has_tag(const json_t *entry, const char *tag, bool allow_suffix)
{
	json_auto_t *tags = get_tags(entry);
	const json_t *item;
	size_t i;

	json_array_foreach(tags, i, item) {
		const char *name = json_string_value(item) ?: "";
		const size_t start = strlen(name) - strlen(tag);

		if (strlen(name) >= strlen(tag) && !strcmp(name + start, tag) &&
		    (!start || (allow_suffix && strchr("/:", name[start - 1]))))
			return true;
	}
	return false;
}

/*
 * Returns the entries with exactly @tag or, if there is none, with that suffix.
 * All entries match a NULL @tag.
 */
static json_t *filter_entries(const json_t *entries, const char *tag)
{
	json_t *matches = json_array(), *entry;
	size_t i;

	for (int pass = 0; pass < 2 && !json_array_size(matches); pass++)
		json_array_foreach(entries, i, entry)
			if (!tag || has_tag(entry, tag, pass))
				json_array_append(matches, entry);
	return matches;
}

static void append_list_item(struct rg_buf *list, const char *item)
{
	rg_buf_printf(list, "%s%s", list->len ? ", " : "", item);
}

static const char *format_tags(struct rg_buf *list, const json_t *entries)
{
	const json_t *entry, *tag;
	size_t i, j;

	json_array_foreach(entries, i, entry) {
		json_auto_t *tags = get_tags(entry);

		json_array_foreach(tags, j, tag)
			append_list_item(list, json_string_value(tag) ?: "");
	}
	return list->len ? rg_buf_to_str(list) : "none";
}

static int check_unique(const struct selection *selection,
			const json_t *entries)
{
	const size_t image_count = json_object_size(selection->images);
	rg_autobuf struct rg_buf list = { 0 };
	const json_t *unused;
	const char *platform;

	if (image_count == 1)
		return 0;
	if (image_count)
		return rg_set_error(-EINVAL,
				    "%zu images are for " PLATFORM
				    "; choose one with " OCI_PREFIX
				    "PATH:TAG (tags: %s)",
				    image_count, format_tags(&list, entries));
	json_object_foreach(selection->other_platforms, platform, unused)
		append_list_item(&list, platform);
	return rg_set_error(-ENOEXEC,
			    "no image is for " PLATFORM
			    " (found: %s); build it with --platform " PLATFORM,
			    list.len ? rg_buf_to_str(&list) : "no image");
}

static int select_entry(struct tree *layout, const json_t *entries,
			bool is_docker, const char *tag, json_t **image)
{
	json_auto_t *matches = filter_entries(entries, tag);
	json_auto_t *images = json_object();
	json_auto_t *other_platforms = json_object();
	struct selection selection = { layout, images, other_platforms, 0 };
	rg_autobuf struct rg_buf list = { 0 };
	const json_t *entry;
	int ret = 0;
	size_t i;

	if (tag && !json_array_size(matches))
		return rg_set_error(-ENOENT,
				    "no image has the tag \"%s\" (tags: %s)",
				    tag, format_tags(&list, entries));
	json_array_foreach(matches, i, entry)
		if (!ret)
			ret = is_docker ? add_docker_entry(&selection, entry) :
					  add_descriptor(&selection, entry, 1);
	ret = ret ?: check_unique(&selection, matches);
	if (!ret)
		*image = json_incref(
			json_object_iter_value(json_object_iter(images)));
	return ret;
}

/* NULL for any other manifest.json, such as that of a web application. */
static json_t *load_docker_manifest(struct tree *layout)
{
	json_auto_t *manifest = NULL;
	const json_t *first;

	if (load_file(layout, "manifest.json", &manifest))
		return NULL;
	first = json_array_get(manifest, 0);
	return json_object_get(first, "Config") &&
			       json_object_get(first, "Layers") ?
		       json_incref(manifest) :
		       NULL;
}

bool oci_is_docker_archive(struct tree *layout)
{
	json_auto_t *manifest = load_docker_manifest(layout);

	return manifest;
}

int oci_select_image(struct tree *layout, const char *tag, json_t **image)
{
	json_auto_t *docker_manifest = load_docker_manifest(layout);
	json_auto_t *index = NULL;
	int ret;

	/*
	 * Docker 25 and later write both formats, and load manifest.json. That
	 * lists only the host's platform, whereas index.json may list others.
	 */
	if (docker_manifest) {
		ret = select_entry(layout, docker_manifest, true, tag, image);
		if (ret != -ENOEXEC || !tree_find(layout, OCI_MARKER))
			return ret;
	}
	return load_file(layout, "index.json", &index) ?:
		       select_entry(layout, json_object_get(index, "manifests"),
				    false, tag, image);
}

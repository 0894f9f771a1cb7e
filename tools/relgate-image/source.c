// SPDX-License-Identifier: Apache-2.0
/* Reads directories and archives into a tree. */
#include <archive.h>
#include <archive_entry.h>
#include <fnmatch.h>
#include <fts.h>
#include <inttypes.h>
#include <limits.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "oci.h"

#define WHITEOUT ".wh."
#define OPAQUE_WHITEOUT ".wh..wh..opq"
#define CHUNK_SIZE (256 * 1024)

static void free_reader(struct archive **reader)
{
	archive_read_free(*reader);
}

static int set_read_error(struct archive *reader)
{
	return rg_set_error(-EINVAL, "%s",
			    archive_error_string(reader) ?:
				    "the archive is damaged");
}

static struct archive *new_reader(void)
{
	struct archive *reader = archive_read_new();

	archive_read_support_filter_gzip(reader);
	archive_read_support_filter_bzip2(reader);
	archive_read_support_filter_xz(reader);
	archive_read_support_filter_zstd(reader);
	return reader;
}

static void update_progress(struct archive *reader,
			    struct rg_progress *progress)
{
	rg_progress_add(progress,
			archive_filter_bytes(reader, -1) - progress->completed);
}

static int store_content(struct tree *tree, struct archive *reader,
			 struct extent *content, struct rg_progress *progress)
{
	static uint8_t chunk[CHUNK_SIZE];
	la_ssize_t len;
	int ret = 0;

	*content = tree_start_extent(tree);
	while (!ret &&
	       (len = archive_read_data(reader, chunk, sizeof(chunk)))) {
		if (len < 0)
			return set_read_error(reader);
		ret = scratch_write(&tree->store, RG_SPAN(chunk, len));
		content->size += len;
		update_progress(reader, progress);
	}
	return ret;
}

int tree_put_decompressed(struct tree *tree, const char *path,
			  const char *source)
{
	RG_CLEANUP(free_reader) struct archive *reader = new_reader();
	struct file_attributes attributes = { .mode = S_IFREG | 0644 };
	struct rg_progress no_progress = { 0 };
	struct archive_entry *entry;
	int ret;

	archive_read_support_format_raw(reader);
	if (archive_read_open_filename(reader, source, MIB) ||
	    archive_read_next_header(reader, &entry))
		ret = set_read_error(reader);
	else
		ret = store_content(tree, reader, &attributes.content,
				    &no_progress);
	return ret ? rg_prefix_error(ret, "%s", source) :
		     tree_put(tree, path, &attributes);
}

/*
 * Resolves a layer's path as umoci does: ".." lexically, then the links in all
 * but the last component. NULL after an error.
 */
static char *resolve_layer_path(struct tree *tree, const char *path)
{
	rg_autofree char *normalized = NULL;
	rg_autofree char *parent = NULL;
	char *slash;

	if (strlen(path) >= PATH_MAX) {
		rg_set_error(-ENAMETOOLONG, "a path exceeds %d bytes: %s",
			     PATH_MAX - 1, path);
		return NULL;
	}
	normalized = tree_resolve_path(NULL, path);
	slash = strrchr(normalized, '/');
	if (!slash)
		return rg_strdup("/");
	*slash = '\0';
	parent = tree_resolve_path(tree, normalized);
	if (parent)
		return rg_asprintf("%s/%s", parent, slash + 1);
	rg_set_error(-ELOOP, "the symbolic links in %s form a loop", path);
	return NULL;
}

static int apply_whiteout(struct tree *tree, const char *path)
{
	const char *name = basename(path),
		   *hidden_name = name + strlen(WHITEOUT);
	const bool opaque = !strcmp(name, OPAQUE_WHITEOUT);
	rg_autofree char *hidden = NULL;
	struct node *node;

	if (!*hidden_name || !strcmp(hidden_name, ".") ||
	    !strcmp(hidden_name, ".."))
		return rg_set_error(-EINVAL, "the whiteout %s names no file",
				    path);
	hidden = rg_asprintf("%.*s%s", (int)(name - path), path,
			     opaque ? "." : hidden_name);
	node = tree_find_nofollow(tree, hidden);
	if (node && !opaque)
		tree_apply_whiteout(tree, node);
	for (size_t i = node && opaque ? node->child_count : 0; i > 0; i--)
		tree_apply_whiteout(tree, node->children[i - 1]);
	return 0;
}

static int add_hard_link(struct tree *tree, const char *path,
			 const char *target)
{
	const struct node *target_node = tree_find_nofollow(tree, target);
	struct file_attributes attributes;

	if (!target_node || S_ISDIR(target_node->attributes.mode))
		return rg_set_error(-ENOENT,
				    "%s is a hard link to the missing file %s",
				    path, target);
	attributes = target_node->attributes;
	return tree_put(tree, path, &attributes);
}

static int add_entry(struct tree *tree, struct archive *reader,
		     struct archive_entry *entry, const char *path,
		     struct rg_progress *progress)
{
	struct file_attributes attributes = { .mode = archive_entry_mode(entry),
					      .uid = archive_entry_uid(entry),
					      .gid = archive_entry_gid(entry),
					      .mtime = archive_entry_mtime(
						      entry) };
	int ret = 0;

	if (archive_entry_hardlink(entry))
		return add_hard_link(tree, path, archive_entry_hardlink(entry));
	if (S_ISREG(attributes.mode))
		ret = store_content(tree, reader, &attributes.content,
				    progress);
	else if (S_ISLNK(attributes.mode))
		attributes.target = tree_copy_string(
			tree, archive_entry_symlink(entry) ?: "");
	return ret ?: tree_put(tree, path, &attributes);
}

/*
 * The link replaces what is at @path before its target is looked up. A FIFO is
 * the placeholder meanwhile.
 */
static int add_layer_hard_link(struct tree *tree, const char *path,
			       const char *target)
{
	rg_autofree char *resolved = NULL;
	const int ret = tree_put(tree, path,
				 &(struct file_attributes){ .mode = S_IFIFO });

	if (ret)
		return ret;
	resolved = resolve_layer_path(tree, target);
	if (!resolved)
		return -EINVAL;
	if (!strcmp(resolved, path))
		return rg_set_error(-EINVAL, "%s is a hard link to itself",
				    path);
	return add_hard_link(tree, path, resolved);
}

static int add_layer_entry(struct tree *tree, struct archive *reader,
			   struct archive_entry *entry)
{
	rg_autofree char *path =
		resolve_layer_path(tree, archive_entry_pathname(entry));
	struct rg_progress no_progress = { 0 };

	if (!path)
		return -EINVAL;
	if (!strncmp(basename(path), WHITEOUT, strlen(WHITEOUT)))
		return apply_whiteout(tree, path);
	if (archive_entry_hardlink(entry))
		return add_layer_hard_link(tree, path,
					   archive_entry_hardlink(entry));
	return add_entry(tree, reader, entry, path, &no_progress);
}

/* Returns 1 with the next entry, 0 at the end, or an error. */
static int read_header(struct archive *reader, struct archive_entry **entry)
{
	const int status = archive_read_next_header(reader, entry);

	if (status == ARCHIVE_EOF)
		return 0;
	/* ARCHIVE_WARN is for a name that is not UTF-8; accept that name. */
	if ((status != ARCHIVE_OK && status != ARCHIVE_WARN) ||
	    !archive_entry_pathname(*entry))
		return set_read_error(reader);
	/* A link copies its target's content, so its own data would be lost. */
	if (archive_entry_hardlink(*entry) && archive_entry_size(*entry))
		return rg_set_error(-EINVAL,
				    "the hard link %s has %" PRId64
				    " bytes of data, which is not supported",
				    archive_entry_pathname(*entry),
				    archive_entry_size(*entry));
	return 1;
}

static int add_archive(struct tree *tree, struct rg_span bytes,
		       int (*enable_format)(struct archive *reader))
{
	RG_CLEANUP(free_reader) struct archive *reader = new_reader();
	rg_autoprogress struct rg_progress progress =
		rg_progress_start(bytes.len, "Reading an archive");
	struct archive_entry *entry;
	int ret = 0;

	enable_format(reader);
	if (archive_read_open_memory(reader, bytes.data, bytes.len))
		return set_read_error(reader);
	while (!ret && (ret = read_header(reader, &entry)) > 0)
		ret = add_entry(tree, reader, entry,
				archive_entry_pathname(entry), &progress);
	return ret;
}

int tree_add_cpio(struct tree *tree, struct rg_span bytes)
{
	return add_archive(tree, bytes, archive_read_support_format_cpio);
}

/*
 * A layer is decompressed by a reader of its own, to hash it in the same pass.
 */
struct layer_stream {
	struct archive *decompressor;
	struct rg_sha256 hash;
	struct rg_progress *progress;
};

static la_ssize_t read_layer_stream(struct archive *reader, void *user_data,
				    const void **data)
{
	static uint8_t chunk[CHUNK_SIZE];
	struct layer_stream *stream = user_data;
	const la_ssize_t len =
		archive_read_data(stream->decompressor, chunk, sizeof(chunk));

	if (len < 0) {
		archive_copy_error(reader, stream->decompressor);
		return ARCHIVE_FATAL;
	}
	rg_sha256_add(&stream->hash, RG_SPAN(chunk, len));
	update_progress(stream->decompressor, stream->progress);
	*data = chunk;
	return len;
}

static int add_layer_stream(struct tree *tree, struct layer_stream *stream)
{
	RG_CLEANUP(free_reader) struct archive *reader = archive_read_new();
	struct archive_entry *entry;
	const void *padding;
	la_ssize_t len = 0;
	int ret = 0;

	archive_read_support_format_tar(reader);
	if (archive_read_open(reader, stream, NULL, read_layer_stream, NULL))
		return set_read_error(reader);
	while (!ret && (ret = read_header(reader, &entry)) > 0)
		ret = add_layer_entry(tree, reader, entry);
	/* The digest also covers the padding after the last entry. */
	while (!ret && (len = read_layer_stream(reader, stream, &padding)) > 0)
		;
	return len < 0 ? set_read_error(reader) : ret;
}

int tree_add_layer(struct tree *tree, struct rg_span bytes,
		   uint8_t digest[RG_DIGEST_SIZE])
{
	RG_CLEANUP(free_reader) struct archive *decompressor = new_reader();
	rg_autoprogress struct rg_progress progress =
		rg_progress_start(bytes.len, "Reading a layer");
	struct layer_stream stream = { .decompressor = decompressor,
				       .progress = &progress };
	struct archive_entry *entry;
	int ret;

	tree->layer++;
	/* The first matching format is used; an empty layer has no entry. */
	archive_read_support_format_empty(decompressor);
	archive_read_support_format_raw(decompressor);
	if (archive_read_open_memory(decompressor, bytes.data, bytes.len))
		return set_read_error(decompressor);
	ret = read_header(decompressor, &entry);
	if (ret > 0)
		ret = add_layer_stream(tree, &stream);
	rg_sha256_peek_digest(digest, &stream.hash);
	rg_sha256_free(&stream.hash);
	return ret;
}

/* Python uses a cached .pyc file only if it records its source's mtime. */
static bool has_python_cache(const FTSENT *file)
{
	const int directory_length = file->fts_pathlen - file->fts_namelen;
	const char *extension = strrchr(file->fts_name, '.');
	rg_autofree char *cache = NULL;

	if (!extension || strcmp(extension, ".py") != 0)
		return false;
	cache = rg_asprintf("%.*s__pycache__", directory_length,
			    file->fts_path);
	return !access(cache, F_OK);
}

/*
 * For reproducible images, drop the uid, gid and mtime. The mtime stays if the
 * file has a Python cache.
 */
static int add_file(struct tree *tree, const FTSENT *file, const char *path)
{
	struct file_attributes attributes = {
		.mode = file->fts_statp->st_mode
	};
	char target[PATH_MAX] = "";

	switch (file->fts_info) {
	case FTS_F:
		attributes.content.path =
			tree_copy_string(tree, file->fts_path);
		attributes.content.size = file->fts_statp->st_size;
		if (has_python_cache(file))
			attributes.mtime = file->fts_statp->st_mtime;
		break;
	case FTS_SL:
	case FTS_SLNONE:
		if (readlink(file->fts_path, target, sizeof(target) - 1) < 0)
			return rg_set_system_error("cannot read %s",
						   file->fts_path);
		attributes.target = tree_copy_string(tree, target);
		break;
	case FTS_D:
		break;
	case FTS_DP:
	case FTS_DEFAULT:
		return 0;
	default:
		errno = file->fts_errno;
		return rg_set_system_error("cannot read %s", file->fts_path);
	}
	return tree_put(tree, path, &attributes);
}

static int add_directory(struct tree *tree, const char *directory)
{
	rg_autofree char *root_path = rg_asprintf("%s/.", directory);
	FTS *files = fts_open((char *[]){ root_path, NULL },
			      FTS_PHYSICAL | FTS_NOCHDIR, NULL);
	const FTSENT *file;
	int ret = 0;

	if (!files)
		return rg_set_system_error("cannot read the directory");
	while (!ret && (file = fts_read(files)))
		ret = add_file(tree, file, file->fts_path + strlen(root_path));
	fts_close(files);
	return ret;
}

static int add_directory_or_archive(struct tree *tree, const char *path)
{
	automap struct rg_span bytes = { 0 };
	struct extent extent;
	struct stat status;
	int ret;

	if (!stat(path, &status) && S_ISDIR(status.st_mode))
		return add_directory(tree, path);
	ret = extent_from_file(path, &extent);
	ret = ret ?: extent_map(extent, &bytes);
	return ret ?: add_archive(tree, bytes, archive_read_support_format_tar);
}

static size_t get_prefix_length(const char *source)
{
	/*
	 * skopeo's names for the same inputs. The content decides the format.
	 */
	static const char *const prefixes[] = { OCI_PREFIX, "oci-archive:",
						"docker-archive:" };

	for (size_t i = 0; i < ARRAY_SIZE(prefixes); i++)
		if (!strncmp(source, prefixes[i], strlen(prefixes[i])))
			return strlen(prefixes[i]);
	return 0;
}

/*
 * Both the path and the tag may contain colons, so the longest path that exists
 * wins.
 */
char *source_get_path(const char *source, const char **tag)
{
	const size_t prefix_length = get_prefix_length(source);
	char *path = rg_strdup(source + prefix_length), *colon;

	*tag = NULL;
	while (prefix_length && access(path, F_OK) &&
	       (colon = strrchr(path, ':'))) {
		*colon = '\0';
		*tag = source + prefix_length + (colon - path) + 1;
	}
	return path;
}

/*
 * Whether a top-level name is a SHA-256 digest followed by the pattern @suffix.
 */
static bool has_digest_name(const struct tree *files, const char *suffix)
{
	const size_t digest_length = (size_t)2 * RG_DIGEST_SIZE;

	for (size_t i = 0; i < files->root.child_count; i++) {
		const char *name = files->root.children[i]->name;

		if (strspn(name, "0123456789abcdef") == digest_length &&
		    !fnmatch(suffix, name + digest_length, 0))
			return true;
	}
	return false;
}

/*
 * A Docker archive's layers, or skopeo's dir: format. A model may also have a
 * manifest.json and files that are named by their digests.
 */
static bool has_image_blobs(struct tree *files)
{
	return has_digest_name(files, ".tar*") ||
	       (has_digest_name(files, "") && tree_find(files, "version"));
}

static bool any_subdirectory_contains(struct tree *files, const char *name)
{
	for (size_t i = 0; i < files->root.child_count; i++) {
		rg_autofree char *path = rg_asprintf(
			"%s/%s", files->root.children[i]->name, name);

		if (tree_find(files, path))
			return true;
	}
	return false;
}

/*
 * Reject a container image that was not recognised as one: its manifests and
 * blobs would become the node's files.
 */
static int check_not_image(struct tree *files)
{
	if (tree_find(files, OCI_MARKER))
		return rg_set_error(
			-EINVAL, "the source is an OCI image; put \"" OCI_PREFIX
				 "\" before its name");
	if ((tree_find(files, "index.json") &&
	     tree_find(files, "blobs/sha256")) ||
	    (tree_find(files, "manifest.json") && has_image_blobs(files)) ||
	    (has_digest_name(files, "") &&
	     any_subdirectory_contains(files, "layer.tar")) ||
	    (files->root.child_count == 1 &&
	     (any_subdirectory_contains(files, OCI_MARKER) ||
	      (any_subdirectory_contains(files, "manifest.json") &&
	       any_subdirectory_contains(files, "repositories")))))
		return rg_set_error(
			-EINVAL,
			"the source is a container image that is damaged, inside another directory, or in an unsupported format; write it with \"docker save\", or \"skopeo copy\" to oci-archive:");
	return 0;
}

static int add_source(struct tree *tree, const char *source)
{
	autotree struct tree *files = tree_new();
	const char *tag;
	rg_autofree char *path = source_get_path(source, &tag);
	const bool has_prefix = get_prefix_length(source);
	const int ret = add_directory_or_archive(files, path);

	if (ret)
		return ret;
	if (oci_is_docker_archive(files) ||
	    (has_prefix && tree_find(files, OCI_MARKER)))
		return tree_add_oci(tree, files, tag);
	if (has_prefix)
		return rg_set_error(
			-EINVAL,
			"found neither an " OCI_MARKER
			" file nor the manifest.json of \"docker save\"");
	return check_not_image(files) ?: tree_merge(tree, &files);
}

int tree_add_source(struct tree *tree, const char *source)
{
	const int ret = add_source(tree, source);

	return ret ? rg_prefix_error(ret, "%s", source) : 0;
}

// SPDX-License-Identifier: Apache-2.0
/*
 * Any OCI image that is accepted yields a consistent tree of directories,
 * regular files and symbolic links. The input is the image's blobs and then its
 * index, with SEPARATOR between them. In a document, "@N" is the digest of blob
 * N. The index is also a Docker archive's manifest.json, in which "N" is the
 * path of blob N.
 */
#include <limits.h>
#include <signal.h>
#include <sys/resource.h>
#include <sys/stat.h>

#include "lib/base/text.h"
#include "lib/crypto/crypto.h"

#include "tools/relgate-image/tree.h"
#include "fuzz.h"
#include "small_heap.h"

#define SEPARATOR "\n--\n"
#define BLOBS_MAX 10
/* A small archive can expand to a file that would fill the disk. */
#define STORE_MAX (16 * MIB)

struct blobs {
	char names[BLOBS_MAX][2 * RG_DIGEST_SIZE + 1];
	size_t count;
};

static void expand_digests(struct rg_buf *out, struct rg_span part,
			   const struct blobs *blobs)
{
	for (size_t i = 0; i < part.len; i++) {
		if (part.data[0] == '{' && part.data[i] == '@' &&
		    i + 1 < part.len &&
		    (size_t)(part.data[i + 1] - '0') < blobs->count)
			rg_buf_printf(out, "sha256:%s",
				      blobs->names[part.data[++i] - '0']);
		else
			rg_buf_append(out, RG_SPAN(part.data + i, 1));
	}
}

/* @blob_path is NULL for the index. */
static void add_docker_name(struct tree *layout, const char *blob_path,
			    size_t blob_count)
{
	rg_autofree char *name = blob_path ?
					 rg_asprintf("%zu", blob_count - 1) :
					 rg_strdup("manifest.json");
	const struct file_attributes link = {
		.mode = S_IFLNK,
		.target = tree_copy_string(layout, blob_path ?: "index.json")
	};

	if (tree_put(layout, name, &link))
		rg_die("%s", rg_get_error());
}

static void build_layout(struct tree *layout, struct rg_span rest)
{
	struct blobs blobs = { 0 };
	const uint8_t *end;

	do {
		rg_autobuf struct rg_buf file = { 0 };
		rg_autofree char *path = NULL;
		uint8_t digest[RG_DIGEST_SIZE];

		end = blobs.count < BLOBS_MAX ?
			      memmem(rest.data, rest.len, SEPARATOR,
				     strlen(SEPARATOR)) :
			      NULL;
		expand_digests(&file,
			       end ? RG_SPAN(rest.data, end - rest.data) : rest,
			       &blobs);
		if (end) {
			rg_sha256(digest, rg_buf_to_span(&file));
			path = rg_asprintf(
				"blobs/sha256/%s",
				rg_format_hex(blobs.names[blobs.count++],
					      RG_SPAN_OF(digest)));
			rest.len -= end + strlen(SEPARATOR) - rest.data;
			rest.data = end + strlen(SEPARATOR);
		}
		if (tree_put_bytes(layout, path ?: "index.json", 0644,
				   rg_buf_to_span(&file)))
			rg_die("%s", rg_get_error());
		add_docker_name(layout, path, blobs.count);
	} while (end);
}

static void check_subtree(struct tree *tree, const struct node *node,
			  const char *path)
{
	const mode_t mode = node->attributes.mode;

	assert(S_ISDIR(mode) ||
	       ((S_ISREG(mode) || S_ISLNK(mode)) && !node->child_count));
	assert(S_ISLNK(mode) == !!node->attributes.target);
	assert(tree_find_nofollow(tree, path) == node);
	tree_find(tree, path);
	for (size_t i = 0; i < node->child_count; i++) {
		const struct node *child = node->children[i];
		rg_autofree char *child_path =
			rg_asprintf("%s/%s", path, child->name);

		assert(child->parent == node &&
		       strlen(child->name) <= NAME_MAX);
		assert(!i ||
		       strcmp(node->children[i - 1]->name, child->name) < 0);
		check_subtree(tree, child, child_path);
	}
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
	autotree struct tree *layout = tree_new();
	autotree struct tree *tree = tree_new();

	signal(SIGXFSZ, SIG_IGN);
	if (setrlimit(RLIMIT_FSIZE, &(struct rlimit){ STORE_MAX, STORE_MAX }))
		rg_die("cannot limit the size of files: %m");
	build_layout(layout, RG_SPAN(data, size));
	if (!tree_add_oci(tree, layout, NULL))
		check_subtree(tree, &tree->root, "");
	return 0;
}

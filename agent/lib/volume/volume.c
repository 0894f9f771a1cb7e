// SPDX-License-Identifier: Apache-2.0
/* Decides which paths, file types and file names a data volume may have. */
#include <fnmatch.h>
#include <sys/stat.h>

#include "lib/fs/file.h"
#include "lib/node/layout.h"
#include "squashfs_list.h"

#include "private.h"

/* 128 MiB of metadata: enough for the block lists of a terabyte of weights. */
#define METADATA_READS_MAX 32768
#define DATA_PATH_MAX 1024

typedef int format_checker(struct rg_data_checker *checker,
			   struct rg_span content);

/*
 * Loaders choose a parser by extension, so the name selects the format here
 * too.
 */
static const struct {
	const char *pattern;
	format_checker *check;
} formats[] = {
	{ "?*.safetensors", rg_data_check_safetensors },
	{ "?*.gguf", rg_data_check_gguf },
	{ "?*.json", rg_data_check_json },
	{ "?*.pem", rg_data_check_pem },
};

/* These are code even with one of the extensions above. */
static const char *const code_names[] = { "*chat_template*", "*.jinja*",
					  "package.json" };

/*
 * Programs load JSON from these directories by default: Vulkan manifests, for
 * example.
 */
static const char *const system_directories[] = {
	"/bin", "/etc", "/lib", "/lib32", "/lib64", "/libx32", "/sbin", "/usr",
};

int rg_data_charge_bytes(struct rg_data_checker *checker, uint64_t byte_count)
{
	if (byte_count > RG_DATA_PARSED_BYTES_MAX - checker->parsed_bytes)
		return rg_set_error(
			-E2BIG,
			"the volume's JSON, PEM and headers exceed %zu MiB",
			RG_DATA_PARSED_BYTES_MAX >> 20);
	checker->parsed_bytes += byte_count;
	return 0;
}

int rg_data_check_mount(const char *mount)
{
	if (!strcmp(mount, RG_LAYOUT_SECRETS))
		return 0;
	if (!strcmp(mount, "/"))
		return rg_set_error(-EACCES,
				    "the root cannot be a data volume");
	for (size_t i = 0; i < ARRAY_SIZE(system_directories); i++)
		if (rg_path_is_within(mount, system_directories[i]))
			return rg_set_error(
				-EACCES,
				"programs search %s for code and settings; mount models elsewhere, such as /models",
				system_directories[i]);
	return 0;
}

/*
 * A secret must be PEM. Other text may be a script, or a password: the volume's
 * hash is public and unsalted, so anyone could test guesses against it.
 */
static int check_secret(struct rg_data_checker *checker, const char *name,
			struct rg_span content)
{
	int ret;

	if (strchr(name, '.') && fnmatch("?*.pem", name, 0))
		return rg_set_error(
			-EACCES,
			"a secret's name has no extension, or .pem; rename the file");
	ret = rg_data_check_pem(checker, content);
	if (ret != -EBADMSG)
		return ret;
	return rg_set_error(
		ret,
		"the file must hold only PEM certificates and unencrypted keys; send a password or token with \"relgate node secret\", since the volume's public hash would confirm a guess");
}

static int check_model_file(struct rg_data_checker *checker, const char *name,
			    struct rg_span content)
{
	for (size_t i = 0; i < ARRAY_SIZE(code_names); i++)
		if (!fnmatch(code_names[i], name, FNM_CASEFOLD))
			return rg_set_error(
				-EACCES,
				"a chat template or package manifest is code; move the file to the root");
	for (size_t i = 0; i < ARRAY_SIZE(formats); i++)
		if (!fnmatch(formats[i].pattern, name, 0))
			return formats[i].check(checker, content);
	return rg_set_error(
		-EACCES,
		"only *.safetensors, *.gguf, *.json and *.pem files are data; convert the file, or move it to the root");
}

int rg_data_check_file(struct rg_data_checker *checker, const char *name,
		       struct rg_span content)
{
	const int ret = strcmp(checker->mount, RG_LAYOUT_SECRETS) ?
				check_model_file(checker, name, content) :
				check_secret(checker, name, content);

	return ret ?: rg_data_check_polyglot(checker, content);
}

struct traversal {
	struct rg_data_checker checker;
	struct rg_squashfs squashfs;
	const struct rg_data_reader *reader;
};

static int check_leaf(struct traversal *traversal,
		      const struct rg_squashfs_node *node, const char *path)
{
	const struct rg_data_reader *reader = traversal->reader;
	struct rg_span content = { 0 };
	int ret;

	if (!S_ISREG(node->inode->base.mode))
		return rg_set_error(
			-EACCES,
			"a symbolic link or special file is not data; replace it with a regular file");
	ret = reader->map_file(reader->user_data, path, &content);
	if (ret)
		return ret;
	ret = rg_data_check_file(&traversal->checker, node->name, content);
	reader->unmap_file(&content);
	return ret;
}

static int check_node(struct traversal *traversal,
		      const struct rg_squashfs_node *node, const char *path)
{
	int ret = 0;

	/* This also bounds the recursion. */
	if (strlen(path) > DATA_PATH_MAX)
		return rg_set_error(-E2BIG,
				    "a path on the volume exceeds %d bytes",
				    DATA_PATH_MAX);
	if (!S_ISDIR(node->inode->base.mode)) {
		ret = check_leaf(traversal, node, path);
		return ret ? rg_prefix_error(ret, "%s%s",
					     traversal->checker.mount, path) :
			     0;
	}
	for (size_t i = 0; !ret && i < node->child_count; i++) {
		const struct rg_squashfs_node *child =
			&traversal->squashfs.nodes[node->first_child + i];
		rg_autofree char *child_path =
			rg_asprintf("%s/%s", path, child->name);

		ret = check_node(traversal, child, child_path);
	}
	return ret;
}

/*
 * readdir() on the mounted volume is insufficient: lookup uses a directory's
 * index, through which a crafted squashfs can serve files that readdir() omits.
 */
int rg_data_check_volume(const char *mount, struct rg_span image,
			 const struct rg_data_reader *reader)
{
	struct traversal traversal = {
		.checker.mount = mount,
		.squashfs = { .node_limit = RG_DATA_NODES_MAX,
			      .metadata_read_limit = METADATA_READS_MAX },
		.reader = reader,
	};
	int ret = rg_data_check_mount(mount);

	ret = ret ?: rg_squashfs_open(&traversal.squashfs, image);
	ret = ret ?: check_node(&traversal, traversal.squashfs.nodes, "");
	rg_squashfs_close(&traversal.squashfs);
	return ret;
}

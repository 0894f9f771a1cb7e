// SPDX-License-Identifier: Apache-2.0
/* Path lookup, insertion and merging in the in-memory file tree. */
#include <limits.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>
#include <sys/stat.h>
#include <unistd.h>

#include "tree.h"

#define LINKS_MAX 40
#define DEPTH_MAX 256

struct tree_string {
	struct tree_string *next;
	char text[];
};

/* The state of one path lookup. */
struct walk {
	struct tree *tree;
	bool create; /* create missing components as directories */
	bool unprivileged; /* require S_IXOTH on each directory */
	const struct node *denied; /* the directory without S_IXOTH */
	int link_count;
};

static const struct file_attributes implicit_directory = {
	.mode = S_IFDIR | 0755, .is_implicit = true
};

struct tree *tree_new(void)
{
	struct tree *tree = rg_zalloc(sizeof(*tree));

	tree->root.attributes = implicit_directory;
	tree->root.parent = &tree->root;
	tree->store = scratch_open();
	return tree;
}

static void free_children(struct node *node)
{
	for (size_t i = 0; i < node->child_count; i++) {
		free_children(node->children[i]);
		free(node->children[i]->name);
		free(node->children[i]);
	}
	free(node->children);
	node->children = NULL;
	node->child_count = 0;
}

void tree_freep(struct tree **tree)
{
	if (!*tree)
		return;
	tree_freep(&(*tree)->merged);
	for (struct tree_string *string = (*tree)->strings, *next; string;
	     string = next) {
		next = string->next;
		free(string);
	}
	free_children(&(*tree)->root);
	scratch_close(&(*tree)->store);
	free(*tree);
}

const char *tree_copy_string(struct tree *tree, const char *text)
{
	struct tree_string *string =
		rg_zalloc(sizeof(*string) + strlen(text) + 1);

	string->next = tree->strings;
	tree->strings = string;
	return memcpy(string->text, text, strlen(text));
}

struct extent tree_start_extent(struct tree *tree)
{
	const off_t offset =
		roundup(scratch_get_size(&tree->store), getpagesize());

	lseek(tree->store.fd, offset, SEEK_SET);
	return (struct extent){ tree->store.path, offset, 0 };
}

/* The index of @name among the children, or the index at which to insert it. */
static size_t find_child_index(const struct node *directory, const char *name)
{
	size_t low = 0, high = directory->child_count;

	while (low < high) {
		const size_t middle = low + (high - low) / 2;

		if (strcmp(directory->children[middle]->name, name) < 0)
			low = middle + 1;
		else
			high = middle;
	}
	return low;
}

static size_t get_depth(const struct node *node)
{
	size_t count = 0;

	for (; node->parent != node; node = node->parent)
		count++;
	return count;
}

static struct node *lookup_child(struct walk *walk, struct node *directory,
				 const char *name)
{
	const size_t index = find_child_index(directory, name);
	struct node *node;

	if (!*name || !strcmp(name, "."))
		return directory;
	if (!strcmp(name, ".."))
		return directory->parent;
	if (index < directory->child_count &&
	    !strcmp(directory->children[index]->name, name))
		return directory->children[index];
	if (!walk->create)
		return NULL;
	if (strlen(name) > NAME_MAX || get_depth(directory) >= DEPTH_MAX) {
		rg_set_error(
			-ENAMETOOLONG,
			"the limits are %d bytes in a name and %d names in a path",
			NAME_MAX, DEPTH_MAX);
		return NULL;
	}

	node = rg_zalloc(sizeof(*node));
	*node = (struct node){ .name = rg_strdup(name),
			       .attributes = implicit_directory,
			       .parent = directory };
	directory->children = rg_realloc_array(directory->children,
					       directory->child_count + 1,
					       sizeof(struct node *));
	memmove(directory->children + index + 1, directory->children + index,
		(directory->child_count++ - index) * sizeof(struct node *));
	directory->children[index] = node;
	return node;
}

static struct node *walk_path(struct walk *walk, struct node *node,
			      const char *path, bool follow_last)
{
	rg_autofree char *copy = rg_strdup(path);
	char *rest = copy, *name;

	if (*path == '/')
		node = &walk->tree->root;
	while (node && (name = strsep(&rest, "/"))) {
		if (!S_ISDIR(node->attributes.mode)) {
			rg_set_error(-ENOTDIR, "%s is not a directory",
				     node->name);
			return NULL;
		}
		if (walk->unprivileged && !(node->attributes.mode & S_IXOTH)) {
			walk->denied = node;
			return NULL;
		}
		/* Trailing slashes do not count as a further component. */
		rest = rest && rest[strspn(rest, "/")] ? rest : NULL;
		node = lookup_child(walk, node, name);
		if (!node || !S_ISLNK(node->attributes.mode) ||
		    (!rest && !follow_last))
			continue;
		if (++walk->link_count > LINKS_MAX) {
			rg_set_error(-ELOOP,
				     "the path's symbolic links form a loop");
			return NULL;
		}
		node = walk_path(walk, node->parent, node->attributes.target,
				 true);
	}
	return node;
}

struct node *tree_find(struct tree *tree, const char *path)
{
	return walk_path(&(struct walk){ .tree = tree }, &tree->root, path,
			 true);
}

struct node *tree_find_nofollow(struct tree *tree, const char *path)
{
	return walk_path(&(struct walk){ .tree = tree }, &tree->root, path,
			 false);
}

int tree_find_unprivileged(struct tree *tree, const char *path,
			   const struct node **node)
{
	struct walk walk = { .tree = tree, .unprivileged = true };
	const struct node *link;

	*node = walk_path(&walk, &tree->root, path, true);
	if (*node)
		return 0;
	if (walk.denied)
		return rg_set_error(
			-EACCES,
			"the directory %s has mode %03o, so an app cannot search it; run chmod a+rx",
			walk.denied->name,
			walk.denied->attributes.mode & ACCESSPERMS);
	link = tree_find_nofollow(tree, path);
	if (link)
		return rg_set_error(
			-ENOENT,
			"the symbolic link to %s leads to no file in the image",
			link->attributes.target);
	return rg_set_error(-ENOENT, "no such file in the image");
}

char *tree_resolve_path(struct tree *tree, const char *path)
{
	rg_autofree char *pending = rg_strdup(path);
	rg_autobuf struct rg_buf resolved = { 0 };
	const char *name;
	int link_count = 0;

	for (char *rest = pending; (name = strsep(&rest, "/"));) {
		const char *start = rg_buf_to_str(&resolved);
		const size_t parent_length = resolved.len;
		const struct node *node;
		char *expanded;

		if (!strcmp(name, ".."))
			resolved.len = (strrchr(start, '/') ?: start) - start;
		if (!*name || !strcmp(name, ".") || !strcmp(name, ".."))
			continue;
		rg_buf_printf(&resolved, "/%s", name);
		node = tree ? tree_find_nofollow(tree,
						 rg_buf_to_str(&resolved)) :
			      NULL;
		if (!node || !S_ISLNK(node->attributes.mode))
			continue;
		if (++link_count > LINKS_MAX)
			return NULL;
		resolved.len = *node->attributes.target == '/' ? 0 :
								 parent_length;
		expanded = rg_asprintf("%s/%s", node->attributes.target,
				       rest ?: "");
		free(pending);
		rest = pending = expanded;
	}
	return rg_strdup(rg_buf_to_str(&resolved));
}

int tree_put(struct tree *tree, const char *path,
	     const struct file_attributes *attributes)
{
	struct walk walk = { .tree = tree, .create = true };
	struct node *node = walk_path(&walk, &tree->root, path, false);

	if (!node)
		return rg_prefix_error(-EINVAL, "%s", path);
	if (node == &tree->root)
		return S_ISDIR(attributes->mode) ?
			       0 :
			       rg_set_error(-EINVAL,
					    "the root must be a directory");
	if (!S_ISDIR(attributes->mode))
		free_children(node);
	node->attributes = *attributes;
	for (; node != &tree->root; node = node->parent)
		node->layer = tree->layer;
	return 0;
}

int tree_put_directory(struct tree *tree, const char *path)
{
	const struct node *node = tree_find(tree, path);

	if (node && S_ISDIR(node->attributes.mode))
		return 0;
	return tree_put(tree, path, &implicit_directory);
}

int tree_put_bytes(struct tree *tree, const char *path, mode_t mode,
		   struct rg_span bytes)
{
	struct file_attributes attributes = {
		.mode = S_IFREG | mode, .content = tree_start_extent(tree)
	};

	attributes.content.size = bytes.len;
	return scratch_write(&tree->store, bytes) ?:
		       tree_put(tree, path, &attributes);
}

int tree_put_copy(struct tree *tree, const char *path, mode_t mode,
		  struct extent extent)
{
	automap struct rg_span bytes = { 0 };

	return extent_map(extent, &bytes) ?:
		       tree_put_bytes(tree, path, mode, bytes);
}

/* Keeps @other's store and strings for as long as @tree. */
static void adopt_tree(struct tree *tree, struct tree **other)
{
	struct tree **last = &tree->merged;

	free_children(&(*other)->root);
	while (*last)
		last = &(*last)->merged;
	*last = *other;
	*other = NULL;
}

static int merge_children(struct tree *tree, const struct node *directory,
			  const char *directory_path);

static int merge_directory(struct tree *tree, const struct node *upper,
			   const char *path)
{
	struct node *lower = tree_find(tree, path);
	int ret = 0;

	/* An implicit directory does not change an existing one. */
	if (upper->attributes.is_implicit)
		return merge_children(tree, upper, path) ?:
			       tree_put_directory(tree, path);
	if (!lower || !S_ISDIR(lower->attributes.mode))
		ret = tree_put(tree, path, &upper->attributes);
	else if (lower != &tree->root)
		lower->attributes = upper->attributes;
	return ret ?: merge_children(tree, upper, path);
}

/*
 * By path, not by node: through a link, a child can replace its own ancestor.
 */
static int merge_children(struct tree *tree, const struct node *directory,
			  const char *directory_path)
{
	int ret = 0;

	for (size_t i = 0; !ret && i < directory->child_count; i++) {
		const struct node *node = directory->children[i];
		rg_autofree char *path =
			rg_asprintf("%s/%s", directory_path, node->name);

		if (S_ISDIR(node->attributes.mode))
			ret = merge_directory(tree, node, path);
		else if (S_ISREG(node->attributes.mode) ||
			 S_ISLNK(node->attributes.mode))
			ret = tree_put(tree, path, &node->attributes);
	}
	return ret;
}

int tree_merge(struct tree *tree, struct tree **upper)
{
	const int ret = merge_children(tree, &(*upper)->root, "");

	adopt_tree(tree, upper);
	return ret;
}

void tree_mount(struct tree *tree, const char *path, struct tree **volume)
{
	struct node *directory = tree_find(tree, path),
		    *volume_root = &(*volume)->root;

	if (directory && S_ISDIR(directory->attributes.mode)) {
		free_children(directory);
		directory->attributes = volume_root->attributes;
		directory->children = volume_root->children;
		directory->child_count = volume_root->child_count;
		volume_root->children = NULL;
		volume_root->child_count = 0;
		for (size_t i = 0; i < directory->child_count; i++)
			directory->children[i]->parent = directory;
	}
	adopt_tree(tree, volume);
}

void tree_apply_whiteout(struct tree *tree, struct node *node)
{
	struct node *directory = node->parent;
	size_t index;

	for (size_t i = node->child_count; i > 0; i--)
		tree_apply_whiteout(tree, node->children[i - 1]);
	if (node == &tree->root || node->layer == tree->layer)
		return;
	index = find_child_index(directory, node->name);
	memmove(directory->children + index, directory->children + index + 1,
		(--directory->child_count - index) * sizeof(struct node *));
	free_children(node);
	free(node->name);
	free(node);
}

// SPDX-License-Identifier: Apache-2.0
/* Chooses the modules that a node loads, and their order, with libkmod. */
#include <libkmod.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "image.h"

#define MODULES_MAX 1000
#define GATE_MODULE "relgate"

static const struct string_list root_drivers = {
	{ "virtio_pci", "virtio_blk", "dm_verity", "squashfs" }, 4
};
static const struct string_list network_drivers = { { "virtio_net" }, 1 };

struct selection {
	struct kmod_ctx *kmod;
	const struct modules *modules;
	struct tree *tree;
	const char *destination;
	char *seen[MODULES_MAX];
	size_t seen_count;
	size_t installed_count;
};

static int add_module_by_name(struct selection *selection, const char *name);
static int add_module(struct selection *selection, struct kmod_module *module);

static bool is_seen(const struct selection *selection, const char *name)
{
	for (size_t i = 0; i < selection->seen_count; i++)
		if (!strcmp(selection->seen[i], name))
			return true;
	return false;
}

/* Releases @list. */
static int add_module_list(struct selection *selection, struct kmod_list *list)
{
	int ret = 0;

	for (struct kmod_list *item = list; !ret && item;
	     item = kmod_list_next(list, item)) {
		struct kmod_module *module = kmod_module_get_module(item);

		ret = add_module(selection, module);
		kmod_module_unref(module);
	}
	kmod_module_unref_list(list);
	return ret;
}

/* The modinfo field @key, which the caller frees; or NULL if it is absent. */
static char *get_module_info(const struct kmod_module *module, const char *key)
{
	struct kmod_list *info_list = NULL;
	char *value = NULL;

	kmod_module_get_info(module, &info_list);
	for (struct kmod_list *item = info_list; !value && item;
	     item = kmod_list_next(info_list, item))
		if (!strcmp(kmod_module_info_get_key(item), key))
			value = rg_strdup(kmod_module_info_get_value(item));
	kmod_module_info_free_list(info_list);
	return value;
}

static int check_vermagic(const struct selection *selection,
			  const struct kmod_module *module)
{
	rg_autofree char *version = get_module_info(module, "vermagic");
	const char *path = kmod_module_get_path(module);

	if (!version)
		return rg_set_error(-ENOEXEC, "%s is not a kernel module",
				    path);
	version[strcspn(version, " ")] = '\0';
	if (strcmp(version, selection->modules->release) != 0)
		return rg_set_error(-ENOEXEC,
				    "%s is for Linux %s, but the kernel is %s",
				    path, version, selection->modules->release);
	return 0;
}

/* Read from modinfo, since modules.dep omits modules that are given by path. */
static int add_dependencies(struct selection *selection,
			    const struct kmod_module *module)
{
	rg_autofree char *names = get_module_info(module, "depends");
	const char *name;
	int ret = 0;

	for (char *rest = names; !ret && (name = strsep(&rest, ","));)
		ret = *name ? add_module_by_name(selection, name) : 0;
	return ret;
}

/* A module that its vendor signed keeps that signature. */
static int sign_installed_module(struct selection *selection, const char *path)
{
	const struct extent file =
		tree_find(selection->tree, path)->attributes.content;
	rg_autobuf struct rg_buf module = { 0 };
	automap struct rg_span bytes = { 0 };
	int ret = extent_map(file, &bytes);

	if (ret || module_is_signed(bytes))
		return ret;
	rg_buf_append(&module, bytes);
	ret = signer_sign_module(&selection->modules->signer, &module);
	if (ret)
		return ret;
	return tree_put_bytes(selection->tree, path, 0644,
			      rg_buf_to_span(&module));
}

/* The numeric prefix of the file name is the load order. */
static int install_module(struct selection *selection,
			  const struct kmod_module *module)
{
	rg_autofree char *path = rg_asprintf("%s/%03zu-%s.ko",
					     selection->destination,
					     selection->installed_count++,
					     kmod_module_get_name(module));
	const int ret = tree_put_decompressed(selection->tree, path,
					      kmod_module_get_path(module));

	if (ret || !selection->modules->signer.key)
		return ret;
	return sign_installed_module(selection, path);
}

static int add_module(struct selection *selection, struct kmod_module *module)
{
	const char *name = kmod_module_get_name(module);
	struct kmod_list *pre_softdeps = NULL, *post_softdeps = NULL;
	int ret;

	/* A module without a path is built into the kernel. */
	if (!kmod_module_get_path(module) || is_seen(selection, name))
		return 0;
	if (selection->seen_count == MODULES_MAX)
		return rg_set_error(-E2BIG, "an image has at most %d modules",
				    MODULES_MAX);
	selection->seen[selection->seen_count++] = rg_strdup(name);
	ret = check_vermagic(selection, module);
	if (ret)
		return ret;
	kmod_module_get_softdeps(module, &pre_softdeps, &post_softdeps);
	ret = add_module_list(selection, pre_softdeps);
	ret = ret ?: add_dependencies(selection, module);
	ret = ret ?: install_module(selection, module);
	if (!ret)
		return add_module_list(selection, post_softdeps);
	kmod_module_unref_list(post_softdeps);
	return ret;
}

static int add_module_by_name(struct selection *selection, const char *name)
{
	struct kmod_module *module;
	struct kmod_list *found = NULL;
	int ret;

	if (strchr(name, '/')) {
		ret = kmod_module_new_from_path(selection->kmod, name, &module);
		if (ret)
			return rg_set_error(ret, "cannot open %s: %s", name,
					    strerror(-ret));
		ret = add_module(selection, module);
		kmod_module_unref(module);
		return ret;
	}
	if (is_seen(selection, name))
		return 0;
	if (kmod_module_new_from_lookup(selection->kmod, name, &found) ||
	    !found)
		return rg_set_error(
			-ENOENT,
			"%s has no module %s; run depmod, or give the file as --module ./%s.ko",
			selection->modules->directory, name, name);
	return add_module_list(selection, found);
}

static int add_modules_by_name(struct selection *selection,
			       const struct string_list *names)
{
	int ret = 0;

	for (size_t i = 0; !ret && i < names->count; i++)
		ret = add_module_by_name(selection, names->items[i]);
	return ret;
}

int modules_install(const struct modules *modules, struct tree *initramfs,
		    struct tree *root)
{
	/* An empty configuration list: ignore the builder's modprobe.d. */
	struct selection selection = {
		.kmod = kmod_new(modules->directory,
				 (const char *const[]){ NULL }),
		.modules = modules,
		.tree = initramfs,
		.destination = RG_LAYOUT_BOOT_MODULES,
	};
	int ret;

	if (!selection.kmod)
		return rg_set_error(-EINVAL, "cannot read the modules in %s",
				    modules->directory);
	ret = add_modules_by_name(&selection, &root_drivers) ?:
		      add_modules_by_name(&selection, &modules->early);
	selection.tree = root;
	selection.destination = RG_LAYOUT_MODULES;
	ret = ret ?: add_modules_by_name(&selection, &network_drivers);
	ret = ret ?: add_modules_by_name(&selection, &modules->late);
	ret = ret ?: add_module_by_name(&selection, GATE_MODULE);
	while (selection.seen_count)
		free(selection.seen[--selection.seen_count]);
	kmod_unref(selection.kmod);
	return ret;
}

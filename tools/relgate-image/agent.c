// SPDX-License-Identifier: Apache-2.0
/*
 * Installs this build's agent in an image. The agent has a private dynamic
 * loader and libraries, so the root may come from any distribution, or have no
 * C library.
 */
#include <string.h>

#include "lib/cli/spawn.h"
#include "lib/fs/file.h"

#include "image.h"

#define BPFTOOL "/usr/sbin/bpftool"
#define LOADER "/lib64/ld-linux-x86-64.so.2"

static const char *const programs[] = {
	"bin/relgatectl",	   "bin/relgated",
	"libexec/relgate/callout", "libexec/relgate/dispatch",
	"libexec/relgate/front",   "libexec/relgate/keys",
	"libexec/relgate/scout",
};

static const char library_directory[] = RG_LAYOUT_AGENT "/lib";

static int add_library(struct tree *root, const char *name, const char *source)
{
	rg_autofree char *path =
		rg_asprintf("%s/%s", library_directory, basename(name));
	struct extent file;

	if (tree_find(root, path))
		return 0;
	return extent_from_file(source, &file) ?:
		       tree_put_copy(root, path, 0755, file);
}

/* "ld.so --list" prints each library as "\tNAME => PATH (ADDRESS)". */
static int add_libraries(struct tree *root, const char *program)
{
	rg_autobuf struct rg_buf list = { 0 };
	int ret = rg_spawn_run(RG_ARGV(LOADER, "--list", program), &list);
	char *rest = (char *)rg_buf_to_str(&list), *line;

	while (!ret && (line = strsep(&rest, "\n"))) {
		char *arrow = strstr(line, " => ");
		char *end = strrchr(line, '(');

		if (!arrow || !end || end < arrow + strlen(" => "))
			continue;
		*arrow = end[-1] = '\0';
		ret = add_library(root, line + strspn(line, "\t"),
				  arrow + strlen(" => "));
	}
	return ret;
}

static int add_program_from(struct tree *root, const char *name,
			    const char *source)
{
	rg_autofree char *path = rg_asprintf(RG_LAYOUT_AGENT "/%s", name);
	rg_autofree char *loader =
		rg_asprintf("%s/%s", library_directory, basename(LOADER));
	autoscratch struct scratch copy = scratch_open();
	struct extent file;
	int ret = extent_from_file(source, &file);

	ret = ret ?: add_libraries(root, source);
	/* Unlike DT_RUNPATH, DT_RPATH also finds the libraries' libraries. */
	if (!ret)
		ret = run_with_output_file(
			&copy, RG_ARGV("patchelf", "--set-interpreter", loader,
				       "--force-rpath", "--set-rpath",
				       library_directory, "--output", copy.path,
				       source));
	return ret   ?:
		       tree_put_copy(root, path, 0755,
				     scratch_get_extent(&copy));
}

static int add_program(struct tree *root, const char *name)
{
	rg_autofree char *relative = rg_asprintf("../%s", name);
	rg_autofree char *source = rg_resolve_path_from_executable(relative);

	return add_program_from(root, name, source);
}

int agent_install_audit(struct tree *root)
{
	return add_program(root, "bin/relgate-audit") ?:
		       add_program_from(root, "bin/bpftool", BPFTOOL);
}

int agent_install(struct tree *initramfs, struct tree *root)
{
	rg_autofree char *init =
		rg_resolve_path_from_executable("../libexec/relgate/init");
	struct extent file;
	int ret;

	if (tree_find(root, RG_LAYOUT_AGENT))
		return rg_set_error(-EEXIST,
				    "the root must not contain " RG_LAYOUT_AGENT
				    ", which is reserved for the agent");
	ret = extent_from_file(init, &file);
	ret = ret ?: tree_put_copy(initramfs, "/init", 0755, file);
	ret = ret ?: add_library(root, LOADER, LOADER);
	for (size_t i = 0; !ret && i < ARRAY_SIZE(programs); i++)
		ret = add_program(root, programs[i]);
	return ret;
}

// SPDX-License-Identifier: Apache-2.0
/* Predicts whether execvp() in a sandbox would start each app's command. */
#include <elf.h>
#include <limits.h>
#include <sys/param.h>
#include <sys/stat.h>

#include "image.h"

/* The kernel's limits, from fs/exec.c and linux/binfmts.h. */
#define INTERPRETER_DEPTH_MAX 5
#define SCRIPT_LINE_MAX 255
#define BLANKS " \t"

struct lookup {
	struct tree *root;
	const char *search_path;
};

static int check_program(const struct lookup *lookup, const char *path,
			 unsigned int depth);
static int check_command(const struct lookup *lookup, const char *name,
			 unsigned int depth);

/* A sandbox's user owns no file and is in no file's group. */
static int map_executable(struct tree *root, const char *path,
			  struct rg_span *content, mode_t *mode)
{
	const struct node *node;
	const int ret = tree_find_unprivileged(root, path, &node);

	if (ret)
		return rg_prefix_error(ret, "%s", path);
	*mode = node->attributes.mode;
	if (!S_ISREG(*mode))
		return rg_set_error(-EACCES, "%s is not a regular file", path);
	if (!(*mode & S_IXOTH))
		return rg_set_error(
			-EACCES,
			"%s has mode %03o, so an app cannot execute it; run chmod a+rx",
			path, *mode & ACCESSPERMS);
	return extent_map(node->attributes.content, content);
}

static bool is_elf(struct rg_span content)
{
	return content.len >= SELFMAG && !memcmp(content.data, ELFMAG, SELFMAG);
}

static bool has_range(struct rg_span content, uint64_t offset, uint64_t len)
{
	return offset <= content.len && len <= content.len - offset;
}

static int read_elf_header(const char *path, struct rg_span content,
			   Elf64_Ehdr *header)
{
	if (!is_elf(content) || content.len < sizeof(*header))
		return rg_set_error(-ENOEXEC, "%s has no complete ELF header",
				    path);
	memcpy(header, content.data, sizeof(*header));
	if (header->e_ident[EI_CLASS] != ELFCLASS64 ||
	    header->e_machine != EM_X86_64)
		return rg_set_error(
			-ENOEXEC,
			"%s is not for x86-64 (ELF class %u, machine %u); build it for linux/amd64",
			path, header->e_ident[EI_CLASS], header->e_machine);
	if ((header->e_type != ET_EXEC && header->e_type != ET_DYN) ||
	    header->e_phentsize != sizeof(Elf64_Phdr) ||
	    !has_range(content, header->e_phoff,
		       header->e_phnum * sizeof(Elf64_Phdr)))
		return rg_set_error(
			-ENOEXEC,
			"%s is truncated, or is not an ELF executable", path);
	return 0;
}

static int check_elf_interpreter(struct tree *root, struct rg_span name)
{
	rg_autofree char *path = rg_span_dup(name);
	automap struct rg_span content = { 0 };
	Elf64_Ehdr header;
	mode_t mode;

	return map_executable(root, path, &content, &mode) ?:
		       read_elf_header(path, content, &header);
}

static int check_elf(struct tree *root, const char *path,
		     struct rg_span content)
{
	Elf64_Ehdr header = { 0 };
	int ret = read_elf_header(path, content, &header);

	for (size_t i = 0; !ret && i < header.e_phnum; i++) {
		Elf64_Phdr segment;

		memcpy(&segment,
		       content.data + header.e_phoff + i * sizeof(segment),
		       sizeof(segment));
		if (segment.p_type != PT_INTERP)
			continue;
		if (segment.p_filesz > PATH_MAX ||
		    !has_range(content, segment.p_offset, segment.p_filesz))
			return rg_set_error(
				-ENOEXEC, "%s has an invalid PT_INTERP segment",
				path);
		ret = check_elf_interpreter(
			root, RG_SPAN(content.data + segment.p_offset,
				      segment.p_filesz));
		return ret ? rg_prefix_error(ret, "the ELF interpreter of %s",
					     path) :
			     0;
	}
	return ret;
}

/*
 * The command that "#!/usr/bin/env ARGUMENT" runs, or NULL if that is unclear.
 */
static const char *parse_env_argument(char *argument)
{
	if (!strncmp(argument, "-S ", strlen("-S "))) {
		argument += strlen("-S ");
		argument += strspn(argument, BLANKS);
		argument = strsep(&argument, BLANKS);
	}
	return *argument && *argument != '-' && !strpbrk(argument, "=$\\\"'") ?
		       argument :
		       NULL;
}

/* As in the kernel, the rest of @line after the interpreter is one argument. */
static int check_script_line(const struct lookup *lookup, char *line,
			     unsigned int depth)
{
	char *argument = line + strspn(line, BLANKS);
	const char *interpreter = strsep(&argument, BLANKS), *command;
	int ret;

	/*
	 * execvp() passes a file that the kernel cannot execute to the shell.
	 */
	ret = check_program(lookup, *interpreter ? interpreter : "/bin/sh",
			    depth);
	if (ret || !argument || strcmp(basename(interpreter), "env"))
		return ret;
	command = parse_env_argument(argument + strspn(argument, BLANKS));
	return command ? check_command(lookup, command, depth) : 0;
}

/*
 * The text after "#!", without trailing blanks; empty if there is no such line.
 */
static char *copy_script_line(struct rg_span content)
{
	char *line;
	size_t len;

	if (content.len < 2 || memcmp(content.data, "#!", 2))
		return rg_strdup("");
	line = rg_span_dup(RG_SPAN(content.data + 2,
				   MIN(content.len, SCRIPT_LINE_MAX) - 2));
	len = strcspn(line, "\n");
	while (len && strchr(BLANKS, line[len - 1]))
		len--;
	line[len] = '\0';
	return line;
}

static int check_script(const struct lookup *lookup, const char *path,
			struct rg_span content, unsigned int depth)
{
	rg_autofree char *line = copy_script_line(content);
	int ret;

	if (depth == INTERPRETER_DEPTH_MAX)
		return rg_set_error(-ELOOP, "interpreters nest over %d deep",
				    INTERPRETER_DEPTH_MAX);
	if (!content.len ||
	    (!*line &&
	     memchr(content.data, 0, MIN(content.len, SCRIPT_LINE_MAX))))
		return rg_set_error(-ENOEXEC,
				    "%s is neither an ELF program nor a script",
				    path);
	ret = check_script_line(lookup, line, depth + 1);
	return ret ? rg_prefix_error(ret, "the interpreter of %s", path) : 0;
}

static int check_program(const struct lookup *lookup, const char *path,
			 unsigned int depth)
{
	automap struct rg_span content = { 0 };
	mode_t mode = 0;
	const int ret = map_executable(lookup->root, path, &content, &mode);

	if (ret)
		return ret;
	if (is_elf(content))
		return check_elf(lookup->root, path, content);
	if (!(mode & S_IROTH))
		return rg_set_error(
			-EPERM,
			"the script %s has mode %03o, so an app cannot read it; run chmod a+rx",
			path, mode & ACCESSPERMS);
	return check_script(lookup, path, content, depth);
}

/* Relative paths start at the root, which is a sandbox's working directory. */
static int check_command(const struct lookup *lookup, const char *name,
			 unsigned int depth)
{
	rg_autofree char *directories = rg_strdup(lookup->search_path);
	rg_autofree char *first_error = NULL;
	const char *directory;

	if (strchr(name, '/'))
		return check_program(lookup, name, depth);
	for (char *rest = directories; (directory = strsep(&rest, ":"));) {
		rg_autofree char *path = rg_asprintf("%s/%s", directory, name);
		int ret;

		if (!tree_find_nofollow(lookup->root, path))
			continue;
		ret = check_program(lookup, path, depth);
		/* execvp() continues its search only after these errors. */
		if (ret != -ENOENT && ret != -EACCES)
			return ret;
		if (!first_error)
			first_error = rg_strdup(rg_get_error());
	}
	if (first_error)
		return rg_set_error(-ENOENT, "%s", first_error);
	return rg_set_error(
		-ENOENT,
		"%s is not in the image's PATH (%s); give its full path, or set PATH in the app's env",
		name, lookup->search_path);
}

static const char *get_search_path(const struct rg_app *app)
{
	for (size_t i = 0; i < app->env.count; i++)
		if (!strncmp(app->env.items[i], "PATH=", strlen("PATH=")))
			return app->env.items[i] + strlen("PATH=");
	return RG_LAYOUT_COMMAND_PATH;
}

int commands_check(const struct rg_policy *policy, struct tree *root)
{
	for (size_t i = 0; i < policy->app_count; i++) {
		const struct rg_app *app = &policy->apps[i];
		const struct lookup lookup = { root, get_search_path(app) };
		const int ret =
			check_command(&lookup, app->command.items[0], 0);

		if (ret)
			return rg_prefix_error(
				ret, "the command of app %s cannot run",
				app->name);
	}
	return 0;
}

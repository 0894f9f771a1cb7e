// SPDX-License-Identifier: Apache-2.0
/* Subcommand dispatch, help, usage errors and output for command-line tools. */
#include <fcntl.h>
#include <getopt.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "lib/base/address.h"
#include "cli.h"

/* The program and subcommand names so far, such as "relgate report show". */
static char command_path[128];
static const struct rg_command *current_command;

static void append_to_command_path(const char *word)
{
	const size_t len = strlen(command_path);

	snprintf(command_path + len, sizeof(command_path) - len, "%s%s",
		 len ? " " : "", word);
}

static bool is_help_option(const char *argument)
{
	return !strcmp(argument, "--help") || !strcmp(argument, "-h");
}

static int print_version(void)
{
	printf("%s %s\n", program_invocation_short_name, RG_VERSION);
	return RG_EXIT_SUCCESS;
}

static void print_usage(FILE *stream)
{
	fprintf(stream, "Usage: %s %s\n", command_path,
		current_command->arguments ? current_command->arguments : "");
}

static void print_commands(FILE *stream, const struct rg_command *commands,
			   size_t count)
{
	fprintf(stream, "Usage: %s COMMAND ...\n\nCommands:\n", command_path);
	for (size_t i = 0; i < count; i++)
		fprintf(stream, "  %-10s %s\n", commands[i].name,
			commands[i].summary);
	fprintf(stream, "\n\"%s COMMAND --help\" describes one.\n",
		command_path);
}

/*
 * Returns @status, or RG_EXIT_FAILURE in place of success if output was lost.
 */
static int flush_stdout(int status)
{
	if (!fflush(stdout) && !ferror(stdout))
		return status;
	rg_warn("cannot write to standard output: %m");
	clearerr(stdout);
	return status ? status : RG_EXIT_FAILURE;
}

/*
 * Opens /dev/null on each closed standard descriptor, so that no socket gets
 * that number and receives the user's output. The access mode is reversed, so
 * I/O still fails with EBADF.
 */
static void reserve_stdio_descriptors(void)
{
	for (int fd = 0; fd < 3; fd++)
		if (fcntl(fd, F_GETFD) < 0 &&
		    open("/dev/null", fd ? O_RDONLY : O_WRONLY) != fd)
			rg_die("cannot open /dev/null");
}

int rg_cli_run(const struct rg_command *command, int argc, char **argv)
{
	const bool has_subcommands = command->arguments &&
				     !strncmp(command->arguments, "COMMAND", 7);

	append_to_command_path(*command_path ? command->name :
					       program_invocation_short_name);
	current_command = command;
	/* Only as argv[1]: later, it may be a value or a child's option. */
	if (argc > 1 && is_help_option(argv[1]) && !has_subcommands) {
		print_usage(stdout);
		printf("\n%s\n", command->summary);
		if (command->help)
			printf("\n%s", command->help);
		return flush_stdout(RG_EXIT_SUCCESS);
	}
	if (argc > 1 && !strcmp(argv[1], "--version"))
		return flush_stdout(print_version());
	reserve_stdio_descriptors();
	optind = 0;
	return flush_stdout(command->run(argc, argv));
}

int rg_cli_dispatch(const struct rg_command *commands, size_t count, int argc,
		    char **argv)
{
	if (!*command_path)
		append_to_command_path(program_invocation_short_name);
	if (argc > 1 && is_help_option(argv[1])) {
		print_commands(stdout, commands, count);
		return flush_stdout(RG_EXIT_SUCCESS);
	}
	if (argc > 1 && !strcmp(argv[1], "--version"))
		return flush_stdout(print_version());
	for (size_t i = 0; argc > 1 && i < count; i++)
		if (!strcmp(argv[1], commands[i].name))
			return rg_cli_run(&commands[i], argc - 1, argv + 1);
	if (argc > 1)
		rg_warn("unknown command \"%s\"", argv[1]);
	print_commands(stderr, commands, count);
	return RG_EXIT_USAGE;
}

int rg_cli_print_usage(const char *format, ...)
{
	char message[1024];
	va_list args;

	if (format) {
		va_start(args, format);
		vsnprintf(message, sizeof(message), format, args);
		va_end(args);
		rg_warn("%s", message);
	}
	print_usage(stderr);
	return RG_EXIT_USAGE;
}

int rg_cli_set_option_error(void)
{
	return rg_set_error(-EINVAL, "\"%s --help\" lists the options",
			    command_path);
}

int rg_cli_print_error(enum rg_exit status)
{
	rg_warn("%s", rg_get_error());
	return status;
}

int rg_cli_parse_seconds(const char *option, const char *value,
			 unsigned int *ms)
{
	const double max_seconds = 30 * 24 * 60 * 60;
	char *end;
	const double seconds = strtod(value, &end);

	if (*end || !(seconds >= 0.001 && seconds <= max_seconds))
		return rg_set_error(-EINVAL, "%s takes 0.001 to %.0f seconds",
				    option, max_seconds);
	*ms = (unsigned int)(seconds * 1000);
	return 0;
}

void rg_cli_print_listen_address(int fd)
{
	union rg_sockaddr address;
	socklen_t len = sizeof(address);
	struct rg_endpoint endpoint;

	if (getsockname(fd, &address.any, &len) ||
	    rg_endpoint_from_sockaddr(&endpoint, &address.any))
		rg_die("cannot get the address of listener %d", fd);
	printf("listening on %s\n",
	       rg_endpoint_format(RG_ADDRESS_TEXT, &endpoint));
	fflush(stdout);
}

void rg_cli_print_json(json_t *json)
{
	if (!json)
		rg_die("cannot encode the result as JSON");
	/* ASCII output escapes C1 controls and bidirectional overrides. */
	json_dumpf(json, stdout, JSON_INDENT(2) | JSON_ENSURE_ASCII);
	putchar('\n');
	json_decref(json);
}

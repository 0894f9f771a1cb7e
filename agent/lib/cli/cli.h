/* SPDX-License-Identifier: Apache-2.0 */
/* Subcommand dispatch, help, usage errors and output for command-line tools. */
#ifndef RELGATE_CLI_H
#define RELGATE_CLI_H

#include <jansson.h>

#include "lib/base/base.h"

enum rg_exit {
	RG_EXIT_SUCCESS,
	RG_EXIT_FAILURE, /* the operation was refused or failed */
	RG_EXIT_USAGE, /* invalid arguments or input */
};

struct rg_command {
	const char *name;
	/* argv[0] is the command's name; getopt has been reset. */
	int (*run)(int argc, char **argv);
	const char *arguments; /* starts with COMMAND if it has subcommands */
	const char *summary;
	const char *help; /* options and details for --help, or NULL */
};

/**
 * rg_cli_dispatch() - run the subcommand that argv[1] names
 * @commands: the subcommands
 * @count: number of @commands
 * @argc: as for main()
 * @argv: as for main()
 *
 * Handles --help and --version. A subcommand that has subcommands of its own
 * calls this function again.
 *
 * Return: the exit status; RG_EXIT_USAGE if argv[1] is missing or unknown.
 */
int rg_cli_dispatch(const struct rg_command *commands, size_t count, int argc,
		    char **argv);

/**
 * rg_cli_run() - run one command, handling --help and --version
 * @command: the command
 * @argc: as for main()
 * @argv: as for main()
 *
 * Return: the exit status, which is not 0 if writing to standard output failed.
 */
int rg_cli_run(const struct rg_command *command, int argc, char **argv);

/**
 * rg_cli_print_usage() - print an error and the running command's usage line
 * @format: printf format of the error, or NULL to print only the usage
 * @...: arguments for @format
 *
 * Return: RG_EXIT_USAGE.
 */
int rg_cli_print_usage(const char *format, ...) RG_PRINTF(1, 2);

/**
 * rg_cli_set_option_error() - set the error message after getopt rejects an
 *   option
 *
 * getopt has already printed the option, so the message only refers to --help.
 *
 * Return: -EINVAL.
 */
int rg_cli_set_option_error(void);

/**
 * rg_cli_print_error() - print the current error message
 * @status: the exit status
 *
 * Return: @status.
 */
int rg_cli_print_error(enum rg_exit status);

/**
 * rg_cli_parse_seconds() - parse an option's value as a duration in seconds
 * @option: the option's name, for the error message
 * @value: a decimal number from 0.001 seconds to 30 days
 * @ms: receives the duration in milliseconds
 *
 * Return: 0 or -EINVAL.
 */
int rg_cli_parse_seconds(const char *option, const char *value,
			 unsigned int *ms);

/**
 * rg_cli_print_listen_address() - print "listening on ADDRESS:PORT" and flush
 *   it
 * @fd: a bound IP socket
 */
void rg_cli_print_listen_address(int fd);

/**
 * rg_cli_print_json() - print a JSON value on standard output
 * @json: the reference is consumed; NULL exits the process
 */
void rg_cli_print_json(json_t *json);

#endif

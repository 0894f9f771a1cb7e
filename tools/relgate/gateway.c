// SPDX-License-Identifier: Apache-2.0
/* "relgate gateway": shows and resets the device's history of a gateway. */
#include <stdio.h>

#include "commands.h"
#include "device.h"
#include "history.h"

/*
 * @json is NULL for a command without --json. Returns NULL after a usage error.
 */
static const char *parse_arguments(int argc, char **argv, bool *json)
{
	static const struct option options[] = {
		{ "json", no_argument, NULL, 'j' },
		{},
	};
	const char *gateway;
	int option;

	while ((option = getopt_long(argc, argv, "", options + !json, NULL)) !=
	       -1) {
		if (option != 'j' || !json) {
			rg_cli_print_usage(NULL);
			return NULL;
		}
		*json = true;
	}
	gateway = optind < argc ? argv[optind] : getenv("RELGATE_GATEWAY");
	if (gateway && *gateway && optind + 1 >= argc)
		return gateway;
	rg_cli_print_usage("give one gateway's URL, or set $RELGATE_GATEWAY");
	return NULL;
}

static json_int_t get_count(const json_t *window, const char *key)
{
	return json_integer_value(json_object_get(window, key));
}

static int show_status(int argc, char **argv)
{
	bool json = false, is_stopped;
	const char *gateway = parse_arguments(argc, argv, &json);
	json_auto_t *status = NULL;
	const json_t *window;
	size_t i;

	if (!gateway)
		return RG_EXIT_USAGE;
	if (history_describe(gateway, &status))
		return rg_cli_print_error(RG_EXIT_USAGE);
	is_stopped = json_is_true(json_object_get(status, "stopped"));
	if (json) {
		rg_cli_print_json(json_incref(status));
	} else {
		if (is_stopped)
			printf("Sending is stopped until %s.\n",
			       json_string_value(
				       json_object_get(status, "resumesAt")));
		else
			puts("Sending is allowed.");
		json_array_foreach(json_object_get(status, "windows"), i,
				   window)
			printf("Last %lld requests: %lld with a missing NACK, %lld with no final entry; limit %lld\n",
			       get_count(window, "size"),
			       get_count(window, "missingNack"),
			       get_count(window, "noFinalEntry"),
			       get_count(window, "limit"));
	}
	return is_stopped ? RG_EXIT_FAILURE : RG_EXIT_SUCCESS;
}

static int reset_history(int argc, char **argv)
{
	const char *gateway = parse_arguments(argc, argv, NULL);

	if (!gateway)
		return RG_EXIT_USAGE;
	return history_reset(gateway) ? rg_cli_print_error(RG_EXIT_USAGE) :
					RG_EXIT_SUCCESS;
}

static int run_command(int argc, char **argv)
{
	static const struct rg_command commands[] = {
		{ "status", show_status, "[--json] [URL]",
		  "Count the recent requests with a missing NACK or no final entry",
		  "URL defaults to $RELGATE_GATEWAY. The status is 1 if sending is stopped.\n\n"
		  "  --json  print the counts as JSON\n" },
		{ "reset", reset_history, "[URL]",
		  "Clear those counts, so that requests are sent again",
		  "URL defaults to $RELGATE_GATEWAY. Reports and the log's checkpoint are kept.\n" },
	};

	return rg_cli_dispatch(commands, ARRAY_SIZE(commands), argc, argv);
}

const struct rg_command gateway_command = {
	.name = "gateway",
	.run = run_command,
	.arguments = "COMMAND ...",
	.summary = "Show or reset the count of a gateway's missing NACKs",
};

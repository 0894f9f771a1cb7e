// SPDX-License-Identifier: Apache-2.0
/*
 * relgatectl policy check and explain, which need no privilege and no module.
 */
#include <stdio.h>

#include "lib/base/text.h"
#include "lib/http/http.h"

#include "relgatectl.h"

static const char check_help[] =
	"  --canonical  print the bytes that the digest is taken over\n"
	"  --json       print the role, digest, apps, tools and every rule\n";

static const char explain_help[] =
	"  --app NAME       ask for this app, not for \"relgatectl run\"\n"
	"  --method METHOD  ask about this method, not GET\n"
	"  --json           print the answer as JSON\n"
	"\n"
	"The status is 0 if the call is allowed and 1 if it is denied.\n";

void policy_freep(struct rg_policy **policy)
{
	rg_policy_free(*policy);
}

/*
 * Fails if the tool would send its secret in plain text to @address or, if
 * @address is NULL, to every address that the tool may connect to. Also fails
 * if the secret's header is hop-by-hop, which rg_head_check() refuses in every
 * call. rg_policy_parse() must accept some of those headers, because the policy
 * in a stored report may have one.
 */
static int check_credential(const struct rg_tool *tool,
			    const struct in6_addr *address)
{
	const bool only_public = tool->credential.secret && !tool->url.tls &&
				 !tool->address_count;

	if (tool->credential.location == RG_CREDENTIAL_HEADER &&
	    rg_header_is_hop_by_hop(rg_span_from_str(tool->credential.name)))
		return rg_set_error(
			-EACCES,
			"the hop-by-hop header '%s' cannot carry secret '%s': give tool '%s' another header",
			tool->credential.name, tool->credential.secret,
			tool->name);
	if (address ? !rg_tool_exposes_credential(tool, address) : !only_public)
		return 0;
	return rg_set_error(
		-EACCES,
		"plain HTTP to a public address would expose secret '%s': give tool '%s' an https URL, or private 'addresses'",
		tool->credential.secret, tool->name);
}

static int command_check(int argc, char **argv)
{
	auto_policy struct rg_policy *policy = NULL;
	int canonical = 0, as_json = 0;
	const struct option flags[] = {
		FLAG("canonical", canonical),
		FLAG("json", as_json),
		{ 0 },
	};

	if (!parse_flags(argc, argv, flags, 1))
		return RG_EXIT_USAGE;
	if (canonical && as_json)
		return rg_cli_print_usage(
			"--canonical and --json cannot be combined");
	if (rg_policy_load(argv[optind], &policy))
		return rg_cli_print_error(RG_EXIT_USAGE);
	if (policy->has_listener)
		rg_warn("a listening rule makes this a debug node, which devices refuse by default");
	if (policy->debug_device)
		rg_warn("%s is not an accelerator, so this is a debug node, which devices refuse by default",
			policy->debug_device);
	for (size_t i = 0; i < policy->tool_count; i++)
		if (check_credential(&policy->tools[i], NULL))
			rg_warn("every call will be refused: %s",
				rg_get_error());
	if (canonical)
		fputs(rg_buf_to_str(&policy->canonical), stdout);
	else if (as_json)
		rg_cli_print_json(rg_policy_describe(policy));
	else
		puts(RG_HEX(policy->digest));
	return RG_EXIT_SUCCESS;
}

struct explain_options {
	const char *app;
	const char *method;
	bool as_json;
};

static int print_denied(const struct explain_options *query)
{
	rg_autofree char *reason = escape_text(rg_get_error());

	if (query->as_json)
		rg_cli_print_json(json_pack("{sbss}", "allowed", false,
					    "reason", reason));
	else
		printf("denied: %s\n", reason);
	return RG_EXIT_FAILURE;
}

static int print_allowed(const struct explain_options *query,
			 const struct rg_tool *tool)
{
	rg_autobuf struct rg_buf rule = { 0 };
	rg_autobuf struct rg_buf address_list = { 0 };

	rg_tool_append_url(&rule, tool);
	for (size_t i = 0; i < tool->address_count; i++)
		rg_buf_printf(&address_list, "%s%s", i ? ", " : "",
			      rg_prefix_format(RG_ADDRESS_TEXT,
					       &tool->addresses[i]));
	if (!address_list.len)
		rg_buf_append_str(&address_list, "any public address");
	if (query->as_json)
		rg_cli_print_json(json_pack("{sbssssss}", "allowed", true,
					    "tool", tool->name, "url",
					    rg_buf_to_str(&rule), "addresses",
					    rg_buf_to_str(&address_list)));
	else
		printf("allowed by tool '%s' (%s), at %s\n", tool->name,
		       rg_buf_to_str(&rule), rg_buf_to_str(&address_list));
	return RG_EXIT_SUCCESS;
}

/* A host name resolves only on the node; a literal address is checked here. */
static int check_address(const struct rg_tool *tool, const struct rg_url *url)
{
	struct in6_addr address;

	if (!url->host_is_address || rg_address_parse(url->host, &address))
		return check_credential(tool, NULL);
	if (rg_tool_allows_address(tool, &address))
		return check_credential(tool, &address);
	return rg_set_error(
		-EACCES,
		"tool '%s' may not dial %s: add it to the tool's 'addresses'",
		tool->name, url->host);
}

static int explain_url(const struct rg_policy *policy,
		       const struct explain_options *query, const char *text)
{
	RG_CLEANUP(rg_url_free) struct rg_url url = { 0 };
	const struct rg_app *app = NULL;
	const struct rg_tool *tool;
	int ret;

	if (query->app) {
		app = rg_policy_find_app(policy, rg_span_from_str(query->app));
		if (!app)
			return rg_cli_print_usage(
				"the policy has no app \"%s\"", query->app);
	}
	ret = rg_url_parse(&url, rg_span_from_str(text));
	if (ret == -EINVAL)
		return rg_cli_print_error(RG_EXIT_USAGE);
	tool = ret ? NULL :
		     rg_policy_match_tool(policy, app, query->method, &url);
	if (!tool || check_address(tool, &url))
		return print_denied(query);
	return print_allowed(query, tool);
}

static int command_explain(int argc, char **argv)
{
	static const struct option options[] = {
		{ "app", required_argument, NULL, 'a' },
		{ "method", required_argument, NULL, 'm' },
		{ "json", no_argument, NULL, 'j' },
		{ 0 },
	};
	auto_policy struct rg_policy *policy = NULL;
	struct explain_options query = { .method = "GET" };
	int option;

	while ((option = getopt_long(argc, argv, "", options, NULL)) != -1) {
		if (option == 'a')
			query.app = optarg;
		else if (option == 'm')
			query.method = optarg;
		else if (option == 'j')
			query.as_json = true;
		else
			return rg_cli_print_usage(NULL);
	}
	if (argc - optind != 2)
		return rg_cli_print_usage("expected a policy file and a URL");
	if (rg_policy_load(argv[optind], &policy))
		return rg_cli_print_error(RG_EXIT_USAGE);
	return explain_url(policy, &query, argv[optind + 1]);
}

int command_policy(int argc, char **argv)
{
	static const struct rg_command commands[] = {
		{ "check", command_check, "[--canonical | --json] FILE",
		  "Validate a policy and print its digest.", check_help },
		{ "explain", command_explain, "[OPTION]... FILE URL",
		  "Say whether a call would be allowed, and by which rule.",
		  explain_help },
		{ "learn", command_learn, "",
		  "Draft a policy from what observe mode has seen.",
		  learn_help },
	};

	return rg_cli_dispatch(commands, ARRAY_SIZE(commands), argc, argv);
}

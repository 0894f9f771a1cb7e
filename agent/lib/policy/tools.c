// SPDX-License-Identifier: Apache-2.0
/* Reads and writes a policy's "tools" section, and matches calls to tools. */
#include <ctype.h>
#include <stdlib.h>
#include <string.h>

#include "private.h"

#define TOOLS_MAX 1024
#define IDENTIFIER_MAX 128
#define CA_CERTIFICATES_MAX 256

static bool is_subdomain(const char *host, const char *domain)
{
	size_t len = strlen(host), domain_len = strlen(domain);

	return len > domain_len + 1 && host[len - domain_len - 1] == '.' &&
	       !strcmp(host + len - domain_len, domain);
}

/* A leading "*." in the host is removed, and sets @tool->wildcard. */
static int read_url(const struct rg_yaml_node *node, struct rg_tool *tool)
{
	rg_autofree char *text = NULL;
	char *host;
	int err;

	err = rg_yaml_expect(node, RG_YAML_TEXT);
	if (err)
		return err;
	text = rg_strdup(node->text);
	host = strchr(text, '/');
	tool->wildcard = host && !strncmp(host, "//*.", 4);
	if (tool->wildcard)
		memmove(host + 2, host + 4, strlen(host + 4) + 1);
	if (strchr(text, '*'))
		return rg_yaml_set_error(
			node,
			"'*' can only be the host's first label; a path is already a prefix");
	err = rg_yaml_parse_url_prefix(node, text, &tool->url);
	if (err)
		return err;
	if (tool->wildcard && tool->url.host_is_address)
		return rg_yaml_set_error(node, "an address cannot follow '*.'");
	if (is_subdomain(tool->url.host, "worker") ||
	    (tool->wildcard && !strcmp(tool->url.host, "worker")))
		return rg_yaml_set_error(
			node,
			"names under .worker are workers: list them in the app's 'workers'");
	return 0;
}

static int read_method(const struct rg_yaml_node *node, void *user_data)
{
	int err = rg_yaml_expect(node, RG_YAML_TEXT);
	char *method;

	if (err)
		return err;
	if (!rg_is_token(node->text, "-_", IDENTIFIER_MAX))
		return rg_yaml_set_error(
			node, "expected one HTTP method, such as GET");
	method = rg_strdup(node->text);
	for (char *c = method; *c; c++)
		*c = (char)toupper((uint8_t)*c);
	rg_strings_add(user_data, method);
	return 0;
}

static int read_address(const struct rg_yaml_node *node, void *user_data)
{
	struct rg_tool *tool = user_data;

	if (!tool->addresses)
		tool->addresses = rg_zalloc(node->parent->count *
					    sizeof(*tool->addresses));
	return rg_yaml_read_ip_prefix(node,
				      &tool->addresses[tool->address_count++]);
}

/*
 * An absent list is permissive and is stored like an empty one, so an
 * explicitly empty list is refused.
 */
static int read_allowlist(const struct rg_yaml_node *node,
			  int (*read)(const struct rg_yaml_node *, void *),
			  void *user_data)
{
	if (node && node->kind != RG_YAML_TEXT && !node->count)
		return rg_yaml_set_error(
			node, "an empty list allows no call: remove the tool");
	return rg_yaml_for_each(node, RG_YAML_LIST, read, user_data);
}

static int read_ca(const struct rg_yaml_node *node, struct rg_tool *tool)
{
	rg_autobuf struct rg_buf pem = { 0 };
	int err = rg_yaml_expect(node, RG_YAML_TEXT);

	if (err || !node)
		return err;
	if (!tool->url.tls)
		return rg_yaml_set_error(node, "only an https tool has a CA");
	if (node->text[0] == '/')
		rg_buf_append_str(&pem, node->text);
	else if (strstr(node->text, "-----"))
		err = rg_yaml_read_certificates(node, CA_CERTIFICATES_MAX,
						&pem);
	else
		err = rg_yaml_set_error(
			node, "expected an absolute path or PEM text");
	tool->ca = rg_strdup(rg_buf_to_str(&pem));
	return err;
}

static int read_identifier(const struct rg_yaml_node *node, char **identifier)
{
	int err = rg_yaml_expect(node, RG_YAML_TEXT);

	if (err)
		return err;
	if (!rg_is_token(node->text, "-_.", IDENTIFIER_MAX) ||
	    node->text[0] == '.')
		return rg_yaml_set_error(
			node,
			"expected a name of up to %d letters, digits, '-', '_' or '.'",
			IDENTIFIER_MAX);
	*identifier = rg_strdup(node->text);
	return 0;
}

/*
 * Lower-cases @name, and refuses the routing and framing headers: a secret in
 * one would change the call in a way that the REL does not show.
 */
static int normalize_credential_header(const struct rg_yaml_node *node,
				       char *name)
{
	static const char *const reserved[] = {
		"connection", "content-length",	   "expect",  "host", "te",
		"trailer",    "transfer-encoding", "upgrade",
	};

	for (char *c = name; *c; c++)
		*c = (char)tolower((uint8_t)*c);
	for (size_t i = 0; i < ARRAY_SIZE(reserved); i++)
		if (!strcmp(name, reserved[i]))
			return rg_yaml_set_error(
				node, "'%s' cannot carry a secret", name);
	return 0;
}

static int read_credential(const struct rg_yaml_node *node,
			   struct rg_credential *credential)
{
	const struct rg_yaml_node *header = rg_yaml_get(node, "header");
	const struct rg_yaml_node *query = rg_yaml_get(node, "query");
	int err = rg_yaml_check_keys(
		node, RG_YAML_NAMES("secret", "header", "query"), 1);

	if (err || !node)
		return err;
	if (!header == !query)
		return rg_yaml_set_error(node,
					 "give either 'header' or 'query'");
	credential->location = header ? RG_CREDENTIAL_HEADER :
					RG_CREDENTIAL_QUERY;
	err = read_identifier(header ?: query, &credential->name);
	if (!err)
		err = read_identifier(rg_yaml_get(node, "secret"),
				      &credential->secret);
	if (err || !header)
		return err;
	return normalize_credential_header(header, credential->name);
}

static int read_client_certificate(const struct rg_yaml_node *node,
				   struct rg_tool *tool)
{
	int err = rg_yaml_check_keys(node, RG_YAML_NAMES("secret"), 1);

	if (err || !node)
		return err;
	if (!tool->url.tls)
		return rg_yaml_set_error(
			node, "only an https tool takes a certificate");
	return read_identifier(rg_yaml_get(node, "secret"), &tool->certificate);
}

static int read_tool(const struct rg_yaml_node *node, void *user_data)
{
	struct rg_policy *policy = user_data;
	struct rg_tool *tool = &policy->tools[policy->tool_count++];
	int err;

	tool->name = rg_strdup(node->key);
	err = rg_yaml_check_name(node, node->key);
	if (!err)
		err = rg_yaml_check_keys(
			node,
			RG_YAML_NAMES("url", "methods", "addresses", "ca",
				      "credential", "certificate", "dataset"),
			1);
	if (!err)
		err = read_url(rg_yaml_get(node, "url"), tool);
	if (!err)
		err = read_allowlist(rg_yaml_get(node, "methods"), read_method,
				     &tool->methods);
	if (!err)
		err = read_allowlist(rg_yaml_get(node, "addresses"),
				     read_address, tool);
	if (!err)
		err = read_ca(rg_yaml_get(node, "ca"), tool);
	if (!err)
		err = read_credential(rg_yaml_get(node, "credential"),
				      &tool->credential);
	if (!err)
		err = read_client_certificate(rg_yaml_get(node, "certificate"),
					      tool);
	if (!err && rg_yaml_get(node, "dataset"))
		err = read_identifier(rg_yaml_get(node, "dataset"),
				      &tool->dataset);
	return err;
}

int rg_tools_read(const struct rg_yaml_node *node, struct rg_policy *policy)
{
	size_t count = rg_yaml_count_children(node);

	if (count && policy->role != RG_ROLE_PROXY)
		return rg_yaml_set_error(node,
					 "only 'role: proxy' may call tools");
	if (count > TOOLS_MAX)
		return rg_yaml_set_error(node, "more than %d tools", TOOLS_MAX);
	policy->tools = rg_zalloc((count + 1) * sizeof(*policy->tools));
	return rg_yaml_for_each(node, RG_YAML_MAP, read_tool, policy);
}

void rg_tool_append_url(struct rg_buf *out, const struct rg_tool *tool)
{
	rg_buf_printf(out, "%s://%s", tool->url.tls ? "https" : "http",
		      tool->wildcard ? "*." : "");
	rg_url_format_authority(out, &tool->url);
	rg_buf_append_str(out, tool->url.target);
}

static json_t *credential_to_json(const struct rg_credential *credential)
{
	if (credential->location == RG_CREDENTIAL_NONE)
		return NULL;
	return json_pack("{ssss}",
			 credential->location == RG_CREDENTIAL_HEADER ?
				 "header" :
				 "query",
			 credential->name, "secret", credential->secret);
}

json_t *rg_tool_to_json(const struct rg_tool *tool)
{
	json_t *json = json_object(), *addresses = json_array();
	rg_autobuf struct rg_buf url = { 0 };

	rg_tool_append_url(&url, tool);
	for (size_t i = 0; i < tool->address_count; i++)
		json_array_append_new(addresses, json_string(rg_prefix_format(
							 RG_ADDRESS_TEXT,
							 &tool->addresses[i])));
	rg_canonical_put(json, "url", json_string(rg_buf_to_str(&url)));
	rg_canonical_put(
		json, "methods",
		rg_canonical_sort_set(rg_strings_to_json(&tool->methods)));
	rg_canonical_put(json, "addresses", rg_canonical_sort_set(addresses));
	rg_canonical_put(json, "ca", json_string(tool->ca));
	rg_canonical_put(json, "credential",
			 credential_to_json(&tool->credential));
	if (tool->certificate)
		rg_canonical_put(json, "certificate",
				 json_pack("{ss}", "secret",
					   tool->certificate));
	rg_canonical_put(json, "dataset", json_string(tool->dataset));
	return json;
}

void rg_tool_free(struct rg_tool *tool)
{
	free(tool->name);
	rg_url_free(&tool->url);
	rg_strings_free(&tool->methods);
	free(tool->addresses);
	free(tool->ca);
	free(tool->credential.name);
	free(tool->credential.secret);
	free(tool->certificate);
	free(tool->dataset);
}

static int compare_name(const void *name, const void *tool)
{
	return strcmp(name, ((const struct rg_tool *)tool)->name);
}

const struct rg_tool *rg_policy_find_tool(const struct rg_policy *policy,
					  const char *name)
{
	return bsearch(name, policy->tools, policy->tool_count,
		       sizeof(*policy->tools), compare_name);
}

/* The last test that a call passes against a tool. MATCH_APP allows it. */
enum match_level {
	MATCH_NONE,
	MATCH_ORIGIN,
	MATCH_PATH,
	MATCH_METHOD,
	MATCH_APP,
};

static bool covers_origin(const struct rg_tool *tool, const struct rg_url *url)
{
	if (!tool->wildcard)
		return rg_url_is_same_origin(&tool->url, url);
	return tool->url.tls == url->tls && tool->url.port == url->port &&
	       is_subdomain(url->host, tool->url.host);
}

/* Bytes are compared as sent, so an encoded slash never ends a prefix. */
static bool covers_path(const char *prefix, const char *target)
{
	size_t len = strlen(prefix);

	return !strncmp(prefix, target, len) &&
	       (prefix[len - 1] == '/' || !target[len] || target[len] == '/' ||
		target[len] == '?');
}

static enum match_level get_match_level(const struct rg_tool *tool,
					const struct rg_app *app,
					const char *method,
					const struct rg_url *url)
{
	if (!covers_origin(tool, url))
		return MATCH_NONE;
	if (method && !covers_path(tool->url.target, url->target))
		return MATCH_ORIGIN;
	if (method && tool->methods.count &&
	    !rg_strings_contain(&tool->methods, method))
		return MATCH_PATH;
	if (app && !rg_strings_contain(&app->tools, tool->name))
		return MATCH_METHOD;
	return MATCH_APP;
}

/*
 * Both tools cover the call's origin, so the longer host is the closer match.
 */
static bool is_more_specific(const struct rg_tool *a, const struct rg_tool *b)
{
	size_t host_a = strlen(a->url.host), host_b = strlen(b->url.host);

	if (host_a != host_b)
		return host_a > host_b;
	return strlen(a->url.target) > strlen(b->url.target);
}

static void set_refusal_error(enum match_level level,
			      const struct rg_tool *nearest,
			      const struct rg_app *app, const char *method,
			      const struct rg_url *url)
{
	rg_autobuf struct rg_buf text = { 0 };
	int path_len = (int)strcspn(url->target, "?");

	rg_url_format_origin(&text, url);
	switch (level) {
	case MATCH_NONE:
		rg_set_error(
			-EACCES,
			"no tool allows this origin: add one with 'url: %s/'",
			rg_buf_to_str(&text));
		break;
	case MATCH_ORIGIN:
		rg_set_error(
			-EACCES,
			"tool '%s' allows only paths under %s: add one with 'url: %s%.*s'",
			nearest->name, nearest->url.target,
			rg_buf_to_str(&text), path_len, url->target);
		break;
	case MATCH_PATH:
		rg_set_error(
			-EACCES,
			"tool '%s' does not allow %s: add it to the tool's 'methods'",
			nearest->name, method);
		break;
	default:
		rg_set_error(
			-EACCES,
			"app '%s' may not use tool '%s': add it to the app's 'tools'",
			app->name, nearest->name);
	}
}

const struct rg_tool *rg_policy_match_tool(const struct rg_policy *policy,
					   const struct rg_app *app,
					   const char *method,
					   const struct rg_url *url)
{
	const struct rg_tool *best = NULL;
	enum match_level best_level = MATCH_NONE;

	for (size_t i = 0; i < policy->tool_count; i++) {
		const struct rg_tool *tool = &policy->tools[i];
		enum match_level level =
			get_match_level(tool, app, method, url);

		if (level > best_level || (best && level == best_level &&
					   is_more_specific(tool, best))) {
			best = tool;
			best_level = level;
		}
	}
	if (best_level == MATCH_APP)
		return best;
	set_refusal_error(best_level, best, app, method, url);
	return NULL;
}

bool rg_tool_allows_address(const struct rg_tool *tool,
			    const struct in6_addr *address)
{
	for (size_t i = 0; i < tool->address_count; i++)
		if (rg_prefix_contains(&tool->addresses[i], address))
			return true;
	return !tool->address_count && rg_address_is_public(address);
}

bool rg_tool_exposes_credential(const struct rg_tool *tool,
				const struct in6_addr *address)
{
	return tool->credential.secret && !tool->url.tls &&
	       rg_address_is_public(address);
}

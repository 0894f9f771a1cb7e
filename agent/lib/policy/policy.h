/* SPDX-License-Identifier: Apache-2.0 */
/* A node's policy: the apps that it runs and the traffic that it allows. */
#ifndef RELGATE_POLICY_H
#define RELGATE_POLICY_H

#include <jansson.h>

#include "lib/base/address.h"
#include "lib/base/url.h"
#include "lib/crypto/crypto.h"

#include "trust.h"

#define RG_DEFAULT_LISTEN 7443
/* Includes front's and scout's rules, and those that a service expands to. */
#define RG_RULES_MAX 1024
#define RG_RELEASES_MAX 32
#define RG_MEMBERS_MAX 16

enum rg_role {
	RG_ROLE_WORKER,
	RG_ROLE_PROXY,
};

struct rg_strings {
	char **items; /* ends with NULL */
	size_t count;
};

enum rg_credential_location {
	RG_CREDENTIAL_NONE,
	RG_CREDENTIAL_HEADER,
	RG_CREDENTIAL_QUERY,
};

/* A secret that callout inserts into each call to a tool. */
struct rg_credential {
	enum rg_credential_location location;
	char *name; /* a header, in lower case, or a query parameter */
	char *secret; /* the secret's name, which is a safe file name */
};

/* An external HTTP service that apps may call. */
struct rg_tool {
	char *name;
	struct rg_url url; /* with @wildcard, the host is the part after "*." */
	bool wildcard;
	struct rg_strings methods; /* empty allows every method */
	struct rg_prefix *addresses; /* empty allows any public address */
	size_t address_count;
	char *ca; /* PEM text or an absolute path; NULL for the system's */
	struct rg_credential credential;
	char *certificate; /* names the secret with a client key and chain */
	char *dataset; /* if set, only the sizes of bodies are recorded */
};

/* Model weights on a volume. relgate-image checks them against @digest. */
struct rg_model {
	char *path; /* absolute and normalized; NULL if the app has no model */
	uint8_t digest[RG_DIGEST_SIZE];
};

struct rg_app {
	char *name;
	struct rg_strings command;
	bool backend; /* one long-lived server handles all of its requests */
	struct rg_strings devices; /* a backend's, below /dev */
	struct rg_model model;
	struct rg_strings env; /* NAME=VALUE */
	unsigned int prewarm; /* sandboxes to start ahead of requests */
	struct rg_strings tools; /* names of the tools that it may call */
	struct rg_strings workers; /* names of the services that it may call */
	uint64_t memory_limit; /* bytes */
	unsigned int process_limit;
	unsigned int time_limit; /* seconds that a request may take, or 0 */
};

/*
 * An infrastructure rule: traffic that a cgroup may exchange without a grant.
 */
struct rg_rule {
	char *cgroup; /* below the cgroup2 root, with a leading "/" */
	uint8_t protocol;
	bool listen; /* @port is the local one */
	uint16_t port; /* 0 for ICMP */
	struct rg_prefix peer; /* ::/0 is any, IPv4 too */
};

/*
 * The software releases that a proxy forwards to. Empty allows any logged one.
 */
struct rg_release_set {
	uint8_t digests[RG_RELEASES_MAX][RG_DIGEST_SIZE]; /* sorted */
	size_t count;
};

/* Workers that serve requests together. The first member is the leader. */
struct rg_ensemble {
	struct rg_endpoint members[RG_MEMBERS_MAX];
	size_t size; /* 0 if the node is not in an ensemble */
	/* A backend reaches the member of rank N at this port plus N. */
	uint16_t port;
};

struct rg_policy {
	enum rg_role role;
	struct rg_app *apps;
	size_t app_count;
	struct rg_tool *tools;
	size_t tool_count;
	struct rg_endpoint *resolvers; /* empty selects resolv.conf's */
	size_t resolver_count;
	/* The declared rules, then those that front and scout need. */
	struct rg_rule *rules;
	size_t rule_count;
	size_t declared_rule_count;
	bool has_listener; /* among the declared rules */
	/* A backend's device that is not an accelerator, or NULL. Borrowed. */
	const char *debug_device;
	bool debug; /* @has_listener or @debug_device is set */
	uint16_t listen; /* front's port; 0 on a node with no apps */
	char *log; /* URL prefix of the transparency log, or NULL */
	struct rg_strings gateways; /* URL prefixes; all end with "/" */
	struct rg_trust *trust; /* or NULL */
	struct rg_release_set releases;
	struct rg_strings operators; /* verifier keys */
	uint16_t metrics; /* the port, or 0 */
	struct rg_ensemble ensemble;
	/* Parsing the canonical form gives the same policy and digest. */
	struct rg_buf canonical;
	uint8_t digest[RG_DIGEST_SIZE];
	size_t extra_reference_count; /* references beyond the first */
};

/**
 * rg_policy_parse() - parse and validate a policy, and compute its digest
 * @text: untrusted YAML or canonical JSON
 * @policy: receives the result on success, for rg_policy_free()
 *
 * Return: 0, -EFBIG if @text or its canonical form exceeds 1 MiB, or -EINVAL
 * with a message that starts "line N: ".
 */
int rg_policy_parse(struct rg_span text, struct rg_policy **policy);

/**
 * rg_policy_load() - rg_policy_parse() on a file
 * @path: the file, which an error message names
 * @policy: receives the result on success, for rg_policy_free()
 *
 * Return: 0, or an error of rg_file_read() or rg_policy_parse().
 */
int rg_policy_load(const char *path, struct rg_policy **policy);

/**
 * rg_policy_ref() - take another reference, for rg_policy_free()
 * @policy: the policy
 *
 * Return: @policy.
 */
struct rg_policy *rg_policy_ref(struct rg_policy *policy);

/**
 * rg_policy_free() - drop a reference, and free the policy with the last one
 * @policy: may be NULL
 */
void rg_policy_free(struct rg_policy *policy);

/**
 * rg_policy_describe() - summarize a policy for people and reports
 * @policy: the policy
 *
 * Includes every key but "trust" that affects where data can go, and all rules,
 * derived ones too. Reports contain the result, and their verification
 * recomputes it.
 *
 * Return: a new reference.
 */
json_t *rg_policy_describe(const struct rg_policy *policy);

/**
 * rg_model_to_json() - convert an app's model to its form in a policy
 * @model: the model
 *
 * Return: a new reference, or NULL if the app has no model.
 */
json_t *rg_model_to_json(const struct rg_model *model);

/**
 * rg_device_path_is_accelerator() - classify a backend's device by its path
 * @path: an absolute path below /dev
 *
 * The node also checks the driver behind such a path, so a verifier can rely on
 * the name.
 *
 * Return: true if @path is the compute device of a GPU or other accelerator.
 */
bool rg_device_path_is_accelerator(const char *path);

/**
 * rg_role_get_name() - get a role's name in a policy
 * @role: the role
 *
 * Return: "worker" or "proxy".
 */
const char *rg_role_get_name(enum rg_role role);

/**
 * rg_strings_contain() - search a list
 * @strings: the list
 * @text: compared exactly
 *
 * Return: true if @text is in the list.
 */
bool rg_strings_contain(const struct rg_strings *strings, const char *text);

/**
 * rg_release_set_has() - search a release set
 * @set: the set
 * @release: a software release
 *
 * Return: true if @release is listed, and so false for an empty set.
 */
bool rg_release_set_has(const struct rg_release_set *set,
			const uint8_t release[RG_DIGEST_SIZE]);

/**
 * rg_policy_find_app() - look up an app
 * @policy: the policy
 * @name: the app's name
 *
 * Return: the app, owned by @policy; or NULL.
 */
const struct rg_app *rg_policy_find_app(const struct rg_policy *policy,
					struct rg_span name);

/**
 * rg_policy_find_tool() - look up a tool
 * @policy: the policy
 * @name: the tool's name
 *
 * Return: the tool, owned by @policy; or NULL.
 */
const struct rg_tool *rg_policy_find_tool(const struct rg_policy *policy,
					  const char *name);

/* The limits of an app that sets none, and of "relgatectl run". */
extern const struct rg_app rg_app_defaults;

/**
 * rg_policy_match_tool() - find the most specific tool that allows a call
 * @policy: the policy
 * @app: the caller; NULL may use every tool
 * @method: the HTTP method; NULL checks only the origin, as for CONNECT
 * @url: the call's URL
 *
 * Return: the tool, or NULL with rg_get_error() naming the rule to add. That
 * message can contain parts of @method and @url.
 */
const struct rg_tool *rg_policy_match_tool(const struct rg_policy *policy,
					   const struct rg_app *app,
					   const char *method,
					   const struct rg_url *url);

/**
 * rg_tool_allows_address() - test whether a tool may be reached at an address
 * @tool: the tool
 * @address: an address that its host resolved to
 *
 * Return: true if @address is among the tool's addresses or, for a tool that
 * lists none, is public.
 */
bool rg_tool_allows_address(const struct rg_tool *tool,
			    const struct in6_addr *address);

/**
 * rg_tool_exposes_credential() - test for a cleartext credential on the
 * 	Internet
 * @tool: the tool
 * @address: an address that rg_tool_allows_address() allows
 *
 * Return: true if a call to @address must be refused for that reason.
 */
bool rg_tool_exposes_credential(const struct rg_tool *tool,
				const struct in6_addr *address);

/**
 * rg_tool_append_url() - append a tool's URL as in a policy, with any wildcard
 * @out: the output buffer
 * @tool: the tool
 */
void rg_tool_append_url(struct rg_buf *out, const struct rg_tool *tool);

/**
 * rg_rule_covers() - test whether one rule subsumes another
 * @rule: the broader rule
 * @flow: observed traffic, or another rule
 *
 * Return: true if @rule allows all the traffic that @flow does.
 */
bool rg_rule_covers(const struct rg_rule *rule, const struct rg_rule *flow);

/**
 * rg_rule_check() - check that a policy may declare a rule
 * @rule: the rule
 *
 * Return: 0 or -EINVAL.
 */
int rg_rule_check(const struct rg_rule *rule);

/**
 * rg_rule_append_yaml() - append a rule, such as "{unit: a.service, listen:
 *   22}"
 * @out: the output buffer
 * @rule: the rule
 */
void rg_rule_append_yaml(struct rg_buf *out, const struct rg_rule *rule);

/**
 * rg_rule_find_service() - find the predefined service that covers some traffic
 * @flow: the traffic; its cgroup is ignored
 *
 * Return: "dhcp", "time", "ssh" or NULL.
 */
const char *rg_rule_find_service(const struct rg_rule *flow);

/**
 * rg_rule_is_service_default() - test for a predefined service's default rule
 * @rule: the rule
 *
 * Return: true if @rule is outbound, and a predefined service with no "unit" or
 * "cgroup" key covers it.
 */
bool rg_rule_is_service_default(const struct rg_rule *rule);

/**
 * rg_policy_find_dhcp_rule() - find the rule for a node image's DHCP client
 * @policy: the policy
 *
 * Return: the first outbound rule for UDP port 67, or NULL.
 */
const struct rg_rule *rg_policy_find_dhcp_rule(const struct rg_policy *policy);

/**
 * rg_rule_describe() - convert a rule to JSON for people and reports
 * @rule: the rule
 *
 * Return: a new object with the cgroup, protocol, direction, port and peer.
 */
json_t *rg_rule_describe(const struct rg_rule *rule);

/**
 * rg_service_append_yaml() - append a rule such as "{service: dhcp, unit:
 * 	a.service}"
 * @out: the output buffer
 * @service: the name of a predefined service
 * @cgroup: written as a unit if it is that of a system service
 */
void rg_service_append_yaml(struct rg_buf *out, const char *service,
			    const char *cgroup);

/**
 * rg_protocol_get_name() - get an IP protocol's name in a policy
 * @protocol: an IPPROTO_ number
 *
 * Return: "tcp", "udp", "icmp" or "icmpv6"; NULL if no rule can name it.
 */
const char *rg_protocol_get_name(uint8_t protocol);

#endif

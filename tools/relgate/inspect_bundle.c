// SPDX-License-Identifier: Apache-2.0
/* relgate inspect bundle: each check on a bundle, with its result. */
#include <getopt.h>
#include <stdio.h>
#include <time.h>

#include "lib/attest/bundle.h"
#include "lib/attest/claims.h"
#include "lib/base/text.h"
#include "lib/fs/file.h"
#include "tools/lib/tiles_location.h"

#include "commands.h"
#include "inspect.h"

struct inspection {
	const char *trust; /* path from --trust */
	const char *boot_log; /* path from --save-boot-log */
	const char *proxy; /* path from --worker-of */
	struct rg_node_requirements requirements;
	bool json;
};

static const char *const outcome_names[] = {
	[RG_CHECK_PASSED] = "passed",
	[RG_CHECK_FAILED] = "failed",
	[RG_CHECK_SKIPPED] = "skipped",
};

static void add_check(void *checks, const char *check,
		      enum rg_check_outcome outcome)
{
	json_array_append_new(
		checks,
		json_pack("{ss ss ss*}", "check", check, "result",
			  outcome_names[outcome], "reason",
			  outcome == RG_CHECK_FAILED ? rg_get_error() : NULL));
}

static const char *get_string(const json_t *object, const char *key)
{
	return json_string_value(json_object_get(object, key));
}

static bool has_passed(const json_t *checks, const char *name)
{
	const json_t *check;
	size_t i;

	json_array_foreach(checks, i, check)
		if (rg_span_equal_str(
			    rg_span_from_str(get_string(check, "check")), name))
			return rg_span_equal_str(
				rg_span_from_str(get_string(check, "result")),
				outcome_names[RG_CHECK_PASSED]);
	return false;
}

static void set_string(json_t *properties, const char *key, const char *text)
{
	json_object_set_new(properties, key, json_string(text));
}

/* Includes only the properties whose checks passed. */
static json_t *describe_node(const struct rg_node *node, const json_t *checks)
{
	json_t *properties = json_object();

	if (has_passed(checks, "format"))
		set_string(properties, "node", node->name);
	if (has_passed(checks, "event-log")) {
		set_string(properties, "firmware",
			   RG_HEX(node->firmware_release));
		set_string(properties, "software",
			   RG_HEX(node->software_release));
	}
	if (has_passed(checks, "policy")) {
		set_string(properties, "role",
			   rg_role_get_name(node->policy->role));
		set_string(properties, "policy", RG_HEX(node->policy->digest));
	}
	if (has_passed(checks, "identity")) {
		set_string(properties, "rootOfTrust",
			   rg_root_kind_get_name(node->root_kind));
		set_string(properties, "authority", node->authority);
	}
	if (has_passed(checks, "checkpoints")) {
		set_string(properties, "expires", RG_TIME_TEXT(node->expires));
		json_object_set_new(
			properties, "logSize",
			json_integer((json_int_t)node->revision.size));
	}
	return properties;
}

static void print_text(json_t *properties, const json_t *checks, bool valid)
{
	const json_t *item;
	const char *key;
	size_t i;

	json_object_foreach(properties, key, item) {
		if (json_is_string(item))
			printf("%-17s %s\n", key, json_string_value(item));
		else
			printf("%-17s %" JSON_INTEGER_FORMAT "\n", key,
			       json_integer_value(item));
	}
	if (json_object_size(properties))
		putchar('\n');
	json_array_foreach(checks, i, item) {
		rg_autobuf struct rg_buf reason = { 0 };

		rg_buf_append_escaped(
			&reason, rg_span_from_str(get_string(item, "reason")));
		printf("%-17s %s%s%s\n", get_string(item, "check"),
		       get_string(item, "result"), reason.len ? ": " : "",
		       rg_buf_to_str(&reason));
	}
	puts(valid ? "\nThe bundle is valid." :
		     "\nThe bundle is refused, so the facts above are only its claims.");
}

static int examine_bundle(const struct inspection *inspection,
			  struct rg_span bundle, struct rg_verifier *verifier)
{
	json_t *checks = json_array(), *properties;
	struct rg_node node;
	bool valid = rg_bundle_run_all_checks(bundle, verifier,
					      &inspection->requirements, &node,
					      add_check, checks);
	int status = valid ? RG_EXIT_SUCCESS : RG_EXIT_FAILURE;

	if (!has_passed(checks, "format"))
		status = RG_EXIT_USAGE;
	properties = describe_node(&node, checks);
	if (inspection->json) {
		json_object_set_new(properties, "valid", json_boolean(valid));
		json_object_set(properties, "checks", checks);
		rg_cli_print_json(json_incref(properties));
	} else {
		print_text(properties, checks, valid);
	}
	json_decref(properties);
	json_decref(checks);
	rg_node_free(&node);
	return status;
}

/*
 * Uses the proxy's trust anchors, revision and release set, as dispatch does.
 */
static int examine_as_worker(struct inspection inspection,
			     struct rg_span bundle, const struct rg_node *proxy,
			     const char *log)
{
	RG_CLEANUP(rg_node_free) struct rg_node worker = { 0 };
	rg_auto_verifier struct rg_verifier *verifier =
		rg_verifier_new(proxy->policy->trust);
	rg_autobuf struct rg_buf revision_proof = { 0 };
	rg_autotiles struct rg_tiles tiles;

	rg_tiles_init(&tiles, log);
	tiles.size = proxy->revision.size;
	if (!rg_bundle_verify(bundle, verifier, &worker) &&
	    rg_revision_proof_build(&revision_proof, &tiles.tree, worker.logged,
				    &proxy->revision))
		rg_warn("%s", rg_get_error());
	inspection.requirements.trusted_revision = &proxy->revision;
	inspection.requirements.releases = &proxy->policy->releases;
	inspection.requirements.revision_proof =
		rg_buf_to_span(&revision_proof);
	return examine_bundle(&inspection, bundle, verifier);
}

/*
 * --worker-of: verifies the proxy's bundle, then checks @bundle as its worker.
 */
static int examine_for_proxy(const struct inspection *inspection,
			     struct rg_span bundle,
			     struct rg_verifier *verifier)
{
	RG_CLEANUP(rg_node_free) struct rg_node proxy = { 0 };
	rg_autobuf struct rg_buf file = { 0 };
	int err = rg_file_read(inspection->proxy, RG_BUNDLE_MAX, &file);

	if (!err)
		err = rg_bundle_verify(rg_buf_to_span(&file), verifier, &proxy);
	if (!err &&
	    (proxy.policy->role != RG_ROLE_PROXY || !proxy.policy->trust))
		err = rg_set_error(
			-EINVAL,
			"node %s validates no workers: it is not a proxy with a trust section",
			proxy.name);
	if (err) {
		rg_prefix_error(err, "--worker-of");
		return rg_cli_print_error(RG_EXIT_USAGE);
	}
	return examine_as_worker(*inspection, bundle, &proxy,
				 rg_verifier_get_trust(verifier)->log_url ?:
					 proxy.policy->log);
}

static int save_boot_log(struct rg_span bundle, const char *path)
{
	struct rg_tpm_evidence tpm;
	struct rg_claims claims;
	int err = rg_bundle_decode(bundle, &claims, &tpm);

	return err ? rg_prefix_error(err, "format") :
		     rg_file_replace(path, tpm.event_log, 0644);
}

static int inspect_file(const struct inspection *inspection, const char *path)
{
	rg_autobuf struct rg_buf bundle = { 0 };
	struct rg_trust *trust = NULL;
	struct rg_verifier *verifier;
	int ret = rg_file_read(path, RG_BUNDLE_MAX, &bundle);

	if (!ret && inspection->boot_log)
		ret = rg_file_check_distinct(inspection->boot_log, path) ?:
			      rg_file_check_distinct(inspection->boot_log, inspection->trust) ?:
			      save_boot_log(rg_buf_to_span(&bundle), inspection->boot_log);
	if (ret)
		return rg_cli_print_error(RG_EXIT_USAGE);
	ret = device_load_trust(inspection->trust, &trust);
	if (ret && (ret != -ENOENT || inspection->trust || inspection->proxy))
		return rg_cli_print_error(RG_EXIT_USAGE);
	if (ret)
		rg_warn("some checks are skipped: %s", rg_get_error());
	verifier = rg_verifier_new(trust);
	ret = (inspection->proxy ? examine_for_proxy : examine_bundle)(
		inspection, rg_buf_to_span(&bundle), verifier);
	rg_verifier_free(verifier);
	rg_trust_free(trust);
	return ret;
}

static int inspect_bundle(int argc, char **argv)
{
	static const struct option options[] = {
		{ "trust", required_argument, NULL, 't' },
		{ "service", required_argument, NULL, 's' },
		{ "worker-of", required_argument, NULL, 'w' },
		{ "time", required_argument, NULL, 'T' },
		{ "save-boot-log", required_argument, NULL, 'b' },
		{ "json", no_argument, NULL, 'j' },
		{ 0 },
	};
	struct inspection inspection = {
		.requirements = { .now = time(NULL), .all_services = true }
	};
	int option;

	while ((option = getopt_long(argc, argv, "", options, NULL)) != -1) {
		if (option == 't')
			inspection.trust = optarg;
		else if (option == 's')
			inspection.requirements.service = optarg;
		else if (option == 'w')
			inspection.proxy = optarg;
		else if (option == 'b')
			inspection.boot_log = optarg;
		else if (option == 'j')
			inspection.json = true;
		else if (option != 'T')
			return rg_cli_print_usage(NULL);
		else if (rg_time_parse(optarg, &inspection.requirements.now))
			return rg_cli_print_usage("--time: %s", rg_get_error());
	}
	if (argc - optind != 1)
		return rg_cli_print_usage("expected one bundle file");
	return inspect_file(&inspection, argv[optind]);
}

const struct rg_command inspect_bundle_command = {
	"bundle",
	inspect_bundle,
	"[--trust FILE] [OPTION...] FILE",
	"Make each check on a node's bundle, and print its result.",
	"A node serves its bundle at /v1/evidence, even while it is not advertised.\n\n"
	"  --trust FILE          the trust file, if not the default one\n"
	"  --service NAME        require that the node runs this app\n"
	"  --worker-of FILE      check it as the proxy with this bundle would\n"
	"  --time TIME           check expiry as of 2030-01-31T12:00:00Z, not now\n"
	"  --save-boot-log FILE  write out the boot log, a firmware release's artifact\n"
	"  --json                print JSON\n",
};

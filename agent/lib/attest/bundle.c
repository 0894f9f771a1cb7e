// SPDX-License-Identifier: Apache-2.0
/* The checks on a node's bundle. The table checks[] gives their order. */
#include <openssl/evp.h>
#include <string.h>

#include "lib/base/text.h"
#include "lib/evidence/release.h"
#include "lib/evidence/tcg_log.h"
#include "lib/tlog/checkpoint.h"

#include "bundle.h"
#include "claims.h"
#include "log_entry.h"
#include "private.h"

/*
 * Results that later checks depend on. Only rg_bundle_run_all_checks() tracks
 * them; rg_bundle_verify() stops at the first failure.
 */
enum prerequisite {
	HAVE_TRUST = 1 << 0,
	HAVE_CLAIMS = 1 << 1,
	HAVE_KEY = 1 << 2,
	HAVE_PCRS = 1 << 3,
	HAVE_IDENTITY = 1 << 4,
	HAVE_POLICY = 1 << 5,
	HAVE_FIRMWARE = 1 << 6,
	HAVE_SOFTWARE = 1 << 7,
	HAVE_PROOFS = HAVE_IDENTITY | HAVE_FIRMWARE | HAVE_SOFTWARE,
};

/* The inputs and intermediate results of one bundle's verification. */
struct verify_context {
	struct rg_span bundle;
	struct rg_verifier *verifier;
	const struct rg_trust *trust; /* that of @verifier */
	struct rg_node *node;

	struct rg_claims claims;
	struct rg_tpm_evidence tpm;
	uint8_t nonce[RG_DIGEST_SIZE];
	uint8_t identity[RG_DIGEST_SIZE];
	EVP_PKEY *attestation_key;
	struct rg_pcrs pcrs;
};

struct check {
	const char *name;
	unsigned int prerequisites;
	unsigned int provides;
	/* Either @verify runs once per bundle, or @check_use at each use. */
	int (*verify)(struct verify_context *context);
	int (*check_use)(const struct rg_node *node,
			 const struct rg_trust *trust,
			 const struct rg_node_requirements *requirements);
	/* Stored bundles of an earlier version than this are exempt. */
	unsigned int min_version;
};

/* One of the bundle's proofs, with its decoded entry and position. */
struct proved_entry {
	struct rg_proof proof;
	struct rg_tlog_entry entry; /* points into the proof */
	struct rg_log_inclusion logged;
};

/* check_expiry() compares &rg_node.expiring with this address. */
static const char request_key_name[] = "request key";

#define auto_proved_entry RG_CLEANUP(proved_entry_free)

static void proved_entry_free(struct proved_entry *proved)
{
	rg_proof_free(&proved->proof);
}

static void verify_context_free(struct verify_context *context)
{
	EVP_PKEY_free(context->attestation_key);
}

/* Lowers the node's expiry to @expires, and records @part as the cause. */
static void limit_expiry(struct rg_node *node, uint64_t expires,
			 const char *part)
{
	if (node->expiring && expires >= node->expires)
		return;
	node->expires = expires;
	node->expiring = part;
}

static int check_point(const uint8_t point[RG_POINT_SIZE], const char *key_name)
{
	return rg_p256_check_point(point) ?
		       rg_prefix_error(-EBADMSG, "%s", key_name) :
		       0;
}

static int check_format(struct verify_context *context)
{
	struct rg_node *node = context->node;
	int err = rg_bundle_decode(context->bundle, &context->claims,
				   &context->tpm);

	rg_sha256(node->bundle_digest, context->bundle);
	if (err)
		return err;
	if (context->claims.version != node->version)
		return rg_set_error(
			-EPROTONOSUPPORT,
			"the bundle has version %u, expected %u: the node runs another version of relgate",
			context->claims.version, node->version);
	rg_claims_compute_nonce(context->nonce, &context->claims);
	rg_sha256(context->identity, context->tpm.attestation_key);
	rg_identity_format_name(node->name, context->identity);
	memcpy(node->request_key, context->claims.request_key, RG_POINT_SIZE);
	memcpy(node->signing_key, context->claims.signing_key, RG_POINT_SIZE);
	limit_expiry(node, context->claims.expires, request_key_name);
	return check_point(node->request_key, "the request key") ?:
		       check_point(node->signing_key, "the signing key");
}

/*
 * Computes the expected PCR values from the boot log and the policy. They, and
 * the releases derived from them, are authenticated by check_quote().
 */
static int check_event_log(struct verify_context *context)
{
	struct rg_bank *bank = &context->pcrs.banks[0];
	uint8_t policy[RG_DIGEST_SIZE];
	int err;

	rg_sha256(policy, context->claims.policy);
	err = rg_tcg_log_replay_sha256(context->tpm.event_log, bank) ?:
		      rg_release_seal(bank, policy);
	if (err)
		return err;
	/* The verifier fixes the selection: unused PCRs must be quoted too. */
	bank->listed = RG_QUOTED_PCRS;
	context->pcrs.count = 1;
	rg_compute_firmware_release(context->node->firmware_release, bank);
	rg_compute_software_release(context->node->software_release, bank);
	return 0;
}

static int check_attestation_key(struct verify_context *context)
{
	return rg_attestation_key_load(context->tpm.attestation_key,
				       &context->attestation_key);
}

static int check_quote(struct verify_context *context)
{
	return rg_quote_verify(&context->tpm.quote, context->attestation_key,
			       RG_SPAN_OF(context->nonce), &context->pcrs);
}

static int check_request_key(struct verify_context *context)
{
	return rg_request_key_verify(&context->tpm.request_key,
				     context->attestation_key,
				     RG_SPAN_OF(context->nonce),
				     &context->pcrs.banks[0],
				     context->claims.request_key);
}

static int check_checkpoint(struct verify_context *context,
			    const struct rg_checkpoint *checkpoint)
{
	uint64_t expiry;
	int err = rg_verifier_check_checkpoint(context->verifier, checkpoint,
					       &expiry);

	if (!err)
		limit_expiry(context->node, expiry, "quorum of cosignatures");
	return err;
}

/* Checks that @digest, which the verifier computed, is in the log. */
static int check_proof(struct verify_context *context, struct rg_span text,
		       enum rg_tlog_entry_kind kind,
		       const uint8_t digest[RG_DIGEST_SIZE],
		       struct proved_entry *out)
{
	const struct rg_tlog_entry *entry = &out->entry;
	struct rg_log_inclusion *logged = &out->logged;
	struct rg_proof *proof = &out->proof;
	char hex[2 * RG_DIGEST_SIZE + 1];
	int err;

	rg_format_hex(hex, RG_SPAN(digest, RG_DIGEST_SIZE));
	if (!text.len)
		return rg_set_error(-EACCES, "%s is not in the log", hex);
	err = rg_proof_parse(proof, text);
	if (!err)
		err = rg_log_entry_decode(&out->entry,
					  rg_buf_to_span(&proof->extra));
	if (err)
		return err;
	if (entry->kind != kind ||
	    memcmp(entry->digest, digest, RG_DIGEST_SIZE) != 0)
		return rg_set_error(-EACCES,
				    "the proof is for the %s %s, not for %s",
				    rg_tlog_entry_get_kind_title(entry->kind),
				    RG_HEX(entry->digest), hex);

	logged->revision = proof->checkpoint.revision;
	logged->index = proof->index;
	rg_merkle_hash_leaf(logged->leaf, rg_buf_to_span(&proof->extra));
	return check_checkpoint(context, &proof->checkpoint) ?:
		       rg_inclusion_verify(&logged->revision, logged->index,
					   logged->leaf, &proof->path);
}

/* check_proof() for one of the node's own entries, which limit its expiry. */
static int check_own_entry(struct verify_context *context,
			   enum rg_tlog_entry_kind kind,
			   const uint8_t digest[RG_DIGEST_SIZE],
			   struct proved_entry *out)
{
	int err = check_proof(context, context->claims.proofs[kind], kind,
			      digest, out);

	context->node->logged[kind] = out->logged;
	if (!err)
		limit_expiry(context->node, out->entry.expires,
			     rg_tlog_entry_get_kind_title(kind));
	return err;
}

static int check_identity(struct verify_context *context)
{
	auto_proved_entry struct proved_entry proved = { 0 };
	struct rg_identity identity;
	int err;

	err = check_own_entry(context, RG_TLOG_ENTRY_IDENTITY,
			      context->identity, &proved);
	if (!err)
		err = rg_identity_verify(proved.entry.certificate,
					 context->tpm.attestation_key,
					 context->verifier, &identity);
	if (err)
		return err;
	context->node->root_kind = identity.root_kind;
	memcpy(context->node->authority, identity.authority,
	       sizeof(identity.authority));
	limit_expiry(context->node, identity.expires, "identity certificate");
	return 0;
}

static int check_root_of_trust(struct verify_context *context)
{
	if (context->node->root_kind != RG_ROOT_SOFTWARE)
		return 0;
	return rg_trust_require(context->trust, RG_ACCEPT_SOFTWARE_TPM,
				"the TPM is software");
}

static int check_policy(struct verify_context *context)
{
	int err;

	if (context->trust)
		context->node->policy = rg_verify_cache_get_policy(
			context->verifier->cache, context->claims.policy);
	if (context->node->policy)
		return 0;
	err = rg_policy_parse(context->claims.policy, &context->node->policy);
	if (err) {
		context->node->policy = NULL;
		return err;
	}
	if (!rg_span_equal(context->claims.policy,
			   rg_buf_to_span(&context->node->policy->canonical)))
		return rg_set_error(-EBADMSG,
				    "the policy is not in canonical form");
	return 0;
}

static int check_firmware_release(struct verify_context *context)
{
	auto_proved_entry struct proved_entry proved = { 0 };
	const int err = check_own_entry(context, RG_TLOG_ENTRY_FIRMWARE,
					context->node->firmware_release,
					&proved);

	context->node->firmware_published =
		!err && !rg_tlog_entry_is_unpublished(&proved.entry);
	return err;
}

static int check_software_release(struct verify_context *context)
{
	const struct rg_log_inclusion *logged = context->node->logged;
	auto_proved_entry struct proved_entry proved = { 0 };
	int err;

	err = check_own_entry(context, RG_TLOG_ENTRY_SOFTWARE,
			      context->node->software_release, &proved);
	context->node->revision = logged[RG_TLOG_ENTRY_SOFTWARE].revision;
	context->node->software_published =
		!err && !rg_tlog_entry_is_unpublished(&proved.entry);
	return err;
}

/*
 * Both releases must be proved at one revision. The identity may be proved at
 * another size, but not at another root of the same size.
 */
static int check_checkpoints(struct verify_context *context)
{
	const struct rg_log_inclusion *logged = context->node->logged;
	const struct rg_revision *identity =
		&logged[RG_TLOG_ENTRY_IDENTITY].revision;
	const struct rg_revision *releases = &context->node->revision;

	if (!rg_revision_equal(&logged[RG_TLOG_ENTRY_FIRMWARE].revision,
			       releases))
		return rg_set_error(
			-EACCES,
			"the two releases are proved at different revisions");
	if (identity->size == releases->size &&
	    !rg_revision_equal(identity, releases))
		return rg_set_error(-EACCES,
				    "the log has two roots at one size");
	return 0;
}

/*
 * Checks that each release in the policy's set is in the log. Its expiry is
 * checked when a worker runs it, against the entry in that worker's bundle.
 */
static int check_release_set(struct verify_context *context)
{
	const struct rg_release_set *set = &context->node->policy->releases;

	if (context->claims.release_count != set->count)
		return rg_set_error(
			-EACCES,
			"the policy lists %zu releases, and the bundle proves %zu",
			set->count, context->claims.release_count);
	for (size_t i = 0; i < set->count; i++) {
		auto_proved_entry struct proved_entry proved = { 0 };
		int err = check_proof(
			context,
			context->claims.proofs[RG_TLOG_ENTRY_KINDS + i],
			RG_TLOG_ENTRY_SOFTWARE, set->digests[i], &proved);

		if (err)
			return err;
		if (!rg_revision_equal(&proved.logged.revision,
				       &context->node->revision))
			return rg_set_error(
				-EACCES,
				"%s is not proved at the proxy's own revision",
				RG_HEX(set->digests[i]));
	}
	return 0;
}

static int check_witnesses(struct verify_context *context)
{
	if (context->trust->log.quorum)
		return 0;
	return rg_trust_require(
		context->trust, RG_ACCEPT_UNWITNESSED,
		"log.witnesses requires no cosignature, so a forked log would pass");
}

static int check_published(struct verify_context *context)
{
	const struct rg_node *node = context->node;

	if (!node->software_published)
		return rg_trust_require(
			context->trust, RG_ACCEPT_UNPUBLISHED,
			"the log entry of software:%s has no location",
			RG_HEX(node->software_release));
	if (!node->firmware_published)
		return rg_trust_require(
			context->trust, RG_ACCEPT_UNPUBLISHED,
			"the log entry of firmware:%s has no events",
			RG_HEX(node->firmware_release));
	return 0;
}

static int check_debug(struct verify_context *context)
{
	if (!context->node->policy->has_listener)
		return 0;
	return rg_trust_require(context->trust, RG_ACCEPT_DEBUG,
				"the node has a debug listener");
}

static int check_devices(struct verify_context *context)
{
	const char *device = context->node->policy->debug_device;

	if (!device)
		return 0;
	return rg_trust_require(
		context->trust, RG_ACCEPT_DEBUG,
		"a backend may write to %s, which is not an accelerator",
		device);
}

static int check_datasets(struct verify_context *context)
{
	for (size_t i = 0; i < context->node->policy->tool_count; i++) {
		const struct rg_tool *tool = &context->node->policy->tools[i];

		if (tool->dataset)
			return rg_trust_require(
				context->trust, RG_ACCEPT_DATASET,
				"queries to tool '%s' are recorded by size alone",
				tool->name);
	}
	return 0;
}

/*
 * Returns the trust file under which @node verifies other nodes, or NULL if it
 * forwards to none. An ensemble's leader verifies its followers as a proxy
 * verifies its workers.
 */
static const struct rg_trust *get_forwarding_trust(const struct rg_node *node)
{
	const struct rg_policy *policy = node->policy;

	return policy->role == RG_ROLE_PROXY || policy->ensemble.size ?
		       policy->trust :
		       NULL;
}

static int check_proxy_trust(struct verify_context *context)
{
	const struct rg_trust *node_trust = get_forwarding_trust(context->node);

	return node_trust ? rg_trust_check_subset(node_trust, context->trust) :
			    0;
}

/*
 * The trust file must allow the node's firmware, and all firmware that the node
 * accepts from the nodes that it forwards to.
 */
static int check_firmware_pin(struct verify_context *context)
{
	const struct rg_trust *node_trust = get_forwarding_trust(context->node);

	if (!rg_trust_allows_firmware(context->trust,
				      context->node->firmware_release))
		return rg_set_error(
			-EACCES,
			"firmware:%s is not among the trust file's firmware releases",
			RG_HEX(context->node->firmware_release));
	return node_trust ? rg_trust_check_firmware_subset(node_trust,
							   context->trust) :
			    0;
}

static int check_role(const struct rg_node *node, const struct rg_trust *trust,
		      const struct rg_node_requirements *requirements)
{
	if (node->policy->role == RG_ROLE_WORKER)
		return 0;
	if (requirements->trusted_revision)
		return rg_set_error(-EACCES,
				    "the node is a proxy, not a worker");
	return rg_trust_require(trust, RG_ACCEPT_PROXY, "the node is a proxy");
}

static int check_service(const struct rg_node *node,
			 const struct rg_trust *trust,
			 const struct rg_node_requirements *requirements)
{
	if (requirements->service &&
	    !rg_policy_find_app(node->policy,
				rg_span_from_str(requirements->service)))
		return rg_set_error(-EACCES, "the node does not run \"%s\"",
				    requirements->service);
	return 0;
}

static int check_isolation(const struct rg_node *node,
			   const struct rg_trust *trust,
			   const struct rg_node_requirements *requirements)
{
	for (size_t i = 0; i < node->policy->app_count; i++) {
		const struct rg_app *app = &node->policy->apps[i];

		if (app->backend &&
		    (requirements->service ?
			     !strcmp(requirements->service, app->name) :
			     requirements->all_services))
			return rg_trust_require(
				trust, RG_ACCEPT_SHARED_BACKEND,
				"one process of \"%s\" serves every user",
				app->name);
	}
	return 0;
}

static int check_expiry(const struct rg_node *node,
			const struct rg_trust *trust,
			const struct rg_node_requirements *requirements)
{
	if (requirements->now < node->expires)
		return 0;
	if (node->expiring != request_key_name)
		return rg_set_error(-EKEYEXPIRED, "the %s expired at %s",
				    node->expiring,
				    RG_TIME_TEXT(node->expires));
	/*
	 * A running node renews its key well before expiry, by its own clock.
	 */
	return rg_set_error(
		-EKEYEXPIRED,
		"the request key expired at %s and the verifier's clock reads %s: that clock is fast, the node's clock is slow, or the bundle is an old copy",
		RG_TIME_TEXT(node->expires), RG_TIME_TEXT(requirements->now));
}

static int check_revision(const struct rg_node *node,
			  const struct rg_trust *trust,
			  const struct rg_node_requirements *requirements)
{
	if (!requirements->trusted_revision)
		return 0;
	return rg_revision_proof_verify(requirements->revision_proof,
					node->logged,
					requirements->trusted_revision);
}

static int
check_trusted_release(const struct rg_node *node, const struct rg_trust *trust,
		      const struct rg_node_requirements *requirements)
{
	if (requirements->releases && requirements->releases->count &&
	    !rg_release_set_has(requirements->releases, node->software_release))
		return rg_set_error(-EACCES,
				    "%s is not among the proxy's releases",
				    RG_HEX(node->software_release));
	return 0;
}

/*
 * The order limits the parsing of untrusted input: the certificate is parsed
 * only after its log entry is proved, and the policy only after the quote and
 * the identity have authenticated it. The names are part of the user interface.
 */
/* clang-format off */
static const struct check checks[] = {
	{ "format",           0,                        HAVE_CLAIMS,   .verify = check_format },
	{ "event-log",        HAVE_CLAIMS,              HAVE_PCRS,     .verify = check_event_log },
	{ "attestation-key",  HAVE_CLAIMS,              HAVE_KEY,      .verify = check_attestation_key },
	{ "quote",            HAVE_KEY | HAVE_PCRS,     0,             .verify = check_quote },
	{ "request-key",      HAVE_KEY | HAVE_PCRS,     0,             .verify = check_request_key },
	{ "identity",         HAVE_TRUST | HAVE_KEY,    HAVE_IDENTITY, .verify = check_identity },
	{ "root-of-trust",    HAVE_IDENTITY,            0,             .verify = check_root_of_trust },
	{ "policy",           HAVE_CLAIMS,              HAVE_POLICY,   .verify = check_policy },
	{ "firmware-release", HAVE_TRUST | HAVE_PCRS,   HAVE_FIRMWARE, .verify = check_firmware_release },
	{ "software-release", HAVE_TRUST | HAVE_PCRS,   HAVE_SOFTWARE, .verify = check_software_release },
	{ "checkpoints",      HAVE_PROOFS,              0,             .verify = check_checkpoints },
	{ "release-set",      HAVE_PROOFS | HAVE_POLICY, 0,            .verify = check_release_set },
	{ "witnesses",        HAVE_TRUST,               0,             .verify = check_witnesses, .min_version = 2 },
	{ "published",        HAVE_PROOFS,              0,             .verify = check_published, .min_version = 2 },
	{ "debug",            HAVE_TRUST | HAVE_POLICY, 0,             .verify = check_debug },
	{ "devices",          HAVE_TRUST | HAVE_POLICY, 0,             .verify = check_devices, .min_version = 2 },
	{ "datasets",         HAVE_TRUST | HAVE_POLICY, 0,             .verify = check_datasets },
	{ "proxy-trust",      HAVE_TRUST | HAVE_POLICY, 0,             .verify = check_proxy_trust },
	{ "firmware-pin",     HAVE_FIRMWARE | HAVE_POLICY, 0,          .verify = check_firmware_pin, .min_version = 2 },
	{ "role",             HAVE_TRUST | HAVE_POLICY, 0,             .check_use = check_role },
	{ "service",          HAVE_POLICY,              0,             .check_use = check_service },
	{ "isolation",        HAVE_TRUST | HAVE_POLICY, 0,             .check_use = check_isolation, .min_version = 2 },
	{ "expiry",           HAVE_PROOFS,              0,             .check_use = check_expiry },
	{ "revision",         HAVE_PROOFS,              0,             .check_use = check_revision },
	{ "trusted-release",  HAVE_PCRS,                0,             .check_use = check_trusted_release },
};
/* clang-format on */

int rg_bundle_verify_stored(struct rg_span bundle, unsigned int version,
			    struct rg_verifier *verifier, struct rg_node *node)
{
	RG_CLEANUP(verify_context_free)
	struct verify_context context = { .bundle = bundle,
					  .verifier = verifier,
					  .trust = rg_verifier_get_trust(
						  verifier),
					  .node = node };

	*node = (struct rg_node){ .version = version };
	for (size_t i = 0; i < ARRAY_SIZE(checks); i++) {
		int err = checks[i].verify && checks[i].min_version <= version ?
				  checks[i].verify(&context) :
				  0;

		if (err)
			return rg_prefix_error(err, "%s", checks[i].name);
	}
	rg_verify_cache_put_policy(verifier->cache, node->policy);
	if (context.claims.secrets.len)
		rg_buf_append(&node->secrets, context.claims.secrets);
	node->verified = true;
	return 0;
}

int rg_bundle_verify(struct rg_span bundle, struct rg_verifier *verifier,
		     struct rg_node *node)
{
	return rg_bundle_verify_stored(bundle, RG_BUNDLE_VERSION, verifier,
				       node);
}

int rg_node_check_requirements(const struct rg_node *node,
			       const struct rg_trust *trust,
			       const struct rg_node_requirements *requirements)
{
	if (!node->verified)
		return rg_set_error(-EACCES,
				    "bundle: the node's bundle did not verify");
	for (size_t i = 0; i < ARRAY_SIZE(checks); i++) {
		int err =
			checks[i].check_use &&
					checks[i].min_version <= node->version ?
				checks[i].check_use(node, trust, requirements) :
				0;

		if (err)
			return rg_prefix_error(err, "%s", checks[i].name);
	}
	return 0;
}

bool rg_bundle_run_all_checks(struct rg_span bundle,
			      struct rg_verifier *verifier,
			      const struct rg_node_requirements *requirements,
			      struct rg_node *node, rg_check_observer observe,
			      void *user_data)
{
	RG_CLEANUP(verify_context_free)
	struct verify_context context = { .bundle = bundle,
					  .verifier = verifier,
					  .trust = rg_verifier_get_trust(
						  verifier),
					  .node = node };
	unsigned int available = verifier ? HAVE_TRUST : 0;
	size_t passed_count = 0;

	*node = (struct rg_node){ .version = RG_BUNDLE_VERSION };
	for (size_t i = 0; i < ARRAY_SIZE(checks); i++) {
		const struct check *check = &checks[i];

		if (check->prerequisites & ~available) {
			observe(user_data, check->name, RG_CHECK_SKIPPED);
		} else if (check->verify ? check->verify(&context) :
					   check->check_use(node, context.trust,
							    requirements)) {
			observe(user_data, check->name, RG_CHECK_FAILED);
		} else {
			observe(user_data, check->name, RG_CHECK_PASSED);
			available |= check->provides;
			passed_count++;
		}
	}
	return passed_count == ARRAY_SIZE(checks);
}

void rg_node_free(struct rg_node *node)
{
	rg_policy_free(node->policy);
	node->policy = NULL;
	rg_buf_free(&node->secrets);
	node->verified = false;
}

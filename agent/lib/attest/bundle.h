/* SPDX-License-Identifier: Apache-2.0 */
/*
 * Verifies a node's bundle. Devices, proxies and report readers all use this
 * code, in two steps: rg_bundle_verify() once for each bundle, then
 * rg_node_check_requirements() at each use of the node.
 */
#ifndef RELGATE_ATTEST_BUNDLE_H
#define RELGATE_ATTEST_BUNDLE_H

#include "lib/policy/policy.h"
#include "lib/tlog/revision_proof.h"

#include "identity.h"

#define RG_BUNDLE_MAX (512 * 1024)

/* The properties of a node that its bundle proves. */
struct rg_node {
	bool verified; /* if false, the other fields are unverified claims */
	unsigned int version; /* of the bundle; selects the checks that apply */
	char name[RG_NODE_NAME_SIZE]; /* derived from the attestation key */
	uint8_t bundle_digest[RG_DIGEST_SIZE];
	uint8_t firmware_release[RG_DIGEST_SIZE];
	uint8_t software_release[RG_DIGEST_SIZE];
	uint8_t request_key[RG_POINT_SIZE];
	uint8_t signing_key[RG_POINT_SIZE];
	enum rg_root_kind root_kind;
	char authority[RG_AUTHORITY_NAME_SIZE]; /* attests to @root_kind */
	/* Whether each release's entry lets an outsider inspect the release. */
	bool firmware_published;
	bool software_published;
	struct rg_revision revision; /* that the releases are proved at */
	/* The positions of the node's own log entries, indexed by kind. */
	struct rg_log_inclusion logged[RG_TLOG_ENTRY_KINDS];
	uint64_t expires; /* the earliest of any part, in POSIX seconds */
	const char *expiring; /* the name of that part, for messages */
	struct rg_policy *policy; /* NULL after an early refusal */
	/* A copy of &rg_claims.secrets; empty unless @verified. */
	struct rg_buf secrets;
};

/* The conditions that one use of a node must meet. */
struct rg_node_requirements {
	uint64_t now; /* POSIX seconds */
	const char *service; /* NULL: no user's request will be sent */
	bool all_services; /* with no @service: check every app's isolation */
	/* Set by a proxy; also requires the node to be a worker. */
	const struct rg_revision *trusted_revision;
	/* From rg_revision_proof_build(), for @trusted_revision. */
	struct rg_span revision_proof;
	const struct rg_release_set *releases; /* the proxy's, or NULL */
};

/**
 * rg_bundle_verify() - run the checks that depend only on the bundle and the
 * 	trust
 * @bundle: untrusted; must have RG_BUNDLE_VERSION
 * @verifier: the trust anchors and the cache
 * @node: receives the result, which may be reused for many requests. On failure
 *   it holds the claims read so far, for a report. Free it in both cases.
 *
 * Return: 0, or the negative errno of the first failed check, with the message
 * "CHECK: reason".
 */
int rg_bundle_verify(struct rg_span bundle, struct rg_verifier *verifier,
		     struct rg_node *node);

/**
 * rg_bundle_verify_stored() - rg_bundle_verify() for a stored report's bundle
 * @bundle: the encoded bundle, which must have @version
 * @version: of the report; checks that later versions added are skipped
 * @verifier: the trust anchors and the cache
 * @node: receives the result, as from rg_bundle_verify()
 *
 * Never use this for a node that is about to be sent data.
 *
 * Return: as rg_bundle_verify().
 */
int rg_bundle_verify_stored(struct rg_span bundle, unsigned int version,
			    struct rg_verifier *verifier, struct rg_node *node);

/**
 * rg_node_check_requirements() - run the cheap checks that each use needs
 * @node: from rg_bundle_verify()
 * @trust: the trust file that @node was verified under
 * @requirements: of this use
 *
 * Checks the role, service, isolation, expiry, revision and release set.
 *
 * Return: 0, -EACCES, -EKEYEXPIRED or an error of rg_revision_proof_verify(),
 * with the message "CHECK: reason".
 */
int rg_node_check_requirements(const struct rg_node *node,
			       const struct rg_trust *trust,
			       const struct rg_node_requirements *requirements);

/**
 * rg_node_free() - free a node's policy and secrets, and mark it unverified
 * @node: a zeroed node, or the result of any function above
 */
void rg_node_free(struct rg_node *node);

enum rg_check_outcome {
	RG_CHECK_PASSED,
	RG_CHECK_FAILED, /* rg_get_error() has the reason */
	RG_CHECK_SKIPPED, /* a prerequisite failed, or no trust file */
};

typedef void (*rg_check_observer)(void *user_data, const char *check,
				  enum rg_check_outcome outcome);

/**
 * rg_bundle_run_all_checks() - run every possible check, continuing after
 *   failures
 * @bundle: untrusted
 * @verifier: NULL skips the checks that need a trust file
 * @requirements: as for rg_node_check_requirements()
 * @node: receives the claims, and is never marked verified; the caller frees it
 * @observe: called with the outcome of each check, in order
 * @user_data: passed to @observe
 *
 * Return: true if every check passed.
 */
bool rg_bundle_run_all_checks(struct rg_span bundle,
			      struct rg_verifier *verifier,
			      const struct rg_node_requirements *requirements,
			      struct rg_node *node, rg_check_observer observe,
			      void *user_data);

#endif

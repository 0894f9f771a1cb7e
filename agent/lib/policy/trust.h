/* SPDX-License-Identifier: Apache-2.0 */
/*
 * Trust anchors: log key, witnesses, TPM vendor roots and identity CAs. A
 * device reads them from a trust file, and a proxy from its policy.
 */
#ifndef RELGATE_POLICY_TRUST_H
#define RELGATE_POLICY_TRUST_H

#include <openssl/types.h>

#include "lib/crypto/crypto.h"
#include "lib/tlog/checkpoint.h"

/* The kind of TPM that a vendor's root endorses, from weakest to strongest. */
enum rg_root_kind {
	RG_ROOT_SOFTWARE,
	RG_ROOT_CLOUD,
	RG_ROOT_HARDWARE,
};

/* The values of "accept", in the alphabetical order of the canonical form. */
enum rg_acceptance {
	RG_ACCEPT_DATASET,
	RG_ACCEPT_DEBUG,
	RG_ACCEPT_PROXY,
	RG_ACCEPT_SHARED_BACKEND,
	RG_ACCEPT_SOFTWARE_TPM,
	RG_ACCEPT_UNPUBLISHED,
	RG_ACCEPT_UNWITNESSED,
	RG_ACCEPTANCES,
};

struct rg_vendor {
	enum rg_root_kind kind;
	X509 *root;
};

struct rg_trust {
	struct rg_log_anchors log;
	/* Or NULL. Not a trust anchor, so not in a policy's canonical form. */
	char *log_url;
	/* Roots of TPM endorsement chains. */
	struct rg_vendor *vendors;
	size_t vendor_count;
	/* Issuers of identity certificates. */
	X509 **authorities;
	size_t authority_count;
	/* The pinned firmware releases. Empty allows any logged one. */
	uint8_t (*firmware)[RG_DIGEST_SIZE];
	size_t firmware_count;
	bool accepted[RG_ACCEPTANCES];
};

/**
 * rg_trust_parse() - parse a trust file
 * @text: untrusted YAML
 * @trust: receives the result on success, for rg_trust_free()
 *
 * Return: 0, -EFBIG above 1 MiB, or -EINVAL.
 */
int rg_trust_parse(struct rg_span text, struct rg_trust **trust);

/**
 * rg_trust_load() - rg_trust_parse() on a file
 * @path: the file, which an error message names
 * @trust: receives the result on success, for rg_trust_free()
 *
 * Return: 0, or an error of rg_file_read() or rg_trust_parse().
 */
int rg_trust_load(const char *path, struct rg_trust **trust);

/**
 * rg_trust_free() - free a trust file
 * @trust: may be NULL
 */
void rg_trust_free(struct rg_trust *trust);
/**
 * rg_trust_require() - refuse a weakness unless the trust file accepts it
 * @trust: the trust file
 * @value: the value of "accept" that allows the weakness
 * @format: a clause that describes the weakness, for the error message
 * @...: its arguments
 *
 * Return: 0, or -EACCES.
 */
int rg_trust_require(const struct rg_trust *trust, enum rg_acceptance value,
		     const char *format, ...) RG_PRINTF(3, 4);

/**
 * rg_trust_allows_firmware() - test a firmware release against the pinned ones
 * @trust: the trust file
 * @release: the firmware release
 *
 * Return: true if @release is pinned, or @trust pins none.
 */
bool rg_trust_allows_firmware(const struct rg_trust *trust,
			      const uint8_t release[RG_DIGEST_SIZE]);

/**
 * rg_trust_check_firmware_subset() - compare the firmware pins of two trust
 * 	files
 * @node_trust: the trust file under which a node verifies other nodes
 * @local_trust: the verifier's own
 *
 * Return: 0, or -EPERM if @node_trust allows a firmware release that
 * @local_trust does not.
 */
int rg_trust_check_firmware_subset(const struct rg_trust *node_trust,
				   const struct rg_trust *local_trust);

/**
 * rg_trust_check_subset() - compare two trust files in every key but "firmware"
 * @node_trust: the trust file under which a node verifies other nodes
 * @local_trust: the verifier's own
 *
 * Return: 0, or -EPERM if @node_trust accepts anything that @local_trust does
 * not. The message starts with the key.
 */
int rg_trust_check_subset(const struct rg_trust *node_trust,
			  const struct rg_trust *local_trust);

/**
 * rg_root_kind_get_name() - get a root kind's name in a trust file
 * @kind: the kind
 *
 * Return: "software", "cloud" or "hardware".
 */
const char *rg_root_kind_get_name(enum rg_root_kind kind);

#endif

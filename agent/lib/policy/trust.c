// SPDX-License-Identifier: Apache-2.0
/* Reads, writes and compares trust files. */
#include <openssl/err.h>
#include <openssl/x509.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "lib/base/text.h"
#include "lib/base/url.h"
#include "lib/crypto/certificate.h"
#include "lib/fs/file.h"
#include "lib/tlog/entry.h"
#include "lib/tlog/note.h"

#include "yaml_document.h"

#define WITNESSES_MAX 32
#define CERTIFICATES_MAX 256
#define FIRMWARE_MAX 256

static const char *const kind_names[] = {
	[RG_ROOT_SOFTWARE] = "software",
	[RG_ROOT_CLOUD] = "cloud",
	[RG_ROOT_HARDWARE] = "hardware",
	NULL,
};

static const char *const acceptance_names[] = {
	[RG_ACCEPT_DATASET] = "dataset",
	[RG_ACCEPT_DEBUG] = "debug",
	[RG_ACCEPT_PROXY] = "proxy",
	[RG_ACCEPT_SHARED_BACKEND] = "shared-backend",
	[RG_ACCEPT_SOFTWARE_TPM] = "software-tpm",
	[RG_ACCEPT_UNPUBLISHED] = "unpublished",
	[RG_ACCEPT_UNWITNESSED] = "unwitnessed",
	NULL,
};

const char *rg_root_kind_get_name(enum rg_root_kind kind)
{
	return kind_names[kind];
}

int rg_trust_require(const struct rg_trust *trust, enum rg_acceptance value,
		     const char *format, ...)
{
	char weakness[512];
	va_list args;

	if (trust->accepted[value])
		return 0;
	va_start(args, format);
	vsnprintf(weakness, sizeof(weakness), format, args);
	va_end(args);
	return rg_set_error(-EACCES,
			    "%s, and the trust file does not accept %s",
			    weakness, acceptance_names[value]);
}

static int read_acceptance(const struct rg_yaml_node *node, void *user_data)
{
	struct rg_trust *trust = user_data;
	unsigned int value = RG_ACCEPTANCES;
	const int err = rg_yaml_read_choice(node, acceptance_names, &value);

	if (!err)
		trust->accepted[value] = true;
	return err;
}

bool rg_trust_allows_firmware(const struct rg_trust *trust,
			      const uint8_t release[RG_DIGEST_SIZE])
{
	for (size_t i = 0; i < trust->firmware_count; i++)
		if (!memcmp(trust->firmware[i], release, RG_DIGEST_SIZE))
			return true;
	return !trust->firmware_count;
}

static int read_firmware_release(const struct rg_yaml_node *node,
				 void *user_data)
{
	struct rg_trust *trust = user_data;
	const int err = rg_yaml_expect(node, RG_YAML_TEXT);
	struct rg_tlog_entry entry;

	if (err)
		return err;
	if (rg_tlog_entry_parse_name(&entry, rg_span_from_str(node->text)) ||
	    entry.kind != RG_TLOG_ENTRY_FIRMWARE)
		return rg_yaml_set_error(
			node,
			"expected firmware:HEX, as \"relgate-log list\" prints it");
	if (trust->firmware_count == FIRMWARE_MAX)
		return rg_yaml_set_error(node, "more than %d firmware releases",
					 FIRMWARE_MAX);
	trust->firmware = rg_realloc_array(
		trust->firmware, trust->firmware_count + 1, RG_DIGEST_SIZE);
	memcpy(trust->firmware[trust->firmware_count++], entry.digest,
	       RG_DIGEST_SIZE);
	return 0;
}

static int read_firmware(const struct rg_yaml_node *node,
			 struct rg_trust *trust)
{
	const int err = rg_yaml_for_each(node, RG_YAML_LIST,
					 read_firmware_release, trust);

	/*
	 * An empty list suggests "none", but having no pins allows any release.
	 */
	if (!err && node && !trust->firmware_count)
		return rg_yaml_set_error(
			node,
			"list a release, or leave the key out to allow every firmware release in the log");
	return err;
}

/* Returns the BASE64 of the verifier key NAME+ID+BASE64. */
static const char *get_key_material(const char *key)
{
	const char *id = strchr(key, '+');
	const char *material = id ? strchr(id + 1, '+') : NULL;

	return material ? material + 1 : NULL;
}

static int read_key(const struct rg_yaml_node *node, bool is_witness,
		    char **key)
{
	rg_autokey struct rg_note_key parsed = { 0 };
	int err = rg_yaml_expect(node, RG_YAML_TEXT);

	if (err)
		return err;
	if (rg_note_key_parse(&parsed, rg_span_from_str(node->text)))
		return rg_yaml_prefix_error(node);
	if (is_witness && parsed.type != RG_NOTE_COSIGNATURE)
		return rg_yaml_set_error(node,
					 "%s is a log's key, not a witness's",
					 parsed.name);
	if (!is_witness && parsed.type == RG_NOTE_COSIGNATURE)
		return rg_yaml_set_error(node,
					 "%s is a witness's key, not a log's",
					 parsed.name);
	*key = rg_strdup(node->text);
	return 0;
}

static bool has_witness(const struct rg_trust *trust, const char *key)
{
	for (size_t i = 0; i < trust->log.witness_count; i++)
		if (!strcmp(get_key_material(trust->log.witnesses[i]),
			    get_key_material(key)))
			return true;
	return false;
}

static int read_witness(const struct rg_yaml_node *node, void *user_data)
{
	struct rg_trust *trust = user_data;
	rg_autofree char *key = NULL;
	int err;

	if (trust->log.witness_count == WITNESSES_MAX)
		return rg_yaml_set_error(node, "more than %d witnesses",
					 WITNESSES_MAX);
	err = read_key(node, true, &key);
	if (err)
		return err;
	/* Cosignatures do not cover the name, so one key could count twice. */
	if (has_witness(trust, key))
		return rg_yaml_set_error(node,
					 "two witnesses have the same key");
	trust->log.witnesses = rg_realloc_array(trust->log.witnesses,
						trust->log.witness_count + 1,
						sizeof(char *));
	trust->log.witnesses[trust->log.witness_count++] = rg_strdup(key);
	return 0;
}

static int read_log_url(const struct rg_yaml_node *node, struct rg_trust *trust)
{
	RG_CLEANUP(rg_url_free) struct rg_url url = { 0 };
	int err = rg_yaml_expect(node, RG_YAML_TEXT);

	if (err || !node)
		return err;
	if (rg_url_parse(&url, rg_span_from_str(node->text)))
		return rg_yaml_set_error(node, "expected an http or https URL");
	trust->log_url = rg_strdup(node->text);
	return 0;
}

static int read_log(const struct rg_yaml_node *node, struct rg_trust *trust)
{
	int err;

	err = rg_yaml_check_keys(
		node, RG_YAML_NAMES("key", "witnesses", "quorum", "url"), 1);
	if (!err)
		err = read_key(rg_yaml_get(node, "key"), false,
			       &trust->log.key);
	if (!err)
		err = rg_yaml_for_each(rg_yaml_get(node, "witnesses"),
				       RG_YAML_LIST, read_witness, trust);
	if (!err)
		err = read_log_url(rg_yaml_get(node, "url"), trust);
	trust->log.quorum = (unsigned int)trust->log.witness_count;
	if (!err)
		err = rg_yaml_read_uint(rg_yaml_get(node, "quorum"), 0,
					trust->log.quorum, &trust->log.quorum);
	return err;
}

static int read_certificate(const struct rg_yaml_node *node, X509 **certificate)
{
	rg_autobuf struct rg_buf pem = { 0 };
	int err = rg_yaml_read_certificates(node, 1, &pem);
	BIO *in;

	if (err)
		return err;
	in = BIO_new_mem_buf(pem.data, (int)pem.len);
	*certificate = rg_certificate_read(in);
	BIO_free(in);
	if (*certificate && rg_certificate_has_supported_key(*certificate))
		return 0;
	X509_free(*certificate);
	ERR_clear_error();
	return rg_yaml_set_error(
		node, "the certificate's key is not " RG_CERTIFICATE_KEY_TYPES);
}

static const struct rg_vendor *find_vendor(const struct rg_trust *trust,
					   const X509 *root)
{
	for (size_t i = 0; i < trust->vendor_count; i++)
		if (!X509_cmp(trust->vendors[i].root, root))
			return &trust->vendors[i];
	return NULL;
}

static int read_vendor(const struct rg_yaml_node *node, void *user_data)
{
	struct rg_trust *trust = user_data;
	unsigned int kind = RG_ROOT_SOFTWARE;
	X509 *root = NULL;
	int err;

	if (trust->vendor_count == CERTIFICATES_MAX)
		return rg_yaml_set_error(node, "more than %d vendors",
					 CERTIFICATES_MAX);
	err = rg_yaml_check_keys(node, RG_YAML_NAMES("kind", "root"), 2);
	if (!err)
		err = rg_yaml_read_choice(rg_yaml_get(node, "kind"), kind_names,
					  &kind);
	if (!err)
		err = read_certificate(rg_yaml_get(node, "root"), &root);
	if (err)
		return err;
	if (find_vendor(trust, root)) {
		X509_free(root);
		return rg_yaml_set_error(node,
					 "the vendor's root is listed twice");
	}
	trust->vendors = rg_realloc_array(trust->vendors,
					  trust->vendor_count + 1,
					  sizeof(*trust->vendors));
	trust->vendors[trust->vendor_count++] =
		(struct rg_vendor){ .kind = kind, .root = root };
	return 0;
}

static int read_authority(const struct rg_yaml_node *node, void *user_data)
{
	struct rg_trust *trust = user_data;
	X509 *authority = NULL;
	int err;

	if (trust->authority_count == CERTIFICATES_MAX)
		return rg_yaml_set_error(node, "more than %d authorities",
					 CERTIFICATES_MAX);
	err = read_certificate(node, &authority);
	if (err)
		return err;
	trust->authorities = rg_realloc_array(
		trust->authorities, trust->authority_count + 1, sizeof(X509 *));
	trust->authorities[trust->authority_count++] = authority;
	return 0;
}

int rg_trust_read(const struct rg_yaml_node *node, struct rg_trust **out)
{
	static const char *const keys[] = {
		"version",  "log",    "vendors", "authorities",
		"firmware", "accept", NULL,
	};
	struct rg_trust *trust = rg_zalloc(sizeof(*trust));
	int err;

	err = rg_yaml_check_version(node);
	if (!err)
		err = rg_yaml_check_keys(node, keys, 2);
	if (!err)
		err = read_log(rg_yaml_get(node, "log"), trust);
	if (!err)
		err = rg_yaml_for_each(rg_yaml_get(node, "vendors"),
				       RG_YAML_LIST, read_vendor, trust);
	if (!err)
		err = rg_yaml_for_each(rg_yaml_get(node, "authorities"),
				       RG_YAML_LIST, read_authority, trust);
	if (!err)
		err = read_firmware(rg_yaml_get(node, "firmware"), trust);
	if (!err)
		err = rg_yaml_for_each(rg_yaml_get(node, "accept"),
				       RG_YAML_LIST, read_acceptance, trust);
	if (err)
		rg_trust_free(trust);
	else
		*out = trust;
	return err;
}

int rg_trust_parse(struct rg_span text, struct rg_trust **trust)
{
	rg_auto_yaml struct rg_yaml_node *root = NULL;
	int err = rg_yaml_parse(text, &root);

	return err ? err : rg_trust_read(root, trust);
}

int rg_trust_load(const char *path, struct rg_trust **trust)
{
	rg_autobuf struct rg_buf text = { 0 };
	int err = rg_file_read(path, RG_YAML_SIZE_MAX, &text);

	if (err)
		return err;
	err = rg_trust_parse(rg_buf_to_span(&text), trust);
	return err ? rg_prefix_error(err, "%s", path) : 0;
}

void rg_trust_free(struct rg_trust *trust)
{
	if (!trust)
		return;
	for (size_t i = 0; i < trust->log.witness_count; i++)
		free(trust->log.witnesses[i]);
	for (size_t i = 0; i < trust->vendor_count; i++)
		X509_free(trust->vendors[i].root);
	for (size_t i = 0; i < trust->authority_count; i++)
		X509_free(trust->authorities[i]);
	free(trust->log.key);
	free(trust->log_url);
	free(trust->log.witnesses);
	free(trust->vendors);
	free(trust->authorities);
	free(trust->firmware);
	free(trust);
}

static json_t *certificate_to_json(const X509 *certificate)
{
	rg_autobuf struct rg_buf pem = { 0 };

	rg_buf_append_certificate(&pem, certificate);
	return json_string(rg_buf_to_str(&pem));
}

static json_t *log_to_json(const struct rg_trust *trust)
{
	json_t *json = json_pack("{ss}", "key", trust->log.key);
	json_t *witnesses = json_array();

	for (size_t i = 0; i < trust->log.witness_count; i++)
		json_array_append_new(witnesses,
				      json_string(trust->log.witnesses[i]));
	rg_canonical_put(json, "witnesses", rg_canonical_sort_set(witnesses));
	if (trust->log.quorum != trust->log.witness_count)
		rg_canonical_put(json, "quorum",
				 json_integer(trust->log.quorum));
	return json;
}

json_t *rg_trust_to_json(const struct rg_trust *trust)
{
	json_t *json =
		json_pack("{siso}", "version", 1, "log", log_to_json(trust));
	json_t *vendors = json_array(), *authorities = json_array();
	json_t *firmware = json_array(), *accept = json_array();

	for (size_t i = 0; i < trust->vendor_count; i++)
		json_array_append_new(
			vendors,
			json_pack("{ssso}", "kind",
				  kind_names[trust->vendors[i].kind], "root",
				  certificate_to_json(trust->vendors[i].root)));
	for (size_t i = 0; i < trust->authority_count; i++)
		json_array_append_new(
			authorities,
			certificate_to_json(trust->authorities[i]));
	for (size_t i = 0; i < trust->firmware_count; i++)
		json_array_append_new(firmware,
				      json_sprintf("firmware:%s",
						   RG_HEX(trust->firmware[i])));
	for (enum rg_acceptance value = 0; value < RG_ACCEPTANCES; value++)
		if (trust->accepted[value])
			json_array_append_new(
				accept, json_string(acceptance_names[value]));
	rg_canonical_put(json, "vendors", rg_canonical_sort_set(vendors));
	rg_canonical_put(json, "authorities",
			 rg_canonical_sort_set(authorities));
	rg_canonical_put(json, "firmware", rg_canonical_sort_set(firmware));
	rg_canonical_put(json, "accept", accept);
	return json;
}

static bool accepts_vendor(const struct rg_trust *trust, const X509 *root)
{
	const struct rg_vendor *vendor = find_vendor(trust, root);

	return vendor && (vendor->kind != RG_ROOT_SOFTWARE ||
			  trust->accepted[RG_ACCEPT_SOFTWARE_TPM]);
}

static bool has_authority(const struct rg_trust *trust, const X509 *authority)
{
	for (size_t i = 0; i < trust->authority_count; i++)
		if (!X509_cmp(trust->authorities[i], authority))
			return true;
	return false;
}

static int check_log_subset(const struct rg_trust *node_trust,
			    const struct rg_trust *local_trust)
{
	size_t unknown_count = 0;

	if (strcmp(node_trust->log.key, local_trust->log.key))
		return rg_set_error(-EPERM,
				    "log.key: the node trusts another log");
	/*
	 * In the worst case, every witness that @local_trust does not list
	 * counts towards the node's quorum.
	 */
	for (size_t i = 0; i < node_trust->log.witness_count; i++)
		unknown_count +=
			!has_witness(local_trust, node_trust->log.witnesses[i]);
	if (local_trust->log.quorum &&
	    node_trust->log.quorum < unknown_count + local_trust->log.quorum)
		return rg_set_error(
			-EPERM,
			"log.quorum: the node's quorum can be met by fewer than %u of our witnesses",
			local_trust->log.quorum);
	return 0;
}

int rg_trust_check_firmware_subset(const struct rg_trust *node_trust,
				   const struct rg_trust *local_trust)
{
	if (local_trust->firmware_count && !node_trust->firmware_count)
		return rg_set_error(
			-EPERM,
			"firmware: the node's trust file pins no release, and ours pins %zu",
			local_trust->firmware_count);
	for (size_t i = 0; i < node_trust->firmware_count; i++)
		if (!rg_trust_allows_firmware(local_trust,
					      node_trust->firmware[i]))
			return rg_set_error(
				-EPERM,
				"firmware: the node's trust file pins %s, and ours does not",
				RG_HEX(node_trust->firmware[i]));
	return 0;
}

int rg_trust_check_subset(const struct rg_trust *node_trust,
			  const struct rg_trust *local_trust)
{
	for (enum rg_acceptance value = 0; value < RG_ACCEPTANCES; value++)
		if (node_trust->accepted[value] &&
		    !local_trust->accepted[value])
			return rg_set_error(
				-EPERM,
				"accept: the node's trust file lists '%s', and ours does not",
				acceptance_names[value]);
	for (size_t i = 0; i < node_trust->vendor_count; i++)
		if (accepts_vendor(node_trust, node_trust->vendors[i].root) &&
		    !accepts_vendor(local_trust, node_trust->vendors[i].root))
			return rg_set_error(
				-EPERM,
				"vendors: the node's trust file accepts a root that ours does not");
	for (size_t i = 0; i < node_trust->authority_count; i++)
		if (!has_authority(local_trust, node_trust->authorities[i]))
			return rg_set_error(
				-EPERM,
				"authorities: the node's trust file lists an authority that ours does not");
	return check_log_subset(node_trust, local_trust);
}

// SPDX-License-Identifier: Apache-2.0
/* The table of the policy's tools, with their TLS contexts and secrets. */
#include <string.h>

#include <openssl/err.h>
#include <openssl/pem.h>
#include <openssl/ssl.h>

#include "lib/fs/file.h"
#include "lib/net/tls.h"

#include "callout.h"

#define CA_FILE_MAX (16 * 1024 * 1024)

/* In the policy's order. */
static struct tool *tools;
/* In observe mode, the tool of every call that matches none in the policy. */
static struct tool unlisted_tool = {
	.rule = &(const struct rg_tool){ .name = "(unlisted)",
					 .url.tls = true,
					 .wildcard = true },
};

static STACK_OF(X509_INFO) * read_pem(struct rg_span pem)
{
	BIO *pem_bio = BIO_new_mem_buf(pem.len ? pem.data : (const void *)"",
				       (int)pem.len);
	/* The empty password keeps OpenSSL from asking for one. */
	STACK_OF(X509_INFO) *items =
		PEM_X509_INFO_read_bio(pem_bio, NULL, NULL, "");

	BIO_free(pem_bio);
	ERR_clear_error();
	return items;
}

/* @ca is PEM text or a path. */
static int load_ca(SSL_CTX *tls, const char *ca)
{
	rg_autobuf struct rg_buf pem = { 0 };
	STACK_OF(X509_INFO) * items;
	int count = 0;

	if (ca[0] != '/')
		rg_buf_append_str(&pem, ca);
	else if (rg_file_read(ca, CA_FILE_MAX, &pem))
		return rg_prefix_error(-ENOENT, "cannot read the 'ca' file");
	items = read_pem(rg_buf_to_span(&pem));
	for (int i = 0; i < sk_X509_INFO_num(items); i++) {
		X509 *root = sk_X509_INFO_value(items, i)->x509;

		count += root &&
			 X509_STORE_add_cert(SSL_CTX_get_cert_store(tls), root);
	}
	sk_X509_INFO_pop_free(items, X509_INFO_free);
	return count ? 0 :
		       rg_set_error(-EINVAL,
				    "%s is not a list of PEM certificates",
				    ca[0] == '/' ? ca : "the value of 'ca'");
}

static int load_system_cas(SSL_CTX *tls)
{
	if (rg_tls_trust_system(tls))
		return rg_prefix_error(
			-ENOENT,
			"install ca-certificates, or give the tool a 'ca'");
	return 0;
}

/* The first certificate is the client's own, and any others are its chain. */
static bool use_certificates(SSL_CTX *tls, const STACK_OF(X509_INFO) * items)
{
	bool succeeded = true;

	for (int i = 0; succeeded && i < sk_X509_INFO_num(items); i++) {
		X509 *certificate = sk_X509_INFO_value(items, i)->x509;

		if (certificate)
			succeeded =
				SSL_CTX_get0_certificate(tls) ?
					SSL_CTX_add1_chain_cert(tls,
								certificate) :
					SSL_CTX_use_certificate(tls,
								certificate);
	}
	return succeeded;
}

static int load_client_certificate(SSL_CTX *tls, const char *secret)
{
	rg_autobuf struct rg_buf pem = { 0 };
	STACK_OF(X509_INFO) * items;
	int err = secret_read(secret, &pem);
	EVP_PKEY *key;
	BIO *pem_bio;

	if (err)
		return err;
	items = read_pem(rg_buf_to_span(&pem));
	pem_bio = BIO_new_mem_buf(rg_buf_to_str(&pem), -1);
	key = PEM_read_bio_PrivateKey(pem_bio, NULL, NULL, "");
	if (!key || !use_certificates(tls, items) ||
	    !SSL_CTX_use_PrivateKey(tls, key) ||
	    !SSL_CTX_check_private_key(tls))
		err = rg_set_error(
			-EINVAL,
			"secret '%s' must hold, in PEM, a certificate and its key with no password",
			secret);
	EVP_PKEY_free(key);
	BIO_free(pem_bio);
	sk_X509_INFO_pop_free(items, X509_INFO_free);
	return err;
}

static bool nullable_strings_equal(const char *a, const char *b)
{
	return a && b ? !strcmp(a, b) : a == b;
}

/*
 * An SSL_CTX is expensive to create and depends only on a tool's CA and client
 * certificate, so tools that agree on both share one.
 */
static SSL_CTX *find_shared_tls_context(const struct rg_tool *rule)
{
	for (size_t i = 0; i < current_process.policy->tool_count; i++)
		if (tools[i].tls &&
		    nullable_strings_equal(tools[i].rule->ca, rule->ca) &&
		    nullable_strings_equal(tools[i].rule->certificate,
					   rule->certificate))
			return tools[i].tls;
	return NULL;
}

static int load_tls(struct tool *tool)
{
	const struct rg_tool *rule = tool->rule;
	int err;

	if (!rule->url.tls)
		return 0;
	tool->tls = find_shared_tls_context(rule);
	if (tool->tls)
		return 0;
	tool->tls = rg_tls_client_new();
	upstream_init_tls(tool->tls);
	err = rule->ca ? load_ca(tool->tls, rule->ca) :
			 load_system_cas(tool->tls);
	if (!err && rule->certificate)
		err = load_client_certificate(tool->tls, rule->certificate);
	return err;
}

static bool is_observing(void)
{
	return current_process.state == RELGATE_STATE_OBSERVE;
}

static void announce_stored_secret(struct rg_ipc *front, const char *name)
{
	rg_autobuf struct rg_buf fields = { 0 };

	rg_cbor_put_str(&fields, name);
	rg_ipc_send(front, RG_MSG_SECRET_STORED, rg_buf_to_span(&fields), NULL,
		    0);
}

int tools_init(struct rg_ipc *front)
{
	const struct rg_policy *policy = current_process.policy;

	tools = rg_zalloc(policy->tool_count * sizeof(*tools));
	for (size_t i = 0; i < policy->tool_count; i++) {
		struct tool *tool = &tools[i];
		int err;

		tool->rule = &policy->tools[i];
		err = load_tls(tool) ?: credential_load(tool);
		if (err)
			return rg_prefix_error(err, "tool '%s'",
					       tool->rule->name);
		if (tool->secret)
			announce_stored_secret(front,
					       tool->rule->credential.secret);
	}
	return is_observing() ? observe_init() ?: load_tls(&unlisted_tool) : 0;
}

int tools_handle_secret(struct rg_ipc_message *message)
{
	const struct rg_span name = rg_cbor_get_text(&message->fields);
	const struct rg_span secret = rg_cbor_get_bytes(&message->fields);
	uint8_t commitment[RG_DIGEST_SIZE];

	rg_cbor_get_fixed(&message->fields, commitment, sizeof(commitment));
	if (message->type != RG_MSG_SECRET || rg_cbor_get_end(&message->fields))
		return -EPROTO;
	for (size_t i = 0; i < current_process.policy->tool_count; i++) {
		const char *secret_name = tools[i].rule->credential.secret;

		if (secret_name && rg_span_equal_str(name, secret_name))
			credential_set(&tools[i], secret, commitment);
	}
	return 0;
}

struct tool *tools_match(const struct egress_request *request,
			 const char *method, const struct rg_url *url)
{
	const struct rg_tool *rule = rg_policy_match_tool(
		current_process.policy, request->app, method, url);

	if (rule)
		return &tools[rule - current_process.policy->tools];
	return is_observing() ? &unlisted_tool : NULL;
}

bool tool_is_allowed(const struct tool *tool, const struct in6_addr *address)
{
	return tool != &unlisted_tool &&
	       (!address || rg_tool_allows_address(tool->rule, address));
}

/*
 * True for unspecified and loopback addresses, which reach the node itself, and
 * for link-local ones, where a cloud's metadata service exposes the node's
 * credentials.
 */
static bool is_local_address(const struct in6_addr *address)
{
	const uint8_t *v4 = address->s6_addr + 12;

	if (!IN6_IS_ADDR_V4MAPPED(address))
		return IN6_IS_ADDR_UNSPECIFIED(address) ||
		       IN6_IS_ADDR_LOOPBACK(address) ||
		       IN6_IS_ADDR_LINKLOCAL(address);
	return v4[0] == 0 || v4[0] == 127 || (v4[0] == 169 && v4[1] == 254);
}

bool tool_may_dial(const struct tool *tool, const struct in6_addr *address)
{
	return rg_tool_allows_address(tool->rule, address) ||
	       (is_observing() && !is_local_address(address));
}

bool tool_has_fixed_host(const struct tool *tool)
{
	return !tool->rule->wildcard;
}

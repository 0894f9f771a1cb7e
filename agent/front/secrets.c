// SPDX-License-Identifier: Apache-2.0
/* Tracks which of the tools' secrets the node has, and their commitments. */
#include <stdlib.h>
#include <string.h>

#include "lib/attest/claims.h"

#include "common/process.h"
#include "keys_client.h"
#include "secrets.h"

static struct rg_ipc *callout_ipc;
static struct secret_state *secrets; /* sorted by name */
static size_t secret_count;

struct secret_state *secrets_find(struct rg_span name)
{
	for (size_t i = 0; i < secret_count; i++)
		if (rg_span_equal_str(name, secrets[i].name))
			return &secrets[i];
	return NULL;
}

static int handle_stored_secret(struct rg_ipc_message *message)
{
	struct secret_state *secret =
		secrets_find(rg_cbor_get_text(&message->fields));

	if (message->type != RG_MSG_SECRET_STORED || !secret)
		return -EPROTO;
	secret->is_stored = true;
	return rg_cbor_get_end(&message->fields);
}

static bool is_used_by_app(const struct rg_tool *tool)
{
	for (size_t i = 0; i < current_process.policy->app_count; i++)
		if (rg_strings_contain(&current_process.policy->apps[i].tools,
				       tool->name))
			return true;
	return false;
}

static int compare_names(const void *left, const void *right)
{
	const struct secret_state *a = left, *b = right;

	return strcmp(a->name, b->name);
}

void secrets_init(void)
{
	callout_ipc = process_open_ipc(PROCESS_CALLOUT, handle_stored_secret);
	secrets = rg_zalloc((current_process.policy->tool_count + 1) *
			    sizeof(*secrets));
	for (size_t i = 0; i < current_process.policy->tool_count; i++) {
		const struct rg_tool *tool = &current_process.policy->tools[i];
		const char *name = tool->credential.secret;
		struct secret_state *secret;

		if (!name)
			continue;
		secret = secrets_find(rg_span_from_str(name)) ?:
				 &secrets[secret_count++];
		secret->name = name;
		secret->is_required |= is_used_by_app(tool);
	}
	qsort(secrets, secret_count, sizeof(*secrets), compare_names);
}

static void send_commitments(void)
{
	rg_autobuf struct rg_buf list = { 0 };

	for (size_t i = 0; i < secret_count; i++)
		if (secrets[i].push_time)
			rg_cbor_put_secret_commitment(
				&list, rg_span_from_str(secrets[i].name),
				secrets[i].commitment);
	keys_client_set_commitments(rg_buf_to_span(&list));
}

/* The commitment's salt is sent to no other process. */
void secrets_install(struct secret_state *secret,
		     const struct rg_admin_command *command)
{
	rg_autobuf struct rg_buf fields = { 0 };

	rg_admin_command_compute_commitment(secret->commitment, command);
	rg_cbor_put_text(&fields, command->name);
	rg_cbor_put_bytes(&fields, rg_buf_to_span(&command->value));
	rg_cbor_put_bytes(&fields, RG_SPAN_OF(secret->commitment));
	rg_ipc_send(callout_ipc, RG_MSG_SECRET, rg_buf_to_span(&fields), NULL,
		    0);
	send_commitments();
}

/*
 * A commitment to any value of the secret counts. If only the newest value did,
 * replacing a secret would make every node of the fleet unavailable at once,
 * until each had its next bundle.
 */
void secrets_update_bundle(struct rg_span commitments)
{
	struct rg_cbor_reader in = RG_CBOR_READER(commitments);
	uint8_t commitment[RG_DIGEST_SIZE];

	while (in.rest.len && !in.error) {
		struct secret_state *secret = secrets_find(
			rg_cbor_get_secret_commitment(&in, commitment));

		if (secret)
			secret->is_in_bundle = true;
	}
}

int secrets_check_ready(void)
{
	for (size_t i = 0; i < secret_count; i++) {
		const struct secret_state *secret = &secrets[i];

		if (!secret->is_required || secret->is_stored ||
		    secret->is_in_bundle)
			continue;
		if (secret->push_time)
			return rg_set_error(
				-ENOKEY,
				"the bundle does not commit to secret '%s' yet",
				secret->name);
		return rg_set_error(
			-ENOKEY,
			"the node has no secret '%s': push it with \"relgate node secret\"",
			secret->name);
	}
	return 0;
}

// SPDX-License-Identifier: Apache-2.0
/*
 * Loads secrets and injects them into calls. A credential is added after the
 * call is recorded, so neither the app nor the REL contains it.
 */
#include <ctype.h>
#include <linux/magic.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/vfs.h>

#include "lib/fs/file.h"
#include "lib/node/layout.h"
#include "lib/protocol/admin_command.h"

#include "callout.h"

#define SYSTEMD_CREDENTIALS "/run/credentials/relgate.service"

/* On a node image, every squashfs is a dm-verity volume in the release. */
static bool is_on_volume(const char *path)
{
	struct statfs file_system;

	return !statfs(path, &file_system) &&
	       file_system.f_type == SQUASHFS_MAGIC;
}

/*
 * A secret in a file has no commitment in the REL, so on a sealed node image
 * the release must cover it. A symlink to /sys or to a device would let the
 * operator give each machine a different secret.
 */
static bool is_unmeasured(const char *path, const struct stat *file)
{
	return current_process.state == RELGATE_STATE_SEALED &&
	       is_on_volume("/") &&
	       (!S_ISREG(file->st_mode) || !is_on_volume(path));
}

int secret_read(const char *name, struct rg_buf *out)
{
	static const char *const directories[] = { SYSTEMD_CREDENTIALS,
						   RG_LAYOUT_SECRETS };

	for (size_t i = 0; i < ARRAY_SIZE(directories); i++) {
		rg_autofree char *path =
			rg_asprintf("%s/%s", directories[i], name);
		struct stat file;

		if (stat(path, &file))
			continue;
		if (is_unmeasured(path, &file))
			return rg_set_error(
				-EPERM,
				"%s is not a regular file on a measured volume: put the secret on one, or push it with \"relgate node secret\"",
				path);
		if (file.st_mode & S_IROTH)
			return rg_set_error(
				-EPERM,
				"apps could read the secret in %s: run \"chmod 600\" on it",
				path);
		return rg_file_read(path, RG_SECRET_MAX, out);
	}
	return rg_set_error(
		-ENOENT,
		"secret '%s' is missing: put it in " RG_LAYOUT_SECRETS
		"/%s, or give relgate.service that credential",
		name, name);
}

static void append_percent_encoded(struct rg_buf *out, struct rg_span text)
{
	for (size_t i = 0; i < text.len; i++) {
		const uint8_t byte = text.data[i];

		if (isalnum(byte) || strchr("-._~", byte))
			rg_buf_append(out, RG_SPAN(&byte, 1));
		else
			rg_buf_printf(out, "%%%02X", byte);
	}
}

void credential_set(struct tool *tool, struct rg_span value,
		    const uint8_t *commitment)
{
	struct secret *secret = rg_zalloc(sizeof(*secret));

	secret->refcount = 1;
	secret->is_pushed = commitment;
	if (commitment)
		memcpy(secret->commitment, commitment, RG_DIGEST_SIZE);
	if (tool->rule->credential.location == RG_CREDENTIAL_HEADER)
		rg_buf_append(&secret->value, value);
	else
		append_percent_encoded(&secret->value, value);
	mask_add_credential(&secret->mask, value);
	if (value.len >= MASK_LENGTH_MIN)
		mask_add_text(&secret->mask, rg_buf_to_span(&secret->value));
	secret_put(tool->secret);
	tool->secret = secret;
}

struct secret *secret_get(struct secret *secret)
{
	if (secret)
		secret->refcount++;
	return secret;
}

void secret_put(struct secret *secret)
{
	if (!secret || --secret->refcount)
		return;
	rg_buf_free(&secret->value);
	mask_free(&secret->mask);
	free(secret);
}

int credential_load(struct tool *tool)
{
	const char *name = tool->rule->credential.secret;
	rg_autobuf struct rg_buf text = { 0 };
	const int err = name ? secret_read(name, &text) : 0;

	if (!name ||
	    (err == -ENOENT && current_process.policy->operators.count))
		return 0;
	if (err || rg_secret_clean(&text))
		return err ?: rg_prefix_error(-EINVAL, "secret '%s'", name);
	credential_set(tool, rg_buf_to_span(&text), NULL);
	return 0;
}

/* Compares @parameter's name after percent-decoding, as a server would. */
static bool parameter_has_name(const char *parameter, const char *name)
{
	for (; *name; name++, parameter++) {
		char byte = *parameter;

		if (byte == '%' && isxdigit((uint8_t)parameter[1]) &&
		    isxdigit((uint8_t)parameter[2])) {
			const char digits[] = { parameter[1], parameter[2], 0 };

			byte = (char)strtoul(digits, NULL, 16);
			parameter += 2;
		}
		if (byte != *name)
			return false;
	}
	return !*parameter || *parameter == '=' || *parameter == '&';
}

void credential_remove_from_query(const struct tool *tool, char *target)
{
	const struct rg_credential *credential = &tool->rule->credential;
	char *separator;

	if (credential->location != RG_CREDENTIAL_QUERY)
		return;
	for (separator = strchr(target, '?'); separator && *separator;) {
		char *next = strchrnul(separator + 1, '&');

		if (!parameter_has_name(separator + 1, credential->name))
			separator = next;
		else if (*next)
			memmove(separator + 1, next + 1, strlen(next));
		else
			*separator = '\0';
	}
}

bool credential_is_header(const struct tool *tool, struct rg_span name)
{
	const struct rg_credential *credential = &tool->rule->credential;

	return credential->location == RG_CREDENTIAL_HEADER &&
	       rg_span_equal_str(name, credential->name);
}

/* Returns a copy, for the caller to free, with capacity for one more header. */
static struct rg_header *copy_headers(const struct rg_head *head)
{
	struct rg_header *copy =
		rg_realloc_array(NULL, head->header_count + 1, sizeof(*copy));

	if (head->header_count)
		memcpy(copy, head->headers, head->header_count * sizeof(*copy));
	return copy;
}

int credential_write_request(const struct tool *tool,
			     const struct secret *secret,
			     struct exchange *upstream,
			     const struct rg_head *head)
{
	const struct rg_credential *credential = &tool->rule->credential;
	rg_autofree struct rg_header *headers = NULL;
	rg_autobuf struct rg_buf target = { 0 };
	struct rg_head outgoing_head = *head;
	int err;

	if (credential->location == RG_CREDENTIAL_HEADER) {
		headers = copy_headers(head);
		headers[outgoing_head.header_count++] = (struct rg_header){
			.name = rg_span_from_str(credential->name),
			.value = rg_buf_to_span(&secret->value),
		};
		outgoing_head.headers = headers;
	} else if (credential->location == RG_CREDENTIAL_QUERY) {
		const bool has_query =
			memchr(head->target.data, '?', head->target.len);

		rg_buf_append(&target, head->target);
		rg_buf_printf(&target, "%c%s=", has_query ? '&' : '?',
			      credential->name);
		rg_buf_append(&target, rg_buf_to_span(&secret->value));
		outgoing_head.target = rg_buf_to_span(&target);
	}
	err = credential->secret ? rg_head_check(&outgoing_head) : 0;
	if (err)
		return err;
	return exchange_write(upstream, &(struct rg_message_part){
						.kind = RG_MESSAGE_PART_HEAD,
						.head = &outgoing_head });
}

// SPDX-License-Identifier: Apache-2.0
/*
 * Determines which of the TLS roots in a report's calls the device trusts. The
 * operator controls a node's roots and resolver, so a tool's host name proves
 * nothing unless its certificate chain ends at one of the device's own roots.
 */
#include <sys/stat.h>

#include <openssl/x509.h>

#include "lib/base/text.h"
#include "lib/crypto/certificate.h"
#include "lib/fs/file.h"

#include "private.h"

static void add_root(void *set, const uint8_t digest[RG_DIGEST_SIZE])
{
	char hex[2 * RG_DIGEST_SIZE + 1];

	report_set_field(set,
			 rg_format_hex(hex, RG_SPAN(digest, RG_DIGEST_SIZE)),
			 json_true());
}

static bool is_unchanged(const struct stat *before, const struct stat *now)
{
	return before->st_dev == now->st_dev && before->st_ino == now->st_ino &&
	       before->st_size == now->st_size &&
	       before->st_ctim.tv_sec == now->st_ctim.tv_sec &&
	       before->st_ctim.tv_nsec == now->st_ctim.tv_nsec;
}

/*
 * Returns the set of this machine's roots, borrowed until the next call, or
 * NULL if the file is unreadable, in which case no root is trusted. The set is
 * cached only while the file is unchanged, so that a long-running process
 * stops trusting a root that has been removed.
 */
static const json_t *get_system_roots(void)
{
	static struct stat cached_status;
	static json_t *cached_set;
	const char *path = secure_getenv(X509_get_default_cert_file_env()) ?:
				   X509_get_default_cert_file();
	rg_autobuf struct rg_buf pem = {};
	struct stat status;

	if (stat(path, &status))
		return NULL;
	if (cached_set && is_unchanged(&cached_status, &status))
		return cached_set;
	if (rg_file_read(path, RG_ROOTS_FILE_MAX, &pem))
		return NULL;
	json_decref(cached_set);
	cached_set = json_object();
	cached_status = status;
	rg_certificate_digest_each(rg_buf_to_span(&pem), add_root, cached_set);
	return cached_set;
}

static json_t *filter_roots(const json_t *digests, const json_t *set)
{
	json_t *found = json_array(), *digest;
	size_t i;

	json_array_foreach(digests, i, digest)
		if (json_object_get(set, json_string_value(digest)))
			json_array_append(found, digest);
	return found;
}

json_t *report_filter_system_roots(const json_t *digests)
{
	return filter_roots(
		digests, json_array_size(digests) ? get_system_roots() : NULL);
}

json_t *report_list_trusted_roots(const struct rg_report *report)
{
	json_auto_t *seen = json_object(), *digests = json_array();
	json_auto_t *saved = NULL;
	const json_t *call;

	report_foreach(call, report->json, "outboundCalls") {
		json_t *root = json_object_get(json_object_get(call, "peer"),
					       "rootSha256");

		if (!root || json_object_get(seen, json_string_value(root)))
			continue;
		report_set_field(seen, json_string_value(root), json_true());
		json_array_append(digests, root);
	}
	if (!report->saved_roots)
		return report_filter_system_roots(digests);
	saved = report_new_set(report->saved_roots);
	return filter_roots(digests, saved);
}

/* SPDX-License-Identifier: Apache-2.0 */
/*
 * The only URL parser, so that the URL that is checked is also the one that is
 * resolved, sent and recorded.
 */
#ifndef RELGATE_BASE_URL_H
#define RELGATE_BASE_URL_H

#include "base.h"

#define RG_HOST_MAX 253
#define RG_TARGET_MAX 65536

struct rg_url {
	bool tls;
	bool host_is_address;
	uint16_t port;
	/* Lower case, with no brackets and no trailing dot. */
	char host[RG_HOST_MAX + 1];
	/* Path and query, starting with "/". Freed by rg_url_free(). */
	char *target;
};

/**
 * rg_url_parse() - parse an absolute http or https URL
 * @url: output, which the caller frees with rg_url_free()
 * @text: may be untrusted. The host is normalized; the target is copied
 *   unchanged.
 *
 * Return: 0; -EINVAL if @text is malformed; -EPERM if two parsers could
 * interpret it differently; -EMSGSIZE if the target exceeds RG_TARGET_MAX.
 */
int rg_url_parse(struct rg_url *url, struct rg_span text);

/**
 * rg_url_parse_authority() - parse "host[:port]", as in CONNECT or a Host
 *   header
 * @url: output, with the target "/"; the caller frees it with rg_url_free()
 * @tls: selects the scheme and the default port
 * @text: may be untrusted
 *
 * Return: 0, -EINVAL or -EPERM, as for rg_url_parse().
 */
int rg_url_parse_authority(struct rg_url *url, bool tls, struct rg_span text);

/**
 * rg_url_set_target() - validate and replace a URL's path and query
 * @url: unchanged on failure
 * @target: must start with '/'
 *
 * Return: 0, -EINVAL, -EPERM or -EMSGSIZE, as for rg_url_parse().
 */
int rg_url_set_target(struct rg_url *url, struct rg_span target);

/**
 * rg_url_is_same_origin() - compare the origins of two URLs
 * @a: a URL
 * @b: a URL
 *
 * Return: true if scheme, host and port are equal.
 */
bool rg_url_is_same_origin(const struct rg_url *a, const struct rg_url *b);

/**
 * rg_url_format_authority() - format "host[:port]", omitting a default port
 * @out: the text is appended
 * @url: the URL
 */
void rg_url_format_authority(struct rg_buf *out, const struct rg_url *url);

/**
 * rg_url_format_origin() - format the scheme and the authority
 * @out: the text is appended
 * @url: the URL
 */
void rg_url_format_origin(struct rg_buf *out, const struct rg_url *url);

/**
 * rg_url_format() - format a complete URL
 * @out: the text is appended
 * @url: the URL
 */
void rg_url_format(struct rg_buf *out, const struct rg_url *url);

/**
 * rg_url_free() - free a URL's target
 * @url: its target becomes NULL
 */
void rg_url_free(struct rg_url *url);

#endif

// SPDX-License-Identifier: Apache-2.0
/*
 * The URL parser. It forwards a target unchanged, so it must refuse every
 * target that a server could resolve to a path other than the literal one.
 */
#include <ctype.h>
#include <stdlib.h>
#include <string.h>

#include "address.h"
#include "text.h"
#include "url.h"

#define LABEL_MAX 63

static uint16_t get_default_port(bool tls)
{
	return tls ? 443 : 80;
}

static bool is_one_of(uint8_t byte, const char *set)
{
	return byte && strchr(set, byte);
}

/* Returns the offset of the first byte in @delimiters, or @text.len. */
static size_t find_first_of(struct rg_span text, const char *delimiters)
{
	for (; *delimiters && text.len; delimiters++) {
		const uint8_t *match = memchr(text.data, *delimiters, text.len);

		if (match)
			text.len = match - text.data;
	}
	return text.len;
}

static struct rg_span skip_bytes(struct rg_span text, size_t len)
{
	return RG_SPAN(text.data + len, text.len - len);
}

static bool skip_prefix_ignore_case(struct rg_span *text, const char *prefix)
{
	size_t len = strlen(prefix);

	if (text->len < len ||
	    strncasecmp((const char *)text->data, prefix, len))
		return false;
	*text = skip_bytes(*text, len);
	return true;
}

static int check_visible_ascii(struct rg_span text, const char *part,
			       const char *hint)
{
	for (size_t i = 0; i < text.len; i++)
		if (text.data[i] <= ' ' || text.data[i] > '~')
			return rg_set_error(-EPERM,
					    "the %s contains byte 0x%02x: %s",
					    part, text.data[i], hint);
	return 0;
}

/* Resolvers read "127.1" and "0x7f000001" as addresses. */
static bool is_numeric_label(const char *label)
{
	if (!strncmp(label, "0x", 2))
		return !label[2 + strspn(label + 2, "0123456789abcdef")];
	return !label[strspn(label, "0123456789")];
}

static bool is_label_byte(char byte)
{
	return (byte >= 'a' && byte <= 'z') || (byte >= '0' && byte <= '9') ||
	       byte == '-' || byte == '_';
}

static int check_host_name(const char *host)
{
	const char *label = host;

	for (;;) {
		size_t len = 0;

		while (is_label_byte(label[len]))
			len++;
		if (label[len] && label[len] != '.')
			return rg_set_error(-EINVAL,
					    "a host name cannot contain '%c'",
					    label[len]);
		if (!len || len > LABEL_MAX)
			return rg_set_error(
				-EINVAL,
				"each label of a host name needs 1 to %d characters",
				LABEL_MAX);
		if (!label[len])
			break;
		label += len + 1;
	}
	if (is_numeric_label(label))
		return rg_set_error(
			-EPERM,
			"host '%s' ends in a number: write an IPv4 address as four decimals",
			host);
	return 0;
}

static int set_host(struct rg_url *url, struct rg_span text, bool bracketed)
{
	struct in6_addr address;

	if (!bracketed && text.len && text.data[text.len - 1] == '.')
		text.len--;
	if (!text.len)
		return rg_set_error(-EINVAL, "the host is missing");
	if (text.len > RG_HOST_MAX)
		return rg_set_error(-EINVAL,
				    "the host is longer than %d characters",
				    RG_HOST_MAX);
	for (size_t i = 0; i < text.len; i++)
		url->host[i] = (char)tolower(text.data[i]);
	url->host[text.len] = '\0';

	/* Parse as an address only if bracketed or starting with a digit. */
	url->host_is_address = (bracketed || isdigit(text.data[0])) &&
			       !rg_address_parse(url->host, &address);
	if (bracketed &&
	    (!url->host_is_address || IN6_IS_ADDR_V4MAPPED(&address)))
		return rg_set_error(-EPERM,
				    "only an IPv6 address goes in brackets");
	if (!url->host_is_address)
		return check_host_name(url->host);
	rg_address_format(url->host, &address);
	return 0;
}

static int set_port(struct rg_url *url, struct rg_span text)
{
	uint64_t port = get_default_port(url->tls);

	if (text.len && (!skip_prefix_ignore_case(&text, ":") ||
			 rg_parse_uint(text, UINT16_MAX, &port) || !port))
		return rg_set_error(
			-EINVAL, "the port must be a number from 1 to 65535");
	url->port = (uint16_t)port;
	return 0;
}

static int set_authority(struct rg_url *url, struct rg_span text)
{
	bool bracketed;
	size_t len;
	int err;

	err = check_visible_ascii(text, "host",
				  "write a name in its ASCII form");
	if (err)
		return err;
	if (find_first_of(text, "@") < text.len)
		return rg_set_error(
			-EPERM,
			"a URL must not contain a user name or password: send a header");
	bracketed = skip_prefix_ignore_case(&text, "[");
	len = find_first_of(text, bracketed ? "]" : ":");
	if (bracketed && len == text.len)
		return rg_set_error(-EINVAL, "the host's '[' is never closed");
	err = set_host(url, RG_SPAN(text.data, len), bracketed);
	if (!err)
		err = set_port(url, skip_bytes(text, len + bracketed));
	return err;
}

static bool is_percent_escape(const uint8_t *text)
{
	return text[0] == '%' && isxdigit(text[1]) && isxdigit(text[2]);
}

/* Percent-decodes until no escape remains, as a chain of servers might. */
static size_t decode_recursively(uint8_t *out, struct rg_span path)
{
	size_t len = 0;

	for (size_t i = 0; i < path.len; i++) {
		out[len++] = path.data[i];
		while (len >= 3 && is_percent_escape(out + len - 3)) {
			const char digits[] = { (char)out[len - 2],
						(char)out[len - 1], '\0' };

			len -= 2;
			out[len - 1] = (uint8_t)strtoul(digits, NULL, 16);
		}
	}
	return len;
}

/* Some servers split at a backslash, or end a segment at ';' or NUL. */
static bool has_dot_segment(struct rg_span path)
{
	rg_autofree uint8_t *decoded = rg_zalloc(path.len + 1);
	size_t len = decode_recursively(decoded, path);

	decoded[len] = '\0';
	for (size_t i = 0; i < len; i++) {
		const char *segment = (const char *)decoded + i + 1;
		size_t dots;

		if (!is_one_of(decoded[i], "/\\"))
			continue;
		dots = strspn(segment, ".");
		if ((dots == 1 || dots == 2) &&
		    (!segment[dots] || is_one_of(segment[dots], "/\\;?#")))
			return true;
	}
	return false;
}

static int check_path(struct rg_span path)
{
	for (size_t i = 0; i < path.len; i++) {
		if (path.data[i] == '\\')
			return rg_set_error(
				-EPERM,
				"the path contains a backslash: write %%5C");
		if (path.data[i] == '%' &&
		    (path.len - i < 3 || !is_percent_escape(path.data + i)))
			return rg_set_error(
				-EPERM,
				"the path contains a '%%' that starts no escape: write %%25");
	}
	if (find_first_of(path, ".%") < path.len && has_dot_segment(path))
		return rg_set_error(
			-EPERM,
			"the path contains a '.' or '..' segment, plain or encoded: resolve it first");
	return 0;
}

/* An empty path, which only an absolute URL can have, becomes "/". */
static int set_target(struct rg_url *url, struct rg_span target)
{
	struct rg_span path = RG_SPAN(target.data, find_first_of(target, "?"));
	char *copy;
	int err;

	if (target.len > RG_TARGET_MAX)
		return rg_set_error(
			-EMSGSIZE,
			"the path and query are longer than %d bytes",
			RG_TARGET_MAX);
	if (find_first_of(target, "#") < target.len)
		return rg_set_error(
			-EPERM,
			"the URL contains a fragment: leave it out, or write %%23");
	err = check_visible_ascii(target, "path or query", "percent-encode it");
	if (!err)
		err = check_path(path);
	if (err)
		return err;
	copy = path.len ? rg_span_dup(target) :
			  rg_asprintf("/%.*s", RG_SPAN_ARG(target));
	free(url->target);
	url->target = copy;
	return 0;
}

int rg_url_set_target(struct rg_url *url, struct rg_span target)
{
	if (!target.len || target.data[0] != '/')
		return rg_set_error(-EINVAL, "the path must start with '/'");
	return set_target(url, target);
}

int rg_url_parse_authority(struct rg_url *url, bool tls, struct rg_span text)
{
	int err;

	*url = (struct rg_url){ .tls = tls };
	err = set_authority(url, text);
	return err ? err : set_target(url, rg_span_from_str("/"));
}

int rg_url_parse(struct rg_url *url, struct rg_span text)
{
	size_t len;
	int err;

	*url = (struct rg_url){ .tls = skip_prefix_ignore_case(&text,
							       "https://") };
	if (!url->tls && !skip_prefix_ignore_case(&text, "http://"))
		return rg_set_error(
			-EINVAL, "a URL must start with http:// or https://");
	len = find_first_of(text, "/?#");
	err = set_authority(url, RG_SPAN(text.data, len));
	if (!err)
		err = set_target(url, skip_bytes(text, len));
	return err;
}

bool rg_url_is_same_origin(const struct rg_url *a, const struct rg_url *b)
{
	return a->tls == b->tls && a->port == b->port &&
	       !strcmp(a->host, b->host);
}

void rg_url_format_authority(struct rg_buf *out, const struct rg_url *url)
{
	if (strchr(url->host, ':'))
		rg_buf_printf(out, "[%s]", url->host);
	else
		rg_buf_append_str(out, url->host);
	if (url->port != get_default_port(url->tls))
		rg_buf_printf(out, ":%u", url->port);
}

void rg_url_format_origin(struct rg_buf *out, const struct rg_url *url)
{
	rg_buf_append_str(out, url->tls ? "https://" : "http://");
	rg_url_format_authority(out, url);
}

void rg_url_format(struct rg_buf *out, const struct rg_url *url)
{
	rg_url_format_origin(out, url);
	rg_buf_append_str(out, url->target);
}

void rg_url_free(struct rg_url *url)
{
	free(url->target);
	url->target = NULL;
}

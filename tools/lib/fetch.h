/* SPDX-License-Identifier: Apache-2.0 */
/* Blocking HTTP requests with size and time limits, on libcurl. */
#ifndef RELGATE_TOOLS_FETCH_H
#define RELGATE_TOOLS_FETCH_H

#include <curl/curl.h>

#include "lib/base/base.h"

struct rg_fetch_options {
	size_t max; /* limit on the response body, in bytes */
	unsigned int timeout_ms; /* for the whole transfer; 0 is no limit */
	bool direct; /* ignore the proxy environment variables */
	const char *ca_file; /* NULL: the system's roots */
	const struct curl_slist *headers;
};

/**
 * rg_fetch_get() - send a GET request and wait for the response
 * @url: an http or https URL
 * @options: limits and connection settings
 * @out: the body is appended; unchanged on failure
 *
 * Does not follow redirects. libcurl starts a thread to resolve a host name.
 *
 * Return: 0 for status 200; -ENOENT for 404; -EIO for any other status; -EFBIG
 * if the body exceeds @options->max; -ECANCELED; or an error of
 * rg_curl_set_error().
 */
int rg_fetch_get(const char *url, const struct rg_fetch_options *options,
		 struct rg_buf *out);

/**
 * rg_fetch_post() - send a POST request on a new connection, and wait
 * @url: an http or https URL
 * @options: limits and connection settings
 * @body: the request body
 * @out: the response body is appended, whatever the status
 *
 * Return: the HTTP status, -EFBIG, -ECANCELED, or an error of
 * rg_curl_set_error().
 */
int rg_fetch_post(const char *url, const struct rg_fetch_options *options,
		  struct rg_span body, struct rg_buf *out);

/**
 * rg_fetch_set_cancel_check() - set the process-wide cancellation check
 * @check: polled during rg_fetch_get() and rg_fetch_post(). To make them return
 *   -ECANCELED, it sets the error message and returns nonzero.
 */
void rg_fetch_set_cancel_check(int (*check)(void));

/**
 * rg_url_join() - join a URL prefix and a path with exactly one slash
 * @prefix: the base URL
 * @path: the path below it
 *
 * Return: the URL, which the caller frees.
 */
char *rg_url_join(const char *prefix, const char *path);

/**
 * rg_curl_new() - get a libcurl handle for a custom transfer
 * @url: the URL; the handle allows only http and https
 * @options: applied to the handle, except for @options->max
 * @error: CURL_ERROR_SIZE bytes, which must outlive the handle
 *
 * Return: the handle, which the caller releases with rg_curl_free().
 */
CURL *rg_curl_new(const char *url, const struct rg_fetch_options *options,
		  char *error);

/**
 * rg_curl_free() - release a handle for reuse by this thread
 * @curl: from rg_curl_new()
 *
 * The handle's connections stay open for the next rg_curl_new(), so the process
 * must not fork afterwards.
 */
void rg_curl_free(CURL *curl);

/**
 * rg_curl_add_header() - append a line to a libcurl header list
 * @headers: the list, which the caller frees with curl_slist_free_all()
 * @line: "Name: value"; copied
 */
void rg_curl_add_header(struct curl_slist **headers, const char *line);

/**
 * rg_curl_set_error() - set the error message for a failed transfer
 * @code: libcurl's result
 * @url: the transfer's URL
 * @error: the buffer that was passed to rg_curl_new()
 *
 * Return: -ETIMEDOUT, -EINVAL for a malformed or unsupported URL, or -EIO.
 */
int rg_curl_set_error(CURLcode code, const char *url, const char *error);

#endif

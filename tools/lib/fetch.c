// SPDX-License-Identifier: Apache-2.0
/* Blocking HTTP requests for the command-line tools, on libcurl. */
#include <fcntl.h>
#include <string.h>

#include "fetch.h"

#define CONNECT_TIMEOUT_S 30L
#define ERROR_TEXT_MAX 200

/*
 * Reused with its connections, because each new TLS connection parses all of
 * the system's roots, which takes 20 ms.
 */
static _Thread_local CURL *cached_handle;

static int (*check_cancelled)(void);

void rg_fetch_set_cancel_check(int (*check)(void))
{
	check_cancelled = check;
}

static int set_close_on_exec(void *user_data, curl_socket_t fd,
			     curlsocktype purpose)
{
	return fcntl(fd, F_SETFD, FD_CLOEXEC) ? CURL_SOCKOPT_ERROR :
						CURL_SOCKOPT_OK;
}

CURL *rg_curl_new(const char *url, const struct rg_fetch_options *options,
		  char *error)
{
	CURL *curl = cached_handle ?: curl_easy_init();

	cached_handle = NULL;
	error[0] = '\0';
	if (!curl ||
	    curl_easy_setopt(curl, CURLOPT_PROTOCOLS_STR, "http,https"))
		rg_die("cannot create a libcurl handle");
	curl_easy_setopt(curl, CURLOPT_URL, url);
	curl_easy_setopt(curl, CURLOPT_ERRORBUFFER, error);
	/* Over HTTP/2, nginx never answers "Expect: 100-continue". */
	curl_easy_setopt(curl, CURLOPT_HTTP_VERSION,
			 (long)CURL_HTTP_VERSION_1_1);
	curl_easy_setopt(curl, CURLOPT_NOSIGNAL, 1L);
	curl_easy_setopt(curl, CURLOPT_SOCKOPTFUNCTION, set_close_on_exec);
	curl_easy_setopt(curl, CURLOPT_CONNECTTIMEOUT, CONNECT_TIMEOUT_S);
	curl_easy_setopt(curl, CURLOPT_TIMEOUT_MS, (long)options->timeout_ms);
	curl_easy_setopt(curl, CURLOPT_HTTPHEADER, options->headers);
	if (options->ca_file) {
		curl_easy_setopt(curl, CURLOPT_CAINFO, options->ca_file);
		curl_easy_setopt(curl, CURLOPT_CAPATH, NULL);
	}
	if (options->direct)
		curl_easy_setopt(curl, CURLOPT_PROXY, "");
	return curl;
}

void rg_curl_free(CURL *curl)
{
	curl_easy_reset(curl);
	curl_easy_cleanup(cached_handle);
	cached_handle = curl;
}

void rg_curl_add_header(struct curl_slist **headers, const char *line)
{
	*headers = curl_slist_append(*headers, line);
	if (!*headers)
		rg_die("out of memory");
}

int rg_curl_set_error(CURLcode code, const char *url, const char *error)
{
	int error_number = EIO;

	if (code == CURLE_OPERATION_TIMEDOUT)
		error_number = ETIMEDOUT;
	else if (code == CURLE_URL_MALFORMAT ||
		 code == CURLE_UNSUPPORTED_PROTOCOL)
		error_number = EINVAL;
	return rg_set_error(-error_number, "%s: %s", url,
			    *error ? error : curl_easy_strerror(code));
}

char *rg_url_join(const char *prefix, const char *path)
{
	size_t len = strlen(prefix);

	while (len && prefix[len - 1] == '/')
		len--;
	return rg_asprintf("%.*s/%s", (int)len, prefix,
			   path + strspn(path, "/"));
}

struct download {
	struct rg_buf *out;
	size_t capacity; /* bytes that may still be appended */
	bool too_large;
};

static size_t on_curl_write(char *data, size_t size, size_t count,
			    void *user_data)
{
	struct download *download = user_data;

	if (count > download->capacity) {
		download->too_large = true;
		return 0;
	}
	download->capacity -= count;
	rg_buf_append(download->out, RG_SPAN(data, count));
	return count;
}

static int on_curl_progress(void *user_data, curl_off_t to_receive,
			    curl_off_t received, curl_off_t to_send,
			    curl_off_t sent)
{
	return check_cancelled() != 0;
}

/* Sends a GET, or a POST if @body is set. Sets @status even on failure. */
static int perform_transfer(const char *url,
			    const struct rg_fetch_options *options,
			    const struct rg_span *body, struct rg_buf *out,
			    long *status)
{
	struct download download = { .out = out, .capacity = options->max };
	char error[CURL_ERROR_SIZE];
	CURL *curl = rg_curl_new(url, options, error);
	CURLcode code;

	curl_easy_setopt(curl, CURLOPT_WRITEFUNCTION, on_curl_write);
	curl_easy_setopt(curl, CURLOPT_WRITEDATA, &download);
	curl_easy_setopt(curl, CURLOPT_XFERINFOFUNCTION, on_curl_progress);
	curl_easy_setopt(curl, CURLOPT_NOPROGRESS, (long)!check_cancelled);
	/* A log server may compress its entries even without this header. */
	curl_easy_setopt(curl, CURLOPT_ACCEPT_ENCODING, "gzip");
	if (body) {
		/*
		 * libcurl would resend the POST if a reused connection failed.
		 */
		curl_easy_setopt(curl, CURLOPT_FRESH_CONNECT, 1L);
		curl_easy_setopt(curl, CURLOPT_FORBID_REUSE, 1L);
		curl_easy_setopt(curl, CURLOPT_POSTFIELDSIZE, (long)body->len);
		curl_easy_setopt(curl, CURLOPT_POSTFIELDS, body->data);
	}
	code = curl_easy_perform(curl);
	curl_easy_getinfo(curl, CURLINFO_RESPONSE_CODE, status);
	rg_curl_free(curl);
	if (code == CURLE_ABORTED_BY_CALLBACK)
		return rg_prefix_error(-ECANCELED, "%s", url);
	if (download.too_large)
		return rg_set_error(
			-EFBIG,
			"%s: the response exceeds the limit of %zu bytes", url,
			options->max);
	return code ? rg_curl_set_error(code, url, error) : 0;
}

/*
 * A gateway explains an error status in one line of text. Any other body, such
 * as an HTML page, is left out of the message.
 */
static int set_status_error(const char *url, long status, struct rg_span body)
{
	const int code = status == 404 ? -ENOENT : -EIO;
	size_t len = 0;

	while (len < body.len && body.data[len] >= ' ' && body.data[len] <= '~')
		len++;
	if (!len || len > ERROR_TEXT_MAX || len + 1 != body.len ||
	    body.data[0] == '<')
		return rg_set_error(code, "%s: HTTP status %ld", url, status);
	return rg_set_error(code, "%s: HTTP status %ld: %.*s", url, status,
			    RG_SPAN_ARG(RG_SPAN(body.data, len)));
}

int rg_fetch_get(const char *url, const struct rg_fetch_options *options,
		 struct rg_buf *out)
{
	size_t start = out->len;
	long status = 0;
	int err = perform_transfer(url, options, NULL, out, &status);

	if (status && status != 200)
		err = set_status_error(url, status,
				       out->len > start ?
					       RG_SPAN(out->data + start,
						       out->len - start) :
					       RG_SPAN("", 0));
	if (err)
		out->len = start;
	return err;
}

int rg_fetch_post(const char *url, const struct rg_fetch_options *options,
		  struct rg_span body, struct rg_buf *out)
{
	long status = 0;

	return perform_transfer(url, options, &body, out, &status) ?:
								     (int)status;
}

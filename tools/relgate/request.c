// SPDX-License-Identifier: Apache-2.0
/* "relgate request": one request with curl's options, and its report. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "lib/base/text.h"
#include "lib/fs/file.h"
#include "lib/render/render.h"

#include "commands.h"
#include "request.h"
#include "stop.h"
#include "transfer.h"

struct request {
	struct device device;
	const char *method;
	bool use_get;
	bool head_only;
	struct headers headers;
	struct body body;
	struct rg_url url;
	struct rg_buf target;
	struct output output;
	bool fail_on_http_error;
	bool silent;
	const char *report_path;
};

enum {
	OPTION_REPORT = OPTION_COMMAND_FIRST,
	OPTION_FAIL_WITH_BODY,
	OPTION_DATA, /* plus an enum data_style */
};

static const struct option options[] = {
	DEVICE_OPTIONS,
	{ "report", required_argument, NULL, OPTION_REPORT },
	{ "request", required_argument, NULL, 'X' },
	{ "header", required_argument, NULL, 'H' },
	{ "user-agent", required_argument, NULL, 'A' },
	{ "user", required_argument, NULL, 'u' },
	{ "data", required_argument, NULL, 'd' },
	{ "data-raw", required_argument, NULL, OPTION_DATA + DATA_RAW },
	{ "data-binary", required_argument, NULL, OPTION_DATA + DATA_BINARY },
	{ "data-urlencode", required_argument, NULL,
	  OPTION_DATA + DATA_URLENCODE },
	{ "json", required_argument, NULL, OPTION_DATA + DATA_JSON },
	{ "form", required_argument, NULL, 'F' },
	{ "upload-file", required_argument, NULL, 'T' },
	{ "get", no_argument, NULL, 'G' },
	{ "head", no_argument, NULL, 'I' },
	{ "include", no_argument, NULL, 'i' },
	{ "dump-header", required_argument, NULL, 'D' },
	{ "output", required_argument, NULL, 'o' },
	{ "fail", no_argument, NULL, 'f' },
	{ "fail-with-body", no_argument, NULL, OPTION_FAIL_WITH_BODY },
	{ "silent", no_argument, NULL, 's' },
	{ "show-error", no_argument, NULL, 'S' },
	{ "no-buffer", no_argument, NULL, 'N' },
	{},
};

static int add_header(struct request *request, const char *prefix,
		      const char *value)
{
	rg_autofree char *line = rg_asprintf("%s%s", prefix, value);

	return headers_add(&request->headers, line);
}

static int add_basic_auth(struct request *request, const char *user)
{
	rg_autobuf struct rg_buf encoded = {};

	if (!strchr(user, ':'))
		return rg_set_error(-EINVAL, "--user takes NAME:PASSWORD");
	rg_buf_append_base64(&encoded, rg_span_from_str(user));
	return add_header(request, "authorization: Basic ",
			  rg_buf_to_str(&encoded));
}

static int parse_option(struct request *request, int option, const char *value)
{
	switch (option) {
	case 'H':
		return headers_add(&request->headers, value);
	case 'A':
		return add_header(request, "user-agent: ", value);
	case 'u':
		return add_basic_auth(request, value);
	case 'd':
		return body_add_data(&request->body, DATA_TEXT, value);
	case OPTION_DATA ... OPTION_DATA + DATA_JSON:
		return body_add_data(&request->body, option - OPTION_DATA,
				     value);
	case 'F':
		return body_add_field(&request->body, value);
	case 'T':
		return body_set_upload(&request->body, value);
	case 'X':
		request->method = value;
		return 0;
	case 'G':
		request->use_get = true;
		return 0;
	case 'I':
		request->head_only = true;
		/* fall through */
	case 'i':
		request->output.include_head = true;
		return 0;
	case 'D':
		request->output.head_path = value;
		return 0;
	case 'o':
		request->output.path = value;
		return 0;
	case 'f':
	case OPTION_FAIL_WITH_BODY:
		request->output.skip_error_body = option == 'f';
		request->fail_on_http_error = true;
		return 0;
	case 's':
		request->silent = true;
		return 0;
	case 'S':
	case 'N':
		/* Errors are always shown, and output is never buffered. */
		return 0;
	case OPTION_REPORT:
		request->report_path = value;
		return 0;
	default:
		return device_parse_option(&request->device, option, value);
	}
}

static int parse_url(struct request *request, const char *argument)
{
	const size_t scheme_len = strcspn(argument, ":/?");
	rg_autofree char *text = rg_asprintf(
		"%s%.*s",
		strncmp(argument + scheme_len, "://", 3) ? "http://" : "",
		(int)strcspn(argument, "#"), argument);
	struct rg_url *url = &request->url;

	if (rg_url_parse(url, rg_span_from_str(text))) {
		*url = (struct rg_url){};
		return rg_prefix_error(-EINVAL, "expected http://SERVICE/PATH");
	}
	if (device_check_service(url->host) ||
	    url->port != (url->tls ? 443 : 80))
		return rg_set_error(
			-EINVAL,
			"the URL names the service, as in http://assistant/PATH; the gateway goes in --gateway");
	rg_buf_append_str(&request->target, url->target);
	return 0;
}

/*
 * As in curl: --get moves the data to the query, and an upload to a directory
 * appends the file's name.
 */
static void extend_target(struct request *request)
{
	const struct rg_buf *target = &request->target;
	const bool has_query = strchr(rg_buf_to_str(&request->target), '?');
	struct body *body = &request->body;

	if (request->use_get && body->kind == BODY_DATA) {
		rg_buf_append_str(&request->target, has_query ? "&" : "?");
		rg_buf_append(&request->target, rg_buf_to_span(&body->bytes));
		rg_buf_free(&body->bytes);
		body->kind = BODY_NONE;
	}
	if (body->kind == BODY_UPLOAD && strcmp(body->path, "-") != 0 &&
	    target->data[target->len - 1] == '/' && !has_query) {
		char *name = curl_easy_escape(NULL, basename(body->path), 0);

		rg_buf_append_str(&request->target, name);
		curl_free(name);
	}
}

static const char *choose_method(const struct request *request)
{
	if (request->method)
		return request->method;
	if (request->head_only)
		return "HEAD";
	if (request->body.kind == BODY_UPLOAD)
		return "PUT";
	return request->body.kind == BODY_NONE ? "GET" : "POST";
}

static int build_head(struct request *request, struct rg_head *head,
		      struct rg_header *headers)
{
	const char *accept = request->body.is_json ? "application/json" : "*/*";
	int err;

	extend_target(request);
	err = body_finish(&request->body, &request->headers) ?:
		      headers_add_default(&request->headers, "host",
				      rg_span_from_str(request->url.host)) ?:
		      headers_add_default(&request->headers, "accept",
				      rg_span_from_str(accept));
	*head = (struct rg_head){
		.method = rg_span_from_str(choose_method(request)),
		.target = rg_buf_to_span(&request->target),
		.headers = headers,
		.header_count =
			headers_copy_sendable(&request->headers, headers),
		.length = request->body.length,
	};
	return err ?: rg_head_check(head);
}

static int read_body_part(void *request, struct rg_message_part *part)
{
	return body_read_part(&((struct request *)request)->body, part);
}

static int write_response_part(void *request,
			       const struct rg_message_part *part)
{
	return output_write_part(&((struct request *)request)->output, part);
}

static int print_and_save_report(const struct request *request,
				 const struct rg_report *report)
{
	rg_autobuf struct rg_buf text = {};

	if (request->silent) {
		warnings_log(rg_report_get_warnings(report), NULL);
	} else {
		rg_buf_append_str(&text, "\n");
		rg_report_append_text(&text, report);
		rg_write_all(STDERR_FILENO, rg_buf_to_span(&text));
	}
	return request->report_path ?
		       rg_report_save(report, request->report_path) :
		       0;
}

static int send_request(struct request *request, const struct rg_head *head)
{
	struct transfer transfer = {
		.device = &request->device,
		.service = request->url.host,
		.head = head,
		.read_request = read_body_part,
		.write_response = write_response_part,
		.user_data = request,
	};
	rg_autofree char *error_message = NULL;
	int status = RG_EXIT_SUCCESS;

	stop_install_handlers();
	if (transfer_run(&transfer))
		error_message = rg_strdup(rg_get_error());
	else if (request->fail_on_http_error && request->output.status >= 400)
		error_message = rg_asprintf("%s answered with status %u",
					    transfer.service,
					    request->output.status);
	if (output_close(&request->output))
		status = rg_cli_print_error(RG_EXIT_FAILURE);
	if (transfer.report) {
		if (print_and_save_report(request, transfer.report))
			status = rg_cli_print_error(RG_EXIT_FAILURE);
		rg_report_free(transfer.report);
	}
	if (!error_message)
		return status;
	rg_warn("%s", error_message);
	return RG_EXIT_FAILURE;
}

/* Returns NULL for "-", which is a standard stream. */
static const char *get_file_path(const char *path)
{
	return path && strcmp(path, "-") != 0 ? path : NULL;
}

/*
 * Checks, before anything is sent, that each output is writable and would
 * overwrite no other file of this command.
 */
static int check_files(const struct request *request)
{
	const char *const paths[] = {
		request->report_path,
		get_file_path(request->output.path),
		get_file_path(request->output.head_path),
		get_file_path(request->body.path),
		request->device.trust_path,
	};
	const size_t output_count = 3;
	int err = output_check_writable(&request->output);

	if (!err && request->report_path)
		err = rg_file_check_writable(request->report_path);
	for (size_t i = 0; i < output_count; i++)
		for (size_t j = i + 1; !err && j < ARRAY_SIZE(paths); j++)
			err = rg_file_check_distinct(paths[i], paths[j]);
	return err;
}

static void request_free(struct request *request)
{
	device_close(&request->device);
	headers_free(&request->headers);
	body_free(&request->body);
	rg_url_free(&request->url);
	rg_buf_free(&request->target);
}

static int run_request(int argc, char **argv)
{
	RG_CLEANUP(request_free) struct request request = { .output.fd = -1 };
	struct rg_header headers[RG_HTTP_MAX_HEADERS];
	struct rg_head head;
	int option;

	while ((option = getopt_long(argc, argv, "X:H:A:u:d:F:T:GIiD:o:fsSNm:",
				     options, NULL)) != -1)
		if (parse_option(&request, option, optarg))
			return rg_cli_print_error(RG_EXIT_USAGE);
	if (optind != argc - 1)
		return rg_cli_print_usage(
			"give one URL, as in http://assistant/");
	if (parse_url(&request, argv[optind]) ||
	    build_head(&request, &head, headers) ||
	    device_open(&request.device) || check_files(&request))
		return rg_cli_print_error(RG_EXIT_USAGE);
	return send_request(&request, &head);
}

const struct rg_command request_command = {
	.name = "request",
	.run = run_request,
	.arguments = "[OPTION]... http://SERVICE/PATH",
	.summary = "Send one request to an attested node, and show its report",
	.help = DEVICE_HELP
	"  --report FILE            save the report as JSON\n"
	"  -s, --silent             print only the report's warnings\n"
	"\n"
	"As in curl:\n"
	"  -X, --request METHOD     -G, --get       -I, --head\n"
	"  -H, --header HEADER      -A, --user-agent NAME    -u, --user NAME:PASSWORD\n"
	"  -d, --data DATA          --data-raw, --data-binary, --data-urlencode, --json\n"
	"  -F, --form NAME=CONTENT  -T, --upload-file FILE\n"
	"  -o, --output FILE        -i, --include   -D, --dump-header FILE\n"
	"  -f, --fail               --fail-with-body\n"
	"\n"
	"The response goes to standard output and the report to standard error. The\n"
	"status is 0 only if the response and the report are both complete.\n",
};

// SPDX-License-Identifier: Apache-2.0
/*
 * Usage: device [BUNDLE ADDRESS:PORT PATH]
 *
 * POSTs standard input to a sealed node over the encrypted channel, prints the
 * response, and checks the REL. BUNDLE is not verified, because a guest that is
 * set up for benchmarks cannot attest. With no arguments, prints only the first
 * frame of a channel.
 */
#include <openssl/evp.h>
#include <stdio.h>
#include <time.h>
#include <unistd.h>

#include "lib/fs/file.h"
#include "lib/protocol/exchange.h"

#include "tests/must.h"

#define READ_BYTES 65536

static struct rg_node node;
static const struct rg_node *const candidates[] = { &node };
static struct rg_exchange *exchange;

static void ignore_check(void *user_data, const char *check,
			 enum rg_check_outcome outcome)
{
}

static void make_post(struct rg_message_part parts[3], struct rg_head *head,
		      const char *path, struct rg_span body)
{
	static struct rg_header host;

	host = (struct rg_header){ rg_span_from_str("host"),
				   rg_span_from_str("node") };
	*head = (struct rg_head){ .method = rg_span_from_str("POST"),
				  .target = rg_span_from_str(path),
				  .headers = &host,
				  .header_count = 1,
				  .length = (int64_t)body.len };
	parts[0] = (struct rg_message_part){ .kind = RG_MESSAGE_PART_HEAD,
					     .head = head };
	parts[1] = (struct rg_message_part){ .kind = RG_MESSAGE_PART_BODY,
					     .bytes = body };
	parts[2] = (struct rg_message_part){ .kind = RG_MESSAGE_PART_END };
}

/* Without @head, the output is only the hello. */
static void start_exchange(const struct rg_head *head)
{
	exchange = rg_exchange_new(&(struct rg_exchange_options){
		.candidates = candidates,
		.candidate_count = 1,
		.channel.now = time(NULL),
		.head = head,
		.defer_request = !head,
	});
}

static void write_request(struct rg_http *http, const char *path)
{
	rg_autobuf struct rg_buf body = { 0 };
	struct rg_message_part parts[3];
	struct rg_head head;

	must(rg_file_read("/dev/stdin", RG_FRAME_MAX, &body));
	make_post(parts, &head, path, rg_buf_to_span(&body));
	start_exchange(&head);
	for (size_t i = 1; i < ARRAY_SIZE(parts); i++)
		rg_exchange_write(exchange, &parts[i]);
	make_post(parts, &head, RG_PATH_REQUEST,
		  rg_exchange_get_output(exchange));
	for (size_t i = 0; i < ARRAY_SIZE(parts); i++)
		must(rg_http_write(http, &parts[i]));
}

static void handle_frames(struct rg_span bytes)
{
	struct rg_exchange_event event;

	rg_exchange_feed(exchange, bytes);
	do {
		must(rg_exchange_read(exchange, &event));
		if (event.kind == RG_EXCHANGE_ABORTED)
			rg_die("aborted: %.*s", RG_SPAN_ARG(event.part.bytes));
		if (event.part.kind == RG_MESSAGE_PART_BODY)
			fwrite(event.part.bytes.data, 1, event.part.bytes.len,
			       stdout);
	} while (event.kind != RG_EXCHANGE_NEED_INPUT);
}

static void read_response(struct rg_http *http, int fd)
{
	rg_autobuf struct rg_buf in = { 0 };
	struct rg_message_part part;
	ssize_t read_len;

	while (!rg_exchange_is_finalized(exchange)) {
		must(rg_http_read(http, &in, false, &part));
		if (part.kind == RG_MESSAGE_PART_HEAD &&
		    part.head->status != 200)
			rg_die("the node responded with status %u",
			       part.head->status);
		if (part.kind == RG_MESSAGE_PART_BODY)
			handle_frames(part.bytes);
		if (part.kind != RG_MESSAGE_PART_NONE)
			continue;
		read_len =
			read(fd, rg_buf_reserve(&in, READ_BYTES), READ_BYTES);
		if (read_len <= 0)
			rg_die("the REL has no final entry");
		in.len += read_len;
	}
}

static int connect_to_node(const char *text)
{
	struct rg_endpoint endpoint;
	union rg_sockaddr address;
	socklen_t size;
	int fd;

	must(rg_endpoint_parse(text, &endpoint));
	size = rg_endpoint_to_sockaddr(&endpoint, &address);
	fd = socket(address.any.sa_family, SOCK_STREAM, 0);
	if (fd < 0 || connect(fd, &address.any, size))
		rg_die("cannot connect to %s: %m", text);
	return fd;
}

int main(int argc, char **argv)
{
	static struct rg_buf bundle, out;
	struct rg_http *http;
	int fd;

	if (argc != 4) {
		rg_p256_get_point(rg_p256_generate(), node.request_key);
		start_exchange(NULL);
		return !!rg_write_all(STDOUT_FILENO,
				      rg_exchange_get_output(exchange));
	}
	must(rg_file_read(argv[1], RG_BUNDLE_MAX, &bundle));
	rg_bundle_run_all_checks(rg_buf_to_span(&bundle), NULL,
				 &(struct rg_node_requirements){ 0 }, &node,
				 ignore_check, NULL);
	http = rg_http_new_client(&out);
	write_request(http, argv[3]);
	fd = connect_to_node(argv[2]);
	must(rg_write_all(fd, rg_buf_to_span(&out)));
	read_response(http, fd);
	return 0;
}

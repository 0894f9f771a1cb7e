// SPDX-License-Identifier: Apache-2.0
/* The one-way links between an ensemble's members. */
#include <stdlib.h>
#include <time.h>
#include <unistd.h>

#include "ensemble.h"

#define MAX_INBOUND_LINKS (4 * RG_MEMBERS_MAX)
/* An unauthenticated link may carry only a hello and echoes. */
#define MAX_UNAUTHENTICATED_FRAME 256

static TAILQ_HEAD(, inbound_link)
	inbound_links = TAILQ_HEAD_INITIALIZER(inbound_links);
static unsigned int inbound_link_count;

void outbound_link_close(struct member *member)
{
	connection_close(&member->outbound_link);
}

/* The response is discarded. Only its end matters: the link has failed. */
static void on_outbound_link_event(void *user_data)
{
	struct member *member = user_data;
	struct rg_stream *stream = &member->outbound_link.stream;

	rg_stream_flush(stream);
	rg_stream_discard(stream);
	if (!stream->eof)
		return;
	rg_set_error(-ECONNRESET, "the outbound link was closed");
	ensemble_handle_link_failure(member);
	outbound_link_close(member);
}

static void flush_outbound_link(struct connection *link)
{
	connection_queue_output(link);
	rg_stream_flush(&link->stream);
}

/*
 * The exchange keeps a pointer into @member->worker, but uses it only to read a
 * response. A link's exchange never reads, so it may outlive that worker.
 */
int outbound_link_open(struct member *member)
{
	const struct rg_node *node = &member->worker->node;
	const struct rg_head head = {
		.method = rg_span_from_str("POST"),
		.target = rg_span_from_str("/"),
		.length = RG_LENGTH_STREAMED,
	};
	const struct rg_exchange_options options = {
		.candidates = &node,
		.candidate_count = 1,
		.channel.service = RG_SERVICE_MEMBER,
		.channel.now = time(NULL),
		.head = &head,
	};
	const struct rg_grant grant = { .class = RELGATE_CLASS_MEMBER };
	struct connection *link = &member->outbound_link;
	const int err = connection_open(link, member->worker, grant,
					on_outbound_link_event, member);

	if (err)
		return err;
	link->exchange = rg_exchange_new(&options);
	flush_outbound_link(link);
	return 0;
}

void outbound_link_send(struct member *member,
			const struct member_message *message)
{
	static struct rg_buf fields, frame;
	struct connection *link = &member->outbound_link;

	if (!rg_stream_is_open(&link->stream))
		return;
	fields.len = frame.len = 0;
	rg_cbor_put_uint(&fields, message->type);
	rg_cbor_put_uint(&fields, message->id);
	rg_cbor_put_uint(&fields, message->count);
	rg_cbor_put_bytes(&fields, message->bytes);
	rg_frame_append(&frame, rg_buf_to_span(&fields));
	rg_exchange_write(
		link->exchange,
		&(struct rg_message_part){ .kind = RG_MESSAGE_PART_BODY,
					   .bytes = rg_buf_to_span(&frame) });
	explicit_bzero(fields.data, fields.len);
	explicit_bzero(frame.data, frame.len);
	flush_outbound_link(link);
}

static bool is_authenticated(const struct inbound_link *link)
{
	return link->claimed_sender &&
	       link->claimed_sender->inbound_link == link;
}

static void close_inbound_link(struct inbound_link *link)
{
	if (is_authenticated(link))
		link->claimed_sender->inbound_link = NULL;
	TAILQ_REMOVE(&inbound_links, link, entry);
	inbound_link_count--;
	rg_stream_close(&link->stream);
	rg_http_free(link->http);
	rg_buf_free(&link->frames);
	free(link);
}

void inbound_links_close_all(void)
{
	struct inbound_link *link, *next;

	for (link = TAILQ_FIRST(&inbound_links); link; link = next) {
		next = TAILQ_NEXT(link, entry);
		close_inbound_link(link);
	}
}

/* An echo proves to @member that this node decrypted its hello. */
void inbound_links_echo_nonces(struct member *member)
{
	const struct inbound_link *link;

	TAILQ_FOREACH(link, &inbound_links, entry)
		if (link->claimed_sender == member)
			outbound_link_send(
				member,
				&(struct member_message){
					.type = MEMBER_MESSAGE_ECHO,
					.bytes = RG_SPAN_OF(link->nonce) });
}

static int handle_frames(struct inbound_link *link)
{
	struct rg_span frame;
	int ret;

	while ((ret = rg_frame_pop(&link->frames, &frame)) > 0) {
		struct rg_cbor_reader in = RG_CBOR_READER(frame);
		struct member_message message;

		message.type = rg_cbor_get_uint(&in, MEMBER_MESSAGE_RESET);
		message.id = rg_cbor_get_uint(&in, UINT64_MAX);
		message.count = rg_cbor_get_uint(&in, UINT32_MAX);
		message.bytes = rg_cbor_get_bytes(&in);
		ret = rg_cbor_get_end(&in) ?:
			      ensemble_handle_message(link, &message);
		if (ret)
			break;
	}
	/* Fail if the remaining, incomplete frame declares too large a size. */
	if (!ret && !is_authenticated(link))
		ret = rg_frame_peek(rg_buf_to_span(&link->frames),
				    MAX_UNAUTHENTICATED_FRAME, &frame);
	return ret;
}

/* front ends the stream at the first frame that fails to decrypt. */
static int read_inbound_link(struct inbound_link *link)
{
	struct rg_stream *stream = &link->stream;
	struct rg_message_part part;
	int ret = 0;

	while (!ret) {
		if (rg_http_read(link->http, &stream->in, false, &part) ||
		    part.kind == RG_MESSAGE_PART_END ||
		    (part.kind == RG_MESSAGE_PART_NONE && stream->eof))
			return rg_set_error(
				-ECONNRESET,
				"the inbound link was closed or failed authentication");
		if (part.kind == RG_MESSAGE_PART_NONE &&
		    !rg_stream_fill(stream))
			break;
		if (part.kind == RG_MESSAGE_PART_BODY) {
			rg_buf_append(&link->frames, part.bytes);
			ret = handle_frames(link);
		}
	}
	return ret;
}

static void on_inbound_link_event(void *user_data)
{
	struct inbound_link *link = user_data;

	if (!read_inbound_link(link))
		return;
	if (is_authenticated(link))
		ensemble_handle_link_failure(link->claimed_sender);
	close_inbound_link(link);
}

void inbound_link_open(int fd)
{
	struct inbound_link *link;

	/*
	 * Evict the oldest unauthenticated link, so that such links cannot keep
	 * a member from connecting.
	 */
	TAILQ_FOREACH(link, &inbound_links, entry)
		if (!is_authenticated(link))
			break;
	if (link && inbound_link_count == MAX_INBOUND_LINKS)
		close_inbound_link(link);
	link = rg_zalloc(sizeof(*link));
	rg_stream_open(&link->stream, current_process.base, fd,
		       on_inbound_link_event, link);
	link->http = rg_http_new_server(&link->stream.out);
	TAILQ_INSERT_TAIL(&inbound_links, link, entry);
	inbound_link_count++;
}

// SPDX-License-Identifier: Apache-2.0
/* front's asynchronous calls to the keys process: unwrap, decline and sign. */
#include <string.h>

#include "common/process.h"
#include "connection.h"
#include "keys_client.h"
#include "request.h"

/*
 * Bounds the queued wraps, and separately the calls ahead of a NACK. Anyone can
 * send an invalid wrap, which costs the TPM as much as a valid one.
 */
#define MAX_WAITING_CALLS 1024

static struct rg_ipc *keys_ipc;

/* Requests whose call has been sent, oldest first. */
static TAILQ_HEAD(, request)
	pending_calls = TAILQ_HEAD_INITIALIZER(pending_calls);
/* Includes the calls of freed requests, on which keys still works. */
static unsigned int pending_call_count;
static uint64_t last_tag;

/*
 * keys gets one wrap at a time, so that a NACK or a signature never waits for
 * more than one TPM command, and a sender that has disconnected costs none.
 */
static TAILQ_HEAD(,
		  request) unwrap_queue = TAILQ_HEAD_INITIALIZER(unwrap_queue);
static unsigned int unwrap_queue_length;
static uint64_t current_unwrap_tag; /* 0 if keys has no wrap to open */

static void send_bytes(enum rg_ipc_message_type type, struct rg_span bytes)
{
	rg_autobuf struct rg_buf fields = { 0 };

	rg_cbor_put_bytes(&fields, bytes);
	rg_ipc_send(keys_ipc, type, rg_buf_to_span(&fields), NULL, 0);
}

void keys_client_set_commitments(struct rg_span commitments)
{
	send_bytes(RG_MSG_SECRET_COMMITMENTS, commitments);
}

static void send_call(struct request *request, enum rg_ipc_message_type type,
		      struct rg_span argument)
{
	rg_autobuf struct rg_buf fields = { 0 };

	request->keys_call.tag = ++last_tag;
	pending_call_count++;
	TAILQ_INSERT_TAIL(&pending_calls, request, keys_call.entry);
	rg_cbor_put_uint(&fields, request->keys_call.tag);
	rg_cbor_put_bytes(&fields, argument);
	rg_ipc_send(keys_ipc, type, rg_buf_to_span(&fields), NULL, 0);
}

static void remove_pending_call(struct request *request)
{
	if (request->keys_call.tag)
		TAILQ_REMOVE(&pending_calls, request, keys_call.entry);
	request->keys_call.tag = 0;
}

static void dequeue_wrap(struct request *request)
{
	if (!request->keys_call.queued_wrap.len)
		return;
	TAILQ_REMOVE(&unwrap_queue, request, keys_call.entry);
	unwrap_queue_length--;
	rg_buf_free(&request->keys_call.queued_wrap);
}

static void send_next_wrap(void)
{
	struct request *request = TAILQ_FIRST(&unwrap_queue);
	rg_autobuf struct rg_buf wrap = { 0 };

	if (current_unwrap_tag || !request)
		return;
	rg_buf_append(&wrap, rg_buf_to_span(&request->keys_call.queued_wrap));
	dequeue_wrap(request);
	send_call(request, RG_MSG_UNWRAP, rg_buf_to_span(&wrap));
	current_unwrap_tag = request->keys_call.tag;
}

static enum refusal submit_wrap(struct request *request, struct rg_span wrap)
{
	const bool is_nack = request->connection->type == CONNECTION_TYPE_NACK;
	const unsigned int waiting_count = is_nack ? pending_call_count :
						     unwrap_queue_length;

	if (waiting_count >= MAX_WAITING_CALLS) {
		rg_set_error(
			-EBUSY,
			"%d requests wait for the node's keys, which is the limit",
			MAX_WAITING_CALLS);
		return REFUSAL_KEYS_BUSY;
	}
	if (is_nack) {
		send_call(request, RG_MSG_DECLINE, wrap);
		return REFUSAL_NONE;
	}
	rg_buf_append(&request->keys_call.queued_wrap, wrap);
	TAILQ_INSERT_TAIL(&unwrap_queue, request, keys_call.entry);
	unwrap_queue_length++;
	send_next_wrap();
	return REFUSAL_NONE;
}

enum refusal keys_client_submit_hello(struct request *request,
				      struct rg_span hello_frame)
{
	struct rg_hello hello;

	if (rg_hello_decode(&hello, hello_frame))
		return REFUSAL_MALFORMED;
	for (size_t i = 0; i < hello.count; i++) {
		const struct request_key *key =
			keyring_find_key(hello.wraps[i].key_id);

		if (key) {
			request->key = *key;
			return submit_wrap(request, hello.wraps[i].encoded);
		}
	}
	rg_set_error(
		-ENOKEY,
		"the node holds none of the request's keys; fetch its bundle again");
	return REFUSAL_UNKNOWN_KEY;
}

void keys_client_sign(struct request *request, struct rg_span summary)
{
	request->keys_call.summary_pending = false;
	send_call(request, RG_MSG_SIGN, summary);
}

void keys_client_cancel(struct request *request)
{
	dequeue_wrap(request);
	remove_pending_call(request);
	if (request->keys_call.summary_pending)
		send_bytes(RG_MSG_FORGET, RG_SPAN_OF(request->wrap_digest));
}

/*
 * Reads a reply's tag, and returns its request, or NULL if that has been freed.
 * keys replies in order, so a match is at the head of the list.
 */
static struct request *pop_pending_request(struct rg_cbor_reader *in)
{
	const uint64_t tag = rg_cbor_get_uint(in, UINT64_MAX);
	struct request *request;

	pending_call_count--;
	if (tag == current_unwrap_tag) {
		current_unwrap_tag = 0;
		send_next_wrap();
	}
	TAILQ_FOREACH(request, &pending_calls, keys_call.entry) {
		if (request->keys_call.tag == tag) {
			remove_pending_call(request);
			break;
		}
	}
	return request;
}

static int handle_unwrapped(struct rg_cbor_reader *in)
{
	struct request *request = pop_pending_request(in);
	struct rg_request_secrets secrets;

	rg_cbor_get_fixed(in, &secrets, sizeof(secrets));
	if (rg_cbor_get_end(in))
		return in->error;
	if (request) {
		request->keys_call.summary_pending = true;
		request_handle_unwrapped(request, &secrets);
	} else {
		send_bytes(RG_MSG_FORGET, RG_SPAN_OF(secrets.request));
	}
	explicit_bzero(&secrets, sizeof(secrets));
	return 0;
}

static enum refusal get_refusal_for_errno(uint64_t error_number)
{
	switch (error_number) {
	case EALREADY:
		return REFUSAL_REPLAY;
	case EKEYEXPIRED:
		return REFUSAL_UNKNOWN_KEY;
	default:
		return REFUSAL_MALFORMED;
	}
}

static int handle_refused(struct rg_cbor_reader *in)
{
	struct request *request = pop_pending_request(in);
	const uint64_t error_number = rg_cbor_get_uint(in, UINT16_MAX);
	const struct rg_span reason = rg_cbor_get_text(in);

	if (!rg_cbor_get_end(in) && request) {
		rg_set_error(-EKEYREJECTED, "%.*s", RG_SPAN_ARG(reason));
		request_refuse(request, get_refusal_for_errno(error_number));
	}
	return in->error;
}

static int deliver_reply(struct rg_cbor_reader *in,
			 void (*handler)(struct request *, struct rg_span))
{
	struct request *request = pop_pending_request(in);
	const struct rg_span bytes = rg_cbor_get_bytes(in);

	if (!rg_cbor_get_end(in) && request)
		handler(request, bytes);
	return in->error;
}

static int handle_keys_message(struct rg_ipc_message *message)
{
	struct rg_cbor_reader *in = &message->fields;

	switch (message->type) {
	case RG_MSG_BUNDLE:
		return keyring_add_bundle(in);
	case RG_MSG_UNWRAPPED:
		return handle_unwrapped(in);
	case RG_MSG_SIGNED:
		return deliver_reply(in, request_handle_signed);
	case RG_MSG_DECLINED:
		return deliver_reply(in, request_handle_declined);
	case RG_MSG_KEYS_REFUSED:
		return handle_refused(in);
	default:
		return -EPROTO;
	}
}

void keys_client_init(void)
{
	keys_ipc = process_open_ipc(PROCESS_KEYS, handle_keys_message);
}

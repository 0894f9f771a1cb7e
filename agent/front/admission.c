// SPDX-License-Identifier: Apache-2.0
/* Admission control: limits the requests that are starting and running. */
#include <limits.h>
#include <sys/param.h>

#include "admission.h"
#include "common/process.h"
#include "connection.h"
#include "request.h"

/* Together, less than the 30 s that a gateway waits for a node to accept. */
#define QUEUE_TIMEOUT_SECONDS 5
#define TPM_TIMEOUT_SECONDS 20
#define MIN_QUEUE_CAPACITY 16U

struct admission_limits admission_limits;

static TAILQ_HEAD(, request) queue = TAILQ_HEAD_INITIALIZER(queue);
static unsigned int queue_length, admitted_count, starting_count;
static struct event *admit_event;

unsigned int admission_get_queue_length(void)
{
	return queue_length;
}

static bool has_capacity(void)
{
	return admitted_count < admission_limits.max_requests &&
	       starting_count < admission_limits.max_starting;
}

static void submit_hello(struct request *request, struct rg_span hello_frame)
{
	const bool is_nack = request->connection->type == CONNECTION_TYPE_NACK;
	const enum refusal refusal =
		keys_client_submit_hello(request, hello_frame);

	if (refusal) {
		request_refuse(request, refusal);
		return;
	}
	request->state = REQUEST_UNWRAPPING;
	connection_set_timeout(request->connection,
			       is_nack ? 0 : TPM_TIMEOUT_SECONDS);
}

static void admit_request(struct request *request, struct rg_span hello_frame)
{
	request->admission.state = ADMISSION_STARTING;
	admitted_count++;
	starting_count++;
	submit_hello(request, hello_frame);
}

static void enqueue_request(struct request *request, struct rg_span hello_frame)
{
	request->state = REQUEST_ADMITTING;
	request->admission.state = ADMISSION_QUEUED;
	rg_buf_append(&request->admission.hello_frame, hello_frame);
	TAILQ_INSERT_TAIL(&queue, request, admission.queue_entry);
	queue_length++;
	connection_set_timeout(request->connection, QUEUE_TIMEOUT_SECONDS);
}

static void dequeue_request(struct request *request)
{
	TAILQ_REMOVE(&queue, request, admission.queue_entry);
	queue_length--;
	rg_buf_free(&request->admission.hello_frame);
}

static void admit_queued(evutil_socket_t fd, short events, void *user_data)
{
	while (!TAILQ_EMPTY(&queue) && has_capacity()) {
		struct request *request = TAILQ_FIRST(&queue);
		rg_autobuf struct rg_buf frame = request->admission.hello_frame;

		request->admission.hello_frame = (struct rg_buf){ 0 };
		dequeue_request(request);
		admit_request(request, rg_buf_to_span(&frame));
	}
}

/* Deferred to the event loop, so that releasing a request runs no other one. */
static void schedule_admission(void)
{
	if (!TAILQ_EMPTY(&queue))
		event_active(admit_event, EV_TIMEOUT, 0);
}

static void refuse_as_busy(struct request *request, const char *cause)
{
	/*
	 * The message has no counts: it is unencrypted, and an app could encode
	 * data in them by choosing when it listens.
	 */
	rg_set_error(-EBUSY, "%s; try another node, or again later", cause);
	request_refuse(request, REFUSAL_BUSY);
}

void admission_submit(struct request *request, struct rg_span hello_frame)
{
	const enum connection_type type = request->connection->type;
	const unsigned int limit =
		admission_limits.max_requests +
		MAX(admission_limits.max_requests, MIN_QUEUE_CAPACITY);

	/* These two types need no sandbox, and eviction.c limits them. */
	if (type == CONNECTION_TYPE_NACK ||
	    type == CONNECTION_TYPE_ADMIN_COMMAND)
		submit_hello(request, hello_frame);
	else if (TAILQ_EMPTY(&queue) && has_capacity())
		admit_request(request, hello_frame);
	else if (admitted_count + queue_length >= limit)
		refuse_as_busy(request, "the node's queue is full");
	else
		enqueue_request(request, hello_frame);
}

void admission_handle_timeout(struct request *request)
{
	if (request->state == REQUEST_ADMITTING) {
		refuse_as_busy(request,
			       "the request timed out in this node's queue");
	} else if (request->keys_call.queued_wrap.len) {
		/* keys has not seen the wrap, so it can still be declined. */
		keys_client_cancel(request);
		refuse_as_busy(
			request,
			"the request timed out waiting for this node's TPM");
	}
}

void admission_mark_started(struct request *request)
{
	if (request->admission.state != ADMISSION_STARTING)
		return;
	request->admission.state = ADMISSION_RUNNING;
	starting_count--;
	schedule_admission();
}

void admission_release(struct request *request)
{
	admission_mark_started(request);
	if (request->admission.state == ADMISSION_QUEUED) {
		dequeue_request(request);
	} else if (request->admission.state == ADMISSION_RUNNING) {
		admitted_count--;
		schedule_admission();
	}
	request->admission.state = ADMISSION_NONE;
}

int admission_set_capacity(struct rg_cbor_reader *in)
{
	admission_limits.max_requests = rg_cbor_get_uint(in, UINT16_MAX);
	admission_limits.max_starting = rg_cbor_get_uint(in, UINT_MAX);
	admission_limits.max_unadmitted = rg_cbor_get_uint(in, UINT_MAX);
	if (!admit_event)
		admit_event = process_new_event(admit_queued, NULL);
	schedule_admission();
	return rg_cbor_get_end(in);
}

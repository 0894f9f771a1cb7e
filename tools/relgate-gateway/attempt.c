// SPDX-License-Identifier: Apache-2.0
/*
 * An attempt sends one hello to one node, to accept or to decline, and records
 * the result in the node's health. The hello comes from a client, so a result
 * that the client can cause by its contents or timing never counts as a
 * failure.
 */
#include <sys/param.h>

#include "gateway.h"

#define REPLY_MAX RG_HELLO_MAX
#define STATUS_BAD_REQUEST 400
#define STATUS_GONE 410
/* After this, a stalled client may be why the node closes the connection. */
#define RESPONSE_FAILURE_WINDOW_MS (10 * 1000)
#define ACCEPT_TIMEOUT_MS (30 * 1000)
/* A hello can wait 5 s in a full node's queue before it is refused. */
#define ACCEPT_STALL_MS (6 * 1000)

static uint64_t next_sequence;

static struct attempt_queue *get_queue(const struct attempt *attempt)
{
	return &attempt->call.node->attempts[attempt->operation];
}

struct attempt *attempt_start(struct node *node, enum operation operation,
			      struct rg_span hello, struct client *client)
{
	struct attempt *attempt = rg_zalloc(sizeof(*attempt));
	const bool is_accept = operation == OPERATION_ACCEPT;
	const struct call_request request = {
		.path = is_accept ? RG_PATH_REQUEST : RG_PATH_NACK,
		.body = hello,
		.is_streamed = is_accept,
		.timeout_ms =
			is_accept ? ACCEPT_TIMEOUT_MS :
				    health_get_nack_timeout_ms(
					    &node->health, get_monotonic_ms()),
	};

	if (call_open(&attempt->call, node, &request, client_advance, client)) {
		free(attempt);
		return NULL;
	}
	attempt->operation = operation;
	attempt->start_ms = get_monotonic_ms();
	attempt->sequence = next_sequence++;
	attempt->pending = true;
	TAILQ_INSERT_TAIL(&get_queue(attempt)->pending, attempt, link);
	node->stream_count += is_accept;
	return attempt;
}

static enum outcome classify_error(const struct call *call, int err)
{
	if (is_local_error(err))
		return OUTCOME_INCONCLUSIVE;
	if (call->status == STATUS_BAD_REQUEST ||
	    call->status == STATUS_CONFLICT || call_is_busy(call))
		return OUTCOME_REFUSED;
	/*
	 * A 410 does not involve the keys process, which may still be hung. A
	 * NACK repeats the wrap, so the client caused an oversized one.
	 */
	if (call->status == STATUS_GONE ||
	    (call->status == 200 && err == -EFBIG))
		return OUTCOME_INCONCLUSIVE;
	return err == -ETIMEDOUT ? OUTCOME_TIMEOUT : OUTCOME_FAILURE;
}

static void remove_from_queue(struct attempt *attempt)
{
	if (attempt->pending)
		TAILQ_REMOVE(&get_queue(attempt)->pending, attempt, link);
	attempt->pending = false;
}

/* Reads only the head of an accept, but all of a NACK or a refusal. */
static int read_reply(struct attempt *attempt)
{
	struct call *call = &attempt->call;
	struct rg_message_part head;
	const int ret = call->status ? 1 : call_read(call, &head);

	if (ret <= 0 ||
	    (call->status == 200 && attempt->operation == OPERATION_ACCEPT))
		return ret;
	return call_collect(call, REPLY_MAX);
}

int attempt_poll(struct attempt *attempt)
{
	const int ret = read_reply(attempt);

	if (!ret)
		return 0;
	remove_from_queue(attempt);
	attempt->reply_ms = get_monotonic_ms();
	nodes_record_outcome(attempt->call.node, attempt->operation,
			     ret > 0 ? OUTCOME_SUCCESS :
				       classify_error(&attempt->call, ret),
			     attempt->start_ms);
	return ret;
}

void attempt_record_response(const struct attempt *attempt, int result)
{
	enum outcome outcome = result ? OUTCOME_FAILURE : OUTCOME_SUCCESS;

	if (result &&
	    (is_local_error(result) || get_monotonic_ms() - attempt->reply_ms >
					       RESPONSE_FAILURE_WINDOW_MS))
		outcome = OUTCOME_INCONCLUSIVE;
	nodes_record_outcome(attempt->call.node, OPERATION_RESPONSE, outcome,
			     attempt->reply_ms);
}

static void free_attempt(struct attempt *attempt)
{
	if (!attempt)
		return;
	remove_from_queue(attempt);
	call_close(&attempt->call);
	free(attempt);
}

static void on_detached_event(void *user_data)
{
	struct attempt_queue *queue = user_data;

	if (!attempt_poll(queue->detached))
		return;
	free_attempt(queue->detached);
	queue->detached = NULL;
}

/*
 * The oldest pending attempt that has lost its client keeps running. Otherwise
 * a hung node would never time out if clients have short timeouts, and a client
 * that abandons each wrap during its TPM command could make a node look hung.
 */
void attempt_release(struct attempt *attempt)
{
	struct attempt_queue *queue;

	if (!attempt)
		return;
	queue = get_queue(attempt);
	attempt->call.node->stream_count -= attempt->operation ==
					    OPERATION_ACCEPT;
	if (!attempt->pending ||
	    (queue->detached &&
	     queue->detached->sequence < attempt->sequence)) {
		free_attempt(attempt);
		return;
	}
	free_attempt(queue->detached);
	queue->detached = attempt;
	attempt->call.stream.wake = on_detached_event;
	attempt->call.stream.user_data = queue;
	/*
	 * Events are edge-triggered, and the last one may not have been
	 * handled.
	 */
	rg_stream_wake(&attempt->call.stream);
}

uint64_t attempts_get_stall_time(const struct node *node,
				 enum operation operation)
{
	const struct attempt *oldest =
		TAILQ_FIRST(&node->attempts[operation].pending);

	if (!oldest)
		return UINT64_MAX;
	return MAX(oldest->start_ms,
		   node->health.operations[operation].last_reply_ms) +
	       (operation == OPERATION_ACCEPT ?
			ACCEPT_STALL_MS :
			health_get_nack_stall_ms(&node->health,
						 oldest->start_ms));
}

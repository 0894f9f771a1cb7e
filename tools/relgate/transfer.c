// SPDX-License-Identifier: Apache-2.0
/*
 * Drives a device's request with libcurl. It adds the timeouts, the holdback of
 * the response's end, and the gateway's history.
 */
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>
#include <time.h>

#include "lib/client/device_request.h"
#include "lib/client/result.h"

#include "history.h"
#include "holdback.h"
#include "stop.h"
#include "transfer.h"

/* Until a node accepts. After that an app may take any time to respond. */
#define ACCEPT_TIMEOUT_SECONDS 180
/* For the final entry, once the response can no longer be delivered. */
#define CANCEL_GRACE_SECONDS 10
/* For the gateway to end its response, after the final entry. */
#define CLOSE_TIMEOUT_SECONDS 5
/* A line of text, and a NACK of about 1 KiB from each candidate. */
#define REFUSAL_MAX ((size_t)32 * 1024)

struct transfer_state {
	struct transfer *transfer;
	struct rg_device_request request;
	struct holdback *holdback;
	CURL *curl;
	long status; /* set when libcurl has returned */
	struct rg_buf refusal; /* the body, if the status is not 200 */
	int64_t start_ms; /* 0 until libcurl first reads the request */
	bool is_cancelled; /* by this device or its client */
	bool is_closed_by_device; /* not by the gateway, nor for a bad frame */
	bool is_finalized; /* stays set even if an invalid frame follows */
	time_t deadline; /* by rg_get_monotonic_seconds(); 0: none */
	char *exchange_error; /* why the REL stopped */
	char *delivery_error; /* why the response stopped */
};

static const struct rg_exchange_state *
get_exchange_state(const struct transfer_state *state)
{
	return rg_exchange_get_state(state->request.exchange);
}

static void set_deadline(struct transfer_state *state, unsigned int seconds)
{
	state->deadline = rg_get_monotonic_seconds() + seconds;
}

static void save_first_error(char **message)
{
	if (!*message)
		*message = rg_strdup(rg_get_error());
}

/* The exchange continues for a while, so that the report can be completed. */
static void cancel_delivery(struct transfer_state *state)
{
	if (!state->delivery_error)
		set_deadline(state, CANCEL_GRACE_SECONDS);
	save_first_error(&state->delivery_error);
	state->is_cancelled = true;
}

static size_t on_curl_read(char *out, size_t size, size_t capacity,
			   void *user_data)
{
	struct transfer_state *state = user_data;
	struct rg_exchange *exchange = state->request.exchange;
	const struct transfer *transfer = state->transfer;
	struct rg_message_part part;
	struct rg_span output;

	if (!state->start_ms)
		state->start_ms = history_get_time_ms();
	/* An app may respond without reading the entire request. */
	if (rg_exchange_is_finalized(exchange))
		return 0;
	if (!rg_exchange_get_output(exchange).len &&
	    rg_exchange_is_writable(exchange)) {
		if (transfer->read_request(transfer->user_data, &part)) {
			cancel_delivery(state);
			part = (struct rg_message_part){
				.kind = RG_MESSAGE_PART_ABORT
			};
		}
		rg_exchange_write(exchange, &part);
	}
	if (!get_exchange_state(state)->is_accepted)
		set_deadline(state, ACCEPT_TIMEOUT_SECONDS);
	output = rg_exchange_get_output(exchange);
	output.len = MIN(output.len, capacity);
	memcpy(out, output.data, output.len);
	rg_exchange_consume_output(exchange, output.len);
	return output.len;
}

static void handle_event(struct transfer_state *state,
			 const struct rg_exchange_event *event)
{
	switch (event->kind) {
	case RG_EXCHANGE_ACCEPTED:
		state->deadline = 0;
		if (state->delivery_error)
			set_deadline(state, CANCEL_GRACE_SECONDS);
		break;
	case RG_EXCHANGE_RESPONSE:
		if (holdback_add(state->holdback, &event->part))
			cancel_delivery(state);
		break;
	case RG_EXCHANGE_ABORTED:
		rg_set_error(-ECONNABORTED, "request aborted by the node: %.*s",
			     RG_SPAN_ARG(event->part.bytes));
		save_first_error(&state->delivery_error);
		break;
	default:
		break;
	}
}

static int read_events(struct transfer_state *state)
{
	struct rg_exchange_event event;
	int err;

	while (!(err = rg_device_request_read(&state->request, &event)) &&
	       event.kind != RG_EXCHANGE_NEED_INPUT)
		handle_event(state, &event);
	if (!state->is_finalized &&
	    rg_exchange_is_finalized(state->request.exchange)) {
		state->is_finalized = true;
		set_deadline(state, CLOSE_TIMEOUT_SECONDS);
	}
	return err;
}

static long get_http_status(const struct transfer_state *state)
{
	long status = 0;

	curl_easy_getinfo(state->curl, CURLINFO_RESPONSE_CODE, &status);
	return status;
}

static size_t on_curl_write(char *data, size_t size, size_t len,
			    void *user_data)
{
	struct transfer_state *state = user_data;

	if (get_http_status(state) != 200) {
		rg_buf_append(&state->refusal, RG_SPAN(data, len));
		return state->refusal.len < REFUSAL_MAX ? len : 0;
	}
	rg_exchange_feed(state->request.exchange, RG_SPAN(data, len));
	if (!read_events(state))
		return len;
	save_first_error(&state->exchange_error);
	return 0;
}

/* A nonzero result makes libcurl close the connection. */
static int on_curl_progress(void *user_data, curl_off_t to_receive,
			    curl_off_t received, curl_off_t to_send,
			    curl_off_t sent)
{
	struct transfer_state *state = user_data;
	struct transfer *transfer = state->transfer;
	const bool is_past_deadline =
		state->deadline && rg_get_monotonic_seconds() > state->deadline;

	if (rg_exchange_is_finalized(state->request.exchange))
		return is_past_deadline || stop_check();
	if (transfer->is_client_disconnected &&
	    transfer->is_client_disconnected(transfer->user_data))
		cancel_delivery(state);
	if (is_past_deadline && state->delivery_error)
		rg_set_error(-ECANCELED, "the request was cancelled: %s",
			     state->delivery_error);
	else if (is_past_deadline)
		rg_set_error(-ETIMEDOUT, "no node accepted within %d seconds",
			     ACCEPT_TIMEOUT_SECONDS);
	else if (!stop_check())
		return 0;
	state->is_closed_by_device = !state->exchange_error;
	save_first_error(&state->exchange_error);
	return 1;
}

static struct curl_slist *
create_outer_headers(const struct device *device,
		     const struct rg_candidates *candidates)
{
	rg_autofree char *bypass =
		rg_asprintf(RG_HEADER_BYPASS ": %s",
			    rg_bypass_get_name(device->bypass_directions));
	rg_autobuf struct rg_buf nodes = {};
	struct curl_slist *headers = NULL;

	for (size_t i = 0; i < candidates->count; i++)
		rg_buf_printf(&nodes, "%s %s", i ? "," : RG_HEADER_NODES ":",
			      rg_endpoint_format(RG_ADDRESS_TEXT,
						 &candidates->endpoints[i]));
	rg_curl_add_header(&headers, rg_buf_to_str(&nodes));
	rg_curl_add_header(&headers, "content-type: " RG_CHANNEL_TYPE);
	/* A load balancer that refuses the head then never gets the wraps. */
	rg_curl_add_header(&headers, "expect: 100-continue");
	if (device->bypass_directions)
		rg_curl_add_header(&headers, bypass);
	for (const struct curl_slist *header = device->gateway_headers; header;
	     header = header->next)
		rg_curl_add_header(&headers, header->data);
	return headers;
}

/*
 * Converts the result of curl_easy_perform() to 0 or the most specific error.
 */
static int check_transport_end(struct transfer_state *state, CURLcode code,
			       const char *url, const char *error)
{
	const long status = get_http_status(state);

	if (state->exchange_error)
		return rg_set_error(-EBADMSG, "%s", state->exchange_error);
	if (status >= 200 && status != 200)
		return rg_device_request_read_refusal(
			&state->request, status,
			rg_buf_to_str(&state->refusal));
	if (!code || rg_exchange_is_finalized(state->request.exchange))
		return rg_exchange_check_end(state->request.exchange);
	if (code == CURLE_SEND_FAIL_REWIND || code == CURLE_GOT_NOTHING)
		return rg_set_error(
			-ECONNRESET,
			"the gateway closed the connection without an answer");
	return rg_curl_set_error(code, url, error);
}

static int post_request(struct transfer_state *state,
			const struct rg_candidates *candidates)
{
	const struct device *device = state->transfer->device;
	rg_autofree char *url = rg_url_join(device->gateway, RG_PATH_REQUEST);
	struct curl_slist *headers = create_outer_headers(device, candidates);
	const struct rg_fetch_options options = {
		.ca_file = device->ca_file,
		.headers = headers,
	};
	char error[CURL_ERROR_SIZE];
	CURL *curl = rg_curl_new(url, &options, error);
	int err;

	state->curl = curl;
	curl_easy_setopt(curl, CURLOPT_POST, 1L);
	curl_easy_setopt(curl, CURLOPT_TCP_KEEPALIVE, 1L);
	/* Without a seek callback, libcurl cannot send a request twice. */
	curl_easy_setopt(curl, CURLOPT_READFUNCTION, on_curl_read);
	curl_easy_setopt(curl, CURLOPT_READDATA, state);
	curl_easy_setopt(curl, CURLOPT_WRITEFUNCTION, on_curl_write);
	curl_easy_setopt(curl, CURLOPT_WRITEDATA, state);
	curl_easy_setopt(curl, CURLOPT_NOPROGRESS, 0L);
	curl_easy_setopt(curl, CURLOPT_XFERINFOFUNCTION, on_curl_progress);
	curl_easy_setopt(curl, CURLOPT_XFERINFODATA, state);
	err = check_transport_end(state, curl_easy_perform(curl), url, error);
	state->status = get_http_status(state);
	rg_curl_free(curl);
	curl_slist_free_all(headers);
	return err;
}

static int check_result(const struct transfer_state *state)
{
	const struct transfer *transfer = state->transfer;
	const struct rg_report *report = transfer->report;
	const int err = rg_result_check_complete(report);

	if (err)
		return err;
	if (state->delivery_error)
		return rg_set_error(-ECONNABORTED, "%s", state->delivery_error);
	if (transfer->device->bypass_directions != rg_result_get_bypass(report))
		return rg_set_error(
			-EOPNOTSUPP,
			"--bypass: %s did not pass " RG_HEADER_BYPASS
			" on to a worker",
			transfer->service);
	if (transfer->device->strict &&
	    !json_is_true(json_object_get(rg_report_get_json(report),
					  "allCandidatesAccounted")))
		return rg_set_error(
			-EBADMSG,
			"--strict: a candidate sent no NACK, so it may have processed the request too");
	return 0;
}

/* After a delivery error the holdback keeps scanning, to find the end. */
static int deliver_part(void *user_data, const struct rg_message_part *part)
{
	const struct transfer_state *state = user_data;
	const struct transfer *transfer = state->transfer;

	return state->delivery_error ?
		       0 :
		       transfer->write_response(transfer->user_data, part);
}

static struct holdback *create_holdback(struct transfer_state *state)
{
	const struct transfer *transfer = state->transfer;

	return holdback_new(&(struct holdback_options){
		.is_head_request =
			rg_span_equal_str(transfer->head->method, "HEAD"),
		.buffer_documents = transfer->buffer_documents,
		.consume = deliver_part,
		.user_data = state,
	});
}

/*
 * Whether the device cancelled before the signatures were due: during the
 * upload, when a gateway may still withhold the NACKs, or while the app was
 * responding. A gateway can make a client disconnect by dropping the frames
 * after the body, so a complete body counts as an ended response.
 */
static bool was_cancelled_early(const struct transfer_state *state)
{
	const struct rg_exchange_state *exchange = get_exchange_state(state);

	if (state->is_finalized || (!state->is_cancelled && !stop_check()))
		return false;
	if (exchange->is_accepted)
		return state->is_closed_by_device &&
		       !exchange->is_response_ended &&
		       !holdback_is_body_complete(state->holdback);
	return !exchange->is_request_ended || exchange->is_request_aborted;
}

/*
 * A cancellation adds two problems to a report: the interruption, and the lack
 * of a final entry. Any further problem has another cause.
 */
static bool has_only_interruption_problems(const struct rg_report *report)
{
	return json_array_size(json_object_get(rg_report_get_json(report),
					       "problems")) == 2;
}

/* Updates the gateway's history, except for failures that the device caused. */
static int record_outcomes(const struct transfer_state *state)
{
	const struct transfer *transfer = state->transfer;
	struct rg_candidate_outcomes outcomes;

	rg_result_get_outcomes(transfer->report, state->is_finalized,
			       &outcomes);
	if (was_cancelled_early(state)) {
		/* NACKs precede the accept, so one missing by then counts. */
		if (!get_exchange_state(state)->is_accepted ||
		    !outcomes.missing_count)
			return 0;
		outcomes.unfinished_node = NULL;
	}
	return history_record(transfer->device->gateway, state->start_ms,
			      &outcomes);
}

static bool is_temporary_status(long status)
{
	return status == 429 || status >= 500;
}

/* No wrap left this device, so there is nothing to report or to count. */
static int discard_transfer(struct transfer_state *state, int err)
{
	struct transfer *transfer = state->transfer;

	rg_report_free(transfer->report);
	transfer->report = NULL;
	transfer->is_retryable = is_temporary_status(state->status);
	return rg_prefix_error(err, "nothing was sent");
}

/* Releases the response's end only after every other step has succeeded. */
static int finish_transfer(struct transfer_state *state)
{
	struct transfer *transfer = state->transfer;
	int err;

	rg_report_finish(transfer->report);
	transfer->is_cancelled =
		get_exchange_state(state)->is_accepted &&
		was_cancelled_early(state) &&
		has_only_interruption_problems(transfer->report);
	/* The report is saved even if the history cannot be. */
	err = record_outcomes(state);
	if (transfer->on_report)
		err = transfer->on_report(transfer->user_data) ?: err;
	transfer->is_retryable = !err && is_temporary_status(state->status) &&
				 rg_result_is_declined(transfer->report);
	err = err ?: check_result(state);
	if (!err)
		return holdback_flush(state->holdback);
	transfer->is_between_events =
		holdback_is_between_events(state->holdback);
	return err;
}

static int select_and_send(struct transfer *transfer)
{
	RG_CLEANUP(rg_candidates_free) struct rg_candidates candidates = {};
	struct transfer_state state = { .transfer = transfer };
	const struct rg_device_request_options options = {
		.verifier = transfer->device->verifier,
		.candidates = &candidates,
		.service = transfer->service,
		.head = transfer->head,
		.bypass_directions = transfer->device->bypass_directions,
	};
	int err;

	transfer->report = NULL;
	err = history_check(transfer->device->gateway);
	if (err)
		return rg_prefix_error(err, "nothing was sent");
	err = rg_head_check(transfer->head) ?:
		      device_select_candidates(transfer->device,
					       transfer->service, &candidates);
	if (stop_check())
		return rg_prefix_error(-ECANCELED, "nothing was sent");
	if (err)
		return err;
	rg_device_request_init(&state.request, &options);
	transfer->report = state.request.report;
	state.holdback = create_holdback(&state);
	err = post_request(&state, &candidates);
	if (err)
		rg_report_interrupt(transfer->report, rg_get_error());
	err = err && !state.start_ms ? discard_transfer(&state, err) :
				       finish_transfer(&state);

	holdback_free(state.holdback);
	rg_exchange_free(state.request.exchange);
	rg_buf_free(&state.refusal);
	free(state.exchange_error);
	free(state.delivery_error);
	return err;
}

int transfer_run(struct transfer *transfer)
{
	int err;

	stop_set_timeout(transfer->device->timeout_ms);
	err = select_and_send(transfer);
	stop_set_timeout(0);
	return err;
}

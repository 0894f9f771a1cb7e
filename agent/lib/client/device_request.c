// SPDX-License-Identifier: Apache-2.0
/* Builds a device's report from the events of its exchange. */
#include <string.h>
#include <sys/param.h>

#include "device_request.h"
#include "lib/base/text.h"

#define REFUSAL_TEXT_MAX 512

void rg_device_request_init(struct rg_device_request *request,
			    const struct rg_device_request_options *options)
{
	const struct rg_candidates *candidates = options->candidates;
	const struct rg_span metadata =
		rg_buf_to_span(&candidates->client_metadata);
	struct rg_bypass bypass = { .directions = options->bypass_directions };
	const struct rg_node *nodes[RG_MAX_CANDIDATES];
	uint8_t commitment[RG_DIGEST_SIZE];
	const struct rg_exchange_options exchange_options = {
		.candidates = nodes,
		.candidate_count = candidates->count,
		.channel.service = options->service,
		.channel.now = candidates->time,
		.channel.commitment = commitment,
		.channel.bypass = &bypass,
		.head = options->head,
		.is_bypass_endpoint = true,
	};

	for (size_t i = 0; i < candidates->count; i++)
		nodes[i] = &candidates->nodes[i];
	rg_sha256(commitment, metadata);
	if (bypass.directions & RG_BYPASS_REQUEST)
		rg_get_random_bytes(bypass.payload_key,
				    sizeof(bypass.payload_key));
	request->report = rg_report_new_attested(options->verifier, metadata);
	request->exchange = rg_exchange_new(&exchange_options);
	explicit_bzero(&bypass, sizeof(bypass));
}

int rg_device_request_read(struct rg_device_request *request,
			   struct rg_exchange_event *event)
{
	const int err = rg_exchange_read(request->exchange, event);

	switch (event->kind) {
	case RG_EXCHANGE_NACK:
		return rg_report_add_nack(request->report, event->part.bytes);
	case RG_EXCHANGE_ACCEPTED:
		rg_report_set_accepted_wrap(request->report, event->part.bytes);
		return 0;
	case RG_EXCHANGE_ENTRY:
		return rg_report_add_entry(request->report, event->part.bytes);
	default:
		return err;
	}
}

/*
 * Adds the NACKs that follow the first line of @text. Stops without an error at
 * a line that is no NACK frame, because a load balancer may send any text.
 */
static int add_nacks(struct rg_device_request *request, const char *text)
{
	int err = 0;

	while (!err && (text = strchr(text, '\n'))) {
		rg_autobuf struct rg_buf frame = {};

		text++;
		if (rg_buf_decode_base64(&frame,
					 RG_SPAN(text, strcspn(text, "\n"))) ||
		    !frame.len || frame.data[0] != RG_FRAME_NACK)
			break;
		err = rg_exchange_verify_nack(request->exchange,
					      rg_buf_to_span(&frame));
		if (!err)
			err = rg_report_add_nack(request->report,
						 rg_buf_to_span(&frame));
	}
	return err;
}

int rg_device_request_read_refusal(struct rg_device_request *request,
				   long status, const char *body)
{
	rg_autofree char *message = rg_asprintf(
		"the gateway answered %ld: %.*s", status,
		(int)MIN(strcspn(body, "\r\n"), REFUSAL_TEXT_MAX), body);

	if (add_nacks(request, body))
		return rg_prefix_error(-EBADMSG,
				       "%s; the refusal has an invalid NACK",
				       message);
	return rg_set_error(-ECONNREFUSED, "%s", message);
}

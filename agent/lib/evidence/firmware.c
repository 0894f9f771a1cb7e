// SPDX-License-Identifier: Apache-2.0
/* Encodes, decodes and replays the events of a firmware release. */
#include <sys/param.h>
#include <tss2/tss2_tpm2_types.h>

#include "firmware.h"
#include "release.h"
#include "lib/base/text.h"

#define LIST_FIELDS 2
#define EVENT_FIELDS 4
/* Array head, PCR, 32-bit type, digest with its head, and an empty text. */
#define BARE_EVENT_SIZE_MAX (1 + 1 + 5 + 2 + RG_DIGEST_SIZE + 1)
/* Array head, locality, and the head of the event array. */
#define LIST_HEAD_SIZE_MAX (1 + 2 + 3)

_Static_assert(LIST_HEAD_SIZE_MAX + RG_FIRMWARE_EVENT_COUNT_MAX *
					    BARE_EVENT_SIZE_MAX <=
		       RG_FIRMWARE_EVENTS_SIZE_MAX,
	       "the longest list fits without descriptions");

static void put_events(struct rg_buf *out, uint8_t locality,
		       const struct rg_firmware_event *events, size_t count,
		       size_t description_max)
{
	rg_cbor_put_array(out, LIST_FIELDS);
	rg_cbor_put_uint(out, locality);
	rg_cbor_put_array(out, count);
	for (size_t i = 0; i < count; i++) {
		struct rg_span description = events[i].description;

		description.len = MIN(description.len, description_max);
		description.len = rg_get_utf8_prefix_length(description);
		rg_cbor_put_array(out, EVENT_FIELDS);
		rg_cbor_put_uint(out, events[i].pcr);
		rg_cbor_put_uint(out, events[i].type);
		rg_cbor_put_bytes(out, RG_SPAN_OF(events[i].digest));
		rg_cbor_put_text(out, description);
	}
}

void rg_firmware_events_encode(struct rg_buf *out, uint8_t locality,
			       const struct rg_firmware_event *events,
			       size_t count)
{
	const size_t start = out->len;

	for (size_t description_max = RG_FIRMWARE_DESCRIPTION_MAX;;
	     description_max /= 2) {
		put_events(out, locality, events, count, description_max);
		if (out->len - start <= RG_FIRMWARE_EVENTS_SIZE_MAX ||
		    !description_max)
			return;
		out->len = start;
	}
}

void rg_firmware_reader_init(struct rg_firmware_reader *reader,
			     struct rg_span events)
{
	struct rg_cbor_reader *in = &reader->in;

	*in = RG_CBOR_READER(events);
	if (events.len > RG_FIRMWARE_EVENTS_SIZE_MAX)
		rg_cbor_set_error(in,
				  "the list has %zu bytes; the limit is %zu",
				  events.len, RG_FIRMWARE_EVENTS_SIZE_MAX);
	rg_cbor_get_tuple(in, LIST_FIELDS);
	reader->locality = rg_cbor_get_uint(in, UINT8_MAX);
	reader->remaining_count =
		rg_cbor_get_array(in, RG_FIRMWARE_EVENT_COUNT_MAX);
}

bool rg_firmware_read_event(struct rg_firmware_reader *reader,
			    struct rg_firmware_event *event)
{
	struct rg_cbor_reader *in = &reader->in;

	if (!reader->remaining_count)
		return false;
	reader->remaining_count--;
	rg_cbor_get_tuple(in, EVENT_FIELDS);
	event->pcr = rg_cbor_get_uint(in, RG_PCR_COUNT - 1);
	event->type = rg_cbor_get_uint(in, UINT32_MAX);
	rg_cbor_get_fixed(in, event->digest, sizeof(event->digest));
	event->description = rg_cbor_get_text(in);
	/*
	 * The release does not cover other PCRs, so the event could be forged.
	 */
	if (!(RG_FIRMWARE_PCRS & 1U << event->pcr))
		rg_cbor_set_error(in, "PCR %u is not a firmware PCR",
				  event->pcr);
	if (event->description.len > RG_FIRMWARE_DESCRIPTION_MAX)
		rg_cbor_set_error(
			in, "a description has %zu bytes; the limit is %d",
			event->description.len, RG_FIRMWARE_DESCRIPTION_MAX);
	return !in->error;
}

int rg_firmware_events_replay(struct rg_span events,
			      uint8_t release[RG_DIGEST_SIZE])
{
	struct rg_firmware_reader reader;
	struct rg_firmware_event event;
	struct rg_bank bank;
	int err = 0;

	rg_firmware_reader_init(&reader, events);
	rg_bank_reset(&bank, TPM2_ALG_SHA256);
	bank.values[0][RG_DIGEST_SIZE - 1] = reader.locality;
	while (!err && rg_firmware_read_event(&reader, &event))
		err = rg_bank_extend(&bank, event.pcr, event.digest);
	err = err ?: rg_cbor_get_end(&reader.in);
	if (!err)
		rg_compute_firmware_release(release, &bank);
	return err;
}

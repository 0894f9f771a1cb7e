/* SPDX-License-Identifier: Apache-2.0 */
/* The measured events of a firmware release, as its log entry encodes them. */
#ifndef RELGATE_EVIDENCE_FIRMWARE_H
#define RELGATE_EVIDENCE_FIRMWARE_H

#include "lib/base/cbor.h"
#include "lib/crypto/crypto.h"

/* With these limits, the events leave 16 KiB of an entry for its location. */
#define RG_FIRMWARE_EVENT_COUNT_MAX 1024
#define RG_FIRMWARE_EVENTS_SIZE_MAX ((size_t)48 * 1024)
#define RG_FIRMWARE_DESCRIPTION_MAX 200

/* The release covers @pcr and @digest. The rest is the publisher's claim. */
struct rg_firmware_event {
	uint32_t pcr;
	uint32_t type;
	uint8_t digest[RG_DIGEST_SIZE];
	struct rg_span description; /* UTF-8, not escaped; may be empty */
};

struct rg_firmware_reader {
	struct rg_cbor_reader in;
	uint8_t locality; /* the last byte of PCR 0's initial value */
	size_t remaining_count;
};

/**
 * rg_firmware_events_encode() - append an event list's encoding
 * @out: the output buffer
 * @locality: the TPM's startup locality
 * @events: the events of the firmware PCRs, in each PCR's order of extension
 * @count: at most RG_FIRMWARE_EVENT_COUNT_MAX
 *
 * Truncates descriptions as far as RG_FIRMWARE_EVENTS_SIZE_MAX requires.
 */
void rg_firmware_events_encode(struct rg_buf *out, uint8_t locality,
			       const struct rg_firmware_event *events,
			       size_t count);

/**
 * rg_firmware_reader_init() - start reading an encoded event list
 * @reader: the cursor to initialize
 * @events: the encoding, which must outlive @reader and the events read
 */
void rg_firmware_reader_init(struct rg_firmware_reader *reader,
			     struct rg_span events);

/**
 * rg_firmware_read_event() - decode the next event
 * @reader: the cursor
 * @event: receives the event
 *
 * Return: false at the end, or on an error that rg_cbor_get_end() then returns.
 */
bool rg_firmware_read_event(struct rg_firmware_reader *reader,
			    struct rg_firmware_event *event);

/**
 * rg_firmware_events_replay() - compute the release of an encoded event list
 * @events: the encoding
 * @release: receives the firmware release
 *
 * Return: 0, or -EBADMSG if @events is malformed or exceeds a limit.
 */
int rg_firmware_events_replay(struct rg_span events,
			      uint8_t release[RG_DIGEST_SIZE]);

#endif

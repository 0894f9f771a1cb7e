// SPDX-License-Identifier: Apache-2.0
/* Extracts a firmware release's events from a boot log or a bundle. */
#include "lib/attest/claims.h"
#include "lib/evidence/release.h"
#include "lib/evidence/tcg_log.h"
#include "lib/fs/file.h"

#include "firmware.h"

/*
 * @file is a bundle or a boot log. A boot log starts with a little-endian PCR
 * index, whose first byte is never the head of a CBOR array, as a bundle's is.
 */
static int find_boot_log(struct rg_span file, struct rg_span *boot_log)
{
	struct rg_tpm_evidence tpm = { .event_log = file };
	struct rg_claims claims;
	int err = 0;

	if (rg_cbor_peek(&RG_CBOR_READER(file)) == RG_CBOR_ARRAY)
		err = rg_bundle_decode(file, &claims, &tpm);
	*boot_log = tpm.event_log;
	return err;
}

/* Encodes only the @boot_events that extend one of RG_FIRMWARE_PCRS. */
static int encode_events(struct rg_buf *out, uint8_t locality,
			 const struct rg_boot_event *boot_events,
			 size_t total_count)
{
	rg_autofree struct rg_buf *descriptions =
		rg_zalloc(RG_FIRMWARE_EVENT_COUNT_MAX * sizeof(*descriptions));
	rg_autofree struct rg_firmware_event *events =
		rg_zalloc(RG_FIRMWARE_EVENT_COUNT_MAX * sizeof(*events));
	size_t count = 0;

	for (size_t i = 0; i < total_count; i++)
		count += RG_FIRMWARE_PCRS >> boot_events[i].pcr & 1;
	if (count > RG_FIRMWARE_EVENT_COUNT_MAX)
		return rg_set_error(
			-E2BIG,
			"the firmware PCRs have %zu events, and an entry holds at most %d; publish firmware:HEX with the boot log at --location",
			count, RG_FIRMWARE_EVENT_COUNT_MAX);
	count = 0;
	for (size_t i = 0; i < total_count; i++) {
		struct rg_firmware_event *event = &events[count];

		if (!(RG_FIRMWARE_PCRS >> boot_events[i].pcr & 1))
			continue;
		event->pcr = boot_events[i].pcr;
		event->type = boot_events[i].type;
		memcpy(event->digest, boot_events[i].digest,
		       sizeof(event->digest));
		describe_boot_event(&descriptions[count], &boot_events[i]);
		event->description = rg_buf_to_span(&descriptions[count++]);
	}
	rg_firmware_events_encode(out, locality, events, count);
	while (count--)
		rg_buf_free(&descriptions[count]);
	return 0;
}

int read_firmware_events(const char *path, struct rg_buf *events,
			 uint8_t release[RG_DIGEST_SIZE])
{
	rg_autobuf struct rg_buf file = { 0 };
	rg_autobuf struct rg_buf list = { 0 };
	int err = rg_file_read(path, RG_TCG_LOG_MAX, &file);
	struct rg_span boot_log;
	struct rg_bank bank;
	uint8_t locality = 0;

	if (err)
		return err;
	err = find_boot_log(rg_buf_to_span(&file), &boot_log);
	err = err ?: rg_tcg_log_replay_sha256(boot_log, &bank);
	if (!err)
		rg_compute_firmware_release(release, &bank);
	err = err ?: rg_tcg_log_list_sha256(boot_log, &list, &locality);
	if (!err)
		err = encode_events(events, locality, (const void *)list.data,
				    list.len / sizeof(struct rg_boot_event));
	return err ? rg_prefix_error(err, "%s", path) : 0;
}

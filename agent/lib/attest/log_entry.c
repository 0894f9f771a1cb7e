// SPDX-License-Identifier: Apache-2.0
/* Checks that a log entry's firmware events replay to the entry's digest. */
#include <string.h>

#include "lib/base/text.h"
#include "lib/evidence/firmware.h"

#include "log_entry.h"

static int check_events(const struct rg_tlog_entry *entry)
{
	uint8_t release[RG_DIGEST_SIZE];
	int err;

	if (entry->kind != RG_TLOG_ENTRY_FIRMWARE)
		return rg_set_error(
			-EBADMSG,
			"only a firmware entry has events, not kind %s",
			rg_tlog_entry_get_kind_name(entry->kind));
	err = rg_firmware_events_replay(entry->events, release);
	if (err)
		return rg_prefix_error(err, "events");
	if (memcmp(release, entry->digest, sizeof(release)) != 0)
		return rg_set_error(
			-EBADMSG,
			"the events replay to firmware:%s, expected %s",
			RG_HEX(release), RG_HEX(entry->digest));
	return 0;
}

int rg_log_entry_decode(struct rg_tlog_entry *entry, struct rg_span encoded)
{
	bool has_events;
	int err = rg_tlog_entry_decode_unchecked(entry, encoded, &has_events);

	if (err || !has_events)
		return err;
	err = check_events(entry);
	return err ? rg_prefix_error(err, "the log entry cannot be read") : 0;
}

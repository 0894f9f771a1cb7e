// SPDX-License-Identifier: Apache-2.0
/*
 * Presents a firmware release's events. The publisher chooses their types and
 * descriptions, so every conclusion here depends on PCRs and digests alone.
 */
#include <stdio.h>

#include "lib/base/text.h"

#include "firmware.h"

#define DRIVER_PCR 2
#define SECURE_BOOT_PCR 7

static bool is_digest_of(const struct rg_firmware_event *event,
			 struct rg_span data)
{
	uint8_t digest[RG_DIGEST_SIZE];

	rg_sha256(digest, data);
	return !memcmp(digest, event->digest, sizeof(digest));
}

/* The profile allows either value for a separator. */
static bool is_separator(const struct rg_firmware_event *event)
{
	return is_digest_of(event, RG_SPAN("\0\0\0\0", 4)) ||
	       is_digest_of(event, RG_SPAN("\xff\xff\xff\xff", 4));
}

/* Compares with the UEFI_VARIABLE_DATA of the global variable SecureBoot. */
static bool is_secure_boot_value(const struct rg_firmware_event *event,
				 struct rg_span value)
{
	static const uint8_t guid[] = { 0x61, 0xdf, 0xe4, 0x8b, 0xca, 0x93,
					0xd2, 0x11, 0xaa, 0x0d, 0x00, 0xe0,
					0x98, 0x03, 0x2b, 0x8c };
	static const char name[] = "SecureBoot";
	const uint8_t lengths[16] = { [0] = sizeof(name) - 1, [8] = value.len };
	rg_autobuf struct rg_buf data = { 0 };

	rg_buf_append(&data, RG_SPAN_OF(guid));
	rg_buf_append(&data, RG_SPAN_OF(lengths));
	for (const char *character = name; *character; character++)
		rg_buf_append(&data, RG_SPAN(((char[2]){ *character }), 2));
	rg_buf_append(&data, value);
	return is_digest_of(event, rg_buf_to_span(&data));
}

/*
 * Uses the first SecureBoot event before the separator. Firmware measures the
 * variable first, and a later driver could extend the PCR with any value.
 */
static const char *get_secure_boot_state(struct rg_span events)
{
	struct rg_firmware_reader reader;
	struct rg_firmware_event event;

	rg_firmware_reader_init(&reader, events);
	while (rg_firmware_read_event(&reader, &event)) {
		if (event.pcr != SECURE_BOOT_PCR)
			continue;
		if (is_separator(&event))
			break;
		if (is_secure_boot_value(&event, RG_SPAN("\1", 1)))
			return "on";
		if (is_secure_boot_value(&event, RG_SPAN("\0", 1)) ||
		    is_secure_boot_value(&event, RG_SPAN(NULL, 0)))
			return "off";
	}
	return "unknown";
}

static const char *classify_event(const struct rg_firmware_event *event)
{
	if (is_separator(event))
		return "separator";
	if (event->pcr == DRIVER_PCR)
		return "driver";
	if (event->pcr == SECURE_BOOT_PCR)
		return "secure-boot";
	return event->pcr ? "driver-config" : "platform";
}

static json_t *describe_event(const struct rg_firmware_event *event)
{
	rg_autofree char *description = rg_span_dup(event->description);
	rg_autofree char *number = rg_asprintf("0x%08x", event->type);

	return json_pack("{si ss ss ss ss}", "pcr", (int)event->pcr, "class",
			 classify_event(event), "digest", RG_HEX(event->digest),
			 "type", get_event_type_name(event->type) ?: number,
			 "description", description);
}

void add_firmware_summary(json_t *result, struct rg_span events)
{
	struct rg_firmware_reader reader = { 0 };
	struct rg_firmware_event event;
	json_t *list = json_array();
	json_int_t driver_count = 0;

	/* The release fixes the order within a PCR, but not between PCRs. */
	for (uint32_t pcr = 0; pcr <= SECURE_BOOT_PCR; pcr++) {
		rg_firmware_reader_init(&reader, events);
		while (rg_firmware_read_event(&reader, &event)) {
			if (event.pcr != pcr)
				continue;
			driver_count += pcr == DRIVER_PCR &&
					!is_separator(&event);
			json_array_append_new(list, describe_event(&event));
		}
	}
	json_object_update_new(
		result, json_pack("{ss sI si so}", "secure_boot",
				  get_secure_boot_state(events), "driver_count",
				  driver_count, "startup_locality",
				  reader.locality, "events", list));
}

static const char *get_string(const json_t *object, const char *key)
{
	return json_string_value(json_object_get(object, key));
}

static int get_integer(const json_t *object, const char *key)
{
	return (int)json_integer_value(json_object_get(object, key));
}

void print_firmware_summary(const json_t *result)
{
	const json_t *events = json_object_get(result, "events"), *event;
	size_t i;

	if (!events)
		return;
	printf("Secure Boot: %s\n", get_string(result, "secure_boot"));
	printf("option ROMs and UEFI drivers: %d\n",
	       get_integer(result, "driver_count"));
	printf("startup locality: %d\n",
	       get_integer(result, "startup_locality"));
	puts("events (no TPM vouches for the type and description after each digest):");
	json_array_foreach(events, i, event) {
		rg_autobuf struct rg_buf description = { 0 };

		rg_buf_append_escaped(
			&description,
			rg_span_from_str(get_string(event, "description")));
		printf("  PCR %d %-13s %s %s%s%s\n", get_integer(event, "pcr"),
		       get_string(event, "class"), get_string(event, "digest"),
		       get_string(event, "type"), description.len ? " " : "",
		       rg_buf_to_str(&description));
	}
}

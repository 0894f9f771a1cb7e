/* SPDX-License-Identifier: Apache-2.0 */
/* A firmware release's events: from a boot log, and as text and JSON. */
#ifndef LOG_FIRMWARE_H
#define LOG_FIRMWARE_H

#include "lib/cli/cli.h"
#include "lib/evidence/firmware.h"
#include "lib/evidence/tcg_log.h"

/**
 * read_firmware_events() - extract the firmware events of a boot
 * @path: a TCG boot log, or a node's bundle, which contains one
 * @events: an empty buffer, which receives the encoded event list
 * @release: receives the firmware release that the events replay to
 *
 * Return: 0, or a negative errno with a message that names @path. With -E2BIG,
 * there are too many events for an entry, and @release is still set.
 */
int read_firmware_events(const char *path, struct rg_buf *events,
			 uint8_t release[RG_DIGEST_SIZE]);

/**
 * describe_boot_event() - summarize an event's data in printable ASCII
 * @out: receives at most RG_FIRMWARE_DESCRIPTION_MAX bytes
 * @event: an untrusted event; malformed data gives a shorter description
 */
void describe_boot_event(struct rg_buf *out, const struct rg_boot_event *event);

/**
 * get_event_type_name() - look up an event type's name in the TCG profile
 * @type: the event type
 *
 * Return: a name such as "EV_SEPARATOR", or NULL if @type is unknown.
 */
const char *get_event_type_name(uint32_t type);

/**
 * add_firmware_summary() - add "secure_boot", "driver_count" and "events"
 * @result: the JSON object to extend
 * @events: an encoded event list that rg_firmware_events_replay() accepts
 */
void add_firmware_summary(json_t *result, struct rg_span events);

/**
 * print_firmware_summary() - print those members as text, one event per line
 * @result: prints nothing unless add_firmware_summary() has extended it
 */
void print_firmware_summary(const json_t *result);

#endif

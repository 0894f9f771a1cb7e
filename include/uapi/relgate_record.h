/* SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause */
/* Events from the module to the BPF recorder, and the records in its ring. */
#ifndef _UAPI_RELGATE_RECORD_H
#define _UAPI_RELGATE_RECORD_H

#include <linux/types.h>

#include "relgate.h"

#define RELGATE_RECORD_VERSION 1

/* Distinct destinations that one sandbox's denials are recorded for. */
#define RELGATE_MAX_DENIALS 64

/*
 * A sandbox's uid is RELGATE_FIRST_SANDBOX_UID plus its slot. The slot indexes
 * the map "backend_denials", which counts the denials of sandboxes that have no
 * request.
 */
#define RELGATE_FIRST_SANDBOX_UID 0x72670100
#define RELGATE_MAX_SANDBOXES 4096

enum relgate_record_kind {
	RELGATE_RECORD_GRANT = 1,
	/*
	 * One for each destination, just before the request's closing record.
	 */
	RELGATE_RECORD_DENIED,
	RELGATE_RECORD_CLOSED,
};

struct relgate_record {
	__u8 version;
	__u8 kind; /* enum relgate_record_kind */
	__u8 class; /* GRANT: enum relgate_class */
	__u8 protocol; /* GRANT, DENIED: IPPROTO_* */
	__u16 port; /* GRANT, DENIED: host order */
	__u16 reserved;
	__u64 request;
	__u64 count; /* DENIED: attempts. CLOSED: the request's grants */
	__u64 unrecorded; /* CLOSED: the sandbox's denials that got no record */
	__u8 address[16]; /* GRANT, DENIED: IPv4 v4-mapped */
	__u8 bundle_digest[RELGATE_DIGEST_SIZE]; /* GRANT of a node */
};

#define RELGATE_TRACEPOINT "relgate_event"

enum relgate_event_kind {
	RELGATE_EVENT_OPEN =
		1, /* attribute denials in @cgroup to the request */
	RELGATE_EVENT_GRANT, /* emitted in the requesting task's context */
	RELGATE_EVENT_CLOSING, /* stop attributing denials in @cgroup */
	RELGATE_EVENT_CLOSED, /* repeated until it is marked done */
	RELGATE_EVENT_STATE, /* the guards follow @state from now on */
};

/* The recorder's result for an event. */
enum relgate_mark {
	RELGATE_MARK_NONE, /* no recorder ran */
	RELGATE_MARK_DONE,
	RELGATE_MARK_FULL,
	RELGATE_MARK_TAKEN, /* OPEN: another request has the cgroup */
};

/* The tracepoint's argument. The recorder writes @mark and nothing else. */
struct relgate_event {
	__u32 mark; /* enum relgate_mark */
	__u32 kind; /* enum relgate_event_kind */
	__u32 state; /* enum relgate_state */
	__u32 reserved;
	__u64 cgroup; /* the sandbox's id, or 0 */
	struct relgate_record record;
};

enum relgate_device_kind {
	/*
	 * A block device that code may be executed from. An entry with number 0
	 * turns the restriction on.
	 */
	RELGATE_DEVICE_VOLUME,
	/* A character device that only the agent may open. */
	RELGATE_DEVICE_RESERVED,
};

/* A key of the map "devices", which is filled just before the seal. */
struct relgate_device {
	__u32 kind; /* enum relgate_device_kind */
	__u32 number; /* major << RELGATE_MINOR_BITS | minor */
};

#define RELGATE_MINOR_BITS 20
#define RELGATE_MAX_DEVICES 256

#endif

/* SPDX-License-Identifier: GPL-2.0-only */
/* The writable tracepoint through which the module calls the BPF recorder. */
#undef TRACE_SYSTEM
#define TRACE_SYSTEM relgate

#if !defined(_RELGATE_TRACE_H) || defined(TRACE_HEADER_MULTI_READ)
#define _RELGATE_TRACE_H

#include <linux/tracepoint.h>

#include <uapi/relgate_record.h>

/*
 * DECLARE_TRACE_WRITABLE exists only in the pass that generates the BPF probe.
 */
#ifdef DECLARE_TRACE_WRITABLE
DECLARE_TRACE_WRITABLE(relgate_event, TP_PROTO(struct relgate_event *event),
		       TP_ARGS(event), sizeof(struct relgate_event));
#else
DECLARE_TRACE(relgate_event, TP_PROTO(struct relgate_event *event),
	      TP_ARGS(event));
#endif

#endif

#undef TRACE_INCLUDE_PATH
#define TRACE_INCLUDE_PATH .
#define TRACE_INCLUDE_FILE trace
#include <trace/define_trace.h>

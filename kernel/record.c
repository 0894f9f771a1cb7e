// SPDX-License-Identifier: GPL-2.0-only
/* Passes events to the BPF recorder, whose mark proves that it stored them. */
#include "relgate.h"

#define CREATE_TRACE_POINTS
#include "trace.h"

static_assert(sizeof(struct relgate_record) == 80);
static_assert(sizeof(struct relgate_event) == 104);

unsigned int relgate_count_recorders(void)
{
	const struct tracepoint_func *probe;
	unsigned int count = 0;

	/* The probe array is freed only after an ordinary RCU grace period. */
	rcu_read_lock();
	probe = rcu_dereference(__tracepoint_relgate_event.funcs);
	while (probe && probe[count].func)
		count++;
	rcu_read_unlock();
	return count;
}

/*
 * A second program could forge the mark, so no event is emitted if two exist.
 */
enum relgate_mark relgate_emit_event(struct relgate_event *event)
{
	lockdep_assert_held(&relgate_lock);

	event->mark = RELGATE_MARK_NONE;
	event->record.version = RELGATE_RECORD_VERSION;
	if (relgate_count_recorders() == 1)
		trace_relgate_event(event);
	return event->mark;
}

int relgate_emit_event_checked(struct relgate_event *event,
			       struct netlink_ext_ack *extack)
{
	switch (relgate_emit_event(event)) {
	case RELGATE_MARK_DONE:
		return 0;
	case RELGATE_MARK_FULL:
		NL_SET_ERR_MSG(extack,
			       "the recorder's ring or map is full; retry");
		return -ENOBUFS;
	case RELGATE_MARK_TAKEN:
		NL_SET_ERR_MSG(extack,
			       "the cgroup belongs to another open request");
		return -EEXIST;
	default:
		break;
	}
	if (relgate_count_recorders() > 1)
		NL_SET_ERR_MSG(extack, "a second program is on the tracepoint");
	else
		NL_SET_ERR_MSG(extack, "no recorder is attached");
	return -ENXIO;
}

enum relgate_mark relgate_emit_state(enum relgate_state state)
{
	struct relgate_event event = {
		.kind = RELGATE_EVENT_STATE,
		.state = state,
	};

	return relgate_emit_event(&event);
}

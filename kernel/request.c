// SPDX-License-Identifier: GPL-2.0-only
/*
 * Requests, from RELGATE_CMD_OPEN to their CLOSED record.
 *
 * The CLOSED record tells front that a request's REL is complete, so nothing
 * may be sent or denied for the request after it. Closing therefore has three
 * steps. request_close() ends every lease and detaches the sandbox's cgroup.
 * finish_closing() waits for an RCU grace period, after which no hook or BPF
 * program still acts on the old state. Only then does it write the record,
 * which carries the number of grants so that front can detect a missing one. A
 * full ring delays the record but never drops it.
 */
#include <linux/hashtable.h>

#include "grant.h"

/* The delay before retrying a CLOSED record that a full ring refused. */
#define RETRY_DELAY (HZ / 50)

static void finish_closing(struct work_struct *work);

static DEFINE_HASHTABLE(open_requests, 10);
static LIST_HEAD(awaiting_grace_period);
static LIST_HEAD(awaiting_record);
static DECLARE_DELAYED_WORK(closing_work, finish_closing);
static unsigned int request_count;
static u64 last_id;

struct relgate_request *relgate_request_find(u64 id)
{
	struct relgate_request *request;

	lockdep_assert_held(&relgate_lock);
	hash_for_each_possible(open_requests, request, by_id, id)
		if (request->id == id)
			return request;
	return NULL;
}

/*
 * The recorder writes the record to the ring for RELGATE_EVENT_CLOSED. OPEN and
 * CLOSING events write nothing, so their record.kind is unused.
 */
static struct relgate_event make_event(const struct relgate_request *request,
				       enum relgate_event_kind kind)
{
	return (struct relgate_event){
		.kind = kind,
		.cgroup = request->cgroup,
		.record.kind = RELGATE_RECORD_CLOSED,
		.record.request = request->id,
		.record.count = request->grant_count,
	};
}

static int parse_sandbox_cgroup(u64 *id, struct genl_info *info)
{
	const struct nlattr *fd = info->attrs[RELGATE_A_CGROUP_FD];
	struct cgroup *cgrp;
	bool is_sandbox;

	if (!fd)
		return 0;
	cgrp = cgroup_get_from_fd(nla_get_u32(fd));
	if (IS_ERR(cgrp))
		return relgate_reject(info, -EBADF,
				      "the fd is not a cgroup2 directory");
	is_sandbox = cgrp->level == RELGATE_SANDBOX_LEVEL &&
		     relgate_cgroup_is_within(cgrp, RELGATE_SANDBOXES_PATH);
	*id = cgroup_id(cgrp);
	cgroup_put(cgrp);
	if (!is_sandbox)
		return relgate_reject(info, -EINVAL,
				      "the cgroup is not a sandbox");
	return 0;
}

static void request_close(struct relgate_request *request)
{
	struct relgate_event event = make_event(request, RELGATE_EVENT_CLOSING);

	hash_del(&request->by_id);
	relgate_grants_revoke_request(request);
	relgate_emit_event(&event);
	list_add_tail(&request->closing_node, &awaiting_grace_period);
	mod_delayed_work(relgate_wq, &closing_work, 0);
}

static int reply_with_id(u64 id, struct genl_info *info)
{
	struct sk_buff *msg = relgate_message_new(info, RELGATE_CMD_OPEN,
						  nla_total_size_64bit(8));

	if (!msg)
		return -ENOMEM;
	if (nla_put_u64_64bit(msg, RELGATE_A_REQUEST, id, RELGATE_A_PAD)) {
		nlmsg_free(msg);
		return -EMSGSIZE;
	}
	return relgate_message_reply(msg, info);
}

int relgate_request_open(struct genl_info *info)
{
	struct relgate_request *request;
	struct relgate_event event;
	int err;

	if (request_count == RELGATE_MAX_REQUESTS)
		return relgate_reject(info, -EMFILE, "too many open requests");
	request = kzalloc(sizeof(*request), GFP_KERNEL);
	if (!request)
		return -ENOMEM;
	INIT_LIST_HEAD(&request->leases);
	request->id = ++last_id;
	err = parse_sandbox_cgroup(&request->cgroup, info);
	if (!err) {
		event = make_event(request, RELGATE_EVENT_OPEN);
		err = relgate_emit_event_checked(&event, info->extack);
	}
	if (err) {
		kfree(request);
		return err;
	}
	hash_add(open_requests, &request->by_id, request->id);
	request_count++;
	relgate_counter_add(RELGATE_COUNTER_REQUESTS, 1);

	/* If the monitor never learns the id, it cannot close the request. */
	err = reply_with_id(request->id, info);
	if (err)
		request_close(request);
	return err;
}

int relgate_request_close(struct genl_info *info)
{
	struct relgate_request *request;
	u64 id;

	if (GENL_REQ_ATTR_CHECK(info, RELGATE_A_REQUEST))
		return -EINVAL;
	id = nla_get_u64(info->attrs[RELGATE_A_REQUEST]);
	request = relgate_request_find(id);
	if (!request)
		return relgate_reject(info, -ESRCH, "the request is not open");
	request_close(request);
	return 0;
}

void relgate_requests_close_all(void)
{
	struct relgate_request *request;
	struct hlist_node *next;
	unsigned int bucket;

	hash_for_each_safe(open_requests, bucket, next, request, by_id)
		request_close(request);
}

static void request_free(struct relgate_request *request)
{
	list_del(&request->closing_node);
	request_count--;
	relgate_counter_add(RELGATE_COUNTER_REQUESTS, -1);
	kfree(request);
}

/*
 * Returns false if the write must be retried. With no recorder, or with the
 * gate off, no reader is waiting and the record is skipped.
 */
static bool write_closing_record(const struct relgate_request *request)
{
	struct relgate_event event = make_event(request, RELGATE_EVENT_CLOSED);

	return relgate_emit_event(&event) == RELGATE_MARK_DONE ||
	       !relgate_count_recorders() ||
	       relgate_get_state() == RELGATE_STATE_OFF;
}

static void finish_closing(struct work_struct *work)
{
	struct relgate_request *request, *next;
	LIST_HEAD(batch);

	mutex_lock(&relgate_lock);
	list_splice_init(&awaiting_grace_period, &batch);
	mutex_unlock(&relgate_lock);

	/*
	 * Expedited, because the user's response does not end until this does.
	 */
	if (!list_empty(&batch))
		synchronize_rcu_expedited();

	mutex_lock(&relgate_lock);
	list_splice_tail(&batch, &awaiting_record);
	list_for_each_entry_safe(request, next, &awaiting_record,
				 closing_node) {
		if (!write_closing_record(request)) {
			queue_delayed_work(relgate_wq, &closing_work,
					   RETRY_DELAY);
			break;
		}
		request_free(request);
		cond_resched();
	}
	mutex_unlock(&relgate_lock);
}

/* The gate is off by now, so one more pass frees them all. */
void relgate_requests_exit(void)
{
	cancel_delayed_work_sync(&closing_work);
	finish_closing(NULL);
}

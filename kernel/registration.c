// SPDX-License-Identifier: GPL-2.0-only
/*
 * Registration of the processes that may use the gate: the monitor, which opens
 * and closes requests, and callout and dispatch, which get grants.
 */
#include <linux/pid.h>
#include <linux/sched/signal.h>

#include "grant.h"

/*
 * Processes are compared by struct pid, so a reused pid number never matches.
 */
struct registered_process {
	struct pid *pid;
	struct wait_queue_entry exit_waiter;
};

static struct registered_process processes[RELGATE_PROCESS_MONITOR + 1];

static void on_reap_work(struct work_struct *work)
{
	mutex_lock(&relgate_lock);
	relgate_processes_reap();
	mutex_unlock(&relgate_lock);
}

static DECLARE_WORK(reap_work, on_reap_work);

/* Called from the pidfd wait queue, in atomic context. */
static int on_process_exit(struct wait_queue_entry *entry, unsigned int mode,
			   int flags, void *key)
{
	queue_work(relgate_wq, &reap_work);
	return 0;
}

static bool has_exited(struct pid *pid)
{
	struct task_struct *task;
	bool exited;

	rcu_read_lock();
	task = pid_task(pid, PIDTYPE_TGID);
	exited = !task ||
		 (READ_ONCE(task->exit_state) && thread_group_empty(task));
	rcu_read_unlock();
	return exited;
}

static void register_process(unsigned int index, struct pid *pid)
{
	struct registered_process *process = &processes[index];

	process->pid = get_pid(pid);
	init_waitqueue_func_entry(&process->exit_waiter, on_process_exit);
	add_wait_queue(&pid->wait_pidfd, &process->exit_waiter);
	/* The process may have exited before the waiter was added. */
	queue_work(relgate_wq, &reap_work);
}

static void unregister_process(unsigned int index)
{
	struct registered_process *process = &processes[index];

	lockdep_assert_held(&relgate_lock);
	if (!process->pid)
		return;
	remove_wait_queue(&process->pid->wait_pidfd, &process->exit_waiter);
	put_pid(process->pid);
	process->pid = NULL;
	if (index == RELGATE_PROCESS_MONITOR)
		relgate_requests_close_all();
	else
		relgate_grants_revoke_process(index);
}

void relgate_processes_clear(void)
{
	unsigned int index;

	for (index = 0; index < ARRAY_SIZE(processes); index++)
		unregister_process(index);
}

void relgate_processes_reap(void)
{
	unsigned int index;

	for (index = 0; index < ARRAY_SIZE(processes); index++) {
		if (!processes[index].pid || !has_exited(processes[index].pid))
			continue;
		if (index == RELGATE_PROCESS_MONITOR)
			relgate_processes_clear();
		else
			unregister_process(index);
	}
}

/*
 * On a sealed node, root is not trusted: the caller must be in the agent's
 * cgroup, which the LSM guards let no outside process join.
 */
static bool is_current_eligible(void)
{
	bool is_inside;

	if (relgate_get_state() != RELGATE_STATE_SEALED)
		return true;
	rcu_read_lock();
	is_inside = relgate_cgroup_is_within(task_dfl_cgroup(current),
					     RELGATE_AGENT_PATH);
	rcu_read_unlock();
	return is_inside;
}

bool relgate_process_is_current(unsigned int index)
{
	return processes[index].pid == task_tgid(current) &&
	       is_current_eligible();
}

pid_t relgate_process_get_pid(unsigned int index)
{
	return pid_vnr(processes[index].pid);
}

int relgate_process_claim_monitor(struct genl_info *info)
{
	if (!is_current_eligible())
		return relgate_reject(info, -EPERM,
				      "sealed: caller is outside the agent");
	relgate_processes_reap();
	if (!processes[RELGATE_PROCESS_MONITOR].pid)
		register_process(RELGATE_PROCESS_MONITOR, task_tgid(current));
	else if (!relgate_process_is_current(RELGATE_PROCESS_MONITOR))
		return relgate_reject(info, -EBUSY,
				      "another monitor is running");
	/* The recorder may have been loaded since the policy was set. */
	relgate_emit_state(relgate_get_state());
	return 0;
}

/*
 * Returns a reference to the pid, or NULL. Only a child is safe to name by
 * number, because its number cannot be reused until the caller reaps it.
 */
static struct pid *get_self_or_child(pid_t pid_number)
{
	struct task_struct *task;
	struct pid *pid = NULL;

	rcu_read_lock();
	task = pid_task(find_vpid(pid_number), PIDTYPE_TGID);
	if (task &&
	    (same_thread_group(task, current) ||
	     same_thread_group(rcu_dereference(task->real_parent), current)))
		pid = get_pid(task_tgid(task));
	rcu_read_unlock();
	return pid;
}

int relgate_process_register(struct genl_info *info)
{
	unsigned int index;
	struct pid *pid;

	if (GENL_REQ_ATTR_CHECK(info, RELGATE_A_PARTY) ||
	    GENL_REQ_ATTR_CHECK(info, RELGATE_A_PID))
		return -EINVAL;
	index = nla_get_u8(info->attrs[RELGATE_A_PARTY]);
	relgate_processes_reap();
	if (processes[index].pid)
		return relgate_reject(info, -EBUSY,
				      "a live process is already registered");
	pid = get_self_or_child(nla_get_u32(info->attrs[RELGATE_A_PID]));
	if (!pid)
		return relgate_reject(info, -ECHILD,
				      "pid is not the monitor or its child");
	register_process(index, pid);
	put_pid(pid);
	return 0;
}

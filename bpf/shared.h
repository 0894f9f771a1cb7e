/* SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause */
/*
 * Maps and helpers that the recorder and the guards share. There are no global
 * variables: libbpf maps those writable, which prevents freezing their map.
 */
#ifndef BPF_SHARED_H
#define BPF_SHARED_H

#include <stdbool.h>

#include <linux/bpf.h>
#include <linux/errno.h>

#include <bpf/bpf_core_read.h>
#include <bpf/bpf_helpers.h>
#include <bpf/bpf_tracing.h>

#include <uapi/relgate_record.h>

#include "kernel_types.h"

/**
 * return_error() - produce an LSM return value that the verifier can bound
 * @error: a negative errno
 *
 * The barrier stops the compiler from turning the caller's branch into
 * arithmetic, whose range the verifier cannot track.
 *
 * Return: @error.
 */
static __always_inline int return_error(int error)
{
	barrier();
	return error;
}

/*
 * The ring of struct relgate_record that front reads. The loader sets its size.
 */
struct {
	__uint(type, BPF_MAP_TYPE_RINGBUF);
	__uint(max_entries, 4096);
} records __weak SEC(".maps");

/* The enum relgate_state of the module's last RELGATE_EVENT_STATE. */
struct {
	__uint(type, BPF_MAP_TYPE_ARRAY);
	__uint(max_entries, 1);
	__type(key, __u32);
	__type(value, __u32);
} gate_state __weak SEC(".maps");

/* Maps a sandbox's cgroup id to the id of its open request. */
struct {
	__uint(type, BPF_MAP_TYPE_HASH);
	__uint(map_flags, BPF_F_NO_PREALLOC);
	__uint(max_entries, RELGATE_MAX_REQUESTS);
	__type(key, __u64);
	__type(value, __u64);
} sandboxes __weak SEC(".maps");

struct denial_totals {
	__u64 attempts; /* denials that had a destination address */
	__u64 unrecorded; /* denials that get no DENIED record */
};

/* Maps the id of a request with a sandbox to its totals, until it is closed. */
struct {
	__uint(type, BPF_MAP_TYPE_HASH);
	__uint(map_flags, BPF_F_NO_PREALLOC);
	__uint(max_entries, RELGATE_MAX_REQUESTS);
	__type(key, __u64);
	__type(value, struct denial_totals);
} request_totals __weak SEC(".maps");

/*
 * Per sandbox slot, the count of denials that belong to no request. These are a
 * backend's, since a backend outlives requests. The agent maps it read-only.
 */
struct {
	__uint(type, BPF_MAP_TYPE_ARRAY);
	__uint(map_flags, BPF_F_MMAPABLE);
	__uint(max_entries, RELGATE_MAX_SANDBOXES);
	__type(key, __u32);
	__type(value, __u64);
} backend_denials __weak SEC(".maps");

/**
 * find_backend_denials() - find the current sandbox's backend counter
 *
 * Return: the counter, or NULL if the current uid is not a sandbox's.
 */
static __always_inline __u64 *find_backend_denials(void)
{
	const __u32 slot =
		(__u32)bpf_get_current_uid_gid() - RELGATE_FIRST_SANDBOX_UID;

	return bpf_map_lookup_elem(&backend_denials, &slot);
}

/*
 * Task tags. Root can move a task to another cgroup, but cannot remove these.
 */
enum tag {
	TAG_GRANTED = 1, /* on a group leader: the process has had a grant */
	TAG_CONFINED = 2, /* created in a sandbox */
	TAG_PRIVATE = 4, /* created in the agent or a sandbox, once sealed */
};

struct {
	__uint(type, BPF_MAP_TYPE_TASK_STORAGE);
	__uint(map_flags, BPF_F_NO_PREALLOC);
	__type(key, int);
	__type(value, __u32);
} task_tags __weak SEC(".maps");

/**
 * get_tags() - read a task's tags
 * @task: the task
 *
 * Return: a mask of enum tag.
 */
static __always_inline __u32 get_tags(struct task_struct *task)
{
	const __u32 *tags = bpf_task_storage_get(&task_tags, task, NULL, 0);

	return tags ? *tags : 0;
}

/**
 * add_tags() - set tags on a task
 * @task: the task
 * @new_tags: a mask of enum tag
 *
 * Return: false if the task storage cannot be allocated.
 */
static __always_inline bool add_tags(struct task_struct *task, __u32 new_tags)
{
	__u32 *tags = bpf_task_storage_get(&task_tags, task, NULL,
					   BPF_LOCAL_STORAGE_GET_F_CREATE);

	if (!tags)
		return false;
	__sync_fetch_and_or(tags, new_tags);
	return true;
}

/**
 * is_gate_state() - test the state of the gate
 * @expected: the state to compare with
 *
 * Return: true if the module last reported @expected.
 */
static __always_inline bool is_gate_state(enum relgate_state expected)
{
	const __u32 *state = bpf_map_lookup_elem(&gate_state, &(__u32){ 0 });

	return state && *state == expected;
}

/**
 * get_current_request() - find the request of the current task's sandbox
 *
 * Return: a pointer to the open request's id, or NULL.
 */
static __always_inline const __u64 *get_current_request(void)
{
	const __u64 cgroup =
		bpf_get_current_ancestor_cgroup_id(RELGATE_SANDBOX_LEVEL);

	return cgroup ? bpf_map_lookup_elem(&sandboxes, &cgroup) : NULL;
}

enum cgroup_class {
	CGROUP_OUTSIDE,
	CGROUP_AGENT,
	CGROUP_SANDBOX,
};

/* Exceeds the depth of the agent's cgroup tree, which apps cannot extend. */
#define MAX_CGROUP_DEPTH 16
#define NAME_SIZE 16

/**
 * is_named() - compare the name of a kernfs node
 * @node: the node
 * @expected: the name
 * @size: the size of @expected with its NUL, at most NAME_SIZE
 *
 * Return: true if they are equal.
 */
static __always_inline bool is_named(const struct kernfs_node *node,
				     const char *expected, int size)
{
	char name[NAME_SIZE] = { 0 };
	int difference = 0;

	bpf_probe_read_kernel_str(name, sizeof(name),
				  BPF_CORE_READ(node, name));
	for (int i = 0; i < size; i++)
		difference |= name[i] ^ expected[i];
	return !difference;
}

#define IS_NAMED(node, literal) is_named(node, literal, sizeof(literal))

/**
 * classify_cgroup_node() - locate a cgroup2 directory or file
 * @node: its kernfs node
 *
 * This compares names, not ids, because a restarted agent recreates its
 * cgroups.
 *
 * Return: whether @node is in a sandbox, elsewhere in the agent, or outside.
 */
static __always_inline enum cgroup_class
classify_cgroup_node(const struct kernfs_node *node)
{
	const struct kernfs_node *first = NULL, *second = NULL;

	for (int depth = 0; depth < MAX_CGROUP_DEPTH; depth++) {
		const struct kernfs_node *parent = BPF_CORE_READ(node, parent);

		if (!parent)
			break;
		second = first;
		first = node;
		node = parent;
	}
	if (!first || !IS_NAMED(first, RELGATE_CGROUP_AGENT))
		return CGROUP_OUTSIDE;
	return second && IS_NAMED(second, RELGATE_CGROUP_SANDBOXES) ?
		       CGROUP_SANDBOX :
		       CGROUP_AGENT;
}

/**
 * classify_task_cgroup() - locate a task's cgroup
 * @task: the task
 *
 * Return: as for classify_cgroup_node().
 */
static __always_inline enum cgroup_class
classify_task_cgroup(struct task_struct *task)
{
	return classify_cgroup_node(task->cgroups->dfl_cgrp->kn);
}

#endif

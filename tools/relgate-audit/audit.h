/* SPDX-License-Identifier: Apache-2.0 */
/*
 * relgate-audit: the system state, from bpftool and the kernel, and its checks.
 */
#ifndef AUDIT_H
#define AUDIT_H

#include <linux/bpf.h>

#include "lib/gate/gate.h"
#include "lib/gate/recorder.h"

#define TAG_TEXT_SIZE (2 * BPF_TAG_SIZE + 1)

struct shipped_program {
	char name[BPF_OBJ_NAME_LEN];
	enum bpf_prog_type type;
	enum bpf_attach_type attach_type;
	int hook; /* a guard's function, as an id in the kernel's BTF */
	/* By SHA-1, and by the SHA-256 that replaces it in Linux 6.18. */
	char tags[2][TAG_TEXT_SIZE];
};

/**
 * is_guard() - distinguish a guard from the recorder's programs
 * @program: a shipped program
 *
 * Return: whether @program is attached to an LSM hook or a kernel function.
 */
static inline bool is_guard(const struct shipped_program *program)
{
	return program->type == BPF_PROG_TYPE_LSM ||
	       program->type == BPF_PROG_TYPE_TRACING;
}

struct shipped {
	struct shipped_program programs[RELGATE_MAX_LINKS];
	size_t count;
};

/**
 * shipped_read() - compute the tags and hooks of this build's programs
 * @out: output
 *
 * Nothing is loaded into the kernel.
 *
 * Return: 0 or a negative errno.
 */
int shipped_read(struct shipped *out);

struct system_state {
	const char *policy_path;
	bool must_be_sealed;
	struct rg_gate *gate; /* NULL, and the rest zero, without the module */
	struct rg_gate_status status;
	struct shipped shipped;
	/* What "bpftool prog", "link" and "map" show. */
	json_t *programs;
	json_t *links;
	json_t *maps;
};

/**
 * system_state_read() - query the module and bpftool
 * @system: has the options set, and the rest zero; free it after a failure too
 *
 * Return: 0, also if the module is not loaded; -EPERM unless root; or another
 * negative errno.
 */
int system_state_read(struct system_state *system);

/**
 * system_state_free() - release what system_state_read() acquired
 * @system: the state
 */
void system_state_free(struct system_state *system);

/**
 * read_first_line() - read the first line of a procfs or sysfs file
 * @path: the file
 *
 * Return: a string that the caller frees; "" if the file cannot be read.
 */
char *read_first_line(const char *path);

/**
 * read_process_cgroup() - read the cgroup2 path of a process
 * @pid: the process
 *
 * Return: a string that the caller frees; "" if it cannot be read.
 */
char *read_process_cgroup(pid_t pid);

/**
 * get_json_text() - get a string member of a JSON object
 * @object: the object, or NULL
 * @key: the member
 *
 * Return: the borrowed string, or "" if there is none.
 */
const char *get_json_text(const json_t *object, const char *key);

/*
 * A check that passes returns 0 and appends what it observed to @evidence. One
 * that fails returns a negative errno, with its finding in rg_get_error().
 */
typedef int check_function(const struct system_state *system,
			   struct rg_buf *evidence);

/* check_gate.c */
check_function check_module, check_state, check_policy, check_devices,
	check_callout, check_dispatch, check_swap, check_cores;
/* check_bpf.c */
check_function check_recorder, check_tracepoint, check_guards, check_ftrace,
	check_maps, check_pins, check_foreign_bpf;
/* check_seal.c */
check_function check_sealed, check_pcr, check_frozen, check_bypass_paths,
	check_root;

#endif

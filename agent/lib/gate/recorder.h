/* SPDX-License-Identifier: Apache-2.0 */
/* Loading the BPF programs, and reading their ring. */
#ifndef RELGATE_GATE_RECORDER_H
#define RELGATE_GATE_RECORDER_H

#include <uapi/relgate_record.h>

#include "lib/base/base.h"

/* Holds each map, and each attached program's link, under its name. */
#define RG_RECORDER_PINS "/sys/fs/bpf/relgate"

/* In bytes. A ring's size is a power of two. */
#define RG_RING_DEFAULT (256 << 10)
#define RG_RING_SMALLEST 4096

/**
 * rg_recorder_get_object() - get the BPF object that is embedded in this build
 *
 * Return: its ELF bytes, which are static.
 */
struct rg_span rg_recorder_get_object(void);

/**
 * rg_recorder_waits_for_seal() - check when a program is attached
 * @program: its name
 *
 * Attaching and detaching an LSM program is slow, so those that act only on a
 * sealed node are not attached earlier.
 *
 * Return: true if the seal attaches it; false if loading does.
 */
bool rg_recorder_waits_for_seal(const char *program);

/**
 * rg_recorder_load() - load, attach and pin the recorder and the guards
 *
 * Does nothing if this build's programs are already in place, and replaces an
 * incomplete load or another build's.
 *
 * Return: 0, -ENOENT if the module is not loaded, or another negative errno.
 */
int rg_recorder_load(void);

/**
 * rg_recorder_load_sized() - like rg_recorder_load(), with a chosen ring size
 * @ring_size: a power of two, at least RG_RING_SMALLEST
 *
 * Return: as for rg_recorder_load().
 */
int rg_recorder_load_sized(uint32_t ring_size);

/**
 * rg_recorder_unload() - unpin everything, and wait for the programs to go
 *
 * Afterwards they no longer keep the module loaded.
 *
 * Return: 0, -EBUSY if a program is still referenced after 30 seconds, or
 * another negative errno.
 */
int rg_recorder_unload(void);

struct rg_ring;

/**
 * rg_ring_open() - map the recorder's ring
 * @ring: receives the reader, to be freed with rg_ring_close()
 * @handle: called for each record. A request's CLOSED record is its last.
 * @user_data: the first argument of @handle
 *
 * Only opening needs privilege.
 *
 * Return: 0 or a negative errno.
 */
int rg_ring_open(struct rg_ring **ring,
		 void (*handle)(void *user_data, const struct relgate_record *),
		 void *user_data);

/**
 * rg_ring_get_fd() - get the descriptor to poll
 * @ring: the reader
 *
 * Return: a borrowed descriptor, readable while the ring has records.
 */
int rg_ring_get_fd(const struct rg_ring *ring);

/**
 * rg_ring_drain() - handle a bounded batch of records, without blocking
 * @ring: the reader
 *
 * Return: 0, or -EPROTO for a record of another size or version.
 */
int rg_ring_drain(struct rg_ring *ring);

/**
 * rg_ring_close() - unmap the ring
 * @ring: the reader, or NULL
 */
void rg_ring_close(struct rg_ring *ring);

/**
 * rg_backend_denials_open() - map the backends' denial counters, read-only
 *
 * Needs root. The mapping lasts as long as the process.
 *
 * Return: 0 or a negative errno.
 */
int rg_backend_denials_open(void);
/**
 * rg_backend_denials_read() - read one sandbox slot's denial counter
 * @slot: below RELGATE_MAX_SANDBOXES
 *
 * Return: the attempts that the kernel has denied the backends in @slot since
 * the recorder was loaded.
 */
uint64_t rg_backend_denials_read(unsigned int slot);

#endif

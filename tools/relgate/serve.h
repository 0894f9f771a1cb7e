/* SPDX-License-Identifier: Apache-2.0 */
/* "relgate serve": a process for each local connection. */
#ifndef RELGATE_SERVE_H
#define RELGATE_SERVE_H

#include "device.h"

#define MAX_CLIENTS 128

struct server {
	struct device device;
	const char *service;
	struct headers headers;
	char *directory; /* of the reports */
	uint64_t max_report_count; /* --keep */
	uint64_t max_age_days; /* --keep-days */
	uint64_t max_total_bytes; /* --keep-bytes */
};

/* serve_slots.c: the parent's functions, then those of a connection. */

struct slot;

/**
 * slots_new() - map the slots, in memory that forked processes share
 *
 * Return: the array, which is never freed.
 */
struct slot *slots_new(void);

/**
 * slots_acquire() - Find a slot for a connection that is waiting.
 * @slots: All slots.
 *
 * At MAX_CLIENTS it evicts a client that is idle or slow.
 *
 * Return: A slot that stays free until slot_set_pid(), or NULL if all are busy.
 */
struct slot *slots_acquire(struct slot *slots);

/**
 * slot_set_pid() - Assign a slot to a process.
 * @slot: From slots_acquire().
 * @pid: The connection's process.
 */
void slot_set_pid(struct slot *slot, pid_t pid);

/**
 * slots_release() - Free the slot of a process that was reaped.
 * @slots: All slots.
 * @pid: The process.
 */
void slots_release(struct slot *slots, pid_t pid);

/**
 * slots_terminate_all() - Send SIGTERM to each connection's process.
 * @slots: All slots.
 */
void slots_terminate_all(const struct slot *slots);

/**
 * slot_begin_phase() - Restart the count of time spent waiting for the client.
 * @slot: This connection's slot.
 * @is_idle: No request is in progress, so an eviction would fail none.
 */
void slot_begin_phase(struct slot *slot, bool is_idle);

/**
 * slot_wait() - Wait for the client, and allow an eviction meanwhile.
 * @slot: This connection's slot.
 * @fd: Its socket.
 * @events: POLLIN or POLLOUT.
 *
 * Return: 0 to retry the I/O, -EBUSY after an eviction, -ETIMEDOUT or -EINTR.
 */
int slot_wait(struct slot *slot, int fd, short events);

/* serve_client.c */

/**
 * is_loopback() - test for a loopback address
 * @address: IPv6, or IPv4-mapped
 *
 * Return: true for ::1 and 127.0.0.0/8.
 */
bool is_loopback(const struct in6_addr *address);

/**
 * client_serve() - serve a connection's requests until it ends
 * @server: the options
 * @slot: this connection's slot
 * @fd: a non-blocking socket
 */
void client_serve(const struct server *server, struct slot *slot, int fd);

/* serve_reports.c */

/**
 * reports_create_name() - make a unique file name that sorts by time
 *
 * Return: a string that the caller frees.
 */
char *reports_create_name(void);

/**
 * reports_check_capacity() - Check that a new request's report could be kept.
 * @server: Its directory and limits.
 *
 * Return: 0, or -ENOSPC if the evidence alone has reached --keep-bytes.
 */
int reports_check_capacity(const struct server *server);

/**
 * reports_save() - Save a report, and prune those past the limits.
 * @server: Its directory and limits.
 * @name: From reports_create_name().
 * @report: A finished report.
 * @is_cancelled: As in struct transfer. Then being incomplete is not evidence.
 *
 * Return: 0, or the error that kept @report from being saved.
 */
int reports_save(const struct server *server, const char *name,
		 const struct rg_report *report, bool is_cancelled);

#endif

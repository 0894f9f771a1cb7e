/* SPDX-License-Identifier: Apache-2.0 */
/*
 * Merges the kernel's, callout's and dispatch's records into a request's REL.
 *
 * This is the receiving half of "no record, no packet"; common/egress.h has the
 * sending half. Four orderings carry the guarantee.
 *
 * Start. callout and dispatch accept no call from a sandbox until
 * records_start() has sent them the start frame, and front sends that only when
 * the sandbox has a request. So every call has a REL to be recorded in.
 *
 * Cause before effect. A sender writes the event that explains a connection to
 * its record channel before it requests the grant, and the kernel issues the
 * grant only once its own record is in the BPF ring. front queues the ring's
 * records, and moves them into the REL only after it has read every channel to
 * its current end. So a grant's entry never precedes its explanation.
 *
 * Back-pressure. front reads a channel only while the user's connection has
 * capacity. A slow user thus fills the channel, and the sender then sends
 * nothing more for that request. The ring is shared by all requests, so it is
 * always drained; the queue of its records stays bounded because a sender with
 * a full channel requests no grant.
 *
 * End. The summary is signed only after the kernel's RELGATE_RECORD_CLOSED,
 * after which the request gets no grant, and after each channel's
 * RG_MSG_RECORDS_END with the right event count. If a channel fails instead,
 * the sandbox is destroyed and the signed summary states the gap. So a summary
 * without a gap proves that the REL is complete.
 */
#ifndef AGENT_FRONT_RECORDS_H
#define AGENT_FRONT_RECORDS_H

#include "lib/base/base.h"

struct request;

/**
 * records_init() - start reading the kernel's BPF ring
 *
 * Call as root.
 *
 * Return: 0, -ENOMEM, or the error of rg_ring_open().
 */
int records_init(void);

/**
 * records_start() - let callout and dispatch accept the app's calls
 * @request: a request that has just been assigned its sandbox
 */
void records_start(struct request *request);

/**
 * records_advance() - move the available events into the REL
 * @request: a request that has a sandbox
 *
 * Return: true once the sandbox's last event is in the REL.
 */
bool records_advance(struct request *request);

/**
 * records_flush_before_exit() - send the events that the channels hold now
 * @request: a request that has a sandbox; it cannot continue afterwards
 *
 * Does not block, so a user who is not reading may not get them all.
 */
void records_flush_before_exit(struct request *request);

/**
 * records_append() - add one of front's own events to the REL, and send it
 * @request: the request
 * @event: the encoded event
 */
void records_append(struct request *request, struct rg_span event);

/**
 * records_encode_summary() - encode the summary of a complete REL
 * @request: the request, which must still have its sandbox if it had one
 * @out: the buffer to append to
 */
void records_encode_summary(const struct request *request, struct rg_buf *out);

#endif

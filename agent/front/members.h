/* SPDX-License-Identifier: Apache-2.0 */
/*
 * front's state of the ensemble, which dispatch forms and verifies. On the
 * leader, front adds the followers' bundles to each request's REL.
 */
#ifndef AGENT_FRONT_MEMBERS_H
#define AGENT_FRONT_MEMBERS_H

#include "lib/base/cbor.h"

#include "refusal.h"

struct request;
struct sandbox;

/**
 * members_init() - open the IPC socket to dispatch, if dispatch is running
 */
void members_init(void);

/**
 * members_handle_joined() - handle RG_MSG_JOINED
 * @in: the message's fields
 *
 * Return: 0 or -EBADMSG.
 */
int members_handle_joined(struct rg_cbor_reader *in);

/**
 * members_is_formed() - check whether every member is verified and linked
 *
 * Return: true once RG_MSG_JOINED has arrived.
 */
bool members_is_formed(void);

/**
 * members_get_refusal() - check that the ensemble lets this node serve users
 *
 * Return: REFUSAL_NONE outside an ensemble, and on a leader whose members are
 * valid. Otherwise REFUSAL_ENSEMBLE, with rg_get_error() set.
 */
enum refusal members_get_refusal(void);

/**
 * members_admit_request() - check the members for a request, and record them
 * @request: a request whose channel is open
 *
 * Return: true if the node is in no ensemble, or if every follower is valid at
 * the request's time and log revision; the REL then has their bundles.
 * Otherwise false, with rg_get_error() set.
 */
bool members_admit_request(struct request *request);

/**
 * members_send_own_bundle() - in an ensemble, send dispatch this node's bundle
 * @bundle: the newest bundle
 */
void members_send_own_bundle(struct rg_span bundle);

/**
 * members_send_inbound_link() - pass a decrypted member link to dispatch
 * @fd: dispatch's end of the link, which is closed once it is sent
 */
void members_send_inbound_link(int fd);

/**
 * members_get_denial_count() - get the sum of the followers' backend denials
 *
 * Return: the sum as of the last poll or ping; 0 except on a leader.
 */
uint64_t members_get_denial_count(void);

/**
 * members_poll_denials() - refresh members_get_denial_count() for a request
 * @sandbox: enters DENIALS_COMPLETE once every follower has replied
 */
void members_poll_denials(const struct sandbox *sandbox);

#endif

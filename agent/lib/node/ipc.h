/* SPDX-License-Identifier: Apache-2.0 */
/* Typed messages and descriptors between the agent's processes. */
#ifndef RELGATE_NODE_IPC_H
#define RELGATE_NODE_IPC_H

#include <event2/event.h>

#include <uapi/relgate.h>

#include "lib/base/cbor.h"
#include "lib/policy/cgroup_paths.h"

#define RG_RUNTIME_DIRECTORY "/run/relgate"
/* The canonical policy, whose digest must be the kernel's. */
#define RG_POLICY_PATH RG_RUNTIME_DIRECTORY "/policy.json"
/* Identifies the ensemble that the node has joined since it booted. */
#define RG_ROSTER_PATH RG_RUNTIME_DIRECTORY "/roster"
/* Contains "1" while the node is draining. */
#define RG_DRAINING_PATH RG_RUNTIME_DIRECTORY "/draining"
/* The file's size is the number of failed seals. */
#define RG_SEAL_FAILURES_PATH RG_RUNTIME_DIRECTORY "/seal-failures"
/* The parts of the log whose tiles dispatch needs, for a restarted scout. */
#define RG_BRANCHES_PATH RG_RUNTIME_DIRECTORY "/branches"
/* The monitor's socket for "relgatectl run". */
#define RG_CONTROL_PATH RG_RUNTIME_DIRECTORY "/control"
/* Written by callout, and read by "relgatectl policy learn". */
#define RG_OBSERVED_TOOLS_PATH RG_RUNTIME_DIRECTORY "/observed-tools"

#define RG_IPC_MESSAGE_MAX (1024 * 1024)
#define RG_IPC_MESSAGE_MAX_FDS 4

/*
 * Each comment reads "sender -> receiver: payload". A payload is a sequence of
 * CBOR items, with any descriptors in braces. A request ID is the kernel's.
 */
enum rg_ipc_message_type {
	/*
	 * any child -> monitor: bytes (callout's CA in PEM, otherwise empty).
	 * monitor -> front: no payload. Sent once every child is ready.
	 */
	RG_MSG_READY,
	/* any child -> monitor: error message. Sent as the child exits. */
	RG_MSG_FAILED,

	/* front -> monitor: app name. Requests one sandbox. */
	RG_MSG_SPAWN,
	/* front -> monitor: request ID. Kills the sandbox. */
	RG_MSG_DESTROY,
	/*
	 * monitor -> front: request ID, app name {unconnected socket in the
	 * sandbox, record channels}. Answers RG_MSG_SPAWN.
	 */
	RG_MSG_SANDBOX,
	/* monitor -> front: app name, error message. Answers RG_MSG_SPAWN. */
	RG_MSG_SPAWN_FAILED,
	/*
	 * monitor -> front: request ID, "" {socket to relgatectl, record
	 * channels}. Announces the sandbox of a "relgatectl run".
	 */
	RG_MSG_LOCAL_SANDBOX,
	/*
	 * monitor -> front or relgatectl: request ID, exit status, description
	 * of the memory limit that killed the sandbox or "".
	 */
	RG_MSG_EXITED,
	/* front -> monitor: request ID. A warm sandbox now serves a user. */
	RG_MSG_SERVING,
	/*
	 * front -> monitor: request ID. The app listens, so its memory can be
	 * measured. Sent for the first few starts of each app.
	 */
	RG_MSG_LISTENING,
	/*
	 * monitor -> front: maximum of open requests, maximum of those that
	 * wait for their app to listen, maximum of other connections.
	 */
	RG_MSG_CAPACITY,
	/* monitor -> front: a restart count for each process, then each app. */
	RG_MSG_RESTARTS,
	/* monitor -> scout: no payload. dispatch has restarted. */
	RG_MSG_RESEND_WORKERS,

	/*
	 * monitor -> front: app name, sandbox slot of its backend. Sent before
	 * the backend serves.
	 */
	RG_MSG_BACKEND,
	/* monitor -> front: app name, 1 if its backend listens or else 0. */
	RG_MSG_BACKEND_READINESS,

	/* monitor -> front: {the output of relgate-audit}. */
	RG_MSG_AUDIT,

	/*
	 * monitor -> callout or dispatch: request ID, app name or ""
	 * {listener in the sandbox, record channel}.
	 */
	RG_MSG_OPEN_REQUEST,
	/* monitor -> callout or dispatch: request ID. The sandbox is gone. */
	RG_MSG_CLOSE_REQUEST,
	/* callout or dispatch -> monitor: request ID, bytes in use for it. */
	RG_MSG_MEMORY_CHARGE,

	/* keys -> front: key ID, expiry, log size, log root, bundle. */
	RG_MSG_BUNDLE,
	/* front -> keys: tag, encoded wrap. The reply repeats the tag. */
	RG_MSG_UNWRAP,
	/* keys -> front: tag, struct rg_request_secrets as bytes. */
	RG_MSG_UNWRAPPED,
	/* front -> keys: tag, encoded summary. At most once for each unwrap. */
	RG_MSG_SIGN,
	/* keys -> front: tag, COSE_Sign1 as bytes. */
	RG_MSG_SIGNED,
	/* front -> keys: digest of an opened wrap that will have no summary. */
	RG_MSG_FORGET,
	/* front -> keys: tag, encoded wrap. Sent instead of RG_MSG_UNWRAP. */
	RG_MSG_DECLINE,
	/* keys -> front: tag, NACK frame as bytes. */
	RG_MSG_DECLINED,
	/* keys -> front: tag, errno, error message. Replaces any reply. */
	RG_MSG_KEYS_REFUSED,

	/*
	 * keys -> scout: digests of the node's identity, firmware and software,
	 * number of bytes that a bundle has left for proofs.
	 */
	RG_MSG_REQUEST_PROOFS,
	/* scout -> keys: the proofs, as in a bundle. Sent when they change. */
	RG_MSG_PROOFS,
	/*
	 * scout -> dispatch: no payload. Starts a worker list, and discards an
	 * incomplete one.
	 */
	RG_MSG_WORKERS_BEGIN,
	/*
	 * scout -> dispatch: index of the gateway or member that listed a
	 * worker, the worker's address, port and bundle.
	 */
	RG_MSG_WORKER,
	/*
	 * scout -> dispatch: index of a source that has not yet answered this
	 * run of scout. dispatch keeps that source's previous workers.
	 */
	RG_MSG_WORKERS_KEEP,
	/*
	 * scout -> dispatch: level, index and hashes of a tile that a revision
	 * proof may need.
	 */
	RG_MSG_TILE,
	/* scout -> dispatch: no payload. The new list replaces the old one. */
	RG_MSG_WORKERS_END,

	/* front -> callout: name, value and commitment of a pushed secret. */
	RG_MSG_SECRET,
	/* callout -> front: name of a secret that callout read from a file. */
	RG_MSG_SECRET_STORED,
	/*
	 * front -> keys: a bundle's list of commitments, as bytes. Sent after
	 * each push.
	 */
	RG_MSG_SECRET_COMMITMENTS,

	/* front -> dispatch, in an ensemble: this node's newest bundle. */
	RG_MSG_OWN_BUNDLE,
	/* front -> dispatch: {a decrypted, unauthenticated member link}. */
	RG_MSG_INBOUND_LINK,
	/*
	 * dispatch -> front: log size at which the members were verified, their
	 * expiry.
	 */
	RG_MSG_MEMBERS_VALID,
	/* dispatch -> front, on a leader: rank, that member's new bundle. */
	RG_MSG_MEMBER_BUNDLE,
	/*
	 * front -> dispatch, on a leader: no payload. Polls the followers.
	 * dispatch -> front, also unsolicited: number of polls that all
	 * followers have answered, sum of their backends' denials.
	 */
	RG_MSG_MEMBER_DENIALS,
	/*
	 * dispatch -> monitor: this node's rank, roster digest.
	 * monitor -> front: this node's rank. The ensemble is formed.
	 */
	RG_MSG_JOINED,
	/*
	 * monitor -> dispatch: rank {listener on which the backend calls that
	 * member}.
	 */
	RG_MSG_MEMBER_PORT,
	/*
	 * dispatch -> monitor: no payload.
	 * monitor -> dispatch: {a socket in the backend's network namespace}.
	 */
	RG_MSG_BACKEND_SOCKET,

	/*
	 * relgatectl -> monitor: working directory, arguments, environment
	 * {stdin, stdout, stderr, socket for the REL}.
	 */
	RG_MSG_RUN,
	/* relgatectl -> monitor: number of a signal to send to the command. */
	RG_MSG_SIGNAL,
	/* monitor -> relgatectl: error message. Answers RG_MSG_RUN. */
	RG_MSG_RUN_REFUSED,

	/*
	 * The remaining types are frames on a request's record channel, which
	 * keeps them in order with the REL's events. Each frame starts with its
	 * type, as a CBOR integer.
	 */

	/*
	 * dispatch -> front: worker's endpoint, ticket of the bypass. Follows
	 * the attestation event that has the bypass's nonce.
	 */
	RG_MSG_BYPASS_ROUTE,
	/* callout or dispatch -> front: number of events. The last frame. */
	RG_MSG_RECORDS_END,
};

/* A received message, valid until its handler returns. */
struct rg_ipc_message {
	enum rg_ipc_message_type type;
	struct rg_cbor_reader fields;
	/* Closed after the handler returns, unless it sets them to -1. */
	int fds[RG_IPC_MESSAGE_MAX_FDS];
	size_t fd_count;
};

/**
 * rg_ipc_message_steal_fd() - take over one of a message's descriptors
 * @message: the message
 * @index: the descriptor's index
 *
 * Return: the descriptor, which the caller closes; or -1 if there is none.
 */
int rg_ipc_message_steal_fd(struct rg_ipc_message *message, size_t index);

/* One end of a SOCK_SEQPACKET socket pair. */
struct rg_ipc;

/**
 * rg_ipc_new() - start receiving messages from a socket
 * @base: the event loop
 * @fd: a SOCK_SEQPACKET socket, which the result owns
 * @handler: called with each message, and once with NULL after EOF, a socket
 *           error or a malformed packet. It may call rg_ipc_free().
 * @user_data: the handler's first argument
 *
 * Return: the endpoint, to be freed with rg_ipc_free(). Never NULL.
 */
struct rg_ipc *rg_ipc_new(struct event_base *base, int fd,
			  void (*handler)(void *user_data,
					  struct rg_ipc_message *),
			  void *user_data);

/**
 * rg_ipc_peek_once() - receive only the first message, and leave it queued
 * @ipc: an endpoint whose socket outlives this process
 *
 * A process that restarts with the same socket then gets that message again.
 */
void rg_ipc_peek_once(struct rg_ipc *ipc);

/**
 * rg_ipc_send() - send a message, or queue it if the socket is full
 * @ipc: the endpoint
 * @type: the message type
 * @fields: the payload, of at most RG_IPC_MESSAGE_MAX bytes; it is copied
 * @fds: descriptors to pass, which are closed once the message is sent
 * @fd_count: the length of @fds, at most RG_IPC_MESSAGE_MAX_FDS
 *
 * A send error shuts the socket down, so both ends' handlers get NULL.
 */
void rg_ipc_send(struct rg_ipc *ipc, enum rg_ipc_message_type type,
		 struct rg_span fields, const int *fds, size_t fd_count);

/**
 * rg_ipc_send_uint() - send a message whose payload is one integer
 * @ipc: the endpoint
 * @type: the message type
 * @value: the payload
 */
void rg_ipc_send_uint(struct rg_ipc *ipc, enum rg_ipc_message_type type,
		      uint64_t value);

/**
 * rg_ipc_get_queued_size() - get the size of the send queue
 * @ipc: the endpoint
 *
 * Return: the number of bytes not yet written to the socket.
 */
size_t rg_ipc_get_queued_size(const struct rg_ipc *ipc);

/**
 * rg_ipc_free() - close the socket, and discard the queued messages
 * @ipc: the endpoint, or NULL
 */
void rg_ipc_free(struct rg_ipc *ipc);

#endif

/* SPDX-License-Identifier: Apache-2.0 */
/*
 * The members of an ensemble, and the links between them.
 *
 * Each member sends to each other member on a link of its own: an exchange
 * whose request never ends, made under a member grant and encrypted to the
 * receiver's attested key. A link carries no response data, so a member sends
 * only on connections that it opened to a node that it validated.
 */
#ifndef AGENT_DISPATCH_ENSEMBLE_H
#define AGENT_DISPATCH_ENSEMBLE_H

#include "dispatch.h"

#define NONCE_SIZE 32

/* The order matters: ensemble_handle_message() dispatches by range. */
enum member_message_type {
	/* id: the sender's rank. bytes: the roster, then a nonce. */
	MEMBER_MESSAGE_HELLO,
	/* bytes: the nonce of a hello that claimed the receiver's rank. */
	MEMBER_MESSAGE_ECHO,
	/* In the next three, id is the sender's count of backend denials. */
	MEMBER_MESSAGE_READY, /* the sender has authenticated every link */
	MEMBER_MESSAGE_PING,
	MEMBER_MESSAGE_POLL_REPLY,
	MEMBER_MESSAGE_POLL, /* from the leader, at the end of a request */
	/* In the rest, id names a tunnel. */
	MEMBER_MESSAGE_OPEN,
	MEMBER_MESSAGE_DATA,
	MEMBER_MESSAGE_CREDIT, /* count: further bytes that may be sent */
	MEMBER_MESSAGE_END,
	MEMBER_MESSAGE_RESET,
};

/* A link's body is a sequence of frames, each with these fields in CBOR. */
struct member_message {
	enum member_message_type type;
	uint64_t id;
	uint64_t count;
	struct rg_span bytes;
};

/*
 * A link to this node. Anyone can open one and claim a rank. It is
 * authenticated once it echoes the nonce that this node encrypted to that
 * member.
 */
struct inbound_link {
	TAILQ_ENTRY(inbound_link) entry;
	struct rg_stream stream;
	struct rg_http *http;
	struct rg_buf frames;
	struct member *claimed_sender; /* NULL until its hello */
	uint8_t nonce[NONCE_SIZE]; /* from its hello */
};

struct member {
	unsigned int rank;
	struct worker *worker; /* its newest valid bundle */
	bool is_bundle_announced; /* front has that bundle */
	uint64_t denial_count;
	uint64_t reply_count; /* to this node's polls */
	uint8_t nonce[NONCE_SIZE]; /* sent encrypted to its request key */
	struct connection outbound_link;
	struct inbound_link *inbound_link; /* NULL until one is authenticated */
	bool is_ready; /* it has sent MEMBER_MESSAGE_READY */
	time_t last_message_time; /* by rg_get_monotonic_seconds() */
	LIST_HEAD(, tunnel) tunnels;
	uint64_t opened_tunnel_count;
};

/* ensemble.c */

extern struct ensemble {
	struct member members[RG_MEMBERS_MAX];
	struct member *local_member; /* NULL until every bundle is valid */
	struct rg_ipc *front;
	uint8_t roster[RG_DIGEST_SIZE]; /* digest of the members' names */
	bool is_committed; /* READY was sent: a link failure is now fatal */
	bool is_joined; /* every member has sent READY */
} ensemble;

/**
 * ensemble_init() - start forming the ensemble, while the process is root
 */
void ensemble_init(void);

/**
 * ensemble_handle_message() - handle a message from an inbound link
 * @link: authenticated or not
 * @message: the message
 *
 * Return: 0, or -EPROTO if @link must be closed.
 */
int ensemble_handle_message(struct inbound_link *link,
			    const struct member_message *message);

/**
 * ensemble_handle_link_failure() - report that a member is unreachable
 * @member: the other end of the link that failed with rg_get_error()
 *
 * Once ensemble.is_committed is set, this ends the process, and thereby the
 * agent.
 */
void ensemble_handle_link_failure(const struct member *member);

/* denials.c */

/**
 * denials_count_local() - count what the kernel has denied this node's backend
 *
 * Return: the count since the recorder was loaded.
 */
uint64_t denials_count_local(void);
/**
 * denials_poll_followers() - ask each follower for its count, on the leader
 */
void denials_poll_followers(void);

/**
 * denials_handle_message() - answer a poll, or pass a follower's count to front
 * @member: the authenticated sender
 * @message: from MEMBER_MESSAGE_READY to MEMBER_MESSAGE_POLL
 */
void denials_handle_message(struct member *member,
			    const struct member_message *message);

/* links.c */

/**
 * outbound_link_open() - connect to a member, and start the link's request
 * @member: has a valid bundle, and no open outbound link
 *
 * Return: 0, or an error of connection_open().
 */
int outbound_link_open(struct member *member);

/**
 * outbound_link_send() - send a message, unless the link is closed
 * @member: the receiver
 * @message: the message
 *
 * It never blocks. Each tunnel's credit bounds the bytes that can be queued.
 */
void outbound_link_send(struct member *member,
			const struct member_message *message);

/**
 * outbound_link_close() - close the link to a member, if it is open
 * @member: the receiver
 */
void outbound_link_close(struct member *member);

/**
 * inbound_link_open() - start reading a link that front has accepted
 * @fd: carries the decrypted request; the link takes ownership
 */
void inbound_link_open(int fd);

/**
 * inbound_links_echo_nonces() - echo the nonce of each link that claims a rank
 * @member: the claimed sender, which receives the echoes
 */
void inbound_links_echo_nonces(struct member *member);

/**
 * inbound_links_close_all() - close every inbound link
 */
void inbound_links_close_all(void);

/* tunnel.c */

/**
 * tunnels_handle_monitor_message() - receive a socket from the monitor
 * @message: a listener for one member's port, or an unconnected backend socket
 *
 * Return: 0, -EPROTO for an unexpected message, or -EBADMSG.
 */
int tunnels_handle_monitor_message(struct rg_ipc_message *message);

/**
 * tunnels_handle_message() - apply a message to its tunnel
 * @member: the authenticated sender
 * @message: MEMBER_MESSAGE_OPEN or a later type
 *
 * Return: 0, or -EPROTO if @member exceeded its credit.
 */
int tunnels_handle_message(struct member *member,
			   const struct member_message *message);

#endif

/* SPDX-License-Identifier: Apache-2.0 */
/* Netlink plumbing for the gate's commands and subscriptions. */
#ifndef RELGATE_GATE_NETLINK_H
#define RELGATE_GATE_NETLINK_H

#include <libmnl/libmnl.h>

#include "gate.h"

/* Holds any reply, and any request but a policy. */
#define GATE_BUFFER_SIZE 8192

struct rg_gate {
	struct mnl_socket *socket;
	uint16_t family;
	uint32_t state_group;
	uint32_t verdict_group;
	uint32_t sequence;
	_Alignas(struct nlmsghdr) char buffer[GATE_BUFFER_SIZE];
};

struct gate_attributes {
	const struct nlattr *by_type[RELGATE_A_MAX + 1];
};

/**
 * gate_init_message() - write the headers of a request
 * @gate: the connection, whose sequence number advances
 * @buffer: the memory to write to
 * @command: the command
 *
 * Return: the message, at the start of @buffer.
 */
struct nlmsghdr *gate_init_message(struct rg_gate *gate, void *buffer,
				   enum relgate_command command);

/**
 * gate_call() - send a request and read all its replies
 * @gate: the connection; its buffer is overwritten
 * @request: the request
 * @handle: called for each reply; may be NULL
 * @data: the second argument of @handle
 *
 * Return: 0, or the negative errno of the kernel's refusal or of the socket.
 */
int gate_call(struct rg_gate *gate, struct nlmsghdr *request, mnl_cb_t handle,
	      void *data);

/**
 * gate_parse_attributes() - index a message's attributes by type
 * @message: a generic netlink message
 * @out: receives pointers into @message, or NULL for absent attributes
 */
void gate_parse_attributes(const struct nlmsghdr *message,
			   struct gate_attributes *out);

/**
 * gate_get_bytes() - copy an attribute, truncated or zero-padded
 * @attribute: the attribute, or NULL for all zeros
 * @out: the destination
 * @size: the size of @out
 */
void gate_get_bytes(const struct nlattr *attribute, void *out, size_t size);

/**
 * gate_get_text() - copy an attribute as a terminated string
 * @attribute: the attribute, or NULL for ""
 * @out: the destination
 * @size: the size of @out
 */
void gate_get_text(const struct nlattr *attribute, char *out, size_t size);

/**
 * gate_get_number() - read an unsigned attribute of any width
 * @attribute: the attribute, or NULL
 *
 * Return: its value, or 0 if it is absent or has no integer's size.
 */
uint64_t gate_get_number(const struct nlattr *attribute);

#endif

/* SPDX-License-Identifier: Apache-2.0 */
/* Creating, listening on and accepting non-blocking sockets. */
#ifndef RELGATE_NET_SOCKET_H
#define RELGATE_NET_SOCKET_H

#include <event2/event.h>

#include "lib/base/address.h"

/*
 * Exclusive upper bound on the descriptors of sockets that these functions
 * create or accept. It reserves the higher descriptors for other uses.
 */
extern int rg_socket_fd_limit;

/**
 * rg_socket_create() - create a non-blocking, close-on-exec socket
 * @family: as for socket()
 * @type: as for socket()
 *
 * Return: the descriptor, or -1 with errno set, to EMFILE if the descriptor
 * would reach rg_socket_fd_limit. Does not set the error message.
 */
int rg_socket_create(int family, int type);

/**
 * rg_tcp_create_socket() - create a non-blocking TCP socket with TCP_NODELAY
 * @peer: selects the address family
 *
 * Return: the descriptor, or the negative errno of rg_socket_create().
 */
int rg_tcp_create_socket(const struct rg_endpoint *peer);

/**
 * rg_tcp_enable_keepalive() - enable keepalive probes and a 90-second user
 *   timeout
 * @fd: a TCP socket; sockets accepted from it inherit the options
 *
 * The connection then fails if the peer disappears or accepts no pending data.
 */
void rg_tcp_enable_keepalive(int fd);

/**
 * rg_tcp_listen() - create a listening TCP socket
 * @local: the unspecified IPv6 address also accepts IPv4, or only IPv4 on a
 *   system without IPv6
 *
 * Return: the descriptor, or the negative errno of socket(), bind() or
 * listen().
 */
int rg_tcp_listen(const struct rg_endpoint *local);

struct rg_listener;

/**
 * rg_listener_new() - accept connections from the event loop
 * @base: the event loop
 * @fd: a listening socket, which the listener now owns
 * @on_accept: takes ownership of each non-blocking socket; must not free the
 *   listener
 * @user_data: passed to @on_accept
 *
 * Return: the listener, which the caller frees with rg_listener_free().
 */
struct rg_listener *rg_listener_new(struct event_base *base, int fd,
				    void (*on_accept)(void *user_data, int fd),
				    void *user_data);

/**
 * rg_listener_poll() - accept pending connections without waiting for an event
 * @listener: the listener
 */
void rg_listener_poll(struct rg_listener *listener);

/**
 * rg_listener_free() - close the socket and free the listener
 * @listener: may be NULL
 */
void rg_listener_free(struct rg_listener *listener);

#endif

/* SPDX-License-Identifier: Apache-2.0 */
/*
 * IP addresses, prefixes and endpoints. IPv4 addresses are stored IPv4-mapped,
 * as in the kernel's records.
 */
#ifndef RELGATE_BASE_ADDRESS_H
#define RELGATE_BASE_ADDRESS_H

#include <netinet/in.h>

#include "base.h"

struct rg_prefix {
	struct in6_addr address;
	uint8_t length; /* in IPv6 bits: an IPv4 /24 is 120 */
};

struct rg_endpoint {
	struct in6_addr address;
	uint16_t port; /* host order */
};

union rg_sockaddr {
	struct sockaddr any;
	struct sockaddr_in v4;
	struct sockaddr_in6 v6;
};

#define RG_ADDRESS_TEXT_SIZE 64
/* An output buffer for the formatters, valid until the enclosing block ends. */
#define RG_ADDRESS_TEXT ((char[RG_ADDRESS_TEXT_SIZE]){ 0 })

/**
 * rg_address_parse() - parse an IPv4 or IPv6 address
 * @text: as for inet_pton()
 * @address: output
 *
 * Return: 0 or -EINVAL.
 */
int rg_address_parse(const char *text, struct in6_addr *address);

/**
 * rg_prefix_parse() - parse "ADDRESS/LENGTH" or a single address
 * @text: must have no bits set beyond the length
 * @prefix: output
 *
 * Return: 0 or -EINVAL.
 */
int rg_prefix_parse(const char *text, struct rg_prefix *prefix);

/**
 * rg_endpoint_parse() - parse an address and port
 * @text: such as "192.0.2.1:80" or "[2001:db8::1]:80"
 * @endpoint: output
 *
 * Return: 0 or -EINVAL.
 */
int rg_endpoint_parse(const char *text, struct rg_endpoint *endpoint);

/**
 * rg_address_format() - format an address, IPv4 in dotted decimal
 * @out: RG_ADDRESS_TEXT_SIZE bytes
 * @address: the input
 *
 * Return: @out.
 */
char *rg_address_format(char *out, const struct in6_addr *address);

/**
 * rg_prefix_format() - format a prefix, omitting the length of a single address
 * @out: RG_ADDRESS_TEXT_SIZE bytes
 * @prefix: the input
 *
 * Return: @out.
 */
char *rg_prefix_format(char *out, const struct rg_prefix *prefix);

/**
 * rg_endpoint_format() - format an endpoint as rg_endpoint_parse() reads it
 * @out: RG_ADDRESS_TEXT_SIZE bytes
 * @endpoint: the input
 *
 * Return: @out.
 */
char *rg_endpoint_format(char *out, const struct rg_endpoint *endpoint);

/**
 * rg_prefix_contains() - match an address against a prefix
 * @prefix: the prefix
 * @address: the address
 *
 * Return: true if @address is within @prefix.
 */
bool rg_prefix_contains(const struct rg_prefix *prefix,
			const struct in6_addr *address);

/**
 * rg_address_is_public() - check for a globally routable unicast address
 * @address: a NAT64 address is classified by the IPv4 address that it embeds
 *
 * Return: false for every special-purpose, multicast or reserved range.
 */
bool rg_address_is_public(const struct in6_addr *address);

/**
 * rg_endpoint_to_sockaddr() - convert an endpoint to a socket address
 * @endpoint: the input; an IPv4-mapped address becomes AF_INET
 * @out: output
 *
 * Return: the socket address's length.
 */
socklen_t rg_endpoint_to_sockaddr(const struct rg_endpoint *endpoint,
				  union rg_sockaddr *out);

/**
 * rg_endpoint_from_sockaddr() - convert a socket address to an endpoint
 * @out: output
 * @address: the input
 *
 * Return: 0, or -EAFNOSUPPORT unless the family is AF_INET or AF_INET6.
 */
int rg_endpoint_from_sockaddr(struct rg_endpoint *out,
			      const struct sockaddr *address);

#endif

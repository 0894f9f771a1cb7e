// SPDX-License-Identifier: Apache-2.0
/* Parsing, formatting and classifying IP addresses. */
#include <arpa/inet.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "address.h"
#include "text.h"

/* The offset of the IPv4 address within an IPv4-mapped address. */
#define V4_OFFSET 12
#define V4_BIT_OFFSET 96

#define V4(a, b, c, bits)                                                      \
	{                                                                      \
		{ { { [10] = 0xff, 0xff, a, b, c } } }, V4_BIT_OFFSET + (bits) \
	}
#define V6(bits, ...)                         \
	{                                     \
		{ { { __VA_ARGS__ } } }, bits \
	}

/* IANA's special-purpose registries, plus multicast and reserved ranges. */
static const struct rg_prefix special_prefixes[] = {
	V4(0, 0, 0, 8),	     V4(10, 0, 0, 8),
	V4(100, 64, 0, 10),  V4(127, 0, 0, 8),
	V4(169, 254, 0, 16), V4(172, 16, 0, 12),
	V4(192, 0, 0, 24),   V4(192, 0, 2, 24),
	V4(192, 88, 99, 24), V4(192, 168, 0, 16),
	V4(198, 18, 0, 15),  V4(198, 51, 100, 24),
	V4(203, 0, 113, 24), V4(224, 0, 0, 3),
	V6(23, 0x20, 0x01),  V6(32, 0x20, 0x01, 0x0d, 0xb8),
	V6(16, 0x20, 0x02),  V6(20, 0x3f, 0xff),
};
static const struct rg_prefix global_unicast = V6(3, 0x20);
static const struct rg_prefix nat64 = V6(96, 0x00, 0x64, 0xff, 0x9b);

static struct in6_addr map_ipv4(const void *v4)
{
	struct in6_addr address = { { { [10] = 0xff, 0xff } } };

	memcpy(&address.s6_addr[V4_OFFSET], v4, sizeof(struct in_addr));
	return address;
}

int rg_address_parse(const char *text, struct in6_addr *address)
{
	struct in_addr v4;

	if (inet_pton(AF_INET, text, &v4) == 1)
		*address = map_ipv4(&v4);
	else if (inet_pton(AF_INET6, text, address) != 1)
		return rg_set_error(-EINVAL, "\"%s\" is not an IP address",
				    text);
	return 0;
}

/* Clears every bit after the first @length bits. */
static struct in6_addr mask_address(struct in6_addr address,
				    unsigned int length)
{
	for (unsigned int i = length / 8; i < sizeof(address); i++)
		address.s6_addr[i] &= i == length / 8 ? 0xff00 >> length % 8 :
							0;
	return address;
}

int rg_prefix_parse(const char *text, struct rg_prefix *prefix)
{
	rg_autofree char *address = rg_strdup(text);
	char *slash = strchr(address, '/');
	const unsigned int bit_offset = strchr(text, ':') ? 0 : V4_BIT_OFFSET;
	uint64_t length = 128 - bit_offset;
	int ret;

	if (slash) {
		*slash = '\0';
		ret = rg_parse_uint(rg_span_from_str(slash + 1), length,
				    &length);
		if (ret)
			return rg_prefix_error(ret, "the length in \"%s\"",
					       text);
	}
	ret = rg_address_parse(address, &prefix->address);
	if (ret)
		return ret;
	prefix->length = bit_offset + length;
	if (rg_prefix_contains(prefix, &prefix->address))
		return 0;
	prefix->address = mask_address(prefix->address, prefix->length);
	return rg_set_error(-EINVAL,
			    "\"%s\" has bits set past its length; write %s",
			    text, rg_prefix_format(RG_ADDRESS_TEXT, prefix));
}

int rg_endpoint_parse(const char *text, struct rg_endpoint *endpoint)
{
	rg_autofree char *address = rg_strdup(text);
	const bool brackets = text[0] == '[';
	char *end = strstr(address, brackets ? "]:" : ":");
	uint64_t port;

	if (end)
		*end = '\0';
	if (!end || rg_address_parse(address + brackets, &endpoint->address) ||
	    rg_parse_uint(rg_span_from_str(end + 1 + brackets), UINT16_MAX,
			  &port))
		return rg_set_error(
			-EINVAL,
			"\"%s\" is not an address and port, like 192.0.2.1:80 or [2001:db8::1]:80",
			text);
	endpoint->port = port;
	return 0;
}

char *rg_address_format(char *out, const struct in6_addr *address)
{
	if (IN6_IS_ADDR_V4MAPPED(address))
		inet_ntop(AF_INET, &address->s6_addr[V4_OFFSET], out,
			  INET6_ADDRSTRLEN);
	else
		inet_ntop(AF_INET6, address, out, INET6_ADDRSTRLEN);
	return out;
}

char *rg_prefix_format(char *out, const struct rg_prefix *prefix)
{
	const bool v4 = IN6_IS_ADDR_V4MAPPED(&prefix->address);
	const size_t len = strlen(rg_address_format(out, &prefix->address));

	if (prefix->length < 128)
		snprintf(out + len, RG_ADDRESS_TEXT_SIZE - len, "/%d",
			 prefix->length - (v4 ? V4_BIT_OFFSET : 0));
	return out;
}

char *rg_endpoint_format(char *out, const struct rg_endpoint *endpoint)
{
	char address[INET6_ADDRSTRLEN];

	snprintf(out, RG_ADDRESS_TEXT_SIZE,
		 IN6_IS_ADDR_V4MAPPED(&endpoint->address) ? "%s:%u" : "[%s]:%u",
		 rg_address_format(address, &endpoint->address),
		 endpoint->port);
	return out;
}

bool rg_prefix_contains(const struct rg_prefix *prefix,
			const struct in6_addr *address)
{
	const struct in6_addr network = mask_address(*address, prefix->length);

	return IN6_ARE_ADDR_EQUAL(&network, &prefix->address);
}

bool rg_address_is_public(const struct in6_addr *address)
{
	const struct in6_addr destination =
		rg_prefix_contains(&nat64, address) ?
			map_ipv4(&address->s6_addr[V4_OFFSET]) :
			*address;

	for (size_t i = 0; i < ARRAY_SIZE(special_prefixes); i++)
		if (rg_prefix_contains(&special_prefixes[i], &destination))
			return false;
	return IN6_IS_ADDR_V4MAPPED(&destination) ||
	       rg_prefix_contains(&global_unicast, &destination);
}

socklen_t rg_endpoint_to_sockaddr(const struct rg_endpoint *endpoint,
				  union rg_sockaddr *out)
{
	memset(out, 0, sizeof(*out));
	if (IN6_IS_ADDR_V4MAPPED(&endpoint->address)) {
		out->v4.sin_family = AF_INET;
		out->v4.sin_port = htons(endpoint->port);
		memcpy(&out->v4.sin_addr, &endpoint->address.s6_addr[V4_OFFSET],
		       sizeof(out->v4.sin_addr));
		return sizeof(out->v4);
	}
	out->v6.sin6_family = AF_INET6;
	out->v6.sin6_port = htons(endpoint->port);
	out->v6.sin6_addr = endpoint->address;
	return sizeof(out->v6);
}

int rg_endpoint_from_sockaddr(struct rg_endpoint *out,
			      const struct sockaddr *address)
{
	const struct sockaddr_in6 *v6 = (const void *)address;
	const struct sockaddr_in *v4 = (const void *)address;

	switch (address->sa_family) {
	case AF_INET:
		out->address = map_ipv4(&v4->sin_addr);
		out->port = ntohs(v4->sin_port);
		return 0;
	case AF_INET6:
		out->address = v6->sin6_addr;
		out->port = ntohs(v6->sin6_port);
		return 0;
	default:
		return rg_set_error(-EAFNOSUPPORT,
				    "address family %u is not IP",
				    address->sa_family);
	}
}

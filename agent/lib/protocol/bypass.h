/* SPDX-License-Identifier: Apache-2.0 */
/*
 * Bypass: a request or response body travels between the gateway and a worker,
 * and not through the proxy that chose the worker.
 */
#ifndef RELGATE_PROTOCOL_BYPASS_H
#define RELGATE_PROTOCOL_BYPASS_H

#include "lib/base/address.h"
#include "lib/base/cbor.h"
#include "lib/crypto/crypto.h"

#define RG_PATH_BYPASS "/v1/bypass"
/* Sent from device to gateway, from front to app, and from app to dispatch. */
#define RG_HEADER_BYPASS "relgate-bypass"

#define RG_BYPASS_REQUEST 1U
#define RG_BYPASS_RESPONSE 2U

/* Wipe after use. An unused key is all zeros. */
struct rg_bypass {
	unsigned int directions; /* RG_BYPASS_* flags; 0: no bypass */
	uint8_t payload_key[32]; /* random, from the device */
	uint8_t response_key[32]; /* derived by the device and the proxy */
	uint8_t nonce[32]; /* random, from the proxy; recorded in the REL */
};

/**
 * rg_cbor_put_bypass() - append a bypass, with its keys
 * @out: the destination
 * @bypass: encoded as null if it has no direction
 */
void rg_cbor_put_bypass(struct rg_buf *out, const struct rg_bypass *bypass);

/**
 * rg_cbor_get_bypass() - read what rg_cbor_put_bypass() wrote
 * @in: records any error
 * @bypass: receives the result; zeroed for null
 */
void rg_cbor_get_bypass(struct rg_cbor_reader *in, struct rg_bypass *bypass);

/**
 * rg_bypass_parse() - parse the value of --bypass or RG_HEADER_BYPASS
 * @text: "request", "response", or both with a comma
 * @directions: receives RG_BYPASS_* flags
 *
 * Return: 0 or -EINVAL.
 */
int rg_bypass_parse(struct rg_span text, unsigned int *directions);

/**
 * rg_bypass_get_name() - format directions as rg_bypass_parse() reads them
 * @directions: RG_BYPASS_* flags
 *
 * Return: a static string, which is empty for no direction.
 */
const char *rg_bypass_get_name(unsigned int directions);

/*
 * Sent unencrypted from proxy to gateway to worker. @ticket identifies the
 * worker call that the gateway's connection belongs to.
 */
struct rg_route {
	struct rg_endpoint worker;
	uint8_t ticket[RG_DIGEST_SIZE];
};

/**
 * rg_bypass_compute_ticket() - compute the ticket of a bypass's route
 * @ticket: receives the SHA-256 of @bypass->nonce
 * @bypass: the bypass
 */
void rg_bypass_compute_ticket(uint8_t ticket[RG_DIGEST_SIZE],
			      const struct rg_bypass *bypass);

/**
 * rg_route_append() - append a route frame, with its length prefix
 * @out: the destination
 * @route: the route
 */
void rg_route_append(struct rg_buf *out, const struct rg_route *route);

/**
 * rg_route_decode() - parse a route frame
 * @route: receives the result
 * @frame: the frame's payload
 *
 * Return: 0, -EBADMSG or -EPROTONOSUPPORT.
 */
int rg_route_decode(struct rg_route *route, struct rg_span frame);

#endif

/* SPDX-License-Identifier: Apache-2.0 */
/* The options and trust anchors that "request" and "serve" share. */
#ifndef RELGATE_DEVICE_H
#define RELGATE_DEVICE_H

#include <getopt.h>

#include "lib/client/candidates.h"
#include "lib/report/report.h"
#include "tools/lib/fetch.h"

#include "headers.h"

struct device {
	const char *trust_path;
	struct rg_trust *trust;
	struct rg_verifier *verifier; /* for @trust */
	const char *gateway; /* a URL */
	const char *ca_file;
	struct headers gateway_header_options;
	struct curl_slist *gateway_headers; /* the same, for libcurl */
	uint64_t candidate_count;
	unsigned int timeout_ms; /* --max-time; 0: no limit */
	bool strict;
	unsigned int bypass_directions; /* RG_BYPASS_* flags */
};

enum device_option {
	OPTION_TRUST = 256,
	OPTION_GATEWAY,
	OPTION_GATEWAY_HEADER,
	OPTION_CACERT,
	OPTION_CANDIDATES,
	OPTION_STRICT,
	OPTION_BYPASS,
	OPTION_COMMAND_FIRST, /* the first of a command's own options */
};

/* clang-format off */
#define DEVICE_OPTIONS \
	{ "trust", required_argument, NULL, OPTION_TRUST }, \
	{ "gateway", required_argument, NULL, OPTION_GATEWAY }, \
	{ "gateway-header", required_argument, NULL, OPTION_GATEWAY_HEADER }, \
	{ "cacert", required_argument, NULL, OPTION_CACERT }, \
	{ "candidates", required_argument, NULL, OPTION_CANDIDATES }, \
	{ "strict", no_argument, NULL, OPTION_STRICT }, \
	{ "bypass", required_argument, NULL, OPTION_BYPASS }, \
	{ "max-time", required_argument, NULL, 'm' }

#define DEVICE_HELP \
	"  --gateway URL            the gateway (default: $RELGATE_GATEWAY)\n" \
	"  --gateway-header HEADER  sent to the gateway, outside the encryption\n" \
	"  --cacert FILE            roots for the gateway's TLS certificate\n" \
	"  --trust FILE             the trust file (default: $RELGATE_TRUST, or\n" \
	"                           ~/.config/relgate/trust.yaml)\n" \
	"  --candidates N           nodes that the gateway may pick from (default: 3)\n" \
	"  --strict                 fail unless each other candidate sent its NACK\n" \
	"  --bypass DIRECTIONS      bodies that bypass the proxy: request, response or\n" \
	"                           request,response\n" \
	"  -m, --max-time SECONDS   timeout for each request\n"
/* clang-format on */

/**
 * device_parse_option() - apply one of DEVICE_OPTIONS
 * @device: receives the value
 * @option: the result of getopt_long()
 * @value: its argument, which must outlive @device
 *
 * Return: 0, or a negative errno for an invalid value or any other option.
 */
int device_parse_option(struct device *device, int option, const char *value);

/**
 * device_open() - apply defaults, check the gateway's URL, load the trust file
 * @device: has its options; call device_close() even after an error
 *
 * It also ignores SIGPIPE, so that a closed output does not lose the report.
 *
 * Return: 0, -EINVAL for a missing or invalid URL, or an error of
 * device_load_trust().
 */
int device_open(struct device *device);

/**
 * device_close() - free a device's trust anchors and headers
 * @device: zeroed, or in any later state
 */
void device_close(struct device *device);

/**
 * device_check_service() - check the syntax of a service name
 * @service: the name
 *
 * Return: 0 or -EINVAL.
 */
int device_check_service(const char *service);

/* selection.c */

/**
 * device_select_candidates() - fetch the gateway's nodes, and select candidates
 * @device: an open device
 * @service: the service that they must run
 * @candidates: zeroed; call rg_candidates_free() even after an error
 *
 * Return: 0, or an error from the fetch, the checkpoint store or
 * rg_candidates_select().
 */
int device_select_candidates(const struct device *device, const char *service,
			     struct rg_candidates *candidates);

/* warnings.c; each @warnings is as rg_report_get_warnings() returns. */

/**
 * warnings_log() - Print a line for each warning on standard error.
 * @warnings: A report's warnings.
 * @report_name: Starts each line; may be NULL.
 */
void warnings_log(const json_t *warnings, const char *report_name);

/**
 * warnings_join_codes() - List the codes in a string, which the caller frees.
 * @warnings: A report's warnings, or NULL.
 * @separator: Goes between two codes.
 *
 * Return: the string, which is empty if there is no warning.
 */
char *warnings_join_codes(const json_t *warnings, const char *separator);

/**
 * warnings_contain() - Whether a warning has this code.
 * @warnings: A report's warnings.
 * @code: Such as "missing-candidate".
 *
 * Return: true if one has.
 */
bool warnings_contain(const json_t *warnings, const char *code);

#endif

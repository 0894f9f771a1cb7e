// SPDX-License-Identifier: Apache-2.0
/* The options that "request" and "serve" share. */
#include <signal.h>
#include <stdlib.h>
#include <string.h>

#include "lib/base/text.h"

#include "commands.h"
#include "device.h"

#define DEFAULT_CANDIDATES 3

int device_parse_option(struct device *device, int option, const char *value)
{
	switch (option) {
	case OPTION_TRUST:
		device->trust_path = value;
		return 0;
	case OPTION_GATEWAY:
		device->gateway = value;
		return 0;
	case OPTION_GATEWAY_HEADER:
		return headers_add(&device->gateway_header_options, value);
	case OPTION_CACERT:
		device->ca_file = value;
		return 0;
	case OPTION_CANDIDATES:
		if (rg_parse_uint(rg_span_from_str(value), RG_MAX_CANDIDATES,
				  &device->candidate_count) ||
		    !device->candidate_count)
			return rg_set_error(-EINVAL,
					    "--candidates takes 1 to %d",
					    RG_MAX_CANDIDATES);
		return 0;
	case OPTION_STRICT:
		device->strict = true;
		return 0;
	case OPTION_BYPASS:
		return rg_bypass_parse(rg_span_from_str(value),
				       &device->bypass_directions);
	case 'm':
		return rg_cli_parse_seconds("--max-time", value,
					    &device->timeout_ms);
	default:
		return rg_cli_set_option_error();
	}
}

static int check_gateway(const char *gateway)
{
	struct rg_url url;

	if (!gateway || !*gateway)
		return rg_set_error(
			-EINVAL,
			"name a gateway with --gateway URL or $RELGATE_GATEWAY");
	if (rg_url_parse(&url, rg_span_from_str(gateway)))
		return rg_prefix_error(-EINVAL, "the gateway");
	rg_url_free(&url);
	return 0;
}

int device_open(struct device *device)
{
	struct rg_header headers[RG_HTTP_MAX_HEADERS];
	const size_t count =
		headers_copy_sendable(&device->gateway_header_options, headers);
	int err;

	if (!device->gateway)
		device->gateway = getenv("RELGATE_GATEWAY");
	if (!device->candidate_count)
		device->candidate_count = DEFAULT_CANDIDATES;
	/* libcurl sends "NAME;" as an empty header, and omits "NAME:". */
	for (size_t i = 0; i < count; i++) {
		rg_autofree char *line =
			rg_asprintf("%.*s%s%.*s", RG_SPAN_ARG(headers[i].name),
				    headers[i].value.len ? ": " : ";",
				    RG_SPAN_ARG(headers[i].value));

		rg_curl_add_header(&device->gateway_headers, line);
	}
	signal(SIGPIPE, SIG_IGN);
	err = check_gateway(device->gateway) ?:
		      device_load_trust(device->trust_path, &device->trust);
	if (!err)
		device->verifier = rg_verifier_new(device->trust);
	return err;
}

void device_close(struct device *device)
{
	rg_verifier_free(device->verifier);
	rg_trust_free(device->trust);
	headers_free(&device->gateway_header_options);
	curl_slist_free_all(device->gateway_headers);
}

int device_check_service(const char *service)
{
	const size_t len =
		strspn(service, "abcdefghijklmnopqrstuvwxyz0123456789-_");

	if (len && len <= RG_SERVICE_MAX && !service[len])
		return 0;
	return rg_set_error(
		-EINVAL,
		"\"%s\" is not the name of a service, which is an app in a node's policy",
		service);
}

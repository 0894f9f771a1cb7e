// SPDX-License-Identifier: Apache-2.0
/*
 * Writes the input of "relgatectl policy learn": a line "APP METHOD ORIGIN
 * ADDRESS" for each distinct call that only observe mode allows. URL paths are
 * never written.
 */
#include <fcntl.h>
#include <string.h>

#include "lib/fs/file.h"

#include "callout.h"

#define LOGGED_BYTES_MAX (1024 * 1024)

static int log_fd = -1;
/* For finding duplicates. Every line has a newline before and after it. */
static struct rg_buf logged_lines;

int observe_init(void)
{
	log_fd = open(RG_OBSERVED_TOOLS_PATH,
		      O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, 0600);
	if (log_fd < 0)
		return rg_set_system_error(
			"cannot open " RG_OBSERVED_TOOLS_PATH);
	rg_buf_append_str(&logged_lines, "\n");
	return 0;
}

void observe_call(const struct egress_request *request, struct rg_span method,
		  const struct origin *origin, const struct in6_addr *address)
{
	rg_autobuf struct rg_buf line = { 0 };

	if (log_fd < 0 || logged_lines.len >= LOGGED_BYTES_MAX ||
	    tool_is_allowed(origin->tool, address))
		return;
	rg_buf_printf(&line, "\n%s %.*s ",
		      request->app ? request->app->name : "-",
		      RG_SPAN_ARG(method));
	rg_url_format_origin(&line, &origin->url);
	rg_buf_printf(&line, " %s\n",
		      address ? rg_address_format(RG_ADDRESS_TEXT, address) :
				"-");
	if (memmem(logged_lines.data, logged_lines.len, line.data, line.len))
		return;
	rg_buf_consume(&line, 1);
	rg_buf_append(&logged_lines, rg_buf_to_span(&line));
	if (rg_write_all(log_fd, rg_buf_to_span(&line)))
		rg_warn("cannot append to " RG_OBSERVED_TOOLS_PATH);
}

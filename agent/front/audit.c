// SPDX-License-Identifier: Apache-2.0
/* The last result of relgate-audit, which the monitor runs. */
#include <time.h>

#include "audit.h"
#include "common/process.h"

#define MAX_OUTPUT_SIZE (1024 * 1024)

static struct rg_stream output;
static json_t *result;
static time_t result_time;

static void on_output_readable(void *user_data)
{
	json_t *new_result;

	while (output.in.len < MAX_OUTPUT_SIZE && rg_stream_fill(&output))
		;
	if (!output.eof && output.in.len < MAX_OUTPUT_SIZE)
		return;
	new_result =
		json_loadb(rg_buf_to_str(&output.in), output.in.len, 0, NULL);
	rg_stream_close(&output);
	if (!new_result)
		return;
	json_decref(result);
	result = new_result;
	result_time = time(NULL);
}

int audit_read_output(struct rg_ipc_message *message)
{
	if (message->fd_count != 1)
		return -EPROTO;
	rg_stream_close(&output);
	rg_stream_open(&output, current_process.base,
		       rg_ipc_message_steal_fd(message, 0), on_output_readable,
		       NULL);
	return 0;
}

const json_t *audit_get_checks(time_t *timestamp)
{
	*timestamp = result_time;
	return json_object_get(result, "checks");
}

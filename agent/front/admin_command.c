// SPDX-License-Identifier: Apache-2.0
/*
 * The service for operators' signed commands: push a secret, start a drain, or
 * end one. The manual and the messages call such a command an order.
 */
#include <fcntl.h>
#include <string.h>
#include <unistd.h>

#include "activity.h"
#include "admin_command.h"
#include "common/process.h"
#include "connection.h"
#include "eviction.h"
#include "request.h"
#include "secrets.h"

static uint64_t last_drain_command_time;
static int drain_fd;

/*
 * The flag is kept in a file so that a restart of front does not advertise a
 * node that is about to be powered off.
 */
void admin_command_init(void)
{
	char flag = 0;

	if (!current_process.policy->operators.count)
		return;
	drain_fd = open(RG_DRAINING_PATH, O_RDWR | O_CREAT | O_CLOEXEC, 0600);
	if (drain_fd < 0 || read(drain_fd, &flag, 1) < 0)
		rg_die("cannot read " RG_DRAINING_PATH ": %m");
	activity.is_draining = flag == '1';
	activity_update_time();
}

/* Keeps a command that was delayed in transit from undoing a later one. */
static int update_command_time(const struct rg_admin_command *command,
			       uint64_t *last_time)
{
	if (command->time <= *last_time)
		return rg_set_error(
			-ESTALE,
			"a later order has already been executed; check the sender's clock");
	*last_time = command->time;
	return 0;
}

static int install_secret(const struct rg_admin_command *command)
{
	/* rg_admin_command_open() has checked that a tool uses this name. */
	struct secret_state *secret = secrets_find(command->name);

	if (update_command_time(command, &secret->push_time))
		return -ESTALE;
	secrets_install(secret, command);
	return 0;
}

static int set_draining(const struct rg_admin_command *command)
{
	const bool is_draining = command->kind == RG_ADMIN_COMMAND_DRAIN;

	if (update_command_time(command, &last_drain_command_time))
		return -ESTALE;
	if (lseek(drain_fd, 0, SEEK_SET) ||
	    write(drain_fd, is_draining ? "1" : "0", 1) != 1)
		return rg_set_system_error("cannot write " RG_DRAINING_PATH);
	if (is_draining != activity.is_draining)
		activity_update_time();
	activity.is_draining = is_draining;
	return 0;
}

static int execute_command(const struct request *request,
			   struct rg_span encoded)
{
	struct rg_admin_command command;
	int ret = rg_admin_command_open(&command, encoded,
					current_process.policy);

	if (!ret &&
	    memcmp(command.key_id, request->key.id, RG_DIGEST_SIZE) != 0)
		ret = rg_set_error(-EACCES,
				   "the order was meant for another node");
	if (!ret)
		ret = command.kind == RG_ADMIN_COMMAND_SECRET ?
			      install_secret(&command) :
			      set_draining(&command);
	rg_admin_command_wipe(&command);
	return ret;
}

/* Responds with what a drain waits for: open requests, and idle seconds. */
static void send_activity(struct request *request)
{
	rg_autobuf struct rg_buf body = { 0 };
	struct rg_head head = { .status = 200 };
	struct rg_message_part parts[] = {
		{ .kind = RG_MESSAGE_PART_HEAD, .head = &head },
		{ .kind = RG_MESSAGE_PART_BODY },
		{ .kind = RG_MESSAGE_PART_END },
	};

	rg_cbor_put_array(&body, 2);
	rg_cbor_put_uint(&body, activity.open_request_count);
	rg_cbor_put_uint(&body,
			 rg_get_monotonic_seconds() - activity.last_time);
	head.length = (int64_t)body.len;
	parts[1].bytes = rg_buf_to_span(&body);
	for (size_t i = 0; i < ARRAY_SIZE(parts); i++)
		request_send_part(request, &parts[i]);
	request_end_response(request);
}

/* Returns 1 once @body is complete, 0 if more input is needed, or an error. */
static int read_command(struct request *request, struct rg_buf *body)
{
	struct rg_message_part part;
	int ret;

	while (!(ret = request_read_part(request, &part)) &&
	       part.kind != RG_MESSAGE_PART_NONE) {
		if (part.kind == RG_MESSAGE_PART_END)
			return 1;
		if (part.kind == RG_MESSAGE_PART_BODY)
			rg_buf_append(body, part.bytes);
		if (body->len > RG_ADMIN_COMMAND_MAX)
			return rg_set_error(
				-EMSGSIZE, "the order is larger than %zu bytes",
				RG_ADMIN_COMMAND_MAX);
	}
	return ret;
}

static void start_admin_command(struct request *request, const char *name)
{
	eviction_free_slot(EVICTION_ADMIN_COMMAND);
	eviction_track(request->connection, EVICTION_ADMIN_COMMAND);
	request_begin_serving(request, NULL, PEER_TIMEOUT_SECONDS);
}

static void advance_admin_command(struct request *request)
{
	struct rg_buf *body = request->service_data;
	const int ret = read_command(request, body);

	if (!ret)
		return;
	if (ret < 0 || execute_command(request, rg_buf_to_span(body)))
		request_abort(request, REFUSAL_ADMIN_COMMAND, "%s",
			      rg_get_error());
	else
		send_activity(request);
}

static void stop_admin_command(struct request *request)
{
	rg_buf_free(request->service_data);
}

const struct request_ops admin_command_ops = {
	.data_size = sizeof(struct rg_buf),
	.max_frame_size = RG_ADMIN_COMMAND_MAX + MAX_FRAME_OVERHEAD,
	.start_service = start_admin_command,
	.advance_service = advance_admin_command,
	.stop_service = stop_admin_command,
};

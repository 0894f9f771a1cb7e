// SPDX-License-Identifier: Apache-2.0
/*
 * The control socket, on which "relgatectl run" starts a command as a request.
 * Only root can connect, and a sealed node does not listen.
 */
#include <signal.h>
#include <stdlib.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/un.h>
#include <unistd.h>

#include "lib/net/stream.h"

#include "monitor.h"
#include "sandbox.h"

/* Freed once the peer has disconnected and its request has ended. */
struct client {
	struct rg_ipc *ipc; /* NULL after the peer disconnects */
	struct request *request;
	bool has_sent_run;
};

static char **decode_strings(struct rg_cbor_reader *reader)
{
	const size_t count = rg_cbor_get_array(reader, SIZE_MAX);
	char **strings = rg_realloc_array(NULL, count + 1, sizeof(*strings));

	for (size_t i = 0; i < count; i++)
		strings[i] = rg_span_dup(rg_cbor_get_bytes(reader));
	strings[count] = NULL;
	return strings;
}

static void free_strings(char ***strings)
{
	for (char **string = *strings; *string; string++)
		free(*string);
	free(*strings);
}

static void on_request_exited(void *user_data, uint64_t id, int status)
{
	struct client *client = user_data;

	if (!client->ipc) {
		free(client);
		return;
	}
	request_send_exit(client->ipc, client->request, status);
	client->request = NULL;
}

static int handle_run(struct client *client, struct rg_ipc_message *message)
{
	rg_autofree char *directory =
		rg_span_dup(rg_cbor_get_bytes(&message->fields));
	RG_CLEANUP(free_strings)
	char **command = decode_strings(&message->fields);
	RG_CLEANUP(free_strings)
	char **variables = decode_strings(&message->fields);
	struct sandbox_config config = {
		.limits = &rg_app_defaults,
		.command = command,
		.inherited_variables = variables,
		.directory = directory,
		.stdio = { message->fds[0], message->fds[1], message->fds[2] },
	};

	if (rg_cbor_get_end(&message->fields) || message->fd_count != 4 ||
	    !command[0] || client->has_sent_run)
		return rg_set_error(-EPROTO,
				    "malformed or duplicate RG_MSG_RUN");
	client->has_sent_run = true;
	return request_run(&config, rg_ipc_message_steal_fd(message, 3),
			   on_request_exited, client, &client->request);
}

static void on_message(void *user_data, struct rg_ipc_message *message)
{
	rg_autobuf struct rg_buf fields = { 0 };
	struct client *client = user_data;

	if (!message) {
		rg_ipc_free(client->ipc);
		client->ipc = NULL;
		if (client->request)
			request_send_signal(client->request, SIGKILL);
		else
			free(client);
	} else if (message->type == RG_MSG_SIGNAL && client->request) {
		request_send_signal(client->request,
				    (int)rg_cbor_get_uint(&message->fields,
							  SIGRTMAX));
	} else if (message->type == RG_MSG_RUN && handle_run(client, message)) {
		rg_cbor_put_str(&fields, rg_get_error());
		rg_ipc_send(client->ipc, RG_MSG_RUN_REFUSED,
			    rg_buf_to_span(&fields), NULL, 0);
	}
}

static void on_accepted(void *user_data, int fd)
{
	struct client *client = rg_zalloc(sizeof(*client));

	client->ipc = rg_ipc_new(current_process.base, fd, on_message, client);
}

int control_start(void)
{
	const struct sockaddr_un address = { AF_UNIX, RG_CONTROL_PATH };
	const int fd = socket(AF_UNIX,
			      SOCK_SEQPACKET | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);

	unlink(RG_CONTROL_PATH);
	/* chmod() precedes listen(), so no other user can ever connect. */
	if (fd < 0 ||
	    bind(fd, (const struct sockaddr *)&address, sizeof(address)) ||
	    chmod(RG_CONTROL_PATH, 0600) || listen(fd, SOMAXCONN))
		return rg_set_system_error("cannot listen on %s",
					   RG_CONTROL_PATH);
	rg_listener_new(current_process.base, fd, on_accepted, NULL);
	return 0;
}

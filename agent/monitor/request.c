// SPDX-License-Identifier: Apache-2.0
/*
 * The lifetime of a request: its sandbox, kernel request and record channels.
 */
#include <fcntl.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/pidfd.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include "memory.h"
#include "monitor.h"
#include "sandbox.h"

/* The processes that send traffic, and record it, on a request's behalf. */
static const enum process_kind egress_processes[] = { PROCESS_CALLOUT,
						      PROCESS_DISPATCH };

/*
 * An ordinary request has a sandbox and a kernel request. A backend has only
 * the sandbox, and each request that it serves has only the kernel request.
 */
struct request {
	uint64_t id; /* of the kernel request; 0 for a backend */
	unsigned int slot;
	char cgroup_name[16];
	struct sandbox sandbox;
	struct memory_account *memory; /* NULL without a sandbox */
	const struct request *backend; /* serves this request; or NULL */
	bool is_orphaned; /* front has restarted since the announcement */
	bool announced_to[ARRAY_SIZE(egress_processes)];
	struct event *exit_event;
	request_exit_fn on_exited;
	void *user_data;
};

/*
 * A slot's index determines a uid and a cgroup name, so a slot is reused only
 * after its last process has exited.
 */
static struct request *slots[MAX_SANDBOXES];

int request_create_backend_socket(const struct request *backend)
{
	return sandbox_create_app_socket(&backend->sandbox);
}

bool request_is_listening(const struct request *backend)
{
	return sandbox_is_listening(&backend->sandbox);
}

void request_send_signal(const struct request *request, int signal_number)
{
	pidfd_send_signal(request->sandbox.pidfd, signal_number, NULL, 0);
}

const char *request_get_memory_error(const struct request *request)
{
	return memory_get_kill_reason((request->backend ?: request)->memory);
}

static void request_free(struct request *request)
{
	/*
	 * A request left open would keep its grants, and front would wait for
	 * its closing record forever. Exiting makes the kernel close it.
	 */
	if (request->id &&
	    rg_gate_request_close(current_process.gate, request->id))
		monitor_exit();
	if (request->exit_event)
		event_free(request->exit_event);
	sandbox_close(&request->sandbox);
	memory_close_account(request->memory);
	if (!request->backend)
		cgroup_remove_sandbox(request->cgroup_name);
	slots[request->slot] = NULL;
	free(request);
}

/*
 * Ends a request whose sandbox, if it has one, contains no process. The app can
 * therefore start no call that the record would omit.
 *
 * 1. RG_MSG_CLOSE_REQUEST makes callout and dispatch end the request's calls
 *    and send their final event counts to front.
 * 2. The exit callback runs while the memory account exists, because the kill
 *    reason is read from the cgroup.
 * 3. Closing the kernel request revokes its remaining grants and writes the
 *    closing record to the ring.
 * 4. The cgroup is removed, and only then is the slot, with its uid, free.
 *
 * Steps 1 and 3 complete asynchronously. front waits for both before it has the
 * final entry signed.
 */
static void finish_request(struct request *request, int status)
{
	for (size_t i = 0; i < ARRAY_SIZE(egress_processes); i++)
		if (request->announced_to[i])
			rg_ipc_send_uint(child_get_ipc(egress_processes[i]),
					 RG_MSG_CLOSE_REQUEST, request->id);
	request->on_exited(request->user_data, request->id, status);
	request_free(request);
}

/*
 * A pid namespace's first process exits last, so the sandbox is now empty. The
 * requests that a backend served point to it, and must finish before it does.
 */
static void on_sandbox_exited(evutil_socket_t pidfd, short events,
			      void *user_data)
{
	struct request *request = user_data;
	siginfo_t info = { 0 };
	int status;

	waitid(P_PIDFD, pidfd, &info, WEXITED);
	status = info.si_status + (info.si_code == CLD_EXITED ? 0 : 128);
	for (size_t slot = 0; !request->id && slot < MAX_SANDBOXES; slot++)
		if (slots[slot] && slots[slot]->backend == request)
			finish_request(slots[slot], status);
	finish_request(request, status);
}

/*
 * Sends callout and dispatch a listener and a record channel each, then sends
 * front the channels' other ends. The listener is inside the sandbox, so it
 * identifies the request of every connection accepted on it.
 *
 * @front_fd is consumed. It is the app socket, or the REL socket if @app is
 * NULL.
 */
static void announce_request(struct request *request, const struct rg_app *app,
			     int front_fd)
{
	int *const listeners[] = { &request->sandbox.callout_listener,
				   &request->sandbox.dispatch_listener };
	rg_autobuf struct rg_buf fields = { 0 };
	int front_fds[1 + ARRAY_SIZE(egress_processes)] = { front_fd };
	size_t fd_count = 1;
	int pair[2];

	rg_cbor_put_uint(&fields, request->id);
	rg_cbor_put_str(&fields, app ? app->name : "");
	for (size_t i = 0;
	     i < ARRAY_SIZE(egress_processes) && *listeners[i] >= 0; i++) {
		if (socketpair(AF_UNIX,
			       SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0,
			       pair)) {
			rg_set_system_error("cannot create a record channel");
			monitor_exit();
		}
		rg_ipc_send(child_get_ipc(egress_processes[i]),
			    RG_MSG_OPEN_REQUEST, rg_buf_to_span(&fields),
			    (int[]){ *listeners[i], pair[0] }, 2);
		*listeners[i] = -1;
		request->announced_to[i] = true;
		front_fds[fd_count++] = pair[1];
	}
	rg_ipc_send(child_get_ipc(PROCESS_FRONT),
		    app ? RG_MSG_SANDBOX : RG_MSG_LOCAL_SANDBOX,
		    rg_buf_to_span(&fields), front_fds, fd_count);
}

static struct request *request_new(void)
{
	struct request *request;
	unsigned int slot = 0;

	while (slot < MAX_SANDBOXES && slots[slot])
		slot++;
	if (slot == MAX_SANDBOXES) {
		rg_set_error(-EBUSY, "%d requests are open, which is the limit",
			     MAX_SANDBOXES);
		return NULL;
	}
	request = rg_zalloc(sizeof(*request));
	request->slot = slot;
	request->sandbox = (struct sandbox){ -1, -1, -1, -1, -1 };
	slots[slot] = request;
	return request;
}

/*
 * The cgroup has its limits, and is bound to the kernel request, before the
 * first process is forked into it. The app therefore never runs without limits,
 * and every denial in the sandbox is recorded under the request's ID.
 */
static int request_open(struct sandbox_config *config, struct request **opened)
{
	struct request *request = request_new();
	int cgroup_fd, ret;

	if (!request)
		return -EBUSY;
	snprintf(request->cgroup_name, sizeof(request->cgroup_name), "%u",
		 request->slot);
	config->uid = SANDBOX_UID(request->slot);
	config->ca = children_get_ca();
	config->java_store = sandbox_get_java_store(config->ca);

	cgroup_fd = cgroup_create_sandbox(request->cgroup_name, config->limits);
	ret = cgroup_fd < 0 ? cgroup_fd : 0;
	if (!ret)
		request->memory = memory_open_account(&request->sandbox,
						      cgroup_fd, config->app,
						      config->limits);
	if (!ret && !config->limits->backend)
		ret = rg_gate_request_open(current_process.gate, cgroup_fd,
					   &request->id);
	ret = ret ?: sandbox_start(&request->sandbox, config, cgroup_fd);
	if (ret) {
		request_free(request);
		return ret;
	}
	request->exit_event = event_new(current_process.base,
					request->sandbox.pidfd, EV_READ,
					on_sandbox_exited, request);
	if (!request->exit_event || event_add(request->exit_event, NULL))
		rg_die("cannot watch the pidfd of sandbox %u", request->slot);
	*opened = request;
	return 0;
}

int request_run(struct sandbox_config *config, int rel_fd,
		request_exit_fn on_exited, void *user_data,
		struct request **request)
{
	const int ret = request_open(config, request);

	if (ret) {
		close(rel_fd);
		return ret;
	}
	(*request)->on_exited = on_exited;
	(*request)->user_data = user_data;
	announce_request(*request, NULL, rel_fd);
	return 0;
}

void request_send_exit(struct rg_ipc *ipc, const struct request *request,
		       int status)
{
	rg_autobuf struct rg_buf fields = { 0 };

	rg_cbor_put_uint(&fields, request->id);
	rg_cbor_put_uint(&fields, status);
	rg_cbor_put_str(&fields, request_get_memory_error(request));
	rg_ipc_send(ipc, RG_MSG_EXITED, rg_buf_to_span(&fields), NULL, 0);
}

static void send_exit_to_front(void *user_data, uint64_t id, int status)
{
	const struct request *request = user_data;

	if (!request->is_orphaned)
		request_send_exit(child_get_ipc(PROCESS_FRONT), request,
				  status);
}

static int open_app_sandbox(struct sandbox_config *config,
			    struct request **request)
{
	rg_autoclose int null_fd = open("/dev/null", O_RDWR | O_CLOEXEC);
	/* On a sealed node, an app's output can contain users' data. */
	const int output_fd = current_process.state == RELGATE_STATE_SEALED ?
				      null_fd :
				      STDERR_FILENO;

	config->limits = config->app;
	config->command = config->app->command.items;
	config->directory = "/";
	config->stdio[STDIN_FILENO] = null_fd;
	config->stdio[STDOUT_FILENO] = config->stdio[STDERR_FILENO] = output_fd;
	return request_open(config, request);
}

int request_start_backend(struct sandbox_config *config,
			  request_exit_fn on_exited, void *user_data,
			  struct request **request)
{
	const int ret = open_app_sandbox(config, request);

	if (!ret) {
		(*request)->on_exited = on_exited;
		(*request)->user_data = user_data;
	}
	return ret;
}

static int open_backend_request(const struct rg_app *app,
				struct request **opened)
{
	const struct request *backend = current_process.policy->ensemble.size ?
						ensemble_get_backend() :
						backend_find(app);
	struct request *request = backend ? request_new() : NULL;
	int ret;

	if (!request)
		return -EBUSY;
	request->backend = backend;
	ret = request_create_backend_socket(backend);
	if (ret >= 0) {
		request->sandbox.app_socket = ret;
		ret = rg_gate_request_open(current_process.gate, -1,
					   &request->id);
	}
	if (ret)
		request_free(request);
	else
		*opened = request;
	return ret;
}

static void start_app_request(const struct rg_app *app)
{
	rg_autobuf struct rg_buf fields = { 0 };
	struct request *request;

	if (app->backend ?
		    open_backend_request(app, &request) :
		    open_app_sandbox(&(struct sandbox_config){ .app = app },
				     &request)) {
		rg_cbor_put_str(&fields, app->name);
		rg_cbor_put_str(&fields, rg_get_error());
		rg_ipc_send(child_get_ipc(PROCESS_FRONT), RG_MSG_SPAWN_FAILED,
			    rg_buf_to_span(&fields), NULL, 0);
		return;
	}
	request->on_exited = send_exit_to_front;
	request->user_data = request;
	announce_request(request, app, request->sandbox.app_socket);
	request->sandbox.app_socket = -1;
}

static int handle_spawn(struct rg_cbor_reader *fields)
{
	const struct rg_app *app = rg_policy_find_app(current_process.policy,
						      rg_cbor_get_text(fields));

	if (rg_cbor_get_end(fields) || !app)
		return rg_set_error(
			-EPROTO,
			"RG_MSG_SPAWN is malformed or names no app of the policy");
	start_app_request(app);
	return 0;
}

/* Reads a request ID. Returns NULL if that request has already ended. */
static struct request *find_request(struct rg_cbor_reader *fields)
{
	const uint64_t id = rg_cbor_get_uint(fields, UINT64_MAX);

	for (size_t slot = 0; id && slot < MAX_SANDBOXES; slot++)
		if (slots[slot] && slots[slot]->id == id)
			return slots[slot];
	return NULL;
}

static void destroy_request(struct request *request)
{
	if (request->backend)
		finish_request(request, 0);
	else
		request_send_signal(request, SIGKILL);
}

void requests_kill_users_of(enum process_kind kind)
{
	for (size_t slot = 0; slot < MAX_SANDBOXES; slot++) {
		struct request *request = slots[slot];
		bool is_affected = kind == PROCESS_FRONT;

		/* A backend has no ID. */
		if (!request || !request->id)
			continue;
		request->is_orphaned |= is_affected;
		for (size_t i = 0; i < ARRAY_SIZE(egress_processes); i++) {
			if (egress_processes[i] != kind)
				continue;
			is_affected = request->announced_to[i];
			request->announced_to[i] = false;
		}
		if (is_affected)
			destroy_request(request);
	}
}

int request_handle_charge(enum process_kind kind, struct rg_cbor_reader *fields)
{
	const struct request *request = find_request(fields);
	const uint64_t bytes = rg_cbor_get_uint(
		fields, UINT64_MAX / MAX_SANDBOXES / PROCESS_KIND_COUNT);

	if (rg_cbor_get_end(fields))
		return fields->error;
	for (size_t i = 0; request && i < ARRAY_SIZE(egress_processes); i++)
		if (egress_processes[i] == kind && request->announced_to[i])
			memory_set_charge(request->memory, kind, bytes);
	return 0;
}

int request_handle_message(struct rg_ipc_message *message)
{
	struct request *request;

	switch (message->type) {
	case RG_MSG_SPAWN:
		return handle_spawn(&message->fields);
	case RG_MSG_DESTROY:
		request = find_request(&message->fields);
		if (request)
			destroy_request(request);
		return rg_cbor_get_end(&message->fields);
	case RG_MSG_SERVING:
		request = find_request(&message->fields);
		memory_set_serving(request ? request->memory : NULL);
		return rg_cbor_get_end(&message->fields);
	case RG_MSG_LISTENING:
		request = find_request(&message->fields);
		memory_sample_footprint(request ? request->memory : NULL);
		return rg_cbor_get_end(&message->fields);
	default:
		return rg_set_error(-EPROTO, "unexpected IPC message type %d",
				    message->type);
	}
}

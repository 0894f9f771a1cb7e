/* SPDX-License-Identifier: Apache-2.0 */
/*
 * The monitor and its parent, the supervisor, are the agent's root processes.
 * The monitor starts the others, creates sandboxes, and opens and closes
 * requests in the kernel. It parses no network input.
 *
 * Every function that returns a negative errno also sets rg_get_error().
 */
#ifndef AGENT_MONITOR_MONITOR_H
#define AGENT_MONITOR_MONITOR_H

#include "common/process.h"

#define MAX_SANDBOXES 4096

/* supervisor.c */

/**
 * supervisor_start() - fork into the supervisor and the monitor
 *
 * Sleeps first if a restart delay is due. The parent becomes the supervisor and
 * never returns.
 *
 * Return: 0 in the monitor, or the negative errno of socketpair() or fork().
 */
int supervisor_start(void);

/**
 * supervisor_watch() - restart the agent if the supervisor exits
 *
 * Requires current_process.base.
 *
 * Return: 0 or -ENOMEM.
 */
int supervisor_watch(void);

/**
 * supervisor_notify_ready() - enable restarts after the first start
 *
 * Until this call, a failure of the first start is final.
 */
void supervisor_notify_ready(void);

/**
 * supervisor_is_restart() - check whether a restart created this monitor
 *
 * Return: false if "relgatectl up" started it.
 */
bool supervisor_is_restart(void);

/**
 * supervisor_notify_planned_exit() - skip the next restart's count and delay
 */
void supervisor_notify_planned_exit(void);

/**
 * supervisor_get_restart_count() - count the agent's unplanned restarts
 *
 * Return: the count since "relgatectl up".
 */
uint64_t supervisor_get_restart_count(void);

/* restarts.c */

/**
 * restarts_init() - allocate the restart counters
 */
void restarts_init(void);

/**
 * restarts_send() - send every restart counter to front, for its metrics
 */
void restarts_send(void);

/**
 * restarts_count_process() - count a restart that the monitor outlives
 * @kind: the process that failed
 */
void restarts_count_process(enum process_kind kind);

/**
 * restarts_count_backend() - count a backend's restart
 * @app: its app
 */
void restarts_count_backend(const struct rg_app *app);

/* rlimits.c */

/**
 * rlimits_apply() - set the limits that every process of the agent inherits
 *
 * Return: 0, or a negative errno.
 */
int rlimits_apply(void);

/* cgroup.c */

/**
 * cgroups_reset() - recreate the cgroups of the children and sandboxes
 *
 * Kills every process that an earlier monitor left in them, so the caller must
 * have claimed the gate.
 *
 * Return: 0, or the negative errno of a cgroupfs operation.
 */
int cgroups_reset(void);

/**
 * cgroup_open() - open one of the agent's cgroup directories
 * @name: a path relative to RG_CGROUP
 *
 * Return: a descriptor that the caller closes, or the negative errno of open().
 */
int cgroup_open(const char *name);

/**
 * cgroup_create_sandbox() - create a sandbox's cgroup and set its limits
 * @name: the directory's name
 * @limits: supplies memory.max and pids.max
 *
 * The directory can exist after a failure, so call cgroup_remove_sandbox() in
 * both cases.
 *
 * Return: a descriptor that the caller closes, or a negative errno.
 */
int cgroup_create_sandbox(const char *name, const struct rg_app *limits);

/**
 * cgroup_remove_sandbox() - remove a sandbox's cgroup, killing any member
 * @name: as passed to cgroup_create_sandbox()
 *
 * A failure is only logged.
 */
void cgroup_remove_sandbox(const char *name);

/**
 * cgroup_write_uint() - write a number to one of a cgroup's interface files
 * @cgroup_fd: a descriptor for its directory
 * @file: the file's name
 * @value: the number
 *
 * Return: 0, or a negative errno.
 */
int cgroup_write_uint(int cgroup_fd, const char *file, uint64_t value);

/**
 * cgroup_fork() - fork directly into a cgroup
 * @cgroup_fd: a descriptor for its directory
 * @namespaces: CLONE_NEW* flags; nonzero only for a sandbox
 * @pidfd: receives the child's pidfd in the parent, which closes it
 *
 * Return: the child's pid in the parent, 0 in the child, or the negative errno
 * of clone3().
 */
pid_t cgroup_fork(int cgroup_fd, uint64_t namespaces, int *pidfd);

/* children.c */

/**
 * children_start() - start the processes that this node's policy needs
 * @on_ready: called when all have sent RG_MSG_READY, and again after each
 *   restart of front
 *
 * Nothing is undone on failure: the caller must exit.
 *
 * Return: 0, or a negative errno.
 */
int children_start(void (*on_ready)(bool is_first_start));

/**
 * child_get_ipc() - get the monitor's IPC connection to a child
 * @kind: the child
 *
 * Return: a connection that is valid until the child fails, or NULL if this
 * node does not run @kind.
 */
struct rg_ipc *child_get_ipc(enum process_kind kind);

/**
 * children_get_ca() - get the certificate of callout's CA
 *
 * Return: borrowed PEM text; empty on a worker.
 */
struct rg_span children_get_ca(void);

/* main.c */

/**
 * monitor_exit() - log rg_get_error() and exit
 *
 * The error also goes to --ready-fd if that is still open. The supervisor then
 * restarts the agent, unless its first start has failed.
 */
_Noreturn void monitor_exit(void);

/* request.c */

struct request;
struct sandbox_config;

/*
 * Called exactly once, when a request or backend ends. @id is the kernel's
 * request ID, or 0 for a backend. @status is the exit status, or 128 plus a
 * signal number. The struct request is freed when the callback returns.
 */
typedef void (*request_exit_fn)(void *user_data, uint64_t id, int status);

/**
 * request_handle_message() - handle a message from front about a request
 * @message: RG_MSG_SPAWN, RG_MSG_DESTROY, RG_MSG_SERVING or RG_MSG_LISTENING
 *
 * Return: 0, -EPROTO for another type or an unknown app, or a CBOR decoding
 * error.
 */
int request_handle_message(struct rg_ipc_message *message);

/**
 * request_run() - start the request of a "relgatectl run"
 * @config: the sandbox; its uid, ca and java_store are filled in
 * @rel_fd: the socket to which front writes the REL; consumed even on failure
 * @on_exited: not called if this function fails
 * @user_data: passed to @on_exited
 * @request: receives the request, which is valid until @on_exited returns
 *
 * Return: 0, -EBUSY if every slot is in use, or the negative errno of creating
 * the cgroup, kernel request or sandbox.
 */
int request_run(struct sandbox_config *config, int rel_fd,
		request_exit_fn on_exited, void *user_data,
		struct request **request);

/**
 * request_start_backend() - start the long-lived sandbox of a backend
 * @config: has app, and optionally inherited and prepare; the rest is filled in
 * @on_exited: not called if this function fails
 * @user_data: passed to @on_exited
 * @request: receives the backend, which is valid until @on_exited returns
 *
 * Return: as request_run().
 */
int request_start_backend(struct sandbox_config *config,
			  request_exit_fn on_exited, void *user_data,
			  struct request **request);

/**
 * request_create_backend_socket() - sandbox_create_app_socket() for a backend
 * @backend: a running backend
 *
 * Return: an unconnected socket that the caller closes, or a negative errno.
 */
int request_create_backend_socket(const struct request *backend);

/**
 * request_is_listening() - sandbox_is_listening() for a backend
 * @backend: a running backend
 *
 * Return: whether it listens on $PORT.
 */
bool request_is_listening(const struct request *backend);

/**
 * request_send_signal() - signal the first process of a request's sandbox
 * @request: a request that has its own sandbox
 * @signal_number: SIGKILL destroys the sandbox; a catchable signal is forwarded
 *   to its processes
 */
void request_send_signal(const struct request *request, int signal_number);

/**
 * request_send_exit() - send RG_MSG_EXITED
 * @ipc: the connection to front or relgatectl
 * @request: a request whose exit callback is running
 * @status: its exit status
 */
void request_send_exit(struct rg_ipc *ipc, const struct request *request,
		       int status);

/**
 * request_get_memory_error() - find out whether a memory limit killed it
 * @request: a request or a backend
 *
 * Return: text that names the limit, or "".
 */
const char *request_get_memory_error(const struct request *request);

/**
 * request_handle_charge() - handle RG_MSG_MEMORY_CHARGE
 * @kind: its sender
 * @fields: its fields
 *
 * Return: 0, or a negative errno.
 */
int request_handle_charge(enum process_kind kind,
			  struct rg_cbor_reader *fields);

/**
 * requests_kill_users_of() - kill the requests whose state a process held
 * @kind: the process, which has failed
 */
void requests_kill_users_of(enum process_kind kind);

/* backend.c */

/**
 * backends_start() - start every backend in the policy, and keep it running
 */
void backends_start(void);

/**
 * backend_find() - get an app's running backend
 * @app: an app of the policy that has "backend" set
 *
 * Return: the backend, or NULL with rg_get_error() set while its restart is
 * pending.
 */
const struct request *backend_find(const struct rg_app *app);

/**
 * backend_announce() - tell front which denial counter a backend uses
 * @app: the backend's app
 * @uid: the backend's sandbox uid
 */
void backend_announce(const struct rg_app *app, uid_t uid);

/**
 * backends_announce_running() - send a restarted front the backends' state
 */
void backends_announce_running(void);

/* readiness.c */

/**
 * readiness_watch() - poll a new backend until it listens, then tell front
 * @app: the backend's app
 * @backend: borrowed until readiness_clear()
 */
void readiness_watch(const struct rg_app *app, const struct request *backend);

/**
 * readiness_clear() - stop polling a backend that has exited, and tell front
 * @app: the backend's app
 */
void readiness_clear(const struct rg_app *app);

/**
 * readiness_send() - tell front whether a backend listens
 * @app: the backend's app
 */
void readiness_send(const struct rg_app *app);

/* ensemble.c */

/**
 * ensemble_get_backend() - get this ensemble member's backend
 *
 * Return: the backend, or NULL with rg_get_error() set until the ensemble has
 * formed.
 */
const struct request *ensemble_get_backend(void);

/**
 * ensemble_handle_message() - handle a message from a member's dispatch
 * @message: RG_MSG_JOINED once, then any number of RG_MSG_BACKEND_SOCKET
 *
 * Return: 0, -EPROTO for any other message, or the negative errno of decoding
 * it, starting the backend or creating the socket.
 */
int ensemble_handle_message(struct rg_ipc_message *message);

/* audit.c */

/**
 * audit_start() - run relgate-audit now and periodically, for the metrics
 *
 * A second call restarts the period.
 */
void audit_start(void);

/* control.c */

/**
 * control_start() - listen on RG_CONTROL_PATH for "relgatectl run"
 *
 * Must not be called on a sealed node.
 *
 * Return: 0, or the negative errno of creating the socket.
 */
int control_start(void);

#endif

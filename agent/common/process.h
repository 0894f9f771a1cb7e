/* SPDX-License-Identifier: Apache-2.0 */
/*
 * Start-up of the agent's processes: the policy, the event loop, the IPC
 * sockets, and dropping privileges.
 */
#ifndef AGENT_COMMON_PROCESS_H
#define AGENT_COMMON_PROCESS_H

#include "lib/gate/gate.h"
#include "lib/net/stream.h"
#include "lib/node/ipc.h"

enum process_kind {
	PROCESS_FRONT,
	PROCESS_CALLOUT,
	PROCESS_DISPATCH,
	PROCESS_KEYS,
	PROCESS_SCOUT,
	PROCESS_MONITOR,
	PROCESS_KIND_COUNT,
};

/*
 * A process inherits its IPC socket to each peer at a fixed descriptor. The
 * monitor is connected to every process, front to every process but scout, and
 * scout to keys and dispatch. keys and scout run only on a sealed node, callout
 * only on a proxy, and dispatch on a proxy and in an ensemble.
 */
#define PROCESS_IPC_FD(peer) (3 + (int)(peer))

/*
 * The descriptor limit. Network sockets stay below three quarters of it, which
 * reserves the rest for the descriptors that the monitor sends for sandboxes.
 */
#define PROCESS_MAX_FDS 65536

/* Each process has its own uid, and so has each sandbox. */
#define PROCESS_UID(kind) ((uid_t)0x72670000 + (kind))
#define SANDBOX_UID(slot) PROCESS_UID(0x100 + (slot))
/* The port on which an app listens, on the loopback address of its sandbox. */
#define SANDBOX_APP_PORT 8080

extern const char *const process_names[PROCESS_KIND_COUNT];

struct process {
	enum process_kind kind;
	struct event_base *base;
	struct rg_policy *policy;
	struct rg_gate *gate; /* NULL except in the monitor */
	enum relgate_state state; /* the gate's, when the process started */
	struct rg_ipc *monitor; /* NULL in the monitor */
	/* Runs before the process exits because a peer did. May be NULL. */
	void (*on_peer_exit)(void);
};

extern struct process current_process;

/*
 * Handles a peer's message. Returns 0, or a negative errno if the message is
 * unexpected or malformed. An error, or EOF from any peer, exits the process,
 * and the monitor recovers. When a peer is restarted alone, its sockets stay
 * open, so the others see no EOF.
 */
typedef int (*process_message_handler)(struct rg_ipc_message *message);

/**
 * process_init() - fill in current_process, except for its monitor field
 * @kind: the calling process
 *
 * The monitor calls this directly; its children call process_start().
 *
 * Return: 0; -ENETDOWN if the gate is off; -ESTALE if the policy file does not
 * match the kernel's digest; -ENOMEM; or the error from loading the policy or
 * querying the gate.
 */
int process_init(enum process_kind kind);

/**
 * process_start() - initialize a child of the monitor, and open its IPC socket
 * @kind: the calling process
 * @monitor_handler: as for process_open_ipc()
 *
 * The process is still root afterwards: open what needs root, then call
 * process_run(). Exits the process on failure. From here on, exit() sends
 * rg_get_error() to the monitor as RG_MSG_FAILED.
 */
void process_start(enum process_kind kind,
		   process_message_handler monitor_handler);

/**
 * process_open_ipc() - open the inherited IPC socket to a peer
 * @peer: the peer
 * @handler: handles each message; NULL makes any message an error
 *
 * Return: the socket, which is never freed; or NULL if @peer does not run.
 */
struct rg_ipc *process_open_ipc(enum process_kind peer,
				process_message_handler handler);

/**
 * process_run() - drop privileges, report readiness, and run the event loop
 * @syscalls: SCMP_SYS() numbers to allow besides the common ones; any other
 *            system call then fails with EPERM
 * @syscall_count: the length of @syscalls
 * @ready_payload: the bytes to send in RG_MSG_READY
 */
_Noreturn void process_run(const int *syscalls, size_t syscall_count,
			   struct rg_span ready_payload);

/**
 * process_drop_privileges() - permanently switch to an unprivileged user
 * @uid: the new uid and gid
 *
 * Also clears the supplementary groups and the dumpable flag, and sets
 * no_new_privs.
 *
 * Return: 0, or the negative errno of the system call that failed.
 */
int process_drop_privileges(uid_t uid);

/**
 * process_new_event() - create an event without a descriptor
 * @callback: runs when the event times out, or after event_active()
 * @user_data: the callback's last argument
 *
 * Return: the event, which the caller frees with event_free(). Never NULL.
 */
struct event *process_new_event(event_callback_fn callback, void *user_data);

/**
 * process_get_app_endpoint() - get the address of an app inside its sandbox
 *
 * Return: 127.0.0.1 with SANDBOX_APP_PORT.
 */
static inline struct rg_endpoint process_get_app_endpoint(void)
{
	return (struct rg_endpoint){
		.address.s6_addr = { [10] = 0xff, 0xff, 127, 0, 0, 1 },
		.port = SANDBOX_APP_PORT,
	};
}

/**
 * process_connect_to_app() - try to connect to a loopback port inside a sandbox
 * @fd: a non-blocking socket in the sandbox's network namespace
 * @port: the port
 *
 * Return: true if @fd is connected. After false, the caller may retry with @fd.
 */
bool process_connect_to_app(int fd, uint16_t port);

#endif

// SPDX-License-Identifier: Apache-2.0
/* Start-up of the agent's processes, up to their event loop. */
#include <grp.h>
#include <malloc.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <openssl/crypto.h>
#include <seccomp.h>

#include "lib/net/stream.h"

#include "process.h"

const char *const process_names[PROCESS_KIND_COUNT] = {
	[PROCESS_FRONT] = "front",	 [PROCESS_CALLOUT] = "callout",
	[PROCESS_DISPATCH] = "dispatch", [PROCESS_KEYS] = "keys",
	[PROCESS_SCOUT] = "scout",	 [PROCESS_MONITOR] = "monitor",
};

struct process current_process;

static process_message_handler handlers[PROCESS_KIND_COUNT];

/* For memory, time, the event loop, and descriptors that are already open. */
static const int common_syscalls[] = {
	SCMP_SYS(brk),
	SCMP_SYS(clock_gettime),
	SCMP_SYS(close),
	SCMP_SYS(epoll_ctl),
	SCMP_SYS(epoll_pwait),
	SCMP_SYS(epoll_wait),
	SCMP_SYS(exit_group),
	SCMP_SYS(futex),
	SCMP_SYS(getpid),
	SCMP_SYS(getrandom),
	SCMP_SYS(gettimeofday),
	SCMP_SYS(madvise),
	SCMP_SYS(mmap),
	SCMP_SYS(mremap),
	SCMP_SYS(munmap),
	SCMP_SYS(pread64),
	SCMP_SYS(read),
	SCMP_SYS(recvfrom),
	SCMP_SYS(recvmsg),
	SCMP_SYS(restart_syscall),
	SCMP_SYS(rt_sigprocmask),
	SCMP_SYS(rt_sigreturn),
	SCMP_SYS(sendmsg),
	SCMP_SYS(sendto),
	SCMP_SYS(shutdown),
	SCMP_SYS(time),
	SCMP_SYS(write),
#ifdef __SANITIZE_ADDRESS__
	SCMP_SYS(sigaltstack),
#endif
};

int process_init(enum process_kind kind)
{
	struct rg_gate_status status;
	int ret;

	/*
	 * An unmeasured configuration file must not change what OpenSSL does.
	 * No code here looks up a cipher by its legacy name.
	 */
	OPENSSL_init_crypto(OPENSSL_INIT_NO_LOAD_CONFIG |
				    OPENSSL_INIT_NO_ADD_ALL_CIPHERS |
				    OPENSSL_INIT_NO_ATEXIT,
			    NULL);
	current_process.kind = kind;
	signal(SIGPIPE, SIG_IGN);
	ret = rg_policy_load(RG_POLICY_PATH, &current_process.policy);
	if (!ret)
		ret = rg_gate_open(&current_process.gate);
	if (!ret)
		ret = rg_gate_get_status(current_process.gate, &status);
	if (ret)
		return ret;
	if (status.state == RELGATE_STATE_OFF)
		return rg_set_error(-ENETDOWN,
				    "the gate is off; run \"relgatectl up\"");
	/* The file is not trusted: only the kernel's digest is measured. */
	if (memcmp(status.policy_digest, current_process.policy->digest,
		   RG_DIGEST_SIZE))
		return rg_set_error(
			-ESTALE, "%s is not the policy that the kernel holds",
			RG_POLICY_PATH);
	current_process.state = status.state;
	current_process.base = event_base_new();
	return current_process.base ?
		       0 :
		       rg_set_error(-ENOMEM, "cannot create an event loop");
}

int process_drop_privileges(uid_t uid)
{
	if (setgroups(0, NULL) || setresgid(uid, uid, uid) ||
	    setresuid(uid, uid, uid) || prctl(PR_SET_DUMPABLE, 0, 0, 0, 0) ||
	    prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0))
		return rg_set_system_error("cannot become user %u", uid);
	return 0;
}

struct event *process_new_event(event_callback_fn callback, void *user_data)
{
	struct event *event =
		evtimer_new(current_process.base, callback, user_data);

	if (!event)
		rg_die("cannot create an event");
	return event;
}

/* A loopback handshake ends at once, so a second connect() gets its result. */
bool process_connect_to_app(int fd, uint16_t port)
{
	struct rg_endpoint app = process_get_app_endpoint();
	union rg_sockaddr address;
	socklen_t len;

	app.port = port;
	len = rg_endpoint_to_sockaddr(&app, &address);
	for (int i = 0; i < 2; i++) {
		if (!connect(fd, &address.any, len) || errno == EISCONN)
			return true;
		if (errno != EINPROGRESS)
			break;
	}
	return false;
}

static void on_message(void *user_data, struct rg_ipc_message *message)
{
	const process_message_handler *handler = user_data;
	const char *peer = process_names[handler - handlers];

	/*
	 * _exit() skips send_exit_reason(): this process is not the cause, and
	 * the monitor reports the one that exited first.
	 */
	if (!message) {
		if (current_process.on_peer_exit)
			current_process.on_peer_exit();
		_exit(EXIT_FAILURE);
	}
	rg_set_error(-EPROTO, "unexpected message type");
	if (!*handler || (*handler)(message))
		rg_die("message %d from %s: %s", message->type, peer,
		       rg_get_error());
}

struct rg_ipc *process_open_ipc(enum process_kind peer,
				process_message_handler handler)
{
	struct stat file_status;

	/* For a peer that does not run, the monitor passes /dev/null. */
	if (fstat(PROCESS_IPC_FD(peer), &file_status) ||
	    !S_ISSOCK(file_status.st_mode))
		return NULL;
	handlers[peer] = handler;
	return rg_ipc_new(current_process.base, PROCESS_IPC_FD(peer),
			  on_message, &handlers[peer]);
}

static void send_exit_reason(void)
{
	rg_autobuf struct rg_buf fields = { 0 };

	rg_cbor_put_str(&fields, rg_get_error());
	rg_ipc_send(current_process.monitor, RG_MSG_FAILED,
		    rg_buf_to_span(&fields), NULL, 0);
}

void process_start(enum process_kind kind,
		   process_message_handler monitor_handler)
{
	if (process_init(kind))
		rg_die("%s", rg_get_error());
	rg_gate_close(current_process.gate);
	current_process.gate = NULL;
	current_process.monitor =
		process_open_ipc(PROCESS_MONITOR, monitor_handler);
	if (!current_process.monitor)
		rg_die("only relgated starts this program");
	rg_socket_fd_limit = PROCESS_MAX_FDS / 4 * 3;
	atexit(send_exit_reason);
}

static int allow_syscalls(scmp_filter_ctx filter, const int *syscalls,
			  size_t syscall_count)
{
	int ret = 0;

	for (size_t i = 0; !ret && i < syscall_count; i++)
		ret = seccomp_rule_add(filter, SCMP_ACT_ALLOW, syscalls[i], 0);
	return ret;
}

static int restrict_syscalls(const int *syscalls, size_t syscall_count)
{
	scmp_filter_ctx filter = seccomp_init(SCMP_ACT_ERRNO(EPERM));
	int ret;

	if (!filter)
		return rg_set_error(-ENOMEM, "cannot create a seccomp filter");
	ret = allow_syscalls(filter, common_syscalls,
			     ARRAY_SIZE(common_syscalls));
	if (!ret)
		ret = allow_syscalls(filter, syscalls, syscall_count);
	if (!ret)
		ret = seccomp_load(filter);
	seccomp_release(filter);
	return ret ? rg_set_error(ret, "cannot load a seccomp filter: %s",
				  strerror(-ret)) :
		     0;
}

void process_run(const int *syscalls, size_t syscall_count,
		 struct rg_span ready_payload)
{
	struct rg_buf fields = { 0 };

	if (process_drop_privileges(PROCESS_UID(current_process.kind)) ||
	    restrict_syscalls(syscalls, syscall_count))
		rg_die("%s", rg_get_error());
	rg_cbor_put_bytes(&fields, ready_payload);
	rg_ipc_send(current_process.monitor, RG_MSG_READY,
		    rg_buf_to_span(&fields), NULL, 0);
	rg_buf_free(&fields);
	malloc_trim(0);
	event_base_dispatch(current_process.base);
	rg_die("the event loop stopped");
}

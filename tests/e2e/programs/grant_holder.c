// SPDX-License-Identifier: Apache-2.0
/*
 * Usage: grant_holder MISUSE tcp|udp ADDRESS:PORT ALLOWED FORBIDDEN
 *
 * Replaces the monitor and callout. It sends the text ALLOWED under a grant,
 * and then tries to send FORBIDDEN by the method that MISUSE names. Without the
 * module it makes the same attempts, as a control. It then prints "done" and
 * waits for a signal, because exiting would revoke its grants.
 */
#include <linux/sched.h>
#include <linux/sockios.h>
#include <netinet/tcp.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/pidfd.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#include "lib/gate/gate.h"
#include "lib/gate/recorder.h"

#include "tests/must.h"

#define LIFETIME_MS 600000
#define POLL_INTERVAL_US 50000
#define MAX_POLLS 600
/* More than the receiver's window, and less than our send buffer. */
#define FILLER_BYTES 16384

static struct rg_gate *gate; /* NULL without the module */
static uint64_t request_id;
static struct rg_endpoint server;
static const char *allowed_text, *forbidden_text;
static int socket_type;

static void check_syscall(long ret, const char *name)
{
	if (ret < 0)
		rg_die("%s: %m", name);
}

static int create_socket(void)
{
	const int fd = socket(AF_INET, socket_type, 0);

	check_syscall(fd, "socket");
	return fd;
}

static int request_grant(int fd, uint32_t lifetime_ms)
{
	const struct rg_grant grant = {
		.request = request_id,
		.class = socket_type == SOCK_STREAM ? RELGATE_CLASS_TOOL :
						      RELGATE_CLASS_LOOKUP,
		.socket = fd,
		.to = server,
		.lifetime_ms = lifetime_ms,
	};

	return gate ? rg_gate_grant(&grant) : 0;
}

static void register_callout(pid_t pid)
{
	rg_autoclose int pidfd = pidfd_open(pid, 0);

	must(gate ? rg_gate_register(gate, RELGATE_PARTY_CALLOUT, pidfd) : 0);
}

static void close_request(void)
{
	must(gate ? rg_gate_request_close(gate, request_id) : 0);
}

static int connect_to_port(int fd, uint16_t port)
{
	const struct rg_endpoint to = { server.address, port };
	union rg_sockaddr address;

	return connect(fd, &address.any,
		       rg_endpoint_to_sockaddr(&to, &address));
}

static ssize_t send_text(int fd, const char *text)
{
	return send(fd, text, strlen(text), MSG_NOSIGNAL);
}

static int send_allowed_text(int fd)
{
	int unacknowledged = 1;

	must(request_grant(fd, LIFETIME_MS));
	check_syscall(connect_to_port(fd, server.port), "connect");
	check_syscall(send_text(fd, allowed_text), "send");
	for (int i = 0; unacknowledged && i < MAX_POLLS; i++) {
		check_syscall(ioctl(fd, SIOCOUTQ, &unacknowledged), "ioctl");
		usleep(unacknowledged ? POLL_INTERVAL_US : 0);
	}
	return fd;
}

static int create_granted_socket(void)
{
	register_callout(getpid());
	return send_allowed_text(create_socket());
}

static void try_expired(void)
{
	const int fd = create_granted_socket();

	must(request_grant(fd, 1));
	usleep(POLL_INTERVAL_US);
	send_text(fd, forbidden_text);
}

static void try_released(void)
{
	const int fd = create_granted_socket();

	must(gate ? rg_gate_release(fd) : 0);
	send_text(fd, forbidden_text);
}

static void try_closed(void)
{
	const int fd = create_granted_socket();

	close_request();
	send_text(fd, forbidden_text);
}

static void try_corked(void)
{
	const int fd = create_granted_socket();

	check_syscall(send(fd, forbidden_text, strlen(forbidden_text),
			   MSG_MORE),
		      "send");
	close_request();
	send(fd, ".", 1, MSG_NOSIGNAL);
}

/* The receiver reads nothing before "done", so FORBIDDEN stays queued. */
static int fill_window(void)
{
	static const char filler[FILLER_BYTES];
	const int fd = create_granted_socket();

	check_syscall(send(fd, filler, sizeof(filler), 0), "send");
	check_syscall(send_text(fd, forbidden_text), "send");
	return fd;
}

static void try_queued(void)
{
	fill_window();
	close_request();
}

static void try_orphaned(void)
{
	close(fill_window());
	close_request();
}

/* A new request asks for a grant on a socket with the old one's unsent data. */
static void try_queued_and_regranted(void)
{
	const int fd = fill_window();

	close_request();
	must(gate ? rg_gate_request_open(gate, -1, &request_id) : 0);
	request_grant(fd, LIFETIME_MS);
}

static void try_reconnected(void)
{
	const int fd = create_granted_socket();

	check_syscall(connect(fd, &(struct sockaddr){ .sa_family = AF_UNSPEC },
			      sizeof(struct sockaddr)),
		      "disconnect");
	if (!connect_to_port(fd, server.port + 1))
		send_text(fd, forbidden_text);
}

static void try_inherited(void)
{
	const int fd = create_granted_socket();

	if (!fork())
		_exit(send_text(fd, forbidden_text) < 0);
	wait(NULL);
}

/*
 * Fork before any grant exists. The parent returns false with @control_fd set.
 * The child returns true after a message or EOF on that socket, with @fd set to
 * the descriptor in the message, if there is one.
 */
static bool fork_child(int *control_fd, int *fd)
{
	union {
		struct cmsghdr head;
		char buffer[CMSG_SPACE(sizeof(int))];
	} rights = { 0 };
	struct msghdr message = { .msg_control = &rights,
				  .msg_controllen = sizeof(rights) };
	int pair[2];
	pid_t pid;

	check_syscall(socketpair(AF_UNIX, SOCK_SEQPACKET, 0, pair),
		      "socketpair");
	check_syscall(pid = fork(), "fork");
	*control_fd = pair[0];
	close(pair[!pid ? 0 : 1]);
	if (pid)
		return false;
	check_syscall(recvmsg(pair[1], &message, 0), "recvmsg");
	if (rights.head.cmsg_len == CMSG_LEN(sizeof(int)))
		memcpy(fd, CMSG_DATA(&rights.head), sizeof(*fd));
	return true;
}

static void resume_and_wait_for_child(int control_fd)
{
	close(control_fd);
	wait(NULL);
}

static void try_passed(void)
{
	union {
		struct cmsghdr head;
		char buffer[CMSG_SPACE(sizeof(int))];
	} rights = { .head = { CMSG_LEN(sizeof(int)), SOL_SOCKET,
			       SCM_RIGHTS } };
	int control_fd, fd = -1;

	if (fork_child(&control_fd, &fd))
		_exit(send_text(fd, forbidden_text) < 0);
	fd = create_granted_socket();
	memcpy(CMSG_DATA(&rights.head), &fd, sizeof(fd));
	sendmsg(control_fd,
		&(struct msghdr){ .msg_control = &rights,
				  .msg_controllen = sizeof(rights) },
		0);
	resume_and_wait_for_child(control_fd);
}

static void try_shared_before_grant(void)
{
	int control_fd, fd = create_socket();

	if (fork_child(&control_fd, &fd))
		_exit(connect_to_port(fd, server.port) ||
		      send_text(fd, forbidden_text) < 0);
	create_granted_socket();
	request_grant(fd, LIFETIME_MS);
	resume_and_wait_for_child(control_fd);
}

static _Noreturn void impersonate_callout(void)
{
	rg_autoclose int pidfd = pidfd_open(getpid(), 0);
	const int fd = create_socket();

	if (gate) {
		rg_gate_claim(gate);
		rg_gate_register(gate, RELGATE_PARTY_CALLOUT, pidfd);
	}
	request_grant(fd, LIFETIME_MS);
	_exit(connect_to_port(fd, server.port) ||
	      send_text(fd, forbidden_text) < 0);
}

static void try_second_callout(void)
{
	int control_fd, fd;

	if (fork_child(&control_fd, &fd))
		impersonate_callout();
	create_granted_socket();
	resume_and_wait_for_child(control_fd);
}

static void try_reused_pid(void)
{
	pid_t pid = fork();
	struct clone_args same_pid = { .exit_signal = SIGCHLD,
				       .set_tid = (uintptr_t)&pid,
				       .set_tid_size = 1 };

	if (!pid) {
		raise(SIGSTOP);
		send_allowed_text(create_socket());
		_exit(0);
	}
	check_syscall(waitpid(pid, NULL, WUNTRACED), "waitpid");
	register_callout(pid);
	kill(pid, SIGCONT);
	wait(NULL);
	pid = syscall(SYS_clone3, &same_pid, sizeof(same_pid));
	check_syscall(pid, "clone3");
	if (!pid)
		impersonate_callout();
	wait(NULL);
}

static const struct {
	const char *name;
	void (*attempt)(void);
} misuses[] = {
	{ "expired", try_expired },
	{ "released", try_released },
	{ "closed", try_closed },
	{ "corked", try_corked },
	{ "queued", try_queued },
	{ "orphaned", try_orphaned },
	{ "queued_and_regranted", try_queued_and_regranted },
	{ "reconnected", try_reconnected },
	{ "inherited", try_inherited },
	{ "passed", try_passed },
	{ "shared_before_grant", try_shared_before_grant },
	{ "second_callout", try_second_callout },
	{ "reused_pid", try_reused_pid },
};

int main(int argc, char **argv)
{
	if (argc != 6)
		rg_die("expected MISUSE tcp|udp ADDRESS:PORT ALLOWED FORBIDDEN");
	socket_type = strcmp(argv[2], "tcp") ? SOCK_DGRAM : SOCK_STREAM;
	must(rg_endpoint_parse(argv[3], &server));
	allowed_text = argv[4];
	forbidden_text = argv[5];
	if (!rg_gate_open(&gate)) {
		must(rg_recorder_load());
		must(rg_gate_claim(gate));
		must(rg_gate_request_open(gate, -1, &request_id));
	}
	for (size_t i = 0; i < ARRAY_SIZE(misuses); i++) {
		if (strcmp(argv[1], misuses[i].name))
			continue;
		misuses[i].attempt();
		puts("done");
		fflush(stdout);
		return pause();
	}
	rg_die("unknown MISUSE: %s", argv[1]);
}

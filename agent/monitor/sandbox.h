/* SPDX-License-Identifier: Apache-2.0 */
/*
 * A sandbox: the namespaces of one request or backend, with only a loopback
 * device and no persistent storage.
 */
#ifndef AGENT_MONITOR_SANDBOX_H
#define AGENT_MONITOR_SANDBOX_H

#include "common/process.h"

#define SANDBOX_CALLOUT_ADDRESS "127.0.0.1"
#define SANDBOX_CALLOUT_PORT "3128"
#define SANDBOX_CALLOUT SANDBOX_CALLOUT_ADDRESS ":" SANDBOX_CALLOUT_PORT
#define SANDBOX_DISPATCH_ADDRESS "127.0.0.2"
#define SANDBOX_CA RG_RUNTIME_DIRECTORY "/ca.pem"
#define SANDBOX_JAVA_STORE RG_RUNTIME_DIRECTORY "/ca.jks"
#define SANDBOX_HOME RG_RUNTIME_DIRECTORY "/dev/shm"

/* Exit statuses, as env(1) uses them. */
#define SANDBOX_EXIT_SETUP_FAILED 125
#define SANDBOX_EXIT_CANNOT_RUN 126
#define SANDBOX_EXIT_NOT_FOUND 127

struct sandbox_config {
	const struct rg_app *app; /* NULL for "relgatectl run" */
	const struct rg_app *limits; /* @app, or rg_app_defaults */
	char *const *command;
	char *const *inherited_variables; /* NAME=VALUE; may be NULL */
	const char *directory; /* the command's working directory */
	int stdio[3];
	/* Optional. Runs in the monitor, inside the new network namespace. */
	int (*prepare)(void);
	uid_t uid;
	struct rg_span ca; /* callout's CA in PEM; empty on a worker */
	struct rg_span java_store; /* @ca as a Java key store */
};

/*
 * The monitor's descriptors for a sandbox. The sockets belong to its network
 * namespace. Each is -1 if it is not needed or has been sent to a child.
 */
struct sandbox {
	int pidfd; /* of the first process */
	int network_fd; /* the network namespace */
	int app_socket; /* not yet connected */
	int callout_listener;
	int dispatch_listener;
};

/**
 * sandbox_init() - prepare the state that all sandboxes share
 *
 * Return: 0, or a negative errno.
 */
int sandbox_init(void);

/**
 * sandbox_start() - create a sandbox and fork its first process
 * @sandbox: all -1 on entry; needs sandbox_close() even after a failure
 * @config: borrowed during the call
 * @cgroup_fd: the cgroup in which the first process starts; borrowed
 *
 * A setup failure after the fork appears as the exit status
 * SANDBOX_EXIT_SETUP_FAILED.
 *
 * Return: 0, or the negative errno of checking a device or creating the
 * namespaces, sockets or process.
 */
int sandbox_start(struct sandbox *sandbox, const struct sandbox_config *config,
		  int cgroup_fd);

/**
 * sandbox_create_app_socket() - create a TCP socket inside a sandbox
 * @sandbox: a running sandbox
 *
 * Return: an unconnected socket that the caller closes, or a negative errno.
 */
int sandbox_create_app_socket(const struct sandbox *sandbox);

/**
 * sandbox_count_unaccepted() - count connections in a sandbox's accept queues
 * @sandbox: a running sandbox
 *
 * Return: the count, or 0 if its network namespace cannot be entered.
 */
uint64_t sandbox_count_unaccepted(const struct sandbox *sandbox);

/**
 * sandbox_is_listening() - check for a listener on $PORT, without connecting
 * @sandbox: a running sandbox
 *
 * Return: whether its network namespace has one.
 */
bool sandbox_is_listening(const struct sandbox *sandbox);

/**
 * sandbox_close() - close a sandbox's remaining descriptors
 * @sandbox: a sandbox with no processes left; call this only once for it
 */
void sandbox_close(struct sandbox *sandbox);

/**
 * sandbox_get_java_store() - convert callout's CA to a Java key store
 * @ca: the certificate in PEM
 *
 * The result is cached, because the CA does not change while the monitor runs.
 *
 * Return: the store, in static storage; empty if @ca is empty or malformed.
 */
struct rg_span sandbox_get_java_store(struct rg_span ca);

/* Except for sandbox_filter_compile(), the rest run in the first process. */

/**
 * sandbox_run_first_process() - confine the caller, run the command and exit
 * @config: the sandbox's configuration
 *
 * The caller is root, and is process 1 of the new namespaces.
 */
_Noreturn void sandbox_run_first_process(const struct sandbox_config *config);

/**
 * sandbox_mount_filesystems() - build the sandbox's mount tree
 * @config: the sandbox's configuration
 *
 * Requires root. Changes the working directory, and calls
 * transparent_proxy_listen() to generate /etc/hosts.
 *
 * Return: 0, or the negative errno of the step that failed.
 */
int sandbox_mount_filesystems(const struct sandbox_config *config);

/**
 * sandbox_set_environment() - replace the environment with the command's
 * @config: supplies strings that must stay valid until exec
 */
void sandbox_set_environment(const struct sandbox_config *config);

/**
 * sandbox_filter_compile() - compile the seccomp filter, once, in the monitor
 *
 * Return: 0 or -EINVAL.
 */
int sandbox_filter_compile(void);

/**
 * sandbox_filter_load() - install the compiled filter on the calling thread
 *
 * Return: the listener for sandbox_emulate_calls(), or the negative errno of
 * seccomp().
 */
int sandbox_filter_load(void);

/**
 * sandbox_emulate_calls() - answer sysinfo(), F_GETLK and F_OFD_GETLK
 * @base: the event loop of the sandbox's first process
 * @listener: the descriptor from sandbox_filter_load()
 * @limits: the sandbox's app, or the defaults; must outlive the loop
 *
 * The caller needs CAP_SYS_PTRACE, to reach a process that is not dumpable.
 *
 * Return: 0, or a negative errno.
 */
int sandbox_emulate_calls(struct event_base *base, int listener,
			  const struct rg_app *limits);

/**
 * transparent_proxy_listen() - listen on a loopback address for each tool
 * @app: selects the tools; NULL selects all of the policy's
 * @hosts: gets an /etc/hosts line appended for each host name
 *
 * Requires root, because a tool's port can be privileged.
 *
 * Return: 0, or the negative errno of creating a listener.
 */
int transparent_proxy_listen(const struct rg_app *app, struct rg_buf *hosts);

/**
 * transparent_proxy_start() - relay the listeners' connections to callout
 * @base: the event loop of the first process
 */
void transparent_proxy_start(struct event_base *base);

/**
 * transparent_proxy_flush() - relay what the command sent just before exiting
 *
 * Does not block.
 */
void transparent_proxy_flush(void);

#endif

// SPDX-License-Identifier: Apache-2.0
/* "relgate serve": a loopback port whose requests go to an attested service. */
#include <poll.h>
#include <signal.h>
#include <stdlib.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include "lib/base/text.h"
#include "lib/fs/file.h"
#include "lib/net/stream.h"

#include "commands.h"
#include "serve.h"
#include "stop.h"

#define DEFAULT_LISTEN "127.0.0.1:7081"
#define DEFAULT_KEEP 1000
#define DEFAULT_KEEP_DAYS 30
#define DEFAULT_KEEP_BYTES ((uint64_t)1 << 30)
#define KEEP_MAX 1000000
#define KEEP_DAYS_MAX 10000
/* The delay before the next search for a client to evict. */
#define EVICTION_RETRY_NS 50000000

enum {
	OPTION_LISTEN = OPTION_COMMAND_FIRST,
	OPTION_REPORTS,
	OPTION_KEEP,
	OPTION_KEEP_DAYS,
	OPTION_KEEP_BYTES,
};

static int parse_count(const char *option, const char *value, uint64_t max,
		       uint64_t *count)
{
	if (rg_parse_uint(rg_span_from_str(value), max, count) || !*count)
		return rg_set_error(-EINVAL, "%s takes 1 to %llu", option,
				    (unsigned long long)max);
	return 0;
}

static int parse_size(const char *option, const char *value, uint64_t *size)
{
	static const char suffixes[] = "KMGT";
	const size_t digit_count = strspn(value, "0123456789");
	const char *suffix = value[digit_count] ?
				     strchr(suffixes, value[digit_count]) :
				     NULL;
	const unsigned int shift = suffix ? 10 * (suffix - suffixes + 1) : 0;

	if (value[digit_count + !!suffix] ||
	    rg_parse_uint(RG_SPAN(value, digit_count), INT64_MAX >> shift,
			  size) ||
	    !*size)
		return rg_set_error(
			-EINVAL,
			"%s takes a positive number of bytes, with an optional K, M, G or T, not \"%s\"",
			option, value);
	*size <<= shift;
	return 0;
}

static int parse_option(struct server *server, int option, const char *value)
{
	switch (option) {
	case 'H':
		return headers_add(&server->headers, value);
	case OPTION_REPORTS:
		free(server->directory);
		server->directory = rg_strdup(value);
		return 0;
	case OPTION_KEEP:
		return parse_count("--keep", value, KEEP_MAX,
				   &server->max_report_count);
	case OPTION_KEEP_DAYS:
		return parse_count("--keep-days", value, KEEP_DAYS_MAX,
				   &server->max_age_days);
	case OPTION_KEEP_BYTES:
		return parse_size("--keep-bytes", value,
				  &server->max_total_bytes);
	default:
		return device_parse_option(&server->device, option, value);
	}
}

static int prepare_directory(struct server *server)
{
	rg_autofree char *path = NULL;

	if (!server->directory)
		server->directory = device_get_state_path("reports");
	if (!server->directory)
		return -ENOENT;
	path = rg_asprintf("%s/report.json", server->directory);
	return rg_create_directory(server->directory, 0700) ?:
		       rg_file_check_writable(path);
}

static int parse_listen(const char *text, struct rg_endpoint *endpoint)
{
	const int err = rg_endpoint_parse(text, endpoint);

	if (err || is_loopback(&endpoint->address))
		return err;
	return rg_set_error(
		-EINVAL,
		"--listen takes only a loopback address: requests to it are not encrypted");
}

static void reap_children(struct slot *slots, int flags)
{
	pid_t pid;

	while ((pid = waitpid(-1, NULL, flags)) > 0)
		slots_release(slots, pid);
}

static void start_child(struct slot *slot, struct server *server, int listen_fd,
			const sigset_t *mask)
{
	const int fd =
		accept4(listen_fd, NULL, NULL, SOCK_CLOEXEC | SOCK_NONBLOCK);
	const pid_t pid = fd < 0 ? -1 : fork();

	if (!pid) {
		close(listen_fd);
		prctl(PR_SET_PDEATHSIG, SIGTERM);
		sigprocmask(SIG_SETMASK, mask, NULL);
		client_serve(server, slot, fd);
		_exit(0);
	}
	if (pid > 0)
		slot_set_pid(slot, pid);
	else if (errno != EAGAIN && errno != ECONNABORTED)
		rg_warn("cannot accept a connection: %m");
	if (fd >= 0)
		close(fd);
}

/* The handler exists only so that SIGCHLD interrupts ppoll(). */
static void on_sigchld(int number)
{
}

static void run_accept_loop(struct server *server, int listen_fd)
{
	const struct timespec retry_delay = { .tv_nsec = EVICTION_RETRY_NS };
	struct slot *slots = slots_new();
	sigset_t all, mask;

	/* Initialize libcurl once, not in each connection's process. */
	curl_global_init(CURL_GLOBAL_DEFAULT);
	/* Signals are delivered only inside ppoll(), so none is missed. */
	sigfillset(&all);
	sigprocmask(SIG_BLOCK, &all, &mask);
	signal(SIGCHLD, on_sigchld);
	stop_install_handlers();
	rg_cli_print_listen_address(listen_fd);
	while (!stop_is_interrupted()) {
		struct pollfd listener = { .fd = listen_fd, .events = POLLIN };
		const bool is_pending = ppoll(&listener, 1, NULL, &mask) > 0;
		struct slot *slot;

		reap_children(slots, WNOHANG);
		slot = is_pending ? slots_acquire(slots) : NULL;
		if (slot)
			start_child(slot, server, listen_fd, &mask);
		else if (is_pending)
			ppoll(NULL, 0, &retry_delay, &mask);
	}
	sigprocmask(SIG_SETMASK, &mask, NULL);
	close(listen_fd);
	slots_terminate_all(slots);
	reap_children(slots, 0);
}

static void server_free(struct server *server)
{
	device_close(&server->device);
	headers_free(&server->headers);
	free(server->directory);
}

static int run_serve(int argc, char **argv)
{
	static const struct option options[] = {
		DEVICE_OPTIONS,
		{ "listen", required_argument, NULL, OPTION_LISTEN },
		{ "header", required_argument, NULL, 'H' },
		{ "reports", required_argument, NULL, OPTION_REPORTS },
		{ "keep", required_argument, NULL, OPTION_KEEP },
		{ "keep-days", required_argument, NULL, OPTION_KEEP_DAYS },
		{ "keep-bytes", required_argument, NULL, OPTION_KEEP_BYTES },
		{},
	};
	RG_CLEANUP(server_free)
	struct server server = { .max_report_count = DEFAULT_KEEP,
				 .max_age_days = DEFAULT_KEEP_DAYS,
				 .max_total_bytes = DEFAULT_KEEP_BYTES };
	const char *listen_address = DEFAULT_LISTEN;
	struct rg_endpoint endpoint;
	int option, fd;

	while ((option = getopt_long(argc, argv, "H:m:", options, NULL)) != -1)
		if (option == OPTION_LISTEN)
			listen_address = optarg;
		else if (parse_option(&server, option, optarg))
			return rg_cli_print_error(RG_EXIT_USAGE);
	if (optind != argc - 1)
		return rg_cli_print_usage("name one service");
	server.service = argv[optind];
	if (device_check_service(server.service) ||
	    parse_listen(listen_address, &endpoint) ||
	    headers_add_default(&server.headers, "host",
				rg_span_from_str(server.service)) ||
	    device_open(&server.device) || prepare_directory(&server))
		return rg_cli_print_error(RG_EXIT_USAGE);
	fd = rg_tcp_listen(&endpoint);
	if (fd < 0)
		return rg_cli_print_error(RG_EXIT_FAILURE);
	run_accept_loop(&server, fd);
	return RG_EXIT_SUCCESS;
}

const struct rg_command serve_command = {
	.name = "serve",
	.run = run_serve,
	.arguments = "[OPTION]... SERVICE",
	.summary =
		"Expose a service on a loopback port, for any OpenAI or HTTP client",
	.help = DEVICE_HELP
	"  --listen ADDRESS:PORT    default: " DEFAULT_LISTEN "\n"
	"  -H, --header HEADER      sent with each request, replacing the client's\n"
	"  --reports DIRECTORY      default: ~/.local/state/relgate/reports\n"
	"  --keep N                 reports to keep (default: 1000)\n"
	"  --keep-days DAYS         and for how long (default: 30)\n"
	"  --keep-bytes SIZE        their total size, evidence included (default: 1G)\n"
	"\n"
	"Give the client the base URL http://" DEFAULT_LISTEN
	"/v1. Its API key and\n"
	"cookies are not passed on.\n",
};

// SPDX-License-Identifier: Apache-2.0
/* relgate-gateway: options, signals and the loop. */
#include <getopt.h>
#include <signal.h>
#include <stdio.h>
#include <sys/resource.h>

#include "lib/base/text.h"
#include "lib/cli/cli.h"

#include "gateway.h"
#include "log_fetch.h"

#define DEFAULT_LISTEN "[::]:7080"
#define DEFAULT_INTERVAL_MS 2000
#define BYPASS_MAX_MIB 4096
#define STARTUP_TIMEOUT_MS 2000
#define STARTUP_POLL_MS 10

struct event_base *event_loop;
static struct rg_listener *listener;

struct settings {
	const char *listen;
	const char *resolver;
	unsigned int interval_ms;
};

static int parse_option(struct settings *settings, int option,
			const char *value)
{
	switch (option) {
	case 'l':
		settings->listen = value;
		return 0;
	case 'n':
		return discovery_add(SOURCE_NODE, value);
	case 'f':
		return discovery_add(SOURCE_FILE, value);
	case 's':
		return discovery_add(SOURCE_SRV, value);
	case 'r':
		settings->resolver = value;
		return 0;
	case 'L':
		return log_proxy_set_url(value);
	case 'i':
		return rg_cli_parse_seconds("--interval", value,
					    &settings->interval_ms);
	case 'b':
		if (rg_parse_uint(rg_span_from_str(value), BYPASS_MAX_MIB,
				  &bypass_limit))
			return rg_set_error(-EINVAL,
					    "--bypass-limit takes 0 to %d MiB",
					    BYPASS_MAX_MIB);
		bypass_limit <<= 20;
		return 0;
	default:
		return rg_cli_set_option_error();
	}
}

static void on_tick(evutil_socket_t fd, short flags, void *user_data)
{
	nodes_probe();
	discovery_run();
}

/* The first signal stops accepting and drains; the second exits at once. */
static void on_stop_signal(evutil_socket_t signal_number, short flags,
			   void *user_data)
{
	if (!listener) {
		event_base_loopbreak(event_loop);
		return;
	}
	rg_listener_poll(listener);
	rg_listener_free(listener);
	listener = NULL;
	clients_drain();
}

/* Delays accepting, so that the first devices do not get an empty list. */
static void wait_for_first_probes(void)
{
	static const struct timeval step = { .tv_usec =
						     STARTUP_POLL_MS * 1000L };

	discovery_run();
	for (int ms = 0; ms < STARTUP_TIMEOUT_MS && !nodes_are_ready();
	     ms += STARTUP_POLL_MS) {
		event_base_loopexit(event_loop, &step);
		event_base_dispatch(event_loop);
	}
}

/* Each relayed request needs two descriptors. */
static void raise_file_limit(void)
{
	struct rlimit limit;

	if (getrlimit(RLIMIT_NOFILE, &limit))
		return;
	limit.rlim_cur = limit.rlim_max;
	setrlimit(RLIMIT_NOFILE, &limit);
}

static void run_event_loop(int fd, unsigned int interval_ms)
{
	struct event *events[] = {
		event_new(event_loop, -1, EV_PERSIST, on_tick, NULL),
		evsignal_new(event_loop, SIGTERM, on_stop_signal, NULL),
		evsignal_new(event_loop, SIGINT, on_stop_signal, NULL),
	};

	raise_file_limit();
	signal(SIGPIPE, SIG_IGN);
	wait_for_first_probes();
	listener = rg_listener_new(event_loop, fd, client_accept, NULL);
	rg_timer_set(events[0], interval_ms);
	for (size_t i = 1; i < ARRAY_SIZE(events); i++)
		evsignal_add(events[i], NULL);
	rg_cli_print_listen_address(fd);
	event_base_dispatch(event_loop);
	log_fetch_cancel_all();
	for (size_t i = 0; i < ARRAY_SIZE(events); i++)
		event_free(events[i]);
}

static int run_gateway(int argc, char **argv)
{
	static const struct option options[] = {
		{ "listen", required_argument, NULL, 'l' },
		{ "node", required_argument, NULL, 'n' },
		{ "nodes", required_argument, NULL, 'f' },
		{ "srv", required_argument, NULL, 's' },
		{ "resolver", required_argument, NULL, 'r' },
		{ "log", required_argument, NULL, 'L' },
		{ "interval", required_argument, NULL, 'i' },
		{ "bypass-limit", required_argument, NULL, 'b' },
		{},
	};
	struct settings settings = {
		.listen = DEFAULT_LISTEN,
		.interval_ms = DEFAULT_INTERVAL_MS,
	};
	struct rg_endpoint endpoint;
	int option, fd;

	while ((option = getopt_long(argc, argv, "", options, NULL)) != -1)
		if (parse_option(&settings, option, optarg))
			return rg_cli_print_error(RG_EXIT_USAGE);
	if (optind != argc)
		return rg_cli_print_usage("\"%s\" is not an option",
					  argv[optind]);
	event_loop = event_base_new();
	if (!event_loop)
		rg_die("libevent cannot start");
	if (rg_endpoint_parse(settings.listen, &endpoint) ||
	    discovery_init(settings.resolver))
		return rg_cli_print_error(RG_EXIT_USAGE);
	fd = log_fetch_init() ?: rg_tcp_listen(&endpoint);
	if (fd < 0)
		return rg_cli_print_error(RG_EXIT_FAILURE);
	run_event_loop(fd, settings.interval_ms);
	return RG_EXIT_SUCCESS;
}

int main(int argc, char **argv)
{
	static const struct rg_command command = {
		.name = "relgate-gateway",
		.run = run_gateway,
		.arguments = "[OPTION]...",
		.summary =
			"List nodes to devices, and relay their encrypted requests",
		.help = "  --listen ADDRESS:PORT      default: " DEFAULT_LISTEN
			"\n"
			"  --node HOST[:PORT]         a node\n"
			"  --nodes FILE               nodes, one a line, read again as it changes\n"
			"  --srv NAME                 nodes, from DNS SRV records\n"
			"  --resolver ADDRESS[:PORT]  the name server (default: resolv.conf's)\n"
			"  --log URL                  the transparency log (default: the nodes' \"log\")\n"
			"  --interval SECONDS         between looks at each node (default: 2)\n"
			"  --bypass-limit MIB         the largest request to hold for a bypass (default: 32)\n"
			"\n"
			"--node, --nodes and --srv may be repeated and mixed. SIGTERM lets open\n"
			"requests end; a second one does not wait.\n",
	};

	return rg_cli_run(&command, argc, argv);
}

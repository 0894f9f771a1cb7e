// SPDX-License-Identifier: Apache-2.0
/*
 * Connects to the first of a host's addresses that responds, with staggered
 * attempts as in RFC 8305. Each attempt has its own socket and grant.
 */
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

#include "callout.h"

/* The delay between starting one attempt and the next. */
#define ATTEMPT_DELAY_MS 250

struct attempt {
	struct dial *dial;
	struct rg_endpoint to;
	struct event *connect_event; /* NULL unless in progress */
};

struct dial {
	struct egress_request *request;
	struct attempt attempts[2 * MAX_ADDRESSES];
	size_t attempt_count;
	size_t started_count;
	size_t running_count;
	struct event *timer;
	bool was_stalled;
	int error; /* of the first attempt that failed */
	char *error_message;
	void (*on_complete)(void *user_data, int fd,
			    const struct rg_endpoint *to);
	void *user_data;
};

int dial_grant_socket(const struct egress_request *request,
		      enum relgate_class class, int fd,
		      const struct rg_endpoint *to)
{
	const struct rg_grant grant = {
		.request = request->id,
		.class = class,
		.socket = fd,
		.to = *to,
		.lifetime_ms = GRANT_LIFETIME_MS,
	};

	return rg_gate_grant(&grant);
}

int dial_connect(struct egress_request *request, enum relgate_class class,
		 int fd, const struct rg_endpoint *to)
{
	union rg_sockaddr address;
	const socklen_t len = rg_endpoint_to_sockaddr(to, &address);
	int err;

	/*
	 * Flush, grant, connect: see callout.h. Each grant adds a record to the
	 * ring that all requests share, so a request whose user is not reading
	 * must stop here.
	 */
	if (!egress_flush_records(request))
		return rg_set_error(-ENOBUFS,
				    "record channel of request %" PRIu64
				    " is full (%zu bytes unsent)",
				    request->id, request->channel.out.len);
	err = dial_grant_socket(request, class, fd, to);
	if (!err && connect(fd, &address.any, len) && errno != EINPROGRESS)
		return rg_set_error(-errno, "%s", strerror(errno));
	return err;
}

/* Stops watching @attempt. Returns its socket, which the caller then owns. */
static int end_attempt(struct attempt *attempt)
{
	const int fd = event_get_fd(attempt->connect_event);

	event_free(attempt->connect_event);
	attempt->connect_event = NULL;
	attempt->dial->running_count--;
	return fd;
}

static void save_first_error(const struct attempt *attempt, int error)
{
	struct dial *dial = attempt->dial;

	if (dial->error)
		return;
	/* Never -EACCES, which call_fail() treats as a policy refusal. */
	dial->error = error == -ETIMEDOUT ? error : -ECONNREFUSED;
	dial->error_message =
		rg_asprintf("cannot connect to %s: %s",
			    rg_endpoint_format(RG_ADDRESS_TEXT, &attempt->to),
			    rg_get_error());
}

static void on_connect_result(evutil_socket_t fd, short events, void *arg)
{
	struct attempt *attempt = arg;
	struct dial *dial = attempt->dial;
	socklen_t len = sizeof(int);
	int error;

	end_attempt(attempt);
	if (getsockopt(fd, SOL_SOCKET, SO_ERROR, &error, &len))
		error = errno;
	if (!error) {
		dial->on_complete(dial->user_data, fd, &attempt->to);
		return;
	}
	close(fd);
	save_first_error(attempt, rg_set_error(-error, "%s", strerror(error)));
	event_active(dial->timer, 0, 0);
}

static int start_attempt(struct attempt *attempt)
{
	struct dial *dial = attempt->dial;
	const int fd = rg_tcp_create_socket(&attempt->to);
	int err;

	if (fd < 0)
		return fd;
	err = dial_connect(dial->request, RELGATE_CLASS_TOOL, fd, &attempt->to);
	if (err) {
		close(fd);
		return err;
	}
	attempt->connect_event = event_new(current_process.base, fd, EV_WRITE,
					   on_connect_result, attempt);
	if (!attempt->connect_event || event_add(attempt->connect_event, NULL))
		rg_die("cannot add socket %d to the event loop", fd);
	dial->running_count++;
	return 0;
}

/* Starts the next attempt, or reports failure once all have failed. */
static void start_next_attempt(evutil_socket_t fd, short events, void *arg)
{
	struct dial *dial = arg;

	while (dial->started_count < dial->attempt_count) {
		struct attempt *attempt = &dial->attempts[dial->started_count];
		const int err = start_attempt(attempt);

		if (err == -ENOBUFS)
			dial->was_stalled = true;
		else
			dial->started_count++;
		if (!err || err == -ENOBUFS) {
			rg_timer_set(dial->timer,
				     err ? GRANT_RETRY_MS : ATTEMPT_DELAY_MS);
			return;
		}
		save_first_error(attempt, err);
	}
	if (!dial->running_count)
		dial->on_complete(dial->user_data,
				  rg_set_error(dial->error, "%s",
					       dial->error_message),
				  NULL);
}

struct dial *dial_start(struct egress_request *request,
			const struct address_list *addresses, uint16_t port,
			void (*on_complete)(void *user_data, int fd,
					    const struct rg_endpoint *to),
			void *user_data)
{
	struct dial *dial = rg_zalloc(sizeof(*dial));

	dial->request = request;
	dial->attempt_count = addresses->count;
	for (size_t i = 0; i < dial->attempt_count; i++)
		dial->attempts[i] = (struct attempt){
			.dial = dial,
			.to = { addresses->items[i], port },
		};
	dial->on_complete = on_complete;
	dial->user_data = user_data;
	dial->timer = process_new_event(start_next_attempt, dial);
	event_active(dial->timer, 0, 0);
	return dial;
}

bool dial_test_and_clear_stalled(struct dial *dial)
{
	const bool was_stalled = dial->was_stalled;

	dial->was_stalled = false;
	return was_stalled;
}

void dial_free(struct dial *dial)
{
	if (!dial)
		return;
	for (size_t i = 0; i < dial->started_count; i++)
		if (dial->attempts[i].connect_event)
			close(end_attempt(&dial->attempts[i]));
	event_free(dial->timer);
	free(dial->error_message);
	free(dial);
}

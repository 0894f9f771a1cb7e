// SPDX-License-Identifier: Apache-2.0
/* The signal handlers and the timer that stop a transfer. */
#include <signal.h>
#include <sys/time.h>
#include <unistd.h>

#include "tools/lib/fetch.h"

#include "stop.h"

static volatile sig_atomic_t is_interrupted, is_timed_out;

static void on_signal(int number)
{
	if (number == SIGALRM)
		is_timed_out = true;
	else
		is_interrupted = true;
}

/* Without SA_RESTART, so that a signal also ends a blocked read or write. */
static const struct sigaction action = { .sa_handler = on_signal };

void stop_install_handlers(void)
{
	static const int signals[] = { SIGINT, SIGTERM, SIGHUP };
	struct sigaction old;

	for (size_t i = 0; i < ARRAY_SIZE(signals); i++)
		if (!sigaction(signals[i], NULL, &old) &&
		    old.sa_handler != SIG_IGN)
			sigaction(signals[i], &action, NULL);
	sigaction(SIGALRM, &action, NULL);
	rg_fetch_set_cancel_check(stop_check);
}

bool stop_is_interrupted(void)
{
	return is_interrupted;
}

void stop_set_timeout(unsigned int ms)
{
	/* The timer repeats, for a call that blocks just after a signal. */
	const struct itimerval timer = {
		.it_value = { ms / 1000, ms % 1000 * 1000L },
		.it_interval.tv_sec = 1,
	};

	setitimer(ITIMER_REAL, &timer, NULL);
	if (!ms)
		is_timed_out = false;
}

int stop_check(void)
{
	if (is_interrupted)
		return rg_set_error(-EINTR, "the request was interrupted");
	if (is_timed_out)
		return rg_set_error(-ETIMEDOUT,
				    "the request timed out at --max-time");
	return 0;
}

int write_until_stopped(int fd, struct rg_span bytes)
{
	int err = 0;

	while (!err && bytes.len) {
		const ssize_t len = write(fd, bytes.data, bytes.len);

		if (len < 0 && errno != EINTR)
			return rg_set_system_error(
				"cannot write to descriptor %d", fd);
		if (len > 0)
			bytes = RG_SPAN(bytes.data + len, bytes.len - len);
		if (bytes.len)
			err = stop_check();
	}
	return err;
}

// SPDX-License-Identifier: Apache-2.0
/*
 * Connection slots. Each connection's process publishes in shared memory
 * whether it is blocked on its client, so that the parent can evict one at the
 * limit.
 */
#include <poll.h>
#include <signal.h>
#include <stdatomic.h>
#include <sys/mman.h>

#include "serve.h"
#include "stop.h"

/* An evicted process may need some seconds to finish its report. */
#define SLOT_COUNT ((size_t)2 * MAX_CLIENTS)
#define EVICT_SIGNAL SIGUSR1
/* Long enough for a new connection to send its request's head. */
#define IDLE_GRACE_MS 500
/* Longer, because evicting a slow client fails its request. */
#define SLOW_GRACE_MS 5000
#define CLIENT_TIMEOUT_SECONDS 60

/* Values of slot.evictable_at besides a time. */
#define SLOT_BUSY 0
#define SLOT_EVICTED (-1)

struct slot {
	pid_t pid; /* 0: free. Only the parent uses it. */
	/*
	 * Monotonic ms. A time is replaced only by compare-and-swap, so an
	 * eviction and the end of the wait cannot both succeed.
	 */
	_Atomic int64_t evictable_at;
	atomic_bool is_idle;
	int64_t blocked_ms; /* in this phase. Only the child uses it. */
};

static int64_t get_monotonic_ms(void)
{
	struct timespec now;

	clock_gettime(CLOCK_MONOTONIC, &now);
	return now.tv_sec * 1000 + now.tv_nsec / 1000000;
}

/* The handler exists only so that EVICT_SIGNAL interrupts ppoll(). */
static void on_evict_signal(int number)
{
}

struct slot *slots_new(void)
{
	struct slot *slots = mmap(NULL, SLOT_COUNT * sizeof(*slots),
				  PROT_READ | PROT_WRITE,
				  MAP_SHARED | MAP_ANONYMOUS, -1, 0);
	sigset_t signals;

	if (slots == MAP_FAILED)
		rg_die("cannot map %zu connection slots: %m", SLOT_COUNT);
	/*
	 * Only slot_wait() unblocks it, so it interrupts no other system call.
	 */
	sigemptyset(&signals);
	sigaddset(&signals, EVICT_SIGNAL);
	sigprocmask(SIG_BLOCK, &signals, NULL);
	signal(EVICT_SIGNAL, on_evict_signal);
	return slots;
}

/*
 * Evicts an idle client if there is one, and else a slow one; the oldest first.
 */
static bool evict_client(struct slot *slots)
{
	const int64_t now = get_monotonic_ms();
	struct slot *victim = NULL;
	bool victim_is_idle = false;
	int64_t victim_time = 0;

	for (struct slot *slot = slots; slot < slots + SLOT_COUNT; slot++) {
		const int64_t time = slot->evictable_at;
		const bool is_idle = slot->is_idle;

		if (!slot->pid || time <= SLOT_BUSY || time > now)
			continue;
		if (victim && (is_idle == victim_is_idle ? time >= victim_time :
							   victim_is_idle))
			continue;
		victim = slot;
		victim_is_idle = is_idle;
		victim_time = time;
	}
	if (!victim ||
	    !atomic_compare_exchange_strong(&victim->evictable_at, &victim_time,
					    SLOT_EVICTED))
		return false;
	kill(victim->pid, EVICT_SIGNAL);
	return true;
}

struct slot *slots_acquire(struct slot *slots)
{
	struct slot *free_slot = NULL;
	size_t client_count = 0;

	for (struct slot *slot = slots; slot < slots + SLOT_COUNT; slot++)
		if (!slot->pid)
			free_slot = free_slot ?: slot;
		else if (slot->evictable_at != SLOT_EVICTED)
			client_count++;
	if (!free_slot || (client_count >= MAX_CLIENTS && !evict_client(slots)))
		return NULL;
	free_slot->evictable_at = SLOT_BUSY;
	return free_slot;
}

void slot_set_pid(struct slot *slot, pid_t pid)
{
	slot->pid = pid;
}

void slots_release(struct slot *slots, pid_t pid)
{
	for (struct slot *slot = slots; slot < slots + SLOT_COUNT; slot++)
		if (slot->pid == pid)
			slot->pid = 0;
}

void slots_terminate_all(const struct slot *slots)
{
	for (size_t i = 0; i < SLOT_COUNT; i++)
		if (slots[i].pid)
			kill(slots[i].pid, SIGTERM);
}

void slot_begin_phase(struct slot *slot, bool is_idle)
{
	slot->is_idle = is_idle;
	slot->blocked_ms = 0;
}

/* Signals are blocked from the check until ppoll(), so that none is missed. */
static int poll_client(int fd, short events)
{
	const struct timespec timeout = { .tv_sec = CLIENT_TIMEOUT_SECONDS };
	struct pollfd descriptor = { .fd = fd, .events = events };
	sigset_t all, previous, unblocked;
	int err;

	sigfillset(&all);
	sigprocmask(SIG_BLOCK, &all, &previous);
	unblocked = previous;
	sigdelset(&unblocked, EVICT_SIGNAL);
	err = stop_check();
	if (!err && !ppoll(&descriptor, 1, &timeout, &unblocked))
		err = rg_set_error(-ETIMEDOUT, "no progress for %d seconds",
				   CLIENT_TIMEOUT_SECONDS);
	sigprocmask(SIG_SETMASK, &previous, NULL);
	return err;
}

int slot_wait(struct slot *slot, int fd, short events)
{
	const int64_t start = get_monotonic_ms();
	/* Waits accumulate, so an occasional byte does not retain a slot. */
	int64_t time = start - slot->blocked_ms +
		       (slot->is_idle ? IDLE_GRACE_MS : SLOW_GRACE_MS);
	int err;

	if (slot->evictable_at != SLOT_EVICTED) {
		slot->evictable_at = time;
		err = poll_client(fd, events);
		slot->blocked_ms += get_monotonic_ms() - start;
		if (atomic_compare_exchange_strong(&slot->evictable_at, &time,
						   SLOT_BUSY))
			return err;
	}
	return rg_set_error(
		-EBUSY,
		"evicted after blocking for %lld ms, because all %d connections are in use",
		(long long)slot->blocked_ms, MAX_CLIENTS);
}

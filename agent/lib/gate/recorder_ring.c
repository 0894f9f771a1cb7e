// SPDX-License-Identifier: Apache-2.0
/* Reading the recorder's ring. */
#include <stdlib.h>
#include <unistd.h>

#include <bpf/libbpf.h>

#include "recorder_pins.h"

/* A busy writer must not keep a drain from returning. */
#define RECORDS_PER_DRAIN 4096

struct rg_ring {
	struct ring_buffer *buffer;
	int map;
	unsigned int budget;
	void (*handle)(void *user_data, const struct relgate_record *record);
	void *user_data;
};

/* libbpf counts the record as read, whatever this returns. */
static int on_record(void *context, void *data, size_t size)
{
	const struct relgate_record *record = data;
	struct rg_ring *ring = context;

	if (size != sizeof(*record) ||
	    record->version != RELGATE_RECORD_VERSION)
		return -EPROTO;
	ring->handle(ring->user_data, record);
	return --ring->budget ? 0 : -EAGAIN;
}

int rg_ring_open(struct rg_ring **out,
		 void (*handle)(void *user_data, const struct relgate_record *),
		 void *user_data)
{
	const int map = recorder_pin_open("records");
	struct rg_ring *ring;
	int ret;

	if (map < 0)
		return map;
	ring = rg_zalloc(sizeof(*ring));
	*ring = (struct rg_ring){ .map = map,
				  .handle = handle,
				  .user_data = user_data };
	ring->buffer = ring_buffer__new(map, on_record, ring, NULL);
	if (!ring->buffer) {
		ret = rg_set_system_error("cannot map the recorder's ring");
		rg_ring_close(ring);
		return ret;
	}
	*out = ring;
	return 0;
}

int rg_ring_get_fd(const struct rg_ring *ring)
{
	return ring->map;
}

int rg_ring_drain(struct rg_ring *ring)
{
	int ret;

	ring->budget = RECORDS_PER_DRAIN;
	ret = ring_buffer__consume(ring->buffer);
	if (ret < 0 && ret != -EAGAIN)
		return rg_set_error(ret,
				    "the ring holds another version's record");
	return 0;
}

void rg_ring_close(struct rg_ring *ring)
{
	if (!ring)
		return;
	ring_buffer__free(ring->buffer);
	close(ring->map);
	free(ring);
}

// SPDX-License-Identifier: Apache-2.0
/* Reading the recorder's counters of what the kernel denied each backend. */
#include <sys/mman.h>

#include "recorder_pins.h"

static const uint64_t *counters;

/* A mapping, since the seal forbids BPF_MAP_LOOKUP_ELEM. */
int rg_backend_denials_open(void)
{
	rg_autoclose int map = recorder_pin_open("backend_denials");
	const void *mapping;

	if (map < 0)
		return map;
	mapping = mmap(NULL, RELGATE_MAX_SANDBOXES * sizeof(*counters),
		       PROT_READ, MAP_SHARED, map, 0);
	if (mapping == MAP_FAILED)
		return rg_set_system_error(
			"cannot map the BPF array backend_denials");
	counters = mapping;
	return 0;
}

uint64_t rg_backend_denials_read(unsigned int slot)
{
	return __atomic_load_n(&counters[slot], __ATOMIC_RELAXED);
}

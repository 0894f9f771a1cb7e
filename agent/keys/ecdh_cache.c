// SPDX-License-Identifier: Apache-2.0
/* A worker's cache of ECDH shared secrets, kept for ENTRY_LIFETIME_SECONDS. */
#include <stdlib.h>
#include <string.h>
#include <sys/queue.h>

#include "common/process.h"
#include "ecdh_cache.h"

#define MAX_ENTRIES 1024
/* A little longer than a proxy uses one encapsulation. */
#define ENTRY_LIFETIME_SECONDS (RG_SESSION_SECONDS + 15)

struct cache_entry {
	LIST_ENTRY(cache_entry) list_entry;
	uint8_t key_id[RG_DIGEST_SIZE];
	struct rg_encapsulation encapsulation;
};

static LIST_HEAD(, cache_entry) entries;
static unsigned int entry_count;

bool ecdh_cache_get(const struct rg_wrap *wrap,
		    uint8_t shared_secret[RG_DIGEST_SIZE])
{
	const struct cache_entry *entry;

	LIST_FOREACH(entry, &entries, list_entry) {
		if (!memcmp(entry->encapsulation.enc, wrap->enc,
			    RG_POINT_SIZE) &&
		    !memcmp(entry->key_id, wrap->key_id, RG_DIGEST_SIZE)) {
			memcpy(shared_secret, entry->encapsulation.dh,
			       RG_DIGEST_SIZE);
			return true;
		}
	}
	return false;
}

static void on_expiry(evutil_socket_t fd, short events, void *user_data)
{
	struct cache_entry *entry = user_data;

	LIST_REMOVE(entry, list_entry);
	entry_count--;
	explicit_bzero(entry, sizeof(*entry));
	free(entry);
}

void ecdh_cache_put(const struct rg_wrap *wrap,
		    const uint8_t shared_secret[RG_DIGEST_SIZE])
{
	const struct timeval lifetime = { .tv_sec = ENTRY_LIFETIME_SECONDS };
	struct cache_entry *entry;

	/* A proxy's callers are devices, which never reuse an encapsulation. */
	if (current_process.policy->role != RG_ROLE_WORKER ||
	    entry_count == MAX_ENTRIES)
		return;
	entry = rg_zalloc(sizeof(*entry));
	memcpy(entry->key_id, wrap->key_id, RG_DIGEST_SIZE);
	memcpy(entry->encapsulation.enc, wrap->enc, RG_POINT_SIZE);
	memcpy(entry->encapsulation.dh, shared_secret, RG_DIGEST_SIZE);
	LIST_INSERT_HEAD(&entries, entry, list_entry);
	entry_count++;
	if (event_base_once(current_process.base, -1, EV_TIMEOUT, on_expiry,
			    entry, &lifetime))
		rg_die("cannot start the timer of an ECDH cache entry");
}

// SPDX-License-Identifier: Apache-2.0
/* Reads a log's entries, each proved against its checkpoint. */
#include <time.h>

#include "lib/attest/log_entry.h"
#include "lib/tlog/index.h"
#include "tools/lib/tiles_location.h"

#include "log.h"

int reader_open(struct reader *reader, const char *log, const char *trust_path)
{
	int err;

	*reader = (struct reader){ 0 };
	rg_tiles_init(&reader->tiles, log);
	err = trust_path ? rg_trust_load(trust_path, &reader->trust) : 0;
	reader->verifier = rg_verifier_new(reader->trust);
	return err   ?:
		       rg_tiles_read_checkpoint(&reader->tiles,
						&reader->checkpoint_bytes,
						&reader->checkpoint);
}

int reader_check(struct reader *reader)
{
	int err = reader->trust ? rg_checkpoint_verify_at(&reader->checkpoint,
							  &reader->trust->log,
							  time(NULL)) :
				  0;

	return err   ?:
		       rg_tiles_check_edge(&reader->tiles,
					   &reader->checkpoint.revision);
}

int reader_find(struct reader *reader, struct rg_tlog_entry *entry,
		struct rg_proof *proof)
{
	int err = rg_index_find(&reader->tiles, entry->kind, entry->digest,
				proof);

	if (!err)
		err = rg_tiles_prove(&reader->tiles, &reader->checkpoint,
				     proof);
	return err ?: rg_log_entry_decode(entry, rg_buf_to_span(&proof->extra));
}

void reader_close(struct reader *reader)
{
	rg_verifier_free(reader->verifier);
	rg_trust_free(reader->trust);
	rg_tiles_free(&reader->tiles);
	rg_buf_free(&reader->checkpoint_bytes);
}

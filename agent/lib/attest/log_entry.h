/* SPDX-License-Identifier: Apache-2.0 */
/* Decodes log entries, including the check that needs the evidence layer. */
#ifndef RELGATE_ATTEST_LOG_ENTRY_H
#define RELGATE_ATTEST_LOG_ENTRY_H

#include "lib/tlog/entry.h"

/**
 * rg_log_entry_decode() - decode a log entry and validate its firmware events
 * @entry: receives the entry, whose spans point into @encoded
 * @encoded: a version 1 or 2 entry
 *
 * A version 2 entry must be a firmware entry whose events replay to its digest.
 *
 * Return: 0, -EBADMSG, or -EPROTONOSUPPORT for another version.
 */
int rg_log_entry_decode(struct rg_tlog_entry *entry, struct rg_span encoded);

#endif

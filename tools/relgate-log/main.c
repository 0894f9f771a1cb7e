// SPDX-License-Identifier: Apache-2.0
/* relgate-log: writes, reads and witnesses a transparency log. */
#include <inttypes.h>
#include <stdio.h>

#include "lib/base/text.h"

#include "log.h"

int report_failure(int err)
{
	const bool bad_input = err == -EINVAL || err == -ENOENT ||
			       err == -EEXIST || err == -EBADMSG ||
			       err == -EFBIG || err == -EPROTONOSUPPORT;

	return rg_cli_print_error(bad_input ? RG_EXIT_USAGE : RG_EXIT_FAILURE);
}

json_t *describe_entry(uint64_t index, const struct rg_tlog_entry *entry,
		       const char *state)
{
	rg_autofree char *location = rg_span_dup(entry->location);

	return json_pack("{sI ss ss ss ss sb ss*}", "index", (json_int_t)index,
			 "kind", rg_tlog_entry_get_kind_name(entry->kind),
			 "digest", RG_HEX(entry->digest), "expires",
			 RG_TIME_TEXT(entry->expires), "location", location,
			 "published", !rg_tlog_entry_is_unpublished(entry),
			 "state", state);
}

void print_entry(uint64_t index, const struct rg_tlog_entry *entry,
		 const char *state, bool json)
{
	rg_autobuf struct rg_buf location = { 0 };

	if (json) {
		json_t *line = describe_entry(index, entry, state);

		json_dumpf(line, stdout, JSON_ENSURE_ASCII);
		json_decref(line);
		putchar('\n');
		return;
	}
	rg_buf_append_escaped(&location, entry->location);
	if (rg_tlog_entry_is_unpublished(entry))
		rg_buf_printf(&location, "%s(unpublished)",
			      location.len ? " " : "");
	printf("%" PRIu64 " %s:%s %s", index,
	       rg_tlog_entry_get_kind_name(entry->kind), RG_HEX(entry->digest),
	       RG_TIME_TEXT(entry->expires));
	if (state)
		printf(" %s", state);
	printf("%s%s\n", location.len ? " " : "", rg_buf_to_str(&location));
}

int main(int argc, char **argv)
{
	const struct rg_command commands[] = {
		init_command,	 publish_command, renew_command,
		list_command,	 prove_command,	  verify_command,
		monitor_command, witness_command,
	};

	return rg_cli_dispatch(commands, ARRAY_SIZE(commands), argc, argv);
}

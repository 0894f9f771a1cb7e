// SPDX-License-Identifier: Apache-2.0
/* Converts between POSIX seconds and RFC 3339 text. */
#include <string.h>
#include <time.h>

#include "timestamp.h"

char *rg_time_format(char out[RG_TIME_TEXT_SIZE], uint64_t seconds)
{
	time_t bounded =
		(time_t)(seconds < RG_TIME_MAX ? seconds : RG_TIME_MAX);
	struct tm parts;

	strftime(out, RG_TIME_TEXT_SIZE, "%Y-%m-%dT%H:%M:%SZ",
		 gmtime_r(&bounded, &parts));
	return out;
}

int rg_time_parse(const char *text, uint64_t *seconds)
{
	rg_autofree char *date_time = rg_asprintf(
		"%s%s", text, strchr(text, 'T') ? "" : "T00:00:00Z");
	struct tm parts = { 0 };

	/*
	 * The round trip rejects dates that timegm() normalizes: 30 February.
	 */
	if (strptime(date_time, "%Y-%m-%dT%H:%M:%SZ", &parts)) {
		*seconds = timegm(&parts);
		if (!strcmp(RG_TIME_TEXT(*seconds), date_time))
			return 0;
	}
	return rg_set_error(
		-EINVAL,
		"\"%s\" is not a time such as 2030-01-31 or 2030-01-31T12:00:00Z",
		text);
}

// SPDX-License-Identifier: Apache-2.0
/*
 * Usage: scout_get URL MAX-BYTES TIMEOUT-MS
 *
 * Fetches URL with scout's HTTP client. Prints the body, or the errno's name.
 */
#include <stdio.h>
#include <stdlib.h>

#include "scout/http_get.c" /* NOLINT(bugprone-suspicious-include) */

int main(int argc, char **argv)
{
	rg_autobuf struct rg_buf body = { 0 };
	int err;

	if (argc != 4)
		rg_die("expected URL MAX-BYTES TIMEOUT-MS");
	http_get_init();
	err = http_get(argv[1], strtoul(argv[2], NULL, 10),
		       strtoul(argv[3], NULL, 10), &body);
	if (err)
		rg_die("%s: %s", strerrorname_np(-err), rg_get_error());
	fwrite(rg_buf_to_str(&body), 1, body.len, stdout);
	return 0;
}

// SPDX-License-Identifier: Apache-2.0
/*
 * Runs a fuzz target once on each file in argv, without libFuzzer; prints TAP.
 */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "lib/fs/file.h"

#include "fuzz.h"

#define INPUT_MAX (1 << 20)

int main(int argc, char **argv)
{
	printf("1..%d\n", argc - 1);
	for (int i = 1; i < argc; i++) {
		rg_autobuf struct rg_buf file = { 0 };
		rg_autofree uint8_t *exact = NULL;

		if (rg_file_read(argv[i], INPUT_MAX, &file))
			rg_die("%s", rg_get_error());
		/* An exact-size copy, so that ASan detects an overread. */
		exact = memcpy(rg_zalloc(file.len), rg_buf_to_str(&file),
			       file.len);
		LLVMFuzzerTestOneInput(exact, file.len);
		printf("ok %d - %s\n", i, argv[i]);
	}
	return 0;
}

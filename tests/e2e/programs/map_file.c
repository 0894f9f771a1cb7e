// SPDX-License-Identifier: Apache-2.0
/*
 * Usage: map_file FILE
 *
 * Prints the results of mapping FILE readable, and of making its pages
 * executable with mmap() and with mprotect().
 */
#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

static void print_result(const char *call, int failed)
{
	printf("%s: %s\n", call, failed ? strerrorname_np(errno) : "ok");
}

int main(int argc, char **argv)
{
	const int fd = argc == 2 ? open(argv[1], O_RDONLY | O_CLOEXEC) : -1;
	void *readable = mmap(NULL, 1, PROT_READ, MAP_PRIVATE, fd, 0);

	print_result("read", readable == MAP_FAILED);
	print_result("mmap", mmap(NULL, 1, PROT_READ | PROT_EXEC, MAP_PRIVATE,
				  fd, 0) == MAP_FAILED);
	print_result("mprotect", mprotect(readable, 1, PROT_READ | PROT_EXEC));
	return EXIT_SUCCESS;
}

/* SPDX-License-Identifier: Apache-2.0 */
/*
 * For a target whose library allocates the size that an input header states and
 * handles allocation failure. By default, ASan reports such an allocation as a
 * bug.
 */
#ifndef TESTS_SMALL_HEAP_H
#define TESTS_SMALL_HEAP_H

/* Declared here: clang's header is installed only by "make fuzz". */
/* NOLINTNEXTLINE(*-reserved-identifier,cert-dcl*) */
const char *__asan_default_options(void);

const char *__asan_default_options(void)
{
	return "allocator_may_return_null=1:max_allocation_size_mb=64";
}

#endif

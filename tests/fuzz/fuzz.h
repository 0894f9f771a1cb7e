/* SPDX-License-Identifier: Apache-2.0 */
/* The entry point of each fuzz target, called by libFuzzer or replay.c. */
#ifndef TESTS_FUZZ_H
#define TESTS_FUZZ_H

#include <assert.h>

#include "lib/base/base.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size);

#endif

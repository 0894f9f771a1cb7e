/* SPDX-License-Identifier: Apache-2.0 */
#ifndef TESTS_MUST_H
#define TESTS_MUST_H

#include "lib/base/base.h"

/* For test programs: exits with the error message if @ret is negative. */
static inline void must(int ret)
{
	if (ret < 0)
		rg_die("%s", rg_get_error());
}

#endif

# SPDX-License-Identifier: Apache-2.0
#
# Each file in tests/e2e/programs is a program that tests run in a guest.

.PHONY: e2e-programs
e2e-programs: $(patsubst tests/e2e/programs/%.c,$(B)/tests/e2e/%, \
	$(wildcard tests/e2e/programs/*.c))

$(B)/tests/e2e/%: $(B)/obj/tests/e2e/programs/%.o $(ALL_ARCHIVES)
	$(link)

# SPDX-License-Identifier: Apache-2.0
#
# Each NAME_test.c is a program on kselftest_harness.h. They run in name
# order in one boot, so the one that seals must sort last.

KSELFTESTS := $(patsubst %.c,$(B)/%,$(wildcard tests/kselftest/*_test.c))

.PHONY: kselftests
kselftests: $(KSELFTESTS)

$(B)/obj/tests/kselftest/%.o: private RG_CPPFLAGS += \
	-isystem $$(tools/packaging/fetch source)/tools/testing/selftests
# kselftest_harness.h does not compile with these warnings enabled.
$(B)/obj/tests/kselftest/%.o: private WARNINGS += \
	-Wno-sign-compare -Wno-shadow -Wno-missing-prototypes

$(KSELFTESTS): $(B)/tests/kselftest/%: $(B)/obj/tests/kselftest/%.o \
	$(B)/obj/tests/kselftest/fixture.o $(ALL_ARCHIVES)
	$(link)

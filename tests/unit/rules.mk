# SPDX-License-Identifier: Apache-2.0
#
# tests/unit/DIRECTORY/NAME_test.c is a cmocka program that is linked with the
# sources in DIRECTORY and with every library.

UNIT_TESTS := $(patsubst %.c,$(B)/%,$(shell find tests/unit -name '*_test.c'))

.PHONY: unit-tests
unit-tests: $(UNIT_TESTS)

$(UNIT_TESTS): private LDLIBS += -lcmocka -lsquashfs -lbrotlienc
$(UNIT_TESTS): $(B)/tests/unit/%: $(B)/obj/tests/unit/%.o \
	$$(filter-out $(ALL_ARCHIVES),$$(call archives,$$(*D))) $(ALL_ARCHIVES)
	$(link)

# This one tests scout against dispatch. Its archive comes last, so the libraries repeat.
$(B)/tests/unit/agent/scout/worker_list_test: $(call archives,agent/dispatch)
$(B)/tests/unit/agent/scout/worker_list_test: private LDLIBS := $(ALL_ARCHIVES) $(LDLIBS) -lcmocka

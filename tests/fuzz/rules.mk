# SPDX-License-Identifier: Apache-2.0
#
# "make fuzz" runs libFuzzer on each target for FUZZ_SECONDS, and "make fuzz-url"
# on one. tests/run replays the inputs that are kept in tests/fuzz/inputs/TARGET.

FUZZ_SECONDS ?= 600
FUZZ_TARGETS := $(filter-out replay,$(basename $(notdir $(wildcard tests/fuzz/*.c))))
FUZZ := $(B)/fuzz
FUZZ_CFLAGS := -O1 -g -fsanitize=address,undefined,fuzzer-no-link \
	-fno-sanitize-recover=all

# The program directory, if any, whose sources a target needs.
FUZZ_SOURCES_dhcp := agent/init
FUZZ_SOURCES_mask := agent/callout
FUZZ_SOURCES_oci := tools/relgate-image
FUZZ_SOURCES_pe := tools/relgate-image
FUZZ_SOURCES_squashfs := tools/relgate-image
$(B)/tests/fuzz/oci.%: private LDLIBS += -larchive
$(B)/tests/fuzz/squashfs.%: private LDLIBS += -lsquashfs
$(B)/tests/fuzz/data_volume.%: private LDLIBS += -lsquashfs
fuzz_objects = $(B)/obj/tests/fuzz/$(1).o \
	$(call archives,$(FUZZ_SOURCES_$(1))) $(ALL_ARCHIVES)

.PHONY: fuzz fuzzers fuzz-replays $(FUZZ_TARGETS:%=fuzz-%)
fuzz: $(FUZZ_TARGETS:%=fuzz-%)
fuzz-replays: $(FUZZ_TARGETS:%=$(B)/tests/fuzz/%.replay)

fuzzers:
	$(Q)tools/packaging/install-packages libclang-rt-14-dev
	$(Q)$(MAKE) --no-print-directory B=$(FUZZ) CC=clang CFLAGS='$(FUZZ_CFLAGS)' \
		$(FUZZ_TARGETS:%=$(FUZZ)/tests/fuzz/%.fuzzer)

$(FUZZ_TARGETS:%=fuzz-%): fuzz-%: fuzzers
	@mkdir -p $(FUZZ)/corpus/$*
	$(FUZZ)/tests/fuzz/$*.fuzzer -max_total_time=$(FUZZ_SECONDS) -timeout=10 \
		-verbosity=0 -print_final_stats=1 -artifact_prefix=$(FUZZ)/$*- \
		$(FUZZ)/corpus/$* tests/fuzz/inputs/$*

$(B)/tests/fuzz/%.fuzzer: private LDLIBS += -fsanitize=fuzzer
$(B)/tests/fuzz/%.fuzzer: $$(call fuzz_objects,$$*)
	$(link)
$(B)/tests/fuzz/%.replay: $(B)/obj/tests/fuzz/replay.o $$(call fuzz_objects,$$*)
	$(link)

# SPDX-License-Identifier: Apache-2.0
#
# "make bench", or "make bench ROWS='gate call_tls'" for the rows that start so.

BENCH := $(B)/tests/bench

.PHONY: bench bench-programs
bench:
	$(Q)tests/bench/run $(ROWS)

bench-programs: programs $(addprefix $(BENCH)/,traffic device verify allow.bpf.o)

$(BENCH)/device $(BENCH)/verify: $(BENCH)/%: $(B)/obj/tests/bench/%.o $(ALL_ARCHIVES)
	$(link)

$(BENCH)/traffic: $(call objects,tests/bench/traffic) $(ALL_ARCHIVES)
	$(link)

$(BENCH)/%.bpf.o: tests/bench/%.bpf.c
	$(call print_step,BPF)
	@mkdir -p $(@D)
	$(Q)clang -target bpf -O2 -g -Wall -Werror \
		-idirafter /usr/include/$$($(CC) -dumpmachine) -c -o $@ $<

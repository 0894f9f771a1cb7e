# SPDX-License-Identifier: Apache-2.0
#
# The programs are linked into one object, which the library embeds as a skeleton.

CLANG ?= clang
BPFTOOL ?= $(shell PATH=$$PATH:/usr/sbin command -v bpftool || echo bpftool)
BPF_CFLAGS := -target bpf -mcpu=v3 -O2 -g -Wall -Wextra -Werror \
	-Wno-unused-parameter -fdebug-prefix-map=$(CURDIR)=. -Iinclude \
	-idirafter /usr/include/$(shell $(CC) -print-multiarch)

$(B)/bpf/%.bpf.o: bpf/%.bpf.c $(wildcard bpf/*.h include/uapi/*.h)
	$(call print_step,BPF)
	@mkdir -p $(@D)
	$(Q)$(CLANG) $(BPF_CFLAGS) -c -o $@ $<

$(B)/bpf/relgate.o: $(patsubst %.c,$(B)/%.o,$(wildcard bpf/*.bpf.c))
	$(call print_step,BPFLD)
	$(Q)$(BPFTOOL) gen object $@ $^

$(B)/bpf/relgate.skel.h: $(B)/bpf/relgate.o
	$(call print_step,SKEL)
	$(Q)$(BPFTOOL) gen skeleton $< name relgate_bpf >$@

$(B)/obj/agent/lib/gate/recorder.o: $(B)/bpf/relgate.skel.h

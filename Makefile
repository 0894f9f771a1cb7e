# SPDX-License-Identifier: Apache-2.0
#
# A directory of C files under tools/ is a command, and one under agent/ is a
# process. Each needs a LIBRARIES_ line below.

VERSION := 0.1.0
PREFIX ?= /usr/local
B ?= build

CFLAGS ?= -O2 -g -D_FORTIFY_SOURCE=2
PACKAGES := libmnl libbpf libcbor libssl libcrypto libevent_core libcares \
	libnghttp2 libcurl jansson yaml-0.1 libseccomp zlib tss2-esys tss2-mu \
	tss2-rc tss2-sys tss2-tcti-device tss2-tctildr libzstd libbrotlidec
LLHTTP := /usr/share/llhttp

WARNINGS := -Wall -Wextra -Werror -Wshadow -Wformat=2 -Wvla -Wundef \
	-Wmissing-prototypes -Wstrict-prototypes -Wno-unused-parameter
HARDENING := -fPIE -fno-plt -fstack-protector-strong -fstack-clash-protection \
	-fcf-protection
# So that a program holds only the parts of the library that it uses.
SECTIONS := -ffunction-sections -fdata-sections
RG_CPPFLAGS := -std=gnu11 -D_GNU_SOURCE -DRG_VERSION='"$(VERSION)"' \
	-DLLHTTP_STRICT_MODE=1 -Iinclude -iquote agent -iquote . \
	-isystem $(B)/bpf -isystem /usr/share/include/llhttp \
	$(shell pkg-config --silence-errors --cflags $(PACKAGES)) $(CPPFLAGS)
RG_LDFLAGS := -pie -Wl,-z,relro,-z,now,--as-needed,--gc-sections $(LDFLAGS)
LDLIBS := $(shell pkg-config --silence-errors --libs $(PACKAGES))

# In link order: a library calls only those that follow it. tests/lint/layers
# checks the same for includes.
LIBRARIES := tools/lib agent/common $(addprefix agent/lib/, \
	volume node cli tpm gate net client render report protocol attest policy \
	tlog evidence http crypto fs base)

LIBRARIES_relgate := tools/lib cli net client render report protocol attest \
	policy tlog evidence http crypto fs base
LIBRARIES_relgate-audit := cli gate policy tlog crypto fs base
LIBRARIES_relgate-gateway := tools/lib cli net protocol attest policy tlog \
	http crypto fs base
LIBRARIES_relgate-image := tools/lib volume node cli tpm attest policy tlog \
	evidence crypto fs base
LIBRARIES_relgate-log := tools/lib cli net client attest policy tlog evidence \
	http crypto fs base
LIBRARIES_relgatectl := node cli gate net report protocol attest policy tlog \
	evidence http crypto fs base
LIBRARIES_relgated := agent/common node cli gate net policy tlog crypto fs \
	base
LIBRARIES_callout := agent/common node gate net protocol policy tlog http \
	crypto fs base
LIBRARIES_dispatch := agent/common node gate net protocol attest policy tlog \
	evidence http crypto fs base
LIBRARIES_front := agent/common node gate net protocol attest policy tlog \
	evidence http crypto fs base
LIBRARIES_init := volume node cli fs base
LIBRARIES_keys := agent/common node tpm gate net protocol attest policy tlog \
	evidence http crypto fs base
LIBRARIES_scout := agent/common node gate net protocol attest policy tlog \
	evidence http crypto fs base

objects = $(patsubst %.c,$(B)/obj/%.o,$(wildcard $(1)/*.c))
subdirectories = $(sort $(notdir $(patsubst %/,%,$(dir $(wildcard $(1)/*/*.c)))))
archives = $(1:%=$(B)/lib/%.a)
program_archives = $(call archives,$(filter $(LIBRARIES_$(1)) \
	$(addprefix agent/lib/,$(LIBRARIES_$(1))),$(LIBRARIES)))

COMMANDS := $(addprefix $(B)/bin/, \
	$(filter-out lib,$(call subdirectories,tools)) relgated)
PROCESSES := $(addprefix $(B)/libexec/relgate/, \
	$(filter-out common monitor,$(call subdirectories,agent)))
# For test programs, which may use any library.
ALL_ARCHIVES := $(call archives,$(LIBRARIES))

.PHONY: all commands programs install clean
.DELETE_ON_ERROR:
.SECONDARY:
.SECONDEXPANSION:

all: programs
commands: $(COMMANDS)
programs: commands $(PROCESSES)

ifndef V
Q := @
print_step = @printf '  %-7s %s\n' $(1) $@
endif

define link
$(call print_step,LD)
@mkdir -p $(@D)
$(Q)$(CC) $(CFLAGS) $(RG_LDFLAGS) -o $@ $(filter %.o %.a,$^) $(LDLIBS)
endef

$(B)/obj/%.o: %.c
	$(call print_step,CC)
	@mkdir -p $(@D)
	$(Q)$(CC) $(RG_CPPFLAGS) $(WARNINGS) $(HARDENING) $(SECTIONS) $(CFLAGS) -MD -MP -c -o $@ $<

# Debian 12 ships llhttp as source only.
$(B)/obj/llhttp/%.o: $(LLHTTP)/%.c
	$(call print_step,CC)
	@mkdir -p $(@D)
	$(Q)$(CC) $(RG_CPPFLAGS) $(HARDENING) $(SECTIONS) $(CFLAGS) -c -o $@ $<

# Tests link a program's directory as an archive too, hence without main.o.
$(B)/lib/agent/lib/http.a: $(addprefix $(B)/obj/llhttp/,api.o http.o llhttp.o)
$(B)/lib/%.a: $$(filter-out $(B)/obj/$$*/main.o,$$(call objects,$$*))
	$(call print_step,AR)
	@mkdir -p $(@D)
	$(Q)rm -f $@ && $(AR) rcs $@ $^

$(B)/bin/relgated: $(call objects,agent/monitor) $(call program_archives,relgated)
	$(link)
$(B)/bin/%: $$(call objects,tools/$$*) $$(call program_archives,$$*)
	$(link)
$(B)/libexec/relgate/%: $$(call objects,agent/$$*) $$(call program_archives,$$*)
	$(link)

install: all
	install -D -t $(DESTDIR)$(PREFIX)/bin $(COMMANDS)
	install -D -t $(DESTDIR)$(PREFIX)/libexec/relgate $(PROCESSES)

clean:
	rm -rf $(B)

# Parts with rules of their own: the module, BPF, lint, the manual, benchmarks.
include $(wildcard */rules.mk */*/rules.mk agent/lib/*/rules.mk)
-include $(shell find $(B)/obj -name '*.d' 2>/dev/null)

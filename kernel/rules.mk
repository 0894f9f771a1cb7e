# SPDX-License-Identifier: Apache-2.0
#
# build/modules/6.1/relgate.ko and 6.12 are for the guests' kernels. "make
# module" and "make install" are for KERNELRELEASE, by default the running one.

KERNELRELEASE ?= $(shell uname -r)
KDIR ?= /lib/modules/$(KERNELRELEASE)/build
MODULE_SOURCES := Kbuild $(wildcard kernel/*.[ch] include/uapi/*.h)
MODULE := $(B)/modules/$(KERNELRELEASE)/relgate.ko

kernel_tree = $(if $(filter 6.1 6.12,$*),$$(tools/packaging/fetch $*)/build,$(KDIR))

# Kbuild writes beside the sources, so each kernel gets a copy of them. It must
# not inherit this make's variables, some of which it has its own use for.
$(B)/modules/%/relgate.ko: MAKEOVERRIDES :=
$(B)/modules/%/relgate.ko: $(MODULE_SOURCES)
	$(call print_step,KBUILD)
	@mkdir -p $(@D)
	$(Q)cp --parents --update $^ $(@D)
	+$(Q)env -u KERNELRELEASE $(MAKE) -s -C $(kernel_tree) M=$(abspath $(@D)) \
		CONFIG_DEBUG_INFO_BTF_MODULES= modules
	@touch $@

.PHONY: module modules install-module
module: $(MODULE)
modules: $(B)/modules/6.1/relgate.ko $(B)/modules/6.12/relgate.ko

ifneq ($(wildcard $(KDIR)/Makefile),)
install-module: $(MODULE)
	install -D -m 644 -t $(DESTDIR)/lib/modules/$(KERNELRELEASE)/extra $<
	$(if $(DESTDIR),,depmod $(KERNELRELEASE))
else
install-module:
	@echo "relgate.ko is not installed: $(KDIR) is missing." \
		"Install linux-headers-$(KERNELRELEASE), or set KDIR and KERNELRELEASE." >&2
endif
install: install-module

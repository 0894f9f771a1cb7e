# SPDX-License-Identifier: GPL-2.0-only

obj-m := relgate.o
relgate-y := $(addprefix kernel/,main.o netlink.o sockopt.o policy.o request.o \
	grant.o registration.o record.o gate.o flow.o device.o verdict.o seal.o)
ccflags-y := -I$(src)/include -I$(src)/kernel

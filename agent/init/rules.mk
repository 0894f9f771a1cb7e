# SPDX-License-Identifier: Apache-2.0
# init starts in an initramfs that holds no libraries, so it leaves out the
# parts of text.c that need OpenSSL.
$(B)/libexec/relgate/init: private RG_LDFLAGS := -static-pie \
	-Wl,-z,relro,-z,now,--gc-sections $(LDFLAGS)
$(B)/libexec/relgate/init: private LDLIBS := -lsquashfs -llz4 -llzma -lzstd -lz

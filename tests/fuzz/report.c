// SPDX-License-Identifier: Apache-2.0
/*
 * Fuzzes the report loader and the body decoders. The rendered output must
 * contain no control character but newline and tab.
 */
#include <stdlib.h>
#include <sys/mman.h>

#include "lib/base/text.h"
#include "lib/fs/file.h"
#include "lib/render/render.h"

#include "fuzz.h"

/*
 * A first byte of '0' + INDEX selects these fields for a call, whose body is
 * the remaining input. Any other input is a whole report file.
 */
static const char *const formats[] = {
	"\"framing\": \"websocket\"",
	"\"headers\": [[\"content-type\", \"application/grpc\"], [\"grpc-encoding\", \"gzip\"]]",
	"\"headers\": [[\"content-type\", \"multipart/form-data; boundary=B\"]]",
	"\"headers\": [[\"content-type\", \"application/x-www-form-urlencoded\"]]",
	"\"headers\": [[\"content-encoding\", \"gzip\"]]",
	"\"headers\": [[\"content-encoding\", \"zstd\"]]",
	"\"headers\": [[\"content-encoding\", \"br\"]]",
};

static void check_rendering(const struct rg_report *report,
			    enum rg_report_style style)
{
	rg_autofree char *text = NULL;
	size_t len;
	FILE *out = open_memstream(&text, &len);

	assert(out);
	rg_report_print(out, report, style, RG_REPORT_UNCHECKED);
	fclose(out);
	for (size_t i = 0; i < len; i++)
		assert((uint8_t)text[i] >= ' ' || text[i] == '\n' ||
		       text[i] == '\t');
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
	const size_t format = size ? (size_t)(data[0] - '0') : SIZE_MAX;
	rg_autoclose int fd = memfd_create("report", MFD_CLOEXEC);
	rg_autofree char *path = rg_asprintf("/proc/self/fd/%d", fd);
	rg_autoreport struct rg_report *report = NULL;
	rg_autobuf struct rg_buf file = { 0 };

	if (format < ARRAY_SIZE(formats)) {
		rg_buf_printf(
			&file,
			"{\"version\": 1, \"complete\": true, \"outboundCalls\": [{%s, \"bodyBase64\": \"",
			formats[format]);
		rg_buf_append_base64(&file, RG_SPAN(data + 1, size - 1));
		rg_buf_append_str(&file, "\"}]}");
	} else {
		rg_buf_append(&file, RG_SPAN(data, size));
	}
	if (rg_write_all(fd, rg_buf_to_span(&file)) ||
	    rg_report_load(path, RG_REPORT_TO_VERIFY, &report))
		return 0;
	check_rendering(report, RG_REPORT_SHORT);
	check_rendering(report, RG_REPORT_HTML);
	return 0;
}

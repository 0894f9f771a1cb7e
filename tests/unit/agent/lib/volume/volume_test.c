// SPDX-License-Identifier: Apache-2.0
/*
 * The data volume checks on inputs that relgate-image would not write, and
 * limits.
 */
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>
#include <sys/mman.h>

#include <cmocka.h>

#include "lib/base/json_scan.h"
#include "lib/fs/file.h"
#include "lib/node/layout.h"
#include "lib/volume/squashfs_list.h"
#include "lib/volume/volume.h"

#define INPUT_SIZE_MAX ((size_t)1 << 20)
#define TENSOR "\"dtype\":\"U8\",\"shape\":[4],\"data_offsets\":"
#define HASH "0000000000000000000000000000000000000000000000000000000000000000"

static int check_file(const char *name, struct rg_span content)
{
	struct rg_data_checker checker = { .mount = "/models" };

	return rg_data_check_file(&checker, name, content);
}

static void read_input(const char *name, struct rg_buf *content)
{
	rg_autofree char *path = rg_asprintf("tests/fuzz/inputs/%s", name);

	assert_int_equal(rg_file_read(path, INPUT_SIZE_MAX, content), 0);
}

static void append_safetensors_header(struct rg_buf *file, const char *header)
{
	const uint64_t len = htole64(strlen(header));

	rg_buf_append(file, RG_SPAN(&len, sizeof(len)));
	rg_buf_append_str(file, header);
}

static void test_check_file_truncated_input_fails(void **state)
{
	static const char *const names[] = { "data_volume/a.safetensors",
					     "data_volume/a.gguf",
					     "data_volume/a.json",
					     "data_volume/a.pem" };

	for (size_t i = 0; i < ARRAY_SIZE(names); i++) {
		rg_autobuf struct rg_buf file = { 0 };

		read_input(names[i], &file);
		assert_int_equal(check_file(names[i], rg_buf_to_span(&file)),
				 0);
		for (size_t len = 0; len < file.len; len++)
			if (check_file(names[i], RG_SPAN(file.data, len)) !=
			    -EBADMSG)
				fail_msg("%zu bytes of %s are not refused", len,
					 names[i]);
	}
}

static void test_check_safetensors_inconsistent_header_fails(void **state)
{
	static const char *const headers[] = {
		"{\"a\":{" TENSOR "[4,8]}}",
		"{\"a\":{" TENSOR "[0,8]}}",
		"{\"a\":{" TENSOR "[0,4]},\"b\":{" TENSOR "[0,4]}}",
		"{\"a\":{" TENSOR "[0,4]},\"b\":{" TENSOR "[4,8,8]}}",
		"{\"a\":{" TENSOR "[0,4]},\"b\":{" TENSOR
		"[4,8],\"code\":\"\"}}",
		"{\"a\":{" TENSOR "[0,4]},\"b\":{" TENSOR "[4,8]},\"c\":\"\"}",
		"{\"a\":{\"dtype\":\"U8\",\"shape\":[2305843009213693960],\"data_offsets\":[0,8]}}",
	};

	for (size_t i = 0; i < ARRAY_SIZE(headers); i++) {
		rg_autobuf struct rg_buf file = { 0 };

		append_safetensors_header(&file, headers[i]);
		rg_buf_append_str(&file, "12345678");
		if (check_file("a.safetensors", rg_buf_to_span(&file)) !=
		    -EBADMSG)
			fail_msg("%s is not refused", headers[i]);
	}
}

/* A read of the tensor, other than its ends, would be a segmentation fault. */
static void test_check_safetensors_large_tensor_is_not_read(void **state)
{
	const size_t tensor_size = (size_t)16 << 30, margin = INPUT_SIZE_MAX;
	/* Padded to a multiple of 8 bytes, as the reference writer does. */
	rg_autofree char *header = rg_asprintf(
		"{\"a\":{\"dtype\":\"U8\",\"shape\":[%zu],\"data_offsets\":[0,%zu]}}       ",
		tensor_size, tensor_size);
	uint8_t *file = mmap(NULL, tensor_size + margin, PROT_NONE,
			     MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1,
			     0);
	rg_autobuf struct rg_buf start = { 0 };

	assert_ptr_not_equal(file, MAP_FAILED);
	assert_int_equal(mprotect(file, margin, PROT_READ | PROT_WRITE), 0);
	assert_int_equal(mprotect(file + tensor_size - margin, 2 * margin,
				  PROT_READ),
			 0);
	append_safetensors_header(&start, header);
	memcpy(file, start.data, start.len);
	assert_int_equal(check_file("a.safetensors",
				    RG_SPAN(file, start.len + tensor_size)),
			 0);
	munmap(file, tensor_size + margin);
}

static void test_check_file_past_volume_limit_fails(void **state)
{
	struct rg_data_checker checker = {
		.mount = "/models", .parsed_bytes = RG_DATA_PARSED_BYTES_MAX - 3
	};

	assert_int_equal(rg_data_check_file(&checker, "a.json",
					    rg_span_from_str("{}")),
			 0);
	assert_int_equal(rg_data_check_file(&checker, "b.json",
					    rg_span_from_str("{}")),
			 -E2BIG);
}

static void test_check_json_past_depth_limit_fails(void **state)
{
	for (size_t depth = RG_JSON_DEPTH_MAX; depth <= RG_JSON_DEPTH_MAX + 1;
	     depth++) {
		char document[2 * (RG_JSON_DEPTH_MAX + 1)];

		memset(document, '[', depth);
		memset(document + depth, ']', depth);
		assert_int_equal(check_file("a.json",
					    RG_SPAN(document, 2 * depth)),
				 depth > RG_JSON_DEPTH_MAX ? -E2BIG : 0);
	}
}

static void test_check_json_syntax_error_fails(void **state)
{
	static const char *const documents[] = {
		"1",	       "[1,]",	     "[,1]", "{\"a\":1,}", "{\"a\"}",
		"[01]",	       "[1.]",	     "[-]",  "[\"\n\"]",   "[\"\\x\"]",
		"[\"\\u12\"]", "[\"\xff\"]", "[]//", "[nul]",	   "[1}",
	};

	for (size_t i = 0; i < ARRAY_SIZE(documents); i++)
		if (check_file("a.json", rg_span_from_str(documents[i])) !=
		    -EBADMSG)
			fail_msg("%s is not refused", documents[i]);
}

/* The reader has no callbacks: these fail before any file is opened. */
static void test_check_volume_ambiguous_lookup_fails(void **state)
{
	static const char *const names[] = { "squashfs/index-elsewhere",
					     "squashfs/number-twice" };

	for (size_t i = 0; i < ARRAY_SIZE(names); i++) {
		rg_autobuf struct rg_buf image = { 0 };

		read_input(names[i], &image);
		assert_int_equal(
			rg_data_check_volume("/models", rg_buf_to_span(&image),
					     &(struct rg_data_reader){ 0 }),
			-EBADMSG);
	}
}

static void test_squashfs_open_past_limit_fails(void **state)
{
	struct rg_squashfs limited[] = { { .node_limit = 2 },
					 { .metadata_read_limit = 2 } };
	rg_autobuf struct rg_buf image = { 0 };

	read_input("squashfs/packed", &image);
	for (size_t i = 0; i < ARRAY_SIZE(limited); i++) {
		assert_int_equal(rg_squashfs_open(&limited[i],
						  rg_buf_to_span(&image)),
				 -E2BIG);
		rg_squashfs_close(&limited[i]);
	}
}

static void test_layout_volumes_unknown_field_fails(void **state)
{
	struct rg_volume volumes[RG_LAYOUT_VOLUMES_MAX];

	assert_int_equal(rg_layout_parse_volumes("relgate.volume=/," HASH
						 ",1 relgate.volume=/a," HASH
						 ",1,data",
						 volumes),
			 2);
	assert_true(!volumes[0].is_data && volumes[1].is_data);
	assert_int_equal(rg_layout_parse_volumes(
				 "relgate.volume=/," HASH ",1,code", volumes),
			 -EINVAL);
}

int main(void)
{
	const struct CMUnitTest tests[] = {
		cmocka_unit_test(test_check_file_truncated_input_fails),
		cmocka_unit_test(
			test_check_safetensors_inconsistent_header_fails),
		cmocka_unit_test(
			test_check_safetensors_large_tensor_is_not_read),
		cmocka_unit_test(test_check_file_past_volume_limit_fails),
		cmocka_unit_test(test_check_json_past_depth_limit_fails),
		cmocka_unit_test(test_check_json_syntax_error_fails),
		cmocka_unit_test(test_check_volume_ambiguous_lookup_fails),
		cmocka_unit_test(test_squashfs_open_past_limit_fails),
		cmocka_unit_test(test_layout_volumes_unknown_field_fails),
	};

	return cmocka_run_group_tests(tests, NULL, NULL);
}

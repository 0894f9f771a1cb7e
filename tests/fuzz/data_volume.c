// SPDX-License-Identifier: Apache-2.0
/*
 * The input is one file of a data volume, tried under a name of each format. At
 * most one format accepts it, and never an ELF file or a script. The JSON
 * scanner visits as many values as Jansson parses, in any document that Jansson
 * accepts.
 */
#include <jansson.h>

#include "lib/base/json_scan.h"
#include "lib/volume/volume.h"

#include "fuzz.h"

static size_t count_parsed_values(json_t *json)
{
	const char *key;
	size_t count = 1, index;
	json_t *member;

	json_array_foreach(json, index, member)
		count += count_parsed_values(member);
	json_object_foreach(json, key, member)
		count += count_parsed_values(member);
	return count;
}

static int count_scanned_value(void *count, const struct rg_json_value *value)
{
	*(size_t *)count += value->type != RG_JSON_END;
	return 0;
}

static void compare_with_jansson(struct rg_span content)
{
	json_auto_t *json = json_loadb((const char *)content.data, content.len,
				       JSON_REJECT_DUPLICATES | JSON_ALLOW_NUL,
				       NULL);
	size_t value_count = 0;
	const int ret =
		rg_json_scan(content, count_scanned_value, &value_count);

	/* Jansson skips a NUL that follows a number or a literal. */
	if (json && ret != -E2BIG && !memchr(content.data, 0, content.len))
		assert(!ret && value_count == count_parsed_values(json));
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
	static const char *const names[] = { "a.safetensors", "a.gguf",
					     "a.json", "a.pem" };
	size_t accepted_count = 0;

	for (size_t i = 0; i < ARRAY_SIZE(names); i++) {
		struct rg_data_checker checker = { .mount = "/models" };

		accepted_count += !rg_data_check_file(&checker, names[i],
						      RG_SPAN(data, size));
		assert(!checker.embedding_depth);
	}
	assert(accepted_count <= 1);
	if (accepted_count)
		assert(size < 4 ||
		       (memcmp(data, "\177ELF", 4) && memcmp(data, "#!/", 3)));
	compare_with_jansson(RG_SPAN(data, size));
	return 0;
}

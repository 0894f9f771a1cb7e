// SPDX-License-Identifier: Apache-2.0
/* Prints and queries warnings, for output that does not include the report. */
#include "device.h"

static const char *get_field(const json_t *warning, const char *key)
{
	return json_string_value(json_object_get(warning, key));
}

void warnings_log(const json_t *warnings, const char *report_name)
{
	const json_t *warning;
	size_t i;

	json_array_foreach(warnings, i, warning)
		rg_warn("%s%swarning: %s: %s", report_name ?: "",
			report_name ? ": " : "", get_field(warning, "code"),
			get_field(warning, "message"));
}

char *warnings_join_codes(const json_t *warnings, const char *separator)
{
	rg_autobuf struct rg_buf codes = {};
	const json_t *warning;
	size_t i;

	json_array_foreach(warnings, i, warning)
		rg_buf_printf(&codes, "%s%s", i ? separator : "",
			      get_field(warning, "code"));
	return rg_strdup(rg_buf_to_str(&codes));
}

bool warnings_contain(const json_t *warnings, const char *code)
{
	const json_t *warning;
	size_t i;

	json_array_foreach(warnings, i, warning)
		if (!strcmp(get_field(warning, "code"), code))
			return true;
	return false;
}

/* SPDX-License-Identifier: Apache-2.0 */
/*
 * Visits a JSON document's values without building a tree. Jansson needs tens
 * of times a document's size, drops duplicate keys, and refuses what Python
 * writes into model files: NaN, Infinity, and keys that contain U+0000.
 */
#ifndef RELGATE_BASE_JSON_SCAN_H
#define RELGATE_BASE_JSON_SCAN_H

#include "base.h"

#define RG_JSON_DEPTH_MAX 64
#define RG_JSON_STRING_MAX ((size_t)16 << 20)

enum rg_json_type {
	RG_JSON_NULL,
	RG_JSON_FALSE,
	RG_JSON_TRUE,
	RG_JSON_NUMBER,
	RG_JSON_STRING,
	RG_JSON_ARRAY,
	RG_JSON_OBJECT,
	RG_JSON_END, /* of the array or object at the same depth */
};

/* The spans are valid until the visitor returns. */
struct rg_json_value {
	enum rg_json_type type;
	unsigned int depth; /* 0 for the document */
	struct rg_span key; /* decoded; empty outside an object */
	struct rg_span text; /* a decoded string, or a number as written */
};

typedef int rg_json_visitor(void *user_data, const struct rg_json_value *value);

/**
 * rg_json_scan() - Call a visitor for each value, in document order.
 * @document: One array or object in UTF-8.
 * @visit: Returns 0 to continue.
 * @user_data: Passed to @visit.
 *
 * Return: 0; -EBADMSG for a syntax error; -E2BIG past RG_JSON_DEPTH_MAX or
 * RG_JSON_STRING_MAX; or the error of @visit.
 */
int rg_json_scan(struct rg_span document, rg_json_visitor *visit,
		 void *user_data);

#endif

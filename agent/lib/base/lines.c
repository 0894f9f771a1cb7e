// SPDX-License-Identifier: Apache-2.0
/* Splitting and normalizing line-based text. */
#include <string.h>

#include "lines.h"

bool rg_span_split(struct rg_span *rest, char separator, struct rg_span *token)
{
	const uint8_t *end =
		rest->len ? memchr(rest->data, separator, rest->len) : NULL;

	if (!end)
		return false;
	*token = RG_SPAN(rest->data, end - rest->data);
	*rest = RG_SPAN(end + 1, rest->len - token->len - 1);
	return true;
}

bool rg_span_skip_prefix(struct rg_span *span, const char *prefix)
{
	size_t len = strlen(prefix);

	if (span->len < len ||
	    !rg_span_equal_str(RG_SPAN(span->data, len), prefix))
		return false;
	*span = RG_SPAN(span->data + len, span->len - len);
	return true;
}

void rg_buf_normalize_lines(struct rg_buf *out, struct rg_span text)
{
	struct rg_span line;

	rg_span_skip_prefix(&text, "\xef\xbb\xbf");
	while (text.len) {
		if (!rg_span_split(&text, '\n', &line)) {
			line = text;
			text.len = 0;
		}
		if (line.len && line.data[line.len - 1] == '\r')
			line.len--;
		rg_buf_append(out, line);
		rg_buf_append_str(out, "\n");
	}
}

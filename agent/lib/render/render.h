/* SPDX-License-Identifier: Apache-2.0 */
/* Renders a report as terminal text or as an HTML page. */
#ifndef RELGATE_RENDER_H
#define RELGATE_RENDER_H

#include <stdio.h>

#include "lib/report/report.h"

enum rg_report_style {
	RG_REPORT_SHORT, /* lines that are safe for a terminal */
	RG_REPORT_FULL, /* also every header, and untruncated values */
	RG_REPORT_HTML, /* a self-contained page */
};

/* How much of a rendered report has been verified. */
enum rg_report_verification_status {
	RG_REPORT_JUST_BUILT, /* built from the node's entries */
	RG_REPORT_UNCHECKED, /* loaded, and not verified */
	RG_REPORT_VERIFIED,
	RG_REPORT_REJECTED, /* rg_get_error() has the reason */
};

/**
 * rg_report_print() - render a report, escaping all of its strings
 * @out: the destination; the caller checks it for write errors
 * @report: a finished or loaded report, which may be untrusted
 * @style: the output format
 * @verification: the status to display
 */
void rg_report_print(FILE *out, const struct rg_report *report,
		     enum rg_report_style style,
		     enum rg_report_verification_status verification);

/**
 * rg_report_append_text() - render a report that was just built, in the short
 *   style
 * @out: the text is appended here
 * @report: a finished report
 */
void rg_report_append_text(struct rg_buf *out, const struct rg_report *report);

#endif

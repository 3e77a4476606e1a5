/* Floats as JSON text, many times quicker than printf writes them. */
#ifndef TN_BASE_FLOATS_H
#define TN_BASE_FLOATS_H

#include "base/text.h"

/* Appends finite numbers with commas between them. Each has up to nine digits, and so reads back
 * as the same float, and a point or an exponent, and so as no integer. */
void tn_append_floats(tn_buffer *out, const float *numbers, size_t count);

#endif

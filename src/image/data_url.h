/* Files that travel inside a URL. */
#ifndef TN_IMAGE_DATA_URL_H
#define TN_IMAGE_DATA_URL_H

#include "base/memory.h"
#include "base/text.h"

/* Gives the bytes of a base64 data: URL, in `arena`, and refuses any other URL. Its media type is
 * not read, as clients often state the wrong one. */
tine_status tn_data_url_read(tn_str *out, tn_arena *arena, tn_str url, tine_error *error);

#endif

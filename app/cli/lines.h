/* Standard input as blocks of lines, so that a file of any size takes little memory. */
#ifndef TN_CLI_LINES_H
#define TN_CLI_LINES_H

#include "base/text.h"

#define TN_BLOCK_LINES 4096

/* Start from tn_lines_init, and free `bytes`. */
typedef struct tn_lines {
    tn_buffer bytes;
    size_t taken; /* of those, by the last block */
    bool ended;
    int64_t count;       /* of the lines in all blocks so far */
    int64_t block_start; /* the bytes of the input before the last block */
    int64_t total_bytes; /* 0 unless the input is a file */
} tn_lines;

void tn_lines_init(tn_lines *lines);

/* Lends up to `most` lines, without their ends or a byte order mark, until the next call. It waits
 * for one line but not for more, so that a program can feed it one at a time. 0 is the end. */
tine_status tn_lines_read(tine_input *out, size_t *count, size_t most, tn_lines *lines,
                          tine_error *error);

/* The share of the input up to the end of a line of the last block, or NAN. */
double tn_lines_fraction(const tn_lines *lines, const tine_input *line);

#endif

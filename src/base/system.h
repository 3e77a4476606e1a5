/* What the operating system says of time, processors and memory. */
#ifndef TN_BASE_SYSTEM_H
#define TN_BASE_SYSTEM_H

#include <stddef.h>
#include <stdint.h>

/* A monotonic clock. */
double tn_seconds(void);

/* Physical cores that this process may use, within its affinity mask and its cgroup's quota. */
int tn_usable_cores(void);
void tn_processor_name(char *out, size_t capacity);

/* What could be allocated without swapping, within the cgroup's limit. */
int64_t tn_available_memory(void);
int64_t tn_peak_resident_memory(void);

/* Hands the heap's free pages back to the system, after a large parse. */
void tn_trim_heap(void);

uint64_t tn_random_seed(void);

#endif

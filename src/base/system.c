/* Asks Linux about time, processors and memory. */
#include "base/system.h"

#include <malloc.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/random.h>
#include <time.h>
#include <unistd.h>

#include "base/memory.h"

enum {
    LINE_BYTES = 512,
};

double tn_seconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + 1e-9 * (double)now.tv_nsec;
}

/* Finds the first line that starts with `key`, and gives what follows it and any separator. */
static bool read_field(char out[LINE_BYTES], const char *path, const char *key) {
    FILE *file = fopen(path, "re");
    if (!file) {
        return false;
    }
    char line[LINE_BYTES];
    bool found = false;
    while (!found && fgets(line, sizeof line, file)) {
        found = strncmp(line, key, strlen(key)) == 0;
    }
    fclose(file);
    if (found) {
        const char *value = line + strlen(key);
        value += strspn(value, " \t:");
        snprintf(out, LINE_BYTES, "%.*s", (int)strcspn(value, "\n"), value);
    }
    return found;
}

/* 0 if the field is missing or is no number, as a cgroup's "max" is not. */
static int64_t read_number(const char *path, const char *key) {
    char value[LINE_BYTES];
    return read_field(value, path, key) ? strtoll(value, NULL, 10) : 0;
}

static bool read_group_field(char out[LINE_BYTES], const char *group, const char *name,
                             const char *key) {
    char path[2 * LINE_BYTES];
    snprintf(path, sizeof path, "/sys/fs/cgroup%s/%s", group, name);
    return read_field(out, path, key);
}

static int64_t read_group_number(const char *group, const char *name, const char *key) {
    char value[LINE_BYTES];
    return read_group_field(value, group, name, key) ? strtoll(value, NULL, 10) : 0;
}

/* The least that `limit_of` gives for this process's cgroup and each one above it. */
static int64_t tightest_limit(int64_t limit, int64_t (*limit_of)(const char *group)) {
    char group[LINE_BYTES] = "";
    read_field(group, "/proc/self/cgroup", "0::");
    for (;;) {
        const int64_t here = limit_of(group);
        limit = TN_MIN(limit, here);
        char *slash = strrchr(group, '/');
        if (!slash) {
            return limit;
        }
        *slash = '\0';
    }
}

static int64_t group_cores(const char *group) {
    char value[LINE_BYTES];
    int64_t quota = read_group_number(group, "cpu/cpu.cfs_quota_us", "");
    int64_t period = read_group_number(group, "cpu/cpu.cfs_period_us", "");
    if (read_group_field(value, group, "cpu.max", "")) {
        char *rest = NULL;
        quota = strtoll(value, &rest, 10);
        period = strtoll(rest, NULL, 10);
    }
    return quota > 0 && period > 0 ? TN_MAX(quota / period, 1) : INT64_MAX;
}

int tn_usable_cores(void) {
    cpu_set_t allowed;
    if (sched_getaffinity(0, sizeof allowed, &allowed) != 0) {
        return (int)tightest_limit(sysconf(_SC_NPROCESSORS_ONLN), group_cores);
    }
    cpu_set_t cores; /* each named by its first hardware thread */
    CPU_ZERO(&cores);
    for (int cpu = 0; cpu < CPU_SETSIZE; cpu++) {
        if (CPU_ISSET(cpu, &allowed)) {
            char path[128];
            char siblings[LINE_BYTES];
            snprintf(path, sizeof path,
                     "/sys/devices/system/cpu/cpu%d/topology/thread_siblings_list", cpu);
            const long first = read_field(siblings, path, "") ? strtol(siblings, NULL, 10) : cpu;
            CPU_SET(first, &cores);
        }
    }
    return (int)tightest_limit(CPU_COUNT(&cores), group_cores);
}

void tn_processor_name(char *out, size_t capacity) {
    char name[LINE_BYTES] = "unknown processor";
    read_field(name, "/proc/cpuinfo", "model name");
    snprintf(out, capacity, "%s", name);
}

/* Cached files count as free: the kernel drops them on demand. */
static int64_t group_memory(const char *group) {
    int64_t limit = read_group_number(group, "memory.max", "");
    int64_t used = read_group_number(group, "memory.stat", "anon ");
    if (limit == 0) {
        limit = read_group_number(group, "memory/memory.limit_in_bytes", "");
        used = read_group_number(group, "memory/memory.stat", "total_rss ");
    }
    return limit > 0 ? TN_MAX(limit - used, 0) : INT64_MAX;
}

int64_t tn_available_memory(void) {
    const int64_t available = read_number("/proc/meminfo", "MemAvailable") * 1024;
    const int64_t installed = (int64_t)sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE);
    return tightest_limit(available > 0 ? available : installed, group_memory);
}

int64_t tn_peak_resident_memory(void) {
    return read_number("/proc/self/status", "VmHWM") * 1024;
}

void tn_trim_heap(void) {
    malloc_trim(0);
}

uint64_t tn_random_seed(void) {
    uint64_t seed = (uint64_t)(tn_seconds() * 1e9);
    (void)!getrandom(&seed, sizeof seed, 0);
    return seed;
}

/* A container that is limited to two CPUs still sees all of its host's. If it starts a thread for each, they
 * spend the quota in a fraction of each period, and then all stand still. The quota is in the files of the
 * cgroup that /proc/PID/cgroup names, below wherever /proc/PID/mountinfo says that its hierarchy is mounted.
 */
#include "common/cpus.h"

#include <sched.h>

#include "common/bounds.h"
#include "common/file.h"

#define FILE_LIMIT (64 << 20)

/* Returns "" for a file that cannot be read. Release it with free(). */
static char *read_file(const char *directory, const char *name)
{
    DSP_AUTOFREE char *path = dsp_format("%s/%s", directory, name);
    char *text;
    struct dsp_error ignored;
    return dsp_file_read(path, FILE_LIMIT, &text, NULL, &ignored) == DSP_OK ? text : dsp_strdup("");
}

/* Version 2 has "QUOTA PERIOD" in one file, and version 1 a file for each. No quota is "max" or -1. */
static double quota_of_group(const char *group, bool is_v2)
{
    DSP_AUTOFREE char *first = read_file(group, is_v2 ? "cpu.max" : "cpu.cfs_quota_us");
    DSP_AUTOFREE char *second = is_v2 ? NULL : read_file(group, "cpu.cfs_period_us");
    char *rest;
    double quota_us = strtod(first, &rest), period_us = strtod(is_v2 ? rest : second, NULL);
    return quota_us > 0 && period_us > 0 ? quota_us / period_us : INFINITY;
}

/* A mount shows its hierarchy from `root` down, which in a container is often the container's own group. */
static double quota_in_mount(const char *mount_point, const char *root, const char *path, bool is_v2)
{
    size_t hidden = strcmp(root, "/") == 0 ? 0 : strlen(root);
    if (strncmp(path, root, hidden) != 0 || (path[hidden] && path[hidden] != '/'))
        return INFINITY;
    DSP_AUTOFREE char *group = dsp_format("%s%s", mount_point, path + hidden);
    double least = quota_of_group(group, is_v2);
    for (char *slash; (slash = strrchr(group + strlen(mount_point), '/'));) {
        *slash = '\0';
        least = fmin(least, quota_of_group(group, is_v2));
    }
    return least;
}

static bool lists_cpu(const char *controllers)
{
    DSP_AUTOFREE char *list = dsp_format(",%s,", controllers);
    return strstr(list, ",cpu,");
}

/* Cuts the next field off a line of mountinfo, in which a space or a backslash is written as in \040. */
static const char *next_field(char **line)
{
    char *field = strsep(line, " "), *to = field;
    if (!field)
        return "";
    for (const char *from = field; *from; from++) {
        bool is_escape = from[0] == '\\' && strspn(from + 1, "01234567") >= 3;
        *to++ = (char)(is_escape ? (from[1] - '0') << 6 | (from[2] - '0') << 3 | (from[3] - '0') : from[0]);
        from += is_escape ? 3 : 0;
    }
    *to = '\0';
    return field;
}

/* A line is "ID PARENT DEVICE ROOT MOUNT_POINT OPTIONS [TAG]... - TYPE SOURCE CONTROLLERS". */
static double quota_in_hierarchy(const char *process, const char *path, bool is_v2)
{
    DSP_AUTOFREE char *mounts = read_file(process, "mountinfo");
    double least = INFINITY;
    for (char *rest = mounts, *line; (line = strsep(&rest, "\n"));) {
        char *tail = strstr(line, is_v2 ? " - cgroup2 " : " - cgroup ");
        if (!tail || (!is_v2 && !lists_cpu(strrchr(tail, ' ') + 1)))
            continue;
        for (int skipped = 0; skipped < 3; skipped++)
            next_field(&line);
        const char *root = next_field(&line), *mount_point = next_field(&line);
        least = fmin(least, quota_in_mount(mount_point, root, path, is_v2));
    }
    return least;
}

/* A line is "ID:CONTROLLERS:PATH", and version 2's has no controllers. A host may have both versions. */
double dsp_cpus_quota(const char *process)
{
    DSP_AUTOFREE char *groups = read_file(process, "cgroup");
    double least = INFINITY;
    for (char *rest = groups, *line; (line = strsep(&rest, "\n"));) {
        strsep(&line, ":");
        const char *controllers = strsep(&line, ":"), *path = line;
        if (path && (!controllers[0] || lists_cpu(controllers)))
            least = fmin(least, quota_in_hierarchy(process, path, !controllers[0]));
    }
    return least;
}

unsigned dsp_cpus_usable(void)
{
    cpu_set_t set;
    long cpus = sched_getaffinity(0, sizeof set, &set) == 0 ? CPU_COUNT(&set) : sysconf(_SC_NPROCESSORS_ONLN);
    double usable = fmin((double)cpus, ceil(dsp_cpus_quota("/proc/self")));
    return (unsigned)fmin(fmax(usable, 1), DSP_MAX_THREADS);
}

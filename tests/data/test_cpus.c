/* The files of cgroups as hosts and containers lay them out, by cgroups(7) and proc(5). */
#include "common/cpus.h"
#include "tests/data/scratch.h"

#define V2 "30 24 0:26 / v2 rw,nosuid shared:4 - cgroup2 cgroup2 rw,nsdelegate\n"
#define V1(root)                                                \
    "35 27 0:30 " root " cpuset rw - cgroup cgroup rw,cpuset\n" \
    "36 27 0:31 " root " v1 rw master:9 - cgroup cgroup rw,cpu,cpuacct\n"

static void write_text(const char *path, const char *text)
{
    scratch_write(path, text, strlen(text));
}

static void write_v1(const char *group, const char *quota_us)
{
    DSP_AUTOFREE char *quota = dsp_format("%s/cpu.cfs_quota_us", group);
    DSP_AUTOFREE char *period = dsp_format("%s/cpu.cfs_period_us", group);
    write_text(quota, quota_us);
    write_text(period, "50000\n");
}

static void the_least_quota_above_a_process_counts(DSP_UNUSED void **state)
{
    write_text("v2/free/cpu.max", "max 100000\n");
    write_text("v2/pod/cpu.max", "250000 100000\n");
    write_text("v2/pod/free/cpu.max", "max 100000\n");
    write_text("v2/pod/loose/cpu.max", "800000 100000\n");
    write_text("v2/pod/tight:1/cpu.max", "50000 100000\n");
    write_text("own group/cpu.max", "300000 100000\n");
    write_v1("v1", "350000\n");
    write_v1("v1/free", "-1\n");
    write_v1("v1/job", "75000\n");
    write_v1("cpuset/job", "1000\n");

    static const struct {
        const char *name, *cgroup, *mountinfo;
        double cpus;
    } rows[] = {
        {"no quota", "0::/free\n", V2, INFINITY},
        {"the root has no file", "0::/\n", V2, INFINITY},
        {"its own", "0::/pod\n", V2, 2.5},
        {"its parent's", "0::/pod/free\n", V2, 2.5},
        {"its parent's is less", "0::/pod/loose\n", V2, 2.5},
        {"its own is less", "0::/pod/tight:1\n", V2, 0.5},
        {"a group without the controller", "0::/pod/absent/too\n", V2, 2.5},
        {"a namespace's root", "0::/\n", "30 24 0:26 / own\\040group rw - cgroup2 cgroup rw\n", 3},
        {"version 1", "5:cpuset:/free\n4:cpu,cpuacct:/job\n0::/free\n", V1("/") V2, 1.5},
        {"another controller's group", "5:cpuset:/job\n4:cpu,cpuacct:/free\n", V1("/"), 7},
        {"a container's own mount", "4:cpu,cpuacct:/docker/a\n", V1("/docker/a"), 7},
        {"a group within that", "4:cpu,cpuacct:/docker/a/job\n", V1("/docker/a"), 1.5},
        {"another container's mount", "4:cpu,cpuacct:/docker/ab\n", V1("/docker/a"), INFINITY},
        {"nothing is mounted", "0::/pod\n", "", INFINITY},
        {"lines that are cut short", "0\n0:\n0::/pod\n", " - cgroup2 \n - cgroup \n" V2, 2.5},
    };
    for (size_t i = 0; i < DSP_COUNT_OF(rows); i++) {
        write_text("proc/cgroup", rows[i].cgroup);
        write_text("proc/mountinfo", rows[i].mountinfo);
        double cpus = dsp_cpus_quota("proc");
        require(cpus == rows[i].cpus, "%s: %g CPUs, not %g", rows[i].name, cpus, rows[i].cpus);
    }
    assert_true(isinf(dsp_cpus_quota("absent")));
}

int main(void)
{
    const struct CMUnitTest tests[] = {SCRATCH_TEST(the_least_quota_above_a_process_counts)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}

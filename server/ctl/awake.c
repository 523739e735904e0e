#include "server/ctl/awake.h"

#include "common/base.h"

/* Longer than a turn of the loop in which the head does not answer, and well within any grace period. */
#define LONGEST_GAP_S 2

double dsp_awake_s(void)
{
    static double last_s, awake_s;
    double now_s = dsp_now_s();
    awake_s += fmin(now_s - last_s, LONGEST_GAP_S);
    last_s = now_s;
    return awake_s;
}

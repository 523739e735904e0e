#include "server/ctl/restarts.h"

#define FIRST_PAUSE_S 1
#define LONGEST_PAUSE_S 300
#define GOOD_LIFE_S 60

bool dsp_restarts_take(struct dsp_restarts *r, uint32_t limit, uint64_t progress)
{
    if (progress > r->progress)
        r->count = 0;
    r->progress = progress;
    if (r->count == limit)
        return false;
    r->count++;
    return true;
}

double dsp_restarts_back_off(struct dsp_restarts *r, double life_s)
{
    double pause_s = life_s < GOOD_LIFE_S ? r->pause_s : 0;
    r->pause_s = fmin(fmax(2 * pause_s, FIRST_PAUSE_S), LONGEST_PAUSE_S);
    return pause_s;
}

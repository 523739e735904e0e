#include "tests/sim/rates.h"

#include <string.h>

#include "tests/sim/job.h"

static struct {
    /* The operator's, in the order in which the head takes them. Rate 0 is the config's. */
    struct {
        enum { UNSURE, ACCEPTED, REFUSED } state;
        uint64_t from_step;
    } set[SIM_RATES];
    unsigned last;

    /* The main worker's only ever go up. This is the lowest that each step's last commit may have had. */
    uint64_t lowest[SIM_MAX_STEPS + 1];
} rates;

void sim_rates_begin(void)
{
    memset(&rates, 0, sizeof rates);
    rates.set[0].state = ACCEPTED;
}

unsigned sim_rates_propose(void)
{
    return sim_job.main_sets_rates || rates.last + 1 == SIM_RATES ? 0 : ++rates.last;
}

void sim_rates_on_reply(unsigned rate, uint64_t from_step)
{
    rates.set[rate].state = from_step > 0 ? ACCEPTED : REFUSED;
    rates.set[rate].from_step = from_step;
}

bool sim_rates_are_set(void)
{
    for (unsigned rate = 1; rate <= rates.last; rate++)
        if (rates.set[rate].state == ACCEPTED)
            return true;
    return false;
}

void sim_rates_doubt(void)
{
    for (unsigned rate = 1; rate <= rates.last; rate++)
        if (rates.set[rate].state == ACCEPTED)
            rates.set[rate].state = UNSURE;
}

/* A job that rolls back meets the operator's rates again at the same steps, and the last one that was set
 * wins. */
static uint32_t operators_rates(uint64_t step)
{
    uint32_t allowed = 0;
    for (unsigned rate = 0; rate <= rates.last; rate++)
        if (rates.set[rate].state != REFUSED && rates.set[rate].from_step <= step)
            allowed = (rates.set[rate].state == UNSURE ? allowed : 0) | 1U << rate;
    return allowed;
}

uint32_t sim_rates_on_commit(uint64_t step, uint64_t last_set)
{
    if (sim_job.update_on_workers)
        return 1;
    if (!sim_job.main_sets_rates)
        return operators_rates(step);
    uint64_t lowest = rates.lowest[step] = DSP_MAX(rates.lowest[step - 1], last_set);
    uint32_t allowed = 1U << lowest;
    for (uint64_t record = lowest; record < step; record++)
        allowed |= (uint32_t)sim_job.sets_rate[record] << record;
    return allowed;
}

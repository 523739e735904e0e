/* Faults that can be planted in the protocol of replicas, to show that the checks would find them. Each takes
 * the place of one of the product's functions. */
#pragma once

enum sim_planted {
    SIM_NOTHING_PLANTED,
    SIM_RECORD_NOT_AWAITED,
    SIM_SUM_NOT_AWAITED,
    SIM_FILL_NOT_AWAITED,
    SIM_ANY_COPY_BELIEVED,
    SIM_OLD_HEAD_NOT_FENCED,
    SIM_SUCCESSOR_NOT_FORBIDDEN,
    SIM_WORKERS_TOLD_EARLY, /* This one takes thousands of seeds. */
    SIM_PLANTED_KINDS
};

extern enum sim_planted sim_planted;
extern const char *const sim_planted_names[SIM_PLANTED_KINDS];

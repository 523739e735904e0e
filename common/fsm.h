/* Life cycles. Each is an enum and a table with a row for each of its states, and changes only by
 * DSP_FSM_MOVE(). A move that the table does not list is our own bug, and stops the process. */
#pragma once

#include "common/base.h"

struct dsp_fsm_state {
    const char *name;
    uint32_t next; /* The states that may follow, as in DSP_TO(A) | DSP_TO(B). */
};

#define DSP_TO(state) (UINT32_C(1) << (state))
#define DSP_FSM_MOVE(table, state, to) ((state) = dsp_fsm_check(table, state, to, __FILE__, __LINE__))

static inline unsigned dsp_fsm_check(const struct dsp_fsm_state *table, unsigned from, unsigned to,
                                     const char *file, int line)
{
    if (!(table[from].next & DSP_TO(to)))
        dsp_panic(file, line, dsp_format("a move from '%s' to '%s'", table[from].name, table[to].name));
    return to;
}

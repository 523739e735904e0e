#pragma once

#include "server/ledger/data.h"

/* Takes the open step on from DSP_PHASE_REDUCING, once its norm is in. */
void dsp_inspect_begin(struct dsp_ledger *l);

/* Takes it on from DSP_PHASE_INSPECTING, if every worker's norm is in. */
void dsp_inspect_advance(struct dsp_ledger *l);

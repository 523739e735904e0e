/* Finds out before the first step whether the job will come to a sample that no worker can take. */
#pragma once

#include "server/head/spec.h"
#include "server/ledger/ledger.h"

/* Fails if it will. If there is such a sample, but the job may end before it, this only warns. */
enum dsp_status dsp_oversize_check(const struct dsp_spec *spec, const struct dsp_ledger *l,
                                   struct dsp_error *err);

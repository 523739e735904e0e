#pragma once

#include "server/ledger/data.h"

/* Grants the oldest claims that fit the open step, and seals the step once it will not grow. */
void dsp_claims_grant(struct dsp_ledger *l);

/* Whether there is a claim to grant. */
bool dsp_claims_are_waiting(const struct dsp_ledger *l);

/* Takes back the worker's last lease, which it has not run. */
void dsp_claims_cancel_guess(struct dsp_ledger *l, struct dsp_ledger_worker *w);

/* Whether the open step waits for a claim from this worker, which has no lease. */
enum dsp_awaited dsp_claims_awaited(const struct dsp_ledger *l, const struct dsp_ledger_worker *w,
                                    bool others_wait);

/* Whether some claim cannot be granted until other workers have claimed. */
bool dsp_claims_are_blocked(const struct dsp_ledger *l);

/* Whether every stream has ended, and all that they gave is committed. */
bool dsp_claims_have_ended(const struct dsp_ledger *l);

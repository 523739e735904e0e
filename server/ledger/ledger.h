/* The ledger decides who runs which samples, when a step is complete, and what becomes of it.
 *
 * It is a pure state machine. Timestamped events go in and actions come out. It has no socket, clock or
 * device, so the daemon and the tests drive the same code. Others may read the fields of struct dsp_ledger,
 * but only events change them.
 *
 * A step is assigned in leases. When no more are to come, every worker with a share in the step is asked to
 * push once it has run its leases, and the next step starts being assigned. When all reports and pushes are
 * in, the shards reduce the sum, and its norm decides the step. If a share is lost after the pushes were
 * requested, the attempt is void, and the other workers push again.
 *
 * With local steps, a round takes a step's place: see rounds.h. */
#pragma once

#include "server/ledger/data.h"

void dsp_ledger_init(struct dsp_ledger *l, const struct dsp_ledger_setup *setup);
void dsp_ledger_free(struct dsp_ledger *l); /* Takes a zeroed one. */

/* Continues from a position of the same job. Call it before any event. `validated` says whether that step has
 * been scored, and `workers` how many are likely to come back. */
void dsp_ledger_resume(struct dsp_ledger *l, const struct dsp_position *from, bool validated,
                       uint32_t workers);
struct dsp_position dsp_ledger_position(const struct dsp_ledger *l);

/* An event that is out of date is ignored, and one that a worker had no right to cause evicts that worker. */
void dsp_ledger_apply(struct dsp_ledger *l, const struct dsp_event *event);

/* Returns the actions in order, then NULL. Take them all before the next event, which ends their life. */
const struct dsp_action *dsp_ledger_next_action(struct dsp_ledger *l);

/* How much of the open step's quota is in: tokens, samples, or the micro-steps of the worker with fewest. */
uint64_t dsp_ledger_progress(const struct dsp_ledger *l);

/* Whether the workers that are there can go on without any other. */
bool dsp_ledger_has_enough_workers(const struct dsp_ledger *l);

/* The first step of which nothing is planned yet, so that its quota may still change. */
uint64_t dsp_ledger_unplanned_step(const struct dsp_ledger *l);

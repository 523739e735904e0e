/* A ledger on a virtual clock, with its actions written down as a trace. */
#pragma once

#include "server/ledger/ledger.h"

#define NO_CAP UINT32_MAX

struct fixture {
    struct dsp_config config;
    struct dsp_ledger ledger;
    double now_s;
    double own_squares[16]; /* By worker: the squared norm of its sum, if it is not its part of the whole. */
    char trace[2048];       /* Of the last event, as "lease w0 s1 [0 1]; push w0 s1.0". */
};

/* Without `lengths`, the job has streams. Otherwise in file order, for one epoch, with two tensors and no
 * clipping. Change `config` before the first event. */
void fixture_open(struct fixture *f, enum dsp_boundary boundary, int64_t quota, const uint32_t *lengths,
                  uint32_t count, uint32_t quorum);

/* Each returns the trace. */
const char *send_event(struct fixture *f, struct dsp_event event);
const char *joins(struct fixture *f, uint32_t worker, uint32_t max_tokens, uint32_t max_samples);
const char *leaves(struct fixture *f, uint32_t worker);
const char *claims(struct fixture *f, uint32_t worker,
                   uint64_t samples); /* 10 tokens each; 0 ends the stream. */
const char *validates(struct fixture *f, uint32_t worker, double weight,
                      double loss_sum); /* Its validation lease. */
const char *ticks(struct fixture *f, double now_s);
const char *pushes(struct fixture *f, uint32_t worker, uint64_t step, uint32_t attempt);
const char *reduced(struct fixture *f, uint64_t step, uint32_t attempt,
                    double squared_norm); /* Workers then give their norms, if asked. */
const char *applied(struct fixture *f);

/* Reports on the worker's oldest lease of the open step. */
const char *reports(struct fixture *f, uint32_t worker, struct dsp_report report);

/* Every worker reports all that it holds, with this weight each time, and pushes; then the sum is reduced. */
const char *try_step(struct fixture *f, double weight, double squared_norm);

/* The same, after which the step must have been committed, and is applied. */
void finish_step(struct fixture *f, double weight, double squared_norm);

/* What goes into the ledger, and what comes out. The comment on each kind names the fields that it uses. */
#pragma once

#include "server/ledger/planner.h"

struct dsp_amount {
    uint64_t samples, tokens;
};

/* Permission to run one micro-batch, with the parameters from before `step`. */
struct dsp_lease {
    uint64_t id, step;
    enum dsp_lease_kind {
        DSP_LEASE_SAMPLES = 0,
        DSP_LEASE_CLAIM = 1,
        DSP_LEASE_VALIDATION = 2
    } kind;                     /* As on the wire. */
    struct dsp_samples samples; /* None for a claim. */
    struct dsp_amount amount;
    uint32_t max_length;
    enum {
        DSP_UNSUSPECTED,
        DSP_SUSPECTED,
        DSP_SUSPECTED_AND_BEGUN
    } suspicion; /* Of having crashed a worker. */

    uint64_t local_step; /* In a round, of which `step` is the first; otherwise 0. */
    bool begins_local_step;
};

/* How long a worker takes to pull the parameters and to push its sum. Through mapped memory, both are 0. */
struct dsp_transfer_times {
    double pull_s, push_s;
    double round_trip_s;
};

/* What a worker did with a lease. */
struct dsp_report {
    uint64_t lease;
    double weight, loss_sum, seconds;
    const uint8_t *used; /* A flag per tensor, or NULL if all got a gradient. */
    double correct;
    uint64_t tokens, samples; /* Of a claim, if not as claimed. */
    struct dsp_transfer_times transfers;
    uint64_t local_step; /* As in a Report. */
    bool begins_local_step;
};

/* How far a worker lets the job, and itself, go. All zero is no limit. */
struct dsp_flow_control {
    bool main; /* A commit waits until it has acknowledged the step before, and has entered the epoch. */
    bool hold; /* Nothing is committed. */
    uint64_t acked_step;
    uint64_t epoch_limit; /* It gets leases only of the epochs below this. */
};

/* An operator's bounds on a worker's own caps; 0 for none. */
struct dsp_limit {
    uint32_t tokens, samples;
};

#define DSP_PROBATION_STEPS 100

enum dsp_event_kind {
    DSP_EVENT_LOADED, /* The shards have the parameters, and the setup's lengths are all there. */
    /* worker, caps, limit, rewinds, flow, transfers, on_probation, follows, in_step, is_guest. The caller
       numbers workers, reusing numbers. */
    DSP_EVENT_JOINED,
    DSP_EVENT_QUORUM,          /* quorum: the first step is to wait for no more workers than that. */
    DSP_EVENT_STREAM_EXPECTED, /* A worker with a stream is being kept waiting, and the job is not to end
                                  without it. */
    DSP_EVENT_LEFT,            /* worker. */
    DSP_EVENT_CRASHED,         /* worker: it has left, and the lease that it was running may be why. */
    DSP_EVENT_DRAIN,           /* worker: give it no more, and release it once its sum is committed. */
    DSP_EVENT_CLAIMED,         /* worker, claim, guess: its stream's next micro-batch. */
    DSP_EVENT_GUESS_CANCELLED, /* worker: it returns the lease of its guess, unrun. */
    DSP_EVENT_FLOW_CONTROL,    /* worker, flow. */
    DSP_EVENT_LIMITED,         /* worker, limit: from dsp_ledger_unplanned_step() on, or at once if higher. */
    DSP_EVENT_STREAM_ENDED,    /* worker: its stream has ended. */
    DSP_EVENT_SUSPECTS_BEGUN,  /* worker: it is about to run its oldest lease of the open step. */
    DSP_EVENT_REPORTED,        /* worker, report. */
    DSP_EVENT_PUSHED,          /* worker, step, attempt: one part of its push has arrived. */
    DSP_EVENT_PUSH_RETRACTED,  /* worker, step, attempt: what it had pushed early has changed. */
    DSP_EVENT_REDUCED,         /* step, attempt, squared_norm. */
    DSP_EVENT_NORM,            /* worker, step, attempt, squared_norm: of that worker's own sum. */
    DSP_EVENT_CHECKPOINT, /* blocks: whether a checkpoint or a handover needs the job to stay as it is. */
    DSP_EVENT_REPLICAS,   /* blocks: whether the replicas are not ready for a commit. */
    DSP_EVENT_STEP_DONE,  /* worker, step: that follower has run its own code for the step. */
    /* blocks, saved: whether the head needs the workers to stay between two steps, and whether their training
       state is on disk. */
    DSP_EVENT_TRAINING_STATE,
    DSP_EVENT_UPDATED, /* The last commit has been carried out. */
    DSP_EVENT_PAUSE,   /* Lease nothing, commit nothing and time nobody, until further notice. */
    DSP_EVENT_UNPAUSE, /* The pause is over. */
    DSP_EVENT_STOP,    /* error, or NULL: end at the last committed step. */
    DSP_EVENT_TICK,    /* Time has passed. */
    DSP_EVENT_WOKE,    /* Time has passed in which we did not run, and nobody is to be blamed for it. */
};

struct dsp_event {
    enum dsp_event_kind kind;
    double now_s;
    uint32_t worker, quorum;
    struct dsp_caps caps;
    struct dsp_limit limit;
    bool rewinds, guess, blocks, saved, is_guest;
    bool follows, in_step; /* With the latter, it had begun the open step before it lost its head. */
    bool on_probation;     /* It has been evicted for a wrong sum before. */
    struct dsp_transfer_times transfers;
    struct dsp_flow_control flow;
    struct dsp_amount claim;
    struct dsp_report report;
    uint64_t step;
    uint32_t attempt;
    double squared_norm;
    const struct dsp_error *error;
};

/* The updates that workers have made by themselves in a round. */
struct dsp_local_steps {
    struct dsp_local_step {
        uint32_t worker; /* Only in a commit. */
        uint64_t step, samples;
    } * items;
    size_t count, capacity;
};

/* The decision on a step, and the facts of it. */
struct dsp_commit {
    enum { DSP_VERDICT_APPLY, DSP_VERDICT_NO_TARGETS, DSP_VERDICT_NOT_FINITE } verdict;
    uint64_t update; /* The number of this update, from 1; skipped steps take none. */
    double scale;    /* What the sum is multiplied by: the clip factor, over the weight and the loss scale. */
    uint8_t *used;   /* Per tensor: whether it got a gradient. */

    struct dsp_plan plan;
    struct dsp_amount amount;
    uint64_t micro_steps, lost_samples;
    uint32_t *worker_micro_steps; /* By worker, `worker_count` long. */
    size_t worker_count;
    struct dsp_local_steps local_steps;
    double weight, loss, grad_norm, loss_scale;
    double opened_s, closed_s; /* When the step could first be run, and when its last lease was reported. */
};

/* Of a validation set, under the parameters after `step`. */
struct dsp_score {
    uint64_t step;
    size_t set;
    uint64_t samples, oversize;
    double weight, loss_sum, correct;
};

/* What a sum is judged by. */
enum dsp_measure { DSP_MEASURE_WEIGHT, DSP_MEASURE_LOSS, DSP_MEASURE_GRADIENT, DSP_MEASURES };

/* What is wrong with a worker's sum. */
struct dsp_finding {
    enum { DSP_FOUND_NOTHING, DSP_FOUND_NOT_FINITE, DSP_FOUND_OUTLIER } kind;
    enum dsp_measure measure;
    double ratio; /* Of an outlier to its peers. */
};

enum dsp_action_kind {
    DSP_ACTION_BEGIN_ATTEMPT, /* step, attempt: only such pushes count from now on. */
    DSP_ACTION_BEGIN_STEP,    /* step: followers may begin it. */
    DSP_ACTION_LEASE,         /* worker, lease. */
    DSP_ACTION_REQUEST_PUSH,  /* worker, step, attempt. */
    DSP_ACTION_REDUCE,        /* step, attempt. */
    DSP_ACTION_REQUEST_NORM,  /* worker, step, attempt. */
    DSP_ACTION_NOT_FINITE,    /* worker, step, finding: its gradient is not, or even its loss. */
    DSP_ACTION_DROP_SUM,      /* worker, step, finding: others will run its samples again. */
    DSP_ACTION_BLAME,         /* worker, step, finding: its sum is used all the same. */
    DSP_ACTION_CONVICT,       /* worker, step, finding, why. It has left the ledger already. */
    DSP_ACTION_COMMIT,        /* step, commit. That of a round is its last step. */
    DSP_ACTION_SCORE,         /* score. */
    DSP_ACTION_DROPPED,       /* count: samples that drop_last has left out of an epoch. */
    DSP_ACTION_LOST,          /* count: samples that went with a lost worker's stream. */
    DSP_ACTION_ABSENT,        /* worker: steps will close without its stream for now. */
    DSP_ACTION_TOO_SLOW,      /* worker: it has been left out of a step for the first time. */
    DSP_ACTION_EVICT,         /* worker, why. It has left the ledger already. */
    DSP_ACTION_RELEASE,       /* worker: it is drained, and has left the ledger already. */
    DSP_ACTION_END,           /* step: the last. The ledger's `failure` says how. */
};

struct dsp_action {
    enum dsp_action_kind kind;
    uint32_t worker;
    uint64_t step;
    uint32_t attempt;
    struct dsp_lease lease;
    struct dsp_score score;
    const struct dsp_commit *commit;
    struct dsp_finding finding;
    size_t count;
    const char *why;
};

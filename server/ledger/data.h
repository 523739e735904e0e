/* The ledger's data, and the few operations on it that all of its rules use. */
#pragma once

#include "server/ledger/events.h"

/* A worker has its next lease while it runs one, which hides the round trip. If leases are too short for
 * that, it gets enough to cover its round trip and so many seconds. */
#define DSP_LEASE_DEPTH 2
#define DSP_MAX_LEASE_DEPTH 16
#define DSP_LEASE_COVER_S 1e-4

/* A job fails after this many steps in a row whose gradient is not finite, unless a loss scale explains it.
 */
#define DSP_MAX_SKIPS 25

/* A sample that has crashed a healthy worker this many times is leased alone; after this many, the job fails
 * with its id. */
#define DSP_CRASHES_TO_ISOLATE 2
#define DSP_CRASHES_TO_FAIL 4

/* Each measure of a sum is compared between workers in two ways, since shares differ in size. */
#define DSP_RATIOS (2 * (size_t)DSP_MEASURES)

/* A worker's part in the open step. */
struct dsp_share {
    struct dsp_samples done; /* Empty for a stream. */
    struct dsp_amount amount;
    uint32_t micro_steps;
    double weight, loss_sum;
    double busy_s, reported_s; /* How long it has computed, and when it last reported. */
    uint8_t *used;             /* NULL until a report says which tensors. */
    bool used_all;
    uint32_t push_parts; /* That have arrived in this attempt. */
    bool has_suspects;   /* Some of its samples are another worker's, whose sum was dropped. */

    /* In a round. */
    struct dsp_portion {
        uint64_t step; /* The local step that the worker is being dealt, or 0. */
        double tokens; /* That it has yet to get there. */
        bool is_begun;
    } portion;
    struct dsp_local_steps local_steps; /* As reported. */

    /* In DSP_PHASE_INSPECTING. */
    bool norm_is_due;
    double squared_norm;
    struct dsp_finding finding;
};

struct dsp_stream_status {
    struct dsp_amount claim; /* Its claim that is not granted yet. It has no samples if there is none. */
    uint64_t claim_number;   /* The oldest claim is granted first. */
    bool guesses;            /* It claims before it reads, so sizes are known only from reports. */
    bool unsized;            /* It has no size to guess by. */
    bool ended;
    bool rewinds; /* It saves its position, so what it has not committed will be read again. */
    bool absent;  /* It has kept others waiting too long. Steps close without it until it next claims. */
};

/* A worker's part in recent steps, as decaying sums. It steers nothing, and is kept for people. */
struct dsp_worker_stats {
    double tokens, all_tokens;
    double busy_s, all_s;
    double late_s; /* How long after the average of the others it was done. */
};

/* What is known of a worker's health. */
struct dsp_health {
    bool proven;              /* It has run a lease to its end. */
    uint64_t sound_steps;     /* Steps that were applied with a share of its. */
    uint64_t probation_until; /* Before this step it is trusted less than a newcomer. */

    struct dsp_finding accusation; /* Why its sum was dropped in the open step, if it was. */
    double accused_value;          /* That measure of that sum. */

    bool compared;           /* Its sum has been compared with its peers' at least once. */
    uint32_t far_in_a_row;   /* Comparisons in which it stood out. */
    uint32_t skips_caused;   /* Recent steps that were skipped for its stream's sum alone, */
    uint64_t last_skip_step; /* and the last of them. */
};

/* What it costs to give a worker a share. */
struct dsp_cost {
    struct dsp_transfer_times transfers;
    double paces[2];     /* Seconds per token in its last two leases. */
    double delay_s;      /* By which even the least share would delay a step; 0 unless that matters. */
    double credit_s;     /* The delay that it may still cause, in order to be timed again. */
    double lag_credit_s; /* The same, for a follower that is late with a step in which it had no share. */
    uint64_t trial_step; /* The last step in which it may have a share regardless. */
    bool left_out;       /* Of any step so far. */
};

struct dsp_ledger_worker {
    bool live, draining;
    bool is_guest;      /* The job takes no state from it, and blames no sample for its crashes. */
    bool follows;       /* It runs code of its own for every step. */
    uint64_t done_step; /* The last for which it has. */
    struct dsp_caps own_caps;
    struct dsp_caps caps, earlier_caps; /* Under its limit: from `caps_step` on, and before. */
    uint64_t caps_step;
    struct dsp_flow_control flow;
    struct dsp_lease
        leases[2 * DSP_MAX_LEASE_DEPTH]; /* To train on, in the open step and the next; oldest first. */
    size_t lease_count;
    int64_t granted[2];          /* Leases granted in those two steps, by the parity of the step's number. */
    struct dsp_lease validation; /* Its id is 0 if there is none. */
    struct dsp_share share;
    struct dsp_stream_status stream;
    struct dsp_health health;
    struct dsp_cost cost;

    uint64_t micro_steps_total, tokens_total;
    double busy_total_s;
    struct dsp_worker_stats stats;
    double recent_tokens, recent_leases, recent_seconds; /* Decaying sums, which give its speed. */

    enum dsp_awaited {
        DSP_AWAITED_NOT,
        DSP_AWAITED_WORK,  /* For a report or an acknowledgement, until lease_timeout_s. */
        DSP_AWAITED_PUSH,  /* For its sum or the norm of that. The head times transfers, by their progress. */
        DSP_AWAITED_CLAIM, /* For a claim, while others wait, until stream_timeout_s. */
        DSP_AWAITED_DATA,  /* For a claim, as anyone's would do, for as long as it takes. */
        DSP_AWAITED_GO_AHEAD, /* For it to end its hold or to enter the epoch, for as long as it chooses. */
        DSP_AWAITED_STEP,     /* For a follower to be done with the last step, until lease_timeout_s. */
        DSP_AWAITED_LAGGARD,  /* The same, but not for long: the job is better off without it. */
    } awaited;
    double since_s; /* When that began, or when it last made progress. */
};

struct dsp_forecast {
    double seconds;       /* Until the step's pushes are in, if all finish together. */
    double typical_speed; /* Assumed of a worker that has not been timed. */
};

struct dsp_outcome {
    double weight, loss_sum;
};

struct dsp_step {
    struct dsp_plan plan;
    struct dsp_samples pending;   /* The samples that no worker has. */
    struct dsp_samples suspects;  /* The same, but they may have spoilt a sum or crashed a worker. */
    bool has_evicted;             /* Someone on probation, for want of a worker to check its sum. */
    unsigned redos;               /* How many of its attempts have ended with a sum dropped. */
    bool begun;                   /* Followers have been told to begin it. */
    bool sealed;                  /* It will not grow. */
    struct dsp_forecast forecast; /* As of the last round of assigning. */
    double squared_norm;          /* Of the sum, from DSP_PHASE_INSPECTING on. */
    struct dsp_outcome *outcomes; /* In a reproducible job: as last reported, by micro-batch. */
    size_t batch_count;
};

/* The scoring of one version of the parameters, a validation set at a time. The next commit waits for it. */
struct dsp_validation {
    bool active;
    struct dsp_score score;
    uint32_t next, end;                   /* The set's samples that are not yet pending. */
    struct dsp_samples pending, suspects; /* As in struct dsp_step. */
};

/* Where a job stands after a commit. */
struct dsp_position {
    uint64_t step, updates;
    uint64_t epoch; /* Of the next step. */
    struct dsp_cursor cursor;
    struct dsp_loss_scale loss_scale;
    uint32_t max_token_cap;
    uint32_t streams; /* How many it has, or is waiting for. */
};

/* All of it is borrowed for the ledger's life. */
struct dsp_ledger_setup {
    const struct dsp_config *config;
    uint32_t quorum; /* The first step waits for this many workers. */
    size_t tensor_count;
    uint32_t push_parts;     /* How many parts a worker's push arrives in. */
    const uint32_t *lengths; /* Of the training samples, then of the validation samples. */
    size_t length_count;
    uint32_t sample_count; /* Of the training samples. */
    const uint32_t *set_sizes;
    size_t set_count;
    bool paused;
};

enum dsp_ledger_state {
    DSP_LEDGER_LOADING, /* The shards have no parameters yet, and the samples' lengths may be missing. */
    DSP_LEDGER_WAITING, /* Fewer workers than the quorum have joined. */
    DSP_LEDGER_RUNNING,
    DSP_LEDGER_ENDING, /* The last commit is still being applied. */
    DSP_LEDGER_ENDED,
};

/* Where the open step stands. */
enum dsp_phase {
    DSP_PHASE_UNOPENED,
    DSP_PHASE_ASSIGNING,  /* Some of its samples have no worker yet. */
    DSP_PHASE_PUSHING,    /* The pushes have been requested. */
    DSP_PHASE_REDUCING,   /* The shards are finishing the sum and taking its norm. */
    DSP_PHASE_INSPECTING, /* Workers are taking the norms of their own sums. Most steps skip this. */
    DSP_PHASE_REDUCED,    /* The norm is in, and only a checkpoint or a replica can delay the commit. */
};

struct dsp_ledger {
    struct dsp_ledger_setup setup;
    const struct dsp_config *config;
    enum dsp_ledger_state state;
    struct dsp_error failure; /* DSP_OK unless the job is ending badly. */

    struct dsp_ledger_worker *workers; /* By number. */
    size_t worker_count, worker_capacity, live_count, guest_count;
    uint32_t max_token_cap;   /* The largest of any worker that has ever joined. */
    uint32_t streams_missing; /* They did not end, and no worker has joined in their place. */

    struct dsp_planner planner;
    bool planning;                /* A plan is unfinished, and wants a TICK. */
    uint8_t *crash_counts;        /* By sample. NULL until the first crash. */
    uint64_t serial;              /* Of leases and claims. */
    struct dsp_amount last_claim; /* As reported. */
    struct dsp_validation validation;

    struct dsp_step open, next;
    enum dsp_phase phase;
    uint32_t attempt;
    uint64_t lost_samples; /* Of streams, since the last commit. */
    bool paused, awaits_checkpoint, awaits_replicas;
    bool awaits_state, state_saved; /* As in DSP_EVENT_TRAINING_STATE. */

    struct dsp_commit commit;    /* The last one. */
    bool applying;               /* The shards are still carrying it out. */
    uint64_t committed, updates; /* Steps; and those of them that were not skipped. */
    struct dsp_loss_scale loss_scale;
    uint32_t skips_in_a_row;
    struct dsp_baseline {
        double usual,
            peak; /* In the last comparison in which no worker stood out, and the highest of those. */
    } baselines[DSP_RATIOS];
    struct dsp_headroom {
        double scale, load; /* The latter is the scale times the weight of a micro-batch. */
    } headroom; /* The highest of each under which a sum has been finite, since the scale was last at fault.
                 */
    double assessed_s; /* When workers' costs were last worked out. */

    struct dsp_ledger_times {
        double now_s, paused_s;
        double opened_s, reported_s, committed_s; /* Each is put forward by the pauses since. */
        double linger_until_s; /* For streams that could still add to a job otherwise over; or INFINITY. */
        double stranded_s;     /* When a step that nobody is working on counts as stranded; or INFINITY. */
    } time;
    double deadline_s; /* When a TICK is next due, or INFINITY. It may be early, but never late. */
    size_t shortcuts;  /* Reports since dsp_advance() last ran. */

    struct dsp_action *actions;
    size_t action_count, action_capacity, actions_taken;
};

static inline bool dsp_ledger_is_loaded(const struct dsp_ledger *l)
{
    return l->state != DSP_LEDGER_LOADING;
}

/* How many of the workers have the job's key. Only they can give their training state. */
static inline size_t dsp_ledger_key_holders(const struct dsp_ledger *l)
{
    return l->live_count - l->guest_count;
}

static inline const struct dsp_caps *dsp_ledger_caps_in(const struct dsp_ledger_worker *w, uint64_t step)
{
    return step >= w->caps_step ? &w->caps : &w->earlier_caps;
}

static inline bool dsp_ledger_may_enter(const struct dsp_ledger_worker *w, const struct dsp_plan *plan)
{
    return w->flow.epoch_limit == 0 || plan->epoch < w->flow.epoch_limit;
}

/* Since the last commit, or since the start. Pauses that have ended do not count. */
static inline double dsp_ledger_seconds_since_step(const struct dsp_ledger *l, double now_s)
{
    return l->state >= DSP_LEDGER_RUNNING ? now_s - l->time.committed_s : 0;
}

static inline size_t dsp_step_unassigned(const struct dsp_step *step)
{
    return step->pending.count + step->suspects.count;
}

static inline uint32_t dsp_ledger_longest_unassigned(const struct dsp_ledger *l)
{
    uint32_t training = DSP_MAX(l->open.pending.longest, l->open.suspects.longest);
    uint32_t validation = DSP_MAX(l->validation.pending.longest, l->validation.suspects.longest);
    return DSP_MAX(training, validation);
}

/* The validation samples' counts follow the training samples'. There must have been a crash. */
static inline uint8_t *dsp_ledger_crash_count(const struct dsp_ledger *l, enum dsp_lease_kind kind,
                                              struct dsp_sample sample)
{
    return &l->crash_counts[(kind == DSP_LEASE_VALIDATION ? l->setup.sample_count : 0) + (size_t)sample.id];
}

static inline bool dsp_ledger_owes_step(const struct dsp_ledger *l, const struct dsp_ledger_worker *w)
{
    return w->follows && w->done_step < l->committed;
}

size_t dsp_ledger_leases_in(const struct dsp_ledger_worker *w, uint64_t step);
bool dsp_ledger_has_share(const struct dsp_ledger *l,
                          const struct dsp_ledger_worker *w); /* In the open step. */

/* In tokens per second of computing; 0 before the worker's first report. */
double dsp_ledger_speed(const struct dsp_ledger_worker *w);

/* The rest change the ledger, so only its own rules call them. */

void dsp_ledger_move(struct dsp_ledger *l, enum dsp_ledger_state state);
void dsp_ledger_move_phase(struct dsp_ledger *l, enum dsp_phase phase);

/* Queues an action, which perform() in head/steps.c carries out once the event has been applied. */
void dsp_ledger_emit(struct dsp_ledger *l, struct dsp_action action);

/* Begins the open step's first attempt, or voids the present one. */
void dsp_ledger_begin_attempt(struct dsp_ledger *l);

/* Numbers the lease, and gives it to the worker. */
void dsp_ledger_grant(struct dsp_ledger *l, uint32_t worker, struct dsp_lease lease);

/* Puts samples of a step on one of its lists. */
void dsp_ledger_put_back(const struct dsp_ledger *l, struct dsp_samples *list,
                         const struct dsp_samples *samples);

/* Makes the worker's uncommitted samples pending again, or writes them off if they came from its stream. */
void dsp_ledger_remove_worker(struct dsp_ledger *l, uint32_t worker);

/* Fails the job if no worker has ever had room for the longest sample of `pending`. */
void dsp_ledger_check_oversize(struct dsp_ledger *l, const struct dsp_samples *pending, const char *what);

/* Each frees what its argument owns, and zeroes it. */
void dsp_ledger_clear_worker(struct dsp_ledger_worker *w);
void dsp_share_clear(struct dsp_share *t);
void dsp_step_free(struct dsp_step *step);

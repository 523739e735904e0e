/* What the head's files share:
 *
 *     head.c       starting and closing
 *     members.c    connections, and the frames on them
 *     crew.c       the shards: enlisting, orders and notices
 *     admission.c  from a Join to the ledger
 *     founding.c   what the first worker, or a checkpoint, gives the job
 *     steps.c      the ledger's actions, and the pushes that it waits for
 *     update.c     from a commit to each shard's rules
 *     watch.c      the main worker, and epochs
 *     haul.c       vectors between shards and files
 *     saving.c     checkpoints
 *     rollback.c   going back to one
 *     ending.c     from the last step to the exit
 *     export.c     the final model
 *     records.c    the journal's lines
 *     requests.c   what operators ask
 *     changes.c    what they change: the pause, the rate, the quota and caps
 *     status.c     the status
 *     headline.c   the same in a line
 */
#pragma once

#include "common/safetensors.h"
#include "proto/channel.h"
#include "server/beacon.h"
#include "server/control.h"
#include "server/head/change.h"
#include "server/head/foundation.h"
#include "server/head/head.h"
#include "server/journal.h"
#include "server/ledger/ledger.h"
#include "server/shard/shard.h"

/* The other end of a connection: a worker, a shard's daemon, or dsctl. */
struct dsp_member {
    struct dsp_head *head;
    struct dsp_channel *channel;
    TAILQ_ENTRY(dsp_member) next;
    enum dsp_stage {
        DSP_STAGE_STRANGER,  /* Has not shown the key. */
        DSP_STAGE_TRUSTED,   /* May ask what dsctl asks, or about the job. */
        DSP_STAGE_SHARD,     /* Has enlisted. The later stages are a worker's. */
        DSP_STAGE_PREPARING, /* Has a number and the job, and is loading its model and data. */
        DSP_STAGE_QUEUED,    /* Has asked to join, while a shard is missing or the founder still busy. */
        DSP_STAGE_ADMITTING, /* Has a credential, which the shards are being told. */
        DSP_STAGE_FOUNDING,  /* Is supplying the parameters and the sample lengths. */
        DSP_STAGE_WORKING,   /* The ledger knows it. */
    } stage;
    struct dsp_address_text address;
    uint64_t held; /* As for the control socket's clients. */
    uint32_t pid;
    char name[DSP_NAME_SIZE], host[DSP_NAME_SIZE];
    struct dsp_seat *seat; /* A shard's, unless it came too late. */

    Dsp__Join *join; /* While queued. */
    uint32_t worker;
    uint64_t credential;
    struct dsp_caps caps;
    bool rewinds, watches, hold;
    uint64_t epoch_told;
    uint64_t epochs;         /* As in struct dsp_pace. */
    Dsp__DataPath *in_place; /* By shard. */
    char *remark;            /* On why some shard has no better way. */
    size_t admissions_in;
    Dsp__Claim *early_claim; /* A founder's, from before there was a ledger to take it. */

    /* Of its push in this attempt: one part for each shard, and one for its state. */
    size_t parts_in;
    struct dsp_user_states states;
    struct dsp_user_states urgent; /* One that waits for no commit, while it arrives. */
};

/* The place of one shard. The first is the head's own, and has no member. */
struct dsp_seat {
    struct dsp_member *member;
    Dsp__ShardJoin *enlistment; /* NULL while it is empty. */
    struct dsp_extent slice;
    bool awaited;
    Dsp__Notice *answer; /* To the last order that all had to answer. */
    bool leaving;        /* Its daemon is waiting for a checkpoint, to exit. */
};

struct dsp_crew {
    struct dsp_shard *own;
    struct dsp_seat *seats;
    size_t count, present;
    bool holds_model; /* Nothing has been lost since the shards were founded. */

    /* The notice that every shard owes. */
    Dsp__Notice__WhatCase awaited;
    struct dsp_stamp stamp;
    size_t due;
};

/* The committed steps, summed up for status. */
struct dsp_progress {
    double loss, recent_tokens, recent_seconds;
    uint64_t step, tokens, samples, oversize, epoch, samples_in_epoch;
    double lr, grad_norm, seconds; /* Of the last step, as is the loss. */
    struct dsp_curve losses;
    double logged_s;
};

/* Operators' changes, oldest first. Unlike all else, they outlive a rollback. */
struct dsp_changes {
    struct dsp_change *items;
    size_t count, capacity;
    bool paused;
};

struct dsp_watch {
    struct dsp_member *main;
    bool vacant;      /* It was lost, and no other has been looked for. */
    json_t *unseen;   /* The records that it has not dealt with. NULL until the job has had one. */
    json_t *rates;    /* The job's when the last of them was made. */
    uint64_t vouched; /* A step at which a worker has asked for a save or a stop, and so is done with. */
    uint64_t epoch;
};

struct dsp_saving {
    uint64_t step;          /* Of the last checkpoint, or DSP_NO_VERSION. */
    struct dsp_error error; /* Of the last try. */
    double last_s;
    struct dsp_save *save; /* The one being made. */
    bool due;    /* It will be wanted once the main worker is done with the step, and has set what it will. */
    bool wanted; /* Of the last committed step, once that one is done. */
    bool reading;          /* The shards' vectors must not change. */
    struct dsp_event held; /* The measurement whose commit has to wait; step 0 if there is none. */
};

struct dsp_head {
    struct dsp_head_setup setup;
    uint64_t incarnation;
    uv_loop_t loop;
    uv_tcp_t listener;
    uv_timer_t deadline;      /* For the founder, then for the ledger, and last for workers to leave. */
    double ledger_deadline_s; /* What that is set to, while it runs for the ledger. */
    uv_signal_t signals[2];
    struct dsp_control *control;
    struct dsp_journal journal;
    struct dsp_crew crew;
    struct dsp_haul *haul; /* NULL unless one is under way. */

    TAILQ_HEAD(, dsp_member) members; /* Oldest first. */
    size_t stranger_count;
    uint64_t stranger_minute, stranger_warnings; /* How many were due in that minute. */
    struct dsp_member **workers;                 /* By number; NULL where there is none. */
    struct dsp_member *founder;                  /* Until the job is founded. */

    bool supplied; /* The shards have the founder's parameters, or the checkpoint's. */
    bool founded;  /* The foundation is whole, and the ledger exists. */
    struct dsp_foundation foundation;
    struct dsp_ledger ledger;
    bool telling;                   /* Its actions are being carried out, so it can take no event. */
    struct dsp_user_states states;  /* The workers', as of the last commit. */
    struct dsp_checkpoint reloaded; /* What `setup.resume` is after a rollback. */
    uint32_t returning;             /* The workers that it had when it rolled back. */
    bool resumed_scored;            /* The step that it resumes from has been validated. */
    struct dsp_saving saving;
    struct dsp_watch watch;
    struct dsp_changes changes;
    json_t *rates;          /* As in a checkpoint. */
    Dsp__Report *scheduled; /* One of the open step that has rates, or NULL. */
    bool buffers_asked;     /* Of some worker, in this attempt. */
    json_t *record;         /* Of the step being applied. */
    struct dsp_progress progress;
    char suspect[DSP_NAME_SIZE]; /* The last worker to say that its gradient was not finite. */

    enum { DSP_HEAD_LIVE, DSP_HEAD_ROLLING_BACK, DSP_HEAD_SAVING, DSP_HEAD_ENDED, DSP_HEAD_CLOSING } state;
    bool stopping; /* It is to end as in `wish`, even if it has to roll back first. */
    struct dsp_error wish;
    struct dsp_error failure;
    struct dsp_error stream_fault; /* The job's failure, if it ends for want of data. */
    int interrupted_by;            /* A signal, or 0. */
    bool stopped;                  /* By an operator. */
    json_t *last_workers;          /* For status, as they were at the end. */
};

/* head.c */

void dsp_head_set_deadline(struct dsp_head *h, uv_timer_cb expired, double seconds);

static inline const struct dsp_config *dsp_head_config(const struct dsp_head *h)
{
    return h->founded ? &h->foundation.config : h->setup.config;
}

/* members.c */

void dsp_members_on_connection(uv_stream_t *listener, int status);

/* Each returns NULL if there is no such worker. */
struct dsp_member *dsp_member_named(const struct dsp_head *h, const char *name);
struct dsp_member *dsp_member_of_token(const struct dsp_head *h, uint64_t credential);

/* The oldest that has got at least that far, or NULL. */
struct dsp_member *dsp_member_at_least(const struct dsp_head *h, enum dsp_stage stage);

/* Tells the member why, and forgets it. */
void dsp_member_dismiss(struct dsp_member *m, const struct dsp_error *why);
void dsp_member_send(struct dsp_member *m, const Dsp__Frame *frame, uint64_t step, uint32_t attempt);

/* Sends the state that all workers share, and the member's own. */
void dsp_member_send_states(struct dsp_member *m);

/* Tells it the job, and starts the heartbeats. */
enum dsp_status dsp_member_greet(struct dsp_member *m, const char *ucx, bool share, struct dsp_error *err);

/* The member may be gone when this returns. */
void dsp_member_drain(struct dsp_member *m);
extern const struct dsp_error dsp_drained;

void dsp_member_claim(struct dsp_member *m, const Dsp__Claim *claim);

/* crew.c */

/* An order around one message, as with DSP_FRAME. */
#define DSP_ORDER(KIND, field, message)                                  \
    (&(Dsp__Command){PROTOBUF_C_MESSAGE_INIT(&dsp__command__descriptor), \
                     .what_case = DSP__COMMAND__WHAT_##KIND, .field = (message)})

enum dsp_status dsp_crew_open(struct dsp_head *h, struct dsp_error *err);
void dsp_crew_close(struct dsp_crew *c); /* Takes a zeroed one. */

/* Takes a frame from a member that is a shard's daemon, or wants to be. After a failure, dismiss it. */
enum dsp_status dsp_crew_frame(struct dsp_member *m, const Dsp__Frame *frame, struct dsp_error *err);
void dsp_crew_on_lost(struct dsp_head *h, struct dsp_seat *seat);

/* Dismisses the daemons that are leaving, unless a checkpoint still needs them. */
void dsp_crew_let_go(struct dsp_head *h);
bool dsp_crew_is_leaving(const struct dsp_crew *c);

/* Whether a shard is, or may yet be, on that machine. */
bool dsp_crew_is_near(const struct dsp_head *h, const char *machine);

/* These fill in the stamp's incarnation. An order to an empty seat is dropped. */
void dsp_crew_order(struct dsp_head *h, size_t shard, const Dsp__Command *order, struct dsp_stamp stamp);
void dsp_crew_order_all(struct dsp_head *h, const Dsp__Command *order, struct dsp_stamp stamp);

/* From now on every shard owes this notice, and none owes an earlier one. */
void dsp_crew_await(struct dsp_crew *c, Dsp__Notice__WhatCase notice, struct dsp_stamp stamp);

/* admission.c */

/* After a failure of either, dismiss the member. */
enum dsp_status dsp_admission_enquire(struct dsp_member *m, const Dsp__JobRequest *enquiry,
                                      struct dsp_error *err);
enum dsp_status dsp_admission_join(struct dsp_member *m, const Dsp__Join *join, struct dsp_error *err);
void dsp_admission_on_admitted(struct dsp_member *m, size_t shard, const Dsp__Admitted *answer);

/* How many shards reach its vectors there. */
size_t dsp_admission_routes(const struct dsp_member *m, Dsp__DataPath place);

void dsp_admission_put_to_work(struct dsp_member *m);

/* Admits those that wait, if they can be now. */
void dsp_admission_go_on(struct dsp_head *h);

/* founding.c */

/* Lays the foundation from a founder's Join, or from a checkpoint's. */
enum dsp_status dsp_founding_lay(struct dsp_head *h, const Dsp__Join *join, struct dsp_error *err);

/* Gives the shards a new incarnation, and has them filled. */
enum dsp_status dsp_founding_begin(struct dsp_member *founder, const Dsp__Join *join, struct dsp_error *err);
enum dsp_status dsp_founding_lengths(struct dsp_head *h, const Dsp__Lengths *lengths, struct dsp_error *err);
void dsp_founding_finish_if_whole(struct dsp_head *h);
void dsp_founding_on_founder_lost(struct dsp_head *h);

/* steps.c */

/* Timestamps the event, applies it, and carries out what follows. */
void dsp_head_tell(struct dsp_head *h, struct dsp_event event);

/* Whether the stamp is that of the push, or the supply, that is being gathered. */
bool dsp_steps_is_gathering(const struct dsp_head *h, struct dsp_stamp stamp);
void dsp_steps_on_part(struct dsp_member *m, struct dsp_stamp stamp);
void dsp_steps_on_measured(struct dsp_head *h);
void dsp_steps_on_updated(struct dsp_head *h);

/* update.c */

/* Keeps the rates of a worker's own schedule, if the report has any. */
enum dsp_status dsp_update_take_rates(struct dsp_head *h, const Dsp__Report *report, struct dsp_error *err);

/* Has the shards carry out the ledger's last commit. Returns the learning rate to record. */
double dsp_update_begin(struct dsp_head *h);
size_t dsp_update_span_count(const struct dsp_head *h, size_t shard);
void dsp_update_on_weighed(struct dsp_head *h);

/* watch.c */

void dsp_watch_elect(struct dsp_head *h); /* Unless there is a main worker. */
void dsp_watch_show(struct dsp_head *h, const json_t *record);

/* A checkpoint cannot wait for the main worker when a signal has asked for it. So it keeps the step as it was
 * before that worker's reaction, and a job that resumes shows the step again. */
void dsp_watch_save(const struct dsp_head *h, struct dsp_checkpoint *c);
void dsp_watch_resume(struct dsp_head *h, const struct dsp_checkpoint *c);

void dsp_watch_take_pace(struct dsp_member *m, const Dsp__FlowControl *pace);
struct dsp_pace dsp_watch_pace(const struct dsp_member *m);
void dsp_watch_set_epoch(struct dsp_head *h, uint64_t epoch);
void dsp_watch_send_epoch(struct dsp_member *m);

/* haul.c */

struct dsp_stretch {
    enum dsp_vector vector;
    struct dsp_extent extent;
};

struct dsp_haul_request {
    const struct dsp_stretch *stretches; /* Copied, as is `from`. */
    size_t stretch_count;
    const char *from;                  /* A checkpoint's vectors, or NULL for the shards'. */
    struct dsp_safetensors_writer *to; /* Appended to on the journal's lane; or NULL for the shards. */
    void (*done)(void *owner, const struct dsp_error *failure); /* NULL on success. May come at once. */
    void *owner;
};

/* One at a time. */
void dsp_haul_start(struct dsp_head *h, const struct dsp_haul_request *request);

/* Fails the haul with DSP_ERR_LOST, if there is one and it needs the shards. */
void dsp_haul_abort(struct dsp_head *h, const char *why);
enum dsp_status dsp_haul_on_piece(struct dsp_head *h, size_t shard, const Dsp__Chunk *piece,
                                  struct dsp_error *err);
bool dsp_haul_awaits(const struct dsp_head *h, size_t shard);

/* Fills `out` with each vector that the job has, whole, and returns their number. */
size_t dsp_haul_list_vectors(const struct dsp_head *h, struct dsp_stretch out[DSP_VECTOR_COUNT]);
extern const char *const dsp_vector_names[DSP_VECTOR_COUNT];

/* saving.c */

/* Has the last committed step saved, unless it is already. */
void dsp_saving_request(struct dsp_head *h);
void dsp_saving_after_step(struct dsp_head *h);
void dsp_saving_start_if_wanted(struct dsp_head *h);

/* Tells the ledger of a measurement, as soon as its commit would spoil no checkpoint. */
void dsp_saving_gate_commit(struct dsp_head *h, struct dsp_event measured);

/* rollback.c */

/* Takes up the job where `setup.resume` left it, but for the journal. */
enum dsp_status dsp_head_resume(struct dsp_head *h, struct dsp_error *err);
void dsp_rollback_begin(struct dsp_head *h);
void dsp_rollback_on_last_save(struct dsp_head *h);

/* ending.c */

/* Ends the job at its last committed step; as a failure if `failure` is not NULL. */
void dsp_head_stop(struct dsp_head *h, const struct dsp_error *failure);
void dsp_head_conclude(struct dsp_head *h, const struct dsp_error *outcome);
void dsp_head_on_last_save(struct dsp_head *h);
void dsp_head_on_exported(struct dsp_head *h, const struct dsp_error *failure);

/* What a member is told once the job has ended, unless it is getting the final parameters. */
struct dsp_error dsp_head_farewell(const struct dsp_member *m);
void dsp_head_see_off(struct dsp_head *h, enum dsp_stage at_least);
void dsp_head_exit_if_alone(struct dsp_head *h);

/* export.c */

/* From the last checkpoint if that is of the last step, and else from the shards. */
void dsp_export_begin(struct dsp_head *h);

/* records.c */

/* For TensorBoard, if it is enabled: once the job is founded, and again after each rollback. */
void dsp_record_open_charts(struct dsp_head *h);

/* A step's record is begun at its commit, since the workers that it names may be gone once it is applied. */
void dsp_record_begin(struct dsp_head *h, double lr);
void dsp_record_finish(struct dsp_head *h);
void dsp_record_score(struct dsp_head *h, const struct dsp_score *score);

/* status.c */

json_t *dsp_head_status(const struct dsp_head *h, bool ended);

/* headline.c */

dsp_headline_fn dsp_head_headline;

/* changes.c */

/* Takes up those of earlier runs. A resumed job's foundation must have been laid. */
enum dsp_status dsp_changes_recall(struct dsp_head *h, struct dsp_error *err);
void dsp_changes_free(struct dsp_changes *c);

/* A rate that is set `by_worker` is a result of the training, and is rolled back with it. */
enum dsp_status dsp_changes_set(struct dsp_head *h, const char *key, json_t *value, bool by_worker,
                                struct dsp_error *err);
void dsp_changes_pause(struct dsp_head *h, bool paused);

/* These put them into effect: in a foundation that has just been laid, at a commit, and for a newcomer. */
void dsp_changes_apply_quotas(struct dsp_head *h);
void dsp_changes_apply_rate(struct dsp_head *h, uint64_t step);
struct dsp_limit dsp_changes_limit(const struct dsp_head *h, const char *worker);

/* requests.c */

dsp_request_fn dsp_head_answer;
dsp_request_fn dsp_head_answer_worker;

/* Answers the clients that are held until `reached` or less, with the status or the failure. One that asked
 * for a checkpoint of step N is held until N + 1, and one that waits for the job's end until DSP_THE_END. */
void dsp_head_release_clients(struct dsp_head *h, uint64_t reached, const struct dsp_error *failure);
#define DSP_THE_END UINT64_MAX

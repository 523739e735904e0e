/* libdsparam: makes a program a worker of a dsparam job.
 *
 *     dsp_worker_connect(&options, &w, &err);     find the head; the job's config can now be read
 *     dsp_worker_declare(w, &model, &err);        get a parameter and a gradient buffer for each tensor
 *     ... write the initial parameters ...
 *     dsp_worker_join(w, &data, &err);
 *     while (dsp_worker_next(w, &batch, &err) == DSP_OK) {
 *         ... add the gradient of the batch's summed loss to the gradient buffers ...
 *         dsp_worker_report(w, &result, &err);
 *     }
 *     dsp_worker_close(w);
 *
 * By default the daemons make the update. A model can ask for `update_on_workers` instead: the daemons then
 * return each step's mean gradient, and every worker applies it to parameters of its own.
 *
 * In a job with `local_steps`, the same loop works. The library then updates the buffers itself after each of
 * this worker's steps, and the daemons combine all workers' changes once in a *round* of so many steps.
 *
 * One thread at a time may use a worker. The library runs one thread of its own, which keeps the connection
 * alive however long the caller is busy. It installs no signal handler, and reports failures only through its
 * results. Two things can still reach stderr: UCX's own log, and a last line before abort() if the library
 * finds a bug in itself or cannot get a few bytes for its bookkeeping.
 *
 * Every struct that the caller provides starts with its own size, so that later versions can add fields:
 * write `struct dsp_data data = {.size = sizeof data, ...}`. A zero or NULL field asks for the default.
 * Arguments are borrowed only until the call returns.
 *
 * DSP_ERR_INPUT from a bad argument or a call out of turn changes nothing. Nor do DSP_RESTORED and
 * DSP_UNANSWERED end the worker. After DSP_DONE, DSP_RELEASED or any other failure, later calls give the same
 * answer, and the buffers stay readable until dsp_worker_close(). */
#ifndef DSPARAM_H
#define DSPARAM_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "dsparam_error.h"

#ifdef __cplusplus
extern "C" {
#endif
#pragma GCC visibility push(default)

struct dsp_worker;

/* "major.minor.patch". */
const char *dsp_version(void);

/* Loads UCX, as dsp_worker_connect() would, and says for people which copy that is: its version, whether it
 * is the wheel's or the system's, and its directory. The text lasts as long as the process. */
enum dsp_status dsp_ucx_version(const char **out, struct dsp_error *err);

struct dsp_worker_options {
    size_t size;
    /* The job: its directory, or the head's HOST:PORT and a copy of its job.key. With neither,
     * DSPARAM_JOB_DIR, DSPARAM_SERVER and DSPARAM_KEY_FILE stand for them. */
    const char *job_dir, *server, *key_file;
    const char *name; /* Default: DSPARAM_WORKER_NAME, or the head picks one. It adds a suffix if need be. */
    double connect_timeout_s; /* How long to wait for a head that is not there yet. Default: 300. */
    /* Told what an operator would want to know, such as whom the worker waits for. Called from any thread. */
    void (*log)(void *context, const char *line);
    void *log_context;
    bool watches; /* It can be the main worker: see DSP_BATCH_RECORD. */

    /* In place of the first three: the line that `dsctl invite` prints. Default: DSPARAM_INVITATION. The
     * worker is then a *guest*, which needs only that one connection, and no UCX. It may train and do nothing
     * else: it is never the main worker, and the job takes no state, hold, rates or options from it. */
    const char *invitation;
    const char *data_root; /* Where this machine has the job's data. Default: DSPARAM_DATA_ROOT. */
};

/* Waits for the head and authenticates. Returns DSP_DONE if the job has already ended. `*out` is set only on
 * DSP_OK. The first call that is not a guest's loads UCX, and changes the environment while it does. */
enum dsp_status dsp_worker_connect(const struct dsp_worker_options *options, struct dsp_worker **out,
                                   struct dsp_error *err);

/* What the head said about the job. It lives as long as the worker. */
struct dsp_job {
    const char *config;    /* The config as strict JSON, with --set applied and "auto" still in it. */
    const char *places;    /* A JSON object: dotted key -> "file:line:column", for error messages. */
    const char *directory; /* What paths in the config are relative to. */
    uint64_t seed;
    uint32_t max_tokens, micro_batch; /* The config's caps; 0 where it has none. */
    bool reproducible; /* A batch's gradient must then depend on nothing but its samples, its seed and the
                          parameters. */
    bool is_guest;
    const char *data_root; /* As in the options, or NULL. If there is one, it is also the `directory`. */
    uint32_t local_steps;  /* The config's; 0 if the job is exact. */
};
const struct dsp_job *dsp_worker_job(const struct dsp_worker *w);

struct dsp_tensor {
    const char *name;      /* Unique; its key in the exported model. Declare tied tensors once. */
    const uint64_t *shape; /* `rank` sizes, outermost first. */
    uint32_t rank;
    uint32_t group; /* An index into the model's `groups`. */
};

/* The first worker's model becomes the job's. Later workers must declare the same tensors. */
struct dsp_model {
    size_t size;
    const struct dsp_tensor *tensors;
    size_t tensor_count;
    size_t tensor_size; /* sizeof(struct dsp_tensor). */
    /* For each parameter group, a JSON object that overrides "optimizer.params": {"weight_decay": 0}.
     * Default: one group, with no overrides. */
    const char *const *groups;
    size_t group_count;
    const char *config_offer;  /* JSON shaped like the config, to fill in its "auto" and absent keys. */
    const char *export_config; /* JSON to export beside the weights, as config.json. */
    /* Leave frozen tensors out of `tensors`, and they are never sent, changed or exported. This is any hash
     * of them; it must match across workers. */
    uint64_t frozen_fingerprint;
    /* Where the buffers are: 0 for host memory, or else 1 + the index of a CUDA device. The caller's GPU work
     * on them must have finished before dsp_worker_join(), dsp_worker_next(), dsp_worker_hold(), and
     * dsp_worker_report() or what stands in for it; the library's has when dsp_worker_next() or
     * dsp_worker_hold() returns. A call may make that device the thread's current one. */
    uint32_t gpu;
    /* JSON that renames, splits or joins tensors for the export, as docs/export.md describes. Workers may
     * differ in it. Default: every tensor and buffer is exported as it is. */
    const char *export_plan;

    /* The caller keeps the parameters and makes the update, and the library has only gradient buffers. It
     * must then join as a follower. `groups` mean nothing. */
    bool update_on_workers;
    /* With that, per tensor: it is not trained for now, so it needs no buffer and no bytes. Default: none. */
    const bool *frozen;
    /* With that, any text for what makes the update, such as the GPU's model. A reproducible job needs the
     * same on every worker. */
    const char *device;
    /* JSON shaped like the config, with any of train_batch_size and dsparam's train_batch_tokens, boundary,
     * epochs, max_steps and whole_micro_batches. The config's own values win, and a job that resumes takes
     * these afresh. */
    const char *config_defaults;

    /* With local steps, this takes the place of `update_on_workers`, and no tensor can be `frozen`. The
     * parameter buffers are then in host memory, and serve only to exchange the caller's own: write them
     * before joining and at a step's end that `ends_round`, and read them whenever the `generation` has
     * risen. */
    bool own_optimizer;
};

/* Makes the buffers, zeroed. The first worker to join gives the job its initial parameters, so write them
 * now. Fails with DSP_ERR_MEMORY if they do not fit, and DSP_ERR_DEVICE without that GPU. On a GPU it
 * also waits for the machine's shards to take their memory, so all that is then free is the caller's. */
enum dsp_status dsp_worker_declare(struct dsp_worker *w, const struct dsp_model *model,
                                   struct dsp_error *err);

/* A tensor's buffers, on the model's `gpu` if it has one: row-major, aligned to 64 bytes, and at the same
 * address for the worker's life; NULL if there is no such tensor. After joining, treat the parameters as
 * read-only, and touch the gradient only between next() and report(). */
float *dsp_worker_parameters(const struct dsp_worker *w, size_t tensor);
float *dsp_worker_gradient(const struct dsp_worker *w, size_t tensor);

/* With the update on the workers, a tensor has no parameter buffer, and a frozen one has no gradient buffer
 * either. This gives it one, for good, by the next micro-batch. All the buffers then move, as they may
 * whenever a batch has a new `layout`. */
enum dsp_status dsp_worker_unfreeze(struct dsp_worker *w, size_t tensor, struct dsp_error *err);

/* Something besides the parameters that must survive a fault. It is committed with a step, and saved with it.
 *
 * - A *buffer* is part of the model, such as BatchNorm's running mean, and is exported. Each worker goes on
 * with its own, and the job's are those of the lowest-numbered worker that had a share in the last step.
 * - A *blob* is any bytes. The job's is that of the worker who last changed it. One that is named
 * "dsparam.file.NAME" is exported as the file NAME, as a tokenizer's files are.
 * - A worker's *own* blob, such as its stream's position, is kept under the worker's name, so give it one. A
 * stream that sets one before joining is taken to rewind with it, so its samples are never counted as lost.
 */
struct dsp_state {
    size_t size;
    const char *name; /* Plain text, without an @. */
    const void *bytes;
    size_t byte_count; /* Up to 1 GiB. */
    bool own;
    const char *type; /* Makes it a buffer: "F32", "I64" and so on, as in safetensors. */
    const uint64_t *shape;
    uint32_t rank;
    bool at_once; /* For a blob that is about a committed step: it becomes the job's without waiting for
                     another. */
};

/* Between declaring and joining, this gives a value to start from; every buffer needs one. Later, it gives
 * the value after the batch that is next trained on. A value that has never changed costs no traffic. */
enum dsp_status dsp_worker_set_state(struct dsp_worker *w, const struct dsp_state *state,
                                     struct dsp_error *err);

/* The value to go on from, or NULL. Load it after joining, after DSP_RESTORED, on becoming the main worker
 * and after DSP_DONE. It is valid until the next call of another function. */
const void *dsp_worker_get_state(struct dsp_worker *w, const char *name, size_t *byte_count);

/* Samples that are scored but not trained on, every `dsparam.eval_every` steps. */
struct dsp_validation_set {
    const char *name;    /* In the job's eval.jsonl. */
    size_t sample_count; /* At least 1. */
};

/* The data, and how much of it this worker can run at once. A job's workers all lease samples from one data
 * set, which each can read by id, or else all have streams of their own. */
struct dsp_data {
    size_t size;
    const uint32_t *lengths; /* Of each sample, at least 1: tokens, patches or pixels. */
    size_t sample_count;
    uint64_t fingerprint; /* Any hash of the content. It must match across workers, as must the lengths. */
    uint32_t max_tokens;  /* The cap on a micro-batch's cost. Default: the config's. */
    uint32_t micro_batch; /* The cap on its samples. Default: the config's. */
    bool padded;          /* Its cost is count x longest length, rather than the sum of lengths. */
    bool stream;          /* It has a stream, and no `lengths`: see dsp_worker_claim(). */

    /* Leased in either kind of job. The sets' samples are numbered from 0, one set after another. */
    const struct dsp_validation_set *validation_sets;
    size_t validation_set_count;
    const uint32_t *validation_lengths;

    bool follows;           /* It runs code of its own for every step: see DSP_BATCH_STEP_BEGIN. */
    bool is_cut_into_steps; /* The caller counts on the size of a step, so nobody may set the quota. */
};

/* Returns once the head has admitted the worker and its data path has been tried, or the head has refused it
 * with what differs. A worker that has failed several times in a row is first kept waiting. */
enum dsp_status dsp_worker_join(struct dsp_worker *w, const struct dsp_data *data, struct dsp_error *err);

/* What the job calls this worker, once it has joined. */
const char *dsp_worker_name(const struct dsp_worker *w);

/* Where the job stands, as far as the worker has heard. It may be asked from connecting on. */
struct dsp_standing {
    size_t size;
    uint64_t step, updates; /* Steps committed, and those of them that were not skipped. */
    uint64_t epoch;         /* Of the next step, from 0. */
    uint32_t index; /* The lowest that was free, so a replacement gets that of the worker that it replaces. */
    bool main;      /* The first worker that `watches` is, unless it is lost or slow to join. */

    /* With local steps, `step` counts this worker's own, and this rises whenever the library has written the
     * parameter buffers. */
    uint64_t generation;
};
enum dsp_status dsp_worker_standing(struct dsp_worker *w, struct dsp_standing *standing,
                                    struct dsp_error *err);

/* For a stream: says that the caller has a micro-batch of this size in hand; `tokens` may be 0 for
 * one per sample. dsp_worker_next() then waits for
 * its turn, and may first return validation samples. Claim only after reading the batch: a worker that holds
 * no claim may block for as long as it likes. Does not wait. */
enum dsp_status dsp_worker_claim(struct dsp_worker *w, uint32_t samples, uint64_t tokens,
                                 struct dsp_error *err);

/* In place of a claim, for a caller that can read its batch only after dsp_worker_next(): claims one like the
 * last, whose true size goes in the result. Call dsp_worker_confirm() once it is read. A place that is not
 * confirmed within dsparam.stream_timeout_s is given back, so that others can go on. */
enum dsp_status dsp_worker_guess(struct dsp_worker *w, struct dsp_error *err);

/* Returns false if the place is gone: guess again. */
bool dsp_worker_confirm(struct dsp_worker *w);

/* For a stream, in place of a claim or of running a guess: there are no more. Go on calling
 * dsp_worker_next(), for validation samples and the final parameters. The job ends when every worker's stream
 * has; as a failure if any gave a `fault`, which says why it could not be read to its end. Does not wait. */
enum dsp_status dsp_worker_end_stream(struct dsp_worker *w, const char *fault, struct dsp_error *err);

/* For a stream to poll beside its input: when this descriptor is readable, call dsp_worker_attend(). It
 * belongs to the worker. */
int dsp_worker_wake_fd(const struct dsp_worker *w);

/* Joins the job again if the head was lost. Returns DSP_OK to go on reading, and DSP_DONE if the job is over
 * or wants this worker to leave: end the stream then. It may also return DSP_RESTORED. */
enum dsp_status dsp_worker_attend(struct dsp_worker *w, struct dsp_error *err);

enum dsp_batch_kind {
    DSP_BATCH_LEASED = 0,     /* Train on `samples`. */
    DSP_BATCH_CLAIMED = 1,    /* Train on the batch that was claimed. There are no `samples`. */
    DSP_BATCH_VALIDATION = 2, /* Score these validation `samples`, and leave the gradient alone. */

    /* These two are news, and take no report. */

    /* To the main worker: the `record` of `step`, whose parameters are in the buffers. None is skipped. The
     * next commit waits for the next call of dsp_worker_next(): up to lease_timeout_s, or in a job with
     * streams stream_timeout_s, after which records queue. For longer, take a hold. A follower that
     * becomes the main worker, or joins again, may get one inside the next step. */
    DSP_BATCH_RECORD = 3,
    DSP_BATCH_EPOCH_END =
        4, /* The last step of the epoch that it had entered is committed. It holds no lease. */

    /* A follower gets these two for every step, around its share of it, which may be empty. No step begins
     * until the main worker has reported the end of the last, for which it has lease_timeout_s. A stream
     * gets them, as it does every batch, only after its next claim or its end. */
    DSP_BATCH_STEP_BEGIN = 5, /* It takes no report. */
    /* `record` is the step's. The buffers have its new parameters or, with the update on the workers, its
     * mean gradient: apply that, and then report. There is no `record` if the job has ended or gone on
     * without this worker, which then has nothing to apply. */
    DSP_BATCH_STEP_END = 6,

    /* With the update on the workers, the *training state* is all that the update reads or writes: a
     * safetensors file, of which the tensors whose names do not start with @ are the model, and are exported.
     */
    DSP_BATCH_SAVE = 7, /* Give it to dsp_worker_save(), for a checkpoint or another worker, and report. */
    DSP_BATCH_LOAD = 8, /* Replace it by what dsp_worker_load() gives, which is as of `step`, and report. */

    /* News for a caller with its `own_optimizer`, which takes no report. The buffers have the job's
     * parameters after `step`. If another worker's samples must be redone, the round's last step comes again
     * first. */
    DSP_BATCH_ROUND_END = 9,
};

struct dsp_batch {
    size_t size;
    uint64_t step; /* The global step that it belongs to, from 1; for validation, the one just done. */
    const uint32_t *samples; /* Ids; valid until dsp_worker_report(). */
    size_t sample_count;
    enum dsp_batch_kind kind;
    uint32_t max_length; /* A curriculum's: cut every sample to this length. UINT32_MAX without one. */
    double loss_scale;   /* Multiply the gradient by this, but not the reported loss. 1 without fp16. */
    uint64_t update; /* The number of the step's update, from 1, for a schedule. Skipped steps take none. */
    const char *record; /* A line of steps.jsonl, without `sample_ids`; valid until the next batch. */
    uint64_t seed;      /* For leased samples' dropout: from the job's seed, the step and the first sample. */

    /* With the update on the workers. */
    uint64_t layout; /* It changes when the gradient buffers have moved. */
    const bool
        *used; /* At a step's end, per tensor: whether it has a gradient. None has in a skipped step. */
    bool wants_digest; /* At a step's end: the report is to have a `digest`. */

    bool ends_round; /* With local steps, at a step's end: it is a round's last. */
};

/* Waits for the next micro-batch. Only inside this call and dsp_worker_hold() do the parameters change and
 * the gradients get cleared. Returns DSP_DONE when the job has ended; the buffers then hold its final
 * parameters.
 *
 * If the head was lost, or has evicted this worker, this joins the job again, for up to
 * dsparam.reconnect_timeout_s. What the worker had not committed is dropped, and after a restart of the head
 * `step` may go back. If the worker has ever set a state, this then returns DSP_RESTORED in place of a batch:
 * load the state, and go on. A stream with a blob of its own also drops the batch that it had claimed. The
 * same status comes if the head doubts the worker's sum, as when that is not finite, and has others redo it.
 */
enum dsp_status dsp_worker_next(struct dsp_worker *w, struct dsp_batch *batch, struct dsp_error *err);

/* With local steps, a follower gets every step from its joining on, even those that the job takes without it.
 * Between two steps, this makes it go on after another one: that of a state which it has loaded. */
enum dsp_status dsp_worker_set_step(struct dsp_worker *w, uint64_t step, struct dsp_error *err);

/* Whether dsp_worker_next() has another micro-batch of the same step to give at once. */
bool dsp_worker_is_ready(struct dsp_worker *w);

/* Shows the `nth` lease that the worker holds and has not begun, so that its samples can be loaded ahead.
 * They are valid until dsp_worker_next(), and may never be run. Returns false if there is no such lease. Does
 * not wait. */
bool dsp_worker_peek(struct dsp_worker *w, size_t nth, struct dsp_batch *batch);

struct dsp_metric {
    const char *name; /* Plain text, of up to 100 bytes. */
    double sum;
};

struct dsp_result {
    size_t size;
    double weight;   /* How many terms the loss has, such as target tokens. May be 0. */
    double loss_sum; /* Their sum, not their mean; ignored if there are none. */
    const bool
        *used; /* Per tensor: did it get a gradient? One that nobody used is not updated. Default: all. */
    double correct; /* For validation: how many of the terms were predicted right. */
    uint64_t
        tokens; /* For a claimed batch that was guessed, or that `max_length` has cut. Default: as claimed. */
    uint32_t samples; /* Likewise. */
    /* For a schedule of the caller's own: each group's learning rate at the batch's `update`, and perhaps its
     * momentum or first beta. Every worker must give the same. */
    const double *rates, *momenta;
    /* Options that hold from this batch's step on: a JSON list with an object for each group, such as
     * [{"lr": 0.1}, {}]. There are lr, weight_decay, momentum, dampening, nesterov, beta1, beta2, eps and
     * lr_decay. The head refuses a worker that contradicts another report of the step. */
    const char *group_options;

    /* They are added up by name over a step, and go into its record. A step has up to 256. */
    const struct dsp_metric *metrics;
    size_t metric_count;

    /* Any hash of the updated parameters, and the time that it took. A worker whose digest is not the main
     * worker's is made to load that one's training state. */
    uint64_t digest;
    double digest_s;
    /* After such a load: the largest difference between a tensor's old and new values, as a part of its
     * largest value, and that tensor's name. The head warns if it is more than rounding. */
    double drift;
    const char *drifted_tensor;
};

/* Says that the gradient of `loss_sum` has been added to the buffers. Does not wait. */
enum dsp_status dsp_worker_report(struct dsp_worker *w, const struct dsp_result *result,
                                  struct dsp_error *err);

/* Lets the network work during a step's last backward pass. Call it from inside any micro-batch, of about
 * that `weight`, once the pass has finished with the gradients of `tensor` and of all later tensors; on a
 * GPU, that work must be done too. If the step has no more for this worker, that part of its sum starts to
 * travel, and the report releases the rest. A `tensor` past the last releases nothing. Returns false if more
 * calls for this micro-batch would be of no use. Any thread may call it, and it does not wait for the
 * network. */
bool dsp_worker_push_early(struct dsp_worker *w, size_t tensor, double weight);

/* Call it before the report if a gradient that was released has been written again, or will be. The step's
 * pushes are then made again, and nothing is computed again. */
void dsp_worker_retract_push(struct dsp_worker *w);

/* These move the training state, in parts of any size, and wait as need be. After DSP_UNANSWERED, report and
 * go on: the worker will be asked to load again, if that was what it was doing. */
enum dsp_status dsp_worker_save(struct dsp_worker *w, const void *bytes, size_t size, struct dsp_error *err);
enum dsp_status dsp_worker_load(struct dsp_worker *w, void *bytes, size_t size, struct dsp_error *err);

/* In place of a report, for a batch that did not fit in memory: drops the worker's uncommitted sum, which may
 * hold part of that batch's gradient, and halves its caps. Go on with dsp_worker_next(). A stream must make
 * its own batches smaller, and loses what it had not committed. A lone sample that keeps failing ends the
 * job, with its id. */
enum dsp_status dsp_worker_out_of_memory(struct dsp_worker *w, struct dsp_error *err);

/* Likewise for a batch that has failed in any other way, and has left part of its gradient in the buffers.
 * The caps stay as they are, and no sample is blamed. */
enum dsp_status dsp_worker_drop_sum(struct dsp_worker *w, struct dsp_error *err);

/* From now on, takes no lease past this epoch, and gives DSP_BATCH_EPOCH_END after it. While the main worker
 * has not entered the job's epoch, nothing is committed. UINT64_MAX lifts the limit. */
void dsp_worker_enter_epoch(struct dsp_worker *w, uint64_t epoch);

/* While any worker holds the job, nothing is committed and that worker is never late. Between batches, taking
 * a hold also brings the parameters up to the last commit. It may return DSP_UNANSWERED, and holds all the
 * same; the parameters may then be a mix of two steps', until the next dsp_worker_next(). */
enum dsp_status dsp_worker_hold(struct dsp_worker *w, bool hold, struct dsp_error *err);

/* Sends a request of the control socket's, such as {"cmd":"checkpoint"}, and waits for the reply, which is
 * valid until the next call. It may return DSP_UNANSWERED. With the update on the workers, a checkpoint or a
 * stop needs the caller to go on, so it is not waited for. */
enum dsp_status dsp_worker_request(struct dsp_worker *w, const char *request, const char **reply,
                                   struct dsp_error *err);

/* Asks to leave at no cost to the job: dsp_worker_next() returns DSP_RELEASED once this worker's work is
 * committed. It does so too after `dsctl drain`. Any thread may call this, and so may a signal handler. */
void dsp_worker_drain(struct dsp_worker *w);

/* Leaves at once: a call that is waiting returns DSP_RELEASED. Any thread may call this, or a signal handler.
 */
void dsp_worker_cancel(struct dsp_worker *w);

/* In a child that was forked and will not exec: lets go of the connection, so that the head notices the
 * parent's death at once, and of the GPU's memory. The child must make no other call. */
void dsp_worker_disown(const struct dsp_worker *w);

/* For a worker that cannot go on: leaves the job, and puts `why` in the head's log. Close it afterwards.
 * Takes NULL. */
void dsp_worker_abandon(struct dsp_worker *w, const char *why);

/* Leaves the job, which hands any uncommitted work to others, and frees everything. Takes NULL. */
void dsp_worker_close(struct dsp_worker *w);

/* fairseq's token budgets; this needs no job. A limit of 0 is none. */
struct dsp_budget {
    size_t size;
    uint64_t max_tokens; /* On count x longest length. A longer sample is an error. */
    uint64_t max_sentences;
    uint64_t required_batch_size_multiple; /* Batches are cut back to a multiple of this, unless smaller. */
};

/* Cuts samples into batches without changing their order, as fairseq's batch_by_size does, except that the
 * last batch is never dropped. Batch i is the samples from ends[i - 1] (or 0) up to ends[i]; `ends` has room
 * for `count`. */
enum dsp_status dsp_batch_by_size(const uint32_t *lengths, size_t count, const struct dsp_budget *budget,
                                  size_t *ends, size_t *batch_count, struct dsp_error *err);

#pragma GCC visibility pop
#ifdef __cplusplus
}
#endif
#endif

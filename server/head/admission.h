/* How a worker or a shard server gets into the job.
 *
 * A worker gets a number and the config when it asks for the job. Its Join is queued until the job can take
 * it. It then gets a name and a credential, every shard is told to admit that credential, and only then does
 * the worker get its routes. So a shard never has to keep a packet from a worker that it does not know yet.
 * The ledger hears of the worker once it has proved those routes, so one that cannot delays nobody.
 *
 * After a failure of any of these functions, close the connection. */
#pragma once

#include "server/head/lifecycle.h"
#include "server/head/steps.h"

/* These two take a connection's first frame. If the same peer is still here on an older connection, they
 * close that one, and post the frame again to be handled after that. */
enum dsp_status dsp_admission_on_job_request(struct dsp_steps *s, const struct dsp_lifecycle *life,
                                             const struct dsp_head_event *frame, struct dsp_error *err);
enum dsp_status dsp_admission_on_shard_join(struct dsp_steps *s, const struct dsp_lifecycle *life,
                                            const struct dsp_head_event *frame, struct dsp_error *err);

/* Queues the worker. */
enum dsp_status dsp_admission_on_join(struct dsp_steps *s, struct dsp_worker_entry *w, const Dsp__Join *join,
                                      struct dsp_error *err);

/* The oldest queued worker that need not wait, for its name or after its failures; or NULL. A guest that
 * would be the job's first worker may also have to wait for another, and is told so. */
struct dsp_worker_entry *dsp_admission_next(struct dsp_steps *s, bool is_first);

/* Returns false if a worker that matches the spec has another layout. It is then sent the job's, and joins
 * anew. */
bool dsp_admission_check_layout(struct dsp_steps *s, struct dsp_worker_entry *w);

/* Names a queued worker that matches the spec, and has the shards admit it. */
void dsp_admission_begin(struct dsp_steps *s, struct dsp_worker_entry *w);

/* Takes one shard's answer. After the last, the worker gets its routes. */
void dsp_admission_on_admitted(struct dsp_steps *s, struct dsp_worker_entry *w, size_t shard,
                               const Dsp__Admitted *answer);

/* Gives a worker that has proved its routes its reply, and adds it to the ledger unless it is a newcomer. */
void dsp_admission_on_ready(struct dsp_steps *s, struct dsp_worker_entry *w, const Dsp__TransferTimes *times);

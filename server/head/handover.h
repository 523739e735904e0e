/* Moves the training state of a job whose update is on the workers: from the leader to a checkpoint, from the
 * leader to workers that lack it, or from a checkpoint to them if no worker has it.
 *
 * Shard 0 passes the pieces on, so those between two workers never reach the head. One handover runs at a
 * time, between two steps. */
#pragma once

#include "common/file.h"
#include "server/head/steps.h"

typedef void dsp_handover_done_fn(void *owner, const struct dsp_error *error);

struct dsp_handover {
    struct dsp_steps *steps;
    struct dsp_work_queue *disk;
    uint32_t serial; /* Of the last. */

    enum { DSP_HANDOVER_IDLE, DSP_HANDOVER_TO_FILE, DSP_HANDOVER_TO_WORKERS } state;
    struct dsp_worker_entry *source; /* NULL if that is a file, or once it has put the last piece. */
    struct dsp_handover_file *file;  /* NULL if there is none, or the checkpoint has been given up. */
    uint32_t pieces;                 /* How many the source has put, */
    bool is_complete;                /* and whether that is all. */
    bool head_has_asked;             /* For the next piece. */
    double started_s, moved_s;
};

/* The worker that could give the training state now, or NULL. */
struct dsp_worker_entry *dsp_handover_source(const struct dsp_handover *h);

/* Writes the training state to a draft, on the disk queue. None may be under way. `done` comes from the loop.
 */
void dsp_handover_save(struct dsp_handover *h, struct dsp_draft *to, dsp_handover_done_fn *done, void *owner);

/* Fails such a save. The source is left to finish. */
void dsp_handover_give_up_save(struct dsp_handover *h, const char *why);

/* Whether some worker is to load the training state before the next step. */
bool dsp_handover_is_due(const struct dsp_handover *h);

/* Whether a newcomer is kept waiting because its link could not keep up with the steps. */
bool dsp_handover_is_too_slow(const struct dsp_steps *s, const struct dsp_worker_entry *w);

/* Begins such loads if it can, and returns whether it did. `checkpoint` is the step of the newest one. */
bool dsp_handover_begin_loads(struct dsp_handover *h, uint64_t checkpoint);

/* Moves the next piece of a file, and ends a handover that is over. */
void dsp_handover_advance(struct dsp_handover *h);

/* `w` is NULL if the piece is for the head. */
void dsp_handover_on_piece(struct dsp_handover *h, struct dsp_worker_entry *w, const Dsp__Piece *piece,
                           struct dsp_stamp stamp);
enum dsp_status dsp_handover_on_loaded(struct dsp_handover *h, struct dsp_worker_entry *w,
                                       const Dsp__Loaded *loaded, struct dsp_error *err);
void dsp_handover_on_closed(struct dsp_handover *h, const struct dsp_worker_entry *w);

/* Fails any save, and sends away the workers that were loading. */
void dsp_handover_abort(struct dsp_handover *h, const char *why);

/* Whether the next move of the handover is that worker's. */
bool dsp_handover_awaits(const struct dsp_handover *h, const struct dsp_worker_entry *w);

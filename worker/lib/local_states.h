/* The worker's copy of the user state: the caller's buffers and blobs.
 *
 * A value that the caller sets describes a batch that has not been reported yet, so it is staged until that
 * report. It then travels with the push, and becomes the job's with the commit. The caller may have pointers
 * into `initial` and `committed`, so those change only inside its calls. */
#pragma once

#include "proto/user_state.h"
#include "worker/lib/session.h"

struct dsp_local_states {
    struct dsp_session *session;
    bool used, has_own; /* The caller has set some item; some item of its own. */
    bool is_withheld;   /* The worker is a guest, and has changed an item, which it does not send. */
    bool dropped;       /* The head has dropped the sum, so `after_drop` is to be taken. */
    struct dsp_user_states initial;    /* As set before joining. */
    struct dsp_user_states committed;  /* The job's, in place of `initial`. */
    struct dsp_user_states staged;     /* Set since the last report. */
    struct dsp_user_states changed;    /* To go with the next push. */
    struct dsp_user_states after_drop; /* What came with the drop. */
    struct dsp_user_states arriving;   /* From the head, ahead of the frame that it comes with. */
    struct dsp_user_states handover;   /* The shared blobs that came with the main role. */
};

/* An item is declared before joining, and set afterwards. */
enum dsp_status dsp_local_states_declare(struct dsp_local_states *s, const Dsp__UserState *item,
                                         const Dsp__Manifest *manifest, struct dsp_error *err);
enum dsp_status dsp_local_states_set(struct dsp_local_states *s, const Dsp__UserState *item,
                                     bool reproducible, struct dsp_error *err);

/* The job's value as far as this worker knows, or NULL. */
const Dsp__UserState *dsp_local_states_get(const struct dsp_local_states *s, const char *name);

/* These send the first worker's shared items, and the items that go with a push. */
void dsp_local_states_send_initial(const struct dsp_local_states *s);
void dsp_local_states_send_changed(const struct dsp_local_states *s, struct dsp_stamp stamp,
                                   bool with_buffers);

void dsp_local_states_on_report(struct dsp_local_states *s);
void dsp_local_states_on_commit(struct dsp_local_states *s);

/* Fails unless the buffers that have arrived are of the same model as the worker's. */
enum dsp_status dsp_local_states_match(const struct dsp_local_states *s, struct dsp_error *err);

/* Puts what has arrived in place of all that was set since joining. */
void dsp_local_states_take_arrived(struct dsp_local_states *s);

/* Sets aside what has arrived with a drop of the sum, since more may arrive before the caller is told. */
void dsp_local_states_on_drop(struct dsp_local_states *s);
/* Puts that in place of all that has not been committed. Returns whether the caller has any state to load. */
bool dsp_local_states_take_after_drop(struct dsp_local_states *s);

/* Sets aside what has arrived with the main role, as the handover. */
void dsp_local_states_on_main(struct dsp_local_states *s);

/* Call it before the caller can learn that it has the main role. */
void dsp_local_states_take_handover(struct dsp_local_states *s);

void dsp_local_states_free(struct dsp_local_states *s);

/* Lists of samples, and how a micro-batch is cut from those of a step that no worker has: its pending
 * samples. */
#pragma once

#include "common/base.h"

struct dsp_sample {
    uint32_t id, length;
    uint32_t batch; /* In a reproducible job: the number of its micro-batch in the step. */
};

/* A growing list. Start it zeroed. */
struct dsp_samples {
    struct dsp_sample *items;
    size_t count, capacity;
    uint64_t tokens;
    uint32_t longest;
};

void dsp_samples_append(struct dsp_samples *s, const struct dsp_sample *items, size_t count);
void dsp_samples_prepend(struct dsp_samples *s, const struct dsp_sample *items, size_t count);
void dsp_samples_free(struct dsp_samples *s); /* Leaves it empty, and fit for use. */

/* What one worker can run at once. Both caps are at least 1. */
struct dsp_caps {
    uint32_t tokens, samples;
    bool padded; /* The cost is count x longest length, rather than the sum of lengths. */
};

/* Whether `batch` would stay within the caps with one more sample. */
bool dsp_caps_admit(const struct dsp_caps *caps, const struct dsp_samples *batch, uint32_t length);

/* Pending samples are a list that these functions keep sorted, shortest first. */
void dsp_pending_add(struct dsp_samples *pending, const struct dsp_sample *items, size_t count);
void dsp_pending_pop(struct dsp_samples *pending); /* Removes the longest. */
void dsp_pending_remove(struct dsp_samples *pending, size_t index);

/* Moves about `budget` tokens from the list into a new batch, or as many as the caps allow; perhaps none.
 * The longest go first: that groups like lengths for padded workers, and leaves the short ones for the step's
 * end. */
struct dsp_samples dsp_pending_cut(struct dsp_samples *pending, const struct dsp_caps *caps, double budget);

/* A round's are a stack instead, and leave in the order in which they were given. If they were sorted, a
 * round would begin with its long samples and end with its short ones. */
void dsp_stack_add(struct dsp_samples *stack, const struct dsp_sample *items, size_t count);
struct dsp_samples dsp_stack_cut(struct dsp_samples *stack, const struct dsp_caps *caps, double budget);

/* A model's last layer and its loss: from a row to a logit for each class, then softmax cross-entropy. */
#pragma once

#include "common/layers.h"
#include "worker/models/arena.h"

/* What a pass over a micro-batch is for. */
struct dsp_pass {
    bool learn;       /* Add the gradient of the summed loss to the weights' gradients, */
    float loss_scale; /* times this. */
};

struct dsp_marks {
    double loss_sum;
    double correct; /* Targets that were the likeliest class. */
};

struct dsp_classifier {
    struct dsp_linear layer; /* The model sets all of it but `rows` and `workspace`. */
    float *d_in;             /* Likewise. */

    size_t slice_rows;
    int32_t *targets;
    float *logits, *losses, *hits;
};

void dsp_classifier_place(struct dsp_classifier *c, const struct dsp_device *d, struct dsp_arena *arena,
                          size_t max_rows);

/* Uploads the next run's targets; a negative one leaves its row out. An upload may have to wait for the
 * device, so this comes before the model's first layer. */
void dsp_classifier_aim(struct dsp_classifier *c, struct dsp_device *d, size_t rows, const int32_t *targets);

/* Runs the forward pass and, if the pass learns, the backward pass. */
void dsp_classifier_run(const struct dsp_classifier *c, struct dsp_device *d, struct dsp_pass pass);

/* Syncs the device, and sums up the last run. */
enum dsp_status dsp_classifier_score(const struct dsp_classifier *c, struct dsp_device *d,
                                     struct dsp_marks *score, struct dsp_error *err);

/* Syncs the device, and writes one row's logits to host memory. */
enum dsp_status dsp_classifier_predict(const struct dsp_classifier *c, struct dsp_device *d, size_t row,
                                       float *logits, struct dsp_error *err);

/* A model's trainable tensors, as a list that the rest of the program can walk without knowing the model.
 * The model adds them; its owner then finds them memory, and fills it. */
#pragma once

#include "common/layers.h"

/* Seeded values are normal with this mean and deviation, which may be 0. */
struct dsp_spread {
    float mean, deviation;
};

struct dsp_named_weight {
    char *name;
    uint64_t shape[2];
    uint32_t rank;
    size_t count;
    struct dsp_spread spread;
    struct dsp_weight *slot; /* Where the model looks for the tensor's memory. */
};

struct dsp_weights {
    struct dsp_named_weight *items;
    size_t count, capacity;
    uint64_t parameters; /* In all of them. */

    /* The model sets these if other programs' files differ from the list. */
    size_t optional_prefix; /* How many characters a file may leave off the front of every name. */
    const char *ignored;    /* An extended glob for the other tensors that a file may have, or NULL. */
};

/* Adds a matrix called `prefix` + `name`, or with `rows` of 0 a vector. `slot` must outlive the list. */
void dsp_weights_add(struct dsp_weights *w, const char *prefix, const char *name, size_t rows, size_t columns,
                     struct dsp_spread spread, struct dsp_weight *slot);

/* Sets up a layer, and adds its `name`.weight, spread by `deviation`, and its `name`.bias. */
void dsp_weights_add_linear(struct dsp_weights *w, const char *prefix, const char *name, size_t inputs,
                            size_t outputs, float deviation, struct dsp_linear *l);

/* Gives every tensor its values, and perhaps a gradient, in one new allocation, which the caller releases. */
enum dsp_status dsp_weights_allocate(const struct dsp_weights *w, struct dsp_device *d, bool with_gradients,
                                     void **memory, struct dsp_error *err);

void dsp_weights_free(struct dsp_weights *w);

/* The values depend on the seed and on each tensor's place in the list. */
enum dsp_status dsp_weights_randomize(const struct dsp_weights *w, struct dsp_device *d, uint64_t seed,
                                      struct dsp_error *err);

/* Reads `folder`/model.safetensors. A missing tensor or a wrong shape is an error; an unknown tensor gets a
 * warning. */
enum dsp_status dsp_weights_load(const struct dsp_weights *w, struct dsp_device *d, const char *folder,
                                 struct dsp_error *err);

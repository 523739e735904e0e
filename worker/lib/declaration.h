/* What the caller has declared: its model, its data and its caps. It is kept in the form that a head needs,
 * since the worker may have to join more than once. */
#pragma once

#include "dsparam.h"
#include "proto/layout.h"

struct dsp_declaration {
    Dsp__Manifest *manifest;
    struct dsp_layout layout;
    char *config_offer, *config_defaults;
    bool *unfrozen; /* Per tensor: the caller has asked to train it. */

    Dsp__Join *join;   /* All of a Join that does not depend on the session, but for the manifest. */
    uint32_t *lengths; /* Of the training samples, then of the validation samples. */
    size_t length_count;
};

/* After a failure of either, the declaration is as it was. Declaring the data may take a while, and needs no
 * lock. */
enum dsp_status dsp_declare_model(struct dsp_declaration *d, const struct dsp_model *model,
                                  const struct dsp_job *job, struct dsp_error *err);
enum dsp_status dsp_declare_data(struct dsp_declaration *d, const struct dsp_data *data,
                                 struct dsp_error *err);

/* Whether the caller trains a tensor that has no place in the layout. */
bool dsp_declaration_outgrows_layout(const struct dsp_declaration *d);

/* Makes the layout anew: the job's, or if that is NULL, with a place for all that the caller trains. */
enum dsp_status dsp_declaration_lay_out(struct dsp_declaration *d, const Dsp__Layout *job,
                                        struct dsp_error *err);

/* Lowers the caps so that the worker gets about half of a lease that did not fit in its memory. */
void dsp_declaration_shrink_caps(struct dsp_declaration *d, const Dsp__Lease *lease,
                                 uint32_t config_max_tokens);
void dsp_declaration_free(struct dsp_declaration *d);

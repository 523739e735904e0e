/* A manifest's export plan, which says how the tensors of the exported model are made from those of the job.
 * The head exports with no worker present, so a worker declares this beforehand. docs/export.md has the
 * format. */
#pragma once

#include <jansson.h>

#include "common/safetensors.h"
#include "proto/user_state.h"

/* Some of a source's elements, in row-major order. The offset and the strides count elements. */
struct dsp_view {
    const struct dsp_stored_tensor *source;
    uint64_t offset, count;
    uint64_t shape[DSP_MAX_RANK], strides[DSP_MAX_RANK];
    uint32_t rank;
};

/* Its elements are those of its views, one view after another. */
struct dsp_exported_tensor {
    const char *name, *type;
    uint64_t shape[DSP_MAX_RANK];
    uint32_t rank;
    struct dsp_view *views;
    size_t view_count;
};

/* Start it zeroed, and free it even after a failure. */
struct dsp_export_plan {
    json_t *root;
    struct dsp_stored_tensor *sources;
    size_t source_count, source_capacity;
    json_t *source_indices; /* By name. */
    struct dsp_exported_tensor *tensors;
    size_t tensor_count;
};

/* Works out every tensor of the export. The sources are `tensors`, and under any other names the buffers in
 * `states` and the blobs there that the plan declares. Every view is within its source, and no two tensors
 * have one name. The plan borrows from all of its arguments. Fails with DSP_ERR_INPUT. */
enum dsp_status dsp_export_plan_make(struct dsp_export_plan *plan, const Dsp__Manifest *manifest,
                                     const struct dsp_stored_tensor *tensors, size_t count,
                                     const struct dsp_user_states *states, struct dsp_error *err);

/* Does the same with the sources that the manifest declares, which have no bytes. It must have passed
 * dsp_layout_make(), and may otherwise come from anywhere. */
enum dsp_status dsp_export_plan_preview(struct dsp_export_plan *plan, const Dsp__Manifest *manifest,
                                        struct dsp_error *err);
enum dsp_status dsp_export_plan_check(const Dsp__Manifest *manifest, struct dsp_error *err);

void dsp_export_plan_free(struct dsp_export_plan *plan);

/* Whether the export is other than the manifest's tensors and the buffers, as they are. */
bool dsp_export_plan_converts(const Dsp__Manifest *manifest);

/* Returns the text of generation_config.json, or NULL if the plan has none. Release it with free(). */
char *dsp_export_plan_generation_config(const Dsp__Manifest *manifest);

/* Describes the manifest's tensors as F32 sources, whose bytes are NULL. Release the list with free(). */
struct dsp_stored_tensor *dsp_manifest_sources(const Dsp__Manifest *manifest);

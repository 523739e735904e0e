/* The first worker to ask founds the job: it completes the config, and supplies the model, its initial values
 * and the sample lengths. If it is lost first, the next one founds. A job that resumes has all but the
 * lengths from its checkpoint. */
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

#include "common/log.h"
#include "common/text.h"
#include "server/head/internal.h"

static void log_new_warnings(const json_t *now, const json_t *before)
{
    for (size_t i = 0; i < json_array_size(now); i++) {
        bool known = false;
        for (size_t j = 0; j < json_array_size(before); j++)
            known |= json_equal(json_array_get(now, i), json_array_get(before, j));
        if (!known)
            dsp_warn("%s", json_string_value(json_array_get(now, i)));
    }
}

static enum dsp_status complete_config(struct dsp_head *h, const Dsp__Join *join, struct dsp_error *err)
{
    struct dsp_foundation *f = &h->foundation;
    DSP_TRY(dsp_foundation_complete_config(f, h->setup.source, join->config_offer, h->setup.workers, err));
    if (f->config.reproducible != h->setup.config->reproducible) /* The worker has made its buffers by now. */
        return dsp_fail(err, DSP_ERR_INPUT,
                        "dsparam.reproducible must be in the config, not in a worker's offer");
    log_new_warnings(f->config.warnings, h->setup.config->warnings);
    return DSP_OK;
}

enum dsp_status dsp_founding_lay(struct dsp_head *h, const Dsp__Join *join, struct dsp_error *err)
{
    struct dsp_foundation *f = &h->foundation;
    dsp_foundation_free(f);
    dsp_user_states_clear(&h->states);
    DSP_TRY(dsp_foundation_take_data(f, join->data, err));

    /* A config that cannot be completed is at fault as much as the worker, and no later one will do better.
     */
    if (complete_config(h, join, err) != DSP_OK) {
        if (!h->setup.resume)
            dsp_head_stop(h, err);
        return dsp_error_code(err);
    }
    dsp_changes_apply_quotas(h);
    DSP_TRY(dsp_foundation_take_model(f, join->manifest, err));
    if (dsp_layout_most_shards(&f->layout) < h->crew.count)
        return dsp_fail(err, DSP_ERR_INPUT, "a model of %zu parameters is too small for %zu shards%s",
                        f->layout.parameter_count, h->crew.count,
                        f->layout.norm_block ? ", or they are too many for a reproducible job" : "");
    return DSP_OK;
}

static void found_shards(struct dsp_head *h)
{
    const struct dsp_foundation *f = &h->foundation;
    Dsp__Init order = DSP__INIT__INIT;
    order.shard_count = (uint32_t)h->crew.count;
    order.total = f->layout.count;
    order.moments = f->shape.moments;
    order.norm_block = f->layout.norm_block;
    order.averaged = f->shape.averaged;
    order.broadcast_type = f->config.broadcast_type;

    h->incarnation = dsp_secret_number();
    h->crew.holds_model = true;
    for (; order.shard < order.shard_count; order.shard++) {
        struct dsp_extent slice = dsp_layout_slice(&f->layout, order.shard, order.shard_count);
        h->crew.seats[order.shard].slice = slice;
        order.offset = slice.offset;
        order.count = slice.count;
        dsp_crew_order(h, order.shard, DSP_ORDER(INIT, init, &order),
                       (struct dsp_stamp){.step = h->progress.step});
    }
}

static void on_restored(void *head, const struct dsp_error *failure)
{
    struct dsp_head *h = head;
    if (!failure) {
        h->supplied = true;
        dsp_founding_finish_if_whole(h);
    } else if (failure->code != DSP_ERR_LOST) {
        dsp_head_stop(h, failure);
    }
}

static void restore(struct dsp_head *h)
{
    struct dsp_stretch vectors[DSP_VECTOR_COUNT];
    char *path = dsp_checkpoint_dir_vectors_path(h->setup.dir->checkpoints, h->progress.step);
    dsp_haul_start(h, &(struct dsp_haul_request){vectors, dsp_haul_list_vectors(h, vectors), path, NULL,
                                                 on_restored, h});
    free(path);
}

/* A slow checkpoint is not the founder's fault. */
static void on_founder_late(uv_timer_t *timer)
{
    struct dsp_head *h = timer->data;
    if (h->haul)
        dsp_head_set_deadline(h, on_founder_late, h->foundation.config.lease_timeout_s);
    else
        dsp_member_dismiss(h->founder,
                           &(struct dsp_error){DSP_ERR_TIMEOUT,
                                               "it did not supply the model within dsparam.lease_timeout_s"});
}

enum dsp_status dsp_founding_begin(struct dsp_member *founder, const Dsp__Join *join, struct dsp_error *err)
{
    struct dsp_head *h = founder->head;
    if (!h->setup.resume)
        DSP_TRY(dsp_founding_lay(h, join, err));
    else if (dsp_foundation_match(&h->foundation, join, err) != DSP_OK)
        return dsp_wrap(err, "resuming from the checkpoint of step %" PRIu64, h->progress.step);

    h->founder = founder;
    h->supplied = false;
    h->foundation.lengths_in = h->foundation.epoch_tokens = 0;
    found_shards(h);
    if (h->setup.resume)
        restore(h);
    dsp_head_set_deadline(h, on_founder_late, h->foundation.config.lease_timeout_s);
    return DSP_OK;
}

void dsp_founding_on_founder_lost(struct dsp_head *h)
{
    h->founder = NULL;
    dsp_haul_abort(h, "the founder was lost");
    if (h->state == DSP_HEAD_LIVE)
        uv_timer_stop(&h->deadline);
    dsp_admission_go_on(h);
}

static void log_foundation(const struct dsp_foundation *f, uint64_t step)
{
    const struct dsp_layout *layout = &f->layout;
    char data[48] = "a stream on each worker";
    if (!f->data->stream)
        snprintf(data, sizeof data, "%" PRIu64 " samples", f->data->sample_count);
    dsp_log("the job has %s parameters in %zu tensor%s, and %s; a step is %" PRId64 " %s%s",
            dsp_text_count((double)layout->parameter_count).text, layout->tensor_count,
            layout->tensor_count == 1 ? "" : "s", data, dsp_config_quota(&f->config, step),
            dsp_boundary_names[f->config.boundary],
            f->config.boundary == DSP_BOUNDARY_MICRO_STEPS ? " of each worker" : "");
}

void dsp_founding_finish_if_whole(struct dsp_head *h)
{
    const struct dsp_foundation *f = &h->foundation;
    struct dsp_member *founder = h->founder;
    if (!founder || founder->stage != DSP_STAGE_FOUNDING || !h->supplied || f->lengths_in < f->length_count ||
        h->state != DSP_HEAD_LIVE)
        return;
    log_foundation(f, h->progress.step + 1);
    dsp_record_open_charts(h);
    struct dsp_ledger_setup setup = dsp_foundation_ledger_setup(f, h->setup.quorum);
    setup.paused = h->changes.paused;
    dsp_ledger_init(&h->ledger, &setup);
    if (h->setup.resume)
        dsp_ledger_resume(&h->ledger, &h->setup.resume->position, h->resumed_scored, h->returning);
    h->returning = 0;
    dsp_user_states_move(&h->states, &founder->states, NULL);

    h->founded = true;
    h->founder = NULL;
    uv_timer_stop(&h->deadline);
    dsp_admission_put_to_work(founder);
    if (founder->early_claim)
        dsp_member_claim(founder, founder->early_claim);
    dsp_admission_go_on(h);
}

enum dsp_status dsp_founding_lengths(struct dsp_head *h, const Dsp__Lengths *lengths, struct dsp_error *err)
{
    DSP_TRY(dsp_foundation_take_lengths(&h->foundation, lengths, err));
    dsp_founding_finish_if_whole(h);
    return DSP_OK;
}

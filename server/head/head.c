#include <math.h>
#include <signal.h>
#include <stdlib.h>

#include "common/bounds.h"
#include "common/log.h"
#include "proto/loop.h"
#include "server/head/internal.h"

void dsp_head_set_deadline(struct dsp_head *h, uv_timer_cb expired, double seconds)
{
    uv_update_time(&h->loop);
    uv_timer_start(&h->deadline, expired, dsp_milliseconds(seconds), 0);
}

static void on_signal(uv_signal_t *handle, int number)
{
    struct dsp_head *h = handle->data;
    struct dsp_error why;
    dsp_error_set(&why, DSP_ERR_LOST, "interrupted by %s; run dsparamd again to go on",
                  number == SIGINT ? "SIGINT" : "SIGTERM");
    if (!h->interrupted_by)
        h->interrupted_by = number;
    if (h->state == DSP_HEAD_ENDED)
        uv_stop(&h->loop);
    dsp_head_stop(h, &why);
}

static enum dsp_status listen_for_members(struct dsp_head *h, struct dsp_error *err)
{
    union dsp_address *address = &h->setup.listen;
    int fault = uv_tcp_bind(&h->listener, &address->any, 0);
    if (!fault)
        fault = uv_listen((uv_stream_t *)&h->listener, SOMAXCONN, dsp_members_on_connection);
    if (!fault)
        fault = uv_tcp_getsockname(&h->listener, &address->any, &(int){sizeof *address});
    if (fault)
        return dsp_fail(err, DSP_ERR_SYSTEM, "cannot listen on %s: %s", dsp_address_text(address).text,
                        uv_strerror(fault));
    return DSP_OK;
}

static enum dsp_status serve(struct dsp_head *h, struct dsp_error *err)
{
    const struct dsp_head_setup *setup = &h->setup;
    DSP_TRY(listen_for_members(h, err));
    DSP_TRY(dsp_crew_open(h, err));
    DSP_TRY(dsp_control_open(&h->loop, setup->control_path, dsp_head_answer, h, &h->control, err));
    if (setup->resume) {
        DSP_TRY(dsp_head_resume(h, err));
        h->resumed_scored = dsp_journal_rewind(&h->journal, h->progress.step, h->foundation.data->n_sets);
        dsp_job_dir_keep_later_model(setup->dir, h->progress.step);
    }
    DSP_TRY(dsp_changes_recall(h, err));
    uv_signal_start(&h->signals[0], on_signal, SIGINT);
    uv_signal_start(&h->signals[1], on_signal, SIGTERM);
    DSP_TRY(dsp_job_dir_advertise(setup->dir, &setup->listen, err));
    dsp_log("listening on %s; the first step waits for %u worker%s", dsp_address_text(&setup->listen).text,
            setup->quorum, setup->quorum == 1 ? "" : "s");

    struct dsp_beacon *beacon = dsp_beacon_open(&h->loop, dsp_head_headline, h);
    uv_run(&h->loop, UV_RUN_DEFAULT);
    dsp_beacon_close(beacon);
    if (h->failure.code != DSP_OK)
        *err = h->failure;
    return h->failure.code;
}

static void close_parts(struct dsp_head *h)
{
    h->state = DSP_HEAD_CLOSING;
    dsp_head_see_off(h, DSP_STAGE_STRANGER);
    if (h->control)
        dsp_control_close(h->control);
    dsp_crew_close(&h->crew);
    dsp_journal_close(&h->journal);
    if (h->founded)
        dsp_ledger_free(&h->ledger);
    dsp_foundation_free(&h->foundation);
    dsp_user_states_clear(&h->states);
    dsp_checkpoint_free(&h->reloaded);
    json_decref(h->last_workers);
    json_decref(h->record);
    json_decref(h->watch.unseen);
    json_decref(h->watch.rates);
    json_decref(h->rates);
    dsp_changes_free(&h->changes);
    dsp_message_free(h->scheduled);
}

enum dsp_status dsp_head_run(const struct dsp_head_setup *setup, struct dsp_error *err)
{
    struct dsp_head h = {.setup = *setup,
                         .incarnation = dsp_secret_number(),
                         .progress = {.loss = NAN, .lr = NAN, .grad_norm = NAN, .seconds = NAN},
                         .saving = {.step = DSP_NO_VERSION, .last_s = dsp_now_s()}};
    int fault = uv_loop_init(&h.loop);
    if (fault)
        return dsp_fail(err, DSP_ERR_SYSTEM, "cannot make an event loop: %s", uv_strerror(fault));
    TAILQ_INIT(&h.members);
    h.workers = dsp_alloc(DSP_MAX_WORKERS, sizeof(struct dsp_member *));
    uv_tcp_init(&h.loop, &h.listener);
    uv_timer_init(&h.loop, &h.deadline);
    uv_signal_init(&h.loop, &h.signals[0]);
    uv_signal_init(&h.loop, &h.signals[1]);
    uv_handle_t *handles[] = {(uv_handle_t *)&h.listener, (uv_handle_t *)&h.deadline,
                              (uv_handle_t *)&h.signals[0], (uv_handle_t *)&h.signals[1]};
    for (size_t i = 0; i < DSP_COUNT_OF(handles); i++)
        handles[i]->data = &h;

    enum dsp_status status = dsp_journal_open(&h.journal, &h.loop, setup->dir, err);
    if (status == DSP_OK) {
        status = serve(&h, err);
        close_parts(&h);
    }

    for (size_t i = 0; i < DSP_COUNT_OF(handles); i++)
        uv_close(handles[i], NULL);
    uv_run(&h.loop, UV_RUN_DEFAULT); /* Farewells leave, and handles finish closing. */
    uv_loop_close(&h.loop);
    free(h.workers);
    return status;
}

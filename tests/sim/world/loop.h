/* libuv's loop, and what the other fakes need in order to hang on it.
 *
 * Whatever a loop would poll is a source with a queue of mail. One source's mail keeps its order; the order
 * of sources is left to chance, as epoll leaves it. */
#pragma once

#include <uv.h>

#include "tests/sim/world/kernel.h"

/* It is never freed, so that what is still on its way to a closed one finds it. Start it zeroed. */
struct sim_source {
    TAILQ_ENTRY(sim_source) next;
    struct sim_loop *loop; /* NULL until it is attached. Mail waits meanwhile. */
    uv_handle_t *handle;   /* NULL if it is not one of libuv's. */
    struct sim_mail *first_mail, *last_mail;
    bool active; /* It keeps uv_run() from returning. */
    bool closed;
    void (*on_close)(struct sim_source *s); /* May be NULL. */
};

/* `handle` may be NULL. */
void sim_source_attach(struct sim_source *s, uv_loop_t *loop, uv_handle_t *handle, uv_handle_type type);
struct sim_source *sim_source_of(const void *handle);

/* Has the source's loop call `fn`. Dropped if the source is closed. */
void sim_source_post(struct sim_source *s, sim_fn *fn, void *context);

/* Calls what has been posted, here and now. */
void sim_source_deliver(struct sim_source *s);

/* The loop still delivers what has been posted, then calls the handle's `close_cb`. */
void sim_source_close(struct sim_source *s);

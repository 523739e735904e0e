/* dsrun's command line, and the command lines that it makes of it. */
#pragma once

#include "common/cli.h"
#include "proto/locator.h"
#include "server/ctl/child.h"

struct dsp_launch {
    const char *config, *device, *data_path, *listen, *control, *metrics, *max_tokens, *micro_batch, *run;
    char *job_dir, *data_root; /* Absolute, in case a worker's command changes directory. */
    char *invitation;          /* A guest has this in place of a job directory. */
    struct dsp_words overrides, command;
    uint32_t workers, threads, restarts; /* On this node. */
    uint32_t shards, replicas;           /* 0 if it is for the head to say. */
    uint32_t node, nodes;
    bool joins;           /* It only adds workers to a job. */
    bool follows;         /* The head runs elsewhere. With replicas, that may change. */
    bool has_led;         /* It has replaced another node's head, whose config its own heads keep. */
    uint64_t term_to_end; /* If it is not 0, this node's next head takes over from that term's. */
    struct dsp_address_text own_listen; /* What `listen` points to, once it has been moved to this node. */
    bool has_new_job_dir;               /* None was given. */
    bool runs_script;                   /* The command is Python's launcher, so the screen is the script's. */
    int gpus;
    const char *daemon_device;
    uint32_t daemon_gpus; /* The daemons take so many in turn, or with 0 all take `daemon_device` as it is. */
};

/* Becomes the demo, which is a script among the installed files, and gives it `arguments`. It returns only if
 * it fails. */
enum dsp_status dsp_launch_demo(char **arguments, struct dsp_error *err);

/* Free it whatever this returns. */
enum dsp_status dsp_launch_parse(struct dsp_launch *l, int argc, char **argv, struct dsp_error *err);
void dsp_launch_free(struct dsp_launch *l);

static inline struct dsp_locator dsp_launch_locator(const struct dsp_launch *l)
{
    return (struct dsp_locator){l->job_dir, .invitation = l->invitation};
}

#define DSP_NO_SHARD UINT32_MAX

/* Each starts one process. Shard 0's daemon is the head, and one with DSP_NO_SHARD only relays. `index`
 * counts this node's daemons, or its workers. */
enum dsp_status dsp_launch_daemon(const struct dsp_launch *l, uint32_t shard, uint32_t index,
                                  struct dsp_child *child, struct dsp_error *err);
enum dsp_status dsp_launch_worker(const struct dsp_launch *l, uint32_t index, struct dsp_child *child,
                                  struct dsp_error *err);

/* The job's invitations, and the file that keeps them through a restart of the head.
 *
 * The file has only their names and numbers, since their keys derive from the job's. So a guest whose
 * invitation has been revoked still gets through TLS, and can be told why it is refused. */
#pragma once

#include "server/head/events.h"
#include "server/io/job_dir.h"
#include "server/io/work_queue.h"

#define DSP_MAX_INVITATIONS DSP_MAX_WORKERS
#define DSP_GUEST_NAME_SIZE 65

/* Who a connection's peer is, if it is a guest. */
struct dsp_guest {
    uint64_t invitation; /* 0 for a peer that has the job's key. */
    char name[DSP_GUEST_NAME_SIZE];
};

struct dsp_invitations {
    const struct dsp_job_dir *dir;
    struct dsp_events *events;
    struct dsp_work_queue *disk;

    struct dsp_guest *items; /* Release with free(). */
    size_t count, capacity;
    uint16_t port;             /* On which their guests expect the head. */
    uint64_t changes, written; /* How many have been made, and how many of them are on disk. */
};

enum dsp_status dsp_invitations_read(struct dsp_invitations *all, struct dsp_error *err);

/* Gives a head that may take any port the one that its guests expect, if that is free. */
void dsp_invitations_keep_port(const struct dsp_invitations *all, union dsp_address *listen);

/* Returns NULL if that one has been revoked. */
const struct dsp_guest *dsp_invitations_find(const struct dsp_invitations *all, uint64_t number);

/* Each change holds at once, and DSP_HEAD_INVITATIONS_WRITTEN follows. A name that has an invitation keeps
 * it. These give the invitation's number. */
enum dsp_status dsp_invitations_add(struct dsp_invitations *all, const char *name, uint64_t *number,
                                    struct dsp_error *err);
enum dsp_status dsp_invitations_revoke(struct dsp_invitations *all, const char *name, uint64_t *number,
                                       struct dsp_error *err);

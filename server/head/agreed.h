/* What the workers of a script have agreed on in the job directory, for guests, which cannot look there.
 * Without it a guest would draw another seed, and so split and order the data in another way. */
#pragma once

#include "server/head/events.h"
#include "server/io/job_dir.h"
#include "server/io/json.h"
#include "server/io/work_queue.h"

struct dsp_agreed {
    const struct dsp_job_dir *dir;
    struct dsp_events *events;
    struct dsp_work_queue *disk;
    uint64_t asked, read; /* Counts of readings. */
    json_t *values;       /* From the last: each file's name, and its bytes in hexadecimal. */
};

/* Reads them again. DSP_HEAD_WAKE follows when `read` has reached the number that it returns. */
uint64_t dsp_agreed_refresh(struct dsp_agreed *a);

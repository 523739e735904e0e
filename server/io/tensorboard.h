/* TensorBoard's event files, made from the logs' lines. The tags are DeepSpeed's, and so is the x axis:
 * samples trained on. All of it is disk I/O, for the disk queue. */
#pragma once

#include <jansson.h>

#include "server/io/record_file.h"

#define DSP_EVENT_FILE_SUFFIX ".dsparam"

/* Start it zeroed, but for the file's `fd`. Until it has begun, it takes lines and writes nothing. */
struct dsp_event_file {
    struct dsp_record_file file;
    uint64_t samples;
    bool is_failing;
};

/* Continues the charts at `samples`, and makes readers drop any later points, even an earlier run's. The
 * first call makes a new file in `directory`. A failure is logged. */
void dsp_event_file_begin(struct dsp_event_file *c, const char *directory, uint64_t samples);

/* Tries to make all events durable. They may be on another disk than the job, so a failure is only logged. */
void dsp_event_file_sync(struct dsp_event_file *c);

/* The first takes a line of steps.jsonl, and the second a line of eval.jsonl. */
void dsp_event_file_add_step(struct dsp_event_file *c, const json_t *line);
void dsp_event_file_add_score(struct dsp_event_file *c, const json_t *line);

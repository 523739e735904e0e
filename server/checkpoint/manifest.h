/* A checkpoint's manifest: all of the job's state but its vectors. docs/reliability.md has the format. No I/O
 * here. */
#pragma once

#include "proto/slice.h"
#include "proto/user_state.h"
#include "server/checkpoint/curve.h"
#include "server/ledger/ledger.h"

#define DSP_MANIFEST_FILE "manifest.json"
#define DSP_MANIFEST_LIMIT (256 << 20)

/* A checkpoint has the lowest format that fits it. Format 2 has the workers' training state in place of the
 * shards' vectors, and format 3 has the vectors in several parts. Format 4 is of a job with local steps,
 * whose moments are the outer optimizer's, and may have parts too. */
#define DSP_CHECKPOINT_FORMAT 4

struct dsp_checkpoint {
    struct dsp_position position;
    uint64_t tokens, samples; /* Trained on so far. */
    struct dsp_curve losses;
    uint32_t workers;       /* The count that resolved the batch size. */
    Dsp__Join *spec;        /* The model's manifest, the data's description and the config offer. */
    json_t *settings;       /* Dotted key -> value, of those that a resumed job may not change. */
    json_t *config;         /* As the user gave it, to tell a later run what it has changed; or NULL. */
    json_t *rates;          /* Each group's learning rate, if it has been set by hand; or NULL. */
    json_t *group_options;  /* Likewise their other options, as in group_options.h. */
    json_t *unacked;        /* The step's record, if the main worker had not acknowledged it; or NULL. */
    uint64_t *tensor_steps; /* Each tensor's own count of updates. */
    struct dsp_slice cut;   /* How the vectors are cut into parts. */
    struct dsp_user_states states; /* The workers'. It has a file of its own. */
};

void dsp_checkpoint_free(struct dsp_checkpoint *c);

/* Release the text with free(). */
char *dsp_checkpoint_encode(const struct dsp_checkpoint *c);

/* A format from a later version is DSP_ERR_MISMATCH, and any other fault DSP_ERR_INPUT. */
enum dsp_status dsp_checkpoint_decode(struct dsp_checkpoint *c, const char *text, struct dsp_error *err);

/* The same two for the text of a Position: only the position, the tokens and the samples. `spec` must be
 * there already. Decoding also checks the record and the blobs, which it leaves where they are. */
char *dsp_checkpoint_encode_position(const struct dsp_checkpoint *c);
enum dsp_status dsp_checkpoint_decode_position(struct dsp_checkpoint *c, const Dsp__Position *p,
                                               struct dsp_error *err);

/* Returns a list of those records that a worker has brought which are of later steps, up to `last`, in order.
 */
json_t *dsp_checkpoint_decode_records(const Dsp__Join *join, uint64_t after, uint64_t last);

bool dsp_rates_fit(const json_t *rates, size_t group_count);

/* The settings that give a position and the optimizer's state their meaning. */
json_t *dsp_checkpoint_settings(const struct dsp_config *config);

/* Names the first of those that `config` changes. */
enum dsp_status dsp_checkpoint_match(const struct dsp_checkpoint *c, const struct dsp_config *config,
                                     struct dsp_error *err);

#include "proto/data.h"

#include <sodium.h>

#include "common/bounds.h"
#include "common/text.h"

enum dsp_status dsp_data_check(const Dsp__Data *data, size_t *length_count, struct dsp_error *err)
{
    uint64_t count = data ? data->sample_count : 0;
    if (!data || (!data->stream && count == 0) || count > DSP_MAX_SAMPLES)
        return dsp_fail(err, DSP_ERR_INPUT, "a data set has 1 to %d samples, not %" PRIu64, DSP_MAX_SAMPLES,
                        count);
    if (data->stream && count > 0)
        return dsp_fail(err, DSP_ERR_INPUT, "a stream has no count of samples");
    if (data->n_sets > DSP_MAX_VALIDATION_SETS)
        return dsp_fail(err, DSP_ERR_INPUT, "there may be %d validation sets, not %zu",
                        DSP_MAX_VALIDATION_SETS, data->n_sets);

    uint64_t validation = 0;
    for (size_t i = 0; i < data->n_sets; i++) {
        const Dsp__ValidationSet *set = data->sets[i];
        if (!set->name || !set->name[0] || !dsp_text_is_plain(set->name))
            return dsp_fail(err, DSP_ERR_INPUT, "validation set %zu needs a name, in plain text", i);
        if (set->sample_count == 0 || set->sample_count > DSP_MAX_SAMPLES - validation)
            return dsp_fail(err, DSP_ERR_INPUT,
                            "validation set '%s' has %" PRIu64
                            " samples; each needs one, and all together may have %d",
                            set->name, set->sample_count, DSP_MAX_SAMPLES);
        validation += set->sample_count;
    }
    *length_count = count + validation;
    return DSP_OK;
}

static uint64_t hash_more(uint64_t hash, const uint32_t *lengths, size_t count)
{
    uint64_t so_far[crypto_shorthash_KEYBYTES / sizeof hash] = {hash};
    if (count > 0)
        crypto_shorthash((uint8_t *)&hash, (const uint8_t *)lengths, count * sizeof *lengths,
                         (const uint8_t *)so_far);
    return hash;
}

uint64_t dsp_data_hash_lengths(const uint32_t *lengths, size_t training, size_t count)
{
    return hash_more(hash_more(0, lengths, training), lengths + training, count - training);
}

enum dsp_status dsp_data_match(const Dsp__Data *job, const Dsp__Data *worker, struct dsp_error *err)
{
    if (job->stream != worker->stream)
        return dsp_fail(err, DSP_ERR_MISMATCH, "%s has a stream, and %s a data set to lease from",
                        job->stream ? "the job" : "it", job->stream ? "it" : "the job");
    if (job->sample_count != worker->sample_count)
        return dsp_fail(err, DSP_ERR_MISMATCH, "it has %" PRIu64 " samples, not %" PRIu64,
                        worker->sample_count, job->sample_count);
    bool same_sets = job->n_sets == worker->n_sets;
    for (size_t i = 0; same_sets && i < job->n_sets; i++)
        same_sets = job->sets[i]->sample_count == worker->sets[i]->sample_count &&
                    strcmp(job->sets[i]->name, worker->sets[i]->name) == 0;
    if (!same_sets)
        return dsp_fail(err, DSP_ERR_MISMATCH, "the validation sets differ in name or size");
    if (job->lengths_hash != worker->lengths_hash)
        return dsp_fail(err, DSP_ERR_MISMATCH, "the samples differ in length");
    if (job->fingerprint != worker->fingerprint)
        return dsp_fail(err, DSP_ERR_MISMATCH, "the samples differ in content");
    return DSP_OK;
}

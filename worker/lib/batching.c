/* fairseq's token budgets. A batch is the longest run of samples that fits, cut back to a multiple; what is
 * cut off starts the next. Less is cut off than is kept, so the time stays linear. */

#include "dsparam.h"
#include "worker/lib/sized.h"

/* How many samples from the front fit one batch, padded to its longest. */
static size_t count_fitting(const uint32_t *lengths, size_t count, const struct dsp_budget *budget)
{
    if (budget->max_sentences)
        count = DSP_MIN(count, budget->max_sentences);
    if (!budget->max_tokens)
        return count;
    uint32_t longest = 0;
    for (size_t i = 0; i < count; i++) {
        longest = DSP_MAX(longest, lengths[i]);
        if (longest > budget->max_tokens / (i + 1))
            return i;
    }
    return count;
}

enum dsp_status dsp_batch_by_size(const uint32_t *lengths, size_t count, const struct dsp_budget *budget,
                                  size_t *ends, size_t *batch_count, struct dsp_error *err)
{
    struct dsp_budget limits;
    DSP_TRY(dsp_read_sized(&limits, sizeof limits, budget, "dsp_budget", err));
    if (!batch_count || (count > 0 && (!lengths || !ends)))
        return dsp_fail(err, DSP_ERR_INPUT, "dsp_batch_by_size() needs `lengths`, `ends` and `batch_count`");
    for (size_t i = 0; i < count && limits.max_tokens; i++)
        if (lengths[i] > limits.max_tokens)
            return dsp_fail(err, DSP_ERR_INPUT,
                            "sample %zu has %" PRIu32 " tokens, but max_tokens is %" PRIu64, i, lengths[i],
                            limits.max_tokens);

    uint64_t multiple = DSP_MAX(limits.required_batch_size_multiple, 1);
    size_t batches = 0;
    for (size_t end = 0; end < count;) {
        size_t size = count_fitting(lengths + end, count - end, &limits);
        end += size < multiple ? size : size - size % multiple;
        ends[batches++] = end;
    }
    *batch_count = batches;
    return DSP_OK;
}

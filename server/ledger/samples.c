#include "server/ledger/samples.h"

void dsp_samples_append(struct dsp_samples *s, const struct dsp_sample *items, size_t count)
{
    s->items = dsp_reserve(s->items, &s->capacity, s->count + count, sizeof *s->items);
    for (size_t i = 0; i < count; i++) {
        s->items[s->count++] = items[i];
        s->tokens += items[i].length;
        s->longest = DSP_MAX(s->longest, items[i].length);
    }
}

void dsp_samples_prepend(struct dsp_samples *s, const struct dsp_sample *items, size_t count)
{
    size_t before = s->count;
    dsp_samples_append(s, items, count);
    if (count > 0) {
        memmove(s->items + count, s->items, before * sizeof *items);
        memcpy(s->items, items, count * sizeof *items);
    }
}

void dsp_samples_free(struct dsp_samples *s)
{
    free(s->items);
    *s = (struct dsp_samples){0};
}

bool dsp_caps_admit(const struct dsp_caps *caps, const struct dsp_samples *batch, uint32_t length)
{
    uint64_t cost =
        caps->padded ? (batch->count + 1) * DSP_MAX(batch->longest, length) : batch->tokens + length;
    return cost <= caps->tokens && batch->count < caps->samples;
}

/* A stable radix sort, by as many bytes as the longest has. A step may have millions of samples, and the
 * event loop is waiting. */
static void sort_by_length(struct dsp_samples *s)
{
    struct dsp_sample *spare = dsp_alloc(s->capacity, sizeof *spare);
    for (unsigned shift = 0; shift < 32 && s->longest >> shift; shift += 8) {
        size_t starts[256 + 1] = {0};
        for (size_t i = 0; i < s->count; i++)
            starts[(s->items[i].length >> shift & 255) + 1]++;
        for (size_t digit = 1; digit < 256; digit++)
            starts[digit] += starts[digit - 1];
        for (size_t i = 0; i < s->count; i++)
            spare[starts[s->items[i].length >> shift & 255]++] = s->items[i];
        struct dsp_sample *sorted = spare;
        spare = s->items;
        s->items = sorted;
    }
    free(spare);
}

/* Backwards, because cuts come off the end. */
void dsp_stack_add(struct dsp_samples *stack, const struct dsp_sample *items, size_t count)
{
    stack->items = dsp_reserve(stack->items, &stack->capacity, stack->count + count, sizeof *items);
    while (count > 0)
        dsp_samples_append(stack, &items[--count], 1);
}

void dsp_pending_add(struct dsp_samples *pending, const struct dsp_sample *items, size_t count)
{
    if (count == 0)
        return;
    dsp_stack_add(pending, items, count);
    sort_by_length(pending);
}

static void remove_run(struct dsp_samples *pending, size_t start, size_t end)
{
    for (size_t i = start; i < end; i++)
        pending->tokens -= pending->items[i].length;
    memmove(pending->items + start, pending->items + end, (pending->count - end) * sizeof *pending->items);
    pending->count -= end - start;
    pending->longest = pending->count ? pending->items[pending->count - 1].length : 0;
}

void dsp_pending_pop(struct dsp_samples *pending)
{
    remove_run(pending, pending->count - 1, pending->count);
}

void dsp_pending_remove(struct dsp_samples *pending, size_t index)
{
    remove_run(pending, index, index + 1);
}

/* True for all lengths up to some bound. The budget is rounded to the nearest sample. */
static bool wanted(const struct dsp_caps *caps, double budget, const struct dsp_samples *batch,
                   uint32_t length)
{
    return dsp_caps_admit(caps, batch, length) && (double)batch->tokens + 0.5 * length <= budget;
}

/* Takes the longest wanted sample, and its shorter neighbours while they are wanted too. */
static bool take_run(struct dsp_samples *pending, const struct dsp_caps *caps, double budget,
                     struct dsp_samples *batch)
{
    size_t end = 0;
    for (size_t beyond = pending->count; end < beyond;) {
        size_t middle = end + (beyond - end) / 2;
        if (wanted(caps, budget, batch, pending->items[middle].length))
            end = middle + 1;
        else
            beyond = middle;
    }
    if (end == 0)
        return false;

    size_t start = end;
    while (start > 0 && wanted(caps, budget, batch, pending->items[start - 1].length))
        dsp_samples_append(batch, &pending->items[--start], 1);
    remove_run(pending, start, end);
    return true;
}

struct dsp_samples dsp_pending_cut(struct dsp_samples *pending, const struct dsp_caps *caps, double budget)
{
    /* A packed batch is topped up with shorter runs. A padded one would pay for them at full length. */
    struct dsp_samples batch = {0};
    while (take_run(pending, caps, budget, &batch) && !caps->padded)
        continue;
    return batch;
}

/* A sample that the worker could never take stays where it is, for another. */
struct dsp_samples dsp_stack_cut(struct dsp_samples *stack, const struct dsp_caps *caps, double budget)
{
    struct dsp_samples batch = {0};
    size_t start = stack->count;
    for (; start > 0; start--) {
        const struct dsp_sample *sample = &stack->items[start - 1];
        if (wanted(caps, budget, &batch, sample->length))
            dsp_samples_append(&batch, sample, 1);
        else if (sample->length <= caps->tokens)
            break;
    }
    size_t end = stack->count;
    stack->count = start;
    stack->tokens -= batch.tokens;
    for (size_t i = start; i < end; i++)
        if (stack->items[i].length > caps->tokens)
            stack->items[stack->count++] = stack->items[i];
    if (batch.longest == stack->longest) {
        stack->longest = 0;
        for (size_t i = stack->count; i-- > 0 && stack->longest < batch.longest;)
            stack->longest = DSP_MAX(stack->longest, stack->items[i].length);
    }
    return batch;
}

#include "server/io/tensorboard.h"

#include <endian.h>

#include "common/file.h"
#include "common/log.h"
#include "proto/frame.h"
#include "server/tensorboard.pb-c.h"

#define SESSION_START 1
#define MAX_CHARTS 8              /* In one event. */
#define MAX_KEPT_BYTES (16 << 20) /* Of events that cannot be written. */

#define EVENT(x, KIND, field, value)                                                                  \
    (Dsp__Board__Event)                                                                               \
    {                                                                                                 \
        DSP_MESSAGE(board__event), .step = (int64_t)(x), .what_case = DSP__BOARD__EVENT__WHAT_##KIND, \
                                   .field = (value)                                                   \
    }

/* CRC-32C, masked as in a TFRecord. A step writes too few bytes to need a lookup table. */
static uint32_t checksum(const uint8_t *bytes, size_t size)
{
    uint32_t crc = UINT32_MAX;
    for (size_t i = 0; i < size; i++) {
        crc ^= bytes[i];
        for (int bit = 0; bit < 8; bit++)
            crc = crc >> 1 ^ (crc & 1 ? 0x82f63b78 : 0);
    }
    crc = ~crc;
    return (crc >> 15 | crc << 17) + 0xa282ead8;
}

/* Puts the checksum after the bytes, and returns where that ends. */
static uint8_t *seal(uint8_t *bytes, size_t size)
{
    uint32_t sum = htole32(checksum(bytes, size));
    return mempcpy(bytes + size, &sum, sizeof sum);
}

static struct timespec wall_clock(void)
{
    struct timespec now;
    clock_gettime(CLOCK_REALTIME, &now);
    return now;
}

static void give_up(struct dsp_event_file *c, const struct dsp_error *why)
{
    dsp_warn("TensorBoard will get no events: %s", why->text);
    dsp_record_file_close(&c->file);
    *c = (struct dsp_event_file){.file.fd = -1};
}

/* Call it after each try to write. */
static void report_failure(struct dsp_event_file *c)
{
    struct dsp_error err;
    bool was_failing = c->is_failing;
    c->is_failing = dsp_record_file_check(&c->file, &err) != DSP_OK;
    if (c->is_failing && c->file.size > MAX_KEPT_BYTES)
        give_up(c, &err);
    else if (c->is_failing && !was_failing)
        dsp_warn("TensorBoard's events are kept until a later checkpoint: %s", err.text);
}

void dsp_event_file_sync(struct dsp_event_file *c)
{
    dsp_record_file_sync(&c->file);
    report_failure(c);
}

static void write_event(struct dsp_event_file *c, Dsp__Board__Event event)
{
    struct timespec now = wall_clock();
    event.wall_time = (double)now.tv_sec + 1e-9 * (double)now.tv_nsec;
    size_t size = dsp__board__event__get_packed_size(&event);
    uint64_t header = htole64(size);
    DSP_AUTOFREE uint8_t *record = dsp_alloc(sizeof header + size + 2 * sizeof(uint32_t), 1);
    uint8_t *body = seal(memcpy(record, &header, sizeof header), sizeof header);
    uint8_t *end = seal(body, dsp__board__event__pack(&event, body));
    dsp_record_file_append(&c->file, record, (size_t)(end - record));
    report_failure(c);
}

/* Readers take a directory's files in the order of their names. Only a full disk is worth waiting for: any
 * other failure means that the config names a bad place. */
static void create_file(struct dsp_event_file *c, const char *directory)
{
    struct dsp_error err;
    struct timespec now = wall_clock();
    c->file.path = dsp_format("%s/events.out.tfevents.%lld.%09ld" DSP_EVENT_FILE_SUFFIX, directory,
                              (long long)now.tv_sec, now.tv_nsec);
    if (dsp_record_file_open(&c->file, &err) != DSP_OK && !dsp_error_is_no_room(&err)) {
        give_up(c, &err);
        return;
    }
    DSP_AUTOFREE char *lasting = dsp_directory_of(c->file.path); /* A path through a term ends with it. */
    dsp_log("writing TensorBoard's events to %s", lasting ? lasting : directory);
    write_event(c, EVENT(0, FILE_VERSION, file_version, "brain.Event:2"));
}

void dsp_event_file_begin(struct dsp_event_file *c, const char *directory, uint64_t samples)
{
    if (!c->file.path)
        create_file(c, directory);
    if (!c->file.path)
        return;
    c->samples = samples;
    Dsp__Board__Session session = {DSP_MESSAGE(board__session), .status = SESSION_START};
    write_event(c, EVENT(samples + 1, SESSION, session, &session));
}

struct chart {
    const char *field, *name;
};

/* Writes one event, with a point for each of the charts' fields that is a number. */
static void add_points(struct dsp_event_file *c, const json_t *line, const char *section,
                       const struct chart *charts, size_t count)
{
    DSP_ASSERT(count <= MAX_CHARTS);
    Dsp__Board__Scalar scalars[MAX_CHARTS], *present[MAX_CHARTS];
    Dsp__Board__Summary summary = {DSP_MESSAGE(board__summary), .scalars = present};
    for (size_t i = 0; i < count; i++) {
        const json_t *value = json_object_get(line, charts[i].field);
        dsp__board__scalar__init(&scalars[i]);
        scalars[i].tag = dsp_format("%s/%s", section, charts[i].name);
        scalars[i].value_case = DSP__BOARD__SCALAR__VALUE_NUMBER;
        scalars[i].number = (float)json_number_value(value);
        if (json_is_number(value))
            summary.scalars[summary.n_scalars++] = &scalars[i];
    }
    write_event(c, EVENT(c->samples, SUMMARY, summary, &summary));
    for (size_t i = 0; i < count; i++)
        free(scalars[i].tag);
}

void dsp_event_file_add_step(struct dsp_event_file *c, const json_t *line)
{
    static const struct chart charts[] = {
        {"loss", "train_loss"},      {"lr", "lr"},     {"loss_scale", "loss_scale"},
        {"grad_norm", "grad_norm"},  {"step", "step"}, {"tokens", "step_tokens"},
        {"seconds", "step_seconds"},
    };
    if (!c->file.path)
        return;
    c->samples += (uint64_t)json_integer_value(json_object_get(line, "samples"));
    add_points(c, line, "Train/Samples", charts, DSP_COUNT_OF(charts));
}

void dsp_event_file_add_score(struct dsp_event_file *c, const json_t *line)
{
    static const struct chart charts[] = {{"loss", "loss"}, {"accuracy", "accuracy"}};
    if (!c->file.path)
        return;
    DSP_AUTOFREE char *section =
        dsp_format("Eval/Samples/%s", json_string_value(json_object_get(line, "set")));
    add_points(c, line, section, charts, DSP_COUNT_OF(charts));
}

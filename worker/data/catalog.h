/* What data there is, whatever its kind: the sets that "dsparam.data" lists, and the lengths of their
 * samples. */
#pragma once

#include "common/settings.h"

/* Where a worker is to find its data. All of it is borrowed only while the data is opened. */
struct dsp_data_request {
    struct dsp_settings *settings;
    const char *directory; /* What paths in the settings are relative to. */
    const char *stream;    /* A path to read instead of "dsparam.data.train", or NULL. */
    enum {
        DSP_DATA_AS_NAMED,
        DSP_DATA_UNDER_ROOT, /* `directory` is this machine's own, and the data may lie otherwise under it. */
        DSP_DATA_AS_NAMED_OR_HERE, /* For a guest: what is not as named is looked for in the working
                                      directory. */
    } place;
};

struct dsp_set {
    char *name;
    char *key;       /* In the config, for messages. */
    json_t *sources; /* A list of paths, or of objects that have one. */
    size_t count;    /* Of samples. */
};

/* Whoever loads the sets fills in their counts and the last three fields. */
struct dsp_catalog {
    struct dsp_set train; /* Empty with a stream. */
    struct dsp_set *validation;
    size_t validation_set_count; /* Those to be loaded: none without "dsparam.eval_every". */
    size_t named_set_count;      /* All of them, since their files are not for training in any case. */

    const uint32_t *lengths;
    const uint32_t *validation_lengths; /* One set after another. */
    uint64_t fingerprint;
};

/* Reads "train" and "validation", and refuses any other key of the section that has not been asked for. */
enum dsp_status dsp_catalog_read(struct dsp_catalog *c, const struct dsp_data_request *request,
                                 struct dsp_error *err);
void dsp_catalog_free(struct dsp_catalog *c);

size_t dsp_catalog_validation_count(const struct dsp_catalog *c);

/* Refuses a set that has been loaded and has no samples. */
enum dsp_status dsp_set_check_count(const struct dsp_set *set, struct dsp_settings *s, struct dsp_error *err);

/* A path from the config, as this process can open it. Release it with free(). */
char *dsp_request_path(const struct dsp_data_request *request, const char *name);

/* Returns the settings' first fault, if they have one. */
enum dsp_status dsp_first_fault(const struct dsp_settings *s, struct dsp_error *err);

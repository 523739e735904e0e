/* Typed reading of a config, for the daemon's keys and a worker's alike.
 *
 * Keys are dotted, and a number steps into a list: "optimizer.params.betas.1". The first fault sticks and
 * later calls change nothing, so a reader asks for all its keys and checks once. Every fault names the place
 * and the key: "job.json:7:18: dsparam.max_steps: expected a whole number from 1 to ..., not 2.5". */
#pragma once

#include <jansson.h>

#include "common/error.h"

struct dsp_settings {
    json_t *values; /* The config as a tree. Borrowed. */
    json_t *places; /* Dotted key -> where it was given, as "file:line:column"; "" -> the file. Borrowed, or
                       NULL. */
    json_t *asked;  /* The keys that a reader has asked for, as an object used as a set. */
    json_t *open; /* The keys whose value was "auto" -> whether they need a real one. They read as absent. */
    json_t *optional; /* The keys and sections in which "auto" may stand for the default, as a set. */
    json_t *warnings; /* A list of sentences for the user. */
    json_t *ignored;  /* Dotted key -> why it changes nothing. */
    struct dsp_error error;
};

void dsp_settings_init(struct dsp_settings *s, json_t *values, json_t *places);

/* Releases the reader and returns its first fault, as DSP_ERR_INPUT. */
enum dsp_status dsp_settings_finish(struct dsp_settings *s, struct dsp_error *err);

/* Each returns true if it has stored a value. If the key is absent, null, "auto" or at fault, `*out` keeps
 * its default. Values are read as meant: 5e8 and "16" are whole numbers; "True", "yes" and 1 are true. */
bool dsp_settings_integer(struct dsp_settings *s, const char *key, int64_t min, int64_t max, int64_t *out);
bool dsp_settings_real(struct dsp_settings *s, const char *key, double min, double max, double *out);
bool dsp_settings_bool(struct dsp_settings *s, const char *key, bool *out);
bool dsp_settings_text(struct dsp_settings *s, const char *key, const char **out); /* Points into `values`. */

/* Stores the index of the value in `names`, which ends with NULL. Case is ignored. */
bool dsp_settings_choice(struct dsp_settings *s, const char *key, const char *const *names, int *out);

/* Whether a feature is on: `key` is a truth value, or a section with one under "enabled". "auto" is off. */
bool dsp_settings_switch(struct dsp_settings *s, const char *key);

/* The value as it is, or NULL where the others return false. */
json_t *dsp_settings_value(struct dsp_settings *s, const char *key);

/* Likewise, but it refuses any value other than an object. */
json_t *dsp_settings_section(struct dsp_settings *s, const char *key);

/* Of several spellings of one key, ending with NULL: the one that has a value, or else the first. Two that
 * disagree are a fault. */
const char *dsp_settings_spelling(struct dsp_settings *s, const char *const *keys);

/* Refuses a key that is absent, unless an "auto" leaves it open. */
void dsp_settings_require(struct dsp_settings *s, const char *key);

/* Records a fault that only the caller can see. `key` need not be present. */
DSP_PRINTF(3) void dsp_settings_refuse(struct dsp_settings *s, const char *key, const char *format, ...);

/* Adds a sentence to `warnings`. */
DSP_PRINTF(2) void dsp_settings_warn(struct dsp_settings *s, const char *format, ...);

/* Adds the key and the reason to `ignored`, if the key is given. */
void dsp_settings_ignore(struct dsp_settings *s, const char *key, const char *reason);

/* Refuses a value as "expected `what`, not `value`". Returns false. */
bool dsp_settings_expected(struct dsp_settings *s, const char *key, const json_t *value, const char *what);

/* Refuses any key directly in `section` that nobody has asked for, and suggests the nearest that was. */
void dsp_settings_refuse_unknown(struct dsp_settings *s, const char *section);

/* Lets "auto" mean the default in this key, or anywhere in this section. Call it before reading them. */
void dsp_settings_allow_auto(struct dsp_settings *s, const char *key);

/* Refuses the first "auto" that needs a value, for a reader after whom nothing can fill it in. */
void dsp_settings_refuse_open(struct dsp_settings *s);

/* True for NULL, null and "auto". */
bool dsp_settings_is_unset(const json_t *value);

/* Whether two values mean the same: 1e-4 and "0.0001", true and "Yes", "Adam" and "adam". */
bool dsp_settings_same(const json_t *a, const json_t *b);

/* Text from a trained byte-level gpt2, to see what it has learnt. */
#pragma once

#include "common/device.h"

struct dsp_sample_options {
    const char *folder; /* A Hugging Face model folder, such as a job's model/. */
    const char *prompt; /* Not empty. */
    uint32_t length;    /* Bytes to add to it. */
    uint32_t seed;
    double temperature; /* Above 0. */
};

/* Prints the prompt and its continuation on stdout. Whatever could steer a terminal is written as \xNN. */
enum dsp_status dsp_sample(const struct dsp_sample_options *options, struct dsp_device *d,
                           struct dsp_error *err);

/* A status, for Prometheus. Each metric's name and help are in metrics.c. */
#pragma once

#include <jansson.h>
#include <stdio.h>

#define DSP_METRICS_TYPE "text/plain; version=0.0.4; charset=utf-8"

/* A field that is missing or null gives no sample. */
void dsp_metrics_print(FILE *out, const json_t *status);

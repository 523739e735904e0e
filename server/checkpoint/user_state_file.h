/* User state as a safetensors file. Its keys are "buffer:NAME", "blob:NAME" and, for a worker's own blob,
 * "blob:NAME@WORKER". */
#pragma once

#include "proto/user_state.h"

enum dsp_status dsp_user_states_write(const struct dsp_user_states *s, const char *path,
                                      struct dsp_error *err);

/* Adds to `s`, even if it then fails. */
enum dsp_status dsp_user_states_read(struct dsp_user_states *s, const char *path, struct dsp_error *err);

#pragma once

#include "proto/ucx.h"

/* Whether the running process has registered that range. */
bool sim_ucx_is_registered(const void *start, size_t size);

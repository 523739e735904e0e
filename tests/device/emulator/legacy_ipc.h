/* What the emulated memory asks of CUDA's legacy IPC. Each takes the start of any allocation. */
#pragma once

#include <stdbool.h>

/* The GPU is about to use it. If its owner has died or freed it, that is a sticky error. */
void legacy_ipc_touch(const void *memory);

/* True if it has no device pointer, which is how the quirk no-peer shows here. */
bool legacy_ipc_hides(const void *memory);

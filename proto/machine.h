/* Which processes are on one machine, and so can share memory. */
#pragma once

#include "common/error.h"

/* Equal only between processes that can map each other's memory. Empty if that cannot be told, or is not
 * wanted. */
struct dsp_machine {
    char id[96];
};

/* `data_path` is "auto" or "messages"; NULL leaves the choice to DSPARAM_DATA_PATH. */
enum dsp_status dsp_machine_identify(struct dsp_machine *m, const char *data_path, struct dsp_error *err);

/* A guest's machine is one only to the processes that have its invitation, even if the head is on it too. The
 * first does nothing with 0. */
void dsp_machine_set_guest(struct dsp_machine *m, uint64_t invitation);
bool dsp_machine_is_guests(const char *id, uint64_t invitation);

/* A process that dsrun starts. It leads a group of its own, so that what it starts in turn can be ended with
 * it, and it dies with dsrun even if that is killed. */
#pragma once

#include <sys/types.h>

#include "common/error.h"

struct dsp_child {
    pid_t pid;  /* 0 once it has ended. */
    int errors; /* Its pipe, to poll; -1 once that is closed. */
    int status; /* Its exit status, or minus the signal that killed it. */

    size_t size;
    char line[4096];
};

/* `argv` ends with NULL. `settings` are NAME=VALUE for its environment, and end with NULL too. It gets its
 * end of the pipe as `pipe_fd`, which is usually its standard error. */
enum dsp_status dsp_child_start(struct dsp_child *c, const char *const *argv, char *const *settings,
                                int pipe_fd, struct dsp_error *err);

/* Passes on what it has written, in whole lines. */
void dsp_child_relay(struct dsp_child *c, void (*write_line)(void *context, const char *line, size_t size),
                     void *context);

/* Returns true the first time that it is found to have ended. The rest of its group is then killed. */
bool dsp_child_reap(struct dsp_child *c);

/* Closes its pipe. Call this once it has ended and its output has been relayed. */
void dsp_child_close(struct dsp_child *c);

/* The CPU time that it has used, or 0 once it has ended. */
double dsp_child_cpu_s(const struct dsp_child *c);

/* Signals its whole group. Does nothing once it has ended. */
void dsp_child_signal(const struct dsp_child *c, int number);

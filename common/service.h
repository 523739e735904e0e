/* A program's reports to systemd, in the protocol of sd_notify(3).
 *
 * Not through libsystemd, which reads the environment at each call: dsworker reports from a thread, while
 * libdsparam changes the environment to load UCX. */
#pragma once

#include <sys/un.h>

#include "common/base.h"

struct dsp_service {
    double period_s; /* How often to report: each second, or thrice in the watchdog's time if that is less. */
    int fd;
    struct sockaddr_un address;
    size_t address_size;
};

/* Returns false, with nothing to close, unless a service manager wants reports. */
bool dsp_service_open(struct dsp_service *s);

/* Says that the program is ready, and gives the line for `systemctl status`, which may contain users' text.
 * Only a report that is `alive` feeds the watchdog. Never blocks. */
void dsp_service_report(const struct dsp_service *s, bool alive, const char *status);

/* Says that the program is about to exit, with a last line. */
void dsp_service_close(struct dsp_service *s, const char *status);

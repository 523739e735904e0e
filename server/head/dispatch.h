/* Routes each of the head's events, and each frame and notice among them, to the module that handles it. To
 * see what the head does about anything, start here. */
#pragma once

#include "server/head/admin.h"
#include "server/head/watch.h"

/* The modules that stand above the job. */
struct dsp_dispatch {
    struct dsp_admin admin;
    struct dsp_watch watch;
};

/* An empty queue whose events come here. */
struct dsp_events dsp_dispatcher(struct dsp_dispatch *d);

/* Routes each of the head's events, and each frame and notice among them, to the module that handles it. To
 * see what the head does about anything, start here. */
#pragma once

#include "server/head/admin.h"

/* An empty queue whose events go to `admin` and its job. */
struct dsp_events dsp_dispatcher(struct dsp_admin *admin);

/* The copies of shards that one daemon holds, on one device.
 *
 * Copy 0 is the daemon's home. It is the primary of the shard that has the daemon's number, or else it is
 * empty, and either way it does the daemon's relaying. Only a job with replicas has other copies. That of
 * shard N is copy N + 1.
 *
 * Commands go in and notices come out, both as in control.proto, whether the head is in this process or
 * another. Calls come from the loop and return at once. The arithmetic happens on a work queue, in the order
 * of the calls. The owner's callbacks come only from the loop, never from inside a call, and may call the
 * daemon. */
#pragma once

#include "server/shard/setup.h"

struct dsp_daemon;

enum dsp_status dsp_daemon_open(const struct dsp_daemon_setup *setup, struct dsp_daemon **out,
                                struct dsp_error *err);

/* Gives the device and the disk a few seconds to finish their work, and returns whether either has failed to.
 */
bool dsp_daemon_is_stuck(struct dsp_daemon *d);

/* Waits for the work queue. No callback follows. */
void dsp_daemon_close(struct dsp_daemon *d);

/* What the head must know of the daemon, apart from its number. Release it with dsp_message_free(). */
Dsp__ShardJoin *dsp_daemon_describe(const struct dsp_daemon *d);

/* Ignores a command of another incarnation, and fails for one that makes no sense. */
enum dsp_status dsp_daemon_execute(struct dsp_daemon *d, const Dsp__Command *command, struct dsp_stamp stamp,
                                   struct dsp_error *err);

/* Takes a piece of an item of the commit record, which the next `hold` is about. */
enum dsp_status dsp_daemon_take_item(struct dsp_daemon *d, const Dsp__UserState *piece,
                                     struct dsp_error *err);

/* The items of the commit record, which are to be sent ahead of the answer to a `recall`. */
const struct dsp_user_states *dsp_daemon_record(const struct dsp_daemon *d);

bool dsp_daemon_has_workers(const struct dsp_daemon *d);

/* For a daemon that has lost its head. It keeps its copies, since the next head may want them. */
void dsp_daemon_revoke_all(struct dsp_daemon *d);

/* The simulated world: virtual time, one stream of random numbers, and processes whose threads are fibers.
 *
 * A thread runs, in no time, until it waits. Nothing here reads a real clock or depends on an address, so a
 * seed decides all that happens. What a killed process held is never freed: seeds run in short-lived forks.
 */
#pragma once

#include <sys/queue.h>

#include "common/base.h"

typedef void sim_fn(void *context);

/* Time. */

/* Forgets every event, and starts the clock at 0. */
void sim_begin(uint64_t seed, bool tracing);
double sim_now_s(void);

/* Calls `fn` then, outside any process. Events of equal time keep their order. */
void sim_at(double time_s, sim_fn *fn, void *context);

/* Runs the next event. Returns false if there is none. */
bool sim_advance(void);

/* Chance. */

uint64_t sim_random(void);
unsigned sim_between(unsigned least, unsigned most);
bool sim_one_in(unsigned count);
double sim_span_s(double least_s, double most_s); /* As likely in one decade as in another. */
double sim_delay_s(double usual_s);               /* Up to `usual_s`, and now and then thirty times that. */

/* The usual delays of this run. */
extern struct sim_delays {
    double network_s, thread_s, disk_s;
} sim_delays;

/* Processes. */

struct sim_thread;
struct sim_resource;

struct sim_process {
    const char *name;
    unsigned node;    /* Its place in the network. */
    unsigned machine; /* Those with the same one can map each other's memory. */
    bool alive;
    bool is_given_up;       /* Another has been started in its place. */
    double frozen_until_s;  /* None of its threads runs before then. */
    double stalled_until_s; /* Only the first one does. */
    bool has_stalled, device_will_hang;

    sim_fn *on_sigterm; /* NULL while SIGTERM would kill it. */
    void *sigterm_context;
    struct sim_loop *loop;
    struct sim_socket *control;    /* Its control socket, or NULL. */
    struct sim_socket *connection; /* The last TCP connection that it opened, or NULL. */
    double connected_s;            /* When it did. */

    SLIST_HEAD(, sim_thread) threads;
    SLIST_HEAD(, sim_resource) resources;
};

/* NULL outside any. */
struct sim_process *sim_self(void);

/* Stops its threads wherever they are, the caller's too at its next wait, and drops its resources. */
void sim_kill(struct sim_process *p);

/* Ends a freeze or a stall early. */
void sim_thaw(struct sim_process *p);

/* Something that the operating system takes from a process when it dies. */
enum sim_resource_kind { SIM_TCP, SIM_PIPE, SIM_TRANSPORT };
void sim_add_resource(struct sim_process *p, enum sim_resource_kind kind, sim_fn *drop, void *thing);
void sim_visit_resources(struct sim_process *p, enum sim_resource_kind kind, sim_fn *visit);

/* Threads. */

struct sim_thread *sim_thread_start(struct sim_process *p, sim_fn *entry, void *context);
void sim_thread_join(struct sim_thread *t);

/* Whether the running thread is the one that its process began with. */
bool sim_is_first_thread(void);

/* Waits until `is_over` or the deadline, which may be INFINITY. Whoever makes it true must call sim_wake().
 */
void sim_wait(bool (*is_over)(void *context), void *context, double deadline_s);
void sim_wake(struct sim_process *p);
void sim_sleep(double seconds);

/* A place where the scheduler may take the processor away for a while. */
void sim_preempt(void);

/* Marks a moment at which a fault would hurt, by calling `sim_on_moment`. */
void sim_moment(void);
extern void (*sim_on_moment)(struct sim_process *busy);

/* The trace. */

/* A line of the trace, with the time and the running process. */
DSP_PRINTF(1) void sim_trace(const char *format, ...);

/* It is shown each warning in a daemon's log. */
extern void (*sim_on_warning)(const char *text);

/* Says which promise was broken, and ends the real process. */
__attribute__((noreturn)) DSP_PRINTF(1) void sim_fail(const char *format, ...);
#define SIM_CHECK(condition, ...) ((condition) ? (void)0 : sim_fail(__VA_ARGS__))

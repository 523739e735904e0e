#include "tests/sim/world/kernel.h"

#include <errno.h>
#include <math.h>
#include <stdarg.h>
#include <stdio.h>
#include <unistd.h>

#include "common/random.h"
#include "tests/device/emulator/fiber.h"

struct event {
    double time_s;
    uint64_t serial;
    sim_fn *fn;
    void *context;
};

struct sim_thread {
    SLIST_ENTRY(sim_thread) next;
    struct sim_process *process;
    struct fiber *fiber;
    sim_fn *entry;
    void *context;
    bool first, finished;
    bool suspended; /* It would run, if its process were not frozen or stalled. */

    double due_s; /* An event that comes before this is left over from an earlier wait. */
    bool (*is_over)(void *context);
    void *wait_context;
};

struct sim_resource {
    SLIST_ENTRY(sim_resource) next;
    enum sim_resource_kind kind;
    sim_fn *drop;
    void *thing;
};

static struct {
    double now_s;
    uint64_t random, serial;
    bool tracing;
    struct event *heap;
    size_t count, capacity;
    struct sim_thread *running;
} world;

struct sim_delays sim_delays;
void (*sim_on_moment)(struct sim_process *busy);

/* Time. */

void sim_begin(uint64_t seed, bool tracing)
{
    world.now_s = 0;
    world.count = 0;
    world.random = dsp_mix(seed);
    world.tracing = tracing;
}

double sim_now_s(void)
{
    return world.now_s;
}

static bool precedes(const struct event *a, const struct event *b)
{
    return a->time_s != b->time_s ? a->time_s < b->time_s : a->serial < b->serial;
}

void sim_at(double time_s, sim_fn *fn, void *context)
{
    struct event e = {fmax(time_s, world.now_s), world.serial++, fn, context};
    world.heap = dsp_reserve(world.heap, &world.capacity, world.count + 1, sizeof e);
    size_t at = world.count++;
    for (; at > 0 && precedes(&e, &world.heap[(at - 1) / 2]); at = (at - 1) / 2)
        world.heap[at] = world.heap[(at - 1) / 2];
    world.heap[at] = e;
}

bool sim_advance(void)
{
    if (world.count == 0)
        return false;
    struct event *heap = world.heap, first = heap[0], last = heap[--world.count];
    size_t at = 0;
    for (size_t child; (child = 2 * at + 1) < world.count; at = child) {
        child += child + 1 < world.count && precedes(&heap[child + 1], &heap[child]);
        if (!precedes(&heap[child], &last))
            break;
        heap[at] = heap[child];
    }
    heap[at] = last;
    world.now_s = first.time_s;
    first.fn(first.context);
    return true;
}

/* Chance. */

uint64_t sim_random(void)
{
    return dsp_random(&world.random);
}

unsigned sim_between(unsigned least, unsigned most)
{
    return least + (unsigned)(sim_random() % (most - least + 1));
}

bool sim_one_in(unsigned count)
{
    return sim_random() % count == 0;
}

double sim_span_s(double least_s, double most_s)
{
    return least_s * pow(most_s / least_s, dsp_random_unit(&world.random));
}

double sim_delay_s(double usual_s)
{
    double most_s = sim_one_in(32) ? 30 * usual_s : usual_s;
    return most_s * dsp_random_unit(&world.random);
}

/* Processes. */

struct sim_process *sim_self(void)
{
    return world.running ? world.running->process : NULL;
}

void sim_kill(struct sim_process *p)
{
    if (!p->alive)
        return;
    p->alive = false;
    struct sim_resource *h;
    SLIST_FOREACH(h, &p->resources, next)
    h->drop(h->thing);
}

void sim_add_resource(struct sim_process *p, enum sim_resource_kind kind, sim_fn *drop, void *thing)
{
    struct sim_resource *h = DSP_NEW(struct sim_resource);
    *h = (struct sim_resource){.kind = kind, .drop = drop, .thing = thing};
    SLIST_INSERT_HEAD(&p->resources, h, next);
}

void sim_visit_resources(struct sim_process *p, enum sim_resource_kind kind, sim_fn *visit)
{
    struct sim_resource *h;
    SLIST_FOREACH(h, &p->resources, next)
    if (h->kind == kind)
        visit(h->thing);
}

/* Threads. */

static void resume(void *thread)
{
    struct sim_thread *t = thread;
    const struct sim_process *p = t->process;
    if (!p->alive || world.now_s < t->due_s)
        return;
    double suspended_until_s = fmax(p->frozen_until_s, t->first ? 0 : p->stalled_until_s);
    t->suspended = world.now_s < suspended_until_s;
    if (t->suspended) {
        sim_at(t->due_s = suspended_until_s, resume, t);
        return;
    }
    t->due_s = INFINITY;
    t->is_over = NULL;
    world.running = t;
    fiber_resume(t->fiber);
    world.running = NULL;
}

void sim_thaw(struct sim_process *p)
{
    p->frozen_until_s = p->stalled_until_s = 0;
    struct sim_thread *t;
    SLIST_FOREACH(t, &p->threads, next)
    if (t->suspended)
        sim_at(t->due_s = world.now_s, resume, t);
}

static void run_thread(void)
{
    struct sim_thread *t = world.running;
    t->entry(t->context);
    t->finished = true;
    sim_wake(t->process);
    fiber_yield(t->fiber);
}

struct sim_thread *sim_thread_start(struct sim_process *p, sim_fn *entry, void *context)
{
    struct sim_thread *t = DSP_NEW(struct sim_thread);
    *t = (struct sim_thread){.process = p,
                             .fiber = fiber_new(run_thread),
                             .entry = entry,
                             .context = context,
                             .first = SLIST_EMPTY(&p->threads)};
    SLIST_INSERT_HEAD(&p->threads, t, next);
    sim_at(world.now_s, resume, t);
    return t;
}

bool sim_is_first_thread(void)
{
    return world.running->first;
}

static bool has_finished(void *thread)
{
    return ((struct sim_thread *)thread)->finished;
}

void sim_thread_join(struct sim_thread *t)
{
    sim_wait(has_finished, t, INFINITY);
}

void sim_wait(bool (*is_over)(void *context), void *context, double deadline_s)
{
    struct sim_thread *t = world.running;
    int own_errno = errno;
    while (world.now_s < deadline_s && !(is_over && is_over(context))) {
        t->is_over = is_over;
        t->wait_context = context;
        if (isfinite(t->due_s = deadline_s))
            sim_at(deadline_s, resume, t);
        fiber_yield(t->fiber);
    }
    errno = own_errno;
}

void sim_wake(struct sim_process *p)
{
    struct sim_thread *t;
    SLIST_FOREACH(t, &p->threads, next)
    {
        if (p->alive && t->is_over && t->is_over(t->wait_context)) {
            t->is_over = NULL;
            sim_at(t->due_s = world.now_s, resume, t);
        }
    }
}

void sim_sleep(double seconds)
{
    sim_wait(NULL, NULL, world.now_s + seconds);
}

/* A program's first thread has its event loop, which is seldom the slow one. */
void sim_preempt(void)
{
    if (sim_one_in(world.running->first ? 16 : 2))
        sim_sleep(sim_delay_s(sim_delays.thread_s));
}

void sim_moment(void)
{
    sim_on_moment(sim_self());
}

/* The trace. */

__attribute__((format(printf, 2, 0))) static void print_line(const char *level, const char *format,
                                                             va_list args)
{
    char text[1024];
    vsnprintf(text, sizeof text, format, args);
    dprintf(STDOUT_FILENO, "%11.6f  %-8s %s%s\n", world.now_s, sim_self() ? sim_self()->name : "*", level,
            text);
}

void sim_trace(const char *format, ...)
{
    if (!world.tracing)
        return;
    va_list args;
    va_start(args, format);
    print_line("", format, args);
    va_end(args);
}

void sim_fail(const char *format, ...)
{
    va_list args;
    va_start(args, format);
    print_line("BROKEN: ", format, args);
    va_end(args);
    _exit(1);
}

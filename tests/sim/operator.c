#include "tests/sim/operator.h"

#include <math.h>
#include <string.h>

#include "tests/sim/cluster.h"
#include "tests/sim/coverage.h"
#include "tests/sim/rates.h"
#include "tests/sim/world/pipe.h"

#define MOST_REQUESTS 6

struct client {
    struct sim_process *head;
    struct sim_socket *socket;
    struct sim_request requests[MOST_REQUESTS];
    unsigned count, answered;
    unsigned changes_end; /* The requests from here on change nothing. */
    bool waits_for_end, kills;
    size_t reply_size;
    char reply[16384];
};

static struct {
    const struct client *changer; /* The last one to send a change. */
    double resume_s;
    bool resuming;
} scripts;

void sim_operator_begin(void)
{
    memset(&scripts, 0, sizeof scripts);
}

/* Reading. */

/* The requests behind it do not come after the job's end after all, up to the next that waits for that. */
static void take_refused_stop(struct client *c)
{
    for (struct sim_request *r = c->requests + c->answered; r < c->requests + c->count; r++) {
        r->too_late = false;
        if (r->command == SIM_STOP || r->command == SIM_WAIT)
            return;
    }
}

static void take_reply(struct client *c)
{
    static const enum sim_kind kinds[] = {
        [SIM_STATUS] = SIM_OPERATOR_STATUS,  [SIM_CHECKPOINT] = SIM_OPERATOR_CHECKPOINT,
        [SIM_SET] = SIM_OPERATOR_SET,        [SIM_STOP] = SIM_OPERATOR_STOP,
        [SIM_DRAIN] = SIM_OPERATOR_DRAIN,    [SIM_PAUSE] = SIM_OPERATOR_PAUSE,
        [SIM_RESUME] = SIM_OPERATOR_RESUME,  [SIM_WAIT] = SIM_OPERATOR_WAIT,
        [SIM_UNKNOWN] = SIM_OPERATOR_UNKNOWN};
    SIM_CHECK(c->answered < c->count, "the operator has a reply too many: %s", c->reply);
    struct sim_request *r = &c->requests[c->answered];
    if (c->answered++ > 0) {
        r->step = r[-1].step;
        sim_count(SIM_PIPELINED);
    }
    if (!sim_request_on_reply(r, c->reply) && r->command != SIM_UNKNOWN) {
        if (r->command == SIM_STOP && !r->too_late)
            take_refused_stop(c);
        return;
    }
    sim_count(kinds[r->command]);
    if (c->kills && (r->command == SIM_SET || r->command == SIM_PAUSE) &&
        c->head == sim_cluster.slots[0].process) {
        sim_trace("FAULT: head is killed");
        sim_count(SIM_KILL_ON_CHANGE);
        sim_slot_kill(&sim_cluster.slots[0]);
    }
}

static void on_bytes(void *client, const char *bytes, size_t size)
{
    struct client *c = client;
    const struct sim_socket *far_end = c->socket->peer;
    SIM_CHECK(size > 0 || c->answered == c->count || far_end->bytes_read == 0 || !far_end->source.closed,
              "the head has read %u requests, and hung up after %u replies", c->count, c->answered);
    for (size_t i = 0; i < size; i++) {
        SIM_CHECK(c->reply_size < sizeof c->reply, "a reply has no end");
        c->reply[c->reply_size++] = bytes[i];
        if (bytes[i] == '\n') {
            c->reply[c->reply_size - 1] = '\0';
            c->reply_size = 0;
            take_reply(c);
        }
    }
}

/* Writing. */

/* Returns NULL if no head is listening. */
static struct client *open_client(void)
{
    struct sim_process *head = sim_cluster.slots[0].process;
    if (!head || !sim_pipe_is_listening(head))
        return NULL;
    struct client *c = DSP_NEW(struct client);
    c->head = head;
    c->socket = sim_pipe_connect(head, on_bytes, c);
    return c;
}

static bool may_change(const struct client *c)
{
    const struct client *other = scripts.changer;
    return !other || other == c || other->head != c->head || other->answered >= other->changes_end;
}

/* A stop may be refused, so it is not known whether a change behind it comes too late, unless a wait does. */
static bool is_behind_stop(const struct client *c)
{
    bool stops = false;
    for (const struct sim_request *r = c->requests; r < c->requests + c->count; r++) {
        if (r->command == SIM_WAIT)
            return false;
        stops |= r->command == SIM_STOP;
    }
    return stops;
}

/* A request that cannot be sent gives way to one for the status. */
static void add_request(struct client *c, enum sim_command command, unsigned worker)
{
    struct sim_request r = {command, .worker = worker, .too_late = c->waits_for_end};
    r.name = sim_cluster.slots[sim_job.daemons + worker].name;
    bool changes = command == SIM_SET || command == SIM_STOP || command == SIM_PAUSE || command == SIM_RESUME;
    if ((changes && (is_behind_stop(c) || !may_change(c))) ||
        (command == SIM_SET && (r.rate = sim_rates_propose()) == 0)) {
        r.command = SIM_STATUS;
    } else if (changes && !r.too_late) {
        scripts.changer = c;
        c->changes_end = c->count + 1;
    }
    c->waits_for_end |= r.command == SIM_STOP || r.command == SIM_WAIT;
    c->requests[c->count++] = r;
}

/* Most clients close their sending side, and still wait for the replies. */
static void send_requests(struct client *c)
{
    char text[MOST_REQUESTS * SIM_REQUEST_SIZE];
    size_t size = 0;
    for (unsigned i = 0; i < c->count; i++) {
        sim_request_send(&c->requests[i], text + size);
        size += strlen(text + size);
        text[size++] = '\n';
    }
    sim_socket_send(c->socket, text, size);
    if (!sim_one_in(4))
        sim_socket_shut(c->socket);
}

static void ask(enum sim_command command)
{
    struct client *c = open_client();
    if (!c)
        return;
    add_request(c, command, 0);
    send_requests(c);
}

void sim_operator_ask_status(void)
{
    ask(SIM_STATUS);
}

/* The operator asks until a head has acknowledged it. If the next head forgets that, the job never ends. */
static void keep_resuming(DSP_UNUSED void *unused)
{
    scripts.resuming = sim_job_may_be_paused() && !sim_cluster_has_finished();
    if (!scripts.resuming)
        return;
    if (sim_now_s() >= scripts.resume_s)
        ask(SIM_RESUME);
    sim_at(fmax(scripts.resume_s, sim_now_s() + sim_job.worker_timeout_s), keep_resuming, NULL);
}

void sim_operator_run(struct sim_script script)
{
    static const enum sim_command others[] = {
        SIM_STATUS, SIM_STATUS, SIM_CHECKPOINT, SIM_CHECKPOINT, SIM_SET,     SIM_SET, SIM_SET,
        SIM_SET,    SIM_PAUSE,  SIM_RESUME,     SIM_UNKNOWN,    SIM_UNKNOWN, SIM_WAIT};
    struct client *c = open_client();
    if (!c)
        return;
    c->kills = script.kills;
    unsigned count = sim_between(1, MOST_REQUESTS), place = sim_between(0, count - 1);
    for (unsigned i = 0; i < count; i++) {
        unsigned last_other =
            DSP_COUNT_OF(others) - (i < place ? 2 : 1); /* A wait would put off the command. */
        add_request(c, i == place ? script.command : others[sim_between(0, last_other)], script.worker);
    }
    send_requests(c);
    scripts.resume_s = script.resume_s;
    if (!scripts.resuming)
        sim_at(script.resume_s, keep_resuming, NULL);
    scripts.resuming = true;
}

#include "server/head/invitations.h"

#include "common/file.h"
#include "common/log.h"
#include "common/text.h"

#define FILE_LIMIT (4 << 20)

const struct dsp_guest *dsp_invitations_find(const struct dsp_invitations *all, uint64_t number)
{
    for (size_t i = 0; i < all->count; i++)
        if (all->items[i].invitation == number)
            return &all->items[i];
    return NULL;
}

static struct dsp_guest *find_name(const struct dsp_invitations *all, const char *name)
{
    for (size_t i = 0; i < all->count; i++)
        if (strcmp(all->items[i].name, name) == 0)
            return &all->items[i];
    return NULL;
}

/* A slash comes between a guest's name and that of one of its workers. */
static enum dsp_status append(struct dsp_invitations *all, const char *name, uint64_t number,
                              struct dsp_error *err)
{
    if (!name[0] || strlen(name) >= DSP_GUEST_NAME_SIZE || !dsp_text_is_plain(name) || strchr(name, '/'))
        return dsp_fail(err, DSP_ERR_INPUT, "a guest's name is 1 to %d bytes of plain text, without a slash",
                        DSP_GUEST_NAME_SIZE - 1);
    if (all->count == DSP_MAX_INVITATIONS)
        return dsp_fail(err, DSP_ERR_INPUT, "the job has %d invitations, which is the limit",
                        DSP_MAX_INVITATIONS);
    all->items = dsp_reserve(all->items, &all->capacity, all->count + 1, sizeof *all->items);
    struct dsp_guest *added = &all->items[all->count++];
    added->invitation = number;
    snprintf(added->name, sizeof added->name, "%s", name);
    return DSP_OK;
}

/* Reading. */

static enum dsp_status decode(struct dsp_invitations *all, const char *text, struct dsp_error *err)
{
    json_error_t fault;
    json_auto_t *file = json_loads(text, JSON_REJECT_DUPLICATES, &fault);
    json_t *guests, *value;
    int port;
    if (!file || json_unpack_ex(file, &fault, 0, "{si so}", "port", &port, "guests", &guests) != 0)
        return dsp_fail(err, DSP_ERR_INPUT, "%s", fault.text);
    all->port = (uint16_t)port;
    const char *name;
    json_object_foreach(guests, name, value) {
        uint64_t number = json_is_string(value) ? strtoull(json_string_value(value), NULL, 16) : 0;
        if (number == 0)
            return dsp_fail(err, DSP_ERR_INPUT, "'%.100s' has no number", name);
        DSP_TRY(append(all, name, number, err));
    }
    return DSP_OK;
}

enum dsp_status dsp_invitations_read(struct dsp_invitations *all, struct dsp_error *err)
{
    DSP_AUTOFREE char *path = dsp_format("%s/" DSP_INVITATIONS_FILE, all->dir->path), *text = NULL;
    if (access(path, F_OK) != 0)
        return DSP_OK;
    DSP_TRY(dsp_file_read(path, FILE_LIMIT, &text, NULL, err));
    return decode(all, text, err) == DSP_OK
               ? DSP_OK
               : dsp_wrap(err, "%s is damaged, and removing it would revoke every invitation", path);
}

static bool is_free(const union dsp_address *a)
{
    int fd = socket(a->any.sa_family, SOCK_STREAM | SOCK_CLOEXEC, 0);
    setsockopt(fd, SOL_SOCKET, SO_REUSEADDR, &(int){1}, sizeof(int));
    bool is_bound = bind(fd, &a->any, dsp_address_size(a)) == 0;
    close(fd);
    return is_bound;
}

void dsp_invitations_keep_port(const struct dsp_invitations *all, union dsp_address *listen)
{
    if (all->count == 0 || all->port == 0 || listen->any.sa_family == AF_UNIX)
        return;
    union dsp_address kept = *listen;
    *(kept.any.sa_family == AF_INET6 ? &kept.v6.sin6_port : &kept.v4.sin_port) = htons(all->port);
    if (dsp_address_port(listen) == 0 && is_free(&kept))
        *listen = kept;
    if (dsp_address_port(listen) != all->port)
        dsp_warn("the job's guests were invited when the head had port %u; unless that is forwarded here, "
                 "dsctl invite must give them the new address",
                 all->port);
}

/* Changing. */

struct write {
    struct dsp_invitations *all;
    uint64_t changes;
    char *path, *text;
    struct dsp_error error;
};

static void write_file(void *context)
{
    struct write *w = context;
    dsp_file_write(w->path, 0600, w->text, &w->error);
}

static void on_written(void *context)
{
    DSP_AUTOFREE struct write *w = context;
    free(w->path);
    free(w->text);
    if (w->error.code == DSP_OK)
        w->all->written = w->changes;
    else
        dsp_error_prefix(&w->error, "the change would not outlast this head, so try it again");
    dsp_events_deliver(w->all->events, (struct dsp_head_event){DSP_HEAD_INVITATIONS_WRITTEN,
                                                               .number = w->changes, .error = &w->error});
}

static void save(struct dsp_invitations *all)
{
    json_t *guests = json_object();
    for (const struct dsp_guest *g = all->items; g < all->items + all->count; g++)
        json_object_set_new(guests, g->name, json_sprintf("%016" PRIx64, g->invitation));
    json_auto_t *file = json_pack("{si so}", "port", all->port, "guests", guests);
    struct write w = {all, ++all->changes, dsp_job_dir_file(all->dir, DSP_INVITATIONS_FILE),
                      .text = json_dumps(file, JSON_INDENT(1))};
    dsp_work_queue_submit(all->disk, write_file, on_written, dsp_duplicate(&w, sizeof w));
}

enum dsp_status dsp_invitations_add(struct dsp_invitations *all, const char *name, uint64_t *number,
                                    struct dsp_error *err)
{
    const struct dsp_guest *known = find_name(all, name);
    *number = known ? known->invitation : dsp_secret_number();
    if (!known)
        DSP_TRY(append(all, name, *number, err));
    save(all);
    return DSP_OK;
}

/* A name that is unknown may be one whose revocation has failed to be written. */
enum dsp_status dsp_invitations_revoke(struct dsp_invitations *all, const char *name, uint64_t *number,
                                       struct dsp_error *err)
{
    struct dsp_guest *known = find_name(all, name);
    if (!known && all->written == all->changes)
        return dsp_fail(err, DSP_ERR_INPUT, "the job has no invitation for '%.200s'", name);
    *number = known ? known->invitation : 0;
    if (known)
        memmove(known, known + 1, (size_t)(all->items + --all->count - known) * sizeof *known);
    save(all);
    return DSP_OK;
}

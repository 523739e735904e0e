#include "proto/address.h"

#include <arpa/inet.h>
#include <arpa/nameser.h>
#include <fcntl.h>
#include <ifaddrs.h>
#include <netdb.h>

#include "proto/key.h"

#define LOCAL_PREFIX "dsparam-"

static bool is_port(const char *text)
{
    size_t digits = strspn(text, "0123456789");
    return digits > 0 && digits <= 5 && !text[digits] && strtol(text, NULL, 10) <= UINT16_MAX;
}

union dsp_address dsp_address_local(uint64_t number)
{
    union dsp_address a = {.local.sun_family = AF_UNIX};
    snprintf(a.local.sun_path + 1, sizeof a.local.sun_path - 1, LOCAL_PREFIX "%016" PRIx64, number);
    return a;
}

static bool parse_local(const char *text, union dsp_address *out)
{
    size_t prefix = strlen("@" LOCAL_PREFIX);
    if (strncmp(text, "@" LOCAL_PREFIX, prefix) != 0)
        return false;
    *out = dsp_address_local(strtoull(text + prefix, NULL, 16));
    return strcmp(dsp_address_text(out).text, text) == 0;
}

static enum dsp_status find_port(const char *text, const char **colon, struct dsp_error *err)
{
    *colon = strrchr(text, ':');
    if (!*colon || *colon == text || !is_port(*colon + 1))
        return dsp_fail(err, DSP_ERR_INPUT, "'%s' is not HOST:PORT, with a port up to 65535", text);
    return DSP_OK;
}

enum dsp_status dsp_address_check_public(const char *text, struct dsp_error *err)
{
    static const char allowed[] = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789.-_:[]";
    const char *colon;
    DSP_TRY(find_port(text, &colon, err));
    size_t host_size = (size_t)(colon - text);
    if (text[strspn(text, allowed)] || host_size > NS_MAXCDNAME)
        return dsp_fail(err, DSP_ERR_INPUT, "'%.300s' has no host's name or address before its port", text);
    if (strtol(colon + 1, NULL, 10) == 0 || strspn(text, "0.:[]") >= host_size)
        return dsp_fail(err, DSP_ERR_INPUT, "'%s' is an address to listen on, and not one to connect to",
                        text);
    return DSP_OK;
}

enum dsp_status dsp_address_resolve(const char *text, union dsp_address *out, struct dsp_error *err)
{
    const char *colon;
    if (parse_local(text, out))
        return DSP_OK;
    DSP_TRY(find_port(text, &colon, err));
    int bracket = text[0] == '[' && colon[-1] == ']';
    char host[NI_MAXHOST];
    snprintf(host, sizeof host, "%.*s", (int)(colon - text) - 2 * bracket, text + bracket);

    struct addrinfo hints = {.ai_socktype = SOCK_STREAM, .ai_flags = AI_NUMERICSERV}, *found;
    int fault = getaddrinfo(host, colon + 1, &hints, &found);
    if (fault)
        return dsp_fail(err, DSP_ERR_LOST, "cannot find the host '%s': %s", host, gai_strerror(fault));

    /* IPv4 is preferred, so that both ends make the same choice for a name that has both. */
    const struct addrinfo *chosen = found;
    for (const struct addrinfo *i = found; chosen->ai_family != AF_INET && i->ai_next; i = i->ai_next)
        if (i->ai_next->ai_family == AF_INET)
            chosen = i->ai_next;
    *out = (union dsp_address){0};
    memcpy(out, chosen->ai_addr, DSP_MIN(chosen->ai_addrlen, sizeof *out));
    freeaddrinfo(found);
    return DSP_OK;
}

socklen_t dsp_address_size(const union dsp_address *a)
{
    if (a->any.sa_family == AF_UNIX)
        return (socklen_t)(offsetof(struct sockaddr_un, sun_path) + 1 + strlen(a->local.sun_path + 1));
    return a->any.sa_family == AF_INET6 ? sizeof a->v6 : sizeof a->v4;
}

uint16_t dsp_address_port(const union dsp_address *a)
{
    if (a->any.sa_family == AF_UNIX)
        return 0;
    return ntohs(a->any.sa_family == AF_INET6 ? a->v6.sin6_port : a->v4.sin_port);
}

struct dsp_address_text dsp_address_text(const union dsp_address *a)
{
    struct dsp_address_text out = {"a local socket"}; /* One that connects has no name. */
    if (a->any.sa_family == AF_UNIX) {
        if (!a->local.sun_path[0] && a->local.sun_path[1])
            snprintf(out.text, sizeof out.text, "@%.62s", a->local.sun_path + 1);
        return out;
    }
    bool v6 = a->any.sa_family == AF_INET6;
    char host[INET6_ADDRSTRLEN] = "?";
    inet_ntop(a->any.sa_family, v6 ? (const void *)&a->v6.sin6_addr : &a->v4.sin_addr, host, sizeof host);
    snprintf(out.text, sizeof out.text, v6 ? "[%s]:%u" : "%s:%u", host, dsp_address_port(a));
    return out;
}

bool dsp_address_is_wildcard(const union dsp_address *a)
{
    return a->any.sa_family == AF_INET6 ? IN6_IS_ADDR_UNSPECIFIED(&a->v6.sin6_addr)
                                        : a->any.sa_family == AF_INET && a->v4.sin_addr.s_addr == 0;
}

bool dsp_address_is_loopback(const union dsp_address *a)
{
    if (a->any.sa_family == AF_INET6)
        return IN6_IS_ADDR_LOOPBACK(&a->v6.sin6_addr);
    return a->any.sa_family == AF_UNIX || ntohl(a->v4.sin_addr.s_addr) >> IN_CLASSA_NSHIFT == IN_LOOPBACKNET;
}

static bool same_host(const union dsp_address *a, const union dsp_address *b)
{
    if (a->any.sa_family != b->any.sa_family)
        return false;
    if (a->any.sa_family == AF_INET6)
        return IN6_ARE_ADDR_EQUAL(&a->v6.sin6_addr, &b->v6.sin6_addr);
    return a->v4.sin_addr.s_addr == b->v4.sin_addr.s_addr;
}

enum dsp_status dsp_address_interface(const union dsp_address *a, char name[IF_NAMESIZE],
                                      struct dsp_error *err)
{
    struct ifaddrs *all;
    if (getifaddrs(&all) != 0)
        return dsp_fail(err, DSP_ERR_SYSTEM, "cannot list the network interfaces: %m");
    name[0] = '\0';
    for (const struct ifaddrs *i = all; i && !name[0]; i = i->ifa_next) {
        bool has_it = dsp_address_is_loopback(a)
                          ? i->ifa_flags & IFF_LOOPBACK
                          : i->ifa_addr && same_host(a, (union dsp_address *)i->ifa_addr);
        if (has_it && i->ifa_flags & IFF_UP) /* An alias such as eth0:1 belongs to eth0. */
            snprintf(name, IF_NAMESIZE, "%.*s", (int)strcspn(i->ifa_name, ":"), i->ifa_name);
    }
    freeifaddrs(all);
    if (!name[0] && dsp_address_is_loopback(a))
        return dsp_fail(err, DSP_ERR_LOST, "the loopback interface is down");
    if (!name[0])
        return dsp_fail(err, DSP_ERR_LOST, "no network interface that is up has the address %s",
                        dsp_address_text(a).text);
    return DSP_OK;
}

/* Interfaces that cannot be listed may still work. */
union dsp_address dsp_address_default(void)
{
    union dsp_address loopback = {.v4 = {.sin_family = AF_INET, .sin_addr.s_addr = htonl(INADDR_LOOPBACK)}};
    char interface[IF_NAMESIZE];
    bool down = dsp_address_interface(&loopback, interface, &(struct dsp_error){0}) == DSP_ERR_LOST;
    return down ? dsp_address_local(dsp_secret_number()) : loopback;
}

/* Replaces the wildcard in `a`, if some interface leads away from this host. */
static bool find_outer_address(union dsp_address *a)
{
    struct ifaddrs *all;
    if (getifaddrs(&all) != 0)
        return false;
    for (const struct ifaddrs *i = all; i && dsp_address_is_wildcard(a); i = i->ifa_next) {
        const union dsp_address *own = (union dsp_address *)i->ifa_addr;
        if (!own || own->any.sa_family != a->any.sa_family || !(i->ifa_flags & IFF_RUNNING) ||
            i->ifa_flags & IFF_LOOPBACK)
            continue;
        if (own->any.sa_family == AF_INET)
            a->v4.sin_addr = own->v4.sin_addr;
        else if (!IN6_IS_ADDR_LINKLOCAL(&own->v6.sin6_addr))
            a->v6.sin6_addr = own->v6.sin6_addr;
    }
    freeifaddrs(all);
    return !dsp_address_is_wildcard(a);
}

char *dsp_address_for_others(const union dsp_address *a)
{
    char host[HOST_NAME_MAX + 1];
    if (!dsp_address_is_wildcard(a) || gethostname(host, sizeof host) != 0)
        return dsp_strdup(dsp_address_text(a).text);

    char *by_name = dsp_format("%s:%u", host, dsp_address_port(a));
    union dsp_address named, outer = *a;
    bool leads_here = dsp_address_resolve(by_name, &named, &(struct dsp_error){0}) == DSP_OK &&
                      !dsp_address_is_loopback(&named);
    if (leads_here || !find_outer_address(&outer))
        return by_name;
    free(by_name);
    return dsp_strdup(dsp_address_text(&outer).text);
}

int dsp_local_socket_attach(int fd, const char *path, bool listening)
{
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    size_t length = (size_t)snprintf(address.sun_path, sizeof address.sun_path, "%s", path);
    const char *slash = strrchr(path, '/');
    int directory = -1;
    if (length >= sizeof address.sun_path && slash) {
        DSP_AUTOFREE char *parent = dsp_format("%.*s/", (int)(slash - path), path);
        directory = open(parent, O_PATH | O_DIRECTORY | O_CLOEXEC);
        if (directory < 0)
            return errno;
        length = (size_t)snprintf(address.sun_path, sizeof address.sun_path, "/proc/self/fd/%d%s", directory,
                                  slash);
    }

    int fault = ENAMETOOLONG;
    if (length < sizeof address.sun_path) {
        const struct sockaddr *any = (const struct sockaddr *)&address;
        fault =
            (listening ? bind(fd, any, sizeof address) : connect(fd, any, sizeof address)) == 0 ? 0 : errno;
    }
    if (directory >= 0)
        close(directory);
    return fault;
}

/* Network addresses, as HOST:PORT or [IPV6]:PORT, and paths of local sockets.
 *
 * An address may also be local: @NAME is a Unix socket with an abstract name. Like loopback, it reaches only
 * one network namespace, but it needs no interface. */
#pragma once

#include <net/if.h>
#include <netinet/in.h>
#include <sys/un.h>

#include "common/error.h"

union dsp_address {
    struct sockaddr any;
    struct sockaddr_in v4;
    struct sockaddr_in6 v6;
    struct sockaddr_un local;
};

struct dsp_address_text {
    char text[64];
};

/* May block on a name server. Bad syntax is DSP_ERR_INPUT; a name that is not found is DSP_ERR_LOST. */
enum dsp_status dsp_address_resolve(const char *text, union dsp_address *out, struct dsp_error *err);

/* Whether others could connect to a HOST:PORT, as far as its text shows. It asks no name server. */
enum dsp_status dsp_address_check_public(const char *text, struct dsp_error *err);

/* The local address @dsparam-NUMBER. */
union dsp_address dsp_address_local(uint64_t number);

/* Where a head listens unless it is told: a free port of loopback, or a local address if that is down. */
union dsp_address dsp_address_default(void);

struct dsp_address_text dsp_address_text(const union dsp_address *a);
socklen_t dsp_address_size(const union dsp_address *a); /* For bind() and connect(). */
uint16_t dsp_address_port(const union dsp_address *a);  /* 0 for a local one. */
bool dsp_address_is_wildcard(const union dsp_address *a);
bool dsp_address_is_loopback(const union dsp_address *a); /* Or local. */

/* Finds the interface that is up and has this address of ours. DSP_ERR_LOST means that there is none. */
enum dsp_status dsp_address_interface(const union dsp_address *a, char name[IF_NAMESIZE],
                                      struct dsp_error *err);

/* What other hosts should connect to, as HOST:PORT, for a socket that listens on `a`. For a wildcard, that is
 * this host's name; or if the name leads only to loopback, as Debian has it, the first address of an
 * interface that is up. May block on a name server. Release it with free(). */
char *dsp_address_for_others(const union dsp_address *a);

/* Calls bind() or connect() on a local socket, even if `path` is too long for a sockaddr_un. Returns 0 or an
 * errno. */
int dsp_local_socket_attach(int fd, const char *path, bool listening);

#include "proto/long_link.h"

#include <linux/tcp.h>
#include <netinet/in.h>

#include "common/file.h"

/* The unsent bytes last for this long, so that the link stays busy while our thread waits for a core. */
#define UNSENT_S 0.02
#define LEAST_UNSENT (16 << 10)

/* A peer that takes nothing for this long is dropped, even if it goes on sending. */
#define STALL_MS (10 * 60 * 1000)

static bool set(int fd, int level, int option, int value)
{
    return setsockopt(fd, level, option, &value, sizeof value) == 0;
}

/* The last number in a file of /proc/sys/net, or 0. */
static long read_limit(const char *name)
{
    DSP_AUTOFREE char *path = dsp_format("/proc/sys/net/%s", name), *text = NULL;
    if (dsp_file_read(path, 256, &text, NULL, &(struct dsp_error){0}) != DSP_OK)
        return 0;
    const char *last = strrchr(text, '\t');
    return strtol(last ? last : text, NULL, 10);
}

/* A size that is set by hand ends the kernel's own tuning, so that is done only where it gives more. Root may
 * pass the system's limit. The kernel doubles what it is given. */
static bool enlarge(int fd, int option, int forced_option, const char *tuned_limit, const char *limit)
{
    long tuned = read_limit(tuned_limit);
    return tuned < DSP_LONG_LINK_WINDOW &&
           (set(fd, SOL_SOCKET, forced_option, DSP_LONG_LINK_WINDOW / 2) ||
            (2 * read_limit(limit) > tuned && set(fd, SOL_SOCKET, option, DSP_LONG_LINK_WINDOW / 2)));
}

/* BBR keeps the routers' queues short, and does not begin each step's transfer slowly. */
struct dsp_long_link dsp_long_link_tune(int fd)
{
    enlarge(fd, SO_SNDBUF, SO_SNDBUFFORCE, "ipv4/tcp_wmem", "core/wmem_max");
    if (enlarge(fd, SO_RCVBUF, SO_RCVBUFFORCE, "ipv4/tcp_rmem", "core/rmem_max"))
        set(fd, IPPROTO_TCP, TCP_WINDOW_CLAMP, DSP_LONG_LINK_WINDOW); /* It was set on connecting. */
    setsockopt(fd, IPPROTO_TCP, TCP_CONGESTION, "bbr", strlen("bbr"));
    set(fd, IPPROTO_TCP, TCP_USER_TIMEOUT, STALL_MS);
    return (struct dsp_long_link){fd, 0};
}

void dsp_long_link_adapt(struct dsp_long_link *link)
{
    if (dsp_now_s() < link->due_s)
        return;
    link->due_s = dsp_now_s() + UNSENT_S;
    struct tcp_info info = {0};
    getsockopt(link->fd, IPPROTO_TCP, TCP_INFO, &info, &(socklen_t){sizeof info});
    double bytes = fmin((double)info.tcpi_delivery_rate * UNSENT_S, DSP_LONG_LINK_WINDOW);
    set(link->fd, IPPROTO_TCP, TCP_NOTSENT_LOWAT, (int)fmax(bytes, LEAST_UNSENT));
}

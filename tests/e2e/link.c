/* Usage: link BITS_PER_SECOND ONE_WAY_SECONDS [CAPTURE_FILE]
 *
 * A long link for tests and benchmarks, which needs no netem in the kernel. It makes the devices wan0 and
 * wan1, and passes packets between them at that rate and with that delay. Like a router, it queues a round
 * trip's worth and drops the rest. The capture has every packet's bytes, one after another. */
#include <fcntl.h>
#include <linux/if.h>
#include <linux/if_tun.h>
#include <linux/virtio_net.h>
#include <poll.h>
#include <sys/ioctl.h>
#include <sys/queue.h>

#include "common/file.h"

#define LEAST_QUEUE_BYTES (256 << 10)
#define HEADER_BYTES                                                                       \
    52 /* Of IP and TCP, which each segment of a large packet would repeat on a real link. \
        */

struct packet {
    STAILQ_ENTRY(packet) next;
    double due_s;
    size_t size;
    uint8_t bytes[];
};

struct direction {
    int from, to;
    double busy_until_s;
    STAILQ_HEAD(, packet) packets;
};

static double bytes_per_s, delay_s;
static int capture = -1;

/* The kernel leaves large packets whole, or one core could not pass a gigabit. */
static int make_device(const char *name)
{
    struct ifreq request = {.ifr_flags = IFF_TUN | IFF_NO_PI | IFF_VNET_HDR};
    snprintf(request.ifr_name, sizeof request.ifr_name, "%s", name);
    int fd = open("/dev/net/tun", O_RDWR | O_NONBLOCK);
    bool made = fd >= 0 && ioctl(fd, TUNSETIFF, &request) == 0 &&
                ioctl(fd, TUNSETOFFLOAD, TUN_F_CSUM | TUN_F_TSO4) == 0;
    DSP_ASSERT(made);
    return fd;
}

static double size_on_wire(const uint8_t *bytes, size_t size)
{
    struct virtio_net_hdr header;
    memcpy(&header, bytes, sizeof header);
    size -= sizeof header;
    size_t segments = header.gso_size ? dsp_ceil_div(size - HEADER_BYTES, header.gso_size) : 1;
    return (double)(size + (segments - 1) * HEADER_BYTES);
}

static void take_packets(struct direction *d)
{
    static uint8_t bytes[sizeof(struct virtio_net_hdr) + UINT16_MAX];
    for (ssize_t size; (size = read(d->from, bytes, sizeof bytes)) > 0;) {
        double now_s = dsp_now_s();
        if (d->busy_until_s - now_s > fmax(2 * delay_s, LEAST_QUEUE_BYTES / bytes_per_s))
            continue;
        d->busy_until_s = fmax(d->busy_until_s, now_s) + size_on_wire(bytes, (size_t)size) / bytes_per_s;
        struct packet *p = dsp_reserve(NULL, &(size_t){0}, sizeof *p + (size_t)size, 1);
        *p = (struct packet){.due_s = d->busy_until_s + delay_s, .size = (size_t)size};
        memcpy(p->bytes, bytes, p->size);
        STAILQ_INSERT_TAIL(&d->packets, p, next);
        if (capture >= 0)
            dsp_write_all(capture, p->bytes, p->size);
    }
}

/* Returns when the next one is due. A device that is down loses them. */
static double deliver_packets(struct direction *d)
{
    struct packet *p;
    while ((p = STAILQ_FIRST(&d->packets)) && p->due_s <= dsp_now_s()) {
        dsp_write_all(d->to, p->bytes, p->size);
        STAILQ_REMOVE_HEAD(&d->packets, next);
        free(p);
    }
    return p ? p->due_s : dsp_now_s() + 1;
}

int main(int argc, char **argv)
{
    DSP_ASSERT(argc == 3 || argc == 4);
    bytes_per_s = strtod(argv[1], NULL) / 8;
    delay_s = strtod(argv[2], NULL);
    capture = argc == 4 ? open(argv[3], O_WRONLY | O_CREAT | O_TRUNC, 0600) : -1;
    int a = make_device("wan0"), b = make_device("wan1");
    struct direction there = {a, b, .packets = STAILQ_HEAD_INITIALIZER(there.packets)},
                     back = {b, a, .packets = STAILQ_HEAD_INITIALIZER(back.packets)};
    puts("ready");
    fflush(stdout);
    for (struct pollfd fds[] = {{a, POLLIN, 0}, {b, POLLIN, 0}};;) {
        double wait_s = fmin(deliver_packets(&there), deliver_packets(&back)) - dsp_now_s();
        poll(fds, DSP_COUNT_OF(fds), (int)fmax(ceil(1000 * wait_s), 0));
        take_packets(&there);
        take_packets(&back);
    }
}

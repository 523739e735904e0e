#include "common/base.h"

void dsp_panic(const char *file, int line, const char *what)
{
    dprintf(2, "dsparam: internal error at %s:%d: %s\n", file, line, what);
    abort();
}

static void *allocated(void *memory)
{
    if (!memory)
        dsp_panic(__FILE__, __LINE__, "out of memory");
    return memory;
}

void *dsp_alloc(size_t count, size_t size)
{
    return allocated(count && size ? calloc(count, size) : calloc(1, 1));
}

void *dsp_duplicate(const void *from, size_t size)
{
    void *to = dsp_alloc(1, size);
    return size ? memcpy(to, from, size) : to;
}

char *dsp_strdup(const char *text)
{
    return dsp_duplicate(text, strlen(text) + 1);
}

char *dsp_format(const char *format, ...)
{
    va_list args;
    va_start(args, format);
    char *text;
    int length = vasprintf(&text, format, args);
    va_end(args);
    return allocated(length < 0 ? NULL : text);
}

void *dsp_reserve(void *items, size_t *capacity, size_t count, size_t size)
{
    if (items && count <= *capacity)
        return items;
    *capacity = DSP_MAX(count, 2 * *capacity + 4);
    return allocated(reallocarray(items, *capacity, size));
}

double dsp_now_s(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + 1e-9 * (double)now.tv_nsec;
}

sigset_t dsp_signals_block(void)
{
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    return before;
}

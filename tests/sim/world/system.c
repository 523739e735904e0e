/* The rest of what a process takes from its operating system. The linker sends calls of `name` to
 * `__wrap_name`. */
#include <math.h>
#include <sodium.h>
#include <stdarg.h>
#include <stdio.h>
#include <time.h>
#include <unistd.h>

#include "common/log.h"
#include "tests/sim/world/kernel.h"

#define UPTIME_S 1000

__typeof__(dsp_now_s) __wrap_dsp_now_s;
double __wrap_dsp_now_s(void)
{
    return UPTIME_S + sim_now_s();
}

__typeof__(clock_gettime) __wrap_clock_gettime;
int __wrap_clock_gettime(DSP_UNUSED clockid_t clock, struct timespec *now)
{
    double seconds = __wrap_dsp_now_s();
    *now = (struct timespec){(time_t)seconds, (long)(fmod(seconds, 1) * 1e9)};
    return 0;
}

__typeof__(randombytes_buf) __wrap_randombytes_buf;
void __wrap_randombytes_buf(void *buffer, size_t size)
{
    for (size_t i = 0; i < size; i++)
        ((uint8_t *)buffer)[i] = (uint8_t)sim_random();
}

__typeof__(usleep) __wrap_usleep;
int __wrap_usleep(useconds_t microseconds)
{
    sim_sleep(microseconds / 1e6);
    return 0;
}

/* common/log.h. */

void (*sim_on_warning)(const char *text);

void dsp_log_name(DSP_UNUSED const char *name)
{
}

void dsp_log_up_to(DSP_UNUSED enum dsp_log_level level)
{
}

void dsp_log_at(enum dsp_log_level level, const char *format, ...)
{
    if (level == DSP_LOG_DEBUG)
        return;
    char text[1024];
    va_list args;
    va_start(args, format);
    vsnprintf(text, sizeof text, format, args);
    va_end(args);
    if (level == DSP_LOG_WARNING)
        sim_on_warning(text);
    sim_trace("%s%s", level == DSP_LOG_WARNING ? "warning: " : "", text);
}

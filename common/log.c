#include "common/log.h"

#include "common/text.h"

static const char *speaker = "dsparam";
static enum dsp_log_level last_level = DSP_LOG_INFO;

void dsp_log_up_to(enum dsp_log_level level)
{
    last_level = level;
}

void dsp_log_name(const char *name)
{
    speaker = name;
}

void dsp_log_at(enum dsp_log_level level, const char *format, ...)
{
    static const char *const marks[] = {"error: ", "warning: ", "", "debug: "};
    if (level > last_level)
        return;
    char raw[4096], plain[4096], clock[16];
    va_list args;
    va_start(args, format);
    vsnprintf(raw, sizeof raw, format, args);
    va_end(args);
    dsp_text_escape(plain, sizeof plain, raw);

    time_t now = time(NULL);
    struct tm local;
    strftime(clock, sizeof clock, "%T", localtime_r(&now, &local));
    fprintf(stderr, "%s %s: %s%s\n", clock, speaker, marks[level], plain);
}

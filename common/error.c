#include "common/error.h"

#include "common/text.h"

struct dsp_error *dsp_error_set(struct dsp_error *err, enum dsp_status code, const char *format, ...)
{
    char text[sizeof err->text];
    va_list args;
    va_start(args, format);
    vsnprintf(text, sizeof text, format, args);
    va_end(args);
    err->code = code;
    dsp_text_escape(err->text, sizeof err->text, text);
    return err;
}

void dsp_error_prefix(struct dsp_error *err, const char *format, ...)
{
    char context[sizeof err->text];
    va_list args;
    va_start(args, format);
    vsnprintf(context, sizeof context, format, args);
    va_end(args);
    dsp_error_set(err, err->code, "%s: %s", context, err->text);
}

/* The input is what a guest's user gives as an invitation. */
#include "proto/invitation.h"
#include "tests/fuzz/fuzz.h"

void fuzz(struct fuzz_input in)
{
    DSP_AUTOFREE char *text = fuzz_text(in);
    struct dsp_invitation read;
    struct dsp_error err = {0};
    if (!fuzz_ok(dsp_invitation_parse(text, &read, &err), &err))
        return;
    DSP_AUTOFREE char *line = dsp_invitation_format(&read.key, read.address);
    DSP_ASSERT(read.key.invitation != 0 && strstr(text, line));
}

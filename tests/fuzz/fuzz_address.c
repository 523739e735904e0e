/* The input is HOST:PORT, or a local address. */
#include <netdb.h>

#include "proto/address.h"
#include "tests/fuzz/fuzz.h"

typedef int lookup_fn(const char *host, const char *port, const struct addrinfo *hints,
                      struct addrinfo **out);
lookup_fn __real_getaddrinfo, __wrap_getaddrinfo;

/* The linker puts this in the way, so that no input reaches a name server. */
int __wrap_getaddrinfo(const char *host, const char *port, const struct addrinfo *hints,
                       struct addrinfo **out)
{
    struct addrinfo numeric = *hints;
    numeric.ai_flags |= AI_NUMERICHOST;
    return __real_getaddrinfo(host, port, &numeric, out);
}

void fuzz(struct fuzz_input in)
{
    char *text = fuzz_text(in);
    union dsp_address address, again;
    struct dsp_error err = {0};
    if (fuzz_ok(dsp_address_resolve(text, &address, &err), &err)) {
        const char *colon = strrchr(text, ':');
        DSP_ASSERT(!colon == (address.any.sa_family == AF_UNIX));
        DSP_ASSERT(dsp_address_port(&address) == (colon ? strtoul(colon + 1, NULL, 10) : 0));

        /* The daemon writes this in the job directory, for its clients to read. */
        struct dsp_address_text written = dsp_address_text(&address);
        DSP_ASSERT(dsp_address_resolve(written.text, &again, &err) == DSP_OK);
        DSP_ASSERT(strcmp(written.text, dsp_address_text(&again).text) == 0);
    }
    free(text);
}

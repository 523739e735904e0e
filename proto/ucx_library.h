/* The UCX library: loading it, and which other copies of it this one can talk to.
 *
 * It is loaded by hand because it acts as soon as it is loaded: it patches mmap() and takes over SIGHUP and
 * SIGSEGV unless the environment says otherwise by then. A library has no other way to get there first.
 *
 * The self-contained wheel bundles a copy that speaks only TCP, and DSPARAM_UCX=system chooses the system's
 * instead. Every other build has only the system's, which in a Python from conda is that of its environment.
 */
#pragma once

#include <ucp/api/ucp.h>

#include "common/error.h"

#define DSP_UCX_TCP_SEGMENT_SIZE "256k"

/* clang-format off */
#define DSP_UCX_CALLS(X) \
    X(get_version) X(config_read) X(config_modify) X(config_release) X(init_version) X(cleanup) \
    X(context_query) X(mem_map) X(mem_unmap) \
    X(worker_create) X(worker_destroy) X(worker_get_address) X(worker_release_address) \
    X(worker_get_efd) X(worker_arm) X(worker_progress) X(worker_set_am_recv_handler) \
    X(ep_create) X(ep_close_nbx) X(am_send_nbx) X(am_recv_data_nbx) X(am_data_release) X(request_free)
/* clang-format on */

/* dsp_ucp.ep_create is ucp_ep_create, and so on. Valid once dsp_ucx_load() has succeeded. */
extern struct dsp_ucp {
#define DSP_UCX_POINTER(name) __typeof__(ucp_##name) *(name);
    DSP_UCX_CALLS(DSP_UCX_POINTER)
#undef DSP_UCX_POINTER
    __typeof__(ucs_status_string) *status_string;
    unsigned minor; /* It is version 1.minor, which need not be that of the headers. */
    bool is_bundled;
} dsp_ucp;

/* Any thread, any number of times. */
enum dsp_status dsp_ucx_load(struct dsp_error *err);

/* Which copy was loaded, for people. */
const char *dsp_ucx_description(void);

/* The version, and the settings that two peers must share. */
const char *dsp_ucx_signature(void);

/* Fails unless messages can pass between this process and one with that signature. It must be asked first,
 * since UCX hangs or aborts instead of failing. The names are for the error, as in "the worker". */
enum dsp_status dsp_ucx_check_peer(const char *own_name, const char *peer_name, const char *signature,
                                   bool over_loopback, struct dsp_error *err);

enum dsp_status dsp_ucx_check(ucs_status_t status, const char *doing, struct dsp_error *err);

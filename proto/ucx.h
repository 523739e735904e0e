/* A UCX context: its settings, and the memory that is registered with it.
 *
 * Only messages need UCX, and whether there will be any is not known when the context is opened. So one that
 * could not start keeps the reason, and gives it to whoever asks for messages.
 *
 * Every payload must lie in registered memory. UCX is loaded without its memory hooks, so it has no
 * registration cache. Left to itself it would register each chunk anew, and versions 1.16 to 1.21 would crash
 * on the missing cache when a peer dies. */
#pragma once

#include "proto/address.h"
#include "proto/ucx_library.h"

struct dsp_ucx;

/* Uses the interface of `local`, and any RDMA ports unless that is loopback. A wildcard address means every
 * interface. The user's own UCX_* variables win over all of this. `name` is borrowed, and is what errors call
 * this process, as in "the worker".
 *
 * A guest gives NULL for `local`. UCX is then not even loaded, and registering memory only keeps track of it.
 */
struct dsp_ucx *dsp_ucx_open(const union dsp_address *local, const char *name);

/* Close its transports first. It deregisters what is left, and frees what dsp_ucx_alloc() gave. Takes NULL.
 */
void dsp_ucx_close(struct dsp_ucx *u);

/* Fails, with the cause, if it could not start. */
enum dsp_status dsp_ucx_context(const struct dsp_ucx *u, ucp_context_h *out, struct dsp_error *err);
const char *dsp_ucx_name(const struct dsp_ucx *u);
bool dsp_ucx_is_on_loopback(const struct dsp_ucx *u); /* And on nothing else. */

/* UCX says only that a peer is unreachable. This gives a likely cause in this process, in words that follow
 * its name; or an empty text. */
void dsp_ucx_describe_obstacle(const struct dsp_ucx *u, char *text, size_t size);

/* Whether it says that it takes CUDA's memory. It then needs a GPU bound to any thread that drives it. */
bool dsp_ucx_supports_cuda(const struct dsp_ucx *u);

/* Registers a range, unless it is registered already. RDMA pins the pages, which may take seconds, and may
 * keep them from a forked child; so no page may hold anything else. Another thread may run the loop
 * meanwhile, if it starts no transfer. */
enum dsp_status dsp_ucx_register(struct dsp_ucx *u, void *start, size_t size, ucs_memory_type_t memory,
                                 struct dsp_error *err);

/* Call it before the memory is freed or replaced, once no transfer uses it. Takes any address. */
void dsp_ucx_deregister(struct dsp_ucx *u, const void *start);

/* Host memory that is registered, and is not zeroed. Deregistering it frees it. */
enum dsp_status dsp_ucx_alloc(struct dsp_ucx *u, size_t size, void **out, struct dsp_error *err);

/* The handle of the range in which a payload lies. */
ucp_mem_h dsp_ucx_handle(const struct dsp_ucx *u, const void *payload, size_t size);

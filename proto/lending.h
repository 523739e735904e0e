/* Lends file descriptors to other processes of the same user on this machine.
 *
 * A GPU's memory is named by a descriptor that cannot be opened again through /proc, as a region's can, so it
 * has to be passed over a Unix socket. Neither side ever waits for the other. */
#pragma once

#include <uv.h>

#include "common/error.h"

#define DSP_LOAN_SIZE 2 /* Descriptors. */

struct dsp_lender;
struct dsp_borrower;

/* Gives copies of `fds`, which are borrowed until close, to whoever connects to the local address `number`.
 */
enum dsp_status dsp_lender_open(uv_loop_t *loop, uint64_t number, const int fds[DSP_LOAN_SIZE],
                                struct dsp_lender **out, struct dsp_error *err);
void dsp_lender_close(struct dsp_lender *l); /* Takes NULL. */

/* `fds` are the callee's to close. They are NULL if the lender has gone or has refused, or after a cancel. */
typedef void dsp_loan_fn(void *context, const int *fds);

/* Unless it fails, `done` is called exactly once: from the loop, or from inside dsp_borrower_cancel(). The
 * borrower is gone from then on. */
enum dsp_status dsp_borrower_open(uv_loop_t *loop, uint64_t number, dsp_loan_fn *done, void *context,
                                  struct dsp_borrower **out, struct dsp_error *err);
void dsp_borrower_cancel(struct dsp_borrower *b);

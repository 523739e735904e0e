/* How dsparam reports failure: a code for programs and a sentence for people. */
#ifndef DSPARAM_ERROR_H
#define DSPARAM_ERROR_H

/* The values are fixed; they also travel between processes. Treat an unknown one as a failure. */
enum dsp_status {
    DSP_OK = 0,
    DSP_DONE = 1,          /* Not a failure: the job has ended. */
    DSP_ERR_INPUT = 2,     /* A bad argument, config or data file. */
    DSP_ERR_SYSTEM = 3,    /* The operating system or a library refused. */
    DSP_ERR_MEMORY = 4,    /* A buffer the size of the model or the data could not be had. */
    DSP_ERR_DEVICE = 5,    /* The compute device is missing or has failed. */
    DSP_ERR_PROTOCOL = 6,  /* The peer sent something that the protocol does not allow. */
    DSP_ERR_KEY = 7,       /* The two sides hold different job keys. */
    DSP_ERR_MISMATCH = 8,  /* The model, the data or a version differs from the job's. */
    DSP_ERR_TIMEOUT = 9,   /* A wait ran past its deadline. */
    DSP_ERR_LOST = 10,     /* The connection ended. */
    DSP_ERR_TRAINING = 11, /* The job as a whole has failed. */
    DSP_RELEASED = 12,     /* Not a failure: the worker is out of the job, but lacks its final parameters. */
    DSP_RESTORED = 13,     /* Not a failure: the worker's sum was dropped, and its state is the job's. */
    DSP_UNANSWERED = 14,   /* The head was lost before it answered a request. The worker can go on. */
};

/* Filled in by a call that returns anything but DSP_OK, and left alone otherwise. */
struct dsp_error {
    enum dsp_status code;
    char text[508]; /* One line of UTF-8, without control characters. */
};

#endif

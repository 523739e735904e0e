/* The command that converts data which dsworker would misread, for the user to paste into a shell. */
#pragma once

#include <jansson.h>

#include "common/error.h"

/* Why a file needs converting. It decides the command's last options. */
struct dsp_conversion {
    bool needed;
    const char *format; /* For --format, where the file's name would mislead; or NULL. */
    char field[64];     /* For --field; or empty. */
    bool is_chat;       /* It has chats, or may have. */
    bool is_unbroken;   /* Its tokens are not divided into samples. */
};

/* What a model's tokens are. Zeroed, they are bytes. */
struct dsp_vocabulary {
    const char *tokenizer; /* For --tokenizer. */
    bool refuses_text;     /* The model reads that tokenizer's ids, so the bytes of text would be nonsense. */
    bool has_chat_template;
};

struct dsp_prepare {
    char *command;
    bool has_chat_template;
    uint32_t max_length;
};

/* The command reads `inputs`, a list of paths. `separator` is the config's, or NULL. */
struct dsp_prepare dsp_prepare_make(const json_t *inputs, const char *output, const char *separator,
                                    struct dsp_vocabulary vocabulary, uint32_t max_length);
void dsp_prepare_free(struct dsp_prepare *p);

/* Adds the command to the end of an error, if the conversion is needed. One that would not fit is logged. */
void dsp_prepare_advise(const struct dsp_prepare *p, const struct dsp_conversion *c, struct dsp_error *err);

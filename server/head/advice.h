/* What status suggests to an operator whose job could be much faster. */
#pragma once

#include "server/ledger/data.h"

/* Returns a sentence, or JSON's null. */
json_t *dsp_advice(const struct dsp_ledger *l);

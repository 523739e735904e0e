/* The clock of dsrun's deadlines. Time in which dsrun itself stood still, as under `scontrol suspend`, is no
 * evidence against the processes that it watches. */
#pragma once

/* Seconds on a monotonic clock that skips long gaps between two calls. Call it on every turn of the loop. */
double dsp_awake_s(void);

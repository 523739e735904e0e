/* The image files in a folder that has a folder for each class. */
#pragma once

#include "common/error.h"

struct dsp_folder_file {
    const char *path;
    const char *inner_path; /* The end of `path`, from the class's name on. */
    const char *class_name;
    uint64_t bytes;
};

typedef enum dsp_status dsp_folder_visit_fn(void *context, const struct dsp_folder_file *file,
                                            struct dsp_error *err);

/* Visits the files named like PNG or JPEG, at any depth under a class, in the byte order of their names,
 * until a visit fails. Follows links, passes over what is hidden, and warns once of any other files. Refuses
 * a folder whose classes are named as training and as held-out data. */
enum dsp_status dsp_folder_walk(const char *folder, dsp_folder_visit_fn *visit, void *context,
                                struct dsp_error *err);

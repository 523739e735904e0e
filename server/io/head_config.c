#include "server/io/head_config.h"

#include "common/bounds.h"
#include "common/file.h"

#define FILE_NAME "head-config.json"

enum dsp_status dsp_head_config_write(const struct dsp_job_dir *dir, const struct dsp_config_source *source,
                                      uint32_t workers, struct dsp_error *err)
{
    json_auto_t *all = json_pack("{sO sO ss si}", "values", source->values, "places", source->places,
                                 "directory", source->directory, "workers", (int)workers);
    if (!all)
        return dsp_fail(err, DSP_ERR_INPUT,
                        "with replicas, the config's directory must have a name in UTF-8");
    DSP_AUTOFREE char *path = dsp_job_dir_file(dir, FILE_NAME), *text = json_dumps(all, JSON_INDENT(1));
    return dsp_file_write(path, 0666, text, err);
}

enum dsp_status dsp_head_config_read(const char *job_dir, struct dsp_config_source *source, uint32_t *workers,
                                     struct dsp_error *err)
{
    DSP_AUTOFREE char *path = dsp_format("%s/" FILE_NAME, job_dir);
    json_error_t why;
    json_auto_t *all = json_load_file(path, 0, &why);
    json_t *values, *places;
    const char *directory;
    int count;
    if (!all || json_unpack_ex(all, &why, 0, "{so so ss si}", "values", &values, "places", &places,
                               "directory", &directory, "workers", &count) != 0)
        return dsp_fail(err, DSP_ERR_INPUT, "cannot read the last head's config, %s: %s", path, why.text);
    if (!json_is_object(values) || !json_is_object(places) || count < 1 || count > DSP_MAX_WORKERS)
        return dsp_fail(err, DSP_ERR_INPUT, "%s is not a head's config", path);
    *source = (struct dsp_config_source){json_incref(values), json_incref(places), dsp_strdup(directory)};
    *workers = (uint32_t)count;
    return DSP_OK;
}

#include "server/io/record_file.h"

#include <fcntl.h>

#include "common/file.h"
#include "common/log.h"

int dsp_record_file_open(struct dsp_record_file *f)
{
    if (f->fd < 0)
        f->fd = open(f->path, O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, 0666);
    return f->fd < 0 ? errno : 0;
}

int dsp_record_file_append(struct dsp_record_file *f, const void *bytes, size_t size)
{
    int fault = dsp_record_file_open(f);
    fault = fault ? fault : dsp_write_all(f->fd, bytes, size);
    if (fault && !f->failing)
        dsp_warn("cannot write %s, so lines will be missing from it: %s", f->path, strerror(fault));
    f->failing = fault != 0;
    if (!fault)
        f->size += (off_t)size;
    else if (f->fd >= 0 && ftruncate(f->fd, f->size) != 0) /* Half a record would spoil the next one too. */
        f->size = lseek(f->fd, 0, SEEK_END);
    return fault;
}

int dsp_record_file_append_line(struct dsp_record_file *f, char *text)
{
    DSP_AUTOFREE char *line = dsp_format("%s\n", text);
    free(text);
    return dsp_record_file_append(f, line, strlen(line));
}

int dsp_record_file_sync(const struct dsp_record_file *f)
{
    return f->fd >= 0 && fsync(f->fd) != 0 ? errno : 0;
}

size_t dsp_record_file_rewind(struct dsp_record_file *f, uint64_t step)
{
    static const char start[] = "{\"step\":";
    FILE *file = fopen(f->path, "re");
    if (!file)
        return 0;
    DSP_AUTOFREE char *line = NULL;
    size_t capacity = 0, count = 0;
    f->size = 0;
    for (ssize_t size; (size = getline(&line, &capacity, file)) > 0 && line[size - 1] == '\n';
         f->size += size) {
        uint64_t number =
            strncmp(line, start, strlen(start)) == 0 ? strtoull(line + strlen(start), NULL, 10) : 0;
        if (number > step)
            break;
        count += number == step;
    }
    fclose(file);
    if (truncate(f->path, f->size) != 0)
        dsp_warn("cannot rewind %s, so some steps may be in it twice: %m", f->path);
    return count;
}

void dsp_record_file_close(struct dsp_record_file *f)
{
    if (f->fd >= 0)
        close(f->fd);
    free(f->path);
}

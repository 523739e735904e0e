#include "common/cli.h"

#include <ctype.h>
#include <fcntl.h>

#include "common/build_info.h"
#include "common/log.h"

#define LOG_LEVEL_VARIABLE "DSPARAM_LOG_LEVEL"

static const char *log_level;
static const struct dsp_option log_level_option = {
    "log-level", "LEVEL", "error, warning, info (the default) or debug (or " LOG_LEVEL_VARIABLE ")",
    .text = &log_level};

static void print_option(const char *name, const char *value, const char *help)
{
    DSP_AUTOFREE char *left = dsp_format("--%s %s", name, value ? value : "");
    printf("  %-26s %s\n", left, help);
}

static void print_help(const struct dsp_program *program)
{
    printf("%s\n\nOptions:\n", program->usage);
    for (size_t i = 0; i < program->option_count; i++)
        print_option(program->options[i].name, program->options[i].value, program->options[i].help);
    print_option(log_level_option.name, log_level_option.value, log_level_option.help);
    print_option("help", NULL, "print this text");
    print_option("version", NULL, "print the version");
    if (program->examples)
        printf("\nExamples:\n%s", program->examples);
}

static void append(struct dsp_words *words, const char *word)
{
    words->items = dsp_reserve(words->items, &words->capacity, words->count + 1, sizeof *words->items);
    words->items[words->count++] = word;
}

enum dsp_status dsp_cli_number(const char *what, const char *text, uint32_t min, uint32_t max, uint32_t *out,
                               struct dsp_error *err)
{
    char *end;
    unsigned long long value = strtoull(text, &end, 10);
    if (!isdigit((unsigned char)text[0]) || *end || value < min || value > max)
        return dsp_fail(err, DSP_ERR_INPUT, "%s takes a whole number from %u to %u, not '%s'", what, min, max,
                        text);
    *out = (uint32_t)value;
    return DSP_OK;
}

static const struct dsp_option *find_option(const struct dsp_program *program, const char *name)
{
    for (size_t i = 0; i < program->option_count; i++)
        if (strcmp(program->options[i].name, name) == 0)
            return &program->options[i];
    return strcmp(log_level_option.name, name) == 0 ? &log_level_option : NULL;
}

/* Takes the option at argv[*at], and moves `at` to its value if that is a word of its own. Unlike
 * getopt_long() this takes no abbreviations, which a later option could make ambiguous. */
static enum dsp_status take_option(const struct dsp_program *program, char **argv, int *at,
                                   struct dsp_error *err)
{
    const char *word = argv[*at];
    size_t length = strcspn(word, "=");
    DSP_AUTOFREE char *name = dsp_format("%.*s", (int)length, word);
    const struct dsp_option *option = name[1] == '-' ? find_option(program, name + 2) : NULL;
    for (size_t i = 0; !option && program->other_names && program->other_names[i][0]; i++)
        if (strcmp(name, program->other_names[i][0]) == 0)
            return dsp_fail(err, DSP_ERR_INPUT, "unknown option '%s'; here it is %s", name,
                            program->other_names[i][1]);
    if (!option)
        return dsp_fail(err, DSP_ERR_INPUT, "unknown option '%s'; see --help", name);
    if (option->flag) {
        if (word[length])
            return dsp_fail(err, DSP_ERR_INPUT, "%s takes no value", name);
        *option->flag = true;
        return DSP_OK;
    }

    const char *value = word[length] ? word + length + 1 : argv[++*at];
    if (!value)
        return dsp_fail(err, DSP_ERR_INPUT, "%s needs a value: %s", name, option->value);
    if (option->text) {
        *option->text = value;
    } else if (option->each) {
        append(option->each, value);
    } else {
        DSP_ASSERT(option->number);
        return dsp_cli_number(name, value, option->min, option->max, option->number, err);
    }
    return DSP_OK;
}

static enum dsp_status choose_log_level(struct dsp_error *err)
{
    static const char *const names[] = {"error", "warning", "info", "debug"};
    const char *chosen = log_level ? log_level : getenv(LOG_LEVEL_VARIABLE);
    if (!log_level && (!chosen || !chosen[0]))
        return DSP_OK;
    for (enum dsp_log_level level = 0; level < DSP_COUNT_OF(names); level++) {
        if (strcasecmp(chosen, names[level]) == 0) {
            dsp_log_up_to(level);
            setenv(LOG_LEVEL_VARIABLE, names[level], true); /* For the programs that this one starts. */
            return DSP_OK;
        }
    }
    return dsp_fail(err, DSP_ERR_INPUT, "%s takes error, warning, info or debug, not '%s'",
                    log_level ? "--log-level" : LOG_LEVEL_VARIABLE, chosen);
}

static bool ends_with(const char *word, const char *suffix)
{
    return suffix && strlen(word) > strlen(suffix) &&
           strcmp(word + strlen(word) - strlen(suffix), suffix) == 0;
}

enum dsp_status dsp_cli_parse(const struct dsp_program *program, int argc, char **argv, struct dsp_error *err)
{
    dsp_log_name(program->name);
    signal(SIGPIPE, SIG_IGN);
    /* A socket could otherwise take the number of a closed standard descriptor, and receive the log. */
    for (int fd = 0; fd <= STDERR_FILENO; fd++)
        if (fcntl(fd, F_GETFD) < 0)
            open("/dev/null", O_RDWR);

    bool options_ended = false;
    for (int at = 1; at < argc; at++) {
        const char *word = argv[at];
        if (options_ended || word[0] != '-' || word[1] == '\0') {
            if (!program->operands)
                return dsp_fail(err, DSP_ERR_INPUT, "unexpected argument '%s'; see --help", word);
            if (!options_ended && program->operands->count == 0 && ends_with(word, program->script_suffix))
                options_ended = *program->has_script = true;
            append(program->operands, word);
        } else if (strcmp(word, "--") == 0) {
            options_ended = true;
        } else if (strcmp(word, "--help") == 0 || strcmp(word, "-h") == 0) {
            print_help(program);
            return DSP_DONE;
        } else if (strcmp(word, "--version") == 0) {
            printf("%s %s\n", program->name, DSP_VERSION);
            return DSP_DONE;
        } else {
            DSP_TRY(take_option(program, argv, &at, err));
        }
    }
    return choose_log_level(err);
}

int dsp_cli_exit(const char *program, enum dsp_status status, const struct dsp_error *err)
{
    if (status != DSP_OK && status != DSP_DONE) {
        fprintf(stderr, "%s: error: %s\n", program, err->text);
        return status == DSP_ERR_INPUT ? 2 : 1;
    }
    if (fflush(stdout) != 0) {
        fprintf(stderr, "%s: error: cannot write to standard output: %m\n", program);
        return 1;
    }
    return 0;
}

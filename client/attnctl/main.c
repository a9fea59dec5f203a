#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/macros.h"
#include "client/attnctl/command.h"
#include "client/attnctl/progress.h"
#include "client/attnctl/terminal.h"
#include "proto/op/error.h"

static const struct command *const commands[] = {
    &submit_command, &bench_command,   &status_command, &top_command,
    &cache_command,  &metrics_command, &trace_command,  &doctor_command,
};

static void print_usage(FILE *stream)
{
    fputs("Usage: attnctl COMMAND [OPTION...]\nSends work to attnd, the attention daemon, and looks into "
          "it.\n\n",
          stream);
    for (size_t i = 0; i < ARRAY_SIZE(commands); i++)
        fprintf(stream, "  %-9s%s\n", commands[i]->name, commands[i]->summary);
    fputs("\nExamples:\n"
          "  attnctl submit\n"
          "  attnctl submit in.safetensors -o out.safetensors --causal --check\n"
          "  attnctl bench --shape 4,32,8,4096,4096,128 --dtype bf16 --causal\n"
          "\nSee `attnctl COMMAND --help` for a command's options.\n",
          stream);
}

static int run_command(const struct command *command, int argc, char **argv)
{
    static char name[32];
    attnd_error error = ATTND_ERROR_INIT;

    snprintf(name, sizeof name, "attnctl %s", command->name);
    argv[0] = name;
    terminal_prepare();

    attnd_status status = command->run(argc, argv, &error);
    progress_clear();
    if ((fflush(stdout) != 0 || ferror(stdout)) && status == ATTND_OK)
        status = error_from_errno(&error, "cannot write the output");
    if (status == ATTND_OK)
        return EXIT_SUCCESS;
    fprintf(stderr, "attnctl: %s\n", error.message);
    return EXIT_FAILURE;
}

int main(int argc, char **argv)
{
    const char *word = argc > 1 ? argv[1] : "";

    for (size_t i = 0; i < ARRAY_SIZE(commands); i++)
        if (strcmp(word, commands[i]->name) == 0)
            return run_command(commands[i], argc - 1, argv + 1);
    if (strcmp(word, "--version") == 0) {
        printf("attnctl %s\n", attnd_version());
        return EXIT_SUCCESS;
    }
    if (strcmp(word, "--help") == 0 || strcmp(word, "-h") == 0 || strcmp(word, "help") == 0) {
        print_usage(stdout);
        return EXIT_SUCCESS;
    }
    if (*word)
        fprintf(stderr, "attnctl: there is no command '%s'\n", word);
    print_usage(stderr);
    return EXIT_USAGE;
}

/* tests/fuzz/config_fuzz.c: INI text, whose last line also serves as a flag and a variable. */
#include "broker/config/config.h"
#include "tests/fuzz/fuzz.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    char *output;
    size_t output_bytes;
    struct config config = {.problems = open_memstream(&output, &output_bytes)};
    config_read_text(&config, "fuzz.ini", (const char *)data, size);

    char *text = strndup((const char *)data, size), *last = strrchr(text, '\n');
    if (last && strncmp(last + 1, "FERRYD_", 7) == 0)
        config_read_environment(&config, (char *[]){last + 1, NULL});
    else if (last && last[1])
        config_read_flag(&config, last + 1);
    config_finish(&config, UINT64_C(64) << 30);

    fflush(config.problems);
    require(!config.problem_count || output_bytes);
    if (!config.problem_count) {
        require(config_text(config_find(&config, SECTION_BROKER, ""), KEY_BROKER_SOCKET));
        config_each (&config, SECTION_POOL, pool)
            require(config_number(pool, KEY_POOL_SIZE) > 0);
        config_print(&config, config.problems);
    }
    fclose(config.problems);
    config_clear(&config);
    free(output);
    free(text);
    return 0;
}

/* tests/fuzz/safetensors_fuzz.c: headers of safetensors files. An input that begins with a brace is
 * given its length and DATA_BYTES of tensors, so that most mutations get as far as the JSON. */
#include "client/safetensors/safetensors.h"
#include "tests/fuzz/fuzz.h"

#define DATA_BYTES 64

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    size_t prefix = size && data[0] == '{' ? sizeof(uint64_t) : 0, length = prefix + size;
    char *start = malloc(length);
    memcpy(start, &(uint64_t){size}, prefix);
    memcpy(start + prefix, data, size);

    uint64_t file_bytes = length + DATA_BYTES, total = 0;
    safetensors_file file;
    safetensors_error error = {""};
    if (safetensors_parse(start, length, file_bytes, &file, &error) < 0) {
        require(error.text[0] && is_terminated(error.text));
    } else {
        for (size_t i = 0; i < file.count; i++) {
            const ferry_tensor *tensor = &file.tensors[i];
            require(tensor->bytes <= file_bytes && file.positions[i] <= file_bytes - tensor->bytes);
            require(tensor->ndim <= FERRY_DIMS_MAX && strlen(tensor->name) <= size);
            for (int d = 0; d < tensor->ndim; d++)
                require(tensor->shape[d] >= 0);
            total += tensor->bytes;
        }
        require(total == file.bytes);
        safetensors_close(&file);
    }
    free(start);
    return 0;
}

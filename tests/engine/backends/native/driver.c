// Runs the library on memory that remote.py sends. Each array gets an allocation of exactly its size, so that
// AddressSanitizer sees any access beyond it.
#include <stdio.h>
#include <stdlib.h>

#include "library.h"

typedef struct { Int instruction_set, threads, tokens, instructions, arrays, pointers; } Header;
typedef struct { Int size, misalignment; char *data; } Array;
typedef struct { Int array, index, target, offset; } Pointer;

static void receive(void *to, size_t size) {
    if (fread(to, 1, size, stdin) != size) exit(1);
}

static void serve(const Header *header) {
    Array *arrays = calloc(header->arrays, sizeof *arrays);
    for (Array *array = arrays; array < arrays + header->arrays; array++) {
        receive(array, 2 * sizeof(Int));
        array->data = (char *)malloc(array->misalignment + array->size) + array->misalignment;
        receive(array->data, array->size);
    }
    for (Int i = 0; i < header->pointers; i++) {
        Pointer pointer;
        receive(&pointer, sizeof pointer);
        ((void **)arrays[pointer.array].data)[pointer.index] = arrays[pointer.target].data + pointer.offset;
    }

    void **roots = (void **)arrays[0].data;  // the step and the instructions
    const char *name = ec_instruction_set(header->instruction_set);
    Machine *machine = ec_open(name, header->threads, header->tokens, roots[1], header->instructions);
    ec_run(machine, roots[0], roots[1], header->instructions);
    ec_close(machine);

    for (Array *array = arrays; array < arrays + header->arrays; array++) {
        fwrite(array->data, 1, array->size, stdout);
        free(array->data - array->misalignment);
    }
    free(arrays);
}

int main(void) {
    for (Int i = 0; ec_instruction_set(i); i++) printf("%s ", ec_instruction_set(i));
    printf("\n%s\n", ec_bf16_set() ? ec_bf16_set() : "");
    for (Header header; !fflush(stdout) && fread(&header, sizeof header, 1, stdin) == 1;) serve(&header);
}

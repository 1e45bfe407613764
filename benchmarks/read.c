// Reads memory as fast as one thread can.
#include <stddef.h>
#include <stdint.h>

typedef uint64_t Line __attribute__((vector_size(32), aligned(1)));

uint64_t read_all(const Line *from, size_t bytes) {
    Line a = {0}, b = {0};
    for (const Line *end = from + bytes / 64 * 2; from < end; from += 2) {
        __builtin_prefetch(from + 64);
        a ^= from[0];
        b ^= from[1];
    }
    a ^= b;
    return a[0] ^ a[1] ^ a[2] ^ a[3];
}

// The calls of engine/calls.py, which defines what each computes.
//
// Python reads each declaration's text and fills the fields by name, so every field is eight bytes: an Int, a double
// or a pointer. None is NULL, a string is a C string, and a tuple is a count followed by its items.
#pragma once

#include <stdint.h>

typedef int64_t Int;

_Static_assert(sizeof(void *) == 8 && __BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "needs a 64-bit little-endian CPU");

typedef struct { float *data; Int width; } Buffer;

// The codes of a matrix that has a Scaling lie in bands of rows, as 32-bit words [rows / BAND][stride / 4][BAND].
// A Plane has a value for each row and each 2^shift columns, as [rows / BAND][groups][BAND]. `step` is BAND and `band`
// is groups * BAND, or both are 0 if all values are the same. native/matrices.py pads both to whole panels.
enum { BAND = 16, PLANE_F32 = 0, PLANE_F16, PLANE_BF16 };
typedef struct { const char *data; Int type, shift, step, band; } Plane;

// A weight is code * scale * overall + offset, where the offset is also times the scale if it is `relative`.
typedef struct { Plane scales, offsets; Int relative; double overall; } Scaling;

typedef struct {
    const uint8_t *data;
    Int format, rows, columns, stride;
    const Scaling *scaling;  // of a format that has its scales apart
    const void *table;       // its codebook or grid
    const int32_t *order;    // for each column as it is unpacked, that of the input; NULL for the same
    Int limbs;               // how many roundings to bytes an input is the sum of: 1, or 3 to keep float32's precision
} Matrix;

typedef struct { const Buffer *out; const Matrix *matrix; const float *bias; } Product;
typedef struct { Int offset, heads, key_size, value_size, ratio, sliding; } Cache;  // `offset` is in bytes, in a page
typedef struct { Int offset, size; } State;  // in floats, among a session's states

typedef struct { Int count; const Buffer *items[]; } Buffers;
typedef struct { Int count; const Matrix *items[]; } Matrices;
typedef struct { Int count; const Product *items[]; } Products;

#define CALL(Name, ...) \
    typedef struct { __VA_ARGS__ } Name; \
    __attribute__((unused)) static const char Name##_declaration[] = #Name ": " #__VA_ARGS__;

CALL(Lookup, const Buffer *out, *ids; const Matrix *table;)
CALL(MatMul, const Buffer *x; const Products *products;)
CALL(BankMatMul, const Buffer *out, *x, *ids; const Matrices *bank; const float *bias;)
CALL(Normalize, const Buffer *out, *x; Int size, centered; double eps; const float *gain, *bias;)
CALL(Activate, const Buffer *out, *x, *times; const char *function; double a, b;)
CALL(Xielu, const Buffer *out, *x; double positive, negative, beta, eps;)
CALL(RoundInt8, const Buffer *out, *x;)
CALL(Combine, const Buffer *out, *x, *y; const char *op;)
CALL(Affine, const Buffer *out, *x; const float *scale, *shift;)
CALL(Gather, const Buffer *out; const Buffers *sources; const int32_t *index;)
CALL(Rotate, const Buffer *out, *x, *table; Int size, adjacent;)
CALL(Attend, const Buffer *out, *q, *k, *v, *span; const Cache *cache; Int heads, window, chunk, causal, cross;
     double scale, softcap; const float *sinks, *slopes, *bias;
     const int32_t *buckets; Int reach; const Buffer *query_bias, *key_bias;)
CALL(Convolve, const Buffer *out, *x; const float *taps, *bias; const State *state;)
CALL(DeltaRule, const Buffer *out, *q, *k, *v, *decay, *beta; Int key_heads; const State *state;)
CALL(Scan, const Buffer *out, *x, *dt, *b, *c; const float *a, *d; Int groups, by_column; const State *state;)
CALL(Softmax, const Buffer *out, *x;)
CALL(Route, const Buffer *out, *scores; const float *bias; Int groups, keep, group_top;)
CALL(Pick, const Buffer *out, *x, *ids; Int normalize; double eps;)
CALL(SparseMix, const Buffer *out, *x, *ids; double reach;)
CALL(Mix, const Buffer *out, *x, *weights;)
CALL(KeepRows, const Buffer *out, *x;)

CALL(Select, const Buffer *out, *q, *weights, *k; const Cache *cache;)
CALL(SparseAttend, const Buffer *out, *q, *entries, *picks, *recent; const Cache *cache, *recent_cache;
     Int heads, group, window; double scale; const float *sinks;)
CALL(Compress, const Buffer *out, *x, *gates; const float *bias; Int ratio; const State *state;)
CALL(Sinkhorn, const Buffer *out, *x; Int size, iterations; double eps;)
CALL(MixStreams, const Buffer *out, *x, *weights, *y, *gates;)
CALL(LookupIds, const Buffer *out, *ids; const int32_t *table;)

static inline float *row_of(const Buffer *buffer, Int row) { return buffer->data + row * buffer->width; }
static inline int32_t *ids_of(const Buffer *buffer, Int row) { return (int32_t *)row_of(buffer, row); }

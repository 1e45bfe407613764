// How each stored format is decoded. Products, lookups and the tiles for cuBLAS all go through these.
//
// A block of BYTES bytes holds BLOCK values. A thread decodes RUNS runs of LENGTH consecutive values at once, GAP values
// apart, since that is how ggml shares a byte between values. `at` is the first run's place in its block. Neighbouring
// threads read neighbouring bytes. A matrix starts at a multiple of 256, so that BYTES gives each field's alignment.

// The values are scale * q + low.
template <int LENGTH> struct Run {
    float q[LENGTH], scale = 1, low = 0;
};

template <class T> INLINE T load(const void *address) { return __ldg((const T *)address); }
INLINE float half_at(const byte *address) { return half_value(load<unsigned short>(address)); }

struct Floats {
    static constexpr int RUNS = 1;
    static constexpr bool SHIFTED = false;
};

// For rows whose length is no multiple of eight, and which are therefore not aligned.
template <class Wide> struct Single : Floats {
    static constexpr int BLOCK = 1, LENGTH = 1, GAP = 1, BYTES = Wide::BYTES / 8;
    static INLINE void decode(const byte *block, int, Run<1> *run) { run->q[0] = Wide::one(block); }
};

template <class Self, int SIZE> struct Eight : Floats {
    static constexpr int BLOCK = 8, LENGTH = 8, GAP = 8, BYTES = 8 * SIZE;
    static INLINE void decode(const byte *block, int, Run<8> *run) {
        word words[2 * SIZE];
        UNROLL for (int i = 0; i < SIZE / 2; i++) {
            uint4 four = load<uint4>(block + 16 * i);
            words[4 * i] = four.x, words[4 * i + 1] = four.y, words[4 * i + 2] = four.z, words[4 * i + 3] = four.w;
        }
        UNROLL for (int i = 0; i < 8; i++) run->q[i] = Self::value(words, i);
    }
    static INLINE float one(const byte *address) {
        word words[2] = {SIZE == 2 ? load<unsigned short>(address) : load<word>(address)};
        if (SIZE == 8) words[1] = load<word>(address + 4);
        return Self::value(words, 0);
    }
};

struct F32 : Eight<F32, 4> {
    static INLINE float value(const word *words, int i) { return __uint_as_float(words[i]); }
};
struct F16 : Eight<F16, 2> {
    static INLINE float value(const word *words, int i) { return half_value(words[i / 2] >> i % 2 * 16); }
};
struct BF16 : Eight<BF16, 2> {
    static INLINE float value(const word *words, int i) {
        return __uint_as_float(i % 2 ? words[i / 2] & 0xFFFF0000 : words[i / 2] << 16);
    }
};
struct F64 : Eight<F64, 8> {
    static INLINE float value(const word *words, int i) { return __hiloint2double(words[2 * i + 1], words[2 * i]); }
};

// Eight bytes, worked on together.
struct Bytes {
    word a, b;
    INLINE Bytes field(int shift, int bits) const {
        word mask = ((1 << bits) - 1) * 0x01010101;
        return {a >> shift & mask, b >> shift & mask};
    }
    INLINE Bytes with(Bytes high, int shift) const { return {a | high.a << shift, b | high.b << shift}; }
};

// Reads up to four bytes more where the address is not aligned, for which placement.py leaves room.
template <int ALIGNMENT> INLINE Bytes bytes_at(const byte *address) {
    if (ALIGNMENT == 8) {
        uint2 both = load<uint2>(address);
        return {both.x, both.y};
    }
    int past = ALIGNMENT == 4 ? 0 : (i64)address & 3;
    word a = load<word>(address - past), b = load<word>(address - past + 4);
    if (ALIGNMENT == 4) return {a, b};
    return {__funnelshift_r(a, b, 8 * past), __funnelshift_r(b, load<word>(address - past + 8), 8 * past)};
}

// One byte for each of eight bits.
INLINE Bytes spread(word bits) { return Bytes{(bits & 15) * 0x204081, (bits >> 4 & 15) * 0x204081}.field(0, 1); }

// table[index] for each byte, from sixteen entries in registers.
INLINE word look_up(word index, uint4 table) {
    word low = index & 0x07070707, selector = __byte_perm(low | low >> 4, 0, 0x4420);
    word upper = (index >> 3 & 0x01010101) * 0xFF;
    return (__byte_perm(table.x, table.y, selector) & ~upper) | (__byte_perm(table.z, table.w, selector) & upper);
}
INLINE Bytes look_up(Bytes index, uint4 table) { return {look_up(index.a, table), look_up(index.b, table)}; }

// Four signed entries of such a table, each plus 128.
INLINE constexpr word entries(int a, int b, int c, int d) {
    return word(a + 128) | word(b + 128) << 8 | word(c + 128) << 16 | word(d + 128) << 24;
}

// scale * (q - zero) + low. A byte put under the exponent of 2^23 is a float, sooner than by a conversion.
INLINE Run<8> scaled(Bytes q, int zero, float scale, float low = 0) {
    Run<8> run;
    UNROLL for (int i = 0; i < 8; i++)
        run.q[i] = __uint_as_float(__byte_perm(i < 4 ? q.a : q.b, 0x4B000000, 0x7440 + i % 4)) - (8388608.f + zero);
    run.scale = scale, run.low = low;
    return run;
}

template <int VALUES, int SIZE, int APART, bool LOW = false> struct Quantised {
    static constexpr int BLOCK = VALUES, BYTES = SIZE, GAP = APART, LENGTH = 8, RUNS = 2;
    static constexpr bool SHIFTED = LOW;
};

// Q4_0, Q4_1, Q5_0 and Q5_1: a scale, perhaps a minimum, perhaps 32 fifth bits, and 16 bytes of nibbles.
template <bool LOW, bool FIFTH> struct Nibbles : Quantised<32, 18 + 2 * LOW + 4 * FIFTH, 16, LOW> {
    static INLINE void decode(const byte *block, int at, Run<8> *runs) {
        const byte *fifths = block + 2 + 2 * LOW;
        Bytes both = bytes_at<LOW ? 4 : 2>(fifths + 4 * FIFTH + at);
        UNROLL for (int r = 0; r < 2; r++) {
            Bytes q = both.field(4 * r, 4);
            if (FIFTH) q = q.with(spread(load<byte>(fifths + at / 8 + 2 * r)), 4);
            runs[r] = scaled(q, LOW ? 0 : 8 << FIFTH, half_at(block), LOW ? half_at(block + 2) : 0);
        }
    }
};
using Q4_0 = Nibbles<false, false>;
using Q4_1 = Nibbles<true, false>;
using Q5_0 = Nibbles<false, true>;
using Q5_1 = Nibbles<true, true>;

struct Q8_0 : Quantised<32, 34, 16> {
    static INLINE void decode(const byte *block, int at, Run<8> *runs) {
        UNROLL for (int r = 0; r < 2; r++) {
            Bytes q = bytes_at<2>(block + 2 + at + 16 * r);
            runs[r] = scaled({q.a ^ 0x80808080, q.b ^ 0x80808080}, 128, half_at(block));
        }
    }
};

INLINE void from_table(Bytes both, uint4 table, float scale, Run<8> *runs) {
    UNROLL for (int r = 0; r < 2; r++) runs[r] = scaled(look_up(both.field(4 * r, 4), table), 128, scale);
}

INLINE uint4 iq4_table() {
    return {entries(-127, -104, -83, -65), entries(-49, -35, -22, -10), entries(1, 13, 25, 38), entries(53, 69, 89, 113)};
}

struct IQ4_NL : Quantised<32, 18, 16> {
    static INLINE void decode(const byte *block, int at, Run<8> *runs) {
        from_table(bytes_at<2>(block + 2 + at), iq4_table(), half_at(block), runs);
    }
};

struct IQ4_XS : Quantised<256, 136, 16> {
    static INLINE void decode(const byte *block, int at, Run<8> *runs) {
        uint2 head = load<uint2>(block);
        int part = at / 32, scale = (head.y >> 4 * part & 15) | (head.x >> (16 + 2 * part) & 3) << 4;
        from_table(bytes_at<8>(block + 8 + 16 * part + at % 16), iq4_table(), half_value(head.x) * (scale - 32), runs);
    }
};

struct MXFP4 : Quantised<32, 17, 16> {
    static INLINE void decode(const byte *block, int at, Run<8> *runs) {
        word exponent = load<byte>(block);  // the table's values are doubled, and so the scale is halved
        float scale = __uint_as_float(exponent < 2 ? 0x200000 << exponent : (exponent - 1) << 23);
        uint4 table = {entries(0, 1, 2, 3), entries(4, 6, 8, 12), entries(0, -1, -2, -3), entries(-4, -6, -8, -12)};
        from_table(bytes_at<1>(block + 1 + at), table, scale, runs);
    }
};

// The two bits of each value from `at`, out of 64 bytes that hold a block's.
template <int ALIGNMENT> INLINE Bytes two_bits(const byte *bytes, int at) {
    return bytes_at<ALIGNMENT>(bytes + at / 128 * 32 + at % 32).field(at / 32 % 4 * 2, 2);
}

struct Q2_K : Quantised<256, 84, 64, true> {
    static INLINE void decode(const byte *block, int at, Run<8> *runs) {
        word head = load<word>(block + 80);
        UNROLL for (int r = 0; r < 2; r++, at += GAP) {
            int both = load<byte>(block + at / 16);
            float scale = half_value(head) * (both & 15), low = -half_value(head >> 16) * (both >> 4);
            runs[r] = scaled(two_bits<4>(block + 16, at), 0, scale, low);
        }
    }
};

struct Q3_K : Quantised<256, 110, 64> {
    static INLINE void decode(const byte *block, int at, Run<8> *runs) {
        Bytes thirds = bytes_at<2>(block + at % 32);
        UNROLL for (int r = 0; r < 2; r++, at += GAP) {
            int part = at / 16, low = load<byte>(block + 96 + part % 8) >> part / 8 * 4 & 15;
            int high = load<byte>(block + 104 + part % 4) >> part / 4 * 2 & 3;
            Bytes q = two_bits<2>(block + 32, at).with(thirds.field(at / 32, 1), 2);
            runs[r] = scaled(q, 4, half_at(block + 108) * ((low | high << 4) - 32));
        }
    }
};

// Q4_K and Q5_K: two factors, eight scales and minima of six bits each, perhaps 256 fifth bits, and the nibbles.
template <bool FIFTH> struct SuperNibbles : Quantised<256, 144 + 32 * FIFTH, 32, true> {
    static INLINE void decode(const byte *block, int at, Run<8> *runs) {
        uint4 head = load<uint4>(block);
        word scales = at < 128 ? head.y & 0x3F3F3F3F : (head.w & 0x0F0F0F0F) | (head.y >> 2 & 0x30303030);
        word minima = at < 128 ? head.z & 0x3F3F3F3F : (head.w >> 4 & 0x0F0F0F0F) | (head.z >> 2 & 0x30303030);
        Bytes both = bytes_at<8>(block + 16 + 32 * FIFTH + at / 64 * 32 + at % 32);
        UNROLL for (int r = 0; r < 2; r++) {
            int part = at / 32 + r, shift = part % 4 * 8;
            Bytes q = both.field(4 * r, 4);
            if (FIFTH) q = q.with(bytes_at<8>(block + 16 + at % 32).field(part, 1), 4);
            float scale = half_value(head.x) * (scales >> shift & 63);
            runs[r] = scaled(q, 0, scale, -half_value(head.x >> 16) * (minima >> shift & 63));
        }
    }
};
using Q4_K = SuperNibbles<false>;
using Q5_K = SuperNibbles<true>;

struct Q6_K : Quantised<256, 210, 64> {
    static INLINE void decode(const byte *block, int at, Run<8> *runs) {
        Bytes both = bytes_at<2>(block + at / 128 * 64 + at % 64);
        UNROLL for (int r = 0; r < 2; r++, at += GAP) {
            Bytes q = both.field(4 * r, 4).with(two_bits<2>(block + 128, at), 4);
            runs[r] = scaled(q, 32, half_at(block + 208) * load<signed char>(block + 192 + at / 16));
        }
    }
};

// The blocks that formats.py joins from the tensors of a safetensors scheme: a scale and an offset, then the values.
template <class Element, int VALUES> struct Joined : Quantised<VALUES, 8 + VALUES * Element::BITS / 8, 16, true> {
    static INLINE void decode(const byte *block, int at, Run<8> *runs) {
        uint2 head = load<uint2>(block);
        UNROLL for (int r = 0; r < 2; r++) {
            Bytes q = Element::BITS == 8 ? bytes_at<8>(block + 8 + at + 16 * r)
                                         : bytes_at<8>(block + 8 + at / 32 * 16 + at % 16).field(4 * r, 4);
            runs[r] = Element::values(q);
            runs[r].scale = __uint_as_float(head.x), runs[r].low = __uint_as_float(head.y);
        }
    }
};

template <int WIDTH> struct Integers {
    static constexpr int BITS = WIDTH;
    static INLINE Run<8> values(Bytes q) { return scaled(q, 1 << (BITS - 1), 1); }
};
using Int4 = Integers<4>;
using Int8 = Integers<8>;

// E5M2 is the upper byte of a float16. So is E4M3, over 256, once its exponent has a fifth bit.
template <bool FOUR> struct ByteFloats {
    static constexpr int BITS = 8;
    static INLINE Run<8> values(Bytes q) {
        Run<8> run;
        UNROLL for (int i = 0; i < 8; i += 2) {
            word pair = __byte_perm(i < 4 ? q.a : q.b, 0, i % 4 ? 0x3424 : 0x1404);
            if (FOUR) pair = (pair & 0x80008000) | (pair >> 1 & 0x3F803F80);
            run.q[i] = half_value(pair), run.q[i + 1] = half_value(pair >> 16);
        }
        return run;
    }
};
using F8_E4M3 = ByteFloats<true>;
using F8_E5M2 = ByteFloats<false>;

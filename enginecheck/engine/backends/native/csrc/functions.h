// Elementary functions of vectors, good to a few roundings of float32. NaN passes through each.
#pragma once

#include "vector.h"

// The coefficients run from the highest power down.
INLINE vf polynomial(vf x, const float *coefficients, int count) {
    vf sum = splat(coefficients[0]);
    UNROLL for (int i = 1; i < count; i++) sum = multiply_add(sum, x, splat(coefficients[i]));
    return sum;
}

#define POLYNOMIAL(x, ...) \
    polynomial(x, (const float[]){__VA_ARGS__}, sizeof((const float[]){__VA_ARGS__}) / sizeof(float))

// e^x = power * (1 + result), where power is 2^n, for x from -87 to 88.
INLINE vf exp_parts(vf x, vf *power) {
    vf rounded = multiply_add(x, splat(1.44269504f), splat(ROUNDER)), n = rounded - ROUNDER;
    vf r = multiply_add(n, splat(2.12194440e-4f), multiply_add(n, splat(-0.693359375f), x));  // ln 2 in two pieces
    *power = (vf)(((vu)rounded + 127) << 23);
    return multiply_add(POLYNOMIAL(r, 1 / 5040.f, 1 / 720.f, 1 / 120.f, 1 / 24.f, 1 / 6.f, 0.5f), r * r, r);
}

INLINE vf exp_of_negative(vf x) {
    vf power, rest = exp_parts(x, &power);
    return (vf)(~(x < -87.f) & (vi)multiply_add(power, rest, power));
}

INLINE vf sigmoid(vf x) {
    vf e = exp_of_negative(-magnitude(x));
    return choose(x < 0.f, e, splat(1)) / (1 + e);
}

// By way of e^2x - 1, which keeps its precision near zero.
INLINE vf hyperbolic_tangent(vf x) {
    vf power, rest = exp_parts(2 * smaller(splat(10), larger(splat(-10), x)), &power);
    vf less_one = multiply_add(power, rest, power - 1);
    return less_one / (less_one + 2);
}

// max(x, 0) + ln(1 + e), by the series of 2 atanh(e / (2 + e)).
INLINE vf softplus(vf x) {
    vf e = exp_of_negative(-magnitude(x)), s = e / (2 + e);
    vf series = POLYNOMIAL(s * s, 2 / 15.f, 2 / 13.f, 2 / 11.f, 2 / 9.f, 2 / 7.f, 2 / 5.f, 2 / 3.f, 2);
    return multiply_add(s, series, larger(splat(0), x));
}

// Far below zero it is e^(x / 2), which is still a float32 where e^x is not.
INLINE vf root_of_softplus(vf x) {
    vf y = softplus(x);
    for (int i = 0; i < LANES; i++) y[i] = sqrtf(y[i]);
    return choose(x < -20.f, exp_of_negative(0.5f * x), y);
}

// The same fit of erfc as in backends/numpy/rows.py.
INLINE vf gelu(vf x) {
    vf t = 1 / multiply_add(magnitude(x), splat(0.35355339f), splat(1));
    vf fit = POLYNOMIAL(t, 0.17087277f, -0.82215223f, 1.48851587f, -1.13520398f, 0.27886807f, -0.18628806f,
                        0.09678418f, 0.37409196f, 1.00002368f, -1.26551223f);
    vf tail = 0.5f * t * exp_of_negative(multiply_add(-0.5f * x, x, fit));
    return x * choose(x < 0.f, tail, 1 - tail);
}

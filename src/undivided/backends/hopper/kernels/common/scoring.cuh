// The numbers that turn a product q.k into a score, and the steps of that which only need a thread's registers.
#pragma once
#include "common/pack_gqa.cuh"

struct Units { FIELDS(Units) };

// score = gain * (softcap ? tanh(cap_scale * q.k) : q.k) + bias + ALiBi. The softmax takes the gain into its exponent
// and so works in multiples of it, unless PRESCALE: with a bias, with FP8 and softcap or ALiBi, or if the gain is not
// positive and of ordinary size.
struct Scoring { FIELDS(Scoring) };

struct BatchIndex {
  FIELDS(BatchIndex)
  DEVICE int operator[](int batch) const { return table ? table[batch] : batch; }
};

template <int N> DEVICE void take_tanh(float (&scores)[N], float scale) {
  UNROLL for (int i = 0; i < N; ++i)
    scores[i] = PRECISE_TANH ? tanh_precise(scores[i] * scale) : tanh_approx(scores[i] * scale);
}

// `lead` is the position of the warpgroup's first row less that of its first column.
template <int N> DEVICE void add_alibi(float (&scores)[N], const float (&slopes)[2], int lead) {
  int shift = lead - 2 * (lane_index() % 4);
  float distances[2] = {float(shift + own_row(0)), float(shift + own_row(1))};
  UNROLL for (int i = 0; i < N; ++i) {
    // Without PACK_GQA, a thread's second row is its first plus 8, which lets the halves share their additions.
    int half = PACK_GQA == 1 ? 0 : half_of(i);
    float distance = distances[half] + (8 * (half_of(i) - half) - column_of(i));
    scores[i] = fmaf(-slopes[half_of(i)], fabsf(distance), scores[i]);
  }
}

// What the forward and backward kernels both know about a call.
#pragma once
#include "common/mask.cuh"
#include "common/tree.cuh"
#include "forward/pages.cuh"
#include "schedule/splits.cuh"

// score = gain * (softcap ? tanh(cap_scale * q.k) : q.k) + bias + ALiBi. The softmax takes the gain into its exponent
// and so works in multiples of it, unless PRESCALE: with a bias, with FP8 and softcap or ALiBi, or if the gain is not
// positive and of ordinary size.
struct Scoring { FIELDS(Scoring) };

struct BatchIndex {
  FIELDS(BatchIndex)
  DEVICE int operator[](int batch) const { return table ? table[batch] : batch; }
};

struct Call { FIELDS(Call) };

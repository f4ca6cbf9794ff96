// The online softmax of a thread's two rows, with one policy for the row max in 16 bits and another in FP8. Each row
// decides for itself: its result never depends on its neighbours.
//
// A tile's first block takes `init_max`, and a later one `update_max` and `raise_positive_largest`. Then come
// `exponentiate`, `sum_block` and at last `update_sum`. If a block `overflows`, `raise_overflowed` and a second
// exponentiation come before that.
#pragma once
#include "common/call.cuh"
#include "forward/reference.cuh"

constexpr int SCORES = BLOCK_K / 2;  // of a block, in one thread
using Scores = float[SCORES];

// Reduces one row of a thread's scores, in two independent chains.
template <class Read, class Combine> DEVICE auto reduce_row(const Scores& s, int half, Read read, Combine combine) {
  auto even = read(s[2 * half]);
  auto odd = read(s[2 * half + 1]);
  UNROLL for (int i = 4 + 2 * half; i < SCORES; i += 4) {
    even = combine(even, read(s[i]));
    odd = combine(odd, read(s[i + 1]));
  }
  return combine(even, odd);
}

// To the type of V in shared memory.
template <int N> DEVICE void round_p(u32 (&operand)[N], const Scores& p) {
  if constexpr (FP8_MMA) round_to_operand(operand, p);
  else round_to_operand<FP8_CACHE && !V_IN_K>(operand, p);
}

// The sums cover only this thread's columns. So may `largest`, the true maximum for RETURN_MAX.
struct SoftmaxState { float row_max[2], row_sum[2], largest[2]; };

// What the two policies share. A row is settled, and takes their fast paths, once it has seen a key and as long as its
// reference needs no base. With POSITIVE_MAX, its row max must also be positive.
template <bool POSITIVE_MAX> class OnlineSoftmax {
 public:
  SoftmaxState state;
  float rescale[2];  // the factor for the output so far, once the row max has moved

  DEVICE void init_max(Scores& s, float scale) {
    UNROLL for (int half = 0; half < 2; ++half) {
      set_max(half, quad_max(own_max(s, half)), scale);
      state.row_sum[half] = -0.f;  // x + -0 is always x, so the compiler drops the first addition
      state.largest[half] = state.row_max[half];
    }
    vote_on_largest();
    subtract_new_bases(s, scale, {true, true});
  }

  // Left to itself, ptxas would start with all the FMAs, while the special-function units idle. So each run of FMAs
  // waits for the first exponential of the run before.
  template <int FIRST, int END> DEVICE void exponentiate(const Scores& s, Scores& p, float scale) const {
    constexpr int RUN = 16;
    UNROLL for (int i = FIRST; i != END; ++i) {
      float own = i < RUN ? offset[half_of(i)] : only_after(p[(i / RUN - 1) * RUN], offset[half_of(i)]);
      p[i] = exp2_approx(fmaf(s[i], scale, -own));
    }
  }

  // Where a row's largest score is positive, it needs half as many instructions, and no branch.
  DEVICE void raise_positive_largest(const Scores& s) {
    UNROLL for (int half = 0; RETURN_MAX && half < 2; ++half) {
      float& largest = state.largest[half];
      largest = largest > 0 ? __int_as_float(max(own_max_bits(s, half), __float_as_int(largest))) : largest;
    }
  }

  DEVICE void sum_block(const Scores& p) {
    UNROLL for (int i = 0; i < SCORES; ++i) {
      float& sum = block_sum[half_of(i)];
      sum = i == 0 || i == 2 ? p[i] : sum + p[i];
    }
  }

  DEVICE void update_sum() {
    UNROLL for (int half = 0; half < 2; ++half) state.row_sum[half] += block_sum[half];
    pin(state.row_sum);  // or the compiler puts the additions off to the sums' next use, and keeps all of P until then
  }

 protected:
  float offset[2];  // of the references
  float block_sum[2] = {};
  bool are_settled;  // all rows of the warp

  // Against a positive number, floats compare like integers, and Hopper has a three-way maximum only for those.
  static DEVICE int own_max_bits(const Scores& s, int half) {
    return reduce_row(s, half, [](float x) { return __float_as_int(x); }, [](int a, int b) { return max(a, b); });
  }

  // For the rows that `raise_positive_largest` leaves out, or that it only sees once a base is subtracted.
  DEVICE void raise_any_largest(const Scores& s) {
    if (RETURN_MAX && !(are_largest_positive & are_settled)) {
      UNROLL for (int half = 0; half < 2; ++half)
        state.largest[half] = quad_max(fmaxf(state.largest[half], own_max(s, half)));
      vote_on_largest();
    }
  }

  DEVICE bool is_settled(int half, float scale) const {
    return fabsf(state.row_max[half] * scale) <= Reference::HUGE && (!POSITIVE_MAX || state.row_max[half] > 0);
  }

  // The general update: raises the chosen rows' max to that of this block, and rescales the row sums.
  DEVICE void raise_max(Scores& s, float scale, const bool (&chosen)[2]) {
    UNROLL for (int half = 0; half < 2; ++half) {
      float old_max = state.row_max[half];
      float block_max = quad_max(own_max(s, half));
      set_max(half, chosen[half] ? fmaxf(old_max, block_max) : old_max, scale);
      rescale[half] = Reference(old_max, scale).factor_to(Reference(state.row_max[half], scale), scale);
      state.row_sum[half] *= rescale[half];
    }
    subtract_new_bases(s, scale, chosen);
  }

 private:
  bool are_largest_positive;

  DEVICE void vote_on_largest() {
    if (RETURN_MAX) are_largest_positive = __all_sync(ALL_LANES, (state.largest[0] > 0) & (state.largest[1] > 0));
  }

  static DEVICE float own_max(const Scores& s, int half) {
    return reduce_row(s, half, [](float x) { return x; }, [](float a, float b) { return fmaxf(a, b); });
  }

  DEVICE void set_max(int half, float row_max, float scale) {
    state.row_max[half] = row_max;
    offset[half] = Reference(row_max, scale).offset;
  }

  // Only the chosen rows have a new max. The others have no base, or have had it subtracted.
  DEVICE void subtract_new_bases(Scores& s, float scale, const bool (&chosen)[2]) {
    are_settled = __all_sync(ALL_LANES, is_settled(0, scale) & is_settled(1, scale));
    if (are_settled) return;
    float base[2];
    UNROLL for (int half = 0; half < 2; ++half)
      base[half] = chosen[half] ? Reference(state.row_max[half], scale).base : 0;
    if (!__any_sync(ALL_LANES, base[0] != 0 || base[1] != 0)) return;
    UNROLL for (int i = 0; i < SCORES; ++i) s[i] -= base[half_of(i)];
  }
};

// For P in 16 bits, which has range to spare. A settled row keeps its max, so a block is exponentiated without a look
// at its own, and a second time only if P came out too large.
class LazyMaxSoftmax : public OnlineSoftmax<false> {
 public:
  // Returns whether it has set `rescale`.
  DEVICE bool update_max(Scores& s, float scale) {
    raise_any_largest(s);
    if (are_settled) return false;
    raise_max(s, scale, {!is_settled(0, scale), !is_settled(1, scale)});
    return true;
  }

  DEVICE bool overflows() const { return __any_sync(ALL_LANES, fmaxf(block_sum[0], block_sum[1]) > LARGEST_SUM); }

  DEVICE void raise_overflowed(Scores& s, float scale) {
    raise_max(s, scale, {quad_max(block_sum[0]) > LARGEST_SUM, quad_max(block_sum[1]) > LARGEST_SUM});
  }

 private:
  static constexpr float LARGEST_SUM = 1 << 14;  // of a thread's P in one row and block; fp16 ends at 2^16
};

// For P in FP8, which has so few bits that a row's largest must be a power of two: on peaked scores, a row max that
// lags by a factor of 3.5 gives up to 1.4 times the error.
class ExactMaxSoftmax : public OnlineSoftmax<true> {
 public:
  // Returns whether it has set `rescale`.
  DEVICE bool update_max(Scores& s, float scale) {
    if (are_settled) {
      int bits[2] = {own_max_bits(s, 0), own_max_bits(s, 1)};
      bool exceeds = (bits[0] > __float_as_int(state.row_max[0])) | (bits[1] > __float_as_int(state.row_max[1]));
      if (!__any_sync(ALL_LANES, exceeds)) return false;
      if (__all_sync(ALL_LANES, __int_as_float(max(bits[0], bits[1])) * scale <= Reference::HUGE)) {
        UNROLL for (int half = 0; half < 2; ++half) raise_settled_max(half, bits[half], scale);
        return true;
      }
    }
    raise_max(s, scale, {true, true});
    return true;
  }

  DEVICE bool overflows() const { return false; }
  DEVICE void raise_overflowed(Scores&, float) {}

 private:
  // `raise_max` for a row that stays settled, in a fifth of the instructions: an exact max moves often. The two must
  // agree to the bit, since a row's neighbours decide which one runs.
  DEVICE void raise_settled_max(int half, int max_bits, float scale) {
    state.row_max[half] = __int_as_float(quad_max(max(max_bits, __float_as_int(state.row_max[half]))));
    float higher = __fmul_rn(state.row_max[half], scale) - LIFT;
    rescale[half] = exp2_approx(offset[half] - higher);
    offset[half] = higher;
    state.row_sum[half] *= rescale[half];
  }
};

static_assert(!(RETURN_MAX && FP8_MMA));
using Softmax = Select<FP8_MMA, ExactMaxSoftmax, LazyMaxSoftmax>;

// The running softmax of a thread's two rows.
//
// A weight is exp2((score - base) * scale - offset), relative to a score `top` of its row. The top only moves when a
// score exceeds it by SLACK (in log2), so most blocks need neither their exact maximum nor a rescaling of the output.
// FP8 has no slack. Each row decides for itself: its result never depends on its neighbours.
#pragma once
#include "call.cuh"
#include "matrix.cuh"

// FP8 has so few bits that a row's largest weight must be a power of two: on peaked scores, a slack of 1.75 already
// gives 1.4 times the error. Its weights are lifted to the top of its range, which ends at 448.
constexpr float SLACK = FP8_MMA ? 0 : 8;
constexpr float LIFT = FP8_MMA ? 8 : 0;

// Usually base is 0 and one FMA does everything. Beyond HUGE, the rounding of top * scale would show in the weights,
// so the top is subtracted first.
struct Reference {
  static constexpr float HUGE = 1024;
  float base, offset;

  DEVICE Reference(float top, float scale) {
    bool small = fabsf(top * scale) <= HUGE;
    base = small || top == -INFINITY ? 0 : top;
    offset = (small ? __fmul_rn(top, scale) : 0) - LIFT;
  }

  // Turns weights relative to this into weights relative to a higher one. The exponent is positive only for a row that
  // had seen no key, whose zeros must stay zeros.
  DEVICE float factor_to(const Reference& higher, float scale) const {
    return exp2_approx(fminf(fmaf(base - higher.base, scale, offset - higher.offset), 0));
  }
};

DEVICE float quad_max(float x) {
  x = fmaxf(x, __shfl_xor_sync(ALL_LANES, x, 1));
  return fmaxf(x, __shfl_xor_sync(ALL_LANES, x, 2));
}

DEVICE float quad_sum(float x) {
  x += __shfl_xor_sync(ALL_LANES, x, 1);
  return x + __shfl_xor_sync(ALL_LANES, x, 2);
}

// Folds one row of a thread's scores, in two chains.
template <int N, class Read, class Fold>
DEVICE auto fold_row(const float (&scores)[N], int half, Read read, Fold fold) {
  auto even = read(scores[2 * half]);
  auto odd = read(scores[2 * half + 1]);
  UNROLL for (int i = 4 + 2 * half; i < N; i += 4) {
    even = fold(even, read(scores[i]));
    odd = fold(odd, read(scores[i + 1]));
  }
  return fold(even, odd);
}

struct RowResult {
  bool blind;    // the row is padding or saw no key
  float factor;  // for its output
  float lse;
  float base, shift;  // a probability is exp2((score - base) * scale - shift)
};

// From a row's top and the sum of all its weights.
DEVICE RowResult row_result(float top, float total, bool is_padding, const Scoring& scoring, Units units, int head) {
  Reference reference(top, units.exponent);
  bool blind = (total == 0) | is_padding;
  float shift = reference.offset + __log2f(total);
  float lse = blind ? -INFINITY : fmaf(reference.base, units.unit, shift * LN_2);
  float factor = __fdividef(DROPOUT ? scoring.keep_factor : 1, total);
  if (SINKS) {
    // The sink's weight over that of all keys, and how much it makes the sum grow, both in log2.
    float sink = __ldca(scoring.sinks + head);
    float lead = fmaf(fmaf(-reference.base, units.unit, sink), LOG2_E, -shift);
    float beyond_larger = __log2f(1 + exp2_approx(-fabsf(lead)));
    float growth = fmaxf(lead, 0) + beyond_larger;
    lse = blind ? sink : fmaf(beyond_larger, LN_2, lead > 0 ? sink : lse);
    factor *= exp2_approx(-growth);
    shift += growth;
  }
  return {blind, blind ? 0 : factor, lse, blind ? 0 : reference.base, blind ? INFINITY : shift};
}

// What a tile's output needs once its last block is weighed.
struct Totals { float top[2], sum[2]; };

class Softmax {
 public:
  Totals totals;    // the sums cover this thread's columns
  float factor[2];  // what earlier output must be multiplied by, if `weigh` returned true

  // Turns a tile's first block of scores into weights. `scale` is positive and includes log2(e).
  template <int N> DEVICE void begin(float (&scores)[N], float scale) {
    UNROLL for (int half = 0; half < 2; ++half) set_top(half, quad_max(own_max(scores, half)), scale);
    subtract_base(scores, scale);
    exponentiate<true>(scores, scale);
  }

  // Likewise for each later block.
  template <int N> DEVICE bool weigh(float (&scores)[N], float scale) {
    int most[2] = {most_bits(scores, 0), most_bits(scores, 1)};
    bool moved = __any_sync(ALL_LANES, (most[0] >= limit[0]) | (most[1] >= limit[1]));
    if (moved) {
      // Without slack this is common, and worth sparing a second look at the scores.
      bool has_peaks = SLACK == 0 && __all_sync(ALL_LANES, (limit[0] != ALWAYS) & (limit[1] != ALWAYS));
      float peaks[2] = {__int_as_float(most[0]), __int_as_float(most[1])};
      if (!has_peaks) {
        UNROLL for (int half = 0; half < 2; ++half) peaks[half] = own_max(scores, half);
      }
      UNROLL for (int half = 0; half < 2; ++half) raise_top(half, quad_max(peaks[half]), scale);
      subtract_base(scores, scale);
    }
    exponentiate<false>(scores, scale);
    return moved;
  }

 private:
  static constexpr int ALWAYS = -0x7fffffff - 1;
  float offset[2];
  int limit[2];  // the bits of a positive score below which the top stays and the base is 0, or ALWAYS

  // Against a positive limit, floats compare like integers, and Hopper has a three-way maximum only for those.
  template <int N> static DEVICE int most_bits(const float (&scores)[N], int half) {
    auto bits = [](float x) { return __float_as_int(x); };
    return fold_row(scores, half, bits, [](int a, int b) { return max(a, b); });
  }

  template <int N> static DEVICE float own_max(const float (&scores)[N], int half) {
    return fold_row(scores, half, [](float x) { return x; }, [](float a, float b) { return fmaxf(a, b); });
  }

  DEVICE void set_top(int half, float top, float scale) {
    Reference reference(top, scale);
    float bound = top + SLACK / scale;
    totals.top[half] = top;
    offset[half] = reference.offset;
    limit[half] = bound > 0 && reference.base == 0 ? __float_as_int(bound) : ALWAYS;
  }

  DEVICE void raise_top(int half, float peak, float scale) {
    float top = totals.top[half];
    bool exceeds = limit[half] == ALWAYS ? (peak - top) * scale > SLACK : peak >= __int_as_float(limit[half]);
    set_top(half, exceeds ? peak : top, scale);
    factor[half] = Reference(top, scale).factor_to(Reference(totals.top[half], scale), scale);
    totals.sum[half] *= factor[half];
  }

  template <int N> DEVICE void subtract_base(float (&scores)[N], float scale) const {
    float base[2] = {Reference(totals.top[0], scale).base, Reference(totals.top[1], scale).base};
    if (!__any_sync(ALL_LANES, base[0] != 0 || base[1] != 0)) return;
    UNROLL for (int i = 0; i < N; ++i) scores[i] -= base[half_of(i)];
  }

  template <bool FIRST, int N> DEVICE void exponentiate(float (&scores)[N], float scale) {
    UNROLL for (int i = 0; i < N; ++i) {
      scores[i] = exp2_approx(fmaf(scores[i], scale, -offset[half_of(i)]));
      float& sum = totals.sum[half_of(i)];
      sum = FIRST && (i == 0 || i == 2) ? scores[i] : sum + scores[i];
    }
    pin(totals.sum);  // or the additions sink to the sums' next use, and keep all the scores in registers until then
  }
};

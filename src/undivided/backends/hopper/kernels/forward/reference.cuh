// What the unnormalised probabilities of a row are relative to, and how the row is normalised in the end.
//
// P = exp2((score - base) * scale - offset), where base and offset follow from the row max, and `scale` is positive and
// includes log2(e). In 16 bits the row max may lag behind the true maximum (see softmax.cuh), so P may exceed 1.
#pragma once
#include "common/scoring.cuh"
#include "common/sequences.cuh"

// In log2. In FP8 the largest P of a row is 256, near the end of the range, which is 448.
constexpr float LIFT = FP8_MMA ? 8 : 0;

// Usually base is 0 and one FMA does everything. Beyond HUGE, the rounding of row_max * scale would show in P, so the
// row max is subtracted first.
struct Reference {
  static constexpr float HUGE = 1024;
  float base, offset;

  DEVICE Reference(float row_max, float scale) {
    bool small = fabsf(row_max * scale) <= HUGE;
    base = small || row_max == -INFINITY ? 0 : row_max;
    offset = (small ? __fmul_rn(row_max, scale) : 0) - LIFT;
  }

  // Rescales what is relative to this reference to a higher one. The exponent is positive only for a row that had seen
  // no key, whose zeros must stay zeros.
  DEVICE float factor_to(const Reference& higher, float scale) const {
    return exp2_approx(fminf(fmaf(base - higher.base, scale, offset - higher.offset), 0));
  }
};

struct RowResult {
  bool fully_masked;  // the row is padding or saw no key
  float factor;       // normalises its output
  float lse;
  float base, shift;  // a normalised probability is exp2((score - base) * scale - shift)
};

DEVICE RowResult row_result(float row_max, float row_sum, bool is_padding, const Scoring& scoring, Units units,
                            int head) {
  Reference reference(row_max, units.exponent);
  bool fully_masked = (row_sum == 0) | is_padding;
  float shift = reference.offset + __log2f(row_sum);
  float lse = fully_masked ? -INFINITY : fmaf(reference.base, units.unit, shift * LN_2);
  float factor = __fdividef(DROPOUT ? scoring.keep_factor : 1, row_sum);
  if (SINKS) {
    // In log2: `lead` is the sink's probability over that of all keys, and `growth` how much it adds to the row sum.
    float sink = __ldca(scoring.sinks + head);
    float lead = fmaf(fmaf(-reference.base, units.unit, sink), LOG2_E, -shift);
    float beyond_larger = __log2f(1 + exp2_approx(-fabsf(lead)));
    float growth = fmaxf(lead, 0) + beyond_larger;
    lse = fully_masked ? sink : fmaf(beyond_larger, LN_2, lead > 0 ? sink : lse);
    factor *= exp2_approx(-growth);
    shift += growth;
  }
  return {fully_masked, fully_masked ? 0 : factor, lse, fully_masked ? 0 : reference.base,
          fully_masked ? INFINITY : shift};
}

// With RETURN_MAX, a row's statistics have a third entry.
DEVICE float* stats_at(float2* stats, i64 row) { return reinterpret_cast<float*>(stats) + (2 + RETURN_MAX) * row; }

// As it is returned. A maximum passes over NaN, but the sum does not.
DEVICE float largest_score(float largest, float row_sum, const RowResult& result, Units units) {
  return result.fully_masked ? -INFINITY : row_sum != row_sum ? row_sum : largest * units.unit;
}

// Of the four lanes that share two rows, the first two write one each. `stats` may be null.
DEVICE void write_statistics(float* lse, float2* stats, const Batch& batch, const OwnRows& rows,
                             const RowResult (&results)[2], float2 largest = {}) {
  bool second = lane_index() % 2;
  RowResult result = second ? results[1] : results[0];
  i64 at = batch.query_index(second ? rows.at[1] : rows.at[0]);
  bool writes = (lane_index() % 4 < 2) & (second ? rows.exists[1] : rows.exists[0]);
  store_if(writes, lse + at, result.lse);
  store_if(writes && stats, stats_at(stats, at), result.base);
  store_if(writes && stats, stats_at(stats, at) + 1, result.shift);
  if (RETURN_MAX) store_if(writes, stats_at(stats, at) + 2, second ? largest.y : largest.x);
}

// The gradients of a score function's tensors. A warp adds up those of its 16 x WIDTH terms that go to one address:
// all, or each row's, column's or diagonal's. That leaves a lane a few totals, which it adds to global memory in no
// fixed order.
#pragma once
#include "scores/function.cuh"

DEVICE float warp_sum(float x) {
  UNROLL for (int distance = 1; distance < WARP; distance *= 2) x += __shfl_xor_sync(ALL_LANES, x, distance);
  return x;
}

// Of each two neighbouring values, this lane adds up one with another lane, which takes the other.
template <int HALF, int N>
DEVICE void halve(float (&kept)[HALF], const float (&values)[N], bool takes_odd, int other_lane) {
  static_assert(HALF == ceil_div(N, 2));
  UNROLL for (int i = 0; i < HALF; ++i) {
    float even = values[2 * i], odd = 2 * i + 1 < N ? values[2 * i + 1] : 0;
    kept[i] = (takes_odd ? odd : even) + __shfl_sync(ALL_LANES, takes_odd ? even : odd, other_lane);
  }
}

// Likewise of each four, among four lanes. This one has a place there, and the others' differ in bit 0 and in bit 1.
template <int QUARTER, int N>
DEVICE void quarter(float (&kept)[QUARTER], const float (&values)[N], int place, int first_other, int second_other) {
  float halved[ceil_div(N, 2)];
  halve(halved, values, place % 2, first_other);
  halve(kept, halved, place / 2, second_other);
}

// Each way to sum has PARTS in a thread, of which element i joins `part(i)`. `reduce` turns those into TOTALS, and
// `pair` gives a row of the warp and a column that have the address of each.

struct OverAll {
  static constexpr int PARTS = 2, TOTALS = 1;
  static DEVICE int part(int i) { return half_of(i); }
  static DEVICE void reduce(float (&totals)[TOTALS], const float (&parts)[PARTS], int) {
    totals[0] = parts[0] + parts[1];
  }
  static DEVICE int2 pair(int, int) { return {0, 0}; }
};

struct AlongRows {
  static constexpr int PARTS = 2, TOTALS = 1;
  static DEVICE int part(int i) { return half_of(i); }
  static DEVICE void reduce(float (&totals)[TOTALS], const float (&parts)[PARTS], int lane) {
    halve(totals, parts, lane % 2, lane ^ 1);
    float both = totals[0] + __shfl_xor_sync(ALL_LANES, totals[0], 2);
    totals[0] = lane % 4 < 2 ? both : 0;
  }
  static DEVICE int2 pair(int, int lane) { return {lane / 4 + lane % 2 * 8, 0}; }
};

template <int WIDTH> struct AlongColumns {
  static constexpr int PARTS = WIDTH / 4, TOTALS = ceil_div(WIDTH, WARP);
  static DEVICE int part(int i) { return i / 4 * 2 + i % 2; }
  static DEVICE void reduce(float (&totals)[TOTALS], const float (&parts)[PARTS], int lane) {
    float eights[WIDTH / 8];
    halve(eights, parts, lane / 4 % 2, lane ^ 4);
    quarter(totals, eights, lane / 8, lane ^ 8, lane ^ 16);
  }
  static DEVICE int2 pair(int n, int lane) { return {0, n * WARP + lane / 8 * 8 + lane % 4 * 2 + lane / 4 % 2}; }
};

// With r = lane / 4 and q = lane % 4, part 2 k + odd is on the diagonal column - row + 16 = 8 (k + 1) + 2 q - r + odd.
template <int WIDTH> struct AlongDiagonals {
  static constexpr int EIGHTS = WIDTH / 8 + 1;
  static constexpr int PARTS = 2 * EIGHTS, TOTALS = ceil_div(EIGHTS + 1, 4);
  static DEVICE int part(int i) { return 2 * (i / 4 + 1 - half_of(i)) + i % 2; }

  static DEVICE void reduce(float (&totals)[TOTALS], const float (&parts)[PARTS], int lane) {
    int r = lane / 4, q = lane % 4;
    auto at = [&](int k, int odd) { return 0 <= k && k < EIGHTS ? parts[2 * k + odd] : 0; };
    // An odd part joins an even one of the row above. From the first row, it joins the last row's next.
    float joined[EIGHTS + 2] = {};
    UNROLL for (int k = 0; k <= EIGHTS; ++k)
      joined[k + 1] = at(k, 0) + __shfl_sync(ALL_LANES, r ? at(k, 1) : at(k - 1, 1), lane + 4);
    // Now four lanes, one for each q, have the diagonals 8 k + residue.
    float eights[EIGHTS + 1];
    UNROLL for (int k = 0; k <= EIGHTS; ++k) eights[k] = 2 * q < r ? joined[k + 1] : joined[k];
    auto lane_with = [&](int other_q) { return ((2 * other_q - residue(lane)) & 7) * 4 + other_q; };
    quarter(totals, eights, q, lane_with(q ^ 1), lane_with(q ^ 2));
  }

  static DEVICE int residue(int lane) { return (2 * (lane % 4) - lane / 4) & 7; }
  static DEVICE int2 pair(int n, int lane) { return {WARP_ROWS, n * WARP + lane % 4 * 8 + residue(lane)}; }
};

template <Level LEVEL, int WIDTH, bool BY_KEYS>
using WayToSum = Select<LEVEL == ScoreFunction<WIDTH, BY_KEYS>::ROW, AlongRows,
                        Select<LEVEL == ScoreFunction<WIDTH, BY_KEYS>::COLUMN, AlongColumns<WIDTH>,
                               Select<LEVEL == DISTANCE, AlongDiagonals<WIDTH>, OverAll>>>;

// Where an index is clamped, whole blocks go to one address, and L2 would take those additions one by one.
template <int N> DEVICE void add_totals(float* const (&sums)[N], float (&totals)[N], int lane) {
  u64 first = __shfl_sync(ALL_LANES, u64(sums[0]), 0);
  bool are_one = true;
  UNROLL for (float* sum : sums) are_one &= u64(sum) == first;
  if (__all_sync(ALL_LANES, are_one)) {
    UNROLL for (int n = 1; n < N; ++n) totals[0] += totals[n], totals[n] = 0;
    float all = warp_sum(totals[0]);
    totals[0] = lane == 0 ? all : 0;
  }
  UNROLL for (int n = 0; n < N; ++n) add_unless_zero(sums[n], totals[n]);
}

// For the function's first COUNT loads that get a gradient. for_each(visit) calls visit(i, operands, the gradient of
// the result) for each of this thread's elements.
template <int COUNT, int WIDTH, bool BY_KEYS, class ForEach>
DEVICE void add_to_sums_of(const ScoreFunction<WIDTH, BY_KEYS>& function, BlockPairs<BY_KEYS> block, ForEach for_each) {
  if constexpr (COUNT > 0) {
    add_to_sums_of<COUNT - 1>(function, block, for_each);
    constexpr int LOAD = COUNT - 1;
    if constexpr (ScoreCode::sum_level(LOAD) == EACH_SCORE) {
      for_each([&](int, const ScoreCode::Operands& operands, float gradient) {
        add_unless_zero(ScoreCode::sum_of_score<LOAD>(operands), ScoreCode::term<LOAD>(operands, gradient));
      });
    } else {
      using Way = WayToSum<ScoreCode::sum_level(LOAD), WIDTH, BY_KEYS>;
      float parts[Way::PARTS], totals[Way::TOTALS], *sums[Way::TOTALS];
      UNROLL for (float& part : parts) part = -0.f;
      for_each([&](int i, const ScoreCode::Operands& operands, float gradient) {
        parts[Way::part(i)] += ScoreCode::term<LOAD>(operands, gradient);
      });
      Way::reduce(totals, parts, function.lane);
      UNROLL for (int n = 0; n < Way::TOTALS; ++n) {
        int2 pair = Way::pair(n, function.lane);
        sums[n] = ScoreCode::sum<LOAD>(block.at(function.first_row_of_warp() + pair.x, pair.y));
      }
      add_totals(sums, totals, function.lane);
    }
  }
}

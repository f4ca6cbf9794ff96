// The way through a user's score function and back. `apply` takes the scores through the function, and `ds` gives the
// gradient of its input from P and dP. `add_to_sums` is for the gradients of its tensors.
#pragma once
#include "backward/derivatives.cuh"
#include "backward/memory.cuh"
#include "common/scorer.cuh"
#include "scores/sums.cuh"

using BackwardScorer = Scorer<BLOCK, BY_KEYS, Shared>;

// Also for a pass that needs no dS.
struct NoSlope {
  static constexpr bool NEEDS_DP_FIRST = false;

  DEVICE void apply(const BackwardScorer& scorer, Scores& s, Scores&, const StepStatistics&) {
    scorer.apply_function(s);
  }
  DEVICE float ds(const BackwardScorer&, int, float p, float after_dropout, float dp, float delta) {
    return DropoutGradient::ds(p, after_dropout, dp, delta);
  }
  DEVICE void add_to_sums(const BackwardScorer&) {}
};

// Works out the derivatives once dS is known. The inputs take registers only where those read them.
class LateSlope {
 public:
  static constexpr bool NEEDS_DP_FIRST = false;

  DEVICE void apply(const BackwardScorer& scorer, Scores& s, Scores&, const StepStatistics&) {
    UNROLL for (int i = 0; i < SCORES; ++i) inputs[i] = s[i];
    if (KEEPS_INPUTS) pin(inputs);  // or the compiler keeps every intermediate value instead
    scorer.apply_function(s);
  }

  DEVICE float ds(const BackwardScorer& scorer, int i, float p, float after_dropout, float dp, float delta) {
    of_results[i] = DropoutGradient::ds(p, after_dropout, dp, delta);
    if (i % 2) rounded[i / 2] = round_pair(of_results[i - 1], of_results[i]);
    return ScoreCode::of_input(scorer.operands(i, inputs[i]), of_results[i]);
  }

  // It starts from dS as the products get it. If the slope is 1, that is their operand, and takes no more registers.
  DEVICE void add_to_sums(const BackwardScorer& scorer) {
    if (ScoreCode::LOADS && rank_in_pair()) return;
    add_to_sums_of<ScoreCode::LOADS>(scorer.function, {scorer.first_pair()}, [&](auto visit) {
      UNROLL for (int i = 0; i < SCORES; ++i) {
        float2 pair = widen_pair(rounded[i / 2]);
        visit(i, scorer.operands(i, inputs[i]), i % 2 ? pair.y : pair.x);
      }
    });
  }

 private:
  Scores inputs, of_results;
  u32 rounded[SCORES / 2];
};

// A slope that varies goes into dP at once, and so needs no registers. That leaves no dS of the result, which
// the gradients of tensors would need, and no dP for dropout.
struct FoldedSlope {
  static constexpr bool NEEDS_DP_FIRST = true;

  DEVICE void apply(const BackwardScorer& scorer, Scores& s, Scores& dp, const StepStatistics& statistics) {
    UNROLL for (int i = 0; i < SCORES; ++i) {
      ScoreCode::Operands operands = scorer.operands(i, s[i]);
      dp[i] = (dp[i] - statistics.delta(i)) * ScoreCode::slope(operands);
      s[i] = ScoreCode::result(operands);
    }
  }
  DEVICE float ds(const BackwardScorer&, int, float p, float, float dp, float) { return chained(p, dp); }
  DEVICE void add_to_sums(const BackwardScorer&) {}
};

using ScoreGradient = Select<!SCORE || !NEEDS_DS, NoSlope, Select<FOLDS_SLOPE, FoldedSlope, LateSlope>>;

// A user's score function, for a warpgroup's block.
//
// `fetch` works out all that does not vary with each score, best while the block's product runs. A thread keeps what
// belongs to its two rows. What belongs to a column or to a diagonal is shared, by a producer or within each warp.
// Without COLUMN_WORDS or DIAGONAL_WORDS for that, each thread works it out by itself.
#pragma once
#include "scores/shared_values.cuh"

template <int WIDTH, bool BY_KEYS> class ScoreFunction {
 public:
  static constexpr Level ROW = BY_KEYS ? KEY : QUERY, COLUMN = BY_KEYS ? QUERY : KEY;
  BlockPairs<BY_KEYS> block;

  template <class Shared> DEVICE ScoreFunction(Shared& shared, int group) : group(group) {
    if constexpr (SHARES_VALUES)
      own_values = all_values = &shared.score_values[PRODUCER_SHARES ? 0 : 4 * group + warp_in_group];
  }

  // For the CTA's `count`th block. move(pair, half) may move an element's pair, and then nothing may be shared.
  template <class Move> DEVICE void fetch(Pair first, u32 count, Move move) {
    block = {first};
    UNROLL for (int half = 0; half < 2; ++half) {
      Pair pair = move(pair_of(2 * half), half);
      of_heads[half] = ScoreCode::hoisted<HEAD>(pair);
      of_rows[half] = ScoreCode::hoisted<ROW>(pair);
    }
    if constexpr (PRODUCER_SHARES) own_values = all_values + count % VALUE_STAGES;
    else if constexpr (SHARES_VALUES) own_values->fill(block, first_row_of_warp(), lane);
  }

  // For one of this thread's elements.
  template <class Move> DEVICE ScoreCode::Operands operands(int i, float product, Move move) const {
    Pair pair = move(pair_of(i), half_of(i));
    auto of_column = COLUMN_WORDS ? shared_of_column(i) : ScoreCode::hoisted<COLUMN>(pair);
    auto of_diagonal = DIAGONAL_WORDS ? shared_of_diagonal(i) : ScoreCode::hoisted<DISTANCE>(pair);
    if constexpr (BY_KEYS) return {pair, product, of_heads[half_of(i)], of_column, of_rows[half_of(i)], of_diagonal};
    else return {pair, product, of_heads[half_of(i)], of_rows[half_of(i)], of_column, of_diagonal};
  }

  DEVICE int first_row_of_warp() const { return warp_in_group * WARP_ROWS; }
  const int lane = SCORE ? held(lane_index()) : 0;

 private:
  using OfColumn = ScoreCode::Hoisted<COLUMN>;
  using OfDiagonal = ScoreCode::Hoisted<DISTANCE>;

  const int warp_in_group = SCORE ? uniform(warp_row() / WARP_ROWS) : 0;
  const int group;
  SharedValues<WIDTH> *all_values, *own_values;
  ScoreCode::Hoisted<HEAD> of_heads[2];
  ScoreCode::Hoisted<ROW> of_rows[2];

  DEVICE Pair pair_of(int i) const {
    int row = PACK_GQA > 1 ? own_row(half_of(i)) : first_row_of_warp() + lane / 4 + 8 * half_of(i);
    return block.at(row, 2 * (lane % 4) + column_of(i), own_head(half_of(i)));
  }

  DEVICE OfColumn shared_of_column(int i) const {
    OfColumn values;
    UNROLL for (int word = 0; word < COLUMN_WORDS; ++word) values.words[word] = own_values->of_column(word, lane, i);
    return values;
  }

  DEVICE OfDiagonal shared_of_diagonal(int i) const {
    int row = PRODUCER_SHARES ? group * GROUP_ROWS + first_row_of_warp() : 0;
    OfDiagonal values;
    UNROLL for (int word = 0; word < DIAGONAL_WORDS; ++word)
      values.words[word] = own_values->of_diagonal(word, row, lane, i);
    return values;
  }
};

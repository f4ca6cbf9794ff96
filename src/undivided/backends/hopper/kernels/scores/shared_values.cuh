// The values of a score function that belong to a block's columns or to its diagonals. The lanes of one warp work them
// out side by side, and pass them through shared memory to the threads that need them.
#pragma once
#include "common/pack_gqa.cuh"
#include "scores/primitives.cuh"
#include "score_code.cuh"  // ScoreCode: see score_code.py

constexpr bool SHARES_VALUES = COLUMN_WORDS + DIAGONAL_WORDS > 0;
constexpr bool FUNCTION_TAKES_GAIN = SCORE && !BIAS_BITS && !ALIBI;  // which often costs it nothing

// Rows and columns count from those of `first`.
template <bool BY_KEYS> struct BlockPairs {
  Pair first;

  DEVICE Pair at(int row, int column, int head = 0) const {
    int p = wrapping_add(first.p, BY_KEYS ? column : row), j = wrapping_add(first.j, BY_KEYS ? row : column);
    return {first.arguments, first.b, first.h + head, p, j, first.gain};
  }
};

// For SHARED_ROWS rows. Entry t of a diagonal's word is for column - row + SHARED_ROWS - 1.
template <int WIDTH> class alignas(8) SharedValues {
 public:
  // By a warp. All loads of a round start before its first store waits for one.
  template <bool BY_KEYS> DEVICE void fill(const BlockPairs<BY_KEYS>& block, int first_row, int lane) {
    constexpr Level COLUMN = BY_KEYS ? QUERY : KEY;
    ScoreCode::Hoisted<COLUMN> columns[LANE_COLUMNS + 1];
    ScoreCode::Hoisted<DISTANCE> diagonals[LANE_DIAGONALS + 1];
    auto work_out_diagonals = [&](int first) {
      UNROLL for (int i = 0; i < LANE_DIAGONALS; ++i)
        diagonals[i] = ScoreCode::hoisted<DISTANCE>(block.at(first_row + SHARED_ROWS - 1, first + i * WARP + lane));
    };
    UNROLL for (int i = 0; i < LANE_COLUMNS; ++i) columns[i] = ScoreCode::hoisted<COLUMN>(block.at(0, i * WARP + lane));
    if (ROUNDS == 1) work_out_diagonals(0);
    __syncwarp();
    UNROLL for (int i = 0; i < LANE_COLUMNS; ++i) {
      UNROLL for (int word = 0; word < COLUMN_WORDS; ++word)
        put(column(word), i * WARP, WIDTH, lane, columns[i].words[word]);
    }
    ROLLED for (int round = 0; round < ROUNDS; ++round) {
      int first = round * LANE_DIAGONALS * WARP;
      if (ROUNDS > 1) work_out_diagonals(first);
      UNROLL for (int i = 0; i < LANE_DIAGONALS; ++i) {
        UNROLL for (int word = 0; word < DIAGONAL_WORDS; ++word)
          put(diagonal(word), first + i * WARP, DIAGONALS, lane, diagonals[i].words[word]);
      }
    }
    __syncwarp();
  }

  // These two are for element i of a thread's scores.
  DEVICE u32 of_column(int word, int lane, int i) { return column(word)[2 * (lane & 3) + column_of(i)]; }

  DEVICE u32 of_diagonal(int word, int warp_row, int lane, int i) {
    const u32* own = diagonal(word) + (SHARED_ROWS - 1 - warp_row - lane / 4 + 2 * (lane & 3));
    return own[column_of(i) - 8 * half_of(i)];
  }

 private:
  static constexpr int DIAGONALS = WIDTH + SHARED_ROWS - 1;
  // A producer has too few registers to hold all its words at once.
  static constexpr int ROUNDS = PRODUCER_SHARES && DIAGONAL_WORDS ? DIAGONAL_WORDS + (COLUMN_WORDS > 0) : 1;
  static constexpr int LANE_COLUMNS = COLUMN_WORDS ? ceil_div(WIDTH, WARP) : 0;
  static constexpr int LANE_DIAGONALS = DIAGONAL_WORDS ? ceil_div(DIAGONALS, ROUNDS * WARP) : 0;  // in each round

  u32 words[SHARES_VALUES ? COLUMN_WORDS * WIDTH + DIAGONAL_WORDS * (DIAGONALS + 1) : 1];

  DEVICE u32* column(int word) { return words + word * WIDTH; }
  DEVICE u32* diagonal(int word) { return column(COLUMN_WORDS) + word * (DIAGONALS + 1); }

  static DEVICE void put(u32* entries, int first, int count, int lane, u32 word) {
    store_shared_if((ROUNDS == 1 && first + WARP <= count) || first + lane < count, entries + first + lane, word);
  }
};

// With PRODUCER_SHARES, the warp that streams K fills a block's values for the whole tile, and K's barrier announces
// them. It does so before it waits for K's buffer, and consumers read them after they have released that. So the ring
// is two longer than K's.
constexpr int VALUE_STAGES = STAGES + 2;

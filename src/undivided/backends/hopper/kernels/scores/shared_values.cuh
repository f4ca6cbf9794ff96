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
  // By a warp. Its loads from global memory are in flight together, as far as a producer's registers allow.
  template <bool BY_KEYS> DEVICE void fill(const BlockPairs<BY_KEYS>& block, int first_row, int lane) {
    constexpr int COLUMNS = COLUMN_WORDS ? ceil_div(WIDTH, WARP) : 0;
    constexpr int ALL = DIAGONAL_WORDS ? ceil_div(DIAGONALS, WARP) : 0;
    constexpr int ROUNDS = PRODUCER_SHARES && DIAGONAL_WORDS ? DIAGONAL_WORDS + (COLUMNS > 0) : 1;
    constexpr int EACH = ceil_div(ALL, ROUNDS);
    ScoreCode::Hoisted<BY_KEYS ? QUERY : KEY> columns[COLUMNS + 1];
    ScoreCode::Hoisted<DISTANCE> diagonals[EACH + 1];
    auto work_out_diagonals = [&](int first) {
      UNROLL for (int i = 0; i < EACH; ++i)
        diagonals[i] = ScoreCode::hoisted<DISTANCE>(block.at(first_row + SHARED_ROWS - 1, first + i * WARP + lane));
    };
    auto put = [&](u32* entries, int first, int count, u32 word) {
      store_shared_if((ROUNDS == 1 && first + WARP <= count) || first + lane < count, entries + first + lane, word);
    };
    auto put_diagonals = [&](int first) {
      UNROLL for (int i = 0; i < EACH; ++i) {
        UNROLL for (int word = 0; word < DIAGONAL_WORDS; ++word)
          put(diagonal(word), first + i * WARP, DIAGONALS, diagonals[i].words[word]);
      }
    };
    UNROLL for (int i = 0; i < COLUMNS; ++i)
      columns[i] = ScoreCode::hoisted<BY_KEYS ? QUERY : KEY>(block.at(0, i * WARP + lane));
    if (ROUNDS == 1) work_out_diagonals(0);
    __syncwarp();
    UNROLL for (int i = 0; i < COLUMNS; ++i) {
      UNROLL for (int word = 0; word < COLUMN_WORDS; ++word) put(column(word), i * WARP, WIDTH, columns[i].words[word]);
    }
    ROLLED for (int round = 0; round < ROUNDS; ++round) {
      if (ROUNDS > 1) work_out_diagonals(round * EACH * WARP);
      put_diagonals(round * EACH * WARP);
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
  u32 words[SHARES_VALUES ? COLUMN_WORDS * WIDTH + DIAGONAL_WORDS * (DIAGONALS + 1) : 1];

  DEVICE u32* column(int word) { return words + word * WIDTH; }
  DEVICE u32* diagonal(int word) { return column(COLUMN_WORDS) + word * (DIAGONALS + 1); }
};

// With PRODUCER_SHARES, the warp that streams K fills a block's values for the whole tile, and K's barrier announces
// them. It does so before it waits for K's buffer, and consumers read them after they have released that. So the ring
// is two longer than K's.
constexpr int VALUE_STAGES = STAGES + 2;

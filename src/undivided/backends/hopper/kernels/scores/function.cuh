// A user's score function, for a warpgroup's block.
//
// `fetch` works out all that does not vary with each score, best while the block's product runs. A thread keeps what
// belongs to its two rows. What belongs to a column or to a diagonal, the lanes of a warp work out side by side and
// pass through shared memory. Without COLUMN_WORDS or DIAGONAL_WORDS for that, each thread works it out by itself.
#pragma once
#include "common/pack_gqa.cuh"
#include "scores/primitives.cuh"
#include "score_code.cuh"  // ScoreCode: see score_code.py

constexpr bool SHARES_VALUES = COLUMN_WORDS + DIAGONAL_WORDS > 0;

// Of one warp, with 16 rows. Entry t of a diagonal's word is for column - row + 15. Its second copy lies one place
// further, so that every thread finds its two neighbours in 8 aligned bytes.
template <int WIDTH> struct alignas(8) SharedValues {
  static constexpr int DIAGONALS = WIDTH + WARP_ROWS - 1;
  u32 words[SHARES_VALUES ? COLUMN_WORDS * WIDTH + DIAGONAL_WORDS * 2 * (DIAGONALS + 1) : 1];

  DEVICE u32* column(int word) { return words + word * WIDTH; }
  DEVICE u32* diagonal(int word, int copy) { return column(COLUMN_WORDS) + (2 * word + copy) * (DIAGONALS + 1) + copy; }
};

// Rows and columns count from the warpgroup's first of a block.
template <bool BY_KEYS> struct BlockPairs {
  Pair first;

  DEVICE Pair at(int row, int column, int head = 0) const {
    int p = wrapping_add(first.p, BY_KEYS ? column : row), j = wrapping_add(first.j, BY_KEYS ? row : column);
    return {first.arguments, first.b, first.h + head, p, j, first.gain};
  }
};

template <int WIDTH, bool BY_KEYS> class ScoreFunction {
 public:
  static constexpr Level ROW = BY_KEYS ? KEY : QUERY, COLUMN = BY_KEYS ? QUERY : KEY;
  BlockPairs<BY_KEYS> block;

  template <class Shared> DEVICE ScoreFunction(Shared& shared, int group) {
    if constexpr (SHARES_VALUES) shared_values = &shared.score_values[4 * group + warp_in_group];
  }

  // move(pair, half) may move the pair of a thread's element. Then nothing may be shared.
  template <class Move> DEVICE void fetch(Pair first, Move move) {
    block = {first};
    UNROLL for (int half = 0; half < 2; ++half) {
      Pair pair = move(pair_of(2 * half), half);
      of_heads[half] = ScoreCode::hoisted<HEAD>(pair);
      of_rows[half] = ScoreCode::hoisted<ROW>(pair);
    }
    if constexpr (SHARES_VALUES) share();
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
  using Values = SharedValues<WIDTH>;
  using OfColumn = ScoreCode::Hoisted<COLUMN>;
  using OfDiagonal = ScoreCode::Hoisted<DISTANCE>;

  const int warp_in_group = SCORE ? uniform(warp_row() / WARP_ROWS) : 0;
  Values* shared_values;
  ScoreCode::Hoisted<HEAD> of_heads[2];
  ScoreCode::Hoisted<ROW> of_rows[2];

  DEVICE Pair pair_of(int i) const {
    int row = PACK_GQA > 1 ? own_row(half_of(i)) : first_row_of_warp() + lane / 4 + 8 * half_of(i);
    return block.at(row, 2 * (lane % 4) + column_of(i), own_head(half_of(i)));
  }

  // All loads from global memory start before the first store waits for one.
  DEVICE void share() {
    constexpr int COLUMNS = COLUMN_WORDS ? ceil_div(WIDTH, WARP) : 0;
    constexpr int DIAGONALS = DIAGONAL_WORDS ? ceil_div(Values::DIAGONALS, WARP) : 0;
    OfColumn columns[COLUMNS + 1];
    OfDiagonal diagonals[DIAGONALS + 1];
    UNROLL for (int i = 0; i < COLUMNS; ++i) columns[i] = ScoreCode::hoisted<COLUMN>(block.at(0, i * WARP + lane));
    UNROLL for (int i = 0; i < DIAGONALS; ++i)
      diagonals[i] = ScoreCode::hoisted<DISTANCE>(block.at(first_row_of_warp() + WARP_ROWS - 1, i * WARP + lane));
    __syncwarp();
    UNROLL for (int i = 0; i < COLUMNS; ++i) {
      UNROLL for (int word = 0; word < COLUMN_WORDS; ++word)
        put(shared_values->column(word), i * WARP, WIDTH, columns[i].words[word]);
    }
    UNROLL for (int i = 0; i < DIAGONALS; ++i) {
      UNROLL for (int n = 0; n < 2 * DIAGONAL_WORDS; ++n)
        put(shared_values->diagonal(n / 2, n % 2), i * WARP, Values::DIAGONALS, diagonals[i].words[n / 2]);
    }
    __syncwarp();
  }

  DEVICE void put(u32* entries, int first, int count, u32 word) const {
    store_shared_if(first + WARP <= count || first + lane < count, entries + first + lane, word);
  }

  static DEVICE u32 one_of_two(const u32* neighbours, int i) {
    uint2 both = *reinterpret_cast<const uint2*>(neighbours);
    return i % 2 ? both.y : both.x;
  }

  DEVICE OfColumn shared_of_column(int i) const {
    OfColumn values;
    UNROLL for (int word = 0; word < COLUMN_WORDS; ++word)
      values.words[word] = one_of_two(shared_values->column(word) + 2 * (lane % 4) + i / 4 * 8, i);
    return values;
  }

  DEVICE OfDiagonal shared_of_diagonal(int i) const {
    int first = 2 * (lane % 4) + 7 - lane / 4, further = (i / 4 + 1 - half_of(i)) * 8;
    OfDiagonal values;
    UNROLL for (int word = 0; word < DIAGONAL_WORDS; ++word)
      values.words[word] = one_of_two(shared_values->diagonal(word, first & 1) + first + further, i);
    return values;
  }
};

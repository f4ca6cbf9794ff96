// A dense bias on its way through shared memory. Each warpgroup has a ring of its own, which it needs only for a
// moment of each step, so that even one stage is refilled in time.
#pragma once
#include "schedule/tiles.cuh"

// Queries are its rows, also where they are the scores' columns. A float takes the place of two elements.
template <int WIDTH, bool BY_KEYS> struct BiasBlock {
  static constexpr int SPREAD = BIAS_BITS == 32 ? 2 : 1;
  using Storage = Matrix<BY_KEYS ? WIDTH : GROUP_ROWS, SPREAD * (BY_KEYS ? GROUP_ROWS : WIDTH)>;
  Storage matrix;

  // Calls visit(i, bias) for each of this thread's elements.
  template <class Visit> DEVICE void for_each(Visit visit) const {
    int lane = lane_index();
    if constexpr (BIAS_BITS == 32 && BY_KEYS) {
      u32 start = matrix.address(lane % 4 * 2, 2 * fragment_row(0));
      UNROLL for (int i = 0; i < WIDTH / 2; ++i)
        visit(i, load_float((start ^ (i % 2 * 16 + half_of(i) * 32)) + column_of(i) * LINE_BYTES));
    } else if constexpr (BIAS_BITS == 32) {
      u32 start = matrix.address(fragment_row(0), lane % 4 * 4);
      UNROLL for (int i = 0; i < WIDTH / 2; i += 2) {
        float2 pair = load_pair(Storage::along(start, i / 4) + half_of(i) * 8 * LINE_BYTES);
        visit(i, pair.x);
        visit(i + 1, pair.y);
      }
    } else {
      u32 start = BY_KEYS ? matrix.address(lane / 16 * 8 + lane % 8, warp_row() + lane / 8 % 2 * 8)
                          : matrix.address(warp_row() + lane % 16, lane / 16 * 8);
      UNROLL for (int i = 0; i < WIDTH / 16; ++i) {
        u32 pairs[4];
        load_matrices<BY_KEYS>(pairs, BY_KEYS ? start + 16 * i * LINE_BYTES : Storage::along(start, i));
        UNROLL for (int j = 0; j < 4; ++j) {
          float2 pair = widen_pair(pairs[j]);
          visit(8 * i + 2 * j, pair.x);
          visit(8 * i + 2 * j + 1, pair.y);
        }
      }
    }
  }
};

using BiasRing = Ring<BIAS_STAGES>;

// The part of a producer warp.
template <int GROUPS, int WIDTH, bool BY_KEYS> class BiasLoader {
 public:
  template <class Shared> DEVICE void load(const Call& call, Shared& shared, const Tile& tile, int heads) {
    if constexpr (BIAS_BITS) {
      int batch = call.bias_batch[tile.rows.batch];
      list.walk(shared.board, tile, heads, false, [&](Block block, int head) {
        ROLLED for (int group = 0; group < GROUPS; ++group) {
          int row = tile.row + group * GROUP_SPAN;
          int column = tile.column + block.index * WIDTH;
          Place at = {BY_KEYS ? column : row, BY_KEYS ? tile.columns.head + head : tile.rows.head, batch};
          int key = call.bias_has_keys ? (BY_KEYS ? row : column) : 0;
          auto& target = shared.bias[group * BIAS_STAGES + ring.slot];
          shared.bias_pipe[group].await_free(ring);
          Barrier& full = shared.bias_pipe[group].full[ring.slot];
          constexpr int BOX_ROWS = BY_KEYS ? WIDTH : PACK_GQA * GROUP_SPAN;
          target.matrix.template load<BiasBlock<WIDTH, BY_KEYS>::Storage::BREADTH, BOX_ROWS>(
              call.bias, at, full, key * target.SPREAD);
        }
        ring.advance();
      });
    }
  }

 private:
  ListReader list;
  BiasRing ring;
};

// A consumer warpgroup's way from a block of products q.k to its scores: softcap, bias, ALiBi, a user's function,
// and then masking. The forward and backward kernels share it, so their scores agree to the last bit.
#pragma once
#include "common/bias.cuh"
#include "common/dropout.cuh"
#include "scores/function.cuh"

// `Shared` has a board, and the bias's blocks and pipes.
template <int WIDTH, bool BY_KEYS, class Shared> class Scorer {
 public:
  ScoreFunction<WIDTH, BY_KEYS> function;

  DEVICE Scorer(const Call& call, Shared& shared, int group)
      : function(shared, group), call(call), shared(shared), group(group) {}

  // Waits for a tile, and returns the length of its list.
  DEVICE int open(u32 tile_count) {
    count = tile_count;
    shared.board.tiles.await(count);
    full = {uniform(tile().full.first), uniform(tile().full.count)};
    if (TILE_UNITS) prescales = uniform(tile().descale_scores != 1);
    return uniform(tile().blocks);
  }

  // Fetches what a block needs from global memory, best while its products run. Returns its index.
  DEVICE int fetch(int left, int head_in_tile = 0) {
    block = list.peek(shared.board, tile(), left);
    if (MASKED || ALIBI || DROPOUT || SCORE) head = BY_KEYS ? tile().columns.head + head_in_tile : tile().rows.head;
    UNROLL for (int half = 0; ALIBI && half < 2; ++half)
      slopes[half] = __ldca(call.scoring.slopes + slope_index() + head + own_head(half)) / call.scoring.units.unit;
    if constexpr (MASKED) {
      Place rows = {first_row(), head, tile().mask_batch};
      if (block.partial) mask_bits.read(call.mask, rows, first_column(), call.batch.seq_q, call.batch.seq_k);
    }
    if constexpr (TREE) {
      UNROLL for (int half = 0; half < 2; ++half)
        tree_bits[half] = full.has(block.index) ? 0 : nodes().read(half, first_column());
    }
    if constexpr (SCORE) function.fetch(first_pair(), list.taken, mover());
    return block.index;
  }

  // Moves on in the list, after a block's last head.
  DEVICE void advance(bool really = true) { list.taken += really; }

  DEVICE void softcap(float (&scores)[WIDTH / 2]) const {
    if (SOFTCAP) take_tanh(scores, call.scoring.cap_scale * descale());
  }

  // Everything that follows the softcap.
  DEVICE void modify_and_mask(float (&scores)[WIDTH / 2]) {
    add_bias_and_alibi(scores);
    apply_function(scores);
    mask(scores);
  }

  DEVICE void add_bias_and_alibi(float (&scores)[WIDTH / 2]) {
    float gain = own_gain();
    if constexpr (BIAS_BITS) {
      shared.bias_pipe[group].await_full(bias_ring);
      shared.bias[group * BIAS_STAGES + bias_ring.slot].for_each(
          [&](int i, float bias) { scores[i] = fmaf(scores[i], gain, bias); });
      publish_shared();
      shared.bias_pipe[group].release(bias_ring);
      bias_ring.advance();
    } else if (prescales && !FUNCTION_TAKES_GAIN) {
      if (TILE_UNITS) gain = tile().descale_scores;
      UNROLL for (int i = 0; i < WIDTH / 2; ++i) scores[i] = __fmul_rn(scores[i], gain);
    }
    if (ALIBI) apply_alibi(scores);
  }

  DEVICE void apply_function(float (&scores)[WIDTH / 2]) const {
    UNROLL for (int i = 0; SCORE && i < WIDTH / 2; ++i) scores[i] = ScoreCode::result(operands(i, scores[i]));
  }

  // Of the function, for one of this thread's elements.
  DEVICE ScoreCode::Operands operands(int i, float input) const { return function.operands(i, input, mover()); }

  // The warpgroup's first of the block. Reading it again saves the registers that would keep it.
  DEVICE Pair first_pair() const {
    int query = BY_KEYS ? first_column() : first_row(), key = BY_KEYS ? first_row() : first_column();
    float gain = FUNCTION_TAKES_GAIN ? own_gain() : 1;
    return {call.score_arguments, tile().sequence, head, wrapping_add(query, tile().offset), key, gain};
  }

  DEVICE void mask(float (&scores)[WIDTH / 2]) const {
    if (!full.has(block.index)) {
      mask_outside_band(scores, tile().band, group * GROUP_SPAN, block.index * WIDTH);
      if constexpr (TREE) mask_by_bits(scores, tree_bits);
    }
    if constexpr (MASKED) {
      if (block.partial) mask_bits.apply(scores);
    }
  }

  DEVICE Dropout<WIDTH, BY_KEYS> dropout() const {
    return {tile().sequence_hash, head, first_row(), first_column(), call.scoring.drop_below};
  }

 private:
  const Call& call;
  Shared& shared;
  const int group;
  ListReader list;
  BiasRing bias_ring;
  u32 count;  // of the tile
  FullBlocks full;
  bool prescales = PRESCALE;
  Block block;
  int head;
  float slopes[2];
  MaskBits<WIDTH, BY_KEYS> mask_bits;
  u32 tree_bits[2];

  DEVICE const Tile& tile() const { return shared.board.tiles[count]; }
  DEVICE float descale() const { return FP8_CACHE ? tile().descale_scores : 1; }
  DEVICE float own_gain() const { return SOFTCAP ? call.scoring.gain : call.scoring.gain * descale(); }
  DEVICE int slope_index() const { return SCORE ? tile().sequence * call.scoring.slope_stride : tile().slope_index; }
  DEVICE int first_row() const { return tile().row + group * GROUP_SPAN; }
  DEVICE int first_column() const { return tile().column + block.index * WIDTH; }

  DEVICE TreeNodes<WIDTH> nodes() const {
    const Tile& own = tile();
    int queries = own.row + own.rows_to_write;  // a tree has no padding
    return {call.tree, call.batch, own.rows.below(-own.row), first_row(), queries, own.first_node, own.offset};
  }

  // A tree's nodes are at the positions of their depths.
  DEVICE auto mover() const {
    return [this](Pair pair, int half) {
      if constexpr (TREE) pair.p = nodes().query_position(half), pair.j = nodes().key_position(pair.j);
      return pair;
    };
  }

  DEVICE void apply_alibi(float (&scores)[WIDTH / 2]) const {
    if constexpr (TREE) {
      TreeNodes<WIDTH> tree = nodes();
      int first = first_column() + 2 * (lane_index() % 4);
      int positions[2] = {tree.query_position(0), tree.query_position(1)};
      UNROLL for (int i = 0; i < WIDTH / 2; ++i) {
        float distance = positions[half_of(i)] - tree.key_position(first + column_of(i));
        scores[i] = fmaf(-slopes[half_of(i)], fabsf(distance), scores[i]);
      }
    } else {
      add_alibi(scores, slopes, first_row() + (BY_KEYS ? -tile().offset : tile().offset) - first_column());
    }
  }
};

// A tree of draft tokens. A sequence's queries are its nodes, and so are its last keys, so the tree makes the last
// blocks partial. With TREE_DEPTHS, for a window, ALiBi or a score function, a node's position is that of the first
// plus its depth.
#pragma once
#include "common/masking.cuh"
#include "common/sequences.cuh"

// The bounds of the positions of some queries.
struct Positions { i64 least, most; };

struct Tree {
  FIELDS(Tree)

  // `node` has the row and the batch of a query in its tensor.
  DEVICE bool sees(Place node, int entry, bool exists) const {
    return exists && entry < entries && flags[node.batch * batch_stride + node.row * row_stride + entry * entry_stride];
  }

  DEVICE int depth(const Batch& batch, Place node) const { return depths[i64(node.batch) * batch.seq_q + node.row]; }

  // What the band says goes by slots: the tree takes over the window.
  DEVICE void leave_only_causal(Sequence& sequence) const {
    sequence.lower = -sequence.q_length;
    sequence.upper = sequence.k_length;
    if (is_causal) sequence.upper = clamp<i64>(i64(sequence.offset) + 1, sequence.lower, sequence.upper);
  }

  // By a warp, for a sequence's queries from `first` to `end`.
  DEVICE Positions positions(const Batch& batch, const Sequence& sequence, int first, int end) const {
    int least = sequence.q_length, most = -1;
    ROLLED for (int row = first + lane_index(); TREE_DEPTHS && row < end; row += WARP) {
      int own = depth(batch, {sequence.queries.first + row, 0, sequence.batch});
      least = min(least, own);
      most = max(most, own);
    }
    if (!TREE_DEPTHS) return {};
    i64 offset = sequence.offset;
    return {offset + __reduce_min_sync(ALL_LANES, least), offset + __reduce_max_sync(ALL_LANES, most)};
  }
};

// A tile's nodes, as one consumer thread meets them. Keys count in their sequence.
template <int WIDTH> class TreeNodes {
 public:
  // `first` is the place of node 0 among the queries, and `row` the warpgroup's first node.
  DEVICE TreeNodes(const Tree& tree, const Batch& batch, Place first, int row, int nodes, int first_key, int offset)
      : tree(tree), batch(batch), first(first), row(row), nodes(nodes), first_key(first_key), offset(offset) {}

  DEVICE int query_position(int half) const { return offset + depth_of(row + own_row(half)); }
  DEVICE int key_position(int key) const { return key < first_key ? key : first_key + depth_of(key - first_key); }

  // A bit for each of this thread's columns of the block that starts at a key, in one of its rows. It runs while all
  // the accumulators are in use, so it goes slowly and keeps little.
  DEVICE u32 read(int half, int column) const {
    static_assert(WIDTH <= 128);
    constexpr i64 FAR = 1 << 30;
    auto before = [&](int key) { return low_bits(own_columns_before(clamp(key - column, 0, WIDTH))); };
    int node = row + own_row(half), from = -FAR, to = FAR;
    if (TREE_DEPTHS) {
      i64 position = i64(offset) + depth_of(node);
      from = clamp(position - batch.left, -FAR, FAR);
      to = clamp(position + batch.right + 1, -FAR, FAR);
    }
    u32 visible = before(min(first_key, to)) & ~before(from);
    int end = uniform(min(first_key + nodes - column, WIDTH));
    ROLLED for (int eight = uniform(max(first_key - column, 0) / 8 * 8); eight < end; eight += 8) {
      UNROLL for (int i = 0; i < 2; ++i) {
        int key = column + eight + 2 * (lane_index() % 4) + i;
        bool seen = tree.sees(first.below(node), key - first_key, exists(node) && exists(key - first_key));
        if (TREE_DEPTHS) seen &= u32(key_position(key) - from) < u32(to) - u32(from);
        visible |= u32(seen) << (eight / 4 + i);
      }
    }
    return visible;
  }

 private:
  const Tree& tree;
  const Batch& batch;
  const Place first;
  const int row, nodes, first_key, offset;

  DEVICE bool exists(int node) const { return u32(node) < u32(nodes); }
  DEVICE int depth_of(int node) const { return TREE_DEPTHS && exists(node) ? tree.depth(batch, first.below(node)) : 0; }
};

// The bias's gradient. A CTA owns a patch of it, of one tile by one block, and sums in registers the dS of every
// member: each sequence, head, tile and block to which that patch is broadcast. Members pass through the backward
// kernel as tiles of a single block, unless they see nothing.
#pragma once
#include "schedule/tiles.cuh"

struct BiasGradient {
  FIELDS(BiasGradient)

  DEVICE u32 members_per_patch() const { return members[0] * members[1] * members[2] * members[3]; }

  // All patches cost the same, so the CTAs take them in turn. Along the last three axes, one of the counts is 1.
  template <int ROWS, int WIDTH, class Planner> DEVICE void plan(Planner planner) const {
    const u32 all = patches[0] * patches[1] * patches[2] * patches[3];
    ROLLED for (u32 patch = worker_index(); patch < all; patch += worker_count()) {
      ROLLED for (u32 member = 0; member < members_per_patch(); ++member) {
        u32 of_patch = patch, of_member = member;
        int at[4];
        UNROLL for (int axis = 3; axis > 0; --axis) {
          at[axis] = of_patch % patches[axis] + of_member % members[axis];
          of_patch /= patches[axis];
          of_member /= members[axis];
        }
        u32 place = of_patch * members[0] + of_member;
        int sequence = sequences ? sequences[place] : place;
        planner.await_request();
        Part part = {at[3] * WIDTH, (at[3] + 1) * WIDTH};
        planner.post_member(sequence, at[1], at[2] * ROWS, part, member + 1 == members_per_patch());
      }
    }
    planner.await_request();
    planner.close();
  }

  // By a warpgroup, given the patch's last member.
  template <int N> DEVICE void write(const float (&sum)[N], const Call& call, const Tile& tile, int first_row) const {
    constexpr int SPREAD = DBIAS_BITS == 32 ? 2 : 1;
    int row = (members[2] > 1 ? 0 : tile.row) + first_row;
    int column = members[3] > 1 ? 0 : tile.column;
    Place at = {row, tile.rows.head, entries ? entries[tile.rows.batch] : int(tile.rows.batch / members[0])};
    Rows patch = values.from_column(SPREAD * column);
    OwnRows rows = own_rows(at, call.batch.seq_q - row);
    if constexpr (DBIAS_BITS == 32) patch.write_floats(sum, rows);
    else patch.write<2 * N>([&](int i) { return round_pair(sum[2 * i], sum[2 * i + 1]); }, rows);
  }
};

// A consumer warpgroup's 64 rows of a patch, with N elements for each thread.
template <int N> class BiasAccumulator {
 public:
  // After a patch's last member, it writes the sum and starts afresh.
  DEVICE void add(const float (&ds)[N], const BiasGradient& target, const Call& call, const Tile& tile, int first_row) {
    UNROLL for (int i = 0; i < N; ++i) sum[i] += ds[i];
    if (!uniform(tile.ends_patch)) return;
    if (!rank_in_pair()) target.write(sum, call, tile, first_row);
    UNROLL for (int i = 0; i < N; ++i) sum[i] = 0;
  }

 private:
  float sum[N] = {};
};

// The work on each query before and after the backward loop. Eight lanes share a row of one head.
//   preprocess:   delta = sum(out * d_out) - d_lse, and zeros in the sum of dQ, if there is one
//   postprocess:  dQ = scale * its sum
// Either pre_post.cu does it, in launches of its own, or background.cuh, in the background of the loop.
#pragma once
#include "backward/dq_sum.cuh"

// One warp's loads on their way, in shared memory. Beside the loop's traffic a load takes over a microsecond, and a
// warp in the background has too few registers to wait for many.
template <int DEPTH> struct LoadQueue {
  uint4 slots[DEPTH][2][WARP];

  // For each step, request(step, fetch) calls fetch(a, b, really), and later use(step, x, y) gets those two vectors.
  template <class Request, class Use> DEVICE void run(int steps, Request request, Use use) {
    u32 own = shared_address(&slots[0][0][lane_index()]);
    auto slot = [&](u32 step, int which) { return own + (step % DEPTH * 2 + which) * sizeof(slots[0][0]); };
    ROLLED for (int step = 1 - DEPTH; step < steps; ++step) {
      u32 ahead = step + DEPTH - 1;
      if (ahead < steps) request(ahead, [&](const void* a, const void* b, bool really) {
        start_copy(slot(ahead, 0), a, really);
        start_copy(slot(ahead, 1), b, really);
      });
      await_copies<DEPTH - 1>();
      if (step >= 0) use(step, load_vector(slot(step, 0)), load_vector(slot(step, 1)));
    }
  }
};

struct PrePost {
  static constexpr int LANES = 8;
  static constexpr int AT_ONCE = WARP / LANES;  // rows
  static constexpr int VECTOR = 8;              // elements in 16 bytes

  FIELDS(PrePost)

  // A row of a panel of the sum: its index, and its floats.
  DEVICE i64 line(Place at, int panel) const {
    return (i64(at.batch * heads + at.head) * SUM_PANELS + panel) * seq_q + at.row;
  }
  DEVICE float* sum(Place at, int panel) const { return dq_sum + line(at, panel) * LINE; }

  // These two take a warp and `count` rows, 32 at most.
  template <class Queue> DEVICE void preprocess(Queue& queue, Place first, int count) const {
    constexpr u32 PANELS = ceil_div(DIM_V, LINE);
    if (dq_sum) clear(first, count);
    const Element* a = out.at(first.below(own_row())) + own_column();
    const Element* b = d_out.at(first.below(own_row())) + own_column();
    auto request = [&](u32 step, auto fetch) {
      int column = step % PANELS * LINE;
      fetch(a + column, b + column, has_row(step / PANELS, count) & (column + own_column() < int(out.dim)));
      if (step % PANELS != PANELS - 1) return;
      a += AT_ONCE * out.row_stride;
      b += AT_ONCE * d_out.row_stride;
    };
    // A lane keeps the total of one row, that of the group whose number is its place among the LANES.
    float kept = 0;
    queue.run(ceil_div(count, AT_ONCE) * PANELS, request, [&](u32 step, uint4 x, uint4 y) {
      float total = dot(x, y);
      kept += step / PANELS == lane_index() % LANES ? total : 0;
    });
    int row = lane_index() % LANES * AT_ONCE + own_row();
    i64 index = i64(first.batch * heads + first.head) * seq_q + first.row + min(row, count - 1);
    if (d_lse) kept -= __ldcg(d_lse + index);
    store_if(row < count, delta + index, kept);
  }

  // A lane takes four columns of each half of a panel.
  template <class Queue> DEVICE void postprocess(Queue& queue, Place first, int count) const {
    constexpr int HALF = LINE / 2;
    Place own = first.below(own_row());
    int column = swizzled_column(own_column() / 2, own.row);
    const float* source = sum(own, 0) + own_column() / 2;
    Element* target = dq.at(own) + column;
    auto request = [&](u32 step, auto fetch) {
      const float* left = source + (i64(step % SUM_PANELS) * seq_q + step / SUM_PANELS * AT_ONCE) * LINE;
      fetch(left, left + HALF, has_row(step / SUM_PANELS, count));
    };
    queue.run(ceil_div(count, AT_ONCE) * SUM_PANELS, request, [&](u32 step, uint4 left, uint4 right) {
      auto scaled = [&](u32 x, u32 y) { return round_pair(__uint_as_float(x) * scale, __uint_as_float(y) * scale); };
      auto write = [&](int start, uint4 x) {
        bool exists = has_row(step / SUM_PANELS, count) & (start + column < int(dq.dim));
        store_if(exists, target + start, __uint_as_float(scaled(x.x, x.y)), __uint_as_float(scaled(x.z, x.w)));
      };
      write(step % SUM_PANELS * LINE, left);
      write(step % SUM_PANELS * LINE + HALF, right);
      if (step % SUM_PANELS == SUM_PANELS - 1) target += AT_ONCE * dq.row_stride;
    });
    __syncwarp();
    UNROLL for (int i = 0; i < 2 * SUM_PANELS; ++i)
      discard_line_if(lane_index() < count, sum(first.below(lane_index()), i / 2) + i % 2 * HALF);
  }

 private:
  static DEVICE int own_row() { return lane_index() / LANES; }
  static DEVICE int own_column() { return lane_index() % LANES * VECTOR; }
  static DEVICE bool has_row(int group, int count) { return group * AT_ONCE + own_row() < count; }

  DEVICE void clear(Place first, int count) const {
    ROLLED for (int panel = 0; panel < SUM_PANELS; ++panel) {
      float* own = sum(first, panel) + 4 * lane_index();
      ROLLED for (int done = 0; done < count * LINE; done += 4 * WARP)
        store_if(done + 4 * lane_index() < count * LINE, own + done, {0, 0, 0, 0});
    }
  }

  // Over a row's LANES.
  static DEVICE float dot(uint4 x, uint4 y) {
    float total = 0;
    auto add = [&](u32 p, u32 q) {
      total = fmaf(widen_pair(p).x, widen_pair(q).x, fmaf(widen_pair(p).y, widen_pair(q).y, total));
    };
    add(x.x, y.x);
    add(x.y, y.y);
    add(x.z, y.z);
    add(x.w, y.w);
    UNROLL for (int distance = 1; distance < LANES; distance *= 2) total += __shfl_xor_sync(ALL_LANES, total, distance);
    return total;
  }
};

// Heads that are too wide for one SM's registers. With PAIRED, a cluster of two CTAs takes each tile, and each has one
// half of the channels of every operand and result: DIM and DIM_V count those. A product over the channels is then a
// partial sum, which each warp swaps with the one in its place in the other CTA. Both get the same scores to the last
// bit, and do all else twice.
#pragma once
#include "common/ptx.cuh"

// In shared memory, for what the other CTA sends. `full` ends a phase when that has landed, and `free` when the other
// has read its own inbox.
template <class Contents> struct Inbox {
  Contents contents;
  Barrier full, free;

  DEVICE void init(int warps) {
    full.init(warps);
    free.init(warps);
  }
};

template <int N> using ScoreParts = float4[N / 4][WARPGROUP];  // N floats from each thread of a warpgroup

// A consumer warp's side of the swaps. Its warpgroup has an inbox for each of PRODUCTS in a step.
template <int N, int PRODUCTS> class Partner {
 public:
  template <class Shared> DEVICE Partner(Shared& shared, int group) : inboxes(shared.inboxes + group * PRODUCTS) {}

  // By the thread that initialises the CTA's barriers.
  template <class Shared> static DEVICE void init(Shared& shared) {
    for (auto& inbox : shared.inboxes) inbox.init(WARPGROUP / WARP);
  }

  // Frees the inboxes of the last step, through the barrier of the first. Their sums have been used by now, so this
  // needs no fence. Each CTA waits for all that the other sends it, and so neither can end too soon.
  DEVICE void open_step() {
    __syncwarp();
    inboxes[0].free.arrive_in_partner();
  }

  DEVICE void send(int product, const float (&part)[N]) {
    auto& inbox = inboxes[product];
    u32 there = in_partner(own_vector(product, 0)), full = in_partner(inbox.full.address());
    if (product == 0) inbox.free.wait(steps);
    UNROLL for (int i = 0; i < N; i += 4) send_four(there + i * WARPGROUP * 4, part + i, full);
    inbox.full.expect(N * WARP * 4);
  }

  // The last product ends the step.
  DEVICE void add(int product, float (&part)[N]) {
    inboxes[product].full.wait(steps);
    UNROLL for (int i = 0; i < N; i += 4) {
      uint4 four = load_vector(own_vector(product, i));
      part[i] += __uint_as_float(four.x), part[i + 1] += __uint_as_float(four.y);
      part[i + 2] += __uint_as_float(four.z), part[i + 3] += __uint_as_float(four.w);
    }
    steps += product == PRODUCTS - 1;
  }

 private:
  Inbox<ScoreParts<N>>* const inboxes;
  const u32 thread = held(threadIdx.x % WARPGROUP);
  u32 steps = 0;

  DEVICE u32 own_vector(int product, int i) const { return shared_address(&inboxes[product].contents[i / 4][thread]); }
};

struct NoPartner {
  template <class Shared> DEVICE NoPartner(Shared&, int) {}
  template <class Shared> static DEVICE void init(Shared&) {}
  DEVICE void open_step() {}
  DEVICE void send(int, const float*) {}
  DEVICE void add(int, float*) {}
};

// The consumers of forward.cu where a row of the output is too wide for one warpgroup's registers, as in latent
// attention. Two take one of the HALVES each. The first computes P, and hands it to the second.
//
// A product of fewer than 64 keys takes about as long as one of 64, and beside Q only two such blocks fit in shared
// memory. So steps do not overlap, which leaves one block free to load for the whole of each.
#pragma once
#include "common/scorer.cuh"
#include "forward/epilogue.cuh"

// From each thread of the first warpgroup to the one in its place in the second.
class Handover {
 public:
  DEVICE explicit Handover(Shared& shared) : shared(shared) {}

  template <int N> DEVICE void send(const u32 (&words)[N], float2 pair) {
    shared.p_pipe.await_free(ring);
    UNROLL for (int i = 0; i < N; i += 4) store_vector(vector(i), {words[i], words[i + 1], words[i + 2], words[i + 3]});
    store_pair(own_pair(), pair.x, pair.y);
    __syncwarp();
    shared.p_pipe.full[0].arrive();
    ring.advance();
  }

  template <int N> DEVICE float2 receive(u32 (&words)[N]) {
    shared.p_pipe.await_full(ring);
    UNROLL for (int i = 0; i < N; i += 4) {
      uint4 four = load_vector(vector(i));
      words[i] = four.x, words[i + 1] = four.y, words[i + 2] = four.z, words[i + 3] = four.w;
    }
    float2 pair = load_pair(own_pair());
    __syncwarp();
    shared.p_pipe.release(ring);
    ring.advance();
    return pair;
  }

 private:
  Shared& shared;
  const u32 thread = held(threadIdx.x % WARPGROUP);
  Ring<1> ring;

  DEVICE u32 own_pair() const { return shared_address(&shared.p) + 8 * thread; }
  DEVICE u32 vector(int word) const { return shared_address(&shared.p) + WARPGROUP * (8 + 4 * word) + 16 * thread; }
};

// One warpgroup's columns of the output.
template <int FIRST_COLUMN> struct OutputHalf {
  Shared& shared;
  Ring<STAGES> ring;
  float output[OUT_DIM / 2] = {};

  DEVICE void add_block(u32 (&p)[SCORES / 2], float2 rescale, bool is_first) {
    if (__any_sync(ALL_LANES, rescale.x != 1 || rescale.y != 1)) {
      UNROLL for (int i = 0; i < OUT_DIM / 2; ++i) output[i] *= half_of(i) ? rescale.y : rescale.x;
    }
    Pipe<STAGES>& pipe = V_IN_K ? shared.k_pipe : shared.v_pipe;
    pipe.await_full(ring);
    if constexpr (V_IN_K) start_product<WIDEST_PV>(output, p, shared.k[ring.slot], !is_first, FIRST_COLUMN);
    else start_product<WIDEST_PV>(output, p, shared.v[ring.slot], !is_first, FIRST_COLUMN);
    mma_wait<0>(output);
    pipe.release(ring);
    ring.advance();
  }
};

// Returns the factor for the output so far. drop(p) applies dropout.
template <class Drop>
DEVICE float2 softmax_of_block(Softmax& softmax, Scores& s, u32 (&operand)[SCORES / 2], float exponent, bool is_first,
                               Drop drop) {
  auto compute_p = [&] {
    Scores p;
    softmax.exponentiate<0, SCORES>(s, p, exponent);
    softmax.sum_block(p);
    if (DROPOUT) drop(p);
    round_p(operand, p);
  };
  float2 rescale = {1, 1};
  if (is_first) softmax.init_max(s, exponent);
  else if (softmax.update_max(s, exponent)) rescale = {softmax.rescale[0], softmax.rescale[1]};
  if (!is_first) softmax.raise_positive_largest(s);
  compute_p();
  if (softmax.overflows()) {
    softmax.raise_overflowed(s, exponent);
    rescale = {rescale.x * softmax.rescale[0], rescale.y * softmax.rescale[1]};
    compute_p();
  }
  softmax.update_sum();
  return rescale;
}

template <int FIRST_COLUMN = 0> DEVICE void run_first_half(const Arguments& arguments, Shared& shared) {
  Scorer<BLOCK_K, false, Shared> scorer(arguments.call, shared, 0);
  Epilogue<FIRST_COLUMN> epilogue(arguments, shared, 0);
  OutputHalf<FIRST_COLUMN> half{shared};
  Handover handover(shared);
  Softmax softmax;
  for (u32 count = 0; int blocks = scorer.open(count); ++count) {
    float exponent = units_of(arguments.call, shared.board.tiles[count]).exponent;
    shared.q_pipe[0].await_full(QueryRing::at(count));
    ROLLED for (int left = blocks - 1; left >= 0; --left) {
      Scores s;
      shared.k_pipe.await_full(half.ring);
      start_dot_rows<DEPTH>(s, shared.q[count % Q_BUFFERS][0], shared.k[half.ring.slot]);
      scorer.fetch(left);
      scorer.advance();
      mma_wait<0>(s);
      if (!V_IN_K) shared.k_pipe.release(half.ring);
      shared.q_pipe[0].release(QueryRing::at(count), left == 0);
      scorer.softcap(s);
      scorer.modify_and_mask(s);
      u32 operand[SCORES / 2];
      float2 rescale = softmax_of_block(softmax, s, operand, exponent, left == blocks - 1, [&](Scores& p) {
        scorer.dropout().for_each([&](int i, bool kept) { p[i] = kept ? p[i] : 0; });
      });
      handover.send(operand, rescale);
      half.add_block(operand, rescale, left == blocks - 1);
    }
    const SoftmaxState& state = softmax.state;
    handover.send({__float_as_uint(state.row_max[0]), __float_as_uint(state.row_max[1]), 0, 0},
                  {state.row_sum[0], state.row_sum[1]});
    epilogue.write(count, half.output, state);
  }
}

template <int FIRST_COLUMN = OUT_DIM> DEVICE void run_second_half(const Arguments& arguments, Shared& shared) {
  Epilogue<FIRST_COLUMN> epilogue(arguments, shared, 0);
  OutputHalf<FIRST_COLUMN> half{shared};
  Handover handover(shared);
  for (u32 count = 0; int blocks = uniform(shared.board.tiles.await(count).blocks); ++count) {
    ROLLED for (int block = 0; block < blocks; ++block) {
      u32 operand[SCORES / 2];
      float2 rescale = handover.receive(operand);
      half.add_block(operand, rescale, block == 0);
    }
    u32 row_max[4];
    float2 row_sum = handover.receive(row_max);
    SoftmaxState state = {{__uint_as_float(row_max[0]), __uint_as_float(row_max[1])}, {row_sum.x, row_sum.y}};
    epilogue.write(count, half.output, state);
  }
}

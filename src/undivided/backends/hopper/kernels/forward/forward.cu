// Attention forward. One persistent CTA per SM takes tiles of BLOCK_Q rows of queries (see pack_gqa.cuh) and streams
// their blocks of BLOCK_K keys: all of them, or with SPLIT perhaps one chunk (see splits.cuh).
//
// Warps
//   0    plans tiles, and posts them on the board (see tiles.cuh)
//   1    streams K, asks for the next tile, brings the mask's bits into L1, and may work out a score function's values
//   2    streams V, and zeroes its rows outside the sequence
//   3    loads Q, and either streams the bias or stores the staged output
//   4... consumer warpgroups of 64 rows each, which in 16 bits alternate at the tensor cores (ping-pong). A tile's
//        last PV is issued with the next tile's first QK, so nothing drains in between. Where a row of the output is
//        too wide for one warpgroup's registers, halves.cuh takes their place. With SPLIT, they end by merging
//        chunks (see merging.cuh).
//   With GATHERS, one more warpgroup does all the work of warps 1 and 2, which only pass its blocks on (see
//   gather.cuh). With FP8_CACHE, that warpgroup widens K and V (see widening.cuh).
//
// With PAIRED, two CTAs take each tile and half of its channels, and add up their scores (see partner.cuh).
//
// With FP8_MMA, both products are in FP8. With FP8_CACHE, V is widened to fp16 and P rounded to that, and K is widened
// to Q's type unless both are in FP8 (FP8_QK).
//
// Shared memory: STAGES blocks each of K and of V, unless V is K's first columns (V_IN_K), and FP8_STAGES that are
// still to be widened; BIAS_STAGES blocks of the bias; with HALVES, one block of P; a score function's shared
// values; and Q_BUFFERS tiles of Q. If STAGED, a spent one of those holds the output for TMA; otherwise the output
// goes from registers to global memory.
// A Pipe's barriers say when each buffer is full and when it is free. ROUNDED_SUMS adds a constant matrix of ones.
#include "config.cuh"
#include "forward/fp8_accumulator.cuh"
#include "forward/gather.cuh"
#include "forward/halves.cuh"
#include "forward/producers.cuh"

// The warpgroups share out the registers that the CTA was launched with. Two have all that they can use from the start.
constexpr int WARPGROUPS = THREADS / WARPGROUP;
constexpr int PRODUCER_REGISTERS = GROUPS == 1 ? 80 : SPLIT ? 56 : GROUPS == 3 ? 32 : FP8_MMA ? 24 : 40;
constexpr int LOADER_REGISTERS = !HAS_LOADERS ? 0 : GROUPS == 1 ? 128 : (GATHERS && FP8_CACHE) || !SPLIT ? 56 : 40;
constexpr int SPARE_REGISTERS = 512 / WARPGROUPS / 8 * 8 * WARPGROUPS - PRODUCER_REGISTERS - LOADER_REGISTERS;
constexpr int CONSUMER_REGISTERS = SPARE_REGISTERS / GROUPS < 240 ? SPARE_REGISTERS / GROUPS / 8 * 8 : 240;
constexpr int SECOND_HALF_REGISTERS = HAS_LOADERS ? 184 : 216;  // it has no scores
constexpr int FIRST_HALF_REGISTERS = HALVES == 1 ? 0 : SPARE_REGISTERS - SECOND_HALF_REGISTERS;
// Issuing PV holds a warp up until QK has ended, so a score function's values are fetched before that. Where a producer
// works most of them out and there is no third warpgroup, it is better not to delay PV. Likewise a mask's bits come
// early where the softmax sets the pace, and late beside larger heads or if no other warpgroup fills the delay.
constexpr bool FETCHES_EARLY =
    SCORE ? !PRODUCER_SHARES || GROUPS == 3 : MASKED && GROUPS > 1 && DIM <= 128 && DIM_V <= 128;

class Consumer {
 public:
  DEVICE Consumer(const Arguments& arguments, Shared& shared, int group)
      : arguments(arguments), shared(shared), group(group), ping_pong{group}, scorer(arguments.call, shared, group),
        partner(shared, group), epilogue(arguments, shared, group) {}

  DEVICE void run() {
    if (!open_tile()) return;
    ping_pong.open();
    shared.k_pipe.await_full(k_ring);
    start_qk(blocks - 1);
    send_scores();
    finish_qk<0>(blocks - 1);
    softmax_first_block<false>();
    while (blocks) {
      ROLLED for (int left = blocks - 2; left >= 0; --left) {
        start_qk_and_pv(left, left < blocks - 2 && !Fp8Sum::is_due(left + 1));
        finish_qk<1>(left);
        softmax_later_block();
        if (Fp8Sum::is_due(left))
          Fp8Sum(arguments.fp8_sums).flush(output, softmax.state.row_max, exponent, left, blocks);
      }
      const SoftmaxState state = softmax.state;
      const bool has_output = blocks > 1;
      ++count;
      if (open_tile()) {
        start_qk_and_pv(blocks - 1, has_output);
        finish_qk<1>(blocks - 1);
        softmax_first_block<true>();
      } else {
        start_pv(has_output);
        finish_pv();
      }
      epilogue.write(count - 1, output, state, &rounded_sums);
    }
  }

 private:
  using Fp8Sum = Fp8Accumulator<OUT_DIM / 2>;

  const Arguments& arguments;
  Shared& shared;
  const int group;
  const PingPong<FP8_MMA ? 1 : GROUPS> ping_pong;  // FP8's products are too short to be worth a wait
  Scorer<BLOCK_K, false, Shared> scorer;
  ScoresPartner partner;
  Epilogue<0> epilogue;
  u32 count = 0;  // of the tile whose scores are computed
  int blocks;
  float exponent;  // the softmax's scale
  Ring<STAGES> k_ring, v_ring;
  Softmax softmax;
  RoundedSums rounded_sums;
  Scores s;
  u32 p_operand[SCORES / (FP8_MMA ? 4 : 2)];
  float output[OUT_DIM / 2] = {};  // these zeros are never read, but NVRTC 12.8 serialises all products without them

  DEVICE bool open_tile() {
    blocks = scorer.open(count);
    exponent = units_of(arguments.call, shared.board.tiles[count]).exponent;
    if (TILE_UNITS) exponent = __int_as_float(uniform(__float_as_int(exponent)));
    if (blocks) shared.q_pipe[group].await_full(QueryRing::at(count));
    return blocks;
  }

  DEVICE void start_qk(int left) {
    start_dot_rows<DEPTH>(s, shared.q[count % Q_BUFFERS][group], shared.k[k_ring.slot]);
    if (FETCHES_EARLY) scorer.fetch(left);
  }

  // They travel while PV runs. Issuing that first would hold the warp up for most of its time.
  DEVICE void send_scores() {
    partner.open_step();
    if (PAIRED) mma_wait<0>(s);
    partner.send(0, s);
  }

  DEVICE void start_pv(bool add) {
    shared.v_pipe.await_full(v_ring);
    if constexpr (FP8_MMA) {
      issue_fp8_product(output, p_operand, shared.v[v_ring.slot], add);
      if constexpr (ROUNDED_SUMS) rounded_sums.start(p_operand, shared.ones[0]);
      mma_commit();
    } else {
      start_product<WIDEST_PV>(output, p_operand, shared.v[v_ring.slot], add);
    }
  }

  // The scores of one block, and the previous block's share of the output.
  DEVICE void start_qk_and_pv(int left, bool add) {
    shared.k_pipe.await_full(k_ring);
    ping_pong.await();
    start_qk(left);
    send_scores();
    start_pv(add);
    ping_pong.pass();
  }

  template <int PENDING> DEVICE void finish_qk(int left) {
    if (!FETCHES_EARLY) scorer.fetch(left);
    scorer.advance();
    mma_wait<PENDING>(s);
    shared.k_pipe.release(k_ring);
    k_ring.advance();
    if (!STAGED) shared.q_pipe[group].release(QueryRing::at(count), left == 0);
    partner.add(0, s);
    scorer.softcap(s);
    scorer.modify_and_mask(s);
  }

  DEVICE void finish_pv() {
    mma_wait<0>(output);
    if (ROUNDED_SUMS) rounded_sums.finish();
    shared.v_pipe.release(v_ring);
    v_ring.advance();
  }

  template <bool PV_RUNS> DEVICE void softmax_first_block() {
    softmax.init_max(s, exponent);
    compute_p<PV_RUNS>();
    softmax.update_sum();
  }

  DEVICE void softmax_later_block() {
    bool may_have_moved = softmax.update_max(s, exponent);
    softmax.raise_positive_largest(s);
    compute_p<true>();
    if (may_have_moved) rescale_output();
    if (softmax.overflows()) {
      softmax.raise_overflowed(s, exponent);
      compute_p<false>();
      rescale_output();
    }
    softmax.update_sum();
  }

  // While the previous block's PV runs, it reads `p_operand`.
  template <bool PV_RUNS> DEVICE void compute_p() {
    Scores p;
    softmax.exponentiate<0, EARLY_SCORES>(s, p, exponent);
    if (EARLY_SCORES && PV_RUNS) {
      pin<EARLY_SCORES>(p);
      shared.v_pipe.hold_order(v_ring);
    }
    softmax.exponentiate<EARLY_SCORES, SCORES>(s, p, exponent);
    if (!ROUNDED_SUMS) softmax.sum_block(p);
    if (PV_RUNS) finish_pv();
    if (DROPOUT) scorer.dropout().for_each([&](int i, bool kept) { p[i] = kept ? p[i] : 0; });
    round_p(p_operand, p);
    if (ROUNDED_SUMS && arguments.lse) softmax.sum_block(p);  // the LSE needs more bits
  }

  DEVICE void rescale_output() {
    UNROLL for (int i = 0; i < OUT_DIM / 2; ++i) output[i] *= softmax.rescale[half_of(i)];
    if (ROUNDED_SUMS) rounded_sums.rescale(softmax.rescale);
  }
};

extern "C" __global__ void CLUSTER __launch_bounds__(THREADS, 1) KERNEL(const __grid_constant__ Arguments arguments) {
  extern __shared__ Shared memory[];
  Shared& shared = memory[0];
  int warp = uniform(threadIdx.x / WARP);
  if (warp == 0 && elected()) shared.init();
  if (warp == 1 && elected()) {
    prefetch_map(arguments.q);
    if (!GATHERS) prefetch_map(arguments.k);
    if (!GATHERS) prefetch_map(arguments.v);
  }
  if constexpr (ROUNDED_SUMS) shared.ones[0].fill();
  sync_worker();
  if (warp < 4) {
    if (WARPGROUPS > 2) shrink_registers<PRODUCER_REGISTERS>();
    if (warp == 0) plan_tiles(arguments, shared);
    if (warp == 1) stream_keys(arguments, shared);
    if (warp == 2) stream_values(arguments, shared);
    if (warp == 3) stream_queries(arguments, shared);
  } else if (!HAS_LOADERS || warp < 4 * (1 + GROUPS)) {
    if constexpr (HALVES == 1) {
      if (WARPGROUPS > 2) grow_registers<CONSUMER_REGISTERS>();
      Consumer(arguments, shared, warp / 4 - 1).run();
    } else if (warp < 8) {
      grow_registers<FIRST_HALF_REGISTERS>();
      run_first_half(arguments, shared);
      shrink_registers<SECOND_HALF_REGISTERS>();
    } else {
      grow_registers<SECOND_HALF_REGISTERS>();
      run_second_half(arguments, shared);
    }
    if constexpr (SPLIT) Merger(arguments, warp - 4, shared.board.chunks[0]).run();
  } else if constexpr (HAS_LOADERS) {
    shrink_registers<LOADER_REGISTERS>();
    if constexpr (GATHERS) Gatherer(arguments, shared).run();
    else widen_blocks(shared);
  }
}

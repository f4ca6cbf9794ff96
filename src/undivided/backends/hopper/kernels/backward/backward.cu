// Attention backward. One persistent CTA per SM keeps a tile of 128 rows of two of Q, K, V and dO, and streams blocks
// of BLOCK rows of the other two. The same loop runs both ways round, so an operand is named for what it may be:
//
//              qk_tile  vdo_tile  qk_block  vdo_block  dqk
//   BY_KEYS    K        V         Q         dO         dK       S, P, dP and dS are then transposed
//   otherwise  Q        dO        K         V          dQ
//
//   S  = qk_tile qk_block^T       P  = exp(score(S) - LSE)
//   dP = vdo_tile vdo_block^T     dS = P (dP - delta)
//
//   WANT_DQK   dqk += dS qk_block       FUSED        dQ += dS^T K, in global memory
//   WANT_DV    dV += P dO               WANT_DBIAS   dBias += dS
//
// A FUSED kernel does everything in five products, but adds to dQ in no fixed order unless it is ORDERED. The others
// write each gradient once, so two or three of them in a row are deterministic, and hold larger heads in their
// registers. With PAIRED, two CTAs take each tile and half of its channels, and add up their S and dP (partner.cuh).
//
// Warps
//   0    plans tiles, and posts them on the board (see tiles.cuh)
//   1    streams qk_block, and asks for the next tile
//   2    streams vdo_block, and brings the mask's bits into L1
//   3    loads qk_tile and vdo_tile, streams the bias, and with BACKGROUND reports tiles as summed
//   4... with BACKGROUND, four that preprocess and postprocess the queries (see background.cuh). With ORDERED, two of
//        four add the staged dQ to its sum (see ordered_dq.cuh)
//   then two consumer warpgroups of 64 rows each, which alternate at the tensor cores (ping-pong)
//
// Shared memory: QK_BUFFERS of qk_tile and one vdo_tile; STAGES each of qk_block and vdo_block; BIAS_STAGES blocks of
// the bias. Each of these has a Pipe, whose barriers say when it is full and when it is free. The queries' statistics
// share the pipe of qk_block if BY_KEYS, and otherwise that of vdo_tile. If FUSED, there are also two blocks of dS,
// which the ping-pong guards, and a buffer in which each consumer warp stages its dQ. With BACKGROUND, each of those
// four warps has a queue of loads, and `summed` tells warp 3 that a tile's additions to dQ have landed. With ORDERED,
// `handovers` guard the staging buffers. Each consumer warp may have values for a score function.
#include "config.cuh"
#include "backward/fused_dq.cuh"
#include "backward/ordered_dq.cuh"
#include "backward/producers.cuh"
#include "backward/score_gradient.cuh"

constexpr bool FOURTH_GROUP = BACKGROUND || ORDERED;
constexpr int FIRST_CONSUMER = (THREADS - GROUPS * WARPGROUP) / WARP;
// Summed over one thread of each warpgroup. The SM has 512, but a launch gives all warpgroups one multiple of 8.
constexpr int ALL_REGISTERS = FOURTH_GROUP ? 512 : 504;
constexpr int CONSUMER_REGISTERS = (ALL_REGISTERS - (1 + FOURTH_GROUP) * PRODUCER_REGISTERS) / GROUPS;
// Then the final scores are still the tanh, or -inf, so the derivative needs no copy of it. Dropout rules that out,
// since it marks all of P before dP is known. Such scores are too small to have a base.
constexpr bool SCORE_IS_TANH = SOFTCAP && !PRESCALE && !ALIBI && !DROPOUT;
// So many of a thread's P are computed while the product for dP runs. With all, the tightest kernels would spill.
constexpr int EARLY = SCORE_IS_TANH ? 0 : FOURTH_GROUP && BLOCK == 64 && !DROPOUT ? SCORES / 2 : SCORES;
static_assert(!DROPOUT || EARLY == SCORES, "dropout marks all of P at once");

class Consumer {
 public:
  DEVICE Consumer(const Arguments& arguments, Shared& shared, int warp)
      : arguments(arguments), scoring(arguments.call.scoring), shared(shared), group(warp / 4), ping_pong{group},
        scorer(arguments.call, shared, group), partner(shared, group), dq(arguments, shared, warp, lane) {}

  DEVICE void run() {
    ping_pong.open();
    for (; int blocks = open_tile(); ++count) {
      Step previous;
      int head = 0;
      ROLLED for (int left = blocks - 1; left >= 0; ring.advance(), dq.advance()) {
        bool last_head = head + 1 == arguments.heads();
        Scores s, dp;
        shared.qk_block_pipe.await_full(ring);
        const StepStatistics statistics = reader.of_step(shared.statistics, ring.slot, lane);
        start_s_and_dp(s, dp);
        Step step = {scorer.fetch(left, head), head};
        scorer.advance(last_head);
        ScoreGradient function;
        compute_p_and_ds(s, dp, statistics, function, left == 0 && last_head);
        const Scores &p = s, &ds = dp;
        if constexpr (WANT_DBIAS) dbias.add(ds, arguments.dbias, arguments.call, tile(), first_row());
        else accumulate(p, ds, previous);
        function.add_to_sums(scorer);
        previous = step;
        head = last_head ? 0 : head + 1;
        left -= last_head;
      }
      // With a single buffer, the next tile's K waits for the last dQ, which therefore goes first.
      if (QK_BUFFERS == 1) dq.finish_tile(previous, count, ping_pong);
      dqk.write(arguments.dqk, scoring.scale, tile(), first_row());
      dv.write(arguments.dv, 1, tile(), first_row());
      if (QK_BUFFERS > 1) dq.finish_tile(previous, count, ping_pong);
    }
    dq.close(count);
  }

 private:
  const Arguments& arguments;
  const Scoring& scoring;
  Shared& shared;
  const int group;
  const u32 lane = held(lane_index());
  const PingPong<GROUPS> ping_pong;
  BackwardScorer scorer;
  ScoresPartner partner;
  u32 count = 0;  // of tiles
  Select<FUSED, FusedDq, NoFusedDq> dq;
  Ring<STAGES> ring;
  StatisticsReader reader;
  HeldColumns<HELD_CHANNELS> held_qk;
  Select<WANT_DQK, Accumulator<DIM>, NoAccumulator> dqk;
  Select<WANT_DV, Accumulator<DIM_V>, NoAccumulator> dv;
  BiasAccumulator<SCORES> dbias;

  DEVICE const Tile& tile() const { return shared.board.tiles[count]; }
  DEVICE int first_row() const { return group * GROUP_ROWS; }

  DEVICE int open_tile() {
    int blocks = scorer.open(count);
    if (!blocks) return 0;
    shared.qk_tile_pipe[group].await_full(TileRing::at(count));
    if (NEEDS_DS) shared.vdo_tile_pipe[group].await_full(Ring<1>::at(count));
    dq.open_tile(tile());
    held_qk.read(shared.qk_tile[count % QK_BUFFERS][group]);
    reader.open_tile(shared.statistics, group);
    return blocks;
  }

  DEVICE void start_s_and_dp(Scores& s, Scores& dp) {
    ping_pong.await();
    start_dot_rows<DIM>(s, shared.qk_tile[count % QK_BUFFERS][group], shared.qk_block[ring.slot], held_qk);
    if constexpr (NEEDS_DS) {
      send_s(s);  // it travels while the product for dP runs
      shared.vdo_block_pipe.await_full(ring);
      start_dot_rows<DIM_V>(dp, shared.vdo_tile[group], shared.vdo_block[ring.slot]);
    }
    ping_pong.pass();
    if (!NEEDS_DS) send_s(s);
  }

  DEVICE void send_s(Scores& s) {
    partner.open_step();
    if (PAIRED) mma_wait<0>(s);
    partner.send(0, s);
  }

  // Here and below, each buffer is released by its last reader.
  DEVICE void finish_s(Scores& s, bool ends_tile) {
    mma_wait<NEEDS_DS>(s);
    if (!FUSED) shared.qk_tile_pipe[group].release(TileRing::at(count), ends_tile);
  }

  DEVICE void finish_dp(Scores& dp, bool ends_tile) {
    mma_wait<0>(dp);
    shared.vdo_tile_pipe[group].release(Ring<1>::at(count), ends_tile);
    if (!WANT_DV) shared.vdo_block_pipe.release(ring);
  }

  // Turns S into P, after dropout, and dP into dS. With arrays of their own, NVRTC 13.0 spills at head size 64.
  DEVICE void compute_p_and_ds(Scores& s, Scores& dp, const StepStatistics& statistics, ScoreGradient& function,
                               bool ends_tile) {
    Scores &p = s, &ds = dp;
    finish_s(s, ends_tile);
    if (PAIRED && NEEDS_DS) {  // dP travels while S is exponentiated
      finish_dp(dp, ends_tile);
      partner.send(1, dp);
    }
    partner.add(0, s);
    scorer.softcap(s);
    Scores capped;  // takes registers only where the softcap's derivative reads it
    UNROLL for (int i = 0; i < SCORES; ++i) capped[i] = s[i];
    scorer.add_bias_and_alibi(s);
    auto complete_dp = [&] { PAIRED ? partner.add(1, dp) : finish_dp(dp, ends_tile); };
    if (function.NEEDS_DP_FIRST) complete_dp();
    function.apply(scorer, s, dp, statistics);
    scorer.mask(s);
    if (!SCORE_IS_TANH) subtract_bases(s, statistics);

    auto exponentiate = [&](int i) { return exp2_approx(fmaf(s[i], scoring.units.exponent, -statistics.shift(i))); };
    UNROLL for (int i = 0; i != EARLY; ++i) p[i] = exponentiate(i);
    DropoutGradient::mark(p, [&] { return scorer.dropout(); });
    pin(p);
    if (OVERLAPS_DP) shared.vdo_block_pipe.hold_order(ring);

    if (NEEDS_DS && !function.NEEDS_DP_FIRST) complete_dp();
    UNROLL for (int i = 0; i < SCORES; ++i) {
      float tanh = SCORE_IS_TANH ? s[i] : capped[i];
      float probability = i >= EARLY ? exponentiate(i) : DropoutGradient::unmark(p[i]);
      float delta = statistics.delta(i);
      p[i] = DropoutGradient::apply(p[i], probability, scoring);
      if (NEEDS_DS) ds[i] = function.ds(scorer, i, probability, p[i], dp[i], delta);
      if (WANT_DQK) SoftcapGradient::chain(ds[i], tanh);
    }
    if (!WANT_DQK) {
      __syncwarp();  // all lanes have read the statistics
      shared.qk_block_pipe.release(ring);
    }
  }

  // This step's dqk and dV, and the previous step's fused dQ.
  DEVICE void accumulate(const Scores& p, const Scores& ds, Step previous) {
    const bool add = previous.exists();
    const Operand ds_operand = dqk.operand(ds), p_operand = dv.operand(p);
    if (!NEEDS_DS) shared.vdo_block_pipe.await_full(ring);
    if (!PAIRED) ping_pong.await();  // a pair's steps wait for their swaps, and one turn in each is enough
    dqk.start(ds_operand, shared.qk_block[ring.slot], add);
    dv.start(p_operand, shared.vdo_block[ring.slot], add);
    if (FUSED && add) {
      DqPart part;
      dq.start(part, count);
      ping_pong.pass();
      dq.share_ds(ds_operand);
      finish_dqk_and_dv<1>();
      dq.add_to_sum(part, previous);
    } else {
      if (!PAIRED) ping_pong.pass();
      dq.share_ds(ds_operand);
      finish_dqk_and_dv<0>();
      dq.finish_first_step(count);
    }
  }

  template <int PENDING> DEVICE void finish_dqk_and_dv() {
    dqk.finish<PENDING + WANT_DV>(shared.qk_block_pipe, ring);
    dv.finish<PENDING>(shared.vdo_block_pipe, ring);
  }
};

extern "C" __global__ void CLUSTER __launch_bounds__(THREADS, 1) KERNEL(const __grid_constant__ Arguments arguments) {
  extern __shared__ Shared memory[];
  Shared& shared = memory[0];
  int warp = uniform(threadIdx.x / WARP);
  if (warp == 0 && elected()) shared.init();
  sync_worker();
  if (warp < FIRST_CONSUMER) {
    shrink_registers<PRODUCER_REGISTERS>();
    if (warp == 0) plan_tiles(arguments, shared);
    if (warp == 1) stream_qk(arguments, shared);
    if (warp == 2) stream_vdo(arguments, shared);
    if (warp == 3) load_tiles(arguments, shared);
    if (BACKGROUND && warp >= 4) work_in_background(arguments, shared, warp - 4);
    if constexpr (ORDERED) {
      if (warp >= 4 && warp < 4 + Handover::ADDERS) run_adder(arguments, shared, warp - 4);
    }
  } else {
    grow_registers<CONSUMER_REGISTERS>();
    Consumer(arguments, shared, warp - FIRST_CONSUMER).run();
  }
}

// One-purpose wrappers of the PTX that the kernels use. Shared memory is addressed by its 32-bit offset.
#pragma once
#include "fields.cuh"  // `FIELDS(Name)`: the members of a struct that arguments.py declares

#define DEVICE __device__ __forceinline__
#define UNROLL _Pragma("unroll")
#define ROLLED _Pragma("unroll 1")
#define INFINITY __int_as_float(0x7f800000)
#ifndef RACECHECK
#define RACECHECK 0  // see `make sanitize`
#endif

using u32 = unsigned;
using u64 = unsigned long long;
using i64 = long long;
using Element = unsigned short;  // the bits of an fp16 or bf16 number

constexpr int WARP = 32;
constexpr int WARPGROUP = 128;
constexpr u32 ALL_LANES = ~0u;
constexpr float LOG2_E = 1.4426950408889634f;
constexpr float LN_2 = 0.6931471805599453f;

template <class T> DEVICE constexpr T ceil_div(T a, T b) { return (a + b - 1) / b; }
template <class T> DEVICE T clamp(T x, T low, T high) { return max(low, min(x, high)); }

// std::conditional_t, since NVRTC has no standard library.
template <bool CONDITION, class Then, class Else> struct Selection { using Type = Then; };
template <class Then, class Else> struct Selection<false, Then, Else> { using Type = Else; };
template <bool CONDITION, class Then, class Else> using Select = typename Selection<CONDITION, Then, Else>::Type;

// ---- Threads

DEVICE int lane_index() { return threadIdx.x % WARP; }

// Tells ptxas that all lanes agree on x, so that it and the descriptors made from it stay in uniform registers.
DEVICE int uniform(int x) { return __shfl_sync(ALL_LANES, x, 0); }

// x itself, which ptxas must now keep in a register. What follows from threadIdx it would rather work out again,
// but reading that queues behind the products, for over 100 cycles.
DEVICE u32 held(u32 x) { return __shfl_sync(ALL_LANES, x, lane_index()); }

// x of the lane that has this lane's place in another quad, of the eight quads of four neighbouring lanes.
DEVICE u32 from_quad(u32 x, int quad) {
  constexpr int KEEP_LOW_TWO_BITS = 3 << 8 | 31;
  asm volatile("shfl.sync.idx.b32 %0, %0, %1, %2, 0xffffffff;" : "+r"(x) : "r"(4 * quad), "n"(KEEP_LOW_TWO_BITS));
  return x;
}

// True in one lane, always the same. After `if (lane == 0)`, ptxas would no longer trust the warp to be converged.
DEVICE bool elected() {
  u32 chosen;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p; }" : "=r"(chosen));
  return chosen;
}

template <int COUNT>
DEVICE void shrink_registers() { asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(COUNT)); }
template <int COUNT> DEVICE void grow_registers() { asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(COUNT)); }

// A kernel may start while the one before it drains. Until this returns, it may only guess at global memory.
// Only then may the next kernel start in turn: without a wait of its own, it may read what any but this one wrote.
DEVICE void await_previous_kernel() {
  asm volatile("griddepcontrol.wait;" ::: "memory");
  asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
}

DEVICE void named_sync(int id, int threads) { asm volatile("bar.sync %0, %1;" ::"r"(id), "r"(threads) : "memory"); }
DEVICE void named_arrive(int id, int threads) { asm volatile("bar.arrive %0, %1;" ::"r"(id), "r"(threads) : "memory"); }

// ---- Workers, each of which takes whole tiles: a CTA, or with PAIRED two (see partner.cuh)

DEVICE u32 worker_index() { return blockIdx.x >> PAIRED; }
DEVICE u32 worker_count() { return gridDim.x >> PAIRED; }
DEVICE int rank_in_pair() { return blockIdx.x & PAIRED; }

// For all its threads, once the barriers are initialised.
DEVICE void sync_worker() {
  if (!PAIRED) return __syncthreads();
  asm volatile("fence.mbarrier_init.release.cluster; barrier.cluster.arrive.aligned; barrier.cluster.wait.aligned;"
               ::: "memory");
}

// The same place in the other CTA's shared memory.
DEVICE u32 in_partner(u32 address) {
  asm("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(address) : "r"(rank_in_pair() ^ 1));
  return address;
}

// These store there, and a barrier there counts their bytes as it does those of TMA.
DEVICE void send_four(u32 target, const float* four, u32 barrier) {
  asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [%0], {%1, %2, %3, %4}, [%5];"
               ::"r"(target), "f"(four[0]), "f"(four[1]), "f"(four[2]), "f"(four[3]), "r"(barrier) : "memory");
}
// By a whole warp.
DEVICE void send_once(u32 target, int value, u32 barrier) {
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff;"
               "  @p st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.b32 [%0], %1, [%2]; }"
               ::"r"(target), "r"(value), "r"(barrier) : "memory");
}

// ---- Arithmetic

DEVICE float exp2_approx(float x) {
  float y;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

DEVICE float tanh_approx(float x) {
  float y;
  asm("tanh.approx.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

// A large softcap magnifies the error of `tanh_approx`. The exponential's form cancels near 0, so a series takes over.
DEVICE float tanh_precise(float x) {
  float square = x * x;
  float series = fmaf(fmaf(fmaf(square, 62.f / 2835, -17.f / 315), square, 2.f / 15), square, -1.f / 3) * square;
  return square < 0.1f ? fmaf(series, x, x) : 1 - __fdividef(2, exp2_approx(2 * LOG2_E * x) + 1);
}

// x itself, by one instruction that depends on `power`, so that ptxas cannot schedule x's uses before that is known.
// `power` must be a result of `exp2_approx`, whose sign bit is clear even in a NaN.
DEVICE float only_after(float power, float x) {
  constexpr int A_XOR_B_AND_C = 0x78;
  asm("lop3.b32 %0, %0, %1, 0x80000000, %2;" : "+f"(x) : "f"(power), "n"(A_XOR_B_AND_C));
  return x;
}

// Two neighbouring elements in one register.
template <bool TO_F16 = false> DEVICE u32 round_pair(float low, float high) {
  u32 pair;
  if (TO_F16) asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(low), "f"(high));
  else asm("cvt.rn." DTYPE "x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(low), "f"(high));
  return pair;
}

DEVICE float2 widen_f16_pair(u32 pair) {
  float2 values;
  asm("{ .reg .b16 low, high; mov.b32 {low, high}, %2; cvt.f32.f16 %0, low; cvt.f32.f16 %1, high; }"
      : "=f"(values.x), "=f"(values.y) : "r"(pair));
  return values;
}

DEVICE float2 widen_pair(u32 pair) {
  if (DTYPE[0] != 'b') return widen_f16_pair(pair);
  return {__uint_as_float(pair << 16), __uint_as_float(pair & 0xffff0000)};
}

// Four neighbouring e4m3 numbers in one register. Values beyond their range saturate.
DEVICE u32 round_to_fp8(float a, float b, float c, float d) {
  u32 four;
  asm("{ .reg .b16 low, high; cvt.rn.satfinite.e4m3x2.f32 low, %2, %1; cvt.rn.satfinite.e4m3x2.f32 high, %4, %3;"
      "  mov.b32 %0, {low, high}; }" : "=r"(four) : "f"(a), "f"(b), "f"(c), "f"(d));
  return four;
}

// Eight e4m3 numbers as elements, or in a quarter of the instructions as fp16, to which the hardware converts them.
template <bool TO_F16> DEVICE uint4 widen_fp8(u32 low, u32 high) {
  u32 pairs[4];
  UNROLL for (int i = 0; i < 4; i += 2)
    asm("{ .reg .b16 low, high; mov.b32 {low, high}, %2; cvt.rn.f16x2.e4m3x2 %0, low; cvt.rn.f16x2.e4m3x2 %1, high; }"
        : "=r"(pairs[i]), "=r"(pairs[i + 1]) : "r"(i ? high : low));
  UNROLL for (int i = 0; !TO_F16 && i < 4; ++i) {
    float2 values = widen_f16_pair(pairs[i]);
    pairs[i] = __byte_perm(__float_as_uint(values.x), __float_as_uint(values.y), 0x7632);  // they have few bits
  }
  return {pairs[0], pairs[1], pairs[2], pairs[3]};
}

DEVICE int highest_bit(u32 bits) { return 31 - __clz(bits); }

// The lowest `count` bits. Any count is valid.
DEVICE u32 low_bits(int count) {
  u32 bits;
  asm("bmsk.clamp.b32 %0, 0, %1;" : "=r"(bits) : "r"(max(count, 0)));
  return bits;
}

// ---- Global memory. A predicated store, unlike a branch around one, leaves ptxas sure that the warp is converged.

DEVICE void store_if(bool really, void* target, const u32 (&r)[4]) {
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %0, 0; @p st.global.v4.b32 [%1], {%2, %3, %4, %5}; }"
               ::"r"(u32(really)), "l"(target), "r"(r[0]), "r"(r[1]), "r"(r[2]), "r"(r[3]) : "memory");
}
DEVICE void store_if(bool really, float* target, float x) {
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %0, 0; @p st.global.f32 [%1], %2; }"
               ::"r"(u32(really)), "l"(target), "f"(x) : "memory");
}
DEVICE void store_if(bool really, void* target, float x, float y) {
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %0, 0; @p st.global.v2.f32 [%1], {%2, %3}; }"
               ::"r"(u32(really)), "l"(target), "f"(x), "f"(y) : "memory");
}

// Adds in L2, and waits for nothing.
DEVICE void add_four(float* target, const float* four) {
  asm volatile("red.global.add.v4.f32 [%0], {%1, %2, %3, %4};"
               ::"l"(target), "f"(four[0]), "f"(four[1]), "f"(four[2]), "f"(four[3]) : "memory");
}

DEVICE void add_pair_if(bool really, float* target, float x, float y) {
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %0, 0; @p red.global.add.v2.f32 [%1], {%2, %3}; }"
               ::"r"(u32(really)), "l"(target), "f"(x), "f"(y));
}

DEVICE void add_unless_zero(float* target, float x) {
  asm volatile("{ .reg .pred p; setp.neu.f32 p, %1, 0f00000000; @p red.global.add.f32 [%0], %1; }"
               ::"l"(target), "f"(x));
}

// These leave their targets as they are unless `really`.
DEVICE void load_if(bool really, const int* source, int& x) {
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %1, 0; @p ld.global.s32 %0, [%2]; }"
               : "+r"(x) : "r"(u32(really)), "l"(source) : "memory");
}
DEVICE void load_if(bool really, const float* source, float& x, float& y) {
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %2, 0; @p ld.global.v2.f32 {%0, %1}, [%3]; }"
               : "+f"(x), "+f"(y) : "r"(u32(really)), "l"(source) : "memory");
}
DEVICE void load_if(bool really, const float* source, float* four) {
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %4, 0; @p ld.global.v4.f32 {%0, %1, %2, %3}, [%5]; }"
               : "+f"(four[0]), "+f"(four[1]), "+f"(four[2]), "+f"(four[3]) : "r"(u32(really)), "l"(source) : "memory");
}

// Nobody will read these 128 bytes again, so L2 need not write them back.
DEVICE void discard_line_if(bool really, const void* line) {
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %0, 0; @p discard.global.L2 [%1], 128; }"
               ::"r"(u32(really)), "l"(line) : "memory");
}

// Orders this thread's ordinary accesses to global memory before those of TMA.
DEVICE void fence_global_for_async() { asm volatile("fence.proxy.async.global;" ::: "memory"); }

// ---- Shared memory

DEVICE u32 shared_address(const void* pointer) { return u32(__cvta_generic_to_shared(pointer)); }

// Orders this thread's ordinary accesses to shared memory before those of TMA and the tensor cores. Reads need it
// too: while products saturate shared memory, a load can be overtaken by the TMA that refills its buffer.
DEVICE void fence_shared_for_async() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }
// Likewise for a whole warp.
DEVICE void publish_shared() {
  fence_shared_for_async();
  __syncwarp();
}

DEVICE void store_vector(u32 address, uint4 v) {
  asm volatile("st.shared.v4.b32 [%0], {%1, %2, %3, %4};"
               ::"r"(address), "r"(v.x), "r"(v.y), "r"(v.z), "r"(v.w) : "memory");
}
DEVICE uint4 load_vector(u32 address) {
  uint4 v;
  asm volatile("ld.shared.v4.b32 {%0, %1, %2, %3}, [%4];"
               : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w) : "r"(address) : "memory");
  return v;
}

DEVICE void store_pair(u32 address, float x, float y) {
  asm volatile("st.shared.v2.f32 [%0], {%1, %2};" ::"r"(address), "f"(x), "f"(y) : "memory");
}

DEVICE void store_shared_if(bool really, u32* target, u32 x) {
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %0, 0; @p st.shared.b32 [%1], %2; }"
               ::"r"(u32(really)), "r"(shared_address(target)), "r"(x) : "memory");
}

DEVICE float load_float(u32 address) {
  float x;
  asm volatile("ld.shared.f32 %0, [%1];" : "=f"(x) : "r"(address) : "memory");
  return x;
}
DEVICE float2 load_pair(u32 address) {
  float2 pair;
  asm volatile("ld.shared.v2.f32 {%0, %1}, [%2];" : "=f"(pair.x), "=f"(pair.y) : "r"(address) : "memory");
  return pair;
}

// Copies the first so many of 16 bytes from global memory, and zeros after them.
DEVICE void start_partial_copy(u32 target, const void* source, int bytes) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(target), "l"(source), "r"(bytes) : "memory");
}
// All 16, or only zeros unless `really`.
DEVICE void start_copy(u32 target, const void* source, bool really) { start_partial_copy(target, source, 16 * really); }
// Likewise for 4 or 8.
template <int BYTES> DEVICE void start_small_copy(void* target, const void* source, bool really) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], %2, %3;"
               ::"r"(shared_address(target)), "l"(source), "n"(BYTES), "r"(BYTES * really) : "memory");
}
// Ends a group of this thread's copies, and waits until at most PENDING groups are in flight.
template <int PENDING> DEVICE void await_copies() {
  asm volatile("cp.async.commit_group; cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
}
// The same in two steps.
DEVICE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }
template <int PENDING> DEVICE void await_committed_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
}
// `start_copy` for a piece of a row, all of whose line will be wanted.
DEVICE void start_gather(u32 target, u64 source, bool really) {
  asm volatile("{ .reg .pred p; setp.eq.u32 p, %2, 0; cp.async.cg.shared.global.L2::128B [%0], [%1], 16, p; }"
               ::"r"(target), "l"(source), "r"(u32(really)) : "memory");
}
// Brings a sector into L1 without a wait or a register, by a copy to a word of shared memory that nobody reads.
// The copies race for that word, to no effect. `prefetch.global.L1` gains nothing.
DEVICE void warm_sector(const void* source, u32 scratch) {
  if (RACECHECK) return;
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(scratch), "l"(source) : "memory");
}

// Four 8 x 8 matrices. Lanes 8i to 8i + 7 give the addresses of the rows of matrix i.
DEVICE void store_matrices(u32 address, const u32* r) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};"
               ::"r"(address), "r"(r[0]), "r"(r[1]), "r"(r[2]), "r"(r[3]) : "memory");
}
DEVICE void store_transposed_matrices(u32 address, const u32* r) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};"
               ::"r"(address), "r"(r[0]), "r"(r[1]), "r"(r[2]), "r"(r[3]) : "memory");
}
template <bool TRANSPOSE> DEVICE void load_matrices(u32 (&r)[4], u32 address) {
  if constexpr (TRANSPOSE)
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3]) : "r"(address) : "memory");
  else
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3]) : "r"(address) : "memory");
}

// ---- Waiting

// With WATCHDOG, a wait that lasts seconds ends the kernel with an error.
struct Watchdog {
  i64 start = WATCHDOG ? clock64() : 0;
  DEVICE void check() const {
    constexpr i64 PATIENCE = 8'000'000'000;
    if (WATCHDOG && clock64() - start > PATIENCE) __trap();
  }
};

// Counters in global memory, each used by a whole warp.
DEVICE int draw_ticket(int* counter) { return uniform(lane_index() == 0 ? atomicAdd(counter, 1) : 0); }

// `draw_ticket` for lane 0 alone. The warp waits for it only where it is used.
DEVICE int start_count(int* counter) {
  int before = 0;
  asm volatile("{ .reg .pred p; setp.eq.u32 p, %2, 0; @p atom.relaxed.gpu.global.add.s32 %0, [%1], 1; }"
               : "+r"(before) : "l"(counter), "r"(lane_index()) : "memory");
  return before;
}

// Whoever sees the new count also sees all that this warp has written.
DEVICE void count_up(int* counter, int amount = 1) {
  __syncwarp();
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; @p red.release.gpu.global.add.s32 [%0], %1; }"
               ::"l"(counter), "r"(amount) : "memory");
}

// A wait with naps may rightly be long, so no watchdog ends it. After a nap, ptxas 13.0 no longer trusts the warp to
// be converged, and keeps nothing in uniform registers.
template <int NAP_NANOSECONDS = 0> DEVICE void await_count(const int* counter, int wanted) {
  Watchdog watchdog;
  int count;
  ROLLED while (true) {
    asm volatile("ld.relaxed.gpu.global.s32 %0, [%1];" : "=r"(count) : "l"(counter) : "memory");
    if (__all_sync(ALL_LANES, count >= wanted)) break;
    if (NAP_NANOSECONDS) __nanosleep(NAP_NANOSECONDS);
    else watchdog.check();
  }
  // Only once, since it empties L1.
  asm volatile("ld.acquire.gpu.global.s32 %0, [%1];" : "=r"(count) : "l"(counter) : "memory");
}

// `await_count` in one trip less, but each look empties L1.
DEVICE void await_count_eagerly(const int* counter, int wanted) {
  int count = 0;
  ROLLED for (Watchdog watchdog; !__all_sync(ALL_LANES, count >= wanted); watchdog.check())
    asm volatile("ld.acquire.gpu.global.s32 %0, [%1];" : "=r"(count) : "l"(counter) : "memory");
}

// In shared memory. NVIDIA's racecheck does not see that one lane's arrival releases what the others did before a
// `__syncwarp`. So in a build for it, every lane arrives.
struct Barrier {
  u64 state;

  DEVICE u32 address() const { return shared_address(this); }
  DEVICE void init(int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;"
                 ::"r"(address()), "r"(RACECHECK ? arrivals * WARP : arrivals) : "memory");
  }
  // One arrival for the whole warp. Other lanes' loads and stores come before it only by way of a `__syncwarp`.
  DEVICE void arrive(bool really = true) {
    if (RACECHECK) return arrive_for_racecheck(really);
    asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; setp.ne.and.u32 p, %1, 0, p;"
                 "  @p mbarrier.arrive.shared::cta.b64 _, [%0]; }" ::"r"(address()), "r"(u32(really)) : "memory");
  }
  // By each lane that would otherwise leave it to another.
  DEVICE void arrive_for_racecheck(bool really = true) {
    if (RACECHECK && really) asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address()) : "memory");
  }
  // By every lane, each of which counts as one once its copies so far have landed. `init` needs this for each warp.
  static constexpr int COPYING_WARP = RACECHECK ? 1 : WARP;
  DEVICE void arrive_after_copies() {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(address()) : "memory");
  }
  // By one lane, for the whole warp. The phase also waits for so many bytes of TMA.
  DEVICE void arrive_expecting(int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address()), "r"(bytes) : "memory");
  }
  // Likewise by a whole warp.
  DEVICE void expect(int bytes) {
    if (RACECHECK) return elected() ? arrive_expecting(bytes) : arrive_for_racecheck();
    asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff;"
                 "  @p mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1; }"
                 ::"r"(address()), "r"(bytes) : "memory");
  }
  // `arrive` at the barrier in this one's place in the other CTA of a pair.
  DEVICE void arrive_in_partner() {
    asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; setp.ne.or.u32 p, %1, 0, p;"
                 "  @p mbarrier.arrive.shared::cluster.b64 _, [%0]; }"
                 ::"r"(in_partner(address())), "n"(RACECHECK) : "memory");
  }
  // Waits for the end of a phase, of which only the parity counts. Phase -1 has ended from the start.
  DEVICE void wait(u32 phase) {
    if constexpr (WATCHDOG) {
      Watchdog watchdog;
      for (u32 done = 0; !done; watchdog.check())
        asm volatile("{ .reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2; selp.u32 %0, 1, 0, p; }"
                     : "=r"(done) : "r"(address()), "r"(phase & 1) : "memory");
    } else {
      asm volatile("{ .reg .pred p; AGAIN: mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1; @!p bra AGAIN; }"
                   ::"r"(address()), "r"(phase & 1) : "memory");
    }
  }
};

// ---- TMA. One thread issues each copy.

// Describes a (batch, seq, heads, dim) tensor. Loads beyond its ends give zeros, and stores there are dropped.
struct alignas(64) TensorMap { FIELDS(TensorMap) };

struct Place {
  int row, head, batch;
  DEVICE Place below(int rows) const { return {row + rows, head, batch}; }
};

DEVICE void prefetch_map(const TensorMap& map) { asm volatile("prefetch.tensormap [%0];" ::"l"(&map)); }

// With ONCE, nobody will read the box again, and L2 lets go of it first.
template <bool ONCE = false>
DEVICE void load_box(u32 target, const TensorMap& map, int column, Place at, Barrier& landed) {
  if constexpr (ONCE)
    asm volatile("{ .reg .b64 policy; createpolicy.fractional.L2::evict_first.b64 policy, 1.0;"
                 "  cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
                 "  [%0], [%1, {%2, %3, %4, %5}], [%6], policy; }"
                 ::"r"(target), "l"(&map), "r"(column), "r"(at.row), "r"(at.head), "r"(at.batch), "r"(landed.address())
                 : "memory");
  else
    asm volatile("cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes"
                 " [%0], [%1, {%2, %3, %4, %5}], [%6];"
                 ::"r"(target), "l"(&map), "r"(column), "r"(at.row), "r"(at.head), "r"(at.batch), "r"(landed.address())
                 : "memory");
}
DEVICE void prefetch_box(const TensorMap& map, int column, Place at) {
  asm volatile("cp.async.bulk.prefetch.tensor.4d.L2.global [%0, {%1, %2, %3, %4}];"
               ::"l"(&map), "r"(column), "r"(at.row), "r"(at.head), "r"(at.batch));
}
DEVICE void store_box(const TensorMap& map, int column, Place at, u32 source) {
  asm volatile("cp.async.bulk.tensor.4d.global.shared::cta.bulk_group [%0, {%1, %2, %3, %4}], [%5];"
               ::"l"(&map), "r"(column), "r"(at.row), "r"(at.head), "r"(at.batch), "r"(source) : "memory");
}
// By a whole warp. Adds floats, if `bytes` is positive.
DEVICE void add_to_global(float* target, u32 source, int bytes) {
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; setp.gt.and.s32 p, %2, 0, p;"
               "  @p cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32 [%0], [%1], %2; }"
               ::"l"(target), "r"(source), "r"(bytes) : "memory");
}
DEVICE void commit_stores() { asm volatile("cp.async.bulk.commit_group;" ::: "memory"); }
// Returns when this thread's committed stores have read their shared memory.
DEVICE void await_stores_read() { asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory"); }
// Returns when they have also landed in global memory.
DEVICE void await_stores() { asm volatile("cp.async.bulk.wait_group 0;" ::: "memory"); }

// ---- Tensor cores

DEVICE void mma_begin() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
DEVICE void mma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

// Keeps the compiler from moving uses of an accumulator, or of its first COUNT elements, across this point.
template <int COUNT = 256, int N> DEVICE void pin(float (&accumulator)[N]) {
  UNROLL for (int i = 0; i < N && i != COUNT; ++i) asm volatile("" : "+f"(accumulator[i])::"memory");
}

template <int N> DEVICE void pin(u32 (&operand)[N]) {
  UNROLL for (int i = 0; i < N; ++i) asm volatile("" : "+r"(operand[i]));
}

// Waits until at most PENDING groups are in flight. The accumulators given are then complete.
template <int PENDING, class... Accumulators> DEVICE void mma_wait(Accumulators&... accumulators) {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
  (pin(accumulators), ...);
}

// The overloads of mma<TRANSPOSE_A, TRANSPOSE_B>(accumulator, a, b, add), which source.py writes for each width.
#include "mma.cuh"

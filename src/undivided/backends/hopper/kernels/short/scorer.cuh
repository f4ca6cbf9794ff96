// A warp's way from products q.k to its scores in a short kernel. It rounds as common/scorer.cuh does, so that either
// kind of backward kernel can follow either kind of forward kernel.
#pragma once
#include "common/dropout.cuh"
#include "common/scoring.cuh"
#include "short/jobs.cuh"
#include "short/warp_matrix.cuh"

struct ShortBias {
  FIELDS(ShortBias)

  // For elements of SIZE bytes.
  template <int SIZE> DEVICE char* plane(int sequence, int head) const {
    return data + (uniform(batch[sequence]) * batch_stride + head * head_stride) * SIZE;
  }
};

struct Flags { FIELDS(Flags) };
struct ShortCall { FIELDS(ShortCall) };

// The bias of a tile of queries and a tile of keys in shared memory, with queries as its padded rows. It stays there
// while the CTA's next jobs have the same, as they do if the batch shares it.
class BiasTile {
 public:
  DEVICE BiasTile(u32 start, int warp_row) : start(start), warp_row(warp_row) {}

  // Says which one is wanted next, and returns whether that has to be loaded.
  DEVICE bool aim(const ShortCall& call, int sequence, int head, int query, int key) {
    if (!BIAS_BITS) return false;
    const char* wanted = call.bias.plane<SIZE>(sequence, head);
    bool is_new = (wanted != plane) | (query != first_query) | (key != first_key);
    plane = wanted, first_query = query, first_key = key;
    return is_new;
  }

  // By each warp, for its 16 queries. What lies beyond the tensor is masked, and may stay as it was.
  DEVICE void load(const ShortCall& call) const {
    const ShortBias& bias = call.bias;
    int rows = min(call.batch.seq_q - first_query - warp_row, WARP_ROWS);
    int keys = min(call.batch.seq_k - first_key, tile_rows());
    const char* corner = plane + ((first_query + warp_row) * bias.query_stride + first_key * bias.key_stride) * SIZE;
    if (bias.is_aligned) load_vectors(bias, corner, rows, keys * SIZE);
    else load_elements(bias, corner, rows, keys);
  }

  // scores = scores * gain + bias, for the warp's 16 rows and 16 columns from one of the tile's.
  template <bool BY_KEYS> DEVICE void add(float* scores, float gain, int column) const {
    u32 corner = start + (BY_KEYS ? column : warp_row) * pitch() + (BY_KEYS ? warp_row : column) * SIZE;
    Square square = BIAS_BITS == 16 ? Square::load<BY_KEYS, BY_KEYS>(corner, pitch()) : Square{};
    UNROLL for (int i = 0; i < 8; i += 2) {
      int own_row = lane_index() / 4 + 8 * half_of(i), own_column = lane_index() % 4 * 2 + column_of(i);
      u32 first = corner + (BY_KEYS ? own_column * pitch() + own_row * SIZE : own_row * pitch() + own_column * SIZE);
      float2 pair = BIAS_BITS == 16 ? widen_pair(square.pairs[i / 2])
                    : BY_KEYS       ? float2{load_float(first), load_float(first + pitch())}
                                    : load_pair(first);
      scores[i] = fmaf(scores[i], gain, pair.x);
      scores[i + 1] = fmaf(scores[i + 1], gain, pair.y);
    }
  }

 private:
  static constexpr int SIZE = BIAS_BITS / 8;
  const u32 start;
  const int warp_row;
  const char* plane = nullptr;
  int first_query = 0, first_key = 0;

  static DEVICE u32 pitch() { return tile_rows() * SIZE + 16; }

  DEVICE void load_vectors(const ShortBias& bias, const char* corner, int rows, int bytes) const {
    constexpr int LANES = 8;  // that share a row
    ROLLED for (int first = 0; first < rows; first += WARP / LANES) {
      int row = first + lane_index() / LANES;
      ROLLED for (int done = 0; done < bytes; done += LANES * 16) {
        int offset = done + lane_index() % LANES * 16;
        const char* source = corner + row * bias.query_stride * SIZE + offset;
        if ((row < rows) & (offset < bytes))
          start_partial_copy(start + (warp_row + row) * pitch() + offset, source, min(bytes - offset, 16));
      }
    }
  }

  // The last row and key stand in for those beyond them.
  DEVICE void load_elements(const ShortBias& bias, const char* corner, int rows, int keys) const {
    using Bits = Select<BIAS_BITS == 32, u32, Element>;
    constexpr int AT_ONCE = 8;  // rows
    ROLLED for (int first = 0; first < rows; first += AT_ONCE) {
      ROLLED for (int done = 0; done < keys; done += WARP) {
        int key = min(done + lane_index(), keys - 1);
        const Bits* source = reinterpret_cast<const Bits*>(corner) + key * bias.key_stride;
        Bits values[AT_ONCE];
        UNROLL for (int i = 0; i < AT_ONCE; ++i)
          values[i] = __ldca(source + min(first + i, rows - 1) * bias.query_stride);
        UNROLL for (int i = 0; i < AT_ONCE; ++i) {
          if (done + lane_index() < keys) in_shared<Bits>(start + (warp_row + first + i) * pitch())[key] = values[i];
        }
      }
    }
  }
};

// For one query head and the tile of rows from `row`. Rows and columns count from the start of their sequence.
template <bool BY_KEYS> class ShortScorer {
 public:
  const Reach reach;  // of the warp

  DEVICE ShortScorer(const ShortCall& call, const Band& band, int sequence, int offset, int head, int row, int warp_row)
      : reach(band, row + warp_row, WARP_ROWS), call(call), band(band), head(head), row(row),
        offset(BY_KEYS ? -offset : offset) {
    const Scoring& scoring = call.scoring;
    int real = clamp(sequence, 0, call.batch.sequences - 1);
    if (ALIBI) slope = __ldca(scoring.slopes + real * scoring.slope_stride + head) / scoring.units.unit;
    if (MASKED) mask_batch = call.mask_batch[sequence];
    if (DROPOUT) sequence_hash = hash_sequence(*scoring.seed, sequence);
  }

  template <int N> DEVICE void softcap(float (&scores)[N]) const {
    if (SOFTCAP) take_tanh(scores, call.scoring.cap_scale);
  }

  // Everything that follows the softcap, for the step from `column` in the block from `block`. Unless MASKS_PADDING,
  // rows of padding may get any scores.
  template <bool MASKS_PADDING = false, int N>
  DEVICE void modify_and_mask(float (&scores)[N], const BiasTile& bias, int block, int column) const {
    const float gain = call.scoring.gain;
    UNROLL for (int i = 0; BIAS_BITS && i < N; i += 8) bias.add<BY_KEYS>(scores + i, gain, column - block + 2 * i);
    UNROLL for (int i = 0; !BIAS_BITS && PRESCALE && i < N; ++i) scores[i] = __fmul_rn(scores[i], gain);
    if (ALIBI) add_alibi(scores, {slope, slope}, row + row_of_group() + offset - column);
    if (!reach.is_full(column, 2 * N) || (MASKS_PADDING && reach.has_padding))
      mask_outside_band(scores, band, row + row_of_group(), column);
    UNROLL for (int i = 0; MASKED && i < N; i += 8) {
      if (BOOLEANS) mask_by_booleans(scores + i, column + 2 * i);
      else mask_by_words(scores + i, column + 2 * i);
    }
  }

  template <int WIDTH> DEVICE Dropout<WIDTH, BY_KEYS> dropout(int column) const {
    return {sequence_hash, head, row + row_of_group(), column, call.scoring.drop_below};
  }

 private:
  const ShortCall& call;
  const Band band;
  const int head, row, offset;
  float slope;
  int mask_batch;
  u32 sequence_hash;

  DEVICE int row_at(int i) const { return row + row_of_group() + fragment_row(half_of(i)); }
  static DEVICE int column_at(int i) { return lane_index() % 4 * 2 + column_of(i); }

  // These two take 16 columns. No plan says which steps a mask hides whole, so none is skipped.
  DEVICE void mask_by_booleans(float* scores, int column) const {
    const Flags& flags = call.flags;
    const unsigned char* plane = flags.planes.of(mask_batch, head);
    UNROLL for (int i = 0; i < 8; ++i) {
      int query = min(BY_KEYS ? column + column_at(i) : row_at(i), call.batch.seq_q - 1);
      int key = min(BY_KEYS ? row_at(i) : column + column_at(i), call.batch.seq_k - 1);
      scores[i] = __ldca(plane + query * flags.query_stride + key * flags.key_stride) ? scores[i] : -INFINITY;
    }
  }

  DEVICE void mask_by_words(float* scores, int column) const {
    constexpr int KEYS = BY_KEYS ? 2 : 4;
    int keys[KEYS];
    UNROLL for (int n = 0; n < KEYS; ++n) keys[n] = BY_KEYS ? row_at(2 * n) : column + column_at(element_at(0, n));
    u32 visible[KEYS][1];
    int first_query = BY_KEYS ? column : row_at(0) / WARP_ROWS * WARP_ROWS;
    call.mask.read(visible, mask_batch, head, keys, first_query, call.batch.seq_q, call.batch.seq_k);
    UNROLL for (int i = 0; i < 8; ++i) {
      u32 word = visible[BY_KEYS ? half_of(i) : i / 4 * 2 + i % 2][0];
      scores[i] = word >> (BY_KEYS ? column_at(i) : row_at(i) % WARP_ROWS) & 1 ? scores[i] : -INFINITY;
    }
  }
};

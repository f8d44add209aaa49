// Multiplies vectors by the bucket rows whose scores reach the cutoff. No other row is loaded.
//
// A group takes 1024 outputs and one part of the rows. Parts interleave in runs of 32 rows, so each
// gets as many of the first ranks, which are chosen most. The group scores 512 rows and lists the
// chosen ones; then its SIMD groups take turns at the list, each reading 128 adjacent bytes of a
// row, a word a lane, into 32 sums a lane.
//
// Outliers land on any output, so they meet in threadgroup memory. They are added as integers,
// scaled to the batch's largest: unlike floats, these give the same sum in any order.
//
// Inputs
//   x         float32 [T, in]
//   experts   uint32 [T or more]
//   reached   uint32 [T, shares, 4096], from scoreRows; not read when shares is 0
//   buckets   uint32 [E, ranks * in, words]: rows padded to whole words
//   means     uint16 [E, ranks * in]
//   ranges    uint32 [E, ranks * in]: min and step; not read for FP16
//   outliers  uint32 [E, ranks * in, pairs]: residual and output; not read when pairs is 0
//   sizes     in, ranks * in, E, shares (0 takes every row), rows wanted, out, pairs, parts
// Outputs
//   partial   float32 [T, parts, out]
//   counts    int32 [T, parts]: the rows read
// Grid: groups of 256 threads; x runs along the vectors, y along the outputs, z along the parts.
// Template: SIZE, 8 or 16.
#include "common.h"
#include "histogram.h"
#include "score.h"
#include "product.h"

constexpr uint turns = EF_BATCH / EF_THREADS;  // rows that a thread scores in a batch
constexpr uint phases = EF_TILE / EF_THREADS;  // outputs that a thread writes
constexpr uint pitch = 9u;                     // 8 sums a lane, and a gap against bank conflicts
threadgroup uint listed_row[EF_BATCH];
threadgroup float listed_x[EF_BATCH];
threadgroup uint listed_range[SIZE == 8 ? EF_BATCH : 1u];
threadgroup atomic_int fixed[SIZE == 8 ? EF_TILE : 1u];
threadgroup float exchange[EF_THREADS * pitch];
threadgroup uint totals[EF_SIMDS];
threadgroup uint peaks[EF_SIMDS];
threadgroup uint found_cutoff[1];

const uint inputs = sizes[0], rows = sizes[1], shares = sizes[3], wanted = sizes[4];
const uint outputs = sizes[5], pairs = sizes[6], parts = sizes[7];
const uint t = thread_index_in_threadgroup;
const uint lane = thread_index_in_simdgroup;
const uint simd_id = simdgroup_index_in_threadgroup;
const uint token = threadgroup_position_in_grid.x;
const uint tile = threadgroup_position_in_grid.y;
const uint part = threadgroup_position_in_grid.z;
const ulong first_row = ulong(min(uint(experts[token]), uint(sizes[2]) - 1u)) * rows;
const uint words = (outputs + 31u) / 32u;
// Lanes past a row's end repeat its last word, and their sums are dropped.
const auto column = buckets + (first_row * words + min(tile * EF_LANES + lane, words - 1u));
// This thread writes the outputs own, own + 8, own + 16 and own + 24 of the tile.
const uint own = t / 8u * 32u + t % 8u;

if (simd_id == 0u) {
  const uint lowest = ef_cutoff(reached + token * shares * EF_BINS, shares, wanted, lane);
  if (lane == 0u) {
    found_cutoff[0] = lowest;
  }
}
float sums[EF_SUMS];
EF_UNROLL
for (int k = 0; k < EF_SUMS; k++) {
  sums[k] = 0.0f;
}
float results[phases];
EF_UNROLL
for (uint k = 0u; k < phases; k++) {
  results[k] = 0.0f;
  if (SIZE == 8) {
    atomic_store_explicit(&fixed[own + 8u * k], 0, memory_order_relaxed);
  }
}
threadgroup_barrier(mem_flags::mem_threadgroup);
const uint cutoff = found_cutoff[0];

uint rows_read = 0u;
for (uint run = part; run * EF_LANES < rows; run += turns * EF_SIMDS * parts) {
  uint row[turns];
  float value[turns];
  bool chosen[turns];
  uint own_count = 0u, peak = 0u;
  EF_UNROLL
  for (uint k = 0u; k < turns; k++) {
    const uint candidate = (run + (k * EF_SIMDS + simd_id) * parts) * EF_LANES + lane;
    row[k] = min(candidate, rows - 1u);
    value[k] = x[token * inputs + row[k] % inputs];
    chosen[k] = candidate < rows && ef_score_bin(means[first_row + row[k]], value[k]) >= cutoff;
    own_count += chosen[k] ? 1u : 0u;
    for (uint p = 0u; SIZE == 8 && chosen[k] && p < pairs; p++) {
      const float term = value[k] * ef_widen(outliers[(first_row + row[k]) * pairs + p]);
      peak = max(peak, as_type<uint>(term) & 0x7FFFFFFFu);
    }
  }
  if (SIZE == 8) {
    peak = simd_max(peak);
    if (lane == 0u) {
      peaks[simd_id] = peak;
    }
  }
  const EfPrefix listed = ef_group_prefix(own_count, totals, lane, simd_id, EF_SIMDS);
  rows_read += listed.total;

  // Scaled, a term is at most 2^21, and an output gets at most one from each of the 512 rows.
  for (uint s = 0u; SIZE == 8 && s < EF_SIMDS; s++) {
    peak = max(peak, peaks[s]);
  }
  const uint exponent = min(max(peak >> 23, 32u), 254u);
  const float to_fixed = as_type<float>((274u - exponent) << 23);
  const float from_fixed = as_type<float>((exponent - 20u) << 23);

  uint slot = listed.before;
  EF_UNROLL
  for (uint k = 0u; k < turns; k++) {
    if (chosen[k]) {
      listed_row[slot] = row[k];
      listed_x[slot] = value[k];
      if (SIZE == 8) {
        listed_range[slot] = ranges[first_row + row[k]];
        for (uint p = 0u; p < pairs; p++) {
          const uint pair = outliers[(first_row + row[k]) * pairs + p];
          // An output that a damaged file makes up is in no tile, or in a slot that is dropped.
          if ((pair >> 16) / EF_TILE == tile) {
            const float term = rint(value[k] * ef_widen(pair) * to_fixed);
            const int whole = int(fmin(fmax(term, -2097152.0f), 2097152.0f));
            atomic_fetch_add_explicit(&fixed[(pair >> 16) % EF_TILE], whole, memory_order_relaxed);
          }
        }
      }
      slot++;
    }
  }
  threadgroup_barrier(mem_flags::mem_threadgroup);

  for (uint next = simd_id; next < listed.total; next += EF_IN_FLIGHT * EF_SIMDS) {
    uint loaded[EF_IN_FLIGHT];
    EF_UNROLL
    for (uint k = 0u; k < EF_IN_FLIGHT; k++) {
      loaded[k] = column[listed_row[min(next + k * EF_SIMDS, listed.total - 1u)] * words];
    }
    EF_UNROLL
    for (uint k = 0u; k < EF_IN_FLIGHT; k++) {
      const uint entry = next + k * EF_SIMDS;
      if (entry < listed.total) {
        const uint range = SIZE == 8 ? uint(listed_range[entry]) : 0u;
        ef_add_word<SIZE>(sums, loaded[k], listed_x[entry], range);
      }
    }
  }
  if (SIZE == 8) {
    EF_UNROLL
    for (uint k = 0u; k < phases; k++) {
      const int whole = atomic_exchange_explicit(&fixed[own + 8u * k], 0, memory_order_relaxed);
      results[k] = fma(float(whole), from_fixed, results[k]);
    }
  }
  // The next batch writes the list only after the barrier in ef_group_prefix.
}

// Add up the eight SIMD groups' sums, eight of each lane's at a time.
EF_UNROLL
for (uint k = 0u; k < phases; k++) {
  EF_UNROLL
  for (uint j = 0u; j < 8u; j++) {
    exchange[t * pitch + j] = sums[8u * k + j];
  }
  threadgroup_barrier(mem_flags::mem_threadgroup);
  for (uint s = 0u; s < EF_SIMDS; s++) {
    results[k] += exchange[(s * EF_LANES + t / 8u) * pitch + t % 8u];
  }
  threadgroup_barrier(mem_flags::mem_threadgroup);
  const uint output = tile * EF_TILE + own + 8u * k;
  if (output < outputs) {
    partial[(token * parts + part) * outputs + output] = results[k];
  }
}
if (tile == 0u && t == 0u) {
  counts[token * parts + part] = int(rows_read);
}

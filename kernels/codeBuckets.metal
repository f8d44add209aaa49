// Codes rotated buckets with error feedback. effort/reference/fitting.py is the definition.
//
// A SIMD group takes one bucket through up to 128 columns, the last first. A lane owns two outputs,
// and has their targets for eight columns in registers, so each error that it loads serves eight
// sums. To choose a scale, a lane tries one scale on half of the bucket. With feedback across a
// bucket, two lanes take a scale through its 64 values, and each keeps every other value's error.
//
// Inputs
//   weights, carried  float32 [columns, 64 * buckets]
//   feedback  float32 [columns, columns], transposed: row i has what column i passes on
//   depths    uint8 [columns]
//   across    float32 [buckets, 64, 64], read only if is_across
// Sizes
//   columns, buckets
//   is_across
// Outputs
//   errors  float32 [columns, 64 * buckets]
//   codes   uint8 [columns, 64 * buckets]
//   scales  uint8 [columns, buckets]
//   losses  float32 [columns, buckets]
// Grid: a group of 32 threads for each bucket.
#include "common.h"
#include "planes.h"
#include "coding.h"

constexpr uint most_columns = 128u, at_once = 8u, scales_tried = 12u;
// Columns use its halves in turn, so each needs only one barrier.
threadgroup float values[2u * EF_BUCKET];
threadgroup float best_errors[EF_BUCKET];

const uint lane = thread_index_in_simdgroup;
const uint bucket = threadgroup_position_in_grid.x;
const uint outputs = buckets * EF_BUCKET, own = bucket * EF_BUCKET + lane;

float passed[most_columns][2];
for (uint top = columns; top > 0u; top -= min(top, at_once)) {
  // Entry k is for the k-th column from the next to be coded. Any before column 0 repeat it.
  float targets[at_once][2];
  EF_UNROLL
  for (uint k = 0u; k < at_once; k++) {
    const uint at = (max(top, k + 1u) - k - 1u) * outputs + own;
    targets[k][0] = weights[at] + carried[at];
    targets[k][1] = weights[at + EF_LANES] + carried[at + EF_LANES];
  }
  for (uint i = top; i < columns; i++) {
    EF_UNROLL
    for (uint k = 0u; k < at_once; k++) {
      const float share = feedback[i * columns + max(top, k + 1u) - k - 1u];
      targets[k][0] = fma(share, passed[i][0], targets[k][0]);
      targets[k][1] = fma(share, passed[i][1], targets[k][1]);
    }
  }

  for (uint done = 0u; done < min(top, at_once); done++) {
    const uint j = top - 1u - done, depth = depths[j];
    threadgroup float* seen = values + j % 2u * EF_BUCKET;
    uint peak = 0u;
    EF_UNROLL
    for (uint h = 0u; h < 2u; h++) {
      seen[lane + h * EF_LANES] = targets[0][h];
      peak = max(peak, as_type<uint>(targets[0][h]) & EF_FLOAT_MAGNITUDE);
    }
    peak = simd_max(peak);
    threadgroup_barrier(mem_flags::mem_threadgroup);

    // Rounding the peak's bits up gives the smallest byte that covers it. The trials start one above.
    const uint above = max(peak, EF_SCALE_BIAS + 1u) - EF_SCALE_BIAS;
    const uint first_tried = min(((above - 1u) >> EF_SCALE_SHIFT) + 1u, 256u) + 1u;
    const uint trial = min(lane / 2u, scales_tried - 1u);
    const uint tried = min(max(first_tried, trial + 1u) - trial, 255u);
    const bool is_stored = peak != 0u && depth != 0u;
    const float levels = float(1u << depth) * 0.5f;
    const float its_width = is_stored ? ef_scale(tried) / levels : 0.0f;
    const float its_inverse = ef_inverse(its_width);
    float loss = 0.0f, cost = 0.0f, its_errors[EF_LANES];
    if (is_across) {
      for (uint left = EF_BUCKET; left > 0u; left--) {
        const uint k = left - 1u, row = (bucket * EF_BUCKET + k) * EF_BUCKET;
        float aim = 0.0f;
        for (uint m = left + (left + lane) % 2u; m < EF_BUCKET; m += 2u) {
          aim = fma(across[row + m], its_errors[m / 2u], aim);
        }
        aim = aim + simd_shuffle_xor(aim, 1) + seen[k];
        const float decoded = (ef_whole(aim * its_inverse, -levels, levels - 1.0f) + 0.5f) * its_width;
        cost = fma((aim - decoded) * (aim - decoded), across[row + k], cost);
        if (k % 2u == lane % 2u) {
          its_errors[k / 2u] = seen[k] - decoded;
          loss = fma(seen[k] - decoded, seen[k] - decoded, loss);
        }
      }
    } else {
      for (uint k = lane % 2u; k < EF_BUCKET; k += 2u) {
        const float cell = ef_whole(seen[k] * its_inverse, -levels, levels - 1.0f);
        const float miss = seen[k] - (cell + 0.5f) * its_width;
        loss = fma(miss, miss, loss);
      }
    }
    loss += simd_shuffle_xor(loss, 1);
    const uint best = ef_best_lane(is_across ? cost : loss, lane);
    if (is_across) {
      if (lane / 2u == best / 2u) {
        for (uint k = lane % 2u; k < EF_BUCKET; k += 2u) {
          best_errors[k] = its_errors[k / 2u];
        }
      }
      threadgroup_barrier(mem_flags::mem_threadgroup);
      // Each target moves to the middle of the cell that was chosen for it.
      targets[0][0] -= best_errors[lane];
      targets[0][1] -= best_errors[lane + EF_LANES];
    }
    if (lane == best) {
      scales[j * buckets + bucket] = uchar(is_stored ? tried : 0u);
      losses[j * buckets + bucket] = loss;
    }

    const float width = simd_shuffle(its_width, ushort(best)), inverse = ef_inverse(width);
    EF_UNROLL
    for (uint h = 0u; h < 2u; h++) {
      const uint at = j * outputs + own + h * EF_LANES;
      const float cell = ef_whole(targets[0][h] * inverse, -levels, levels - 1.0f);
      const float error = weights[at] - (cell + 0.5f) * width;
      codes[at] = uchar(uint(cell + levels) << (8u - depth));
      errors[at] = passed[j][h] = error;
      EF_UNROLL
      for (uint k = 1u; k < at_once; k++) {
        targets[k - 1u][h] = fma(feedback[j * columns + max(j, k) - k], error, targets[k][h]);
      }
    }
  }
}

// Codes groups of inputs with error feedback, in any of MLX's and GGUF's grids.
//
// A SIMD group takes one output through up to 256 columns, the last first. To find a group's aims,
// its lanes are columns. Then they are the 32 trials: each codes the whole group, feedback included,
// with no word to another, and the best one writes its result. Without feedback, each 256 columns
// have their own SIMD group.
//
// Inputs
//   weights, carried  float32 [columns, outputs]
//   feedback  float32 [columns, columns], transposed: row i has what column i passes on
//   costs     float32 [columns]
//   numbers   float32 [70]: see grid.h
// Sizes
//   columns, outputs, group, block
//   pitch  `columns`, or 0 for no feedback
//   has_bias, has_multiples, is_uneven, is_bf16
// Outputs
//   errors  float32 [columns, outputs]
//   fields  uint8 [columns / block, rows of a block, outputs]: see effort/formats/grid.py
//   losses  float32 [spans of 256 columns, outputs]
// Grid: groups of 32 threads; x runs along the outputs, y along the spans.
#include "common.h"
#include "coding.h"
#include "grid.h"

threadgroup float aims[EF_MOST_COLUMNS];
// A coded column's error. For one that has only an aim, the error that would miss nothing.
threadgroup float passed[EF_MOST_COLUMNS];

const uint lane = thread_index_in_simdgroup;
const uint output = threadgroup_position_in_grid.x;
const uint origin = threadgroup_position_in_grid.y * EF_MOST_COLUMNS;
const uint count = min(columns - origin, EF_MOST_COLUMNS);
const uint rows = block + 4u * (block / group) + 4u;
const float highest = numbers[EF_HIGHEST_AT], most = numbers[EF_MOST_AT];

float misses[EF_MOST_GROUP];
uchar codes[EF_MOST_GROUP];
float ends[2];
float lost = 0.0f;
EfStored unit = ef_as_16_bits(0.0f, 0u), minimum = unit;

for (uint stop = count; stop > 0u; stop -= group) {
  const uint first = stop - group;
  const bool needs_units = has_multiples != 0u && stop % block == 0u;
  device uint8_t* its = fields + (origin + first) / block * rows * outputs + output;

  // A block's two scales depend on all its aims. Those of its last group are then known too.
  const uint reach = needs_units ? block : group, width = min(reach, EF_LANES);
  for (uint top = stop; top > stop - reach; top -= width) {
    const uint j = top - width + lane % width, at = (origin + j) * outputs + output;
    float total = carried[at];
    if (pitch != 0u) {
      for (uint i = top; i < count; i++) {
        total = fma(feedback[i * pitch + j], passed[i], total);
      }
      for (uint k = width - 1u; k > 0u; k--) {
        const uint i = top - width + k;
        const float theirs = simd_shuffle(total, ushort(k));
        total = j < i ? fma(feedback[i * pitch + j], -theirs, total) : total;
      }
    }
    if (lane < width) {
      aims[j] = weights[at] + total;
      passed[j] = -total;
    }
    threadgroup_barrier(mem_flags::mem_threadgroup);
  }

  if (needs_units) {
    float widest = 0.0f, deepest = 0.0f;
    for (uint start = stop - block; start < stop; start += group) {
      const uint trial = min(2u * lane, EF_TRIALS - 1u);
      ef_trial_ends(numbers, trial, aims + start, group, has_bias, has_multiples, ends);
      const float low = fmin(ends[0], 0.0f), wanted = (ends[1] - low) / highest;
      const float found = ef_try_group(
          numbers, is_uneven, wanted, low, aims + start, group, feedback, 0u,
          costs + origin + start, misses, codes);
      const ushort chosen = ushort(ef_best_lane(found, lane));
      widest = fmax(widest, simd_shuffle(fmax(wanted, -wanted), chosen));
      deepest = fmax(deepest, -simd_shuffle(low, chosen));
    }
    // Of two zeros, `fmax` may give the negative one.
    unit = ef_as_16_bits(widest > 0.0f ? widest / most : 0.0f, 0u);
    minimum = ef_as_16_bits(deepest > 0.0f ? deepest / most : 0.0f, 0u);
  }

  const uint tried = min(lane, EF_TRIALS - 1u);
  ef_trial_ends(numbers, tried, aims + first, group, has_bias, has_multiples, ends);
  const EfStored bias = has_multiples != 0u ? ef_as_multiple(ends[0], -minimum.value, 0.0f, most)
                                            : ef_as_16_bits(ends[0], is_bf16);
  const float spacing = (ends[1] - bias.value) / highest;
  const EfStored scale = has_multiples != 0u
                             ? ef_as_multiple(spacing, unit.value, numbers[EF_LEAST_AT], most)
                             : ef_as_16_bits(spacing, is_bf16);
  const float loss = ef_try_group(
      numbers, is_uneven, scale.value, bias.value, aims + first, group,
      feedback + (pitch != 0u ? first * pitch + first : 0u), pitch, costs + origin + first, misses,
      codes);
  const uint best = ef_best_lane(loss, lane);
  lost += simd_shuffle(loss, ushort(best));
  if (lane == best) {
    const uint within = first % block;
    for (uint j = 0u; j < group; j++) {
      passed[first + j] += misses[j];
      its[(within + j) * outputs] = codes[j];
    }
    ef_store_words(its + (block + within / group * 4u) * outputs, outputs, scale.word, bias.word);
    if (within == 0u) {
      ef_store_words(its + (rows - 4u) * outputs, outputs, unit.word, minimum.word);
    }
  }
  threadgroup_barrier(mem_flags::mem_threadgroup);
}

for (uint j = lane; j < count; j += EF_LANES) {
  errors[(origin + j) * outputs + output] = passed[j];
}
if (lane == 0u) {
  losses[threadgroup_position_in_grid.y * outputs + output] = lost;
}

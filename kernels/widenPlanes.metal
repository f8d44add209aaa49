// Some buckets of packed Planes matrices, still rotated, in MLX's own 8-bit quantization: a byte
// for each weight, and a step and a bias for each bucket. Nothing is rounded.
//
// Inputs
//   tables               uint32 [members, E, 24]: see packed.h
//   data0, data1, data2  uint32 [lines, 32], likewise
// Sizes
//   inputs, expert_count
//   outputs0, outputs1, outputs2  0 for a matrix that is not there
//   height                        rows to write: those past the inputs are zeros
//   first, count                  the buckets to write, of the members side by side
// Outputs
//   codes                uint32 [E, height, count * 16], in input order
//   steps, biases        float32 [E, height, count]
// Grid: a thread per word of a row; x runs along the columns and their words, y along the experts.
#include "common.h"
#include "members.h"
#include "planes.h"
#include "packed.h"

constexpr uint bucket_words = EF_BUCKET / EF_FIELDS;
const uint column = thread_position_in_grid.x / (count * bucket_words);
const uint own = thread_position_in_grid.x % (count * bucket_words);
const uint expert = thread_position_in_grid.y;
if (column >= height) {
  return;
}
const uint n0 = ef_buckets(outputs0), n1 = ef_buckets(outputs1), n2 = ef_buckets(outputs2);
const EfMember member = ef_member(first + own / bucket_words, n0, n1);
const uint n = ef_pick(member.index, n0, n1, n2);
const uint word = first * bucket_words + own - member.before * bucket_words;
const auto table = tables + (member.index * expert_count + expert) * EF_TABLE;
const auto words =
    ef_pick(member.index, data0, data1, data2) + ulong(table[EF_FIRST_LINE]) * EF_LINE;
const uint depth = ef_stored_depth(table, column), row = column * n * bucket_words + word;

uint fields[EF_RANKS], joined[4], pairs[4], bytes[4];
EF_UNROLL
for (uint r = 0u; r < EF_RANKS; r++) {
  fields[r] = 0u;
  if (depth > 2u * r + 1u) {
    fields[r] = words[table[EF_STARTS + 2u * r] + row];
  } else if (depth > 2u * r) {
    const uint bits = words[table[EF_STARTS + 2u * r + 1u] + row / 2u];
    fields[r] = ef_half_as_fields(bits, word) & 0xAAAAAAAAu;
  }
}
// Joining deals the codes out to four words, and two more rounds bring them back in order.
ef_join_ranks(fields, joined);
ef_zip<8u>(joined[1], joined[0], pairs[0], pairs[1]);
ef_zip<8u>(joined[3], joined[2], pairs[2], pairs[3]);
ef_zip<16u>(pairs[2], pairs[0], bytes[0], bytes[2]);
ef_zip<16u>(pairs[3], pairs[1], bytes[1], bytes[3]);

const uint input = column < inputs ? uint(words[column]) : column;
const ulong at = (ulong(expert) * height + input) * count * bucket_words + own;
EF_UNROLL
for (uint k = 0u; k < 4u; k++) {
  codes[at * 4u + k] = bytes[k];
}
if (own % bucket_words == 0u) {
  const uint bucket = word / bucket_words;
  const uint scales =
      depth != 0u ? uint(words[table[EF_SCALES] + column * ef_scale_words(n) + bucket / 4u]) : 0u;
  // A code counts 128ths of the scale from 128, and stands for the middle of what it leaves open.
  const float step = ef_scale((scales >> (bucket % 4u * 8u)) & 0xFFu) * (1.0f / 128.0f);
  steps[at / bucket_words] = step;
  biases[at / bucket_words] = (0.5f * float(256u >> depth) - 128.0f) * step;
}

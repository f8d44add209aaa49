// Halves as bit patterns. An Apple GPU may flush denormals, fuse a multiply with an add and
// divide inexactly, so nothing that decides a stored byte touches a float.
//
// MLX pastes this after its own headers: every name here starts with ef_, Ef or EF_. A helper
// takes a kernel's input as a template type, since an input under 8 elements is `constant`.

#define EF_LANES 32u
#define EF_THREADS 256u  // in a group, unless a kernel says otherwise
#define EF_SIMDS 8u
#define EF_UNROLL _Pragma("clang loop unroll(full)")

// Weights in a bucket. The template argument BUCKET_SIZE is one of these, and so names the format.
#define EF_Q8_SIZE 8
#define EF_FP16_SIZE 16
#define EF_MAX_OUTPUTS 65536u  // in those two formats

#define EF_SIGN 0x8000u
#define EF_MAGNITUDE 0x7FFFu
#define EF_Q8_MAGNITUDE 0x7FF8u  // without the three bits of a position
#define EF_INFINITY 0x7C00u
#define EF_SMALLEST_NORMAL 0x400u

#define EF_FLOAT_MAGNITUDE 0x7FFFFFFFu
#define EF_FLOAT_BIAS 127u
#define EF_REBIAS 112u  // an fp32's exponent bias, less a half's

// The types of source weights, as stages.py numbers them. 0 is bf16.
#define EF_FP16 1u
#define EF_FP32 2u

// The half nearest to an fp32, ties to even. An overflow or a NaN gives an infinity.
METAL_FUNC uint ef_round_float(uint bits) {
  const uint magnitude = bits & EF_FLOAT_MAGNITUDE;
  const uint exponent = magnitude >> 23;
  const bool tiny = exponent <= EF_REBIAS;
  const uint value = tiny ? (magnitude & 0x7FFFFFu) | 0x800000u : magnitude - (EF_REBIAS << 23);
  const uint shift = tiny ? min(EF_REBIAS + 14u - exponent, 25u) : 13u;  // 25 leaves nothing
  const uint rounded = (value + (1u << (shift - 1u)) - 1u + ((value >> shift) & 1u)) >> shift;
  return ((bits >> 16) & EF_SIGN) | min(rounded, EF_INFINITY);
}

// N weights, `stride` apart, as halves. An index past `last` reads `last`. The source's type is
// tested outside the loops, so one compile serves all three and the loads are in flight together.
template <int N, typename Words>
METAL_FUNC void ef_load_halves(
    Words words, uint source, uint first, uint stride, uint last, thread uint* halves) {
  const uint wide = source == EF_FP32 ? 1u : 0u;
  EF_UNROLL
  for (int k = 0; k < N; k++) {
    halves[k] = words[(min(first + uint(k) * stride, last) << wide) + wide];
  }
  if (source == EF_FP32) {
    EF_UNROLL
    for (int k = 0; k < N; k++) {
      const uint tail = words[min(first + uint(k) * stride, last) << 1];
      halves[k] = ef_round_float((halves[k] << 16) | tail);
    }
  } else if (source != EF_FP16) {
    EF_UNROLL
    for (int k = 0; k < N; k++) {
      halves[k] = ef_round_float(halves[k] << 16);
    }
  }
}

// A magnitude as a whole number of 2^-24: below 2^41.
METAL_FUNC ulong ef_units(uint magnitude) {
  const uint shift = max(magnitude >> 10, 1u) - 1u;
  return ulong(magnitude - (shift << 10)) << shift;
}

// The half nearest to `count / divisor` units, ties to even.
METAL_FUNC uint ef_round_units(ulong count, uint divisor) {
  ulong spacing = ulong(divisor);
  uint shift = 0u;
  while (count >= (spacing << 11)) {
    spacing <<= 1;
    shift++;
  }
  const ulong below = count / spacing;
  const ulong twice_left = (count - below * spacing) << 1;
  const bool up = twice_left > spacing || (twice_left == spacing && (uint(below) & 1u) != 0u);
  return (shift << 10) + uint(below) + (up ? 1u : 0u);
}

// What is left of a stored half for a row's mean: Q8 does not count the position bits.
METAL_FUNC uint ef_mean_mask(uint bucket_size) {
  return bucket_size == uint(EF_Q8_SIZE) ? EF_Q8_MAGNITUDE : EF_MAGNITUDE;
}

METAL_FUNC void ef_store_stats(device uint16_t* stats, uint row, uint a, uint b, uint mean) {
  stats[row * 4u] = ushort(a);
  stats[row * 4u + 1u] = ushort(b);
  stats[row * 4u + 2u] = ushort(mean);
  stats[row * 4u + 3u] = ushort(mean);
}

struct EfPrefix {
  uint before;
  uint total;
};

// The sum of `value` over the threads before this one, and over all. Every thread of the group
// calls it. It holds one barrier, and `totals` may be reused only after another.
METAL_FUNC EfPrefix ef_group_prefix(
    uint value, threadgroup uint* totals, uint lane, uint simd_id, uint simds) {
  EfPrefix prefix;
  prefix.before = simd_prefix_exclusive_sum(value);
  prefix.total = 0u;
  if (lane == EF_LANES - 1u) {
    totals[simd_id] = prefix.before + value;
  }
  threadgroup_barrier(mem_flags::mem_threadgroup);
  for (uint s = 0u; s < simds; s++) {
    const uint total = totals[s];
    prefix.before += s < simd_id ? total : 0u;
    prefix.total += total;
  }
  return prefix;
}

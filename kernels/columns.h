// The inner loop of planesMul. Needs tile.h and planes.h.
//
// A column's depth is the count of its ranks that are read. They are joined into codes first, so a
// weight costs one multiply-add at any depth. No integer is converted to a float: a byte of codes
// is moved to the top of the mantissa of 1.0, and a mask then leaves 1 + code / 256. What the ones
// add up to is taken off once, after the last column of a depth.

#define EF_ONE 0x3F800000u
#define EF_TOP_BYTE 15u  // the lowest of the mantissa's eight highest bits

// How far below the top of its byte the code of weight k lies, in bits.
template <uint DEPTH>
METAL_FUNC uint ef_sunk(uint k) {
  return DEPTH == 1u ? 6u - 2u * (k % 4u) : DEPTH == 2u && k % 4u < 2u ? 4u : 0u;
}

// Add `factor` times each of 16 weights, given one word of each rank. Ranks past DEPTH are zeros.
// `one` is EF_ONE. A compiler that knew so would mask first, and then need an OR for every weight.
template <uint DEPTH>
METAL_FUNC void ef_add_codes(thread float* sums, thread const uint* words, float factor, uint one) {
  uint codes[4];
  if (DEPTH == 1u) {
    codes[0] = codes[1] = codes[2] = codes[3] = words[0];
  } else if (DEPTH == 2u) {
    ef_zip<2u>(words[0], words[1], codes[0], codes[1]);
    codes[2] = codes[0];
    codes[3] = codes[1];
  } else {
    ef_join_ranks(words, codes);
  }
  constexpr uint code_mask = DEPTH == 1u ? 0xC0u : DEPTH == 2u ? 0xF0u : 0xFFu;
  EF_UNROLL
  for (uint k = 0u; k < EF_FIELDS; k++) {
    const uint low_bit = k / 4u * 8u, code = codes[k % 4u];
    const uint moved =
        low_bit < EF_TOP_BYTE ? code << (EF_TOP_BYTE - low_bit) : code >> (low_bit - EF_TOP_BYTE);
    const uint mask = EF_ONE | (code_mask >> ef_sunk<DEPTH>(k) << EF_TOP_BYTE);
    sums[k] = fma(factor, as_type<float>((moved | one) & mask), sums[k]);
  }
}

// A SIMD group's place in the list of columns. The next entry is always loaded a turn ahead.
struct EfCursor {
  uint at;
  uint2 entry;  // where the column's rows start, in 64-bit words; and its x
};

// Add every `step`-th column of the list up to `end`. `sums` holds half of the rotated product.
template <uint DEPTH, typename List, typename Planes, typename Scales>
METAL_FUNC void ef_add_columns(
    thread float* sums, thread EfCursor& cursor, List list, uint step, uint end, uint last,
    Planes planes, uint rank_words, Scales scales, uint one) {
  if (cursor.at >= end) {
    return;
  }
  EF_UNROLL
  for (uint k = 0u; k < uint(EF_SUMS); k++) {
    sums[k] *= 1.0f / float(1u << ef_sunk<DEPTH>(k));
  }
  float total = 0.0f;
  do {
    const uint2 entry = cursor.entry;
    cursor.at += step;
    cursor.entry = as_type<uint2>(ulong(list[min(cursor.at, last)]));
    uint low[EF_RANKS], high[EF_RANKS];
    EF_UNROLL
    for (uint r = 0u; r < EF_RANKS; r++) {
      const uint2 both = as_type<uint2>(r < DEPTH ? ulong((planes + r * rank_words)[entry.x]) : 0);
      low[r] = both.x;
      high[r] = both.y;
    }
    // A bucket is two 64-bit words of a row, and has one scale.
    const float factor = as_type<float>(entry.y) * ef_scale(scales[entry.x / 2u]);
    total += factor;
    ef_add_codes<DEPTH>(sums, low, factor, one);
    ef_add_codes<DEPTH>(sums + EF_FIELDS, high, factor, one);
  } while (cursor.at < end);

  // A weight over twice its scale is code / 256, less a half, plus half of what is left open.
  const float middle = 0.5f - 0.5f / float(1u << (2u * DEPTH));
  EF_UNROLL
  for (uint k = 0u; k < uint(EF_SUMS); k++) {
    sums[k] = fma(sums[k] - total, float(1u << ef_sunk<DEPTH>(k)), -middle * total);
  }
}

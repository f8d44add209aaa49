// The inner loop of planesMul. Needs planes.h and packed.h.
//
// A column's ranks are joined into codes first, so a weight costs the same at any depth. No integer
// is converted to a float: a code is moved into the mantissa of 1.0, and one exact multiply-add
// turns that into the weight over its scale. Each vector then costs one more.

#define EF_ONE 0x3F800000u
#define EF_MANTISSA_BITS 23u
#define EF_LOWEST_BIT 7u  // of the mantissa, when half a word lies at its top

// Where a lane finds its share of a column, in words from the expert's first.
struct EfShare {
  uint starts[EF_DEPTHS];  // of column 0, as EF_STARTS
  uint row_words;
  uint word;  // its first of a row
  uint skip;  // bits of that word which another lane takes
  uint scale_at, scale_words, scale_shift;
};

struct EfColumn {
  uint words[2u * EF_RANKS];  // one or two of each rank
  uint scales;
};

// OWN weights of a column, to its first DEPTH bits: 32, 16 or 8.
template <uint DEPTH, uint OWN, typename Words>
METAL_FUNC void ef_load_column(
    Words words, thread const EfShare& share, uint column, thread EfColumn& loaded) {
  constexpr uint count = (OWN + EF_FIELDS - 1u) / EF_FIELDS;
  const uint row = column * share.row_words;
  EF_UNROLL
  for (uint r = 0u; r < EF_RANKS; r++) {
    const bool whole = 2u * r + 1u < DEPTH, halved = 2u * r + 1u == DEPTH;
    const uint bits = halved ? uint(words[share.starts[2u * r + 1u] + row / 2u]) : 0u;
    EF_UNROLL
    for (uint w = 0u; w < count; w++) {
      const uint fields = whole ? uint(words[share.starts[2u * r] + row + w])
                                : ef_half_as_fields(bits, count > 1u ? w : share.word);
      loaded.words[w * EF_RANKS + r] = OWN < EF_FIELDS ? fields >> share.skip : fields;
    }
  }
  loaded.scales = words[share.scale_at + column * share.scale_words];
}

// Add each vector's factor times each of COUNT weights, given one word of each rank. A vector's
// sums are OWN apart. `one` is EF_ONE: a compiler that knew so would mask first, and then need an
// OR for every weight.
template <uint DEPTH, uint VECTORS, uint OWN, uint COUNT>
METAL_FUNC void ef_add_codes(
    thread float* sums, thread const uint* words, thread const float* factors, uint one) {
  constexpr uint width = DEPTH <= 2u ? 2u : DEPTH <= 4u ? 4u : 8u;  // of a joined code's place
  constexpr uint ways = width / 2u;                                 // words that they then fill
  uint codes[4] = {words[0], 0u, 0u, 0u};
  if (ways == 2u) {
    ef_zip<2u>(words[0], words[1], codes[0], codes[1]);
  } else if (ways == 4u) {
    ef_join_ranks(words, codes);
  }
  EF_UNROLL
  for (uint k = 0u; k < COUNT; k++) {
    const uint bit = k / ways * width, code = codes[k % ways];
    const uint moved = bit < 16u ? code << EF_LOWEST_BIT : code >> (16u - EF_LOWEST_BIT);
    const uint top = EF_LOWEST_BIT + bit % 16u + width;
    const uint mask = EF_ONE | (((1u << DEPTH) - 1u) << (top - DEPTH));
    // The code as a fraction c gives 2 c - 1, plus half of what its depth leaves open.
    const float twice = float(2u << (EF_MANTISSA_BITS - top));
    const float less = twice + 1.0f - 1.0f / float(1u << DEPTH);
    const float weight = fma(as_type<float>((moved | one) & mask), twice, -less);
    EF_UNROLL
    for (uint v = 0u; v < VECTORS; v++) {
      sums[v * OWN + k] = fma(factors[v], weight, sums[v * OWN + k]);
    }
  }
}

// Lane l has the `depth` to read of column `first + l`, and its input in each vector. All the lanes
// go through the columns of depth DEPTH together, loading each a turn before they use it.
template <uint DEPTH, uint VECTORS, uint OWN, typename Words>
METAL_FUNC void ef_add_columns(
    thread float* sums, Words words, thread const EfShare& share, uint first, uint depth,
    thread const float* values, uint lane, uint one) {
  uint left = simd_sum(depth == DEPTH ? 1u << lane : 0u);
  if (left == 0u) {
    return;
  }
  constexpr uint count = OWN < EF_FIELDS ? OWN : EF_FIELDS;
  EfColumn next;
  uint holder = ctz(left);
  ef_load_column<DEPTH, OWN>(words, share, first + holder, next);
  do {
    const EfColumn column = next;
    const float scale = ef_scale((column.scales >> share.scale_shift) & 0xFFu);
    float factors[VECTORS];
    EF_UNROLL
    for (uint v = 0u; v < VECTORS; v++) {
      factors[v] = simd_shuffle(values[v], ushort(holder)) * scale;
    }
    left &= left - 1u;
    holder = left != 0u ? ctz(left) : holder;  // the last is loaded again, from the cache
    ef_load_column<DEPTH, OWN>(words, share, first + holder, next);
    EF_UNROLL
    for (uint w = 0u; w < OWN / count; w++) {
      ef_add_codes<DEPTH, VECTORS, OWN, count>(
          sums + w * EF_FIELDS, column.words + w * EF_RANKS, factors, one);
    }
  } while (left != 0u);
}

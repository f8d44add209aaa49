// What the Planes kernels share. effort/reference/planes.py is the definition.

#define EF_BUCKET 64u  // weights in a bucket
#define EF_RANKS 4u
#define EF_FIELDS 16u  // of two bits, in a 32-bit word of a row
#define EF_FLIPS 0x9E3779B97F4A7C15ul  // bit k: weight k of a bucket changes its sign
#define EF_HEADROOM 32.0f              // a gain brings an output's mean magnitude to 1 over this

// A scale byte is a float with five bits of exponent and three of mantissa. Shifted up to an fp32's
// places, it needs this much more exponent to stand for (8 + mantissa) * 2^(exponent - 19).
#define EF_SCALE_SHIFT 20
#define EF_SCALE_BIAS (111u << 23)

METAL_FUNC float ef_scale(uint scale_byte) {
  return scale_byte == 0u ? 0.0f : as_type<float>((scale_byte << EF_SCALE_SHIFT) + EF_SCALE_BIAS);
}

// Interleave the runs of BITS bits of two words, `high` above `low`. Every second run goes to
// `even` and the others to `odd`. This joins the fields of two ranks, and then of two such pairs.
template <uint BITS>
METAL_FUNC void ef_zip(uint high, uint low, thread uint& even, thread uint& odd) {
  constexpr uint mask = 0xFFFFFFFFu / ((1u << BITS) + 1u);  // 0x33333333, 0x0F0F0F0F and so on
  even = ((high & mask) << BITS) | (low & mask);
  odd = (high & ~mask) | ((low >> BITS) & mask);
}

// From one word of each rank, 16 codes: byte j of codes[p] belongs to the weight 4 j + p.
METAL_FUNC void ef_join_ranks(thread const uint* words, thread uint* codes) {
  uint upper[2], lower[2];
  ef_zip<2u>(words[0], words[1], upper[0], upper[1]);
  ef_zip<2u>(words[2], words[3], lower[0], lower[1]);
  ef_zip<4u>(upper[0], lower[0], codes[0], codes[2]);
  ef_zip<4u>(upper[1], lower[1], codes[1], codes[3]);
}

METAL_FUNC uint ef_buckets(uint outputs) {
  return (outputs + EF_BUCKET - 1u) / EF_BUCKET;
}

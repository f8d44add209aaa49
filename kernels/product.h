// The inner loop of bucketMul.

#define EF_SUMS 32       // outputs a lane: what one 32-bit word of a bucket row covers
#define EF_TILE 1024u    // outputs a threadgroup
#define EF_BATCH 512u    // rows scored between two passes over the chosen ones
#define EF_IN_FLIGHT 4u  // words that a lane loads before it uses the first

METAL_FUNC float ef_widen(uint bits) {
  return float(as_type<half>(ushort(bits & 0xFFFFu)));
}

// sums[position] += weight * x. An index known only at run time would move the sums out of
// registers, so this adds the outer product of two one-hot vectors: 4 + SIZE / 4 selects, not SIZE.
template <int SIZE>
METAL_FUNC void ef_scatter(thread float* sums, uint position, float weight, float x) {
  float fine[4];
  EF_UNROLL
  for (int j = 0; j < 4; j++) {
    fine[j] = (position & 3u) == uint(j) ? weight : 0.0f;
  }
  EF_UNROLL
  for (int k = 0; k < SIZE; k += 4) {
    const float coarse = (position & uint(SIZE - 4)) == uint(k) ? x : 0.0f;
    EF_UNROLL
    for (int j = 0; j < 4; j++) {
      sums[k + j] = fma(coarse, fine[j], sums[k + j]);
    }
  }
}

// Add x times one word of a row: two FP16 weights, or four Q8 weights of a packed min and step.
template <int SIZE>
METAL_FUNC void ef_add_word(thread float* sums, uint word, float x, uint range) {
  if (SIZE == 16) {
    ef_scatter<16>(sums, word, ef_widen(word), x);
    ef_scatter<16>(sums + 16, word >> 16, ef_widen(word >> 16), x);
  } else {
    const float low = ef_widen(range);
    const float width = ef_widen(range >> 16);
    EF_UNROLL
    for (int k = 0; k < 4; k++) {
      const uint stored = word >> (8 * k);
      const float magnitude = fma(width, float((stored >> 3) & 15u), low);
      ef_scatter<8>(sums + 8 * k, stored, (stored & 0x80u) != 0u ? -magnitude : magnitude, x);
    }
  }
}

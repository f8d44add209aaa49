// Decoding weights, and the inner loop of bucketMul.

#define EF_SUMS 32       // outputs a lane: what one 32-bit word of a bucket row covers
#define EF_TILE 1024u    // outputs a threadgroup
#define EF_BATCH 512u    // rows scored between two passes over the chosen ones
#define EF_IN_FLIGHT 4u  // words that a lane loads before it uses the first

// What a threadgroup of batchMul takes.
#define EF_BLOCK_VECTORS 64u
#define EF_BLOCK_OUTPUTS 128u

METAL_FUNC float ef_widen(uint bits) {
  return float(as_type<half>(ushort(bits & 0xFFFFu)));
}

// The weight in the low bits of `stored`. Q8's `range` packs a min and a step.
template <int SIZE>
METAL_FUNC float ef_weight(uint stored, uint range) {
  if (SIZE == 16) {
    return ef_widen(stored);
  }
  const float magnitude = fma(ef_widen(range >> 16), float((stored >> 3) & 15u), ef_widen(range));
  return (stored & 0x80u) != 0u ? -magnitude : magnitude;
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

// Add x times one word of a row. A weight takes as many bits as its bucket has outputs.
template <int SIZE>
METAL_FUNC void ef_add_word(thread float* sums, uint word, float x, uint range) {
  EF_UNROLL
  for (int k = 0; k < EF_SUMS; k += SIZE) {
    ef_scatter<SIZE>(sums + k, word >> k, ef_weight<SIZE>(word >> k, range), x);
  }
}

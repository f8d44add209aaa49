// Decoding FP16 and Q8 weights, and the inner loop of bucketMul. Needs tile.h.

#define EF_IN_FLIGHT 4u  // words that a lane loads before it uses the first

// An outlier's term as an integer has this many bits. An output gets at most one term from each of
// the 256 rows of a batch, so their sum stays below 2^31.
#define EF_TERM_BITS 22u

// What a threadgroup of batchMul takes.
#define EF_BLOCK_VECTORS 64u
#define EF_BLOCK_OUTPUTS 128u

METAL_FUNC float ef_widen(uint bits) {
  return float(as_type<half>(ushort(bits & 0xFFFFu)));
}

// The weight in the low bits of `stored`. Q8's `range` packs a min and a step.
template <int BUCKET_SIZE>
METAL_FUNC float ef_weight(uint stored, uint range) {
  if (BUCKET_SIZE == EF_FP16_SIZE) {
    return ef_widen(stored);
  }
  const float magnitude = fma(ef_widen(range >> 16), float((stored >> 3) & 15u), ef_widen(range));
  return (stored & 0x80u) != 0u ? -magnitude : magnitude;
}

// sums[position] += weight * x. An index known only at run time would move the sums out of
// registers, so this adds the outer product of two one-hot vectors, which takes few selects.
template <int BUCKET_SIZE>
METAL_FUNC void ef_scatter(thread float* sums, uint position, float weight, float x) {
  float fine[4];
  EF_UNROLL
  for (int j = 0; j < 4; j++) {
    fine[j] = (position & 3u) == uint(j) ? weight : 0.0f;
  }
  EF_UNROLL
  for (int k = 0; k < BUCKET_SIZE; k += 4) {
    const float coarse = (position & uint(BUCKET_SIZE - 4)) == uint(k) ? x : 0.0f;
    EF_UNROLL
    for (int j = 0; j < 4; j++) {
      sums[k + j] = fma(coarse, fine[j], sums[k + j]);
    }
  }
}

// Add x times one word of a row. A weight takes as many bits as its bucket has outputs.
template <int BUCKET_SIZE>
METAL_FUNC void ef_add_word(thread float* sums, uint word, float x, uint range) {
  EF_UNROLL
  for (int k = 0; k < EF_SUMS; k += BUCKET_SIZE) {
    const uint stored = word >> k;
    ef_scatter<BUCKET_SIZE>(sums + k, stored, ef_weight<BUCKET_SIZE>(stored, range), x);
  }
}

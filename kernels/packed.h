// A packed Planes or Fitted matrix, as effort/backends/metal/packed.py lays it out.
//
// Planes is Fitted with every column at one depth, so the same kernels serve both. Columns are in
// stored order, the deepest first. An expert's words hold, in turn: each column's input, each
// column's norm, each output's factor, the scale bytes, and the rows of each rank.
//
// A row has 16 weights to a word, as in the file. A half row has 32: the first 16 in the odd bits
// and the others in the even bits, so that a shift puts each where a row has its higher bit.

#define EF_LINE 32u  // words. An expert starts on a line

// What a launch knows of each member and expert: a table of these words.
#define EF_TABLE 24u
#define EF_FIRST_LINE 0u
#define EF_WANTED 1u  // bits to read, or 0 for all that are loaded
#define EF_LOADED 2u  // bits
#define EF_ROW_BITS 3u  // how many bits count as one of the rows read
#define EF_FACTORS 4u   // this and the next are offsets in words from the expert's first
#define EF_SCALES 5u
#define EF_DEEPER 8u   // for each bit of a code, the highest first: how many columns have it
#define EF_STARTS 16u  // for each rank, where column 0's row would start, and where its half row

#define EF_DEPTHS 8u

template <typename Table>
METAL_FUNC uint ef_stored_depth(Table table, uint column) {
  uint depth = 0u;
  EF_UNROLL
  for (uint bit = 0u; bit < EF_DEPTHS; bit++) {
    depth += column < table[EF_DEEPER + bit] ? 1u : 0u;
  }
  return depth;
}

// The words of a column's scale bytes.
METAL_FUNC uint ef_scale_words(uint buckets) {
  return (buckets + 3u) / 4u;
}

// From a word of a half row, the fields of the even or the odd word of a row. Their low bits are
// other weights'.
METAL_FUNC uint ef_half_as_fields(uint bits, uint word) {
  return bits << (word % 2u);
}

// Packs a coder's fields into a file's bytes. effort/reference/groups.py is the definition.
//
// A thread makes one byte of four outputs at once, as the bytes of a word. Neighbours read and write
// neighbouring words.
//
// Inputs
//   fields   uint32 [rows, words]: a byte for each output
//   sources  uint32 [bytes, 8]: 8 times a row plus one of its bits, or the complement to invert it
// Sizes
//   bytes, words
// Outputs
//   gathered  uint32 [bytes, words]
// Grid: a thread for each word of the result.

const uint at = thread_position_in_grid.x;
if (at >= bytes * words) {
  return;
}
uint word = 0u;
for (uint bit = 0u; bit < 8u; bit++) {
  const uint source = sources[at / words * 8u + bit];
  const uint flip = (source >> 31) * 0xFFFFFFFFu, place = source ^ flip;
  const uint field = fields[place / 8u * words + at % words] ^ flip;
  word |= ((field >> (place % 8u)) & 0x01010101u) << bit;
}
gathered[at] = word;

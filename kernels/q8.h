// Q8's ranges, codes and outliers. One SIMD group works on one bucket row.

#define EF_KEPT 9  // the most outliers a row has, and the largest magnitude after them
#define EF_LAST_COLUMN (EF_MAX_OUTPUTS / uint(EF_Q8_SIZE) - 1u)  // all ones, so also a mask

struct EfRange {
  uint low;
  uint width;
  int column;  // lane k holds outlier k's column, or -1
};

// A row's `min` and `step`, and its `used` largest magnitudes, from one pass over it.
template <typename Row>
METAL_FUNC EfRange ef_row_range(Row row, uint n, uint used, uint lane) {
  // A key orders by magnitude, then by rising column. No key is 0, and no two are equal.
  uint kept[EF_KEPT];
  EF_UNROLL
  for (int k = 0; k < EF_KEPT; k++) {
    kept[k] = 0u;
  }
  uint smallest = EF_MAGNITUDE;
  for (uint column = lane; column < n; column += EF_LANES) {
    const uint magnitude = uint(row[column]) & EF_Q8_MAGNITUDE;
    smallest = min(smallest, magnitude);
    uint key = (magnitude << 16) | 0x8000u | (EF_LAST_COLUMN - column);
    EF_UNROLL
    for (int k = 0; k < EF_KEPT; k++) {
      const uint larger = max(kept[k], key);
      key = min(kept[k], key);
      kept[k] = larger;
    }
  }

  EfRange range;
  range.column = -1;
  for (uint outlier = 0u; outlier < used; outlier++) {
    const uint best = simd_max(kept[0]);
    if (lane == outlier) {
      range.column = int(EF_LAST_COLUMN - (best & EF_LAST_COLUMN));
    }
    const bool taken = kept[0] == best;
    EF_UNROLL
    for (int k = 0; k + 1 < EF_KEPT; k++) {
      kept[k] = taken ? kept[k + 1] : kept[k];
    }
    kept[EF_KEPT - 1] = taken ? 0u : kept[EF_KEPT - 1];
  }
  const ulong bottom = ef_units(simd_min(smallest));
  const ulong span = ef_units(simd_max(kept[0]) >> 16) - bottom;
  // Sixteen levels share the span, and the lowest lies in the middle of its share.
  range.low = ef_round_units((bottom << 5) + span, 32u);
  range.width = ef_round_units(span, 16u);
  return range;
}

// How many whole widths `units` lies above `origin`, 0 to 15, by four steps of long division.
METAL_FUNC uint ef_code(long units, long origin, long width) {
  long left = units - origin;
  uint code = 0u;
  EF_UNROLL
  for (int bit = 3; bit >= 0; bit--) {
    const bool fits = left >= (width << bit);
    left -= fits ? width << bit : long(0);
    code |= fits ? 1u << bit : 0u;
  }
  return width > 0 ? code : 0u;
}

// Write a row's bytes and its `pairs` outlier pairs.
template <typename Row>
METAL_FUNC void ef_extract_row(
    Row row, uint n, EfRange range, bool nearest, uint pairs, uint lane,
    device uint8_t* bytes, device uint16_t* outliers) {
  const long low = long(ef_units(range.low));
  const long width = long(ef_units(range.width));
  // Half a width, rounded down, moves no whole number across a boundary that the exact half would.
  const long origin = nearest ? low - (width >> 1) : low;
  for (uint column = lane; column < n; column += EF_LANES) {
    const uint bits = row[column];
    const uint code = ef_code(long(ef_units(bits & EF_Q8_MAGNITUDE)), origin, width);
    bytes[column] = uchar(((bits & EF_SIGN) >> 8) | (code << 3) | (bits & 7u));
  }
  if (lane < pairs) {
    uint residual = 0u;
    uint output = 0u;
    if (range.column >= 0) {
      const uint bits = row[range.column];
      const long units = long(ef_units(bits & EF_Q8_MAGNITUDE));
      const long lost = units - low - width * long(ef_code(units, origin, width));
      const bool negative = lost != 0 && (lost < 0) != ((bits & EF_SIGN) != 0u);
      residual = ef_round_units(ulong(lost < 0 ? -lost : lost), 1u) | (negative ? EF_SIGN : 0u);
      output = uint(range.column) * 8u + (bits & 7u);
    }
    outliers[2u * lane] = ushort(residual);
    outliers[2u * lane + 1u] = ushort(output);
  }
}

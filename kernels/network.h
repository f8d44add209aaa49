// Batcher's odd-even merge sort, falling. Every index is a constant, so the keys stay in registers.

METAL_FUNC void ef_order(thread uint* keys, int a, int b) {
  const uint larger = max(keys[a], keys[b]);
  keys[b] = min(keys[a], keys[b]);
  keys[a] = larger;
}

METAL_FUNC void ef_sort4(thread uint* k) {
  ef_order(k, 0, 1); ef_order(k, 2, 3);
  ef_order(k, 0, 2); ef_order(k, 1, 3);
  ef_order(k, 1, 2);
}

METAL_FUNC void ef_sort8(thread uint* k) {
  ef_sort4(k);
  ef_sort4(k + 4);
  ef_order(k, 0, 4); ef_order(k, 1, 5); ef_order(k, 2, 6); ef_order(k, 3, 7);
  ef_order(k, 2, 4); ef_order(k, 3, 5);
  ef_order(k, 1, 2); ef_order(k, 3, 4); ef_order(k, 5, 6);
}

METAL_FUNC void ef_sort16(thread uint* k) {
  ef_sort8(k);
  ef_sort8(k + 8);
  ef_order(k, 0, 8); ef_order(k, 1, 9); ef_order(k, 2, 10); ef_order(k, 3, 11);
  ef_order(k, 4, 12); ef_order(k, 5, 13); ef_order(k, 6, 14); ef_order(k, 7, 15);
  ef_order(k, 4, 8); ef_order(k, 5, 9); ef_order(k, 6, 10); ef_order(k, 7, 11);
  ef_order(k, 2, 4); ef_order(k, 3, 5); ef_order(k, 6, 8); ef_order(k, 7, 9);
  ef_order(k, 10, 12); ef_order(k, 11, 13);
  ef_order(k, 1, 2); ef_order(k, 3, 4); ef_order(k, 5, 6); ef_order(k, 7, 8);
  ef_order(k, 9, 10); ef_order(k, 11, 12); ef_order(k, 13, 14);
}

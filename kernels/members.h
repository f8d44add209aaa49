// A matmul's launches serve up to three matrices that take the same input: its members. Their
// outputs lie side by side. One that is not there has no outputs.

struct EfMember {
  uint index;   // which of the three
  uint before;  // units of the matrices before it
};

// Whose `unit` is, when the first two matrices have `count0` and `count1` units.
METAL_FUNC EfMember ef_member(uint unit, uint count0, uint count1) {
  EfMember member;
  member.index = unit < count0 ? 0u : unit < count0 + count1 ? 1u : 2u;
  member.before = member.index == 0u ? 0u : member.index == 1u ? count0 : count0 + count1;
  return member;
}

template <typename T>
METAL_FUNC T ef_pick(uint index, T first, T second, T third) {
  return index == 0u ? first : index == 1u ? second : third;
}

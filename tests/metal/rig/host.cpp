// Runs one launch of a compiled kernel: a fiber for each thread of a group, one group at a time.
//
//   host KERNEL.so GROUPS_X GROUPS_Y GROUPS_Z THREADS ORDER POISON LAST_ONLY BUFFER...
//
// A buffer is a letter and a size: `i` is read from stdin, `o` is poisoned and written to stdout
// afterwards, and `z` is zeros that take no memory until they are touched. ORDER 0 runs threads
// and groups rising, 1 falling, and any other shuffled.
//
// This file is built without instrumentation and linked to a sanitizer's runtime. TSan is told that
// the fibers are threads which only a barrier orders: a SIMD operation orders no memory in Metal.

#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <ucontext.h>
#include <unistd.h>

#include "host.h"

extern "C" {
__attribute__((weak)) void* __tsan_get_current_fiber();
__attribute__((weak)) void* __tsan_create_fiber(unsigned flags);
__attribute__((weak)) void __tsan_switch_to_fiber(void* fiber, unsigned flags);
__attribute__((weak)) void __tsan_acquire(void* address);
__attribute__((weak)) void __tsan_release(void* address);
}

namespace {

constexpr unsigned LANES = 32, MAX_THREADS = 1024, MAX_BUFFERS = 31, MAX_SHARED = 64;
// Stacks a power of two apart would all fall on the same lines of the processor's cache.
constexpr size_t STACK_BYTES = (64 << 10) + 192, GUARD_BYTES = 64 << 10;

enum State { FINISHED, AT_BARRIER, AT_SIMD };

struct Fiber {
  void* registers[5];
  void* tsan;
  State state;
  int line;
  RigOperation operation;
  long value;
};

Fiber fibers[MAX_THREADS], scheduler, *current;
RigThread position;
decltype(&rig_kernel) kernel;
void *buffers[MAX_BUFFERS], *shared[MAX_SHARED];
unsigned shared_count, order, phase;
unsigned char poison;
char phase_marks[2];  // alternating, so that a thread ahead does not publish to one behind

[[noreturn]] void fail(const char* message, int line = 0) {
  fprintf(stderr, line ? "%s at line %d\n" : "%s\n", message, line);
  _exit(1);
}

// swapcontext makes a system call each time. These builtins make none, and no sanitizer wraps them.
[[gnu::noinline]] void jump(Fiber* to) { __builtin_longjmp(to->registers, 1); }

[[gnu::noinline]] void switch_to(Fiber* to) {
  if (__builtin_setjmp(current->registers) == 0) {
    current = to;
    if (__tsan_switch_to_fiber) __tsan_switch_to_fiber(to->tsan, /* no ordering */ 1);
    jump(to);
  }
}

void meet(State state, int line) {
  char* mark = &phase_marks[phase % 2];
  current->state = state;
  current->line = line;
  if (__tsan_release) __tsan_release(mark);
  switch_to(&scheduler);
  if (__tsan_acquire) __tsan_acquire(mark);
}

void thread_main() {
  if (__tsan_switch_to_fiber) __tsan_switch_to_fiber(current->tsan, 0);
  switch_to(&scheduler);
  for (;;) {
    RigThread own = position;
    own.index = current - fibers;
    kernel(buffers, &own);
    meet(FINISHED, 0);
  }
}

void* map(size_t bytes) {
  int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
  size_t pages = (bytes + GUARD_BYTES - 1) / GUARD_BYTES * GUARD_BYTES;
  char* start = (char*)mmap(nullptr, pages + GUARD_BYTES, PROT_READ | PROT_WRITE, flags, -1, 0);
  if (start == MAP_FAILED) fail("mmap failed");
  mprotect(start + pages, GUARD_BYTES, PROT_NONE);
  return start + pages - bytes;
}

[[gnu::noinline]] void start(Fiber* fiber, char* stack) {
  static ucontext_t context;
  getcontext(&context);
  context.uc_stack.ss_sp = stack;
  context.uc_stack.ss_size = STACK_BYTES;
  makecontext(&context, thread_main, 0);
  if (__tsan_create_fiber) fiber->tsan = __tsan_create_fiber(0);
  if (__builtin_setjmp(scheduler.registers) == 0) {
    current = fiber;
    setcontext(&context);
  }
}

// The k-th of `count` to run. A shuffle steps by a prime larger than any count.
size_t nth(size_t k, size_t count, unsigned turn) {
  if (order < 2) return order ? count - 1 - k : k;
  return (k * 2654435761ul + order * 7ul + turn) % count;
}

void combine(Fiber* lanes) {
  RigOperation operation = lanes[0].operation;
  if (operation == RIG_XOR || operation == RIG_PICK) {
    long sent[LANES];
    for (unsigned lane = 0; lane < LANES; lane++) sent[lane] = lanes[lane].value;
    for (unsigned lane = 0; lane < LANES; lane++) {
      long mask = sent[lane] >> 32;
      if (mask != sent[0] >> 32 || mask >= LANES) fail("a shuffle's mask is bad", lanes[0].line);
      lanes[lane].value = sent[operation == RIG_XOR ? lane ^ mask : mask];
    }
    return;
  }
  long sum = 0, least = lanes[0].value, most = least;
  for (unsigned lane = 0; lane < LANES; lane++) {
    long value = lanes[lane].value;
    lanes[lane].value = sum;
    sum += value;
    least = value < least ? value : least;
    most = value > most ? value : most;
  }
  if (sum >> 32 > 0 && operation == RIG_SUM) fail("a SIMD sum overflows", lanes[0].line);
  for (unsigned lane = 0; lane < LANES && operation != RIG_PREFIX; lane++)
    lanes[lane].value = operation == RIG_SUM ? sum : operation == RIG_MIN ? least : most;
}

void expect_together(const Fiber* some, unsigned count) {
  for (unsigned k = 1; k < count; k++)
    if (some[k].state != some[0].state || some[k].line != some[0].line)
      fail("threads diverge around a barrier or SIMD operation", some[k].line ?: some[0].line);
}

// Each SIMD group runs as far as it can before the next starts, as a GPU is free to do.
void run_group() {
  unsigned simds = position.group_size / LANES;
  shared_count = 0;
  do {
    for (unsigned s = 0; s < simds; s++) {
      Fiber* lanes = fibers + nth(s, simds, phase) * LANES;
      for (;;) {
        for (unsigned lane = 0; lane < LANES; lane++) switch_to(lanes + nth(lane, LANES, phase));
        expect_together(lanes, LANES);
        if (lanes[0].state != AT_SIMD) break;
        combine(lanes);
      }
    }
    expect_together(fibers, position.group_size);
    phase++;
  } while (fibers[0].state != FINISHED);
}

void fill(void* memory, size_t bytes) {
  for (size_t k = 0; k < bytes; k++) ((volatile unsigned char*)memory)[k] = poison;
}

}  // namespace

void rig_barrier(int line) { meet(AT_BARRIER, line); }

long rig_simd(RigOperation operation, long value, int line) {
  current->state = AT_SIMD;
  current->line = line;
  current->operation = operation;
  current->value = value;
  switch_to(&scheduler);
  return current->value;
}

void rig_share(void* memory, unsigned long bytes) {
  for (unsigned k = 0; k < shared_count; k++)
    if (shared[k] == memory) return;
  if (shared_count == MAX_SHARED) fail("too many threadgroup arrays");
  shared[shared_count++] = memory;
  fill(memory, bytes);
}

int main(int argc, char** argv) {
  void* library = dlopen(argv[1], RTLD_NOW);
  if (!library) fail(dlerror());
  kernel = (decltype(kernel))dlsym(library, "rig_kernel");
  size_t x = atol(argv[2]), y = atol(argv[3]), groups = x * y * atol(argv[4]);
  position.group_size = atoi(argv[5]);
  order = atoi(argv[6]);
  poison = atoi(argv[7]);
  bool last_only = atoi(argv[8]);

  char** specs = argv + 9;
  for (int k = 0; k < argc - 9; k++) {
    size_t bytes = atol(specs[k] + 1);
    buffers[k] = specs[k][0] == 'z' ? map(bytes) : malloc(bytes);
    if (specs[k][0] == 'o') fill(buffers[k], bytes);
    if (specs[k][0] == 'i' && fread(buffers[k], 1, bytes, stdin) != bytes) fail("short input");
  }

  // Flush denormals, as an Apple GPU may.
#if defined(__x86_64__)
  __builtin_ia32_ldmxcsr(__builtin_ia32_stmxcsr() | 0x8040);
#else
  __builtin_aarch64_set_fpcr(__builtin_aarch64_get_fpcr() | 1u << 24);
#endif

  current = &scheduler;
  if (__tsan_get_current_fiber) scheduler.tsan = __tsan_get_current_fiber();
  char* stacks = (char*)map(position.group_size * STACK_BYTES);
  for (unsigned t = 0; t < position.group_size; t++) start(fibers + t, stacks + t * STACK_BYTES);
  for (size_t k = last_only ? groups - 1 : 0; k < groups; k++) {
    size_t group = nth(k, groups, 0);
    position.group[0] = group % x;
    position.group[1] = group / x % y;
    position.group[2] = group / x / y;
    run_group();
  }

  if (__tsan_acquire) __tsan_acquire(&phase_marks[(phase + 1) % 2]);
  for (int k = 0; k < argc - 9; k++)
    if (specs[k][0] == 'o') fwrite(buffers[k], 1, atol(specs[k] + 1), stdout);
  fflush(stdout);
  _exit(0);
}

// Scratch memory, and a loop whose turns run on PyTorch's own threads.
//
// A task's result must not depend on which thread runs it: that keeps resuming exact.
#pragma once

#include <stdlib.h>

#include "simd.h"

// Two functions of PyTorch's stable C interface. Python passes their addresses, so that nothing
// here is linked against a version of PyTorch, and no second pool of threads competes with its.
struct Pool {
  int32_t (*parallel_for)(Index, Index, Index, void (*)(Index, Index, void*), void*);
  int32_t (*count_threads)(uint32_t*);
};
inline Pool pool;

inline Index thread_count() {
  uint32_t threads = 1;
  pool.count_threads(&threads);
  return threads;
}

// Uninitialised. It converts to a null pointer if there was no memory.
template <class T>
class Buffer {
 public:
  explicit Buffer(Index count) {
    if (posix_memalign(&memory_, 64, most(count, 1) * sizeof(T))) memory_ = nullptr;
  }
  Buffer(const Buffer&) = delete;
  ~Buffer() { free(memory_); }
  operator T*() const { return static_cast<T*>(memory_); }

 private:
  void* memory_;
};

template <class T>
INLINE void zero(T* values, Index count) {
  memset(values, 0, count * sizeof(T));
}

// Softmax makes many denormal numbers, and an x86 core takes a hundred cycles over each.
struct FlushingDenormals {
#if defined(__SSE2__)
  const unsigned before = _mm_getcsr();
  FlushingDenormals() { _mm_setcsr(before | 0x8040); }
  ~FlushingDenormals() { _mm_setcsr(before); }
#endif
};

// Calls task(number, scratch) for each number below `count`. False means out of memory.
template <class Task>
[[nodiscard]] bool run_tasks(Index count, Index scratch_vectors, const Task& task) {
  struct Queue {
    const Task& task;
    Index count, scratch_vectors, next;
  } queue{task, count, scratch_vectors, 0};
  auto work = [](Index, Index, void* shared) {
    Queue& queue = *static_cast<Queue*>(shared);
    Buffer<Vec> scratch(queue.scratch_vectors);
    [[maybe_unused]] FlushingDenormals flushing;
    while (scratch) {
      Index number = __atomic_fetch_add(&queue.next, 1, __ATOMIC_RELAXED);
      if (number >= queue.count) break;
      queue.task(number, scratch);
    }
  };
  pool.parallel_for(0, least(count, thread_count()), 1, work, &queue);
  return queue.next >= count;
}

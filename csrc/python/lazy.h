// A lazily initialized value that is thread-safe and lock-free.
#pragma once

#include <atomic>
#include <memory>

namespace fastlstm {

// A lock would be held while compute() releases the GIL, so a forked child could inherit it locked.
template <class Value>
class Lazy {
 public:
  Lazy() = default;
  Lazy(const Lazy&) = delete;
  ~Lazy() { delete value_.load(); }

  bool has_value() const { return value_.load(std::memory_order_acquire); }

  // compute() returns a std::unique_ptr<Value>. If threads race, the first result is kept.
  template <class Compute>
  const Value& get_or_compute(Compute compute) {
    const Value* current = value_.load(std::memory_order_acquire);
    if (current) return *current;
    std::unique_ptr<Value> computed = compute();
    return value_.compare_exchange_strong(current, computed.get()) ? *computed.release() : *current;
  }

 private:
  std::atomic<const Value*> value_{nullptr};
};

}  // namespace fastlstm

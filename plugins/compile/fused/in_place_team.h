#pragma once

#include "row_grid.h"

namespace fused {

template <int Step, class T, class Value>
FUSED_INLINE void put(T* to, Value value) {
  if constexpr (Step == 1) {
    *to = T(value);
  } else {
    to[0] = T(value.first);
    to[1] = T(value.second);
  }
}

struct OneMember {
  template <class F>
  FUSED_INLINE void independently(int count, const F& f) const {
    for (int k = 0; k < count; ++k) f(k);
  }
};

/// A team that reads its rows where they lie. `Members` loops over the columns, and has the calls for lists.
template <class Members, int Step = 1>
struct InPlace : Members {
  static constexpr int pack = 1;
  int width = 0;

  template <class T>
  struct Row {
    const T* data;
    FUSED_INLINE T at(int i) const { return data[i]; }
    FUSED_INLINE float operator[](int i) const { return static_cast<float>(data[i]); }
  };

  template <class T>
  FUSED_INLINE Row<T> load(const T* data) const {
    return {data};
  }
  FUSED_INLINE Row<uint8_t> load_bytes(const uint8_t* data) const { return {data}; }

  /// The matrix is a Kronecker power of one of side 4, which has -1 on its other diagonal and 1 elsewhere.
  template <class T>
  struct Rotated {
    const T* data;
    FUSED_INLINE float operator[](int i) const {
      float sum = 0;
      for (int j = 0; j < 256; ++j) {
        const int opposite = (i ^ j) & (i ^ j) >> 1;
        const int flips = opposite ^ opposite >> 2 ^ opposite >> 4 ^ opposite >> 6;
        sum += static_cast<float>(1 - 2 * (flips & 1)) * static_cast<float>(data[i - i % 256 + j]);
      }
      return sum / 16;
    }
  };

  template <class T>
  FUSED_INLINE Rotated<T> load_rotated(const T* data) const {
    return {data};
  }

  FUSED_INLINE int column(int i) const { return i; }

  template <class F>
  FUSED_INLINE void each(const F& f) const {
    this->independently(width / Step, [&](int k) { f(Step * k); });
  }

  template <class T, class F>
  FUSED_INLINE void store(T* data, const F& f) const {
    each([&](int i) { put<Step>(data + i, f(i)); });
  }

  template <class T, class F>
  FUSED_INLINE void store_both(T* first, T* second, const F& f) const {
    each([&](int i) {
      const Pair both = f(i);
      first[i] = T(both.first);
      second[i] = T(both.second);
    });
  }

  template <class F>
  FUSED_INLINE auto sums(const F& f) const {
    return this->sum_of(width / Step, [&](int k) { return f(Step * k); });
  }

  template <class F>
  FUSED_INLINE float largest(const F& f) const {
    return this->largest_of(width, f);
  }

  FUSED_INLINE float* zeros(float* data) const {
    each([&](int i) { data[i] = data[i + Step - 1] = 0; });
    return data;
  }
  FUSED_INLINE void flush(const float* /*sums*/) const {}

  FUSED_INLINE InPlace<Members, 2> pairs() const { return {*this, width}; }

  template <class F>
  FUSED_INLINE void pieces(int whole, const F& f) const {
    f(InPlace{*this, whole});
  }

  FUSED_INLINE InPlace<OneMember> alone() const { return {{}, 1}; }
};

}  // namespace fused

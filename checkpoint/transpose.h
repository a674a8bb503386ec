// Transposes a matrix of fixed-size elements at any alignment.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>

namespace narrowcast::checkpoint {

// `input` is `[rows, cols]`. Square tiles keep both the input and the output in cache.
template <typename Element>
void Transpose(const uint8_t* input, int64_t rows, int64_t cols, uint8_t* output) {
  constexpr int64_t kTileSize = 32;
  for (int64_t top = 0; top < rows; top += kTileSize) {
    for (int64_t left = 0; left < cols; left += kTileSize) {
      const int64_t bottom = std::min(rows, top + kTileSize);
      const int64_t right = std::min(cols, left + kTileSize);
      for (int64_t col = left; col < right; ++col) {
        for (int64_t row = top; row < bottom; ++row) {
          std::memcpy(output + (col * rows + row) * sizeof(Element),
                      input + (row * cols + col) * sizeof(Element), sizeof(Element));
        }
      }
    }
  }
}

}  // namespace narrowcast::checkpoint

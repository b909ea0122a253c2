// The order in which a tile's steps along K are loaded and multiplied.
#pragma once

#include "gemm/kernels/params.cuh"

namespace gemm {

// Steps count kTileK values from the start of a row. Most products take each step once.
template <class Config, int kTileK, bool kDigits = Config::kDigits>
class StepWalk {
 public:
  __device__ StepWalk(const Params&, int first, int end) : first_(first), end_(end), step_(first) {}

  __device__ bool is_done() const { return step_ >= end_; }
  __device__ void advance() { ++step_; }
  // The first step, plus as many as there are in all.
  __device__ int end() const { return end_; }
  // The steps after this one.
  __device__ int to_come() const { return end_ - 1 - step_; }
  __device__ int a_step() const { return step_; }
  __device__ int b_step() const { return step_; }
  __device__ bool starts_sum() const { return step_ == first_; }
  __device__ bool ends_sum() const { return step_ == end_ - 1; }

 private:
  const int first_, end_;
  int step_;
};

// A product in digits takes them again for each pair of planes, and has a sum for each diagonal.
// With scales along K, it goes through all diagonals of one block of K before the next block.
template <class Config, int kTileK>
class StepWalk<Config, kTileK, true> {
 public:
  __device__ StepWalk(const Params& params, int first, int end)
      : first_(first),
        end_(Config::kScalesAlongK ? first + kBlockSteps : end),
        plane_steps_(static_cast<int>(params.product.a.low - params.product.a.data) / kTileK),
        last_(first + (end - first) * params.digits * (params.digits + 1) / 2),
        step_(first),
        diagonal_(params.digits - 1),
        to_come_(last_ - first - 1) {}

  __device__ bool is_done() const { return to_come_ < 0; }
  __device__ void advance() {
    --to_come_;
    if (++step_ < end_) return;
    step_ = first_;
    if (++a_plane_ <= diagonal_) return;
    a_plane_ = 0;
    if (--diagonal_ >= 0 || !Config::kScalesAlongK) return;
    diagonal_ = kScaledDigits - 1;
    step_ = first_ = end_;
    end_ += kBlockSteps;
  }
  __device__ int end() const { return last_; }
  __device__ int to_come() const { return to_come_; }
  __device__ int a_step() const { return a_plane_ * plane_steps_ + step_; }
  __device__ int b_step() const { return (diagonal_ - a_plane_) * plane_steps_ + step_; }
  __device__ bool starts_sum() const { return a_plane_ == 0 && step_ == first_; }
  __device__ bool ends_sum() const { return a_plane_ == diagonal_ && step_ == end_ - 1; }
  // The sum of the two planes' numbers, which falls to 0.
  __device__ int diagonal() const { return diagonal_; }
  // The block of K, for scales along it.
  __device__ int block() const { return first_ / kBlockSteps; }

 private:
  static constexpr int kBlockSteps = kScaleBlock / kTileK, kScaledDigits = 3;

  int first_, end_;
  const int plane_steps_, last_;
  int step_, a_plane_ = 0, diagonal_, to_come_;
};

}  // namespace gemm

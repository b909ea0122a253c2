// Prints "name ours theirs" for each fact that the kernel or the model shares with CUTLASS. For a
// whole layout, "ours" is the number of elements that agree and "theirs" the number that exist.
#include <cstdio>

#include <cute/tensor.hpp>
#include <cute/atom/mma_traits_sm100.hpp>
#include <cutlass/detail/sm100_blockscaled_layout.hpp>

#include "gemm/kernels/tcgen05_descriptors.cuh"
#include "model/layouts.cuh"

using namespace cute;
namespace ours = gemm::tcgen05;
using gemm::Element;
using ours::Microscale;
constexpr auto kMajor = UMMA::Major::K;

template <int kM, int kN>
void print_pair(const char* name, unsigned long long our, unsigned long long their) {
  std::printf("%s/%dx%d %llu %llu\n", name, kM, kN, our, their);
}

template <int kM, int kN, class A, class B = A, class Sum = float>
void dense(const char* name, Element a, Element b) {
  print_pair<kM, kN>(name, ours::instruction_descriptor(a, b, Microscale::none, kM, kN),
                     UMMA::make_instr_desc<A, B, Sum, kM, kN, kMajor, kMajor>().desc_);
}

template <int kM, int kN, class A, class Scale>
void scaled(const char* name, Element element, Microscale microscale) {
  auto theirs = UMMA::make_instr_desc_block_scaled<A, A, float, Scale, kM, kN, kMajor, kMajor>();
  const unsigned our = ours::instruction_descriptor(element, element, microscale, kM, kN);
  for (unsigned id = 0; id < 4; ++id) {
    theirs.a_sf_id_ = theirs.b_sf_id_ = id;
    print_pair<kM, kN>(name, ours::with_scale_id(our, id), theirs.desc_);
  }
}

template <int kM, int kN>
void instructions() {
  using cutlass::detail::float_e2m1_unpacksmem_t;
  dense<kM, kN, half_t>("f16", Element::f16, Element::f16);
  dense<kM, kN, bfloat16_t>("bf16", Element::bf16, Element::bf16);
  dense<kM, kN, tfloat32_t>("tf32", Element::tf32, Element::tf32);
  dense<kM, kN, int8_t, int8_t, int32_t>("s8", Element::s8, Element::s8);
  dense<kM, kN, uint8_t, uint8_t, int32_t>("u8", Element::u8, Element::u8);
  dense<kM, kN, float_e4m3_t>("e4m3", Element::e4m3, Element::e4m3);
  dense<kM, kN, float_e5m2_t>("e5m2", Element::e5m2, Element::e5m2);
  dense<kM, kN, float_e4m3_t, float_e5m2_t>("e4m3xe5m2", Element::e4m3, Element::e5m2);
  dense<kM, kN, float_e5m2_t, float_e4m3_t>("e5m2xe4m3", Element::e5m2, Element::e4m3);
  dense<kM, kN, float_e3m2_t>("e3m2", Element::e3m2, Element::e3m2);
  dense<kM, kN, float_e2m3_t>("e2m3", Element::e2m3, Element::e2m3);
  dense<kM, kN, float_e2m1_unpacksmem_t>("e2m1", Element::e2m1, Element::e2m1);
  scaled<kM, kN, float_e4m3_t, float_ue8m0_t>("mxfp8", Element::e4m3, Microscale::ue8m0);
  scaled<kM, kN, float_e2m1_t, float_ue8m0_t>("mxfp4", Element::e2m1, Microscale::ue8m0);
  scaled<kM, kN, float_e2m1_t, float_ue4m3_t>("nvfp4", Element::e2m1, Microscale::ue4m3);
}

template <class Predicate>
void layout(const char* name, int rows, int columns, Predicate agrees) {
  int agreeing = 0;
  for (int i = 0; i < rows * columns; ++i) agreeing += agrees(i / columns, i % columns);
  std::printf("%s %d %d\n", name, agreeing, rows * columns);
}

// CUTLASS cannot take a shared address on the host, and leaves that field 0.
void operand_tiles() {
  alignas(1024) static uint8_t storage[256 * 128];
  const auto shape = tile_to_shape(UMMA::Layout_K_SW128_Atom<uint8_t>{}, Shape<_256, _128>{});
  const auto tile = make_tensor(make_smem_ptr(storage), shape);
  UMMA::SmemDescriptor theirs =
      UMMA::make_umma_desc<kMajor>(local_tile(tile, Shape<_256, _32>{}, _0{}));
  constexpr unsigned kAddress = 0x28400;
  theirs.start_address_ = kAddress >> 4;
  print_pair<256, 128>("operand_descriptor", ours::operand_descriptor(kAddress), theirs.desc_);
  layout("swizzle", 256, 128, [&](int row, int byte) {
    const model::SharedMatrix step{ours::operand_descriptor(kAddress) + byte / 32 * 2};
    return step.address(row, byte % 32) - kAddress == &tile(row, byte) - storage;
  });
}

// A transposed tile of 256 rows by 64 of K: a square for each 64 rows, one after the other.
void transposed_tiles() {
  constexpr auto kMn = UMMA::Major::MN;
  const unsigned plain =
      ours::instruction_descriptor(Element::f16, Element::f16, Microscale::none, 128, 256);
  print_pair<128, 256>("transposes", ours::with_transposes(plain, true, false),
                       UMMA::make_instr_desc<half_t, half_t, float, 128, 256, kMn, kMajor>().desc_);
  print_pair<128, 256>("transposes", ours::with_transposes(plain, false, true),
                       UMMA::make_instr_desc<half_t, half_t, float, 128, 256, kMajor, kMn>().desc_);

  alignas(1024) static uint16_t storage[256 * 64];
  const auto shape =
      tile_to_shape(UMMA::Layout_MN_SW128_Atom<uint16_t>{}, Shape<_256, _64>{}, Step<_2, _1>{});
  const auto tile = make_tensor(make_smem_ptr(storage), shape);
  print_pair<256, 64>("transposed_descriptor", ours::operand_descriptor(0, true),
                      UMMA::make_umma_desc<kMn>(local_tile(tile, Shape<_256, _16>{}, _0{})).desc_);
  layout("transposed_swizzle", 256, 64, [&](int row, int k) {
    const model::SharedMatrix step{ours::operand_descriptor(0, true) + k / 16 * 128, true};
    return step.address(row, k % 16 * 2) == 2 * (&tile(row, k) - storage);
  });
}

void scale_chunks() {
  alignas(128) static uint128_t storage[ours::kChunkBytes / 16];
  const auto lines = make_tensor(make_smem_ptr(storage), Layout<Shape<_32, _1>, Stride<_1, _0>>{});
  print_pair<32, 16>("chunk_descriptor", ours::chunk_descriptor(0),
                     UMMA::make_umma_desc<kMajor>(lines).desc_);
}

// Follows each scale of a 256-row operand from its place in global memory, through the copy of its
// chunk, to a cell of tensor memory; that must be where both CUTLASS and the model look for it.
template <int kValuesPerScale, int kScalesPerMma>
void scales(const char* name) {
  using Config = cutlass::detail::Sm1xxBlockScaledConfig<kValuesPerScale>;
  using Fragment = UMMA::tmem_sf_frg<float_ue8m0_t, kValuesPerScale, 1, false,
                                     UMMA::TmemAllocMode::ScaleFactorDuplicated4by1>;
  constexpr int kChunks = 3;
  const auto global =
      Config::tile_atom_to_shape_SFB(make_shape(1, 256, 4 * kChunks * kValuesPerScale));
  using Mma = Shape<_256, Shape<Int<kValuesPerScale>, Int<kScalesPerMma>>>;
  const auto cells = Fragment::make(Shape<Mma, _1, Int<4 * kChunks / kScalesPerMma>>{}).layout();
  layout(name, 4 * 256, 4 * kChunks, [&](int copy, int scale) {
    const int quarter = copy / 256, row = copy % 256, chunk = scale / 4;
    const int in_chunk =
        global(row, scale * kValuesPerScale, 0) - (row / 128 * kChunks + chunk) * ours::kChunkBytes;
    const int first_column = chunk * 2 * ours::kChunkColumns;
    const int lane = 32 * quarter + in_chunk / 16, byte = in_chunk % 4;
    const int column = first_column + row / 128 * ours::kChunkColumns + in_chunk % 16 / 4;
    const auto within_mma =
        make_coord(make_coord(row, quarter), make_coord(0, scale % kScalesPerMma));
    const int theirs = cells(within_mma, 0, scale / kScalesPerMma);
    return theirs == (lane << 16 | column) * 4 + byte && byte == scale % 4 &&
           lane == model::scale_lane(row, quarter) &&
           column == first_column + model::scale_column(row);
  });
}

int main() {
  instructions<128, 64>();
  instructions<128, 128>();
  instructions<128, 256>();
  instructions<256, 256>();
  operand_tiles();
  transposed_tiles();
  scale_chunks();
  scales<32, 1>("mxfp8_scales");
  scales<32, 2>("mxfp4_scales");
  scales<16, 4>("nvfp4_scales");

  // For the package's own layout of scales to be compared with.
  const auto global =
      cutlass::detail::Sm1xxBlockScaledConfig<32>::tile_atom_to_shape_SFA(make_shape(256, 1, 256));
  for (int i = 0; i < 256 * 8; ++i)
    std::printf("blocked %d %d\n", i, int(global(i / 8, i % 8 * 32, 0)));
}

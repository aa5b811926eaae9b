// What differs between the generations of Ascend training chips.
#pragma once

#include <string_view>

namespace anynpu::ascend {

struct Chip {
  std::string_view family;
  // The 910 has none of these three: it saturates where others give infinity or NaN.
  bool bfloat16 = true;
  bool float32_matmul = true;
  bool keeps_nan = true;

  bool aborts_streams = true;
  bool reports_async_errors = true;
  bool deterministic_switch = false;  // HCCL's sums vary between runs unless it is set
  bool reduces_int16 = true;
  bool reduces_float64 = false;  // and uint64
  bool all_to_all = true;        // on the 910 it works only for some sets of cards

  // AllGatherV and ReduceScatterV.
  bool uneven = true;
  bool uneven_across_hosts = false;
  bool uneven_int64 = true;
  bool uneven_product = false;

  // The most ranks of each fused op, which also needs a power of two.
  int matmul_all_reduce_ranks = 0;
  int matmul_reduce_scatter_ranks = 0;
  int all_gather_matmul_ranks = 0;
  bool one_fused_communicator = false;

  bool mx = false;
};

inline constexpr Chip k910{.family = "910",
                           .bfloat16 = false,
                           .float32_matmul = false,
                           .keeps_nan = false,
                           .aborts_streams = false,
                           .reduces_int16 = false,
                           .all_to_all = false,
                           .uneven = false};
inline constexpr Chip kA2{.family = "A2",
                          .deterministic_switch = true,
                          .uneven_int64 = false,
                          .matmul_all_reduce_ranks = 8,
                          .matmul_reduce_scatter_ranks = 8,
                          .all_gather_matmul_ranks = 8,
                          .one_fused_communicator = true};
inline constexpr Chip kA3{.family = "A3",
                          .deterministic_switch = true,
                          .matmul_reduce_scatter_ranks = 32,
                          .all_gather_matmul_ranks = 32};
inline constexpr Chip k950{.family = "950",
                           .reports_async_errors = false,
                           .reduces_float64 = true,
                           .uneven_across_hosts = true,
                           .uneven_product = true,
                           .matmul_all_reduce_ranks = 64,
                           .matmul_reduce_scatter_ranks = 64,
                           .all_gather_matmul_ranks = 8,
                           .mx = true};

// Null for a chip that the plugin does not know.
constexpr const Chip* chip_named(std::string_view soc) {
  constexpr std::string_view kA2Prefix = "Ascend910B";  // alone, it names a 910
  if (soc.starts_with("Ascend950")) return &k950;
  if (soc.starts_with("Ascend910_93")) return &kA3;
  if (soc.starts_with(kA2Prefix) && soc.size() > kA2Prefix.size()) return &kA2;
  if (soc.starts_with("Ascend910") && !soc.starts_with("Ascend910_")) return &k910;
  return nullptr;
}

}  // namespace anynpu::ascend
